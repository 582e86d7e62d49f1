//! Exact counts on a faulty link, and the resources that counting takes.

use std::{
    collections::HashSet,
    fs::{self, File},
    os::unix::fs::FileExt,
    process::Command,
};

use nix::sys::signal::{SIGCONT, SIGSTOP};

use crate::{
    guest::{Capture, blasting, change, qdisc, recv, send, sh, start_send},
    probe::{self, BINARY, delivery_to, finding},
};

#[test]
#[ignore = "runs in the guest"]
fn counts_equal_a_capture_under_loss_duplication_and_reordering() {
    // Packets that two CPUs handle may pass each other, also between the capture and the device.
    let steer = |mask| format!("for link in p1 h2 h3; do echo {mask} >/sys/class/net/$link/queues/rx-0/rps_cpus; done");
    let _one_cpu = change(&steer(1), &steer(0));
    let _faults = qdisc("p2", "netem limit 10000 loss 10% duplicate 5% delay 3ms reorder 20%");
    let (capture, receivers) = (Capture::start("h2"), [recv(2, ""), recv(3, "")]);
    let sent = send("-r 2 --rate 1500", 1);
    let [faulty, clean] = receivers.map(|receiver| receiver.finish());

    let (mut seen, mut duplicated, mut reordered, mut highest) = (HashSet::new(), 0, 0, 0);
    for sequence in capture.data().iter().map(|message| message.sequence) {
        if !seen.insert(sequence) {
            duplicated += 1;
        } else if sequence < highest {
            reordered += 1;
        }
        highest = highest.max(sequence);
    }
    let lost: Vec<_> = (0..1000).filter(|sequence| !seen.contains(sequence)).collect();
    assert!(!lost.is_empty() && duplicated > 0 && reordered > 0);
    let row = delivery_to(&sent, "h2");
    assert_eq!(row.lost_ranges.iter().flat_map(|&[first, last]| first..=last).collect::<Vec<_>>(), lost);
    assert_eq!((row.received, row.lost), (seen.len() as u64, Some(lost.len() as u64)));
    assert_eq!((row.duplicated, row.reordered, row), (duplicated, reordered, &faulty.report(1).deliveries[0]));
    let row = delivery_to(&sent, "h3");
    assert_eq!((row.received, row.duplicated, row.reordered, row), (1000, 0, 0, &clean.report(0).deliveries[0]));
}

#[test]
#[ignore = "runs in the guest"]
fn a_run_completes_at_thirty_percent_loss_both_ways() {
    // The kernel repeats a join only twice, and ARP once a second, so those two get through first.
    let receiver = recv(2, "--senders 2");
    send("--count 1", 0);
    let _faults = [qdisc("p2", "netem loss 30%"), qdisc("h2", "netem loss 30%")];
    let sent = send("--max-loss 40%", 0);
    assert!((200..400).contains(&sent.deliveries[0].lost.unwrap()));
    assert_eq!(receiver.finish().reports(0)[1].deliveries, sent.deliveries);
}

#[test]
#[ignore = "runs in the guest"]
fn a_payload_damaged_before_it_is_posted_counts_as_corrupted() {
    let _receiver = recv(2, "");
    let sender = blasting(start_send("--count 250 --rate 100 --size 500"));
    sender.signal(SIGSTOP);
    // Each of the ring's 256 buffers is used once at most. Those still unused hold message 0.
    let memory = File::options().read(true).write(true).open(format!("/proc/{}/mem", sender.id())).unwrap();
    let mut buffers = Vec::new();
    for mapping in fs::read_to_string(format!("/proc/{}/maps", sender.id()))
        .unwrap()
        .lines()
        .filter(|line| line.contains(" rw-p "))
    {
        let (start, end) = mapping.split(' ').next().unwrap().split_once('-').unwrap();
        let [start, end] = [start, end].map(|address| u64::from_str_radix(address, 16).unwrap());
        let mut bytes = vec![0; (end - start) as usize];
        memory.read_exact_at(&mut bytes, start).unwrap();
        let messages =
            (start..).step_by(64).zip(bytes.chunks(64)).filter(|(_, line)| line.starts_with(b"MCPR\x01\x00"));
        buffers.extend(messages.map(|(address, line)| (address, line[16])));
    }
    let ring = buffers.windows(256).find(|ring| ring.windows(2).all(|pair| pair[1].0 - pair[0].0 == 576)).unwrap();
    let latest = (0..256).max_by_key(|&index| ring[index].1).unwrap();
    let victim = ring[(latest + 240 - usize::from(ring[latest].1)) % 256].0;
    memory.write_all_at(b"damage", victim + 400).unwrap();
    sender.signal(SIGCONT);

    let sent = sender.finish().report(1);
    let row = &sent.deliveries[0];
    assert_eq!((row.corrupted, row.received, &row.lost_ranges), (1, 249, &vec![[240, 240]]));
    finding(&sent, "messages_corrupted");
}

#[test]
#[ignore = "runs in the guest"]
fn an_ordinary_user_fits_the_default_memlock_and_shrinks_under_less() {
    let _jumbo = change(
        "for link in h1 p1 h2 p2; do ip link set $link mtu 9000; done",
        "for link in h1 p1 h2 p2; do ip link set $link mtu 1500; done",
    );
    sh(&format!("install -m 755 '{BINARY}' /run/mcast-probe"));
    let as_nobody = |kibibytes: u32, arguments: &str| {
        let line = format!("--memlock={} setpriv --reuid 65534 /run/mcast-probe {arguments} --json", kibibytes << 10);
        probe::start(Command::new("prlimit").args(line.split(' ')).current_dir("/"))
    };
    for (kibibytes, shrunk) in [(8192, false), (512, true)] {
        let receiver = as_nobody(kibibytes, "recv -b h2").joined();
        let sent = as_nobody(kibibytes, "send -b h1 --size 4096 --count 50").finish().report(0);
        assert_eq!(sent.deliveries[0].queue_depth < 1000, shrunk);
        for report in [sent, receiver.finish().report(0)] {
            assert_eq!(report.findings.iter().any(|finding| finding.code == "queues_shrunk"), shrunk);
        }
    }
    finding(&as_nobody(0, "recv -b h2").finish().report(4), "memlock_too_low");
}

#[test]
#[ignore = "runs in the guest"]
fn a_starved_receiver_takes_the_blame_for_its_own_drops() {
    let receiver = recv(2, "--queue-depth 64");
    let sender = blasting(start_send("--count 1000 --rate 500"));
    receiver.signal(SIGSTOP);
    sh("sleep 0.5");
    receiver.signal(SIGCONT);
    let sent = sender.finish().report(1);
    assert_eq!((sent.deliveries[0].queue_low_water, sent.deliveries[0].lost_in_receiver), (0, None));
    assert!(sent.findings.iter().any(|finding| finding.code.contains("receiver_queue")), "{:#?}", sent.findings);
}

#[test]
#[ignore = "runs in the guest"]
fn credits_keep_a_blast_within_a_small_queue() {
    let _receiver = recv(2, "--queue-depth 64");
    let sent = send("--count 1500 --qps 2", 0);
    assert_eq!(sent.deliveries.iter().map(|delivery| delivery.received).collect::<Vec<_>>(), [1500, 1500]);
}
