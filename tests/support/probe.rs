//! Runs the release binary and reads its reports. Include it with `#[path = "../support/probe.rs"] mod probe;`.
#![allow(dead_code, reason = "each test file uses a part")]

use std::{
    fs,
    io::{BufRead, BufReader, Read},
    process::{Child, Command, Stdio},
    sync::mpsc::{self, RecvTimeoutError},
    thread::{self, JoinHandle},
    time::Duration,
};

use mcast_probe::report::{Delivery, Finding, Report};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

pub const BINARY: &str = env!("CARGO_BIN_EXE_mcast-probe");
/// What `recv` says on standard error once a sender can reach it.
pub const JOINED: &str = "has joined";
/// Only a hang takes this long, even in a busy guest.
const DEADLINE: Duration = Duration::from_secs(60);

/// A program beside the test. Dropping it kills the program.
pub struct Running {
    child: Child,
    stdout: Option<JoinHandle<String>>,
    stderr_lines: mpsc::Receiver<String>,
    stderr: String,
}

#[derive(Debug)]
pub struct Finished {
    /// `None` when a signal killed it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

pub fn start(command: &mut Command) -> Running {
    let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let (mut stdout, stderr) = (child.stdout.take().unwrap(), BufReader::new(child.stderr.take().unwrap()));
    let (sender, stderr_lines) = mpsc::channel();
    thread::spawn(move || stderr.lines().map_while(Result::ok).try_for_each(|line| sender.send(line)));
    let stdout = thread::spawn(move || {
        let mut text = String::new();
        stdout.read_to_string(&mut text).map(|_| text).unwrap()
    });
    Running { child, stdout: Some(stdout), stderr_lines, stderr: String::new() }
}

pub fn run(command: &mut Command) -> Finished {
    start(command).finish()
}

impl Running {
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// A field of a thread's status in /proc, once a thread of that name runs.
    pub fn thread_status(&self, name: &str, field: &str) -> Option<String> {
        let threads = fs::read_dir(format!("/proc/{}/task", self.id())).unwrap().flatten();
        let mut statuses = threads.filter_map(|thread| fs::read_to_string(thread.path().join("status")).ok());
        let status = statuses.find(|status| status.starts_with(&format!("Name:\t{name}\n")))?;
        status.lines().find_map(|line| Some(line.strip_prefix(field)?.strip_prefix(":\t")?.to_owned()))
    }

    pub fn is_blasting(&self) -> bool {
        self.thread_status("send-0", "Name").is_some()
    }

    /// Returns the first line of standard error, from here on, that holds `text`.
    #[track_caller]
    pub fn wait_for(&mut self, text: &str) -> String {
        while let Some(line) = self.next_line() {
            if line.contains(text) {
                return line;
            }
        }
        panic!("it ended without saying {text:?}:\n{}{}", self.stderr, self.stdout.take().unwrap().join().unwrap());
    }

    /// Waits until a receiver has joined.
    #[track_caller]
    pub fn joined(mut self) -> Self {
        self.wait_for(JOINED);
        self
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.id() as i32), signal).unwrap();
    }

    #[track_caller]
    pub fn finish(mut self) -> Finished {
        while self.next_line().is_some() {}
        let (code, stdout) = (self.child.wait().unwrap().code(), self.stdout.take().unwrap().join().unwrap());
        Finished { code, stdout, stderr: std::mem::take(&mut self.stderr) }
    }

    #[track_caller]
    fn next_line(&mut self) -> Option<String> {
        let line = self.stderr_lines.recv_timeout(DEADLINE);
        assert!(line != Err(RecvTimeoutError::Timeout), "it hangs:\n{}", self.stderr);
        line.ok().inspect(|line| self.stderr += &format!("{line}\n"))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // It may have ended already.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Finished {
    #[track_caller]
    pub fn expect(&self, code: i32) -> &Self {
        assert_eq!(self.code, Some(code), "\n{}{}", self.stderr, self.stdout);
        self
    }

    /// The reports of a `--json` run that exited with `code`, without its `--interval` lines.
    #[track_caller]
    pub fn reports(&self, code: i32) -> Vec<Report> {
        let lines = self.expect(code).stdout.lines().filter(|line| !line.starts_with(r#"{"role":"interval""#));
        lines.map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// The same for exactly one report.
    #[track_caller]
    pub fn report(&self, code: i32) -> Report {
        let mut reports = self.reports(code);
        assert_eq!(reports.len(), 1, "{}", self.stdout);
        reports.remove(0)
    }
}

#[track_caller]
pub fn finding<'a>(report: &'a Report, code: &str) -> &'a Finding {
    let found = report.findings.iter().find(|finding| finding.code == code);
    found.unwrap_or_else(|| panic!("no {code} among {:#?}", report.findings))
}

/// The first delivery to a host.
#[track_caller]
pub fn delivery_to<'a>(report: &'a Report, host: &str) -> &'a Delivery {
    let found = report.deliveries.iter().find(|delivery| delivery.receiver.host == host);
    found.unwrap_or_else(|| panic!("no delivery to {host}: {:#?}", report.findings))
}

#[track_caller]
pub fn assert_has(text: &str, wanted: &str) {
    assert!(text.contains(wanted), "no {wanted:?} in:\n{text}");
}
