//! A comparison in each of its formats.

use maud::html;

use super::comparison::{Change, Comparison, Conclusion, Judgement, Row};
use crate::{
    model::printable,
    report::{
        formats::{
            self, csv,
            figures::{self, Subject, Unit},
            junit::{self, Case, CaseResult, Suite},
            setup::spelling,
            tables::Table,
        },
        units::{self, shown},
    },
};

/// Longer tables keep their worst rows. JSON, CSV and JUnit have all.
const MAX_ROWS: usize = 100;
const MAX_LINES: usize = 20;
const MAX_VALUES: usize = 3;
const ROW_HEADING: [&str; 8] =
    ["Receiver", "metric", "baseline", "current", "change", "interval", "tolerance", "verdict"];
const CHANGE_HEADING: [&str; 4] = ["Also changed", "where", "baseline", "current"];

impl Row {
    fn signed(&self, change: f64) -> String {
        let size = if self.unit == Unit::Us { units::time(change.abs()) } else { figures::percent(change.abs()) };
        format!("{}{size}", if change < 0.0 { "-" } else { "+" })
    }

    fn cells(&self, with_setup: bool) -> [String; 8] {
        let verdict = match self.verdict {
            Judgement::Regressed => "REGRESSED".into(),
            Judgement::TooFewRuns => format!("too few ({} and {})", self.baseline_runs, self.current_runs),
            other => spelling(&other),
        };
        [
            if with_setup { format!("{}: {}", self.setup, self.subject) } else { self.subject.to_string() },
            self.metric.title().into(),
            self.unit.show(self.baseline),
            shown(self.current, |value| self.unit.show(value)),
            shown(self.change, |change| self.signed(change)),
            shown(self.interval, |[low, high]| format!("{} to {}", self.signed(low), self.signed(high))),
            self.signed(self.tolerance * self.unit.worse()),
            verdict,
        ]
    }
}

impl Change {
    fn cells(&self) -> [String; 4] {
        let list = |values: &[String]| match values.len() {
            0 => "unknown".into(),
            1..=MAX_VALUES => values.join(", "),
            count => format!("{} and {} more", values[..MAX_VALUES].join(", "), count - MAX_VALUES),
        };
        [self.what.clone(), self.place.clone(), list(&self.baseline), list(&self.current)]
    }
}

impl Comparison {
    fn count(&self, verdict: Judgement) -> u64 {
        self.rows.iter().filter(|row| row.verdict == verdict).count() as u64
    }

    /// Holds no text from a report.
    fn headline(&self) -> String {
        let figures = units::plural(self.rows.len() as u64, "figure");
        let (regressed, unclear) = (self.count(Judgement::Regressed), self.count(Judgement::Unclear));
        match self.verdict {
            Conclusion::Fail if self.problems.is_empty() => format!("FAIL: {regressed} of {figures} regressed"),
            Conclusion::Fail => {
                format!("FAIL: runs or receivers are missing or failed; {regressed} of {figures} regressed")
            }
            Conclusion::TooFewRuns if self.count(Judgement::TooFewRuns) > 0 => {
                format!("TOO FEW RUNS: {} on each side are needed for {figures}", self.runs_needed)
            }
            Conclusion::TooFewRuns => format!("TOO FEW RUNS: {unclear} of {figures} too noisy to tell"),
            Conclusion::Pass if unclear > 0 => {
                format!("PASS: no regression shown; {unclear} of {figures} too noisy to tell")
            }
            Conclusion::Pass => format!("PASS: no regression in {figures}"),
        }
    }

    fn method(&self) -> String {
        format!(
            "Medians of {} and {}. The intervals hold all together with {} confidence.",
            units::plural(self.baseline_runs, "baseline run"),
            units::plural(self.current_runs, "current run"),
            figures::percent(100.0 - 200.0 * self.false_alarm_risk)
        )
    }

    fn row_cells(&self) -> impl Iterator<Item = [String; 8]> {
        let with_setup = self.rows.iter().any(|row| row.setup != self.rows[0].setup);
        let mut rows: Vec<_> = self.rows.iter().collect();
        if rows.len() > MAX_ROWS {
            let harm = |row: &Row| row.change.unwrap_or(0.0) * row.unit.worse() / row.tolerance.max(1e-9);
            rows.sort_by(|a, b| a.verdict.cmp(&b.verdict).then(harm(b).total_cmp(&harm(a))));
        }
        rows.into_iter().map(move |row| row.cells(with_setup))
    }

    fn tables(&self) -> [Table; 4] {
        let list =
            |title, lines: &[String]| Table::new([title], lines.iter().map(|line| [line.clone()])).first(MAX_LINES);
        [
            list("Missing or failed", &self.problems),
            Table::new(ROW_HEADING, self.row_cells()).first(MAX_ROWS),
            Table::new(CHANGE_HEADING, self.changes.iter().map(Change::cells)).first(2 * MAX_LINES),
            list("Notes", &self.notes),
        ]
    }

    pub fn text(&self) -> String {
        let list = |table: &Table| {
            let lines: String = table.rows.iter().map(|row| format!("\n  {}", printable(&row[0]))).collect();
            (!lines.is_empty()).then(|| format!("{}{lines}", table.heading[0]))
        };
        let tables = self.tables();
        let bodies = [list(&tables[0]), tables[1].text(), tables[2].text(), list(&tables[3])];
        let parts = bodies.into_iter().zip(&tables).filter_map(|(body, table)| {
            Some(format!("\n{}\n{}", body?, table.footnote().map_or(String::new(), |note| note + "\n")))
        });
        format!("{}\n{}\n{}", self.headline(), self.method(), parts.collect::<String>())
    }

    pub fn markdown(&self) -> String {
        let tables: String = self.tables().iter().map(formats::markdown::table).collect();
        format!("## mcast-probe {}\n\n{}\n{tables}", self.headline(), self.method())
    }

    pub fn html(&self) -> String {
        let body = html! { p { (self.method()) } @for table in self.tables() { (formats::html::table(&table)) } };
        formats::html::page(&self.headline(), self.verdict == Conclusion::Pass, &body)
    }

    pub fn csv(&self) -> String {
        let heading = "setup,kind,host,device,port,metric,unit,baseline_runs,current_runs,baseline,current,\
            change,change_low,change_high,tolerance,verdict\r\n";
        let line = |row: &Row| {
            let kind = match row.subject {
                Subject::Group => "group",
                Subject::Receiver(_) => "receiver",
                Subject::Sender(_) => "sender",
            };
            let [low, high] = [0, 1].map(|end| row.interval.map(|ends| ends[end]));
            let numbers =
                [Some(row.baseline), row.current, row.change, low, high, Some(row.tolerance)].map(csv::number);
            let names = [csv::text(&row.setup), kind.into(), csv::port(row.subject.port()), spelling(&row.metric)];
            let counts = format!("{},{},{}", spelling(&row.unit), row.baseline_runs, row.current_runs);
            format!("{},{counts},{},{}\r\n", names.join(","), numbers.join(","), spelling(&row.verdict))
        };
        [heading.into()].into_iter().chain(self.rows.iter().map(line)).collect()
    }

    pub fn junit(&self) -> String {
        let row_case = |row: &Row| {
            let [name, metric, baseline, current, change, interval, tolerance, verdict] = row.cells(true);
            let outcome = match row.verdict {
                Judgement::Regressed => CaseResult::Failed,
                Judgement::TooFewRuns => CaseResult::Error,
                Judgement::Unclear if self.verdict == Conclusion::TooFewRuns => CaseResult::Error,
                Judgement::Unclear => CaseResult::Skipped,
                Judgement::Improved | Judgement::Ok => CaseResult::Passed,
            };
            let message = format!("{verdict}: {baseline} to {current}, {change} ({interval}), tolerance {tolerance}");
            Case { name: format!("{name} {metric}"), outcome, message }
        };
        let complete = Case {
            name: "every run and receiver is present and passed".into(),
            outcome: if self.problems.is_empty() { CaseResult::Passed } else { CaseResult::Failed },
            message: self.problems.join("; "),
        };
        let property =
            |[what, place, before, after]: [String; 4]| (format!("{what} ({place})"), format!("{before} to {after}"));
        junit::document(&[Suite {
            name: "compare".into(),
            properties: self.changes.iter().map(Change::cells).map(property).collect(),
            cases: [complete].into_iter().chain(self.rows.iter().map(row_case)).collect(),
        }])
    }
}
