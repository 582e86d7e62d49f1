//! GitHub-flavoured Markdown, short enough for a comment on a pull request.

use super::tables::{self, Table};
use crate::{
    model::printable,
    report::{Report, Verdict},
};

const MAX_RUNS: usize = 50;
const MAX_DETAILED_RUNS: usize = 3;
const MAX_CELL_CHARACTERS: usize = 400;

pub fn render(reports: &[Report]) -> String {
    let mut text = format!("## mcast-probe {}\n", tables::headline(reports).1);
    text += &table(&tables::runs(reports, MAX_RUNS));
    for (index, (number, report)) in tables::by_interest(reports).into_iter().enumerate().take(MAX_DETAILED_RUNS) {
        if index == 0 || report.verdict != Verdict::Pass {
            text += &format!("\n### Run {number}: {}\n", report.verdict.word());
            text.extend(tables::of_run(report).chain([tables::congestion(report)]).map(|part| table(&part)));
        }
    }
    text
}

/// After a blank line; nothing when it has no rows.
pub fn table(table: &Table) -> String {
    if table.rows.is_empty() {
        return String::new();
    }
    let mut text = format!("\n| {} |\n|{}\n", table.heading.join(" | "), "---|".repeat(table.heading.len()));
    for row in &table.rows {
        text += &format!("| {} |\n", row.iter().map(|text| cell(text)).collect::<Vec<_>>().join(" | "));
    }
    text + &table.footnote().map_or(String::new(), |note| format!("\n{note}\n"))
}

/// Anything that could be markup goes in a code span. Backslashes would not stop links, mentions and emoji.
fn cell(text: &str) -> String {
    let mut text = printable(text);
    if let Some((end, _)) = text.char_indices().nth(MAX_CELL_CHARACTERS) {
        text.replace_range(end.., "…");
    }
    if text.split(' ').all(is_plain) {
        return text;
    }
    let longest_fence = text.split(|character| character != '`').map(str::len).max().unwrap_or(0);
    let fence = "`".repeat(longest_fence + 1);
    format!("{fence} {} {fence}", text.replace('|', "\\|"))
}

fn is_plain(word: &str) -> bool {
    let is_inside_word = |part: &str| part.starts_with(char::is_alphanumeric) && part.ends_with(char::is_alphanumeric);
    word.chars().all(|character| character.is_alphanumeric() || ".,;:'\"-+=%()/_…".contains(character))
        && (!word.contains('_') || word.split('_').all(is_inside_word))
        && !word.starts_with(':')
        && !word.contains("://")
        && !word.contains("www.")
}
