//! `compare` and `report` on saved runs. tests/fixtures/v1 holds real reports from the labs, which stay as they are.

mod compare;
mod findings;
mod formats;
#[path = "../support/probe.rs"]
mod probe;
mod reading;

use std::{fs, path::PathBuf, process::Command};

use probe::{BINARY, Finished};
use serde_json::Value;
use tempfile::TempDir;

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/v1");

fn fixture(name: &str) -> Vec<Value> {
    let text = fs::read_to_string(format!("{FIXTURES}/{name}.jsonl")).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn lines(reports: &[Value]) -> String {
    reports.iter().map(|report| format!("{report}\n")).collect()
}

/// A folder in which programs run.
struct Desk(TempDir);

impl Desk {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn save(&self, name: &str, contents: impl AsRef<[u8]>) -> &Self {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
        self
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// A shell line, in which `$0` is mcast-probe and `$1` the folder of fixtures.
    fn sh(&self, line: &str) -> Finished {
        probe::run(Command::new("sh").args(["-ec", line, BINARY, FIXTURES]).current_dir(&self.0))
    }

    fn run(&self, arguments: &str) -> Finished {
        self.sh(&format!("\"$0\" {arguments}"))
    }
}
