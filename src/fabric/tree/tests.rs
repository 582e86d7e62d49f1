//! Traces through a scripted fabric, whose tables can be half programmed.
//!
//! The sender is on port 1 of leaf 10 and the receiver, LID 99, on port 20 of leaf 11. Ports 35 and 36 of each leaf
//! lead to spines 12 and 13, whose ports 1 and 2 lead to the leaves. Unicast goes through spine 12.

use std::{
    path::Path,
    sync::{Arc, Mutex},
};

use super::*;
use crate::{
    diagnosis::Code,
    fabric::test_port,
    mad::{
        Mad, MadStatus,
        field::put,
        script::{self, SentMads, reply},
    },
};

const MLID: Lid = Lid(0xc045);
const HOST: u8 = 0;
const WHOLE_TREE: [(u8, u8); 6] = [(10, 1), (10, 36), (13, 1), (13, 2), (11, 36), (11, 20)];

#[derive(Default)]
struct Tables {
    /// Each switch and port that forwards the group.
    tree: Vec<(u8, u8)>,
    top: u16,
}

fn answer(tables: &Tables, request: &Mad) -> Vec<u8> {
    let route = &request.bytes()[130..129 + usize::from(request.bytes()[7])];
    let (node, arrival) = route.iter().fold((10, 1), |(node, _), &port| match (node, port) {
        (10 | 11, 35 | 36) => (port - 23, node - 9),
        (12 | 13, 1 | 2) => (port + 9, node + 23),
        _ => (HOST, 1),
    });
    let mut data = [0; 64];
    match request.attribute() {
        smp::NODE_INFO => {
            [data[2], data[3], data[19], data[36]] = [if node == HOST { 1 } else { 2 }, 36, node, arrival]
        }
        smp::PORT_INFO => [data[17], data[32]] = [node, 4],
        smp::SWITCH_INFO => put(&mut data, 18, &tables.top.to_be_bytes()),
        smp::LINEAR_FORWARDING_TABLE => data[99 - 64] = [35, 20, 2, 2][usize::from(node - 10)],
        smp::MULTICAST_FORWARDING_TABLE => {
            assert_eq!(request.modifier() & 0x1ff, 2);
            let here = |(switch, port): &&(u8, u8)| *switch == node && u32::from(port / 16) == request.modifier() >> 28;
            let mask: u16 = tables.tree.iter().filter(here).map(|(_, port)| 1 << (port % 16)).sum();
            put(&mut data, 5 * 2, &mask.to_be_bytes());
        }
        _ => {}
    }
    reply(request, MadStatus(0x8000), 64, &data)
}

fn tracer(answer: impl FnMut(&Mad) -> Vec<Vec<u8>> + Send + 'static) -> (Tracer, SentMads, Port) {
    let (client, sent) = script::client(answer);
    let local = test_port(LinkLayer::Infiniband, Path::new(""));
    (Tracer::over(client, &local, &Keys::default()), sent, Port { lid: Some(Lid(99)), ..local.port })
}

/// Each hop's switch, ports in and out, and whether it forwards.
type Hops = Vec<(u16, u8, u8, bool)>;
type Tree = [(u8, u8)];

fn fabric() -> (impl FnMut(&Tree, u16) -> Hops, SentMads) {
    let tables = Arc::new(Mutex::new(Tables::default()));
    let shared = tables.clone();
    let (mut tracer, sent, receiver) = tracer(move |request| vec![answer(&shared.lock().unwrap(), request)]);
    let trace = move |tree: &[(u8, u8)], top| {
        *tables.lock().unwrap() = Tables { tree: tree.to_vec(), top };
        let hops = tracer.trace(MLID, &receiver).unwrap().hops;
        hops.iter().map(|hop| (hop.switch.lid.0, hop.in_port, hop.out_port, hop.forwards)).collect()
    };
    (trace, sent)
}

#[test]
fn follows_the_tree_as_each_switch_is_programmed() {
    let (mut trace, _) = fabric();
    assert_eq!(trace(&[], 0), [(10, 1, 35, false), (12, 1, 2, false), (11, 35, 20, false)]);
    assert_eq!(trace(&WHOLE_TREE[..2], 0), [(10, 1, 36, true), (13, 1, 2, false), (11, 36, 20, false)]);
    assert_eq!(trace(&WHOLE_TREE[..5], 0), [(10, 1, 36, true), (13, 1, 2, true), (11, 36, 20, false)]);
    assert_eq!(trace(&WHOLE_TREE, 0), [(10, 1, 36, true), (13, 1, 2, true), (11, 36, 20, true)]);
    let without_spine = [(10, 1), (10, 2), (10, 36), (11, 36), (11, 20)];
    assert_eq!(trace(&without_spine, 0), [(10, 1, 36, true), (13, 1, 2, false), (11, 36, 20, true)]);
}

#[test]
fn a_repeat_reads_one_table_block_from_each_switch() {
    let (mut trace, sent) = fabric();
    trace(&WHOLE_TREE, 0);
    sent.lock().unwrap().clear();
    trace(&WHOLE_TREE, 0);
    let attributes: Vec<_> = sent.lock().unwrap().iter().map(|(_, request)| request.attribute()).collect();
    assert_eq!(attributes, [smp::MULTICAST_FORWARDING_TABLE; 3]);
}

#[test]
fn an_entry_above_the_switchs_top_does_not_forward() {
    let (mut trace, _) = fabric();
    assert!(trace(&WHOLE_TREE, MLID.0 - 1).iter().all(|hop| !hop.3));
    assert!(trace(&WHOLE_TREE, MLID.0).iter().all(|hop| hop.3));
}

#[test]
fn a_switch_that_ignores_the_key_is_not_asked_again() {
    let (mut tracer, sent, receiver) = tracer(|_| Vec::new());
    assert_eq!(tracer.trace(MLID, &receiver).unwrap_err().code, Code::SmpUnanswered);
    sent.lock().unwrap().clear();
    assert_eq!(tracer.trace(MLID, &receiver).unwrap_err().code, Code::SmpUnanswered);
    assert!(sent.lock().unwrap().is_empty());
}
