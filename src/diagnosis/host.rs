//! What is wrong with this host, its adapter or its port.

use std::{fmt::Display, net::IpAddr};

use super::{Code, Finding};
use crate::model::{LinkLayer, LocalPort, Port};

const CHECK_LINK: &str =
    "Check the cable and `ip link`. An InfiniBand port becomes active only when a subnet manager runs.";
const RAISE_MEMLOCK: &str =
    "Raise it to 8 MiB or more: `ulimit -l`, /etc/security/limits.conf, or LimitMEMLOCK= in a unit.";
pub(super) const RUN_DOCTOR: &str = "Run `mcast-probe doctor`.";

pub fn no_device() -> Finding {
    let advice = "Load the adapter's driver and rdma_ucm, and install ibverbs-providers. A container needs \
        /dev/infiniband. Without an adapter, `rdma link add rxe0 type rxe netdev eth0` makes a Soft-RoCE device.";
    Code::NoRdmaDevice.finding("this host has no RDMA device", advice)
}

pub fn uverbs_no_access() -> Finding {
    let advice = "Let this user open /dev/infiniband/uverbs*: rdma-core's udev rules give them mode 0666. A container \
        needs them passed as devices, not as a volume.";
    Code::UverbsNoAccess.finding("this user may not open the RDMA devices", advice)
}

pub fn rdma_cm_unavailable(error: impl Display) -> Finding {
    let advice = "Load the driver with `modprobe rdma_ucm`, and check that this user may open /dev/infiniband/rdma_cm.";
    Code::RdmaCmUnavailable.finding(error.to_string(), advice)
}

/// `choices` are the flags that would name a port.
pub fn no_such_port(bind: &str, choices: &[String]) -> Finding {
    let message = format!("{bind} is not the address, the interface or the name of an RDMA port of this host");
    let advice = if choices.is_empty() { RUN_DOCTOR.into() } else { format!("Choose one: {}", choices.join("; ")) };
    Code::NoRdmaPort.finding(message, advice)
}

pub fn port_down(name: impl Display) -> Finding {
    Code::PortDown.finding(format!("{name} is down"), CHECK_LINK)
}

pub fn port_went_down(port: &Port) -> Finding {
    Code::PortDown.finding(format!("{port} went down during the run"), CHECK_LINK)
}

pub fn inactive_port(name: &str, link_layer: LinkLayer, link_up: bool) -> Finding {
    if !link_up || link_layer == LinkLayer::Ethernet {
        return port_down(name);
    }
    let advice = "Start a subnet manager: `systemctl start opensm` on one host, or the one in a managed switch.";
    Code::NoSubnetManager
        .finding(format!("{name} has a link, but no subnet manager has made it active"), advice)
        .fatal()
}

pub fn no_address(name: &str) -> Finding {
    let message =
        format!("{name} is active, but no interface of it is up with an IP address, which RDMA-CM needs to join");
    let advice = "Give its interface an address and bring it up. On InfiniBand, first `modprobe ib_ipoib`.";
    Code::NoIpAddress.finding(message, advice)
}

pub fn no_ipv4_address(bound: IpAddr) -> Finding {
    let advice = "Give the interface an IPv4 address, and bind to that.";
    Code::NoIpAddress.finding(format!("an IPv4 group cannot be reached from {bound}"), advice)
}

/// Refuses a size that the port cannot carry. Soft-RoCE would report success and send nothing.
pub fn check_size(LocalPort { port, mtu_bytes, .. }: &LocalPort, size_bytes: u32) -> Result<(), Finding> {
    let note = match port.link_layer {
        _ if size_bytes <= *mtu_bytes => return Ok(()),
        LinkLayer::Ethernet => " RoCE's MTU is the largest of 256 to 4096 that is 96 bytes under the interface's.",
        LinkLayer::Infiniband => "",
    };
    let message = format!("a message of {size_bytes} bytes does not fit the MTU of {port}, {mtu_bytes} bytes");
    let advice = format!("A UD message is one packet: use --size {mtu_bytes} or less.{note}");
    Err(Code::SizeAboveMtu.finding(message, advice))
}

/// `None` is unlimited.
fn pinning_limit(memlock_bytes: Option<u64>) -> String {
    let limit = memlock_bytes.map(|bytes| format!("the memlock limit of {} KiB", bytes >> 10));
    limit.unwrap_or("the memory that the device can pin".into())
}

pub fn queues_shrunk(percent: f64, memlock_bytes: Option<u64>) -> Finding {
    let message = format!("the queues were cut to {percent:.0}% of their size to fit {}", pinning_limit(memlock_bytes));
    Code::QueuesShrunk.finding(message, RAISE_MEMLOCK)
}

pub fn memlock_too_low(error: impl Display, memlock_bytes: Option<u64>) -> Finding {
    let message = format!("even the smallest queues do not fit {} ({error})", pinning_limit(memlock_bytes));
    Code::MemlockTooLow.finding(message, RAISE_MEMLOCK)
}

pub fn cannot_block_loopback(device: &str) -> Finding {
    let advice = "Leave out -l. The sender never receives its own messages, with or without it.";
    Code::NoLoopbackUnsupported.finding(format!("{device} cannot block multicast loopback"), advice)
}

/// `groups` and `qps` are the adapter's limits.
pub fn attach_failed(error: impl Display, device: &str, groups: usize, qps: usize) -> Finding {
    let advice = match groups {
        0 => format!("{device} cannot receive multicast at all; it can only send. Use another adapter."),
        _ => {
            format!("{device} takes {groups} groups and {qps} QPs in each, over all programs. Lower --groups or --qps.")
        }
    };
    Code::AttachFailed.finding(error.to_string(), advice)
}

pub fn device_removed() -> Finding {
    let advice = "Read the kernel's log with `dmesg`: the driver was unloaded, or the adapter failed.";
    Code::DeviceRemoved.finding("the RDMA device was removed", advice)
}

pub fn device_fault(error: impl Display) -> Finding {
    Code::DeviceFault.finding(error.to_string(), "Read the kernel's log with `dmesg`, and run `mcast-probe doctor`.")
}

pub fn system_error(error: impl Display) -> Finding {
    let advice = "Check this process's limits on open files and threads with `ulimit -a`.";
    Code::SystemError.finding(format!("the system refused a resource: {error}"), advice)
}
