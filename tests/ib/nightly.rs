//! The job in docs/ci.md, over OpenSSH to the hosts of the lab.

use std::{env, fs, path::Path, process::Command};

use nix::sys::signal::SIGKILL;
use tempfile::TempDir;

use crate::{
    hosts::*,
    ib::*,
    probe::{self, assert_has},
};

/// Gives `ssh` a real sshd for each connection, on a pipe, which runs the command on the lab's host of that name.
const SET_UP_SSH: &str = r#"
ssh-keygen -qN '' -t ed25519 -f key
[ "$(id -u)" != 0 ] || mkdir -p /run/sshd
cat >sshd_config <<END
HostKey $PWD/key
AuthorizedKeysFile $PWD/key.pub
StrictModes no
SetEnv SIMHCA_LAB=$SIMHCA_LAB
END
cat >ssh_config <<END
ProxyCommand /usr/sbin/sshd -ie -f $PWD/sshd_config -o LogLevel=ERROR -o 'ForceCommand exec $(command -v on) %h $1 \${SSH_ORIGINAL_COMMAND##mcast-probe}'
IdentityFile $PWD/key
IdentitiesOnly yes
BatchMode yes
StrictHostKeyChecking no
UserKnownHostsFile /dev/null
LogLevel ERROR
END
printf '#!/bin/sh\nexec setpriv --pdeathsig KILL /usr/bin/ssh -F %s/ssh_config "$@"\n' "$PWD" >ssh
chmod +x ssh
"#;

fn job_folder() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    stdout_of(Command::new("sh").args(["-ec", SET_UP_SSH, "sh", probe::BINARY]).current_dir(&folder));
    folder
}

/// Killing the job kills its ssh clients, which drops their connections.
fn job(folder: &Path, blast: &str) -> Command {
    let page = fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/ci.md")).unwrap();
    let script = page.split_once("```bash\n").unwrap().1.split_once("```").unwrap().0;
    let mut bash = Command::new("bash");
    bash.args(["-c", script]).current_dir(folder).envs([("SENDER", SENDER), ("RECEIVER", RECEIVER), ("BLAST", blast)]);
    bash.env("PATH", format!("{}:{}", folder.display(), env::var("PATH").unwrap()));
    bash
}

#[test]
fn the_first_night_makes_the_baseline_and_a_lossy_night_is_red() {
    in_lab(Lab::small(), || {
        let (folder, blast) = (job_folder(), "--count 1000 --max-loss 5%");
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
        let folder = job_folder();
        // The sender waits on another group, so nothing but the hang-up can end the receiver.
        let running = probe::start(&mut job(folder.path(), "-m 239.9.9.9 --timeout 1h"));
        eventually("the receiver has joined", || members(MGID).len() == 1);
        running.signal(SIGKILL);
        eventually("the receiver has left", || members(MGID).is_empty());
    });
}
