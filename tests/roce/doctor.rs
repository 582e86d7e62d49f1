//! `doctor` on Soft-RoCE.

#[path = "../ib/checkup.rs"]
mod checkup;

use std::process::Command;

use checkup::{checkup, outline};
use mcast_probe::session::doctor::Checkup;

use crate::{
    guest::change,
    probe::{self, BINARY, assert_has},
};

const HEALTHY: &str = "link ip_address mtu multicast_limits memlock join roce_version loopback leave";

/// Runs `doctor --json` with these arguments, at the end of a shell line that has its own mounts.
#[track_caller]
fn doctor(before: &str, arguments: &str, code: i32) -> Checkup {
    let line = format!("{before} \"$0\" doctor --json {arguments}");
    checkup(probe::run(Command::new("unshare").args(["--mount", "sh", "-ec", &line, BINARY])), code)
}

#[test]
#[ignore = "needs the guest"]
fn checks_each_port_and_passes_while_one_is_ready() {
    let _unaddressed = change("ip address del 10.77.0.3/24 dev h3", "ip address add 10.77.0.3/24 dev h3");
    let found = doctor("", "", 0);
    let mut ports = Vec::from_iter(found.ports.iter().map(|port| (&*port.device, port.ready, outline(&port.checks))));
    ports.sort();
    assert_eq!(ports[..2], [("rxe1", true, HEALTHY.into()), ("rxe2", true, HEALTHY.into())]);
    assert!(!ports[2].1 && ports[2].2.contains(":no_ip_address"), "{ports:?}");
    let ready = found.ports.iter().find(|port| port.ready).unwrap();
    let detail = |name| &ready.checks.iter().find(|check| check.name == name).unwrap().detail;
    assert_eq!((&**detail("roce_version"), &**detail("multicast_limits")), ("v2", "8,192 groups, 56 QPs in each"));
    assert_has(detail("mtu"), "up to 1024 bytes");
    assert_has(&found.findings.last().unwrap().advice, "-b 10.77.0.2");
}

#[test]
#[ignore = "needs the guest"]
fn names_what_keeps_a_user_or_a_container_from_the_devices() {
    let cause = |before| doctor(before, "-b h1", 4).findings.remove(0).code;
    assert_eq!(cause("mount -t tmpfs none /dev/infiniband;"), "device_nodes_missing");
    assert_eq!(cause("prlimit --memlock=0 setpriv --bounding-set -ipc_lock"), "memlock_too_low");
    let _private = change("chmod 0 /dev/infiniband/rdma_cm", "chmod 666 /dev/infiniband/rdma_cm");
    let without_override = "setpriv --bounding-set -dac_override";
    assert_eq!(cause(without_override), "rdma_cm_unavailable");
    let _closed = change("chmod 0 /dev/infiniband/uverbs*", "chmod 666 /dev/infiniband/uverbs*");
    assert_eq!(cause(without_override), "uverbs_no_access");
}
