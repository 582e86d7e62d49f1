//! What only `doctor` finds.

use super::{Code, Finding};
use crate::model::{Gid, LinkLayer, Port};

/// The kernel's default, which a default run's queues are sized to fit.
const WANTED_MEMLOCK_BYTES: u64 = 8 << 20;

/// For an adapter at this PCI slot, with the module that adds RDMA to its driver where that is known.
pub fn driver_missing(slot: &str, module: Option<&str>) -> Finding {
    let advice = match module {
        Some(module) => format!("Run `modprobe -a {module} rdma_ucm`. If no device appears, `dmesg` says why."),
        None => format!("Load its driver: `lspci -k -s {slot}` names it, and `dmesg` says why it failed."),
    };
    let message = format!("this host has no RDMA device, although the adapter at PCI {slot} may offer one");
    Code::RdmaDriverMissing.finding(message, advice)
}

/// Names the lowest layer that is missing between the kernel's devices and libibverbs.
pub fn devices_unusable(devices: &str, has_verbs: bool, has_nodes: bool) -> Finding {
    let but = |lack| format!("the kernel has {devices}, but {lack}");
    if !has_verbs {
        Code::UverbsMissing.finding(but("offers no verbs to programs"), "Run `modprobe -a ib_uverbs rdma_ucm`.")
    } else if !has_nodes {
        let advice = "Give a container the nodes, as with `docker run --device /dev/infiniband --network host`. On a \
            host, run `udevadm trigger`.";
        Code::DeviceNodesMissing.finding(but("/dev/infiniband has no uverbs node"), advice)
    } else {
        let advice = "Install ibverbs-providers (Debian) or libibverbs (Red Hat). `ibv_devinfo` says which one it \
            looks for.";
        Code::ProviderMissing.finding(but("libibverbs has no provider for it"), advice)
    }
}

/// With no device to try the queues on, only the limit can be judged. `None` is unlimited.
pub fn memlock_low(memlock_bytes: Option<u64>) -> Option<Finding> {
    let kib = memlock_bytes.filter(|&bytes| bytes < WANTED_MEMLOCK_BYTES)? >> 10;
    let message = format!("the memlock limit of {kib} KiB is too low for a default run's queues, except as root");
    let advice = "Raise it to 8 MiB or more with `ulimit -l` or in /etc/security/limits.conf.";
    Some(Code::MemlockLow.finding(message, advice))
}

pub fn multicast_unsupported(device: &str) -> Finding {
    let message = format!("{device} attaches no QP to a group, so it cannot receive multicast");
    Code::MulticastUnsupported.finding(message, "It can still run `mcast-probe send`. Receive on another adapter.")
}

pub fn roce_v1(device: &str) -> Finding {
    Code::RoceV1.finding(
        format!("{device} uses RoCE v1, which no router forwards, sends no IGMP and never meets a v2 peer"),
        format!(
            "Unless every host uses v1, run `cma_roce_mode -d {device} -m 2`, or set configfs's default_roce_mode."
        ),
    )
}

pub fn no_loopback(port: &Port, tries: u32) -> Finding {
    let advice = match port.link_layer {
        LinkLayer::Ethernet => "Check that no firewall drops UDP port 4791.",
        LinkLayer::Infiniband => "Check that the port is a full member of its partition, with `smpquery pkeys`.",
    };
    Code::NoLoopback.finding(
        format!("{port} joined the group, but none of its own {tries} messages came back"),
        format!("{advice} An adapter that does not loop multicast back may still work: try `send` to another host."),
    )
}

pub fn still_a_member(port: &Port, mgid: Gid) -> Finding {
    let advice = "Another program on this port may be in the group. If none is, read the subnet manager's log.";
    Code::StillAMember.finding(format!("the SA still lists {port} in {mgid} a second after it left"), advice)
}

/// `choices` are the flags that name each ready port.
pub fn several_ports(choices: &[String]) -> Option<Finding> {
    let message = "several ports are ready, so send and recv must be told which to use";
    (choices.len() > 1).then(|| Code::SeveralPorts.finding(message, format!("Choose one: {}", choices.join("; "))))
}

pub fn wrong_usage(message: String) -> Finding {
    Code::WrongUsage.finding(message, "See `mcast-probe doctor --help`.")
}

pub fn interrupted() -> Finding {
    Code::Interrupted.finding("stopped by a signal", "The later checks were not made.")
}
