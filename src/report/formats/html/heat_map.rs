//! A mesh's matrices. In a large mesh a square stands for a block of pairs and shows the worst of them, so that one
//! bad pair, sender or receiver still shows.

use std::ops::Range;

use maud::{Markup, html};

use super::{chart, table};
use crate::{
    measure::median,
    model::printable,
    report::{
        formats::{
            figures::{self, Unit},
            tables::Table,
        },
        mesh::{Matrix, Mesh},
        units::{self, shown},
    },
};

/// Squares along a side: 6 pixels each on a phone.
const MAX_SQUARES: usize = 50;
const MAX_TICKS: usize = 8;
const LISTED_PAIRS: usize = 10;
const CLASSES: [&str; 5] = ["h0", "h1", "h2", "h3", "h4"];

struct Map<'a> {
    title: &'static str,
    matrix: &'a Matrix,
    /// 1 when more is worse, and -1 when less is.
    worse: f64,
    show: fn(f64) -> String,
    /// Where each colour but the last ends, from good to bad.
    steps: [f64; 4],
}

/// A pair's value, its row and its column.
type MeasuredPair = (u64, usize, usize);

pub fn render(mesh: &Mesh) -> Markup {
    let values = |matrix: &Matrix| matrix.iter().flatten().flatten().map(|&value| value as f64).collect::<Vec<_>>();
    let typical = |matrix| median(&mut values(matrix)).unwrap_or(0.0).max(1.0);
    let (ready, rate) = (typical(&mesh.join_to_ready_us).max(mesh.probe_gap_us as f64), typical(&mesh.messages_per_s));
    let most_lost = values(&mesh.lost).into_iter().fold(0.0, f64::max);
    let maps = [
        Map {
            title: "Lost messages",
            matrix: &mesh.lost,
            worse: 1.0,
            show: |lost| units::count(lost as u64),
            steps: [0.0, 0.01, 0.1, 0.5].map(|share| (share * most_lost).ceil()),
        },
        Map {
            title: "Join-to-ready",
            matrix: &mesh.join_to_ready_us,
            worse: Unit::Us.worse(),
            show: units::time,
            steps: [2.0, 4.0, 10.0, 100.0].map(|times| times * ready),
        },
        Map {
            title: "Throughput",
            matrix: &mesh.messages_per_s,
            worse: Unit::MessagesPerS.worse(),
            show: units::message_rate,
            steps: [0.8, 0.6, 0.4, 0.2].map(|share| share * rate),
        },
    ];
    let (rows, columns) = (blocks(mesh.senders.len()), blocks(mesh.ranks.len()));
    html! {
        div.figures { @for map in &maps { (map.draw(mesh, &rows, &columns)) } }
        p.note {
            "A row is a sending rank and a column a receiving rank. Point at a square for its hosts."
            @if let Some(block) = columns.first().filter(|block| block.len() > 1) {
                " Each square shows the worst pair among " (block.len()) " receivers and "
                (units::plural(rows.first().map_or(0, |block| block.len() as u64), "sender")) "."
            }
        }
        (table(&lossy_pairs(mesh)))
    }
}

fn blocks(length: usize) -> Vec<Range<usize>> {
    let size = length.div_ceil(MAX_SQUARES).max(1);
    (0..length).step_by(size).map(|start| start..length.min(start + size)).collect()
}

fn pairs(matrix: &Matrix, rows: Range<usize>, columns: Range<usize>) -> impl Iterator<Item = MeasuredPair> {
    rows.flat_map(move |row| {
        columns.clone().filter_map(move |column| Some((figures::cell(matrix, row, column)?, row, column)))
    })
}

impl Map<'_> {
    fn level(&self, value: u64) -> usize {
        self.steps.iter().filter(|&&step| value as f64 * self.worse > step * self.worse).count()
    }

    /// The class and the tip of one square; nothing for a rank with itself.
    fn square(&self, mesh: &Mesh, rows: &Range<usize>, columns: &Range<usize>) -> Option<(&'static str, String)> {
        let pair =
            |row: usize, column| format!("{} → {}", mesh.rank_name(mesh.senders[row]), mesh.rank_name(column as u32));
        let unmeasured = rows.clone().find_map(|row| {
            let is_gap = |&column: &usize| {
                column != mesh.senders[row] as usize && figures::cell(self.matrix, row, column).is_none()
            };
            Some((row, columns.clone().find(is_gap)?))
        });
        let badness = |pair: &MeasuredPair| pair.0 as f64 * self.worse;
        let worst = pairs(self.matrix, rows.clone(), columns.clone()).max_by(|a, b| badness(a).total_cmp(&badness(b)));
        match (worst.filter(|worst| unmeasured.is_none() || self.level(worst.0) > 0), unmeasured) {
            (Some((value, row, column)), _) => {
                Some((CLASSES[self.level(value)], format!("{}: {}", pair(row, column), (self.show)(value as f64))))
            }
            (None, gap) => gap.map(|(row, column)| ("hn", format!("{}: not measured", pair(row, column)))),
        }
    }

    fn legend(&self) -> Markup {
        let (within, beyond) = if self.worse > 0.0 { ("≤", ">") } else { ("≥", "<") };
        let used = (0..4).filter(|&level| level == 0 || self.steps[level] != self.steps[level - 1]);
        let steps = used.map(|level| (CLASSES[level], format!("{within} {}", (self.show)(self.steps[level]))));
        let rest = [("h4", format!("{beyond} {}", (self.show)(self.steps[3]))), ("hn", "not measured".into())];
        chart::legend(steps.chain(rest).map(|(class, text)| (class.into(), text)))
    }

    fn draw(&self, mesh: &Mesh, rows: &[Range<usize>], columns: &[Range<usize>]) -> Markup {
        let ticks = |blocks: &[Range<usize>]| {
            let marked = blocks.iter().enumerate().step_by(blocks.len().div_ceil(MAX_TICKS).max(1));
            let tick =
                |(at, block): (usize, &Range<usize>)| ((at as f64 + 0.5) * 100.0 / blocks.len() as f64, block.start);
            marked.map(tick).collect::<Vec<_>>()
        };
        html! {
            figure {
                figcaption { (self.title) }
                div.map {
                    svg viewBox={ "0 0 " (columns.len()) " " (rows.len()) } preserveAspectRatio="none" role="img"
                        aria-label=(self.title) {
                        @for (y, senders) in rows.iter().enumerate() { @for (x, receivers) in columns.iter().enumerate() {
                            @if let Some((class, tip)) = self.square(mesh, senders, receivers) {
                                rect class=(class) x=(x) y=(y) width="1" height="1" { title { (printable(&tip)) } }
                            }
                        } }
                    }
                    @for (at, rank) in ticks(columns) { span.x style=(format!("left:{at:.1}%")) { (rank) } }
                    @for (at, row) in ticks(rows) { span.y style=(format!("top:{at:.1}%")) { (mesh.senders[row]) } }
                }
                (self.legend())
            }
        }
    }
}

fn lossy_pairs(mesh: &Mesh) -> Table {
    let mut lossy: Vec<_> =
        pairs(&mesh.lost, 0..mesh.senders.len(), 0..mesh.ranks.len()).filter(|pair| pair.0 > 0).collect();
    lossy.sort_by_key(|pair| std::cmp::Reverse(pair.0));
    let rows = lossy.iter().take(LISTED_PAIRS).map(|&(lost, row, column)| {
        let ready = shown(figures::cell(&mesh.join_to_ready_us, row, column), |time| units::time(time as f64));
        [mesh.rank_name(mesh.senders[row]), mesh.rank_name(column as u32), units::count(lost), ready]
    });
    let heading = ["From rank", "To rank", "Lost", "Ready in"];
    Table { hidden: lossy.len().saturating_sub(LISTED_PAIRS), ..Table::new(heading, rows) }
}
