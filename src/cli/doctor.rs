//! The flags of `doctor`.

use std::{net::IpAddr, process::ExitCode};

use clap::Args;

use super::{
    common::{self, FabricArgs, GroupArgs, OutputArgs, SpreadArgs},
    keys::KeyArgs,
    values,
};
use crate::{
    commands,
    model::{Gid, GroupName, PortSpace},
    session::doctor::TRIAL_GROUP,
};

const EXAMPLES: &str = "Examples:
  mcast-probe doctor                        check every RDMA port of this host
  mcast-probe doctor -b mlx5_0:1 --json     check one port; print JSON
  mcast-probe doctor -m 239.1.2.3 -p ipoib  also find out whether this host may join that group

It exits with 0 when at least one port is ready, and with 4 when none is.";

#[derive(Debug, Args)]
#[command(after_help = EXAMPLES)]
pub struct DoctorArgs {
    /// Check only this port [default: all]
    #[arg(short, long, value_name = "ADDR|INTERFACE|DEVICE[:PORT]")]
    pub bind: Option<String>,
    /// Also join and leave this group. Nothing is sent to it
    #[arg(short = 'm', long, value_name = "ADDR", value_parser = values::group)]
    group: Option<IpAddr>,
    /// The same for a raw MGID, on InfiniBand
    #[arg(short = 'M', long, conflicts_with = "group", value_parser = values::mgid)]
    mgid: Option<Gid>,
    /// RDMA-CM's port space
    #[arg(short, long, value_name = "udp|ipoib", default_value = "udp", value_parser = values::port_space)]
    pub port_space: PortSpace,
    #[command(flatten)]
    pub output: OutputArgs,
    #[command(flatten)]
    pub keys: KeyArgs,
}

impl DoctorArgs {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let Self { bind, port_space, keys, .. } = self;
        let trial = GroupArgs { group: Some(TRIAL_GROUP.into()), mgid: None, bind, port_space, session: None };
        let setup = common::setup(&trial, &SpreadArgs::default(), &FabricArgs { keys, ..FabricArgs::default() }, None)?;
        let also = self.mgid.map(GroupName::Mgid).or(self.group.map(GroupName::Address));
        commands::doctor::run(&setup, also, &self.output.open()?)
    }
}
