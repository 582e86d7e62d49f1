//! The verdicts of `compare`.

use serde_json::{Value, json};

use crate::{
    Desk, fixture, lines,
    probe::{Finished, assert_has},
};

/// Ten real runs to two receivers, with their noise replaced by 0.1% a run, and then changed.
fn runs(side: &str, change: impl Fn(&mut Value)) -> Vec<Value> {
    let mut reports = fixture("repeat");
    for (number, report) in reports.iter_mut().enumerate() {
        (report["run_id"], report["series"]["id"]) = (json!(format!("{side}{number}")), json!(side));
        for delivery in report["deliveries"].as_array_mut().unwrap() {
            (delivery["messages_per_s"], delivery["join_to_ready_us"]) =
                (json!(1e6 + 1e3 * number as f64), json!(5000 + 5 * number));
        }
        change(report);
    }
    reports
}

fn compare(current: &[Value], flags: &str) -> Finished {
    let desk = Desk::new();
    desk.save("baseline.jsonl", lines(&runs("a", |_| {}))).save("tonight/deep/runs.jsonl", lines(current));
    desk.run(&format!("compare baseline.jsonl tonight {flags}"))
}

fn scale(report: &mut Value, field: &str, factor: f64) {
    let deliveries = report["deliveries"].as_array_mut().unwrap();
    let delivery = deliveries.iter_mut().find(|delivery| delivery["receiver"]["host"] == "h1-2").unwrap();
    delivery[field] = json!((delivery[field].as_f64().unwrap() * factor) as u64);
}

fn regressed(run: &Finished) -> Vec<(String, String, i64)> {
    let comparison: Value = serde_json::from_str(&run.stdout).unwrap();
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let rows = comparison["rows"].as_array().unwrap().iter().filter(|row| row["verdict"] == "regressed");
    rows.map(|row| {
        (text(&row["subject"]["host"]), text(&row["metric"]), row["change"].as_f64().unwrap().round() as i64)
    })
    .collect()
}

#[test]
fn only_a_change_beyond_its_tolerance_is_red() {
    assert_has(&compare(&runs("b", |_| {}), "").expect(0).stdout, "PASS: no regression in 6 figures");
    let slower = runs("b", |report| scale(report, "messages_per_s", 0.8));
    assert_eq!(regressed(compare(&slower, "--json").expect(1)), [("h1-2".into(), "throughput".into(), -20)]);
    compare(&slower, "--tolerance throughput=25%").expect(0);
    compare(&runs("b", |report| scale(report, "messages_per_s", 0.97)), "").expect(0);
    assert_has(&compare(&runs("b", |report| scale(report, "messages_per_s", 1.5)), "").expect(0).stdout, "improved");

    let later = runs("b", |report| scale(report, "join_to_ready_us", 2.0));
    let rows = regressed(compare(&later, "--json").expect(1));
    assert!(rows.len() == 1 && rows[0].1 == "ready" && (5000..5045).contains(&rows[0].2), "{rows:?}");
    compare(&later, "--tolerance ready=6ms").expect(0);
}

#[test]
fn a_search_that_ends_higher_with_an_allowed_loss_is_not_red() {
    let search = |run: u32, found_per_s: u32, lost: u64| {
        let mut report = fixture("find-rate").remove(0);
        report["run_id"] = json!(format!("{run} {lost}"));
        (report["rate_search"]["found_per_s"], report["deliveries"][0]["lost"]) =
            (json!(found_per_s + run), json!(lost));
        report
    };
    let side = |found_per_s, lost| lines(&Vec::from_iter((0..10).map(|run| search(run, found_per_s, lost))));
    let desk = Desk::new();
    desk.save("a.jsonl", side(49_000, 0)).save("b.jsonl", side(50_000, 400)).save("c.jsonl", side(40_000, 0));
    desk.run("compare a.jsonl b.jsonl").expect(0);
    assert_has(&desk.run("compare a.jsonl c.jsonl").expect(1).stdout, "highest rate");
}

#[test]
fn a_receiver_is_known_by_its_port_and_not_its_lid_or_place() {
    let moved = runs("b", |report| {
        let deliveries = report["deliveries"].as_array_mut().unwrap();
        deliveries.reverse();
        deliveries[0]["receiver"]["lid"] = json!(999);
    });
    assert_has(&compare(&moved, "").expect(0).stdout, "6 figures");
}

#[test]
fn a_run_or_a_receiver_that_is_missing_or_failed_is_red() {
    let mut current = runs("b", |_| {});
    assert_has(&compare(&current[1..], "").expect(1).stdout, "is missing 1 run of the 10");
    compare(&current[1..], "--partial").expect(0);
    current[3]["deliveries"].as_array_mut().unwrap().pop();
    assert_has(&compare(&current, "").expect(1).stdout, "is missing from 1 of 10 current runs");
    let mut current = runs("b", |_| {});
    current[3]["verdict"] = json!("not_ready");
    assert_has(&compare(&current, "").expect(1).stdout, "run 4 of");
}

#[test]
fn too_few_runs_and_other_parameters_have_their_own_status() {
    assert_has(&compare(&runs("b", |_| {})[..2], "--partial").expect(5).stdout, "TOO FEW RUNS");
    let other = runs("b", |report| report["parameters"]["size_bytes"] = json!(64));
    assert_has(&compare(&other, "").expect(2).stderr, "size_bytes is 100 in the baseline and 64 in the current runs");
}

#[test]
fn what_else_changed_is_listed() {
    let upgraded = runs("b", |report| {
        report["environment"]["firmware"] = json!("99.1");
        report["environment"]["link_rate_bits_per_s"] = json!(2_500_000_000u64);
        report["congestion"][0]["settings"]["sl0.ccti_timer"] = json!(7);
    });
    let listed = compare(&upgraded, "").expect(0).stdout.clone();
    ["firmware", "99.1", "2.50 Gb/s", "congestion setting sl0.ccti_timer"]
        .iter()
        .for_each(|part| assert_has(&listed, part));
}

#[test]
fn meshes_are_compared_by_sender_and_by_receiver() {
    let mesh = |run: u64, rate_from_2: u64| {
        let mut report = fixture("mesh").remove(0);
        (report["run_id"], report["verdict"]) = (json!(format!("{run} {rate_from_2}")), json!("pass"));
        let row = |from| {
            Vec::from_iter((0..4).map(|to| (to != from).then_some(run + if from == 2 { rate_from_2 } else { 1000 })))
        };
        report["mesh"]["messages_per_s"] = json!([0, 1, 2, 3].map(row));
        report
    };
    let (desk, side) = (Desk::new(), |rate| lines(&Vec::from_iter((0..10).map(|run| mesh(run, rate)))));
    let compared = desk.save("a.jsonl", side(1000)).save("b.jsonl", side(500)).run("compare a.jsonl b.jsonl --json");
    assert_eq!(regressed(compared.expect(1)), [("h1-2".into(), "throughput".into(), -50)]);
}

#[test]
fn runs_on_both_sides_leave_the_baseline_unless_they_are_all_of_it() {
    let (desk, slower) = (Desk::new(), runs("b", |report| scale(report, "messages_per_s", 0.8)));
    desk.save("nights/2.jsonl", lines(&slower));
    assert_has(&desk.run("compare nights nights/2.jsonl").expect(0).stdout, "the baseline has no others");
    desk.save("nights/1.jsonl", lines(&runs("a", |_| {})));
    assert_has(&desk.run("compare nights nights/2.jsonl").expect(1).stdout, "10 runs stood on both sides, and left");
}

#[test]
fn a_baseline_from_before_open_loop_fits_either_blast() {
    let blast = |side, open_loop: bool| runs(side, |report| report["parameters"]["open_loop"] = json!(open_loop));
    assert_has(&compare(&blast("b", false), "").expect(0).stdout, "waits for its receivers");
    compare(&blast("b", true), "").expect(0);
    let desk = Desk::new();
    desk.save("a.jsonl", lines(&blast("a", false))).save("b.jsonl", lines(&blast("b", true)));
    assert_has(&desk.run("compare a.jsonl b.jsonl").expect(2).stderr, "open_loop");
}

#[test]
fn one_run_that_loses_half_is_red_and_is_pointed_out() {
    let mut current = runs("b", |_| {});
    current[4]["deliveries"][0]["lost"] = json!(500);
    assert_has(&compare(&current, "").expect(1).stdout, "grossly worse than the baseline in 1 of 10 runs");
}
