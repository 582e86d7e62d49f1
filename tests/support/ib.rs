//! Runs a test inside a fresh InfiniBand lab. Include it with `#[path = "support/ib.rs"] mod ib;`.
//!
//! ```ignore
//! in_lab(Lab::small().narrow("h1-2"), || {
//!     let groups = stdout_of(on("h0-1", "saquery").arg("-g"));
//! });
//! ```
#![allow(dead_code, reason = "each test file uses a part")]

use std::cell::Cell;
use std::ffi::OsStr;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

/// Which of a test's labs this process is inside, counting from 0.
const INSIDE: &str = "IB_TEST_LAB";
/// Printed by the inner run, so that one which ran nothing cannot pass.
const FINISHED: &str = "the lab's test body finished";
const LAB_DEADLINE: &str = "180s";
const WAIT_DEADLINE: Duration = Duration::from_secs(30);

/// A fat tree with the options of `scripts/labs/ib`. Hosts are hLEAF-N, and OpenSM runs on h0-0.
pub struct Lab {
    shape: [usize; 3],
    options: Vec<String>,
    partitions: Option<String>,
    isolated: bool,
}

impl Lab {
    pub fn new(leaves: usize, hosts_per_leaf: usize, spines: usize) -> Self {
        Self { shape: [leaves, hosts_per_leaf, spines], options: Vec::new(), partitions: None, isolated: false }
    }

    /// Eight hosts, h0-0 to h1-3.
    pub fn small() -> Self {
        Self::new(2, 4, 2)
    }

    fn with(mut self, words: &[&str]) -> Self {
        self.options.extend(words.iter().map(ToString::to_string));
        self
    }

    /// The text of OpenSM's partitions file.
    pub fn partitions(self, text: &str) -> Self {
        Self { partitions: Some(format!("{text}\n")), ..self }
    }

    /// A line of opensm.conf.
    pub fn sm_option(self, line: &str) -> Self {
        self.with(&["--sm-option", line])
    }

    /// Gives the lab a network and a host name of its own, with nothing but loopback, for programs that use TCP.
    pub fn isolated(self) -> Self {
        Self { isolated: true, ..self }
    }

    pub fn no_sm(self) -> Self {
        self.with(&["--no-sm"])
    }

    /// Gives a host a 1x link: 2.5 Gb/s where the others have 10.
    pub fn narrow(self, host: &str) -> Self {
        self.with(&["--narrow", host])
    }

    /// The size of the switches' multicast tables, a multiple of 32.
    pub fn mlids(self, count: u16) -> Self {
        self.with(&["--mlids", &count.to_string()])
    }

    /// Turns the congestion-control model on. A key of 0 admits everyone.
    pub fn congestion_control(self, key: u64) -> Self {
        self.with(&["--congestion-control", "--cc-key", &format!("{key:#x}")])
    }
}

/// Runs the calling test again inside a new lab, where it runs `body`. Whatever the body started
/// is killed at its end. Code outside the body runs in both processes. mcast-probe's sends complete late.
pub fn in_lab(lab: Lab, body: impl FnOnce()) {
    thread_local!(static LABS: Cell<u32> = const { Cell::new(0) });
    let ordinal = LABS.replace(LABS.get() + 1).to_string();
    if let Ok(inside) = env::var(INSIDE) {
        if inside == ordinal {
            body();
            println!("{FINISHED}");
        }
        return;
    }
    let scratch = tempfile::tempdir().unwrap();
    let mut command = Command::new(if lab.isolated { "unshare" } else { "env" });
    if lab.isolated {
        let network = "hostname localhost; ip link set lo up; exec \"$@\"";
        command.args((!nix::unistd::geteuid().is_root()).then_some("--map-root-user"));
        command.args(["--net", "--uts", "sh", "-ec", network, "sh"]);
    }
    command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/labs/ib"));
    if let Some(text) = lab.partitions {
        let path = scratch.path().join("partitions.conf");
        fs::write(&path, text).unwrap();
        command.arg("--partitions").arg(path);
    }
    command.args(lab.options).args(lab.shape.map(|count| count.to_string())).args([
        "timeout",
        "--verbose",
        LAB_DEADLINE,
    ]);
    // Not for stock programs: mckey leaves without waiting for its sends.
    command.env("SIMHCA_LATE_SENDS", "mcast-probe");
    run_again(command.arg(env::current_exe().unwrap()).env(INSIDE, ordinal));
}

/// Inside a lab, runs the calling test once more on a host, where it runs `body` and ends. For
/// tests that call verbs or umad themselves. Use it once, as the first thing in the lab's body.
pub fn on_host(options: &[&str], host: &str, body: impl FnOnce()) {
    if env::var_os("SIMHCA_ADDRESS").is_none() {
        return run_again(&mut on_with(options, host, env::current_exe().unwrap()));
    }
    body();
    println!("{FINISHED}");
    std::process::exit(0);
}

/// As `on_host`, for a body that the adapter must abort. Returns its standard error.
pub fn aborts_on_host(options: &[&str], host: &str, body: impl FnOnce()) -> String {
    if env::var_os("SIMHCA_ADDRESS").is_some() {
        on_host(options, host, body);
    }
    let output = output_of_test(on_with(options, host, "prlimit").arg("--core=0").arg(env::current_exe().unwrap()));
    assert_eq!(output.status.signal(), Some(libc::SIGABRT), "{output:?}");
    String::from_utf8_lossy(&output.stderr).into_owned()
}

/// Completes and runs a command line that ends in this test program.
fn output_of_test(command: &mut Command) -> Output {
    command.arg(thread::current().name().expect("call this on the test's own thread"));
    command.args(["--exact", "--include-ignored", "--nocapture"]).output().unwrap()
}

fn run_again(command: &mut Command) {
    let output = output_of_test(command);
    let stdout = String::from_utf8_lossy(&output.stdout);
    print!("{stdout}{}", String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success() && stdout.contains(FINISHED), "the test failed in its lab: {}", output.status);
}

/// A program on a host. The child's process id is the program's own.
pub fn on(host: &str, program: impl AsRef<OsStr>) -> Command {
    on_with(&[], host, program)
}

/// As `on`, with options such as `--no-umad` or `--pkey=0x8001`.
pub fn on_with(options: &[&str], host: &str, program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new("on");
    command.args(options).arg(host).arg(program).stdin(Stdio::null());
    command
}

/// Runs a command that must succeed.
#[track_caller]
pub fn stdout_of(command: &mut Command) -> String {
    let output = command.stderr(Stdio::inherit()).output().unwrap();
    let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
    assert!(output.status.success(), "{command:?}: {}\n{stdout}", output.status);
    stdout
}

/// Runs `labctl`, as in `labctl(&["loss", "h1-2", "1"])`.
#[track_caller]
pub fn labctl(words: &[&str]) -> String {
    stdout_of(Command::new("labctl").args(words)).trim_end().to_owned()
}

/// Polls until the condition holds, and fails the test if it never does.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < WAIT_DEADLINE, "still waiting until {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

pub fn address(host: &str) -> String {
    labctl(&["address", host])
}

pub fn lid(host: &str) -> u16 {
    labctl(&["lid", host]).parse().unwrap()
}

/// Runs a heavy sweep to its end.
pub fn sweep() {
    labctl(&["sweep", "--wait"]);
}

/// Runs `body` while a heavy sweep stands still, so that the SA answers and no switch is programmed. Then lets the
/// sweep run to its end.
pub fn in_held_sweep<T>(body: impl FnOnce() -> T) -> T {
    labctl(&["sweep", "--hold"]);
    let outcome = body();
    labctl(&["release-sweep"]);
    outcome
}

/// An ibsim console command, such as `PerformanceSet "leaf1"[3] PortCounters.PortXmitDiscards=42`.
pub fn console(command: &str) -> String {
    labctl(&["console", command])
}

pub fn unlink(host: &str) {
    console(&format!("Unlink \"{host}\"[1]"));
}

/// The port becomes active a little later, once the SM has seen it.
pub fn relink(host: &str) {
    console(&format!("ReLink \"{host}\"[1]"));
}

/// Starts an OpenSM, which stands by if there is a master, and waits until it is up.
pub fn start_sm(host: &str) {
    labctl(&["start-sm", host]);
}

pub fn kill_sm(host: &str) {
    labctl(&["kill-sm", host]);
}

/// Freezes an OpenSM, so that the SA is silent.
pub fn stop_sm(host: &str) {
    labctl(&["stop-sm", host]);
}

pub fn resume_sm(host: &str) {
    labctl(&["resume-sm", host]);
}

/// A file in the lab's folder, such as `journal`, `opensm-h0-0.log` or `partitions.conf`.
pub fn lab_file(name: &str) -> PathBuf {
    PathBuf::from(env::var_os("SIMHCA_LAB").expect("call this inside `in_lab`")).join(name)
}

/// The journal's entries of one kind, such as "joined h0-1", oldest first: each one's time, and the rest of its line.
pub fn journal(kind: &str) -> Vec<(Duration, String)> {
    let text = fs::read_to_string(lab_file("journal")).unwrap();
    let entry = |line: &str| {
        let (time, entry) = line.strip_suffix('\n')?.split_once(' ')?;
        let rest = entry.strip_prefix(kind).filter(|rest| rest.is_empty() || rest.starts_with(' '))?;
        Some((Duration::from_nanos(time.parse().unwrap()), rest.trim_start().to_owned()))
    };
    text.split_inclusive('\n').filter_map(entry).collect()
}

/// The MLID of each join that this host's programs have completed, oldest first.
pub fn joined_mlids(host: &str) -> Vec<String> {
    let joins = journal(&format!("joined {host}"));
    joins.iter().filter_map(|(_, group)| Some(group.split_once(' ')?.0.to_owned())).collect()
}

/// The packets that a host has dropped for want of a posted receive.
pub fn out_of_buffer(host: &str) -> u64 {
    let path = lab_file(&format!("sys/{host}/class/infiniband/sim0/ports/1/hw_counters/out_of_buffer"));
    stdout_of(on(host, "cat").arg(path)).trim().parse().unwrap()
}
