//! Outputs lose nothing.

use std::fs;

use nix::sys::signal::Signal::SIGTERM;

use crate::{
    hosts::*,
    ib::*,
    probe::{self, BINARY, Running, assert_has},
};

/// A shell line on a host, in which `$0` is mcast-probe.
fn shell(host: &str, folder: &tempfile::TempDir, line: &str) -> Running {
    probe::start(on(host, "bash").args(["-c", line, BINARY]).current_dir(folder))
}

fn reports_in(folder: &tempfile::TempDir, name: &str) -> usize {
    fs::read_to_string(folder.path().join(name)).unwrap_or_default().matches("schema_version").count()
}

#[test]
fn a_standing_receiver_adds_to_its_file_and_shares_it_with_nobody() {
    in_lab(Lab::small(), || {
        let folder = tempfile::tempdir().unwrap();
        for runs in [2, 4] {
            let receiver = shell(RECEIVER, &folder, "exec $0 recv --keep --output all.jsonl").joined();
            assert_has(
                &shell(SENDER, &folder, "$0 send --output all.jsonl").finish().expect(2).stderr,
                "another mcast-probe",
            );
            start_send(SENDER, "--repeat 2").finish().expect(0);
            eventually("both runs are saved", || reports_in(&folder, "all.jsonl") == runs);
            receiver.signal(SIGTERM);
            receiver.finish().expect(143);
        }
        assert_eq!((reports_in(&folder, "all.jsonl"), fs::read_dir(&folder).unwrap().count()), (4, 1));
    });
}

#[test]
fn descriptors_and_shared_memory_are_written_as_by_any_tool() {
    in_lab(Lab::small(), || {
        let (folder, _receiver) = (tempfile::tempdir_in("/dev/shm").unwrap(), recv(RECEIVER, "--keep"));
        let script = "set -e; echo old >log; $0 send --output /proc/self/fd/1 >>log; $0 send --output /dev/fd/3 3>>log
            $0 send --output /dev/stdout >out; for _ in 1 2; do $0 send --output $PWD/run.json; done";
        shell(SENDER, &folder, script).finish().expect(0);
        let text = |name| fs::read_to_string(folder.path().join(name)).unwrap();
        assert_eq!(["log", "out", "run.json"].map(|name| reports_in(&folder, name)), [2, 1, 1]);
        assert!(text("log").starts_with("old\n") && text("out").contains("\nPASS: "));
    });
}

#[test]
fn a_closed_or_unread_pipe_costs_no_run_and_blocks_no_signal() {
    in_lab(Lab::small(), || {
        let folder = tempfile::tempdir().unwrap();
        let unread = "mkfifo pipe; exec 3<>pipe; exec $0 recv --keep --json --output kept.jsonl >pipe";
        let receiver = shell(RECEIVER, &folder, unread).joined();
        let closed = "set -o pipefail; $0 send --repeat 40 --output all.jsonl 2>&1 | true";
        shell(SENDER, &folder, closed).finish().expect(0);
        assert_eq!(reports_in(&folder, "all.jsonl"), 40);
        eventually("the receiver has saved all", || reports_in(&folder, "kept.jsonl") == 40);
        assert!(fs::metadata(folder.path().join("kept.jsonl")).unwrap().len() > 1 << 16, "more than a pipe holds");
        receiver.signal(SIGTERM);
        receiver.finish().expect(143);
    });
}
