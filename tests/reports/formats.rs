//! Each format, read by a real consumer of it.

use crate::{Desk, fixture, lines, probe::assert_has};

const HOSTILE: &str = r#"=<script>&\"'|`a`\u001b[2J\n]]>{x}\\,"#;
const OUTPUTS: &str = "--output out.html --output out.md --output out.xml --output out.csv --output out.txt";

/// Prints the cases and failures of the JUnit file, and the CSV's widths and a cell of its first row.
const READERS: &str = r#"/usr/bin/python3 -c '
import csv, junitparser
cases = [case for suite in junitparser.JUnitXml.fromfile("out.xml") for case in suite]
rows = list(csv.reader(open("out.csv", newline="")))
print(len(cases), sum(not case.is_passed for case in cases), len({len(row) for row in rows}), rows[1])'"#;

#[test]
fn the_page_draws_every_kind_of_run() {
    let desk = Desk::new();
    desk.run(&format!("report \"$1\" {OUTPUTS} --output out.prom")).expect(0);
    let page = desk.read("out.html");
    for title in
        ["Readiness", "Loss along", "Throughput", "Round trip", "first delivery", "Lost messages", "Trends", "Counter"]
    {
        assert_has(&page, title);
    }
    assert!(!page.contains("<script") && !page.contains("src=") && !page.contains("NaN"));
    desk.sh("promtool check metrics <out.prom; xmllint --noout out.xml").expect(0);
}

#[test]
fn the_formats_carry_the_reports_numbers() {
    let (desk, report) = (Desk::new(), fixture("lossy").remove(0));
    let lost = report["deliveries"][0]["lost"].as_u64().unwrap();
    desk.run(&format!("report \"$1\"/lossy.jsonl {OUTPUTS} --output out.prom")).expect(0);
    let read = desk.sh(READERS).expect(0).stdout.clone();
    assert!(lost > 0 && read.starts_with("2 2 1 "), "{read}");
    assert_has(&read, &format!("'h1-2', 'sim0', '1', '1000', '{lost}', "));
    let metrics = desk.read("out.prom");
    assert!(
        metrics
            .lines()
            .any(|line| line.starts_with("mcast_probe_lost_messages{") && line.ends_with(&format!("}} {lost}")))
    );
    assert_has(&desk.sh("cmark-gfm -e table out.md").expect(0).stdout, &format!(">{lost}</td>"));
}

#[test]
fn names_and_labels_stay_text() {
    let desk = Desk::new();
    let all =
        ["repeat", "lossy", "mesh", "latency", "settle"].map(|name| lines(&fixture(name)).replace("h1-2", HOSTILE));
    desk.save("repeat.json", all[0].replace("\"labels\":{}", &format!("\"labels\":{{\"{HOSTILE}\":\"{HOSTILE}\"}}")));
    desk.save("rest.json", all[1..].concat());
    for command in ["report repeat.json rest.json --output out.prom", "compare repeat.json repeat.json"] {
        desk.run(&format!("{command} {OUTPUTS}")).expect(0);
        desk.sh(
            "promtool check metrics <out.prom; xmllint --noout out.xml; cmark-gfm --unsafe -e table out.md >md.html",
        )
        .expect(0);
        for name in ["out.html", "md.html", "out.xml"] {
            let text = desk.read(name);
            assert!(
                text.contains("&lt;script&gt;") && !text.contains("<script") && !text.contains("<code>a"),
                "{name}"
            );
        }
        assert!(["out.txt", "out.csv", "out.prom"].iter().all(|name| !desk.read(name).contains('\u{1b}')));
        assert_eq!(desk.sh(READERS).expect(0).stdout.split(' ').nth(2), Some("1"));
        assert!(!desk.read("out.csv").contains(",\"=") && desk.read("out.csv").contains(",\"'=<script>"));
    }
}
