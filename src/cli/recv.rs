//! The flags of `recv`.

use std::{process::ExitCode, time::Duration};

use clap::{Args, value_parser};

use super::{
    common::{self, DEFAULT_TRIAL_GROUPS, FabricArgs, GroupArgs, OutputArgs, SpreadArgs, TrialGroupArgs},
    values,
};
use crate::{
    commands::{measure, report_file::Earlier},
    session::recv::Options,
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

const EXAMPLES: &str = "Examples:
  mcast-probe recv                             serve one `mcast-probe send`, then exit
  mcast-probe recv -b ib0 -m 239.1.2.3 --json  choose the port and the group; print JSON
  mcast-probe recv --keep --session nightly    serve the senders of one session until stopped";

#[derive(Debug, Args)]
#[command(after_help = EXAMPLES)]
pub struct RecvArgs {
    /// End after this many invocations of `send`
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u64).range(1..))]
    pub senders: u64,
    /// Serve one sender after another, and several at once, until stopped. --output is then added to
    #[arg(long, conflicts_with = "senders")]
    pub keep: bool,
    /// How long to wait for each sender [default: 10min; with --keep, no limit]
    #[arg(long, value_name = "TIME", value_parser = values::time)]
    pub timeout: Option<Duration>,
    /// How long to wait for missing messages once the sender has finished
    #[arg(long, value_name = "TIME", default_value = "250ms", value_parser = values::time)]
    pub quiet_time: Duration,
    /// Receives to keep posted on each QP [default: up to 4096, and up to 16384 for a run that needs them]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(4..=1 << 20))]
    pub queue_depth: Option<u32>,
    /// Print a line of running counts this often
    #[arg(long, value_name = "TIME", value_parser = values::interval)]
    pub interval: Option<Duration>,
    #[command(flatten)]
    pub group: GroupArgs,
    #[command(flatten)]
    pub spread: SpreadArgs,
    #[command(flatten)]
    pub trial_groups: TrialGroupArgs,
    #[command(flatten)]
    pub output: OutputArgs,
    #[command(flatten)]
    pub fabric: FabricArgs,
}

impl RecvArgs {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let setup = common::setup(&self.group, &self.spread, &self.fabric, self.interval)?;
        let options = Options {
            senders: (!self.keep).then_some(self.senders),
            timeout: self.timeout.or((!self.keep).then_some(DEFAULT_TIMEOUT)),
            quiet_time: self.quiet_time,
            queue_depth: self.queue_depth.map(|depth| depth as usize),
            trial_groups: self.trial_groups.range().or(self.keep.then_some(DEFAULT_TRIAL_GROUPS)),
        };
        measure::recv(setup, options, &self.output.open_with(if self.keep { Earlier::Keep } else { Earlier::Replace })?)
    }
}
