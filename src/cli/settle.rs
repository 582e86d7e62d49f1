//! The flags of `settle`.

use std::time::Duration;

use clap::{Args, value_parser};

use super::{
    common::{GroupArgs, OutputArgs},
    keys::KeyArgs,
    send::PeerArgs,
    values,
};
use crate::model::JoinOrder;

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
    /// The first group of the range that trials use
    #[arg(long, value_name = "ADDR", default_value = "239.255.88.0", value_parser = values::group)]
    pub first_group: std::net::IpAddr,
    /// How many groups the range has
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = value_parser!(u32).range(1..=65_536))]
    pub group_count: u32,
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
    pub group: GroupArgs,
    #[command(flatten)]
    pub peers: PeerArgs,
    #[command(flatten)]
    pub output: OutputArgs,
    #[command(flatten)]
    pub keys: KeyArgs,
}
