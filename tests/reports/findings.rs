//! docs/findings.md, which is generated from the catalogue.

use std::{env, fs};

use mcast_probe::{
    diagnosis::Code,
    report::{Severity, formats::setup::spelling},
};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/findings.md");
const REWRITE: &str = "REWRITE_DOCS=1 cargo test --test reports findings";
const INTRODUCTION: &str = "\
A finding has a stable `code`, a `severity`, a `message` that says what was seen, and `advice`. Only an `error` affects
the verdict. Each error gives the verdict in its row, the run gets the worst of those, and the finding that gives it comes
first. From best to worst, [the verdicts](send-recv.md#gates) are `pass`, `fail`, `not_ready`, `error` and `interrupted`.

A join that is refused in a trial of `settle` gives `fail`, since the other trials go on. [`doctor`](troubleshooting.md)
passes when any port is ready, and [the mckey mode](mckey.md) keeps mckey's exit statuses.
";

fn page() -> String {
    let source = format!("<!-- Generated from src/diagnosis/catalogue.rs by `{REWRITE}`. -->");
    let mut page = format!("# Findings\n\n{source}\n\n{INTRODUCTION}");
    for codes in Code::ALL.chunk_by(|one, next| one.entry().section == next.entry().section) {
        let title = codes[0].entry().section.title();
        page += &format!("\n## {title}\n\n| Code | Severity | Verdict | Meaning |\n|---|---|---|---|\n");
        for entry in codes.iter().map(|code| code.entry()) {
            let can_be_error = entry.severity == Severity::Error || entry.meaning.contains("An error when");
            let verdict = if can_be_error { format!("`{}`", spelling(&entry.verdict)) } else { String::new() };
            page += &format!("| `{}` | {} | {verdict} | {} |\n", entry.name, spelling(&entry.severity), entry.meaning);
        }
    }
    page
}

#[test]
fn the_page_of_findings_is_the_catalogue() {
    if env::var_os("REWRITE_DOCS").is_some() {
        fs::write(PAGE, page()).unwrap();
    }
    assert!(fs::read_to_string(PAGE).unwrap_or_default() == page(), "docs/findings.md is stale; run `{REWRITE}`");
}

#[test]
fn each_code_travels_under_its_own_name() {
    for &code in Code::ALL {
        assert_eq!(serde_json::from_value::<Code>(code.entry().name.into()).unwrap(), code);
    }
}
