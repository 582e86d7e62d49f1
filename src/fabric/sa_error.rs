//! Why the subnet administrator (SA) gave no answer, and what to do about it.

use std::io;

use crate::{
    mad::{MadError, Status},
    model::{Finding, Lid},
};

pub const UMAD_ADVICE: &str = "The nodes /dev/infiniband/umad* are root-only by default, and a container must be given \
    them. Run as root, or put the udev rule KERNEL==\"umad*\", GROUP=\"rdma\", MODE=\"0660\" in \
    /etc/udev/rules.d/70-umad.rules, join that group and run `udevadm trigger -s infiniband_mad`. The risk: its members \
    can then send any management packet, and so reconfigure or disable ports and switches that no M_Key protects.";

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
    Refused(Status),
    #[error("the SA's reply is unusable: {0}")]
    Malformed(&'static str),
}

impl SaError {
    pub fn from_io(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::PermissionDenied { Self::NoAccess } else { Self::NoDevice(error) }
    }

    pub(super) fn from_exchange(error: MadError, sa: Lid) -> Self {
        match error {
            MadError::TimedOut => Self::Silent(sa),
            MadError::Status(Status::BUSY) => Self::Busy,
            MadError::Status(status) => Self::Refused(status),
            MadError::Truncated => Self::Truncated,
            MadError::Malformed(reason) => Self::Malformed(reason),
            MadError::Io(error) => Self::from_io(error),
        }
    }

    /// Whether the same question may be answered a little later.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Silent(_) | Self::Busy | Self::NoSubnetManager | Self::Refused(Status::SA_NO_RESOURCES))
    }

    pub fn finding(&self) -> Finding {
        let (code, advice) = match self {
            Self::NotInfiniband => ("sa_not_applicable", "Nothing: on RoCE only the handshake shows readiness."),
            Self::NoAccess => ("umad_no_access", UMAD_ADVICE),
            Self::NoDevice(_) => (
                "umad_unavailable",
                "Load the driver with `modprobe ib_umad`. A container also needs /dev/infiniband/umad* and \
                 /sys/class/infiniband_mad.",
            ),
            Self::NoSubnetManager => (
                "no_subnet_manager",
                "Check the cable, and start a subnet manager: `systemctl start opensm` on one host, or the one in a \
                 managed switch. `sminfo` shows whether there is one.",
            ),
            Self::Silent(_) | Self::Busy => (
                if matches!(self, Self::Busy) { "sa_busy" } else { "sa_silent" },
                "Check the subnet manager with `sminfo` and read its log. OpenSM does not answer during its first \
                 sweep, when it is not the master, or when it is overloaded.",
            ),
            Self::WrongKey => (
                "sa_key_wrong",
                "Give the `sa_key` of the subnet manager's configuration, or none: confirming each port needs no \
                 key. The key comes from --sa-key, --key-file or ibdiag.conf. The SM logs each wrong try.",
            ),
            Self::KeyNeeded => ("sa_key_needed", "Give the subnet manager's `sa_key` with --key-file or --sa-key."),
            Self::Truncated => (
                "sa_reply_truncated",
                "A table of more than three members needs multi-packet replies (RMPP), which did not work between \
                 this port and the SA. Confirming each port by its GID does not need them.",
            ),
            Self::Refused(_) => ("sa_refused", "The subnet manager's log gives its reason."),
            Self::Malformed(_) => ("sa_reply_malformed", "Compare with `saquery -g`, and read the SM's log."),
        };
        Finding::warning(code, self.to_string(), advice)
    }
}
