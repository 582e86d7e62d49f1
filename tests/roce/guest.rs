//! What tests inside the guest share. Host N is the link hN, behind port pN of the bridge sw.

use std::{
    fs,
    process::Command,
    thread,
    time::{Duration, Instant},
};

use mcast_probe::report::Report;

use crate::probe::{self, BINARY, Running};

/// mcast-probe on a host, bound to its link and printing JSON.
pub fn on(host: u8, arguments: &str) -> Command {
    let mut command = Command::new("on");
    command.args([&host.to_string(), BINARY]).args(arguments.split_whitespace()).args([
        "-b",
        &format!("h{host}"),
        "--json",
    ]);
    command
}

/// A receiver that has joined.
pub fn recv(host: u8, arguments: &str) -> Running {
    probe::start(&mut on(host, &format!("recv {arguments}"))).joined()
}

/// A sender on host 1.
pub fn start_send(arguments: &str) -> Running {
    probe::start(&mut on(1, &format!("send {arguments}")))
}

#[track_caller]
pub fn send(arguments: &str, code: i32) -> Report {
    start_send(arguments).finish().report(code)
}

#[track_caller]
pub fn sh(line: &str) -> String {
    probe::run(Command::new("sh").args(["-ec", line])).expect(0).stdout.clone()
}

/// A change to the lab, which is undone when this is dropped.
#[must_use]
pub struct Change(String);

pub fn change(make: &str, undo: &str) -> Change {
    sh(make);
    Change(undo.into())
}

impl Drop for Change {
    fn drop(&mut self) {
        let undone = Command::new("sh").args(["-ec", &self.0]).status().unwrap().success();
        assert!(undone || thread::panicking(), "{}", self.0);
    }
}

/// A queueing discipline on what leaves a link: `p2` acts towards host 2, and `h2` on what it sends.
pub fn qdisc(link: &str, discipline: &str) -> Change {
    change(&format!("tc qdisc add dev {link} root {discipline}"), &format!("tc qdisc del dev {link} root"))
}

/// Makes the switch learn of a host's joins late, and delays nothing else.
pub fn late_joins(host: u8, delay: &str) -> Change {
    let link = format!("dev h{host}");
    let make = format!(
        "tc qdisc add {link} root handle 1: prio priomap{}; tc qdisc add {link} parent 1:2 netem delay {delay}; \
         tc filter add {link} parent 1: protocol ip u32 match ip protocol 2 0xff flowid 1:2",
        " 0".repeat(16)
    );
    change(&make, &format!("tc qdisc del {link} root"))
}

/// Takes a host's link down until this is dropped.
pub fn link_down(host: u8) -> Change {
    let forwarding = format!("bridge link show dev p{host} | grep -q forwarding");
    change(
        &format!("ip link set h{host} down"),
        &format!("ip link set h{host} up; until {forwarding}; do sleep 0.05; done"),
    )
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(60), "still waiting until {what}");
        thread::sleep(Duration::from_millis(20));
    }
}

/// Waits until a sender's data is under way, which its sending thread shows.
pub fn blasting(sender: Running) -> Running {
    eventually("the blast begins", || sender.is_blasting());
    thread::sleep(Duration::from_millis(300));
    sender
}

/// The RoCE packets that arrive on a link.
pub struct Capture {
    tcpdump: Running,
    file: tempfile::NamedTempFile,
}

pub struct Captured {
    pub tos: u8,
    pub sequence: u64,
}

impl Capture {
    pub fn start(link: &str) -> Self {
        let file = tempfile::NamedTempFile::new().unwrap();
        let flags = "-Z root -Q in -s 128 -B 16384 --immediate-mode -w".split(' ');
        let mut tcpdump =
            probe::start(Command::new("tcpdump").args(["-i", link]).args(flags).arg(file.path()).arg("udp port 4791"));
        tcpdump.wait_for("listening on");
        Self { tcpdump, file }
    }

    /// The data messages, in order, read without the product's decoder.
    pub fn data(self) -> Vec<Captured> {
        // Ethernet, IPv4, UDP, and InfiniBand's base and datagram headers.
        const HEADERS: usize = 14 + 20 + 8 + 12 + 8;
        self.tcpdump.signal(nix::sys::signal::SIGINT);
        probe::assert_has(&self.tcpdump.finish().stderr, "\n0 packets dropped by kernel");
        let file = fs::read(self.file.path()).unwrap();
        let (mut records, mut messages) = (&file[24..], Vec::new());
        while let Some((header, rest)) = records.split_first_chunk::<16>() {
            let (frame, rest) = rest.split_at(u32::from_le_bytes(header[8..12].try_into().unwrap()) as usize);
            if frame[HEADERS..].starts_with(b"MCPR\x01\x00") {
                let sequence = u64::from_le_bytes(frame[HEADERS + 16..HEADERS + 24].try_into().unwrap());
                messages.push(Captured { tos: frame[15], sequence });
            }
            records = rest;
        }
        messages
    }
}
