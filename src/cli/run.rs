//! Flags of the commands that lead a run.

use std::time::Duration;

use anyhow::ensure;
use clap::{Args, value_parser};

use super::{common::SpreadArgs, values};
use crate::{
    model::{Gates, LossLimit, Parameters},
    protocol::{
        MAX_RECEIVERS,
        leader::{Shortfall, roster::Wanted},
    },
    report::micros,
    session::lead::Options,
};

#[derive(Debug, Args)]
#[command(next_help_heading = "Blast")]
pub struct BlastArgs {
    /// Messages from each QP to each group [default: 1000]
    #[arg(short = 'C', long, value_name = "N", value_parser = values::count)]
    pub count: Option<u64>,
    /// Send for this long, in place of a count, and go on through outages
    #[arg(long, value_name = "TIME", conflicts_with = "count", value_parser = values::time)]
    pub duration: Option<Duration>,
    /// Messages a second from each QP to each group [default: as fast as the receivers take them]
    #[arg(long, value_name = "N", group = "pacing", value_parser = values::rate)]
    rate: Option<f64>,
    /// Send this many back to back, at the same average rate
    #[arg(long, value_name = "N", requires = "pacing", value_parser = value_parser!(u32).range(1..=1_000_000))]
    burst: Option<u32>,
    /// Blast without waiting for the receivers to have room, so that a slow one loses messages in its own queue
    #[arg(long, conflicts_with = "pacing")]
    open_loop: bool,
    /// Have receivers echo sampled messages, and report round-trip times. Both ends then poll without sleeping
    #[arg(long)]
    latency: bool,
    /// How long a --duration run waits for a port or a peer to come back
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = values::time)]
    max_outage: Duration,
    /// Print a line of running counts this often
    #[arg(long, value_name = "TIME", value_parser = values::interval, help_heading = "Output")]
    pub interval: Option<Duration>,
}

impl BlastArgs {
    pub fn apply(&self, spread: &SpreadArgs, options: Options) -> anyhow::Result<Options> {
        let least = Duration::from_secs(2);
        ensure!(self.max_outage >= least, "--max-outage is at least 2s, since heartbeats may be a second apart");
        let parameters = Parameters {
            count: self.count.or(options.parameters.count).filter(|_| self.duration.is_none()),
            duration_us: self.duration.map(micros),
            rate_per_s: self.rate,
            burst: self.burst.unwrap_or(1),
            qps: spread.qps,
            groups: spread.groups,
            latency: self.latency,
            open_loop: Some(self.open_loop),
            ..options.parameters
        };
        Ok(Options { parameters, max_outage: self.max_outage, ..options })
    }
}

/// How the group is used.
#[derive(Debug, Args)]
pub struct PathArgs {
    /// The traffic class of probes and data. On RoCE v2 it is the IP type-of-service byte: DSCP times 4, plus ECN
    #[arg(long, value_name = "BYTE", value_parser = values::byte, help_heading = "Port and group")]
    tos: Option<u8>,
    /// Send to a group that is well known or that another program uses, and do not listen to it first
    #[arg(long, help_heading = "Port and group")]
    share_group: bool,
    /// Count peers that share a port, although that proves nothing about the fabric
    #[arg(long, help_heading = "Port and group")]
    allow_local: bool,
    /// Show the InfiniBand switches on the way to each receiver, and the first that does not forward
    #[arg(long, help_heading = "Fabric")]
    trace: bool,
}

impl PathArgs {
    pub fn options(&self, wanted: Wanted, shortfall: Shortfall, timeout: Duration, gates: Gates) -> Options {
        let (parameters, &Self { share_group, allow_local, trace, .. }) =
            (Parameters { tos: self.tos, ..Parameters::default() }, self);
        Options { parameters, gates, share_group, allow_local, trace, ..Options::new(wanted, shortfall, timeout) }
    }
}

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Receivers")]
pub struct PeerArgs {
    /// How many receivers must answer before the blast
    #[arg(short, long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..=MAX_RECEIVERS as i64))]
    pub receivers: u16,
    /// Which receivers must answer, by host name or IP address
    #[arg(long, value_name = "HOST,...", value_delimiter = ',', conflicts_with = "receivers", value_parser = values::host)]
    pub expect: Vec<String>,
    /// How long to wait for them
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = values::time)]
    pub timeout: Duration,
    /// After the timeout, measure those that have answered. The run still fails
    #[arg(long)]
    pub allow_missing: bool,
}

impl PeerArgs {
    pub fn options(self, path: &PathArgs, gates: Gates) -> anyhow::Result<Options> {
        ensure!(self.expect.len() <= MAX_RECEIVERS, "--expect takes at most {MAX_RECEIVERS} hosts");
        let wanted =
            if self.expect.is_empty() { Wanted::Any(self.receivers.into()) } else { Wanted::Hosts(self.expect) };
        let shortfall = if self.allow_missing { Shortfall::MeasureProved } else { Shortfall::GiveUp };
        Ok(path.options(wanted, shortfall, self.timeout, gates))
    }
}

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Gates, on each delivery")]
pub struct GateArgs {
    /// The most that may be lost
    #[arg(long, value_name = "N|P%", default_value = "0", value_parser = values::loss_limit)]
    pub max_loss: LossLimit,
    /// The longest join-to-ready
    #[arg(long, value_name = "TIME", value_parser = values::time)]
    pub max_ready: Option<Duration>,
    /// The fewest messages a second
    #[arg(long, value_name = "N", value_parser = values::rate)]
    pub min_rate: Option<f64>,
}

impl GateArgs {
    pub fn gates(&self) -> Gates {
        Gates { max_loss: self.max_loss, max_ready_us: self.max_ready.map(micros), min_rate_per_s: self.min_rate }
    }
}
