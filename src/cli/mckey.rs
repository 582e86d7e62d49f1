//! The flags of `mckey`. As with getopt, the last of a repeated flag wins and operands are passed over.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, ToSocketAddrs},
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context, Result};
use clap::Args;

use super::{keys::c_number, values};
use crate::{
    commands,
    model::{GroupName, PortSpace},
    session::mckey::Options,
};

const EXAMPLES: &str = "Examples:
  mcast-probe mckey -m 239.1.2.3 -b 10.0.0.2             receive 10 messages; start this first
  mcast-probe mckey -m 239.1.2.3 -b 10.0.0.1 -s          send them, three seconds after joining
  mcast-probe mckey -m 239.1.2.3 -s -C 1000000 -S 1024   more messages than a send queue holds
  mcast-probe mckey -M 0 -b 10.0.0.2 -C 0 --pause 1min   have the SA choose a group, and hold it";
const ADDED: &str = "Beyond mckey";

#[derive(Debug, Args)]
#[command(after_help = EXAMPLES, args_override_self = true)]
pub struct MckeyArgs {
    /// The group's IP address; on InfiniBand, 0.0.0.0 lets the SA choose one
    #[arg(short = 'm', value_name = "ADDR", required_unless_present = "mgid", overrides_with = "mgid", value_parser = address)]
    address: Option<IpAddr>,
    /// The group's raw MGID, on InfiniBand; 0 lets the SA choose one. Needs -b
    #[arg(short = 'M', value_name = "MGID", requires = "bind", value_parser = mgid)]
    mgid: Option<GroupName>,
    /// Send, rather than receive
    #[arg(short = 's')]
    pub send: bool,
    /// The local IP address [default: the one that the route to the group gives]
    #[arg(short = 'b', value_name = "ADDR", value_parser = address)]
    pub bind: Option<IpAddr>,
    /// Queue pairs. Each joins the group, and sends or awaits all the messages
    #[arg(short = 'c', value_name = "N", default_value = "1", allow_negative_numbers = true, value_parser = qps)]
    pub qps: u16,
    /// Messages for each queue pair; 0 only joins
    #[arg(short = 'C', value_name = "N", default_value = "10", allow_negative_numbers = true, value_parser = number)]
    pub count: u64,
    /// Bytes in a message, up to the port's MTU; 0 only joins
    #[arg(short = 'S', value_name = "BYTES", default_value = "100", allow_negative_numbers = true, value_parser = number)]
    pub size: u64,
    /// RDMA-CM's port space: 0x111 for UDP, 0x2 for IPoIB
    #[arg(short = 'p', value_name = "SPACE", default_value = "0x111", value_parser = port_space)]
    pub port_space: PortSpace,
    /// Join as a send-only full member
    #[arg(short = 'o')]
    pub send_only: bool,
    /// Ask the adapter not to loop the messages back to this port
    #[arg(short = 'l')]
    pub no_loopback: bool,
    /// The pause after joining, in which the fabric is expected to start forwarding
    #[arg(long, help_heading = ADDED, value_name = "TIME", default_value = "3s", value_parser = values::time_or_zero)]
    pub pause: Duration,
    /// How long after its pause a receiver waits for the first message
    #[arg(long, help_heading = ADDED, value_name = "TIME", default_value = "10min", value_parser = values::time)]
    pub timeout: Duration,
    /// How long a receiver waits for each further message
    #[arg(long, help_heading = ADDED, value_name = "TIME", default_value = "10s", value_parser = values::time)]
    pub quiet_time: Duration,
    #[arg(hide = true)]
    pub operands: Vec<String>,
}

impl MckeyArgs {
    pub fn run(&self) -> Result<ExitCode> {
        let options = Options {
            group: self.mgid.or(self.address.map(GroupName::Address)).expect("clap requires -m or -M"),
            bind: self.bind.filter(|address| !address.is_unspecified()),
            port_space: self.port_space,
            send: self.send,
            qps: self.qps,
            count: if self.size == 0 { 0 } else { self.count },
            bytes: if self.count == 0 { 0 } else { self.size.try_into().unwrap_or(usize::MAX) },
            send_only: self.send_only,
            block_loopback: self.no_loopback,
            pause: self.pause,
            timeout: self.timeout,
            quiet_time: self.quiet_time,
        };
        commands::mckey::run(&options, &self.operands)
    }
}

/// The first answer of getaddrinfo, which also knows host names and short forms such as `0`.
fn address(text: &str) -> Result<IpAddr> {
    let first = (text.trim(), 0).to_socket_addrs().ok().and_then(|mut answers| answers.next());
    first.map(|answer| answer.ip()).context("expected an IP address, or a host name that resolves")
}

fn mgid(text: &str) -> Result<GroupName> {
    match text.trim() {
        zero if matches!(zero, "0" | "0.0.0.0") || zero.parse() == Ok(Ipv6Addr::UNSPECIFIED) => {
            // The kernel makes the zero MGID of either.
            Ok(GroupName::Address(Ipv4Addr::UNSPECIFIED.into()))
        }
        text => values::mgid(text).map(GroupName::Mgid),
    }
}

fn number(text: &str) -> Result<u64> {
    text.trim().parse().ok().context("expected a whole decimal number, 0 or more")
}

fn qps(text: &str) -> Result<u16> {
    text.trim().parse().ok().filter(|&qps| qps > 0).context("expected a number from 1 to 65535")
}

fn port_space(text: &str) -> Result<PortSpace> {
    let decimal = c_number(text).map(|number| number.to_string());
    values::port_space(decimal.as_deref().unwrap_or(text)).ok().context("expected 0x111 for UDP or 0x2 for IPoIB")
}
