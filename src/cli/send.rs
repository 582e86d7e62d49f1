//! The flags of `send`.

use std::{process::ExitCode, time::Duration};

use clap::{Args, value_parser};

use super::{
    common::{self, FabricArgs, GroupArgs, OutputArgs, SpreadArgs},
    run::{BlastArgs, GateArgs, PathArgs, PeerArgs},
    values::{self, Sizes},
};
use crate::{
    commands::measure::{self, Series},
    model::Ready,
};

const DEFAULT_SEARCH_STEP: Duration = Duration::from_secs(1);
const EXAMPLES: &str = "Examples:
  mcast-probe send                                       1,000 messages to one `mcast-probe recv`
  mcast-probe send --expect b,c --output run.json        wait for hosts b and c; save the report
  mcast-probe send --duration 1h --rate 10k --interval 10s   a soak test that outlives outages
  mcast-probe send --size 64..4096 --count 1M            a row for each size
  mcast-probe send --rate 100k --duration 5s --latency   round trips under load
  mcast-probe send --find-rate 5M                        the highest rate without loss";

#[derive(Debug, Args)]
#[command(after_help = EXAMPLES)]
pub struct SendArgs {
    #[command(flatten)]
    pub group: GroupArgs,
    #[command(flatten)]
    pub spread: SpreadArgs,
    /// Join as a send-only full member
    #[arg(short = 'o', long)]
    pub send_only: bool,
    /// Ask the adapter not to loop the messages back to this port
    #[arg(short = 'l', long)]
    pub no_loopback: bool,
    #[command(flatten)]
    pub path: PathArgs,
    #[command(flatten)]
    pub blast: BlastArgs,
    /// Bytes in a message, from 32 to the MTU. A list (64,1024) or a range (64..4096 doubles, 64..256:32 steps)
    /// makes a run for each size
    #[arg(short = 'S', long, value_name = "BYTES", default_value = "100", value_parser = values::sizes)]
    pub size: Sizes,
    /// Search up to MAX for the highest --rate that every receiver takes within --max-loss, and confirm it. Each
    /// step lasts --duration [default: 1s]
    #[arg(long, value_name = "MAX", group = "pacing", conflicts_with_all = ["count", "min_rate"], value_parser = values::rate)]
    pub find_rate: Option<f64>,
    /// Make this many runs, each with a fresh join
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    pub repeat: u32,
    #[command(flatten)]
    pub peers: PeerArgs,
    /// What to wait for before the blast. All but handshake exist to show why they are not enough
    #[arg(long, value_name = "handshake|sa|none|sleep:TIME", default_value = "handshake", value_parser = values::ready)]
    pub ready: Ready,
    #[command(flatten)]
    pub gates: GateArgs,
    #[command(flatten)]
    pub output: OutputArgs,
    #[command(flatten)]
    pub fabric: FabricArgs,
}

impl SendArgs {
    pub fn run(mut self) -> anyhow::Result<ExitCode> {
        let setup = common::setup(&self.group, &self.spread, &self.fabric, self.blast.interval)?;
        self.blast.duration = self.blast.duration.or(self.find_rate.map(|_| DEFAULT_SEARCH_STEP));
        let mut options = self.blast.apply(&self.spread, self.peers.options(&self.path, self.gates.gates())?)?;
        (options.parameters.ready, options.parameters.send_only) = (self.ready, self.send_only);
        options.block_loopback = self.no_loopback;
        let series = Series { sizes: self.size.0, repeat: self.repeat, find_rate: self.find_rate };
        measure::send(setup, options, &series, &self.output.open()?)
    }
}
