//! The flags of `send`.

use std::time::Duration;

use clap::{Args, value_parser};

use super::{
    common::{FabricArgs, GroupArgs, OutputArgs, SpreadArgs},
    values::{self, Sizes},
};
use crate::{
    model::{Gates, LossLimit, Parameters, Ready},
    protocol::{MAX_RECEIVERS, SILENCE, message::Sequel, roster::Wanted},
    report::micros,
    session::send::Options,
};

const EXAMPLES: &str = "Examples:
  mcast-probe send                                       1,000 messages to one `mcast-probe recv`
  mcast-probe send --expect b,c --output run.json        wait for hosts b and c; save the report
  mcast-probe send --duration 1h --rate 10k --interval 10s   a soak test that outlives outages
  mcast-probe send --size 64..4096 --count 1M --max-loss 100%   a row for each size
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
    pub blast: BlastArgs,
    #[command(flatten)]
    pub peers: PeerArgs,
    /// What to wait for before the blast. All but handshake exist to show why they are not enough
    #[arg(long, value_name = "handshake|sa|none|sleep:TIME", default_value = "handshake", value_parser = values::ready)]
    pub ready: Ready,
    #[command(flatten)]
    pub gates: GateArgs,
    #[command(flatten)]
    pub output: OutputArgs,
    /// Print a line of running counts this often
    #[arg(long, value_name = "TIME", value_parser = values::interval)]
    pub interval: Option<Duration>,
    /// Show the InfiniBand switches on the way to each receiver, and the first that does not forward
    #[arg(long, help_heading = "Fabric")]
    pub trace: bool,
    #[command(flatten)]
    pub fabric: FabricArgs,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Blast")]
pub struct BlastArgs {
    /// Messages from each QP to each group [default: 1000]
    #[arg(short = 'C', long, value_name = "N", value_parser = values::count)]
    pub count: Option<u64>,
    /// Send for this long, in place of a count, and go on through outages
    #[arg(long, value_name = "TIME", conflicts_with = "count", value_parser = values::time)]
    pub duration: Option<Duration>,
    /// Bytes in a message, from 32 to the MTU. A list (64,1024) or a range (64..4096 doubles, 64..256:32 steps)
    /// makes a run for each size
    #[arg(short = 'S', long, value_name = "BYTES", default_value = "100", value_parser = values::sizes)]
    pub size: Sizes,
    /// Messages a second from each QP to each group [default: unpaced]
    #[arg(long, value_name = "N", group = "pacing", value_parser = values::rate)]
    pub rate: Option<f64>,
    /// Search up to MAX for the highest --rate that every receiver takes within --max-loss, and confirm it. Each
    /// step lasts --duration [default: 1s]
    #[arg(long, value_name = "MAX", group = "pacing", conflicts_with_all = ["count", "min_rate"], value_parser = values::rate)]
    pub find_rate: Option<f64>,
    /// Send this many back to back, at the same average rate
    #[arg(long, value_name = "N", requires = "pacing", value_parser = value_parser!(u32).range(1..=1_000_000))]
    pub burst: Option<u32>,
    /// Have receivers echo sampled messages, and report round-trip times. Both ends then poll without sleeping
    #[arg(long)]
    pub latency: bool,
    /// The data's traffic class. On RoCE v2 it is the IP type-of-service byte: DSCP times 4, plus ECN
    #[arg(long, value_name = "BYTE", value_parser = values::byte)]
    pub tos: Option<u8>,
    /// Make this many runs, each with a fresh join
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    pub repeat: u32,
    /// How long a --duration run waits for a port or a peer to come back
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = values::time)]
    pub max_outage: Duration,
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
    /// Count a receiver on the sender's own port, although it proves nothing about the fabric
    #[arg(long)]
    pub allow_local: bool,
    /// Send although a receiver hears another program in the group
    #[arg(long)]
    pub share_group: bool,
}

impl PeerArgs {
    pub fn options(&self, parameters: Parameters, gates: Gates) -> anyhow::Result<Options> {
        anyhow::ensure!(self.expect.len() <= MAX_RECEIVERS, "--expect takes at most {MAX_RECEIVERS} hosts");
        Ok(Options {
            parameters,
            gates,
            wanted: if self.expect.is_empty() {
                Wanted::Any(self.receivers.into())
            } else {
                Wanted::Hosts(self.expect.clone())
            },
            allow_missing: self.allow_missing,
            allow_local: self.allow_local,
            share_group: self.share_group,
            block_loopback: false,
            trace: false,
            settling: false,
            steady: false,
            timeout: self.timeout,
            max_outage: SILENCE,
            sequel: Sequel::None,
        })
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
