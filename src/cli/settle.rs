//! The flags of `settle`.

use std::{process::ExitCode, time::Duration};

use anyhow::{Context, ensure};
use clap::{Args, value_parser};

use super::{
    common::{self, DEFAULT_TRIAL_GROUPS, FabricArgs, GroupArgs, OutputArgs, SpreadArgs, TrialGroupArgs},
    keys::KeyArgs,
    run::{PathArgs, PeerArgs},
    values,
};
use crate::{
    commands::measure,
    fabric::congestion::Scope,
    model::{Gates, GroupRange, JoinOrder},
    protocol::{MAX_GROUPS, leader::trials::TrialPlan},
    report::micros,
    session::settle::Options,
};

const EXAMPLES: &str = "Examples:
  mcast-probe settle                                  20 trials, a second apart, against one `mcast-probe recv`
  mcast-probe settle --trials 300 --output idle.json  enough to speak of 99% of joins
  mcast-probe settle --order traffic -r 2             a receiver joins a group that is in use";

#[derive(Debug, Args)]
#[command(after_help = EXAMPLES)]
pub struct SettleArgs {
    /// How many fresh groups to join, one after another
    #[arg(long, value_name = "N", default_value_t = 20, value_parser = value_parser!(u32).range(1..=100_000))]
    pub trials: u32,
    /// Who joins last
    #[arg(long, value_enum, default_value = "sender-last")]
    pub order: JoinOrder,
    /// The pause between trials. Every join and leave makes the SM rewrite switch tables
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = values::time_or_zero)]
    pub gap: Duration,
    /// How long a trial waits for its first delivery
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = values::time)]
    pub trial_timeout: Duration,
    /// Join this many consecutive groups of the range in each trial
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..=MAX_GROUPS.into()))]
    pub groups: u16,
    /// Do not read the switches' tables
    #[arg(long)]
    pub no_switches: bool,
    /// Join as a send-only full member
    #[arg(short = 'o', long)]
    pub send_only: bool,
    /// Fail if a first delivery takes longer
    #[arg(long, value_name = "TIME", value_parser = values::time)]
    pub max_ready: Option<Duration>,
    #[command(flatten)]
    pub range: TrialGroupArgs,
    #[command(flatten)]
    pub group: GroupArgs,
    #[command(flatten)]
    pub path: PathArgs,
    #[command(flatten)]
    pub peers: PeerArgs,
    #[command(flatten)]
    pub output: OutputArgs,
    #[command(flatten)]
    pub keys: KeyArgs,
}

impl SettleArgs {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let fabric = FabricArgs { snapshot: Scope::None, keys: self.keys, ..FabricArgs::default() };
        let setup = common::setup(&self.group, &SpreadArgs::default(), &fabric, None)?;
        let (chosen, meeting) = (self.range.range().unwrap_or(DEFAULT_TRIAL_GROUPS), setup.groups[0]);
        let GroupRange { first, count } = chosen;
        let range = chosen.names().with_context(|| format!("there are no {count} consecutive groups from {first}"))?;
        let is_named = self.range.first_group.is_some() || count > DEFAULT_TRIAL_GROUPS.count;
        ensure!(
            !range.contains(&meeting),
            "the trials' range holds {meeting}, where the peers meet; move it with --first-group"
        );
        ensure!(u32::from(self.groups) <= count, "--groups is at most --group-count, {count}");
        let gates = Gates { max_ready_us: self.max_ready.map(micros), ..Gates::default() };
        let mut run = self.peers.options(&self.path, gates)?;
        run.parameters.send_only = self.send_only;
        let Self { trials, order, groups, gap, trial_timeout: timeout, max_ready, .. } = self;
        let plan = TrialPlan { trials, order, groups, gap, timeout, max_ready };
        measure::settle(
            setup,
            &Options { plan, range, is_named, watch_switches: !self.no_switches, run },
            &self.output.open()?,
        )
    }
}
