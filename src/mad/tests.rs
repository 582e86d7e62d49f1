//! Layouts against bytes captured between the diagnostic tools and OpenSM 3.3.23 on ibsim 0.10, with the values that
//! those tools printed; and the client against replies that ibsim cannot produce.

use super::{
    class_port_info::Capabilities,
    link_record::LinkRecord,
    mc_member_record::MemberRecord,
    node_record::NodeRecord,
    path_record::PathRecord,
    port_counters::CounterSet::{PortCounters, PortCountersExtended},
    script::{self, BROADCAST_RECORD, captured, gid, reply},
    smp::{NodeInfo, PortInfo, SmpRoute},
    *,
};
use crate::model::{GroupRecord, Guid, Lid, PKey, QKey, Qpn, SecretKey};

/// Long enough that a busy machine cannot use it up. Scripts answer at once, so nothing waits for it.
const PATIENCE: Patience = Patience::new(3, 60_000);
const LEAF1: NodeInfo =
    NodeInfo { is_switch: true, ports: 3, node_guid: Guid(0x20_0001), port_guid: Guid(0x20_0001), arrival_port: 0 };

fn smp_data(hex: &str) -> smp::SmpData {
    captured(64, hex).try_into().unwrap()
}

#[test]
fn member_record() {
    let header = "0103029200000000000100005c7a50d10038000000000000 000001000000000000000000 0000000000000000 0007 0000 \
                  0000000000000000";
    let group = GroupRecord {
        mgid: gid("ff12:401b:ffff::ffff:ffff"),
        mlid: Lid(0xc000),
        mtu_bytes: 2048,
        rate_bits_per_s: Some(10_000_000_000),
        sl: 0,
        pkey: PKey(0xffff),
        qkey: QKey(0xb1b),
    };
    let table = sa::table::<MemberRecord>(&captured(112, &format!("{header}{BROADCAST_RECORD}"))).unwrap();
    assert_eq!(table, [MemberRecord { group, port_gid: None }]);
}

#[test]
fn rate_codes_are_not_in_order() {
    for (code, gigabits) in
        [(2, Some(2.5)), (5, Some(5.)), (7, Some(40.)), (16, Some(100.)), (21, Some(400.)), (60, None)]
    {
        let mut record = captured(52, BROADCAST_RECORD);
        record[42] = 0x80 | code;
        let rate = <MemberRecord as sa::Record>::decode(&record).unwrap().group.rate_bits_per_s;
        assert_eq!(rate.map(|rate| rate as f64 / 1e9), gigabits);
    }
}

#[test]
fn node_record() {
    let reply = "01030292000000000001000041bd886c00110000000000000000010000000000000000000000000000000000000e0000\
                 0000000000000001 0003 0000 0101020300000000002000010000000000200001000000000020000100080000000000a1\
                 00000000 6c65616631";
    let record: NodeRecord = sa::record(&captured(168, reply)).unwrap();
    assert_eq!(record, NodeRecord { lid: Lid(3), info: LEAF1, description: "leaf1".into() });
    assert_eq!(node_record::by_lid(Lid(3)).bytes()[48..58], captured(10, "0000000000000001 0003"));
}

#[test]
fn link_record() {
    let reply = "0103029200000000000100001b65c3640020000000000000000001000000000000000000000000000000000000010000\
                 0000000000000001 0007 01 02 0003";
    assert_eq!(sa::record::<LinkRecord>(&captured(64, reply)).unwrap(), LinkRecord { to_lid: Lid(3), to_port: 2 });
    assert_eq!(link_record::from_lid(Lid(7)).bytes()[48..58], captured(10, "0000000000000001 0007"));
}

#[test]
fn path_record() {
    let mut record = captured(
        64,
        "0000000000000000 fe800000000000000000000000100003 fe800000000000000000000000100007 0005 0007 00000000 00 80 \
         ffff 0000 848392",
    );
    assert_eq!(<PathRecord as sa::Record>::decode(&record).unwrap(), PathRecord { dlid: Lid(5), sl: 0 });
    record[53] = 0xf6;
    assert_eq!(<PathRecord as sa::Record>::decode(&record).unwrap().sl, 6);
}

#[test]
fn class_port_info() {
    let sa = class_port_info::capabilities(&captured(72, "010226020016bd10"));
    assert_eq!(sa, Capabilities { mask: 0x2602, mask2: 0xb5e8 });
}

#[test]
fn subnet_management_attributes() {
    let node = smp_data("0101020300000000002000010000000000200001000000000020000100080000000000a102");
    assert_eq!(NodeInfo::decode(&node), NodeInfo { arrival_port: 2, ..LEAF1 });

    let port = smp_data("0000000000000000fe80000000000000000100010050c04a00000ff901021f0274520011404000080804e040");
    assert_eq!(PortInfo::decode(&port), PortInfo { lid: Lid(1), is_down: false, has_sm: true });

    assert_eq!(smp::multicast_top(&smp_data("780000000400000700000090000000403000")), None);

    let routes = smp_data("ff03030003030102ff");
    assert_eq!(
        [0, 1, 3, 6, 7].map(|lid| smp::unicast_port(&routes, Lid(lid))),
        [None, Some(3), None, Some(1), Some(2)]
    );
}

#[test]
fn a_directed_request_equals_smpquerys() {
    let (mut client, sent) = script::client(|request| vec![reply(request, MadStatus(0x8000), 64, &[])]);
    smp::get(&mut client, SmpRoute::Directed(&[1]), (smp::NODE_INFO, 0), SecretKey::default(), PATIENCE).unwrap();
    let mut expected = captured(256, "0181010100000001000000005122d6e000110000000000000000000000000000ffffffff");
    expected[129] = 1;
    let (to, request) = sent.lock().unwrap()[0].clone();
    assert_eq!(request.with_transaction(0x5122_d6e0).bytes()[..], expected);
    assert_eq!(to, MadAddress::smp(Lid(0xffff)));
}

#[test]
fn port_counters_are_only_those_that_the_node_announces() {
    let read = |attribute: port_counters::CounterSet, node, set: &[(usize, u8)]| {
        let mut data = captured(192, "0002000000000000000000000000000000000000000000000000");
        set.iter().for_each(|&(at, byte)| data[at] = byte);
        let values = attribute.decode(&reply(&attribute.request(2), MadStatus::OK, 64, &data), 2, node).unwrap();
        let risen = values.iter().filter(|counter| counter.value > 0);
        (values.len(), risen.map(|counter| (counter.name, counter.value, counter.bits)).collect::<Vec<_>>())
    };
    let ibsim = class_port_info::capabilities(&captured(72, "0101130000000012"));
    assert_eq!(
        read(PortCounters, ibsim, &[(15, 42), (19, 0x30), (43, 9)]),
        (13, vec![("port_xmit_discards", 42, 16), ("local_link_integrity_errors", 3, 4), ("port_xmit_wait", 9, 32)])
    );
    let wide = [(71, 5), (127, 6)];
    assert_eq!(read(PortCountersExtended, ibsim, &wide), (2, vec![("multicast_rcv_packets", 5, 64)]));
    assert_eq!(
        read(PortCountersExtended, Capabilities { mask2: 2, ..ibsim }, &wide).1[0],
        ("port_xmit_discards", 6, 64)
    );
}

fn exchange(answer: impl FnMut(&Mad) -> Vec<Vec<u8>> + Send + 'static) -> (Result<u8, String>, Vec<MadAddress>) {
    let (mut client, sent) = script::client(answer);
    let request = congestion::Attribute::CongestionControlTable.request(2, SecretKey::default());
    let reply = client.ask(&mut script::port_state().services_at(Lid(3)), &request, PATIENCE);
    let addresses = sent.lock().unwrap().iter().map(|(to, _)| *to).collect();
    (reply.map(|reply| reply[64]).map_err(|error| error.to_string()), addresses)
}

fn altered(request: &Mad, at: usize) -> Vec<u8> {
    let mut reply = reply(request, MadStatus::OK, 64, &[66]);
    reply[at] ^= 0x40;
    reply
}

#[test]
fn passes_over_what_belongs_to_another_request() {
    let (result, sent) =
        exchange(|request| vec![altered(request, 12), vec![1, 2, 3], reply(request, MadStatus::OK, 64, &[7])]);
    assert_eq!((result, sent.len()), (Ok(7), 1));
}

#[test]
fn takes_a_late_reply_to_an_earlier_try() {
    let mut held = Vec::new();
    let (result, sent) =
        exchange(move |request| std::mem::replace(&mut held, vec![reply(request, MadStatus::OK, 64, &[7])]));
    assert_eq!((result, sent.len()), (Ok(7), 2));
}

#[test]
fn gives_up_after_its_tries() {
    let (result, sent) = exchange(|_| Vec::new());
    assert_eq!((result, sent.len()), (Err("no reply".into()), 3));
}

#[test]
fn refuses_a_reply_of_another_class_method_attribute_or_block() {
    for at in [1, 3, 17, 23] {
        let (result, _) = exchange(move |request| vec![altered(request, at)]);
        assert!(result.unwrap_err().starts_with("the reply is unusable"), "byte {at}");
    }
}

#[test]
fn refuses_a_cut_reply() {
    let (result, _) = exchange(|request| vec![reply(request, MadStatus::OK, 64, &[7])[..255].to_vec()]);
    assert_eq!(result, Err("the reply was cut short".into()));
}

#[test]
fn follows_a_redirect_but_not_for_ever() {
    let redirect =
        |request: &Mad| reply(request, MadStatus::REDIRECT, 88, &captured(16, "00500000 0009 8001 00000abc 11223344"));
    let mut redirected = false;
    let (result, sent) = exchange(move |request| {
        vec![if std::mem::replace(&mut redirected, true) {
            reply(request, MadStatus::OK, 64, &[7])
        } else {
            redirect(request)
        }]
    });
    let target = MadAddress { lid: Lid(9), qpn: Qpn(0xabc), qkey: QKey(0x1122_3344), sl: 5, pkey_index: 0, gid: None };
    assert_eq!((result, sent[0].pkey_index, sent[1]), (Ok(7), 1, target));

    let (result, sent) = exchange(move |request| vec![redirect(request)]);
    assert_eq!((result, sent.len()), (Err("the reply is unusable: it redirects without end".into()), 5));
}
