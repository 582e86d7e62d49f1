//! The job in docs/ci.md, with a stand-in for ssh that runs each command on a host of the lab.

use std::{env, fs, os::unix::fs::PermissionsExt, path::Path, process::Command};

use nix::sys::signal::SIGKILL;

use crate::{
    hosts::*,
    ib::*,
    probe::{self, assert_has},
};

/// As with sshd, `-tt` gives the command a terminal, which hangs up when the connection ends.
const SSH: &str = r#"#!/bin/sh
[ "$1" = -tt ] || exec on "$@"
shift
exec setpriv --pdeathsig KILL script -qec "exec on $*" /dev/null
"#;

fn job(folder: &Path, blast: &str) -> Command {
    let page = fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/ci.md")).unwrap();
    let script = page.split_once("```bash\n").unwrap().1.split_once("```").unwrap().0;
    fs::write(folder.join("ssh"), SSH).unwrap();
    fs::set_permissions(folder.join("ssh"), fs::Permissions::from_mode(0o755)).unwrap();
    let mut bash = Command::new("bash");
    bash.args(["-c", script]).current_dir(folder).envs([("SENDER", SENDER), ("RECEIVER", RECEIVER), ("BLAST", blast)]);
    bash.env("PATH", format!("{}:{}", folder.display(), env::var("PATH").unwrap()));
    bash
}

#[test]
fn the_first_night_makes_the_baseline_and_a_lossy_night_is_red() {
    in_lab(Lab::small(), || {
        let (folder, blast) = (tempfile::tempdir().unwrap(), "--count 1000 --max-loss 100%");
        assert_has(&probe::run(&mut job(folder.path(), blast)).expect(0).stdout, "PASS: ");
        labctl(&["loss", RECEIVER, "2"]);
        let second = probe::run(&mut job(folder.path(), blast));
        let row = second.expect(1).stdout.lines().find(|line| line.starts_with("h1-2 sim0:1") && line.contains("loss"));
        assert_has(row.unwrap(), "REGRESSED");
        assert_has(&fs::read_to_string(folder.path().join("junit.xml")).unwrap(), "<failure");
        assert_has(&fs::read_to_string(folder.path().join("tonight.html")).unwrap(), "<svg");
    });
}

#[test]
fn a_dropped_connection_leaves_no_receiver_behind() {
    in_lab(Lab::small(), || {
        let folder = tempfile::tempdir().unwrap();
        // The sender waits on another group, so nothing but the hang-up can end the receiver.
        let running = probe::start(&mut job(folder.path(), "-m 239.9.9.9 --timeout 1h"));
        eventually("the receiver has joined", || members(MGID).len() == 1);
        running.signal(SIGKILL);
        eventually("the receiver has left", || members(MGID).is_empty());
    });
}
