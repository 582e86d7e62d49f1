//! The counters that can explain loss, by what a rise means. Names are those of the Linux drivers mlx5, bnxt_re,
//! irdma and rxe, and of InfiniBand's port counters.

/// Packets dropped because no receive was posted.
pub const OWN_DROPS: &[&str] = &["out_of_buffer", "rx_out_of_buffer"];
/// Packets that arrived with a congestion mark, and the notifications sent in answer.
pub const MARKS_RECEIVED: &[&str] = &[
    "np_ecn_marked_roce_packets",
    "np_cnp_sent",
    "rx_ecn_marked_pkts",
    "tx_cnp_pkts",
    "np_cnp_pkts",
    "RxECNMrkd",
    "cnpSent",
];
/// Congestion notifications that came back to a sender.
pub const NOTIFICATIONS: &[&str] = &["rp_cnp_handled", "rp_cnp_ignored", "rx_cnp_pkts", "cnpHandled", "cnpIgnored"];
pub const RECEIVE_DISCARDS: &[&str] = &[
    "rx_roce_discards",
    "rx_roce_errors",
    "ip4InDiscards",
    "ip4InTruncatedPkts",
    "resp_local_length_error",
    "resp_cqe_error",
];
pub const SEND_DISCARDS: &[&str] = &["port_xmit_discards", "tx_roce_discards", "send_err"];
/// Faults of the link itself, whichever way the data goes.
pub const LINK_FAULTS: &[&str] = &["link_downed", "link_error_recovery"];
/// Damage to what a port receives.
pub const DAMAGE: &[&str] = &[
    "symbol_error",
    "port_rcv_errors",
    "local_link_integrity_errors",
    "excessive_buffer_overrun_errors",
    "rx_icrc_encapsulated",
];
/// Packets that an earlier switch had already marked as damaged.
pub const EARLIER_DAMAGE: &[&str] = &["port_rcv_remote_physical_errors"];
/// These explain no loss, but show how much arrived and left.
const TRAFFIC: &[&str] = &["sent_pkts", "rcvd_pkts", "ip4InMcastPkts", "ip4OutMcastPkts"];

/// mlx5 keeps these in 32 bits.
pub const NARROW: &[&str] = &["out_of_buffer", "resp_local_length_error", "resp_cqe_error"];

/// The names to look for among a driver's own counters.
pub fn driver_counters() -> impl Iterator<Item = &'static str> {
    [OWN_DROPS, MARKS_RECEIVED, NOTIFICATIONS, RECEIVE_DISCARDS, SEND_DISCARDS, LINK_FAULTS, DAMAGE, TRAFFIC]
        .into_iter()
        .flatten()
        .copied()
}

pub fn counts_congestion(name: &str) -> bool {
    MARKS_RECEIVED.contains(&name) || NOTIFICATIONS.contains(&name)
}
