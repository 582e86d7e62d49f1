//! Where a measuring command's reports, notes and progress go.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    io::{self, IsTerminal},
    path::Path,
    process::ExitCode,
    time::Duration,
};

use anyhow::Context;
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

use super::{
    report_file::{Earlier, ReportFile},
    signals,
    spool::Spool,
};
use crate::{
    datapath::now,
    model::printable,
    report::{Interval, Report, Verdict, units::plural},
    session::{Observer, interrupt::Interrupt},
};

/// A run that is over by then shows no progress at all.
const FIRST_PROGRESS: Duration = Duration::from_millis(500);
const PROGRESS_GAP: Duration = Duration::from_millis(150);
/// Wrong usage, or a file that cannot be read or written. clap uses the same status.
pub const USAGE: u8 = 2;
const CANNOT_PRINT: &str = "cannot write to standard output";

pub struct Output {
    json: bool,
    pub labels: BTreeMap<String, String>,
    /// A rank other than 0 prints only its own errors, on standard error.
    pub quiet_rank: Option<u16>,
    file: RefCell<Option<ReportFile>>,
    stdout: Spool,
    stderr: Spool,
    /// Reports that only the file got, because nobody read standard output.
    unprinted: Cell<u64>,
    /// `None` unless standard error is a terminal.
    spinner: Option<ProgressBar>,
    progress_at: Cell<Duration>,
    worst: Cell<Verdict>,
}

impl Output {
    pub fn open(json: bool, file: Option<(&Path, Earlier)>, labels: BTreeMap<String, String>) -> anyhow::Result<Self> {
        let style = || ProgressStyle::with_template("{spinner} {wide_msg}").expect("the template is valid");
        Ok(Self {
            json,
            labels,
            quiet_rank: None,
            file: RefCell::new(file.map(|(path, earlier)| ReportFile::prepare(path, earlier)).transpose()?),
            stdout: Spool::new(io::stdout())?,
            stderr: Spool::new(io::stderr())?,
            unprinted: Cell::new(0),
            spinner: io::stderr().is_terminal().then(|| ProgressBar::new_spinner().with_style(style())),
            progress_at: Cell::new(now() + FIRST_PROGRESS),
            worst: Cell::new(Verdict::Pass),
        })
    }

    /// Saves and prints one report. While there is a file, a failure to print waits for [`Self::finish`].
    pub fn publish(
        &self,
        report: &impl Serialize,
        verdict: Verdict,
        summarise: impl FnOnce() -> String,
    ) -> anyhow::Result<()> {
        self.record(verdict);
        let mut file = self.file.borrow_mut();
        let line = if self.json || file.is_some() { serde_json::to_string(report)? + "\n" } else { String::new() };
        let saved = file.as_mut().map(|file| file.write(&line));
        let text = if self.json { line } else { summarise() };
        self.clear_progress();
        let Some(saved) = saved else { return self.stdout.write(text).context(CANNOT_PRINT) };
        self.unprinted.set(self.unprinted.get() + u64::from(!self.stdout.offer(text)));
        saved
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

    /// Waits for the readers of pipes, as any program does, but not once a signal has come.
    pub fn finish(&self, status: anyhow::Result<u8>) -> ExitCode {
        let file = self.file.borrow();
        if let unprinted @ 1.. = self.unprinted.get() {
            self.note(&format!(
                "standard output was not read, so {} went to --output only",
                plural(unprinted, "report")
            ));
        }
        let saved = file.as_ref().map_or(Ok(true), ReportFile::finish);
        let printed = match self.stdout.finish() {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe && file.is_some() => Ok(true),
            printed => printed.context(CANNOT_PRINT),
        };
        let status = status.and_then(|status| {
            let is_whole = saved? & printed?;
            Ok(signals::latest().filter(|_| !is_whole).map_or(status, |signal| 128 + signal))
        });
        let status = status.inspect_err(|error| self.note(&format!("{error:#}"))).unwrap_or(USAGE);
        // After a hang-up there is nowhere to write.
        let _ = self.stderr.finish();
        status.into()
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
        self.stderr.offer(format!("mcast-probe: {}\n", printable(text)));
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
        self.clear_progress();
        self.stdout.offer(line + "\n");
    }
}
