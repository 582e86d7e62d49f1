//! Reports as users keep them, and files that are none.

use std::fs::{self, File};

use mcast_probe::report::Report;
use serde_json::{Value, json};

use crate::{Desk, FIXTURES, fixture, lines, probe::assert_has};

/// Later releases may add fields.
fn holds_all_of(whole: &Value, part: &Value) -> bool {
    match (whole, part) {
        (Value::Object(whole), Value::Object(part)) => {
            part.iter().all(|(name, value)| whole.get(name).is_some_and(|kept| holds_all_of(kept, value)))
        }
        (Value::Array(whole), Value::Array(part)) => {
            whole.len() == part.len() && whole.iter().zip(part).all(|(kept, value)| holds_all_of(kept, value))
        }
        _ => whole == part,
    }
}

#[test]
fn every_version_1_report_opens_whole() {
    let files = Vec::from_iter(fs::read_dir(FIXTURES).unwrap().map(|entry| entry.unwrap().path()));
    assert!(files.len() >= 8);
    for file in files {
        for saved in fixture(file.file_stem().unwrap().to_str().unwrap()) {
            let report: Report = serde_json::from_value(saved.clone()).unwrap();
            assert!(holds_all_of(&serde_json::to_value(report).unwrap(), &saved), "{file:?}");
        }
    }
}

#[test]
fn the_published_schema_is_the_types_and_takes_real_reports() {
    let desk = Desk::new();
    assert_eq!(desk.run("report --schema").expect(0).stdout, include_str!("../../docs/report.schema.json"));
    let validate = |files| {
        let program = "import json, sys, jsonschema\nschema = jsonschema.Draft202012Validator(json.load(sys.stdin))\n\
                       for name in sys.argv[1:]: [schema.validate(json.loads(line)) for line in open(name)]";
        desk.run(&format!("report --schema | /usr/bin/python3 -c '{program}' {files}"))
    };
    validate("\"$1\"/*").expect(0);
    let mut wrong = fixture("roce");
    wrong[0]["deliveries"][0]["received"] = json!("many");
    desk.save("wrong.json", lines(&wrong));
    assert_has(&validate("wrong.json").expect(1).stderr, "'many' is not of type 'integer'");
}

#[test]
fn every_way_of_keeping_reports_gives_the_same_result() {
    let (desk, reports) = (Desk::new(), fixture("repeat"));
    let result = |contents: &[u8]| {
        desk.save("runs.json", contents).run("report runs.json --format csv").expect(0).stdout.clone()
    };
    let (clean, pretty) = (lines(&reports), String::from_iter(reports.iter().map(|report| format!("{report:#}\n\n"))));
    let expected = result(clean.as_bytes());
    assert_eq!(expected.lines().count(), 21);
    for kept in [
        pretty.replace('\n', "\r\n").into_bytes(),
        format!("\u{feff}{}", clean.trim_end()).into_bytes(),
        format!("\u{feff}{pretty}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        format!("{:#}", json!(reports)).into_bytes(),
        clean.replace("\"verdict\"", "\"added_later\":{\"a\":[1]},\"verdict\"").into_bytes(),
        format!("{{\"role\":\"interval\",\"sent\":5}}\n{clean}").into_bytes(),
    ] {
        assert_eq!(result(&kept), expected);
    }
}

#[test]
fn a_file_that_cannot_be_used_is_refused_by_name_and_cause() {
    let (desk, clean) = (Desk::new(), lines(&fixture("roce")));
    desk.save("good.json", &clean).save("out.html", "kept");
    File::create(desk.path("huge.json")).unwrap().set_len(1 << 40).unwrap();
    desk.save("cut.json", &clean[..clean.len() / 2]).save("empty.json", "").save("summary.json", "PASS: 1 receiver");
    desk.save("foreign.json", r#"{"results": []}"#)
        .save("newer.json", clean.replace("\"schema_version\":1", "\"schema_version\":2"));
    desk.save("damaged.json", clean.replace("\"duplicated\":", "\"duplicated\":-1,\"x\":"));
    for (name, cause) in [
        ("huge.json", "larger than 256 MiB"),
        ("cut.json", "truncated"),
        ("empty.json", "holds no report"),
        ("summary.json", "not JSON"),
        ("foreign.json", "not a report"),
        ("newer.json", "schema version 2"),
        ("damaged.json", "damaged at line 1"),
        ("absent.json", "No such file"),
    ] {
        for command in [format!("report good.json {name}"), format!("compare good.json {name}")] {
            let refused = desk.run(&format!("{command} --output out.html"));
            [name, cause].iter().for_each(|part| assert_has(&refused.expect(2).stderr, part));
        }
    }
    assert_eq!(desk.read("out.html"), "kept");
    assert_has(&desk.run("report good.json --format csv --output good.json").expect(2).stderr, "not overwritten");
}
