//! The monitor and the evidence, on sysfs trees shaped like each driver's and on scripted management agents.

use std::{fs, os::unix::fs::symlink, path::Path};

use tempfile::TempDir;

use super::*;
use crate::{
    diagnosis::{
        Finding,
        evidence::{of_loss, unread},
    },
    fabric::test_port,
    mad::{
        Class, Mad,
        script::{self, reply},
    },
    model::{Lid, SecretKey},
};

const MLX5: &str = "out_of_buffer np_ecn_marked_roce_packets np_cnp_sent rp_cnp_handled rp_cnp_ignored \
                    rx_icrc_encapsulated resp_local_length_error rx_write_requests";
const BNXT_RE: &str = "rx_out_of_buffer rx_ecn_marked_pkts tx_cnp_pkts rx_cnp_pkts rx_roce_discards tx_roce_discards";
const IRDMA: &str = "RxECNMrkd cnpSent cnpHandled cnpIgnored ip4InDiscards ip4InMcastPkts";
const RXE: &str = "sent_pkts rcvd_pkts send_err link_downed rdma_sends";

struct Host {
    root: TempDir,
    local: LocalPort,
}

impl Host {
    fn new(link_layer: LinkLayer, counters: &str) -> Self {
        let root = TempDir::new().unwrap();
        let host = Self { local: test_port(link_layer, &root.path().join("class/infiniband/mlx5_0")), root };
        counters.split_whitespace().for_each(|name| host.count(name, 100));
        host
    }

    fn write(&self, path: impl AsRef<Path>, value: impl std::fmt::Display) {
        let path = self.local.sysfs.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{value}\n")).unwrap();
    }

    fn count(&self, name: &str, value: u64) {
        self.write(format!("ports/1/hw_counters/{name}"), value);
    }

    /// A run by a user who cannot open umad.
    fn around(&self, run: impl FnOnce()) -> Snapshot {
        let mut monitor = Monitor::over(&self.local, &Options::default(), || Err(SaError::NoAccess));
        let before = monitor.read();
        run();
        monitor.close(&before)
    }

    fn findings(&self, sender: Option<&Snapshot>, receiver: Option<&Snapshot>, ran_low: bool) -> Vec<Finding> {
        of_loss((&self.local.port, sender), (&self.local.port, receiver), ran_low)
    }
}

fn codes(findings: &[Finding]) -> Vec<&str> {
    findings.iter().map(|finding| finding.code.entry().name).collect()
}

#[test]
fn each_drivers_counters_point_to_their_cause() {
    for (driver, counter, on_sender, code) in [
        (MLX5, "out_of_buffer", false, "loss_in_receiver_queue"),
        (MLX5, "np_ecn_marked_roce_packets", false, "loss_with_congestion"),
        (MLX5, "rp_cnp_ignored", true, "loss_with_congestion"),
        (MLX5, "rx_icrc_encapsulated", false, "loss_on_bad_link"),
        (BNXT_RE, "rx_out_of_buffer", false, "loss_in_receiver_queue"),
        (BNXT_RE, "rx_cnp_pkts", true, "loss_with_congestion"),
        (BNXT_RE, "tx_roce_discards", true, "loss_at_adapter"),
        (IRDMA, "RxECNMrkd", false, "loss_with_congestion"),
        (IRDMA, "ip4InDiscards", false, "loss_at_adapter"),
        (RXE, "link_downed", false, "loss_on_bad_link"),
    ] {
        let host = Host::new(LinkLayer::Ethernet, driver);
        let snapshot = host.around(|| host.count(counter, 142));
        let (sender, receiver) = if on_sender { (Some(&snapshot), None) } else { (None, Some(&snapshot)) };
        let findings = host.findings(sender, receiver, false);
        assert_eq!(codes(&findings), [code], "{counter}");
        assert!(findings[0].message.ends_with(&format!("{counter} +42 on a mlx5_0:1")), "{}", findings[0].message);
    }
}

#[test]
fn counters_on_the_wrong_side_or_of_mere_traffic_are_no_evidence() {
    let host = Host::new(LinkLayer::Ethernet, &format!("{MLX5} {RXE}"));
    let sender = host.around(|| host.count("out_of_buffer", 900));
    let receiver = host.around(|| ["send_err", "rcvd_pkts"].into_iter().for_each(|name| host.count(name, 900)));
    assert_eq!(codes(&host.findings(Some(&sender), Some(&receiver), false)), ["loss_unexplained"]);
    assert!(host.findings(None, None, false)[0].message.ends_with("no counters were read"));
}

#[test]
fn a_low_queue_is_only_a_possibility_and_a_counter_overrules_it() {
    let host = Host::new(LinkLayer::Ethernet, MLX5);
    assert_eq!(codes(&host.findings(None, Some(&host.around(|| ())), true)), ["loss_unexplained"]);
    let host = Host::new(LinkLayer::Ethernet, IRDMA);
    let findings = host.findings(None, Some(&host.around(|| ())), true);
    assert_eq!(codes(&findings), ["loss_in_receiver_queue", "loss_unexplained"]);
    assert!(findings[0].message.ends_with("may have overflowed, but this driver has no counter to tell"));
    let marked = host.around(|| host.count("RxECNMrkd", 142));
    assert_eq!(codes(&host.findings(None, Some(&marked), true)), ["loss_with_congestion", "loss_in_receiver_queue"]);
}

#[test]
fn a_counter_that_a_driver_lacks_is_absent() {
    let host = Host::new(LinkLayer::Ethernet, RXE);
    host.count("lifespan", 1);
    host.write("ports/1/counters/multicast_rcv_packets", "N/A (no PMA)");
    let snapshot = host.around(|| ());
    assert_eq!(
        Vec::from_iter(snapshot.readings.counters.keys()),
        ["link_downed", "rcvd_pkts", "send_err", "sent_pkts"]
    );
    assert_eq!((snapshot.status, snapshot.congestion_control), (ReadStatus::Read, ReadStatus::Unsupported));
    assert!(snapshot.interval_us.unwrap() >= 11_000, "it waits out the kernel's cache");

    let bare = Host::new(LinkLayer::Ethernet, "").around(|| ());
    assert_eq!((bare.status, bare.interval_us), (ReadStatus::Unsupported, None));
}

#[test]
fn mlx5s_drop_counter_wraps_at_32_bits() {
    let host = Host::new(LinkLayer::Ethernet, MLX5);
    host.count("out_of_buffer", 0xffff_fff0);
    assert_eq!(host.around(|| host.count("out_of_buffer", 4)).own_drops(), Some(20));
}

#[test]
fn reads_dcqcn_settings_and_notes_a_change() {
    let host = Host::new(LinkLayer::Ethernet, MLX5);
    let pci = host.root.path().join("devices/0000:3b:00.0");
    let debugfs = host.root.path().join("kernel/debug/mlx5/0000:3b:00.0/cc_params");
    host.write(pci.join("net/net0/ecn/roce_np/enable/3"), 1);
    host.write(debugfs.join("rp_ai_rate"), 5);
    symlink(&pci, host.local.sysfs.join("device")).unwrap();
    symlink("../../bus/pci/drivers/mlx5_core", pci.join("driver")).unwrap();

    let readings = host.around(|| host.write(debugfs.join("rp_ai_rate"), 50)).readings;
    assert_eq!(readings.settings, [("roce_np.enable.3".into(), 1), ("rp_ai_rate".into(), 50)].into());
    assert_eq!(readings.settings_before, [("rp_ai_rate".into(), 5)].into());
    assert_eq!(readings.attributes["dcqcn"], ReadStatus::Read);
}

#[test]
fn infiniband_without_umad_reads_sysfs_and_says_what_was_denied() {
    let host = Host::new(LinkLayer::Infiniband, "out_of_buffer");
    host.write("ports/1/counters/symbol_error", 65_535);
    let snapshot = host.around(|| ());
    assert_eq!((snapshot.status, snapshot.congestion_control), (ReadStatus::Read, ReadStatus::Denied));
    assert_eq!(snapshot.readings.counters["symbol_error"].delta, None);
    let message = &host.findings(None, Some(&snapshot), false)[0].message;
    assert!(message.contains("symbol_error on a mlx5_0:1 is stuck at its maximum"), "{message}");
    assert!(unread(&host.local.port, &snapshot).unwrap().message.ends_with("on a mlx5_0:1 (denied)"));
    assert_eq!(serde_json::from_str::<Snapshot>(&serde_json::to_string(&snapshot).unwrap()).unwrap(), snapshot);
}

/// Port 50 of a switch at LID 2 faces the host. Its discards rise by 7 with each read.
fn subnet(congestion: fn(&Mad) -> Vec<Vec<u8>>) -> (Client, script::SentMads) {
    let mut discards = 0_u16;
    script::client(move |request| {
        let data = |at, bytes: &[u8]| vec![reply(request, MadStatus::OK, at, bytes)];
        match (request.class(), request.attribute(), request.bytes()[65]) {
            (Class::CongestionControl, ..) => congestion(request),
            (Class::SubnetAdministration, 0x20, _) => data(56, &[0, 7, 1, 50, 0, 2]),
            (Class::SubnetAdministration, ..) => {
                data(56, &[&[0, 2, 0, 0, 1, 1, 2, 64], &[0; 36][..], b"leaf"].concat())
            }
            (_, 0x01, _) => data(66, &[0, 0]),
            (_, _, port) => {
                discards += if port == 50 { 7 } else { 0 };
                data(65, &[&[port], &[0; 12][..], &discards.to_be_bytes()].concat())
            }
        }
    })
}

/// A snapshot after three waiting reads, and the congestion queries that the port and the switch were sent.
fn watch(key: u64, read_log: bool, congestion: fn(&Mad) -> Vec<Vec<u8>>) -> (Host, Snapshot, Vec<(Lid, u16, u32)>) {
    let host = Host::new(LinkLayer::Infiniband, "");
    let options = Options { scope: Scope::Switch, read_log, keys: Keys { cc: SecretKey::new(key), ..Keys::default() } };
    let mut logs = Vec::new();
    let mut monitor = Monitor::over(&host.local, &options, || {
        let (client, sent) = subnet(congestion);
        logs.push(sent);
        Ok(client)
    });
    let before = [monitor.read(), monitor.read(), monitor.read()];
    let snapshot = monitor.close(&before[2]);
    let sent = logs.iter().flat_map(|sent| sent.lock().unwrap().clone());
    let queries = sent.filter(|(_, request)| request.class() == Class::CongestionControl).map(|(to, request)| {
        assert_eq!(request.bytes()[24..32], key.to_be_bytes());
        (to.lid, request.attribute(), request.modifier())
    });
    let queries = queries.collect();
    (host, snapshot, queries)
}

#[test]
fn a_node_that_ignores_a_congestion_query_is_never_sent_another() {
    for (key, outcome) in [(0, ReadStatus::TimedOut), (0xfeed, ReadStatus::Denied)] {
        let (_, snapshot, queries) = watch(key, true, |_| Vec::new());
        assert_eq!(queries, [(Lid(7), 0x11, 0), (Lid(2), 0x11, 0)]);
        assert_eq!((snapshot.status, snapshot.congestion_control), (ReadStatus::Read, outcome));
        assert_eq!(snapshot.switch_port.unwrap().readings.attributes["CongestionLog"], outcome);
    }
}

#[test]
fn names_the_switch_port_that_discarded() {
    let (host, snapshot, queries) = watch(0, false, |request| vec![reply(request, MadStatus(0x0c), 64, &[])]);
    assert_eq!(queries.len(), 6, "each unsupported attribute is asked for once, and the log never");
    assert_eq!(snapshot.congestion_control, ReadStatus::Unsupported);
    assert!(!snapshot.readings.counters.contains_key("port_xmit_wait"), "the node did not announce it");
    assert_eq!(unread(&host.local.port, &snapshot), None);
    assert_eq!(
        host.findings(None, Some(&snapshot), false)[0].message,
        "loss at a mlx5_0:1 points to a switch port that dropped packets: port_xmit_discards +7 on port 50 of switch \
         \"leaf\" (LID 2), which faces a mlx5_0:1"
    );
}

#[test]
fn keeps_the_settings_that_concern_the_port() {
    let (_, snapshot, queries) = watch(0, true, |request| {
        vec![match request.attribute() {
            0x13 => reply(request, MadStatus::OK, 32, &[1, 0, 0, 9]),
            // Bit 50 of the victim mask.
            0x14 => reply(request, MadStatus::OK, 64 + 4 + 31 - 6, &[0b100]),
            0x15 => reply(request, MadStatus::OK, 64 + 2 * 4, &[0x8c, 4, 0, 10]),
            0x16 => reply(request, MadStatus::OK, 64, &[0, 0, 0, 0b10, 0, 0, 0, 0, 0, 0, 0, 0, 0, 150]),
            _ => reply(request, MadStatus::OK, 64, &[]),
        }]
    });
    assert_eq!(queries.iter().filter(|query| **query == (Lid(2), 0x15, 1)).count(), 2, "once before and once after");
    assert_eq!(queries.iter().filter(|query| query.1 == 0x13).count(), 2, "one log from each node");
    assert_eq!(snapshot.readings.settings["sl1.ccti_timer"], 150);
    assert!(!snapshot.readings.settings.contains_key("sl0.ccti_timer"));
    let switch = snapshot.switch_port.unwrap().readings;
    let settings = ["victim_mask", "credit_mask", "port.valid", "port.threshold", "port.marking_rate"];
    assert_eq!(settings.map(|name| switch.settings[name]), [1, 0, 1, 12, 10]);
    assert_eq!(switch.log.map(|log| (log.events, log.raw.len())), Some((9, 448)));
}

#[test]
fn scope_none_opens_nothing() {
    let host = Host::new(LinkLayer::Infiniband, MLX5);
    let options = Options { scope: Scope::None, ..Options::default() };
    let mut monitor = Monitor::over(&host.local, &options, || panic!("it opened umad"));
    let before = monitor.read();
    let snapshot = monitor.close(&before);
    assert_eq!((snapshot.status, snapshot.readings), (ReadStatus::Skipped, Readings::default()));
}
