//! The flags of `mesh`.

use std::time::Duration;

use clap::{Args, value_parser};

use super::{
    common::{FabricArgs, GroupArgs, OutputArgs},
    send::GateArgs,
    values::{self, Ranks},
};

const EXAMPLES: &str = "Examples:
  srun --ntasks-per-node 1 mcast-probe mesh                     every host to every other, in turn
  mpirun --map-by node -n 32 mcast-probe mesh --all-at-once     all together
  srun mcast-probe mesh --senders 0-3 --output mesh.json        four senders; rank 0 saves the report
  mcast-probe mesh --rank 1 --ranks 2 --session mine            without a launcher";
const GROUP_HELP: &str = "The group's IP address [default: one of 239.255.128.0/18, chosen by the job's identity]";

#[derive(Debug, Args)]
#[command(after_help = EXAMPLES)]
#[command(mut_arg("group", |group| group.default_value("0.0.0.0").hide_default_value(true).help(GROUP_HELP)))]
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
    /// Messages from each sender [default: 1000; with --all-at-once, 1000 from all together]
    #[arg(short = 'C', long, value_name = "N", value_parser = values::count)]
    pub count: Option<u64>,
    /// Bytes in a message, from 32 to the MTU
    #[arg(short = 'S', long, value_name = "BYTES", default_value_t = 100, value_parser = value_parser!(u32).range(32..))]
    pub size: u32,
    /// Messages a second from each sender [default: unpaced]
    #[arg(long, value_name = "N", value_parser = values::rate)]
    pub rate: Option<f64>,
    /// How long to wait for all ranks to start, and then for the group to deliver between them
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = values::time)]
    pub timeout: Duration,
    /// How long to wait for missing messages once the senders have finished
    #[arg(long, value_name = "TIME", default_value = "250ms", value_parser = values::time)]
    pub quiet_time: Duration,
    /// Pass although all ranks are on one port, which proves nothing about the fabric
    #[arg(long)]
    pub allow_local: bool,
    /// Send although a rank hears another program in the group
    #[arg(long)]
    pub share_group: bool,
    #[command(flatten)]
    pub group: GroupArgs,
    #[command(flatten)]
    pub gates: GateArgs,
    #[command(flatten)]
    pub output: OutputArgs,
    #[command(flatten)]
    pub fabric: FabricArgs,
}
