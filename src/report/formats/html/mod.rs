//! One HTML page that needs no script, font or network.

mod chart;
mod heat_map;
mod run;
mod trends;

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::tables::{self, Table};
use crate::{
    model::printable,
    report::{Report, Verdict, units},
};

const MAX_LISTED_RUNS: usize = 200;
const MAX_DRAWN_RUNS: usize = 20;
/// A heat map is as large as many other runs together.
const MAX_DRAWN_MESHES: usize = 3;
/// A longer cell wraps; a shorter one is kept on one line.
const SHORT_CELL_BYTES: usize = 32;

pub fn page(title: &str, good: bool, body: &Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { "mcast-probe " (printable(title)) }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body { p.note { "mcast-probe" } h1.good[good].bad[!good] { (printable(title)) } (body) }
        }
    };
    page.into_string() + "\n"
}

/// Nothing when it has no rows.
pub fn table(table: &Table) -> Markup {
    let is_bad = |cell: &str| matches!(cell, "FAIL" | "ERROR" | "NOT READY" | "INTERRUPTED" | "REGRESSED");
    html! {
        @if !table.rows.is_empty() {
            div.scroll { table {
                thead { tr { @for name in &table.heading { th { (name) } } } }
                tbody { @for row in &table.rows {
                    tr { @for cell in row { td.long[cell.len() > SHORT_CELL_BYTES].bad[is_bad(cell)] { (printable(cell)) } } }
                } }
            } }
            @if let Some(note) = table.footnote() { p.note { (note) } }
        }
    }
}

pub fn render(reports: &[Report]) -> String {
    let (verdict, headline) = tables::headline(reports);
    let mut meshes = 0;
    let mut drawn = tables::by_interest(reports);
    drawn.retain(|(_, report)| {
        meshes += usize::from(report.mesh.is_some());
        report.mesh.is_none() || meshes <= MAX_DRAWN_MESHES
    });
    drawn.truncate(MAX_DRAWN_RUNS);
    let body = html! {
        @if reports.len() > 1 {
            (trends::render(reports))
            h2 { "Runs" }
            (table(&tables::runs(reports, MAX_LISTED_RUNS)))
            h2 { "Each run" }
            p.note {
                "Those that did not pass come first, then the latest."
                @if drawn.len() < reports.len() {
                    " " (drawn.len()) " of " (units::count(reports.len() as u64)) " are drawn; give fewer files to see the others."
                }
            }
        }
        @for (index, (number, report)) in drawn.into_iter().enumerate() { (run::render(number, report, index == 0)) }
    };
    page(&headline, verdict == Verdict::Pass, &body)
}
