//! The shapes that a blast can take.

#[path = "../support/pace.rs"]
mod pace;

use std::{process::Command, time::Duration};

use crate::{
    guest::{Capture, qdisc, recv, send, start_send},
    probe::{self, finding},
};

#[test]
#[ignore = "runs in the guest"]
fn the_traffic_class_is_on_the_wire() {
    let (capture, _receiver) = (Capture::start("h2"), recv(2, ""));
    send("--tos 0x68 --count 100 --rate 200 --burst 10", 0);
    assert_eq!(capture.data().iter().map(|message| message.tos).collect::<Vec<_>>(), [0x68; 100]);
}

#[test]
#[ignore = "runs in the guest"]
fn a_paced_blast_keeps_its_rate_on_the_wire() {
    // A data message starts with "MCPR", 1 and 0, after the UDP header and InfiniBand's base and datagram headers.
    let data = "udp port 4791 and udp[28:4] = 0x4d435052 and udp[32:2] = 0x0100";
    let mut tcpdump =
        probe::start(Command::new("tcpdump").args("-Z root -i h2 -Q in -c 200 -nq -tt".split(' ')).arg(data));
    tcpdump.wait_for("listening on");
    let _receiver = recv(2, "");
    send("--count 200 --rate 100", 0);
    let time = |line: &str| Duration::from_secs_f64(line.split_once(' ').unwrap().0.parse().unwrap());
    pace::assert_rate(&Vec::from_iter((0..).zip(tcpdump.finish().expect(0).stdout.lines().map(time))), 100.0);
}

#[test]
#[ignore = "runs in the guest"]
fn a_timed_blast_stops_and_its_round_trips_hold_the_links_delay() {
    let (_delay, _receiver) = (qdisc("p2", "netem delay 20ms"), recv(2, ""));
    let report = send("--duration 1s --rate 100 --latency", 0);
    let (sent, latency) = (report.sent.unwrap(), &report.latency[0]);
    assert!((1..=100).contains(&sent.messages), "{sent:?}");
    assert!(latency.answered > 0 && latency.min_us.unwrap() >= 20_000.0, "{latency:?}");
}

#[test]
#[ignore = "runs in the guest"]
fn each_size_of_a_series_gets_its_own_report_from_one_receiver() {
    let receiver = recv(2, "");
    let reports = start_send("--size 32,256..1024 --count 50").finish().reports(0);
    let bytes: Vec<_> = reports.iter().map(|report| report.sent.as_ref().unwrap().bytes / 50).collect();
    assert_eq!((bytes, receiver.finish().reports(0).len()), (vec![32, 256, 512, 1024], 4));
}

#[test]
#[ignore = "runs in the guest"]
fn the_rate_search_stays_under_a_ports_limit() {
    // A 100-byte message is a 166-byte frame, so this passes 500 a second, and buffers 60.
    let (_limit, receiver) = (qdisc("p2", "tbf rate 664kbit burst 5000 limit 5000"), recv(2, ""));
    let report = send("--find-rate 2000 --duration 500ms", 0);
    let search = report.rate_search.as_ref().unwrap();
    assert!((200.0..=550.0).contains(&search.found_per_s.unwrap()), "{search:#?}");
    assert!(search.steps.iter().any(|step| step.lost > 0) && search.steps.last().unwrap().confirmation);
    assert_eq!(receiver.finish().report(0).deliveries, report.deliveries);

    let _receiver = recv(2, "");
    finding(&send("--count 20 --rate 100 --min-rate 200", 1), "rate_too_low");
}
