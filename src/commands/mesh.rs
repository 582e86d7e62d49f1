//! `mcast-probe mesh`. Only rank 0 writes to standard output and to `--output`.

use std::{env, net::Ipv4Addr, process::ExitCode};

use anyhow::ensure;

use crate::{
    cli::{
        common::{self, GroupArgs, OutputArgs, SpreadArgs},
        launcher::{self, JobRank},
        mesh::MeshArgs,
    },
    model::Parameters,
    protocol::{mesh::MAX_RANKS, wire::Session},
    report::{Report, summary},
    session::{self, Observer, interrupt::Interrupt, mesh::Options},
};

/// 239.255.128.0/18.
const JOB_GROUPS: (Ipv4Addr, u32) = (Ipv4Addr::new(239, 255, 128, 0), 1 << 14);

pub fn run(args: &MeshArgs) -> anyhow::Result<ExitCode> {
    let place = match args.rank.zip(args.ranks) {
        Some((rank, ranks)) => JobRank { rank, ranks, job: String::new() },
        None => launcher::place(|name| env::var(name).ok())?,
    };
    let options = options(args, &place)?;
    let session = format!("mesh {} {}", place.job, args.group.session.as_deref().unwrap_or_default());
    let mut group = GroupArgs { session: Some(session.clone()), ..args.group.clone() };
    if group.group.is_unspecified() {
        // Two jobs that shared a group would fill each other's receive queues.
        group.group =
            Ipv4Addr::from_bits(JOB_GROUPS.0.to_bits() + Session::named(&session).hash() % JOB_GROUPS.1).into();
    }
    let setup = common::setup(&group, &SpreadArgs::default(), &args.fabric, None)?;
    let output = if place.rank == 0 { args.output.open() } else { OutputArgs::default().open() }?;
    session::block_on(async {
        let interrupt = Interrupt::listen()?;
        let mut publish = |mut report: Report| {
            // The launcher's job key is no business of the report's.
            report.session = args.group.session.clone();
            if place.rank == 0 {
                output.publish_run(&mut report, summary::full)?;
            } else {
                output.record(report.verdict);
                for finding in report.errors().take(1) {
                    output.note(&format!("rank {}: {}. {}", place.rank, finding.message, finding.advice));
                }
            }
            Ok(output.exit_status(&interrupt, false))
        };
        session::mesh::run(setup, &options, interrupt.clone(), &output, &mut publish).await.map(ExitCode::from)
    })?
}

fn options(args: &MeshArgs, &JobRank { rank, ranks, .. }: &JobRank) -> anyhow::Result<Options> {
    ensure!(
        (2..=MAX_RANKS.into()).contains(&ranks),
        "a mesh has from 2 to {MAX_RANKS} ranks, and this job has {ranks}"
    );
    ensure!(rank < ranks, "there is no rank {rank} among {ranks}; ranks count from 0");
    let mut senders = args.senders.clone().map_or((0..ranks as usize).collect(), |ranks| ranks.0);
    senders.sort_unstable();
    senders.dedup();
    ensure!(senders.last() < Some(&(ranks as usize)), "--senders names a rank past the last, {}", ranks - 1);
    let defaults = Parameters::default();
    // A default run fits the receive queue.
    let shares = if args.all_at_once { senders.len() as u64 } else { 1 };
    let count = args.count.or(defaults.count.map(|count| (count / shares).max(1)));
    Ok(Options {
        rank: rank as u16,
        ranks: ranks as u16,
        senders: senders.into_iter().map(|rank| rank as u16).collect(),
        all_at_once: args.all_at_once,
        parameters: Parameters { size_bytes: args.size, count, rate_per_s: args.rate, ..defaults },
        gates: args.gates.gates(),
        timeout: args.timeout,
        quiet_time: args.quiet_time,
        allow_local: args.allow_local,
        share_group: args.share_group,
    })
}
