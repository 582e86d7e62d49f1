//! Why the subnet administrator (SA) gave no answer, and what its answers show.

use std::io;

use super::{Code, Finding};
use crate::{
    model::{Gid, Group, Lid, LocalPort, MadStatus},
    report::units,
};

const UMAD_ADVICE: &str = "The nodes /dev/infiniband/umad* are root-only by default, and a container must be given \
    them. Run as root, or put the udev rule KERNEL==\"umad*\", GROUP=\"rdma\", MODE=\"0660\" in \
    /etc/udev/rules.d/70-umad.rules, join that group and run `udevadm trigger -s infiniband_mad`. The risk: its \
    members can then send any management packet, and so reconfigure or disable ports and switches that no M_Key \
    protects.";

#[derive(Debug, thiserror::Error)]
pub enum SaError {
    #[error("an Ethernet port has no subnet administrator (SA)")]
    NotInfiniband,
    #[error("this user cannot open the port's umad device, so the SA cannot be asked")]
    NoAccess,
    #[error("the port has no usable umad device, so the SA cannot be asked: {0}")]
    NoDevice(io::Error),
    #[error("no subnet manager has configured the port")]
    NoSubnetManager,
    #[error("the SA at LID {0} does not answer")]
    Silent(Lid),
    #[error("the SA is too busy to answer")]
    Busy,
    #[error("the SA answers without the SA key but refuses requests that carry it, so the key is wrong")]
    WrongKey,
    #[error("the SA lists a group's members only for a request that carries its key")]
    KeyNeeded,
    #[error("the SA's reply was cut short, so it cannot be relied on")]
    Truncated,
    #[error("the SA refused the query with {0}")]
    Refused(MadStatus),
    #[error("the SA's reply is unusable: {0}")]
    Malformed(&'static str),
}

impl SaError {
    pub fn from_io(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::PermissionDenied { Self::NoAccess } else { Self::NoDevice(error) }
    }

    /// Whether the same question may be answered a little later.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Silent(_) | Self::Busy | Self::NoSubnetManager | Self::Refused(MadStatus::SA_NO_RESOURCES))
    }

    pub fn finding(&self) -> Finding {
        let (code, advice) = match self {
            Self::NotInfiniband => (Code::SaNotApplicable, "Nothing: on RoCE only the handshake shows readiness."),
            Self::NoAccess => (Code::UmadNoAccess, UMAD_ADVICE),
            Self::NoDevice(_) => (
                Code::UmadUnavailable,
                "Load the driver with `modprobe ib_umad`. A container also needs /dev/infiniband/umad* and \
                 /sys/class/infiniband_mad.",
            ),
            Self::NoSubnetManager => (
                Code::NoSubnetManager,
                "Check the cable, and start a subnet manager: `systemctl start opensm` on one host, or the one in a \
                 managed switch. `sminfo` shows whether there is one.",
            ),
            Self::Silent(_) | Self::Busy => (
                if matches!(self, Self::Busy) { Code::SaBusy } else { Code::SaSilent },
                "Check the subnet manager with `sminfo` and read its log. OpenSM does not answer during its first \
                 sweep, when it is not the master, or when it is overloaded.",
            ),
            Self::WrongKey => (
                Code::SaKeyWrong,
                "Give the `sa_key` of the subnet manager's configuration, or none: confirming each port needs no \
                 key. The key comes from --sa-key, --key-file or ibdiag.conf. The SM logs each wrong try.",
            ),
            Self::KeyNeeded => (Code::SaKeyNeeded, "Give the subnet manager's `sa_key` with --key-file or --sa-key."),
            Self::Truncated => (
                Code::SaReplyTruncated,
                "A table of more than three members needs multi-packet replies (RMPP), which did not work between \
                 this port and the SA. Confirming each port by its GID does not need them.",
            ),
            Self::Refused(_) => (Code::SaRefused, "The subnet manager's log gives its reason."),
            Self::Malformed(_) => (Code::SaReplyMalformed, "Compare with `saquery -g`, and read the SM's log."),
        };
        code.finding(self.to_string(), advice)
    }
}

/// For a port that keeps the LID of an SM that has gone.
pub fn manager_gone(lid: Lid) -> Finding {
    let message = format!("no subnet manager runs at LID {lid} any more, and none has taken over");
    Finding { message, ..SaError::NoSubnetManager.finding() }
}

pub fn not_member(name: &str, port: Gid, mgid: Gid) -> Finding {
    let advice = "The SM may have restarted without asking ports to join again (`no_clients_rereg`). The group will \
        stop when it next rewrites the switches' tables.";
    Code::SaNotMember.finding(format!("the SA does not list {name} ({port}) as a member of {mgid}"), advice)
}

/// Refuses a size above the group's MTU, once the SA has told that.
pub fn check_size(group_mtu_bytes: Option<u32>, size_bytes: u32) -> Result<(), Finding> {
    let Some(mtu) = group_mtu_bytes.filter(|&mtu| size_bytes > mtu) else { return Ok(()) };
    Err(Code::SizeAboveMtu.finding(
        format!("a message of {size_bytes} bytes does not fit the group's MTU, {mtu} bytes"),
        format!(
            "Use --size {mtu} or less, or create the group with a larger MTU (`mtu=` in the SM's partitions file)."
        ),
    ))
}

pub fn group_rate_below_port(group: &Group, local: &LocalPort) -> Option<Finding> {
    let (group, port) = group.rate_bits_per_s.zip(local.rate_bits_per_s).filter(|(group, port)| group < port)?;
    let [group, port] = [group, port].map(|rate| units::bit_rate(rate as f64));
    Some(Code::GroupRateBelowPort.finding(
        format!("the group holds its senders to {group}, although this port runs at {port}"),
        "A udp group takes the rate of the port that joins first, and an ipoib group that of the broadcast group \
         (`rate=` in the SM's partitions file).",
    ))
}
