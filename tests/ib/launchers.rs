//! `mesh` under Debian's mpirun and srun, in a network that has only loopback.

use std::{fs, process::Command};

use crate::{
    ib::*,
    probe::{self, BINARY, Finished},
};

/// A shell line that puts the rank on a host of its own.
fn rank_line(rank_variable: &str) -> String {
    format!("exec on h$(({rank_variable} % 4))-$(({rank_variable} / 4)) \"$0\" mesh --json --count 100 --timeout 2min")
}

fn lab() -> Lab {
    Lab::new(4, 8, 2).isolated()
}

/// Gives the job's group.
#[track_caller]
fn assert_whole(job: &Finished, ranks: usize) -> String {
    let report = job.report(0);
    let mesh = report.mesh.unwrap();
    assert_eq!(mesh.lost.concat().into_iter().flatten().collect::<Vec<_>>(), vec![0; ranks * (ranks - 1)]);
    assert_eq!(mesh.ranks[5].port.as_ref().unwrap().host, "h1-1");
    report.run_id.unwrap()[..8].into()
}

/// One job of 32 ranks, and then two at once.
fn check(launch: impl Fn(usize) -> Command) {
    assert_whole(&probe::run(&mut launch(32)), 32);
    let [first, second] = [6, 7].map(|ranks| probe::start(&mut launch(ranks)));
    assert_ne!(assert_whole(&first.finish(), 6), assert_whole(&second.finish(), 7));
}

#[test]
fn under_mpirun() {
    in_lab(lab(), || {
        let folder = tempfile::tempdir().unwrap();
        check(|ranks| {
            // Two mpiruns that start together race to make one session folder.
            let sessions = folder.path().join(ranks.to_string());
            fs::create_dir(&sessions).unwrap();
            let mut mpirun = Command::new("mpirun.openmpi");
            mpirun.env("TMPDIR", sessions).args(["--allow-run-as-root", "--oversubscribe", "-n", &ranks.to_string()]);
            mpirun.args(["sh", "-c", &rank_line("OMPI_COMM_WORLD_RANK"), BINARY]);
            mpirun
        });
    });
}

#[test]
fn under_srun() {
    in_lab(lab(), || {
        // Slurm's getaddrinfo ignores IPv4 on a host whose only address is 127.0.0.1.
        stdout_of(Command::new("ip").args(["address", "add", "127.0.0.2/8", "dev", "lo"]));
        let folder = tempfile::tempdir().unwrap();
        let (state, settings) = (folder.path().display(), folder.path().join("slurm.conf"));
        let text = format!(
            "ClusterName=lab\nSlurmctldHost=localhost(127.0.0.1)\nSlurmUser=root\nAuthType=auth/none\nCredType=cred/none\n\
             ProctrackType=proctrack/pgid\nTaskPlugin=task/none\nMpiDefault=none\nSelectType=select/cons_tres\n\
             SlurmdParameters=config_overrides\nStateSaveLocation={state}\nSlurmdSpoolDir={state}\n\
             SlurmctldPidFile={state}/controller.pid\nSlurmdPidFile={state}/node.pid\nMailProg=/bin/true\n\
             NodeName=localhost NodeAddr=127.0.0.1 CPUs=32\nPartitionName=all Nodes=localhost Default=YES State=UP\n"
        );
        fs::write(&settings, text).unwrap();
        let slurm = |program: &str| {
            let mut command = Command::new(program);
            command.env("SLURM_CONF", &settings);
            command
        };
        let _daemons = ["slurmctld", "slurmd"].map(|daemon| probe::start(slurm(daemon).arg("-D")));
        eventually("the node is idle", || probe::run(slurm("sinfo").args(["-ho", "%t"])).stdout == "idle\n");
        check(|ranks| {
            let mut srun = slurm("srun");
            srun.args(["-n", &ranks.to_string(), "sh", "-c", &rank_line("SLURM_PROCID"), BINARY]);
            srun
        });
    });
}
