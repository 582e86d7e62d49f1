//! Starts a lab, runs a command in it, and leaves nothing behind.

use crate::control::{Controller, FIRST_SM_HOST};
use crate::fabric;
use anyhow::{Context, ensure};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::SignalFd;
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;
use simhca::message::Request;
use simhca::paths::{LAB_VARIABLE, Lab};
use simhca::settings::parse_hex;
use simhca::subnet::{MAX_HOSTS, Subnet};
use simhca::topology::Topology;
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{fs, thread};

/// Up to this many hosts, all join the broadcast group at the start. Beyond, each does on first use.
const EAGER_HOSTS: usize = 128;
/// How long an interrupted command has to finish.
const GRACE: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Options {
    /// OpenSM's partitions file
    #[arg(long, value_name = "FILE")]
    partitions: Option<PathBuf>,
    /// A line for opensm.conf, such as 'sa_key 7'
    #[arg(long, value_name = "LINE")]
    sm_option: Vec<String>,
    /// Start no SM
    #[arg(long)]
    no_sm: bool,
    /// Give this host a 1x link
    #[arg(long, value_name = "HOST")]
    narrow: Vec<String>,
    /// The size of the switches' multicast tables, rounded up to a multiple of 32
    #[arg(long, default_value_t = 1024, value_parser = clap::value_parser!(u16).range(32..=1024))]
    mlids: u16,
    /// Answer congestion-control queries from a model
    #[arg(long)]
    congestion_control: bool,
    /// The CC_Key that the model demands, in hexadecimal
    #[arg(long, default_value = "0", value_parser = parse_hex, requires = "congestion_control")]
    cc_key: u64,
    leaves: usize,
    hosts: usize,
    spines: usize,
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
    command: Vec<OsString>,
}

enum Event {
    Started(anyhow::Result<Option<String>>),
    Signal { signal: Signal, from_terminal: bool },
}

/// Kills every process that descends from this one. As a subreaper it inherits the orphans.
struct Descendants;

impl Drop for Descendants {
    fn drop(&mut self) {
        loop {
            let threads = fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
            let lists: String = threads.flat_map(|thread| fs::read_to_string(thread.path().join("children"))).collect();
            let children: Vec<_> = lists.split_whitespace().flat_map(str::parse).map(Pid::from_raw).collect();
            if children.is_empty() {
                return;
            }
            for child in children {
                let _ = kill(child, Signal::SIGKILL).and_then(|()| waitpid(child, None));
            }
        }
    }
}

pub fn run(options: &Options) -> anyhow::Result<u8> {
    let topology = Topology { leaves: options.leaves, hosts_per_leaf: options.hosts, spines: options.spines };
    ensure!(
        (1..=MAX_HOSTS).contains(&topology.hosts()) && options.leaves < 255 && options.hosts + options.spines < 255,
        "a lab has 1 to {MAX_HOSTS} hosts, and a switch at most 254 ports"
    );
    ensure!(options.spines > 0 || options.leaves == 1, "several leaves need a spine");
    let (events, inbox) = mpsc::channel();
    watch_signals(events.clone())?;
    prctl::set_child_subreaper(true)?;
    prctl::set_pdeathsig(Signal::SIGTERM)?;

    let folder = tempfile::Builder::new().prefix("simhca-").rand_bytes(10).tempdir_in("/dev/shm")?;
    let _descendants = Descendants;
    let lab = Lab(folder.path().to_owned());
    write_files(&lab, options)?;
    let setup = fabric::Setup {
        narrow: options.narrow.iter().map(|name| topology.host(name)).collect::<Result<_, _>>()?,
        mlids: options.mlids,
        cc_key: options.congestion_control.then_some(options.cc_key),
    };
    fabric::start(&lab, Subnet::create(&lab, topology)?, &setup)?;
    let (controller, with_sm) = (Controller::new(lab.clone())?, !options.no_sm);
    thread::spawn(move || events.send(Event::Started(with_sm.then(|| bring_up(&controller)).transpose())));

    let mut command = None;
    let mut interrupted = None;
    loop {
        match (inbox.recv_timeout(interrupted.map_or(Duration::MAX, |_| GRACE)), command) {
            (Ok(Event::Started(sm_pid)), _) => command = Some(spawn(&lab, &options.command, sm_pid?)?),
            (Ok(Event::Signal { signal: Signal::SIGCHLD, .. }), _) => {
                if let Some(status) = reap(command) {
                    return Ok(status);
                }
            }
            (Ok(Event::Signal { signal, .. }), None) => return Ok(128 + signal as u8),
            (Ok(Event::Signal { signal, from_terminal }), Some(command)) => {
                interrupted = Some(128 + signal as u8);
                // The terminal signals the command itself.
                if !from_terminal {
                    kill(command, signal)?;
                }
            }
            (Err(RecvTimeoutError::Timeout | RecvTimeoutError::Disconnected), _) => {
                return interrupted.context("the lab stopped hearing signals");
            }
        }
    }
}

fn watch_signals(events: mpsc::Sender<Event>) -> anyhow::Result<()> {
    let signals = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP, Signal::SIGCHLD]);
    signals.thread_block()?;
    let pending = SignalFd::with_flags(&signals, nix::sys::signalfd::SfdFlags::SFD_CLOEXEC)?;
    thread::spawn(move || -> anyhow::Result<()> {
        for info in pending {
            let signal = Signal::try_from(info.ssi_signo as i32)?;
            events.send(Event::Signal { signal, from_terminal: info.ssi_code == libc::SI_KERNEL })?;
        }
        Ok(())
    });
    Ok(())
}

/// Collects every child that has ended, and returns the command's status if it is among them.
fn reap(command: Option<Pid>) -> Option<u8> {
    loop {
        match waitpid(None, Some(WaitPidFlag::WNOHANG)).ok()? {
            WaitStatus::StillAlive => return None,
            WaitStatus::Exited(pid, status) if Some(pid) == command => return Some(status as u8),
            WaitStatus::Signaled(pid, signal, _) if Some(pid) == command => return Some(128 + signal as u8),
            _ => {}
        }
    }
}

fn write_files(lab: &Lab, options: &Options) -> anyhow::Result<()> {
    let partitions = match &options.partitions {
        Some(path) => fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?,
        // A 1x port could not join a broadcast group of the default 10 Gb/s, and so would have no IPoIB.
        None => format!("Default=0x7fff,ipoib,rate={}: ALL=full;\n", if options.narrow.is_empty() { 3 } else { 2 }),
    };
    fs::write(lab.partitions(), partitions)?;
    // A standby takes over after about a second, in place of a minute.
    let failover = "sminfo_polling_timeout 200\npolling_retry_number 5\n";
    fs::write(lab.sm_options(), format!("{failover}{}\n", options.sm_option.join("\n")))?;
    fs::create_dir(lab.0.join("bin"))?;
    for name in ["on", "labctl"] {
        std::os::unix::fs::symlink(std::env::current_exe()?, lab.0.join("bin").join(name))?;
    }
    Ok(())
}

/// Starts the SM and IPoIB, and returns the SM's process id.
fn bring_up(controller: &Controller) -> anyhow::Result<String> {
    let sm_pid = controller.start_sm(FIRST_SM_HOST, Vec::new())?;
    let hosts = controller.subnet.topology().hosts();
    if hosts <= EAGER_HOSTS {
        for host in 0..hosts {
            controller.open(host)?.ask(&Request::StartIpoib { pkey: 0xffff })?;
        }
    }
    Ok(sm_pid)
}

fn spawn(lab: &Lab, words: &[OsString], sm_pid: Option<String>) -> anyhow::Result<Pid> {
    let inherited = std::env::var_os("PATH").unwrap_or_default();
    let path = std::env::join_paths([lab.0.join("bin")].into_iter().chain(std::env::split_paths(&inherited)))?;
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).env("PATH", path).env(LAB_VARIABLE, &lab.0).env("IBSIM_SOCKNAME", lab.ibsim_name());
    command.envs(sm_pid.map(|pid| ("OPENSM_PID", pid)));
    let child = fabric::tied(&mut command).spawn().with_context(|| format!("cannot run {}", words[0].display()))?;
    Ok(Pid::from_raw(child.id() as i32))
}
