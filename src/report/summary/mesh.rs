//! The report of `mesh` at a terminal.

use std::fmt::Write;

use super::{findings, labelled, latencies, limit, paths, setting, verdict_line};
use crate::{
    measure::median,
    model::printable,
    report::{
        Report,
        formats::figures,
        mesh::{Matrix, Mesh},
        units::{self, names, shown},
    },
};

/// Up to here a matrix shows numbers, and up to the second a character for each pair.
const RANKS_WITH_NUMBERS: usize = 8;
const RANKS_WITH_MARKS: usize = 100;

fn values(matrix: &Matrix) -> impl Iterator<Item = u64> {
    matrix.iter().flatten().flatten().copied()
}

fn headline(report: &Report, mesh: &Mesh) -> String {
    let counts = || (0..mesh.senders.len()).filter_map(|row| report.expected_in_row(row));
    let (least, most) = (counts().min().unwrap_or_default(), counts().max().unwrap_or_default());
    let range = if least < most { format!("{} to ", units::count(least)) } else { String::new() };
    format!(
        "{} between {} got {range}{} each, {} lost",
        units::plural(values(&mesh.lost).count() as u64, "pair"),
        units::plural(mesh.ranks.len() as u64, "rank"),
        units::plural(most, "message"),
        units::count(values(&mesh.lost).fold(0, u64::saturating_add))
    )
}

pub fn full(report: &Report, mesh: &Mesh) -> String {
    let order = if mesh.all_at_once { "all at once" } else { "in turn" };
    let mut ranks = format!("{}, of which {} send, {order}", mesh.ranks.len(), mesh.senders.len());
    if !mesh.never_heard.is_empty() {
        ranks += &format!("; never heard: {}", names(&mesh.never_heard));
    }
    let spread = |matrix, show: fn(f64) -> String| {
        let mut all: Vec<_> = values(matrix).map(|value| value as f64).collect();
        let middle = median(&mut all)?;
        Some(format!("median {}, from {} to {}", show(middle), show(all[0]), show(all[all.len() - 1])))
    };
    let gap = units::time(mesh.probe_gap_us as f64);
    let ready =
        spread(&mesh.join_to_ready_us, units::time).map(|text| ("Ready", format!("{text}; probes {gap} apart")));
    let rate = spread(&mesh.messages_per_s, units::message_rate).map(|text| ("Rate", text + limit(report)));
    let facts = setting(report).into_iter().chain([("Ranks", ranks)]).chain(ready).chain(rate).chain(paths(report));
    let round_trips = latencies(report).map_or(String::new(), |table| format!("\n{table}\n"));

    let loss_mark = |row, lost: u64| match (lost, report.expected_in_row(row).unwrap_or(0)) {
        (0, _) => '.',
        (_, count) if lost >= count => 'X',
        (_, count) => char::from(b'0' + (lost as f64 * 10.0 / count as f64).min(9.0) as u8),
    };
    let ready_mark = |_, micros: u64| ['.', '1', '2', '3'][(micros.max(1).ilog10().saturating_sub(3) as usize).min(3)];
    let matrices = [
        grid(mesh, &mesh.lost, "Lost", ". none, 0 to 9 tenths, X all", &units::count, &loss_mark),
        grid(
            mesh,
            &mesh.join_to_ready_us,
            "Join-to-ready",
            ". under 10 ms, 1 under 100 ms, 2 under 1 s, 3 more",
            &|micros| units::time(micros as f64),
            &ready_mark,
        ),
    ];
    let matrices = match mesh.ranks.len() {
        0..=RANKS_WITH_MARKS => matrices.concat(),
        _ => "\n`mcast-probe report FILE --output mesh.html` draws the matrices of a saved report.\n".into(),
    };
    format!(
        "{}\n{}{matrices}{round_trips}{}",
        verdict_line(report, headline(report, mesh)),
        labelled(facts),
        findings(&report.findings)
    )
}

/// A row for each sender, and a column for each rank.
fn grid(
    mesh: &Mesh,
    matrix: &Matrix,
    title: &str,
    legend: &str,
    number: &dyn Fn(u64) -> String,
    mark: &dyn Fn(usize, u64) -> char,
) -> String {
    let (ranks, is_small) = (mesh.ranks.len().min(RANKS_WITH_MARKS), mesh.ranks.len() <= RANKS_WITH_NUMBERS);
    let host =
        |rank: u32| mesh.ranks.get(rank as usize).and_then(|rank| rank.port.as_ref()).map_or("?", |port| &port.host);
    let label = |&rank: &u32| printable(&format!("{rank:>2} {}", host(rank)));
    let labels: Vec<_> = mesh.senders.iter().take(RANKS_WITH_MARKS).map(label).collect();
    let width = labels.iter().map(|label| label.chars().count()).max().unwrap_or_default();
    let (legend, heading): (_, String) = match is_small {
        true => (String::new(), (0..ranks).map(|rank| format!("{rank:>9}")).collect()),
        false => (format!(" ({legend})"), (0..ranks).step_by(10).map(|rank| format!("{rank:<10}")).collect()),
    };
    let mut text = format!("\n{title}, from row to column{legend}\n{:width$} {}\n", "", heading.trim_end());
    for (row, (label, &sender)) in labels.iter().zip(&mesh.senders).enumerate() {
        let cell = |column: usize| {
            let value = figures::cell(matrix, row, column);
            let text = match is_small {
                _ if column == sender as usize => String::new(),
                true => shown(value, number),
                false => shown(value, |value| mark(row, value).into()),
            };
            format!("{text:>0$}", if is_small { 9 } else { 1 })
        };
        let _ = writeln!(text, "{}", format!("{label:width$} {}", (0..ranks).map(cell).collect::<String>()).trim_end());
    }
    text
}
