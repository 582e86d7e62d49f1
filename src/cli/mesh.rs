//! The flags of `mesh`.

use std::{env, net::Ipv4Addr, process::ExitCode, time::Duration};

use anyhow::ensure;
use clap::{Args, value_parser};

use super::{
    common::{self, FabricArgs, GroupArgs, OutputArgs, SpreadArgs},
    launcher::{self, JobRank},
    run::{BlastArgs, GateArgs, PathArgs},
    values::{self, Ranks},
};
use crate::{
    commands::measure,
    protocol::{
        DETAILED_PAIRS, MAX_OPEN_STREAMS, MAX_RANKS,
        leader::{Shortfall, roster::Wanted},
        wire::Session,
    },
    session::mesh::Options,
};

/// 239.255.128.0/18.
const JOB_GROUPS: (Ipv4Addr, u32) = (Ipv4Addr::new(239, 255, 128, 0), 1 << 14);
const EXAMPLES: &str = "Examples:
  srun --ntasks-per-node 1 mcast-probe mesh                     every host to every other, in turn
  mpirun --map-by node -n 32 mcast-probe mesh --all-at-once     all together
  srun mcast-probe mesh --senders 0-3 --output mesh.json        four senders; rank 0 saves the report
  mcast-probe mesh --rank 1 --ranks 2 --session mine            without a launcher";
const GROUP_HELP: &str = "The group's IP address [default: one of 239.255.128.0/18, chosen by the job's identity]";

#[derive(Debug, Args)]
#[command(after_help = EXAMPLES)]
#[command(mut_arg("group", |group| group.help(GROUP_HELP)))]
pub struct MeshArgs {
    /// This process's rank, from 0 [default: the launcher's]
    #[arg(long, value_name = "N", requires = "ranks")]
    pub rank: Option<u32>,
    /// How many processes there are [default: the launcher's]
    #[arg(long, value_name = "N", requires = "rank")]
    pub ranks: Option<u32>,
    /// The ranks that send, such as 0,4-7 [default: all]
    #[arg(long, value_name = "LIST", value_parser = values::ranks)]
    pub senders: Option<Ranks>,
    /// Send all together, and not in turn
    #[arg(long)]
    pub all_at_once: bool,
    /// Bytes in a message, from 32 to the MTU
    #[arg(short = 'S', long, value_name = "BYTES", default_value_t = 100, value_parser = value_parser!(u32).range(32..))]
    pub size: u32,
    /// How long to wait for all ranks to start, and then for the group to deliver between them
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = values::time)]
    pub timeout: Duration,
    /// How long to wait for missing messages once the senders have finished
    #[arg(long, value_name = "TIME", default_value = "250ms", value_parser = values::time)]
    pub quiet_time: Duration,
    #[command(flatten)]
    pub group: GroupArgs,
    #[command(flatten)]
    pub spread: SpreadArgs,
    #[command(flatten)]
    pub path: PathArgs,
    #[command(flatten)]
    pub blast: BlastArgs,
    #[command(flatten)]
    pub gates: GateArgs,
    #[command(flatten)]
    pub output: OutputArgs,
    #[command(flatten)]
    pub fabric: FabricArgs,
}

impl MeshArgs {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let JobRank { rank, ranks, job } = match self.rank.zip(self.ranks) {
            Some((rank, ranks)) => JobRank { rank, ranks, job: String::new() },
            None => launcher::place(|name| env::var(name).ok())?,
        };
        let options = self.options(rank as usize, ranks as usize)?;
        let session = format!("mesh {job} {}", self.group.session.as_deref().unwrap_or_default());
        let mut group = GroupArgs { session: Some(session.clone()), ..self.group.clone() };
        let is_named = group.is_named() && !group.name().is_wildcard();
        if !is_named {
            // Two jobs that shared a group would fill each other's receive queues.
            let offset = Session::named(&session).hash() % (JOB_GROUPS.1 + 1 - u32::from(self.spread.groups));
            group.group = Some(Ipv4Addr::from_bits(JOB_GROUPS.0.to_bits() + offset).into());
        }
        let mut setup = common::setup(&group, &self.spread, &self.fabric, self.blast.interval)?;
        setup.is_named = is_named;
        let mut output = if rank == 0 { self.output } else { OutputArgs::default() }.open()?;
        output.quiet_rank = Some(options.rank).filter(|&rank| rank > 0);
        measure::mesh(setup, &options, &output)
    }

    fn options(&self, rank: usize, ranks: usize) -> anyhow::Result<Options> {
        ensure!(
            (2..=MAX_RANKS.into()).contains(&ranks),
            "a mesh has from 2 to {MAX_RANKS} ranks, and this job has {ranks}"
        );
        ensure!(rank < ranks, "there is no rank {rank} among {ranks}; ranks count from 0");
        let mut senders = self.senders.clone().map_or((0..ranks).collect(), |ranks| ranks.0);
        senders.sort_unstable();
        senders.dedup();
        ensure!(senders.last() < Some(&ranks), "--senders names a rank past the last, {}", ranks - 1);
        let mut run = self.path.options(Wanted::Ranks(ranks), Shortfall::MeasureAll, self.timeout, self.gates.gates());
        run.parameters.size_bytes = self.size;
        let run = self.blast.apply(&self.spread, run)?;
        let (streams, most) = (senders.len() * run.parameters.streams(), usize::from(MAX_RANKS).pow(2));
        ensure!(
            streams <= MAX_OPEN_STREAMS && streams * ranks * usize::from(run.parameters.qps) <= most,
            "that is too many streams for one mesh; lower --qps or --groups, or name fewer --senders"
        );
        ensure!(
            !run.parameters.latency || senders.len() * ranks <= DETAILED_PAIRS,
            "--latency takes at most {DETAILED_PAIRS} pairs; name fewer --senders"
        );
        let senders = senders.into_iter().map(|rank| rank as u16).collect();
        let (&Self { all_at_once, quiet_time, .. }, session) = (self, self.group.session.clone());
        Ok(Options { rank: rank as u16, senders, all_at_once, quiet_time, session, run })
    }
}
