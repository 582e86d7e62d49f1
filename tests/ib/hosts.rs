//! mcast-probe and the stock tools on the lab's hosts.

use std::{fs, process::Command};

use mcast_probe::report::{Interval, Report};
use tempfile::NamedTempFile;

use crate::{
    ib::{eventually, on, on_with, stdout_of},
    probe::{self, BINARY, Running},
};

/// On different leaves of `Lab::small`.
pub const SENDER: &str = "h0-1";
pub const RECEIVER: &str = "h1-2";
/// Runs no mcast-probe, so its queries disturb none.
const ONLOOKER: &str = "h0-3";
/// The default group in the default partition, and the first MLID after the broadcast group's.
pub const MGID: &str = "ff12:4001:ffff::fff:4d4d";
pub const MLID: &str = "0xc001";

/// `host` may start with options of `on`, as in "--no-umad h0-1".
pub fn mcast_probe(host: &str, arguments: &str) -> Command {
    let words: Vec<_> = host.split(' ').collect();
    let (host, options) = words.split_last().unwrap();
    let mut command = on_with(options, host, BINARY);
    command.args(arguments.split_whitespace());
    command
}

/// A receiver that has joined.
pub fn recv(host: &str, arguments: &str) -> Running {
    probe::start(&mut mcast_probe(host, &format!("recv --json {arguments}"))).joined()
}

/// Keeps a port in the default group, and answers no sender of the tests.
pub fn bystander(host: &str) -> Running {
    recv(host, "--keep --session bystander --snapshot none")
}

pub fn start_send(host: &str, arguments: &str) -> Running {
    probe::start(&mut mcast_probe(host, &format!("send --json {arguments}")))
}

#[track_caller]
pub fn send_from(host: &str, arguments: &str, code: i32) -> Report {
    start_send(host, arguments).finish().report(code)
}

#[track_caller]
pub fn send(arguments: &str, code: i32) -> Report {
    send_from(SENDER, arguments, code)
}

/// A sender whose `--interval` lines can be read while it runs.
pub struct Blast {
    pub sender: Running,
    output: NamedTempFile,
}

impl Blast {
    /// Returns once every receiver has data.
    pub fn start(arguments: &str) -> Self {
        let output = NamedTempFile::new().unwrap();
        let line = format!("exec \"$0\" send --json --interval 100ms {arguments} >\"$1\"");
        let blast =
            Self { sender: probe::start(on(SENDER, "sh").args(["-c", &line, BINARY]).arg(output.path())), output };
        blast.await_more_deliveries();
        blast
    }

    /// The count of the receiver that has least.
    fn received(&self) -> u64 {
        let text = fs::read_to_string(&self.output).unwrap();
        let last = text.lines().rev().find_map(|line| serde_json::from_str::<Interval>(line).ok());
        last.and_then(|line| line.receivers.iter().map(|receiver| receiver.received).min()).unwrap_or(0)
    }

    pub fn await_more_deliveries(&self) {
        // The first rise may be old news.
        for _ in 0..2 {
            let before = self.received();
            eventually("messages arrive", || {
                let text = fs::read_to_string(&self.output).unwrap();
                assert!(!text.contains("schema_version"), "the blast is over: {text}");
                self.received() > before
            });
        }
    }

    #[track_caller]
    pub fn report(self, code: i32) -> Report {
        let ended = self.sender.finish();
        probe::Finished { stdout: fs::read_to_string(self.output).unwrap(), ..ended }.report(code)
    }
}

/// The output of a stock tool.
#[track_caller]
pub fn tool(line: &str) -> String {
    let (program, arguments) = line.split_once(' ').unwrap();
    stdout_of(on(ONLOOKER, program).args(arguments.split(' ')))
}

/// Each value of a field in the dotted output of the diagnostic tools.
pub fn fields<'a>(text: &'a str, name: &str) -> Vec<&'a str> {
    let value = |line: &'a str| {
        Some(line.trim().strip_prefix(name)?.trim_start_matches(':').strip_prefix('.')?.trim_start_matches('.'))
    };
    text.lines().filter_map(value).collect()
}

/// The ports in a group, as `saquery` lists them with the SA's key.
pub fn members(mgid: &str) -> Vec<String> {
    let records = tool(&format!("saquery --smkey 1 MCMR --mgid {mgid}"));
    let mut ports = Vec::from_iter(fields(&records, "PortGid").into_iter().map(String::from));
    ports.sort_unstable();
    ports
}

pub fn codes(report: &Report) -> Vec<&str> {
    report.findings.iter().map(|finding| finding.code.as_str()).collect()
}

#[track_caller]
pub fn assert_no_key(run: &probe::Finished, key: u64) {
    let shown = format!("{}{}", run.stdout, run.stderr).to_lowercase();
    assert!(!shown.contains(&format!("{key:x}")) && !shown.contains(&key.to_string()), "{shown}");
}
