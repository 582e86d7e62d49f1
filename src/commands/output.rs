//! Where a measuring command's reports, notes and progress go.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    io::{self, IsTerminal, Write},
    path::Path,
    time::Duration,
};

use anyhow::Context;
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

use super::report_file::ReportFile;
use crate::{
    datapath::now,
    model::printable,
    report::{Interval, Report, Verdict},
    session::{Observer, interrupt::Interrupt},
};

/// A run that is over by then shows no progress at all.
const FIRST_PROGRESS: Duration = Duration::from_millis(500);
const PROGRESS_GAP: Duration = Duration::from_millis(150);

pub struct Output {
    json: bool,
    pub labels: BTreeMap<String, String>,
    /// A rank other than 0 prints only its own errors, on standard error.
    pub quiet_rank: Option<u16>,
    file: RefCell<Option<ReportFile>>,
    /// `None` unless standard error is a terminal.
    spinner: Option<ProgressBar>,
    progress_at: Cell<Duration>,
    worst: Cell<Verdict>,
}

impl Output {
    pub fn open(json: bool, file: Option<&Path>, labels: BTreeMap<String, String>) -> anyhow::Result<Self> {
        let style = || ProgressStyle::with_template("{spinner} {wide_msg}").expect("the template is valid");
        Ok(Self {
            json,
            labels,
            quiet_rank: None,
            file: RefCell::new(file.map(ReportFile::prepare).transpose()?),
            spinner: io::stderr().is_terminal().then(|| ProgressBar::new_spinner().with_style(style())),
            progress_at: Cell::new(now() + FIRST_PROGRESS),
            worst: Cell::new(Verdict::Pass),
        })
    }

    /// Saves and prints one report. If either fails, the other is still done.
    pub fn publish(
        &self,
        report: &impl Serialize,
        verdict: Verdict,
        summarise: impl FnOnce() -> String,
    ) -> anyhow::Result<()> {
        self.record(verdict);
        let mut file = self.file.borrow_mut();
        let line = if self.json || file.is_some() { serde_json::to_string(report)? + "\n" } else { String::new() };
        let saved = file.as_mut().map_or(Ok(()), |file| file.write(&line));
        saved.and(self.print(&if self.json { line } else { summarise() }))
    }

    pub fn publish_run(&self, report: Report, summarise: impl FnOnce(&Report) -> String) -> anyhow::Result<()> {
        let report = Report { labels: self.labels.clone(), ..report };
        let Some(rank) = self.quiet_rank else { return self.publish(&report, report.verdict, || summarise(&report)) };
        self.record(report.verdict);
        if let Some(finding) = report.errors().next() {
            self.note(&format!("rank {rank}: {}. {}", finding.message, finding.advice));
        }
        Ok(())
    }

    fn record(&self, verdict: Verdict) {
        self.worst.set(self.worst.get().max(verdict));
    }

    pub fn worst(&self) -> Verdict {
        self.worst.get()
    }

    /// `cut_short` is whether a signal, if one came, ended work that no report shows as interrupted.
    pub fn exit_status(&self, interrupt: &Interrupt, cut_short: bool) -> u8 {
        let signal = interrupt.signal().filter(|_| cut_short || self.worst() == Verdict::Interrupted);
        match (signal, self.worst()) {
            (Some(signal), _) => 128 + signal as u8,
            (_, Verdict::Pass) => 0,
            (_, Verdict::Fail) => 1,
            (_, Verdict::NotReady) => 3,
            (_, Verdict::Error | Verdict::Interrupted) => 4,
        }
    }

    fn print(&self, text: &str) -> anyhow::Result<()> {
        self.clear_progress();
        let mut out = io::stdout().lock();
        out.write_all(text.as_bytes()).and_then(|()| out.flush()).context("cannot write to standard output")
    }

    fn clear_progress(&self) {
        if let Some(spinner) = &self.spinner {
            spinner.finish_and_clear();
        }
    }
}

impl Observer for Output {
    fn note(&self, text: &str) {
        self.clear_progress();
        // After a hang-up there is nowhere to write, and the report must still be saved.
        let _ = writeln!(io::stderr(), "mcast-probe: {}", printable(text));
    }

    fn progress(&self, describe: &dyn Fn() -> String) {
        let Some(spinner) = self.spinner.as_ref().filter(|_| now() >= self.progress_at.get()) else { return };
        self.progress_at.set(now() + PROGRESS_GAP);
        if spinner.is_finished() {
            spinner.reset();
        }
        spinner.set_message(printable(&describe()));
        spinner.tick();
    }

    fn interval(&self, interval: &Interval) {
        let line = if self.json { serde_json::to_string(interval).unwrap_or_default() } else { interval.to_string() };
        // A closed output shows again, as an error, when the report is printed.
        let _ = self.print(&(line + "\n"));
    }
}
