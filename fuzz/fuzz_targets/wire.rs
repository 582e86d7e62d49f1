//! Feeds packets to the decoder, and what it accepts to every state machine: `cargo fuzz run --sanitizer none wire`.
#![no_main]

use std::{net::Ipv4Addr, time::Duration};

use fastrand::Rng;
use mcast_probe::{
    model::{Gid, Lid, LinkLayer, Parameters, Peer, Port, Qpn, Standing},
    protocol::{
        SILENCE,
        account::Account,
        mesh::{self, Node},
        message::{Identity, Sequel, SnapshotWish, Terms},
        receiver::{Lanes, Profile, Receiver, SharedTally},
        roster::Wanted,
        sender::{Plan, Sender},
        tally::Tally,
        wire::{self, DATA_HEADER_BYTES, Packet, RunId, Session, Stamp},
    },
    report::{Delivery, Outage, gates},
};

const SECOND: Duration = Duration::from_secs(1);

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (session, rng) = (Session::named(""), || Rng::with_seed(1));
    let (identity, tally) = (identity(), SharedTally::new(Tally::new(session, 64)));
    let from = Peer { gid: identity.port.gid, lid: Lid(1), qpn: Qpn(1) };
    let lanes = || Lanes::new(vec![tally.clone()]);
    let profile = Profile { id: 1, session, identity: identity.clone(), quiet_time: SECOND, joined_at: vec![SECOND] };
    let mut receiver = Receiver::new(profile, lanes(), rng());
    let mut sender = Sender::new(SECOND, sender_plan(), rng());
    let mut ranks = [0, 1].map(|rank| Node::new(SECOND, mesh_plan(session, rank), lanes(), rng()));

    let (mut rest, mut now) = (input, SECOND);
    while let Some((&[kind, length], tail)) = rest.split_first_chunk() {
        let (body, tail) = tail.split_at(tail.len().min(length.into()));
        (rest, now) = (tail, now + Duration::from_millis(1 << (kind >> 4)));
        let bytes = packet(session, kind, body);
        tally.lock().take(now, 1, [(&bytes[..], from)], drop);
        if let Packet::Control(control) = wire::decode(&bytes) {
            let on_group = kind & 4 == 0;
            sender.hear(now, from, control.message.clone());
            ranks.iter_mut().for_each(|rank| rank.hear(now, on_group, from, control.clone()));
            receiver.hear(now, on_group.then_some(0), from, control);
        }
        sender.tick(now);
        receiver.tick(now);
        ranks.iter_mut().for_each(|rank| rank.tick(now));
    }
    receiver.leave(now);

    if let Some(account) = Account::decode(input) {
        let (port, parameters) = (&identity.port, Parameters::default());
        let delivery = |stream| Delivery::new((port, port), Standing::Gated, &parameters, None, stream);
        gates::judge(&account.streams.iter().map(delivery).collect::<Vec<_>>(), &Default::default());
        Outage::list(port, &account, &[], true, SECOND);
    }
});

/// Raw bytes, or bytes with the check that no fuzzer would find: those of a control packet, or of data.
fn packet(session: Session, kind: u8, body: &[u8]) -> Vec<u8> {
    match (kind & 3, body.first_chunk()) {
        (0, _) => body.to_vec(),
        (1, Some(word)) => {
            let stamp = Stamp::new(RunId { session, nonce: (kind >> 3 & 1).into() }, 0, DATA_HEADER_BYTES);
            stamp.header(u64::from_le_bytes(*word)).to_vec()
        }
        _ => {
            let mut id = session.hash();
            let mut signed = Vec::new();
            while id >= 0x80 {
                signed.push(id as u8 | 0x80);
                id >>= 7;
            }
            signed.push(id as u8);
            signed.extend(body);
            let checksum = xxhash_rust::xxh3::xxh3_64_with_seed(&signed, 0).to_le_bytes();
            [&b"MCPR\x01\x01\0\0\0\0\0\0"[..], &checksum, &signed].concat()
        }
    }
}

fn identity() -> Identity {
    let port = Port {
        host: "a".into(),
        device: "dev0".into(),
        port: 1,
        link_layer: LinkLayer::Ethernet,
        interface: "eth0".into(),
        address: Ipv4Addr::LOCALHOST.into(),
        gid: Gid(Ipv4Addr::LOCALHOST.to_ipv6_mapped()),
        lid: None,
    };
    Identity { port, port_key: 1, mtu_bytes: 1024, qps: 1, groups: 1 }
}

fn sender_plan() -> Plan {
    let terms = Terms {
        sender: identity().port,
        invocation: 1,
        sequel: Sequel::None,
        patience: SILENCE,
        max_silence: SILENCE,
        heartbeat: SECOND,
        parameters: Parameters::default(),
        gates: Default::default(),
        snapshot: SnapshotWish { port: false, switch: false, log: false },
        settling: false,
    };
    Plan {
        terms,
        wanted: Wanted::Any(1),
        local_port_key: None,
        allow_missing: true,
        share_group: false,
        timeout: SILENCE,
        mtu_bytes: 1024,
        joined_at: vec![SECOND],
    }
}

fn mesh_plan(session: Session, rank: u16) -> mesh::Plan {
    mesh::Plan {
        run: RunId { session, nonce: rank.into() },
        rank,
        ranks: 2,
        senders: vec![0, 1],
        all_at_once: false,
        count: 4,
        flags: 0,
        identity: identity(),
        joined_at: SECOND,
        timeout: SILENCE,
        quiet_time: SECOND,
        share_group: false,
    }
}
