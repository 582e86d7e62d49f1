//! The flags that shape a blast, and those that make several runs of one.

#[path = "../support/pace.rs"]
mod pace;

use std::{collections::HashSet, fs, thread, time::Duration};

use nix::{
    sched::{CpuSet, sched_getaffinity},
    sys::signal::{SIGCONT, SIGSTOP},
    unistd::Pid,
};

use crate::{hosts::*, ib::*, probe};

#[test]
fn each_size_and_repeat_is_a_run_with_a_fresh_join() {
    in_lab(Lab::small(), || {
        let receiver = recv(RECEIVER, "");
        let reports = start_send(SENDER, "--size 32,500..2048 --repeat 2 --label rack=4").finish().reports(0);
        let sizes = Vec::from_iter(reports.iter().map(|report| report.parameters.as_ref().unwrap().size_bytes));
        assert_eq!(sizes, [32, 500, 1000, 2000, 2048].repeat(2));
        assert_eq!((joined_mlids(SENDER).len(), &*reports[9].labels["rack"]), (10, "4"));
        assert_eq!(HashSet::<_>::from_iter(reports.iter().map(|report| &report.run_id)).len(), 10);
        assert_eq!(receiver.finish().reports(0).len(), 10);
    });
}

#[test]
fn each_group_and_qp_is_accounted_for_by_itself() {
    in_lab(Lab::small(), || {
        let _receiver = recv(RECEIVER, "--groups 16 --qps 2");
        let report = send("--groups 16 --qps 3 --count 20 --cpus 0", 0);
        let streams = report.deliveries.iter().map(|each| (each.sender_qp, each.receiver_qp, each.group_index));
        assert_eq!(HashSet::<_>::from_iter(streams).len(), 96);
        assert!(report.deliveries.iter().all(|delivery| delivery.received == 20));
        assert_eq!(report.sent.unwrap().messages, 960);
    });
}

#[test]
fn threads_run_beside_the_adapter_unless_cpus_says_otherwise() {
    in_lab(Lab::small(), || {
        let allowed = sched_getaffinity(Pid::from_raw(0)).unwrap();
        let cpus = Vec::from_iter((0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu).unwrap()));
        let [far, near, ..] = cpus[..] else { panic!("this test needs two CPUs") };
        for host in [SENDER, RECEIVER] {
            let list = lab_file(&format!("sys/{host}/class/infiniband/sim0/device/local_cpulist"));
            fs::write(list, format!("{near}\n")).unwrap();
        }
        for (flags, places) in [(String::new(), [near, near]), (format!("--cpus {near},{far}"), [near, far])] {
            let receiver = recv(RECEIVER, &format!("--qps 2 {flags}"));
            let sender = start_send(SENDER, &format!("--qps 2 --duration 1min --rate 10 {flags}"));
            for (process, role) in [(&sender, "send"), (&receiver, "recv")] {
                for (index, cpu) in places.iter().enumerate() {
                    let name = format!("{role}-{index}");
                    let place = || process.thread_status(&name, "Cpus_allowed_list");
                    eventually(&format!("{name} is on CPU {cpu}"), || place() == Some(cpu.to_string()));
                }
            }
        }
    });
}

#[test]
fn a_pause_of_the_sender_fails_no_rate_that_the_port_takes() {
    in_lab(Lab::small(), || {
        // The port buffers 64 messages, and the pause holds back 200.
        labctl(&["cap", RECEIVER, "4000"]);
        let _receiver = recv(RECEIVER, "");
        let sender = start_send(SENDER, "--find-rate 1000");
        eventually("the blast begins", || sender.is_blasting());
        thread::sleep(Duration::from_millis(50));
        sender.signal(SIGSTOP);
        thread::sleep(Duration::from_millis(200));
        sender.signal(SIGCONT);
        let search = sender.finish().report(0).rate_search.unwrap();
        assert!(search.steps.iter().all(|step| step.lost == 0) && search.found_per_s > Some(900.0), "{search:#?}");
    });
}

#[test]
fn a_paced_blast_keeps_its_rate_by_an_outside_clock() {
    in_lab(Lab::small(), || {
        let _receiver = recv(RECEIVER, "");
        send_from(&format!("--note-posts {SENDER}"), "--rate 1000 --count 2000", 0);
        let post = |(time, entry): (Duration, String)| {
            let (qp, count) = entry.split_once(' ').unwrap();
            (qp.to_owned(), count.parse::<u64>().unwrap(), time)
        };
        let posts = Vec::from_iter(journal(&format!("posted {SENDER}")).into_iter().map(post));
        let (data_qp, total, _) = posts.iter().max_by_key(|(_, count, _)| count).unwrap();
        // That QP sends the probes too.
        let blast = posts.iter().filter(|(qp, count, _)| qp == data_qp && (total - 1900..total - 100).contains(count));
        pace::assert_rate(&Vec::from_iter(blast.map(|&(_, count, time)| (count, time))), 1000.0);
    });
}

#[test]
fn the_time_that_a_burst_takes_to_send_lies_within_its_period() {
    in_lab(Lab::small(), || {
        let _receiver = recv(RECEIVER, "");
        // The burst takes 0.1 s of its second.
        let report = send_from(&format!("--send-cost 100000 {SENDER}"), "--rate 1000 --burst 1000", 0);
        assert_eq!(report.sent.unwrap().duration_us, 1_000_000);
    });
}

#[test]
fn every_sample_is_echoed_by_every_receiver() {
    in_lab(Lab::small(), || {
        // The second takes 5 ms over each echo.
        let _receivers = [RECEIVER, "--send-cost 5000000 h1-1"].map(|host| recv(host, ""));
        let report = send("-r 2 --latency --count 40 --rate 200 --burst 4", 0);
        assert_eq!(report.latency.len(), 2);
        for latency in report.latency {
            assert_eq!((latency.samples, latency.answered, &*latency.clock), (10, 10, "CLOCK_MONOTONIC"));
            let bucket = |&[bound, count]: &[u64; 2]| vec![Some(bound as f64 / 1000.0); count as usize];
            let sorted = Vec::from_iter(latency.histogram_ns.iter().flat_map(bucket));
            assert_eq!(sorted.len(), 10);
            assert_eq!(
                [latency.p50_us, latency.p90_us, latency.p99_us, latency.p9999_us, latency.max_us],
                [4, 8, 9, 9, 9].map(|rank| sorted[rank])
            );
            let least_us = if latency.receiver.host == "h1-1" { 4950.0 } else { 0.0 };
            assert!(Some(least_us) < latency.min_us && latency.min_us <= sorted[0], "{latency:?}");
        }
    });
}

#[test]
fn a_terminal_shows_progress_and_a_pipe_does_not() {
    in_lab(Lab::small(), || {
        let line = format!("on {SENDER} mcast-probe send --timeout 2s");
        let on_terminal = probe::run(std::process::Command::new("script").env("TERM", "xterm").args([
            "-qec",
            &format!("stty cols 100 rows 40; {line}"),
            "/dev/null",
        ]));
        probe::assert_has(&on_terminal.expect(3).stdout, "waiting: 0 of 1 receiver heard after");
        assert_eq!(probe::run(&mut mcast_probe(SENDER, "send --timeout 700ms")).expect(3).stderr, "");
    });
}
