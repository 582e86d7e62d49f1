//! Flags that several commands share.

use std::{
    net::{IpAddr, Ipv4Addr},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, ensure};
use clap::{Args, ValueEnum, value_parser};

use super::{keys::KeyArgs, values};
use crate::{
    commands::{output::Output, report_file::Earlier},
    diagnosis::Required,
    fabric::congestion::Scope,
    model::{Gid, GroupName, GroupRange, PortSpace},
    protocol::{MAX_GROUPS, MAX_QPS, MAX_STREAMS},
    session::station::Setup,
};

const DEFAULT_GROUP: IpAddr = IpAddr::V4(Ipv4Addr::new(239, 255, 77, 77));
/// For the trials of `settle`.
pub const DEFAULT_TRIAL_GROUPS: GroupRange =
    GroupRange { first: IpAddr::V4(Ipv4Addr::new(239, 255, 88, 0)), count: 256 };

/// Where the peers meet.
#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Port and group")]
pub struct GroupArgs {
    /// The group's IP address; on InfiniBand, 0.0.0.0 lets the SA choose one [default: 239.255.77.77]
    #[arg(short = 'm', long, value_name = "ADDR", value_parser = values::group)]
    pub group: Option<IpAddr>,
    /// The group's raw MGID, on InfiniBand
    #[arg(short = 'M', long, conflicts_with = "group", value_parser = values::mgid)]
    pub mgid: Option<Gid>,
    /// The local port [default: the only active one]
    #[arg(short, long, value_name = "ADDR|INTERFACE|DEVICE[:PORT]")]
    pub bind: Option<String>,
    /// RDMA-CM's port space, which must be the same on both ends
    #[arg(short, long, value_name = "udp|ipoib", default_value = "udp", value_parser = values::port_space)]
    pub port_space: PortSpace,
    /// Only peers with the same name pair up
    #[arg(long, value_name = "NAME")]
    pub session: Option<String>,
}

impl GroupArgs {
    pub fn is_named(&self) -> bool {
        self.group.is_some() || self.mgid.is_some()
    }

    pub fn name(&self) -> GroupName {
        self.mgid.map_or(GroupName::Address(self.group.unwrap_or(DEFAULT_GROUP)), GroupName::Mgid)
    }
}

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Groups for the trials of settle")]
pub struct TrialGroupArgs {
    /// The first of them. `recv --keep`, or a `recv` with either flag, joins no others [default: 239.255.88.0]
    #[arg(long, value_name = "ADDR", value_parser = values::group)]
    pub first_group: Option<IpAddr>,
    /// How many there are [default: 256]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=65_536))]
    group_count: Option<u32>,
}

impl TrialGroupArgs {
    /// `None` when neither flag was given.
    pub fn range(&self) -> Option<GroupRange> {
        let GroupRange { first, count } = DEFAULT_TRIAL_GROUPS;
        let range = GroupRange { first: self.first_group.unwrap_or(first), count: self.group_count.unwrap_or(count) };
        (self.first_group.is_some() || self.group_count.is_some()).then_some(range)
    }
}

/// How many streams, and where their threads run.
#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Port and group")]
pub struct SpreadArgs {
    /// Queue pairs, each with a thread. Each sending QP sends the whole blast; each receiving QP gets all of it
    #[arg(short = 'c', long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..=MAX_QPS.into()))]
    pub qps: u16,
    /// Use this many consecutive groups, on both ends
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..=MAX_GROUPS.into()))]
    pub groups: u16,
    /// Pin the QPs' threads to these CPUs in turn, such as 2,4-6 [default: any on the adapter's NUMA node]
    #[arg(long, value_name = "LIST", value_parser = values::cpus)]
    pub cpus: Option<values::Cpus>,
}

impl Default for SpreadArgs {
    fn default() -> Self {
        Self { qps: 1, groups: 1, cpus: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Requirement {
    /// The SA lists every port
    Sa,
    /// Every port's congestion control state is read
    Cc,
}

/// What is asked of the fabric's management.
#[derive(Clone, Debug, Default, Args)]
#[command(next_help_heading = "Fabric")]
pub struct FabricArgs {
    /// Whose counters and congestion settings to read, before and after
    #[arg(long, value_enum, default_value_t, value_name = "SCOPE")]
    pub snapshot: Scope,
    /// Also read InfiniBand's congestion log, which may clear it for the fabric's own monitoring
    #[arg(long)]
    pub cc_log: bool,
    /// Make it an error when these cannot be read
    #[arg(long, value_enum, value_delimiter = ',', value_name = "LIST")]
    pub require: Vec<Requirement>,
    #[command(flatten)]
    pub keys: KeyArgs,
}

#[derive(Clone, Debug, Default, Args)]
#[command(next_help_heading = "Output")]
pub struct OutputArgs {
    /// Print the report as JSON, one line for each run, in place of the summary
    #[arg(long)]
    pub json: bool,
    /// Also save the report in this file
    #[arg(long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Record this in the report; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = values::label)]
    pub label: Vec<(String, String)>,
}

impl OutputArgs {
    pub fn open(&self) -> anyhow::Result<Output> {
        self.open_with(Earlier::Replace)
    }

    pub fn open_with(&self, earlier: Earlier) -> anyhow::Result<Output> {
        Output::open(
            self.json,
            self.output.as_deref().map(|path| (path, earlier)),
            self.label.iter().cloned().collect(),
        )
    }
}

pub fn setup(
    group: &GroupArgs,
    spread: &SpreadArgs,
    fabric: &FabricArgs,
    interval: Option<Duration>,
) -> anyhow::Result<Setup> {
    ensure!(
        usize::from(spread.qps) * usize::from(spread.groups) <= MAX_STREAMS,
        "--qps times --groups is at most {MAX_STREAMS}"
    );
    let groups = (0..spread.groups).map(|step| group.name().offset(step.into())).collect::<Option<_>>();
    let required = Required {
        sa: fabric.require.contains(&Requirement::Sa),
        congestion_control: fabric.require.contains(&Requirement::Cc),
    };
    ensure!(
        !required.congestion_control || fabric.snapshot != Scope::None,
        "--require cc needs a snapshot, and --snapshot none was given"
    );
    Ok(Setup {
        bind: group.bind.clone(),
        port_space: group.port_space,
        groups: groups.with_context(|| {
            format!("there are no {} consecutive groups from {}; choose another with -m", spread.groups, group.name())
        })?,
        is_named: group.is_named(),
        qps: spread.qps,
        session: group.session.clone(),
        cpus: spread.cpus.clone().map_or(Vec::new(), |cpus| cpus.0),
        keys: fabric.keys.load()?,
        snapshot: fabric.snapshot,
        read_congestion_log: fabric.cc_log,
        required,
        interval,
    })
}
