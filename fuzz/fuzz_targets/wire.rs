//! Feeds packets to the decoder, and what it accepts to every state machine: `cargo fuzz run --sanitizer none wire`.
#![no_main]

use std::{net::Ipv4Addr, time::Duration};

use fastrand::Rng;
use mcast_probe::{
    diagnosis::{Draft, Required, following, leading},
    model::{Gid, JoinOrder, Lid, LinkLayer, Parameters, Peer, Port, Qpn, Standing},
    protocol::{
        SILENCE,
        account::Account,
        action::{Action, Event, Served},
        credit::Grants,
        follower::{Follower, Profile},
        leader::{
            Leader, Plan, Schedule, Shortfall,
            roster::Wanted,
            trials::{TrialPlan, Trials},
            turns::Turns,
        },
        message::{Identity, MeshPlace, NextRun, Terms, Total, Totals, Work},
        node::Node,
        source::{Source, SourceRole},
        tally::{Lanes, SharedTally, Tally},
        wire::{self, DATA_HEADER_BYTES, Packet, RunId, Session, Stamp},
    },
    report::{Report, Role},
};

const SECOND: Duration = Duration::from_secs(1);

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (session, rng) = (Session::named(""), || Rng::with_seed(1));
    let (run, tally) =
        (RunId { session, nonce: 0 }, SharedTally::new(Tally::new(session, None, Grants::new(1, (0, 1), 64))));
    let from = Peer { gid: port().gid, lid: Lid(1), qpn: Qpn(1) };
    let follower = |rank| Some(Follower::new(SECOND, profile(session, rank), Lanes::new(vec![tally.clone()]), rng()));
    let leader = |wanted, schedule| Some(Leader::new(SECOND, plan(run, wanted), schedule, rng()));
    let role = |mesh_sources| SourceRole { qps: 1, mesh_sources, ..SourceRole::default() };
    let source = |nonce, sources| Some(Source::new(SECOND, RunId { session, nonce }, &[SECOND], role(sources)));
    let trials =
        TrialPlan { trials: 2, order: JoinOrder::Traffic, groups: 1, gap: SECOND, timeout: SECOND, max_ready: None };
    let turns = Schedule::Turns(Turns::new(vec![0, 1], false, 0, &Parameters::default()));
    let mut nodes = [
        (None, follower(None), None),
        (leader(Wanted::Any(1), Schedule::Blast), None, source(0, None)),
        (leader(Wanted::Any(1), Schedule::Trials(Box::new(Trials::new(run, port(), trials)))), None, source(0, None)),
        (leader(Wanted::Ranks(2), turns), follower(Some(0)), source(0, Some(2))),
        (None, follower(Some(1)), source(1, Some(2))),
    ]
    .map(|(leader, follower, source)| Node::new(leader, follower, source, rng()));

    let (mut rest, mut now) = (input, SECOND);
    while let Some((&[kind, length], tail)) = rest.split_first_chunk() {
        let (body, tail) = tail.split_at(tail.len().min(length.into()));
        (rest, now) = (tail, now + Duration::from_millis(1 << (kind >> 4)));
        let bytes = packet(session, kind, body);
        tally.lock().take(now, 1, [(&bytes[..], from)], drop);
        tally.lock().grants.polled(1, true).for_each(drop);
        for node in &mut nodes {
            if let Packet::Control(control) = wire::decode(&bytes) {
                node.hear(now, (kind & 4 == 0).then_some(0), from, control);
            }
            node.tick(now);
        }
    }
    for node in &mut nodes {
        node.stop(now);
        node.leader.iter().for_each(|leader| leading::record(&mut draft(), leader, None, Required::default()));
        while let Some(action) = node.next_action() {
            if let Action::Tell(Event::Served(served)) = action {
                following::record(&mut draft(), *served, true, Required::default());
            }
        }
    }
    if let Some(account) = Account::decode(input).filter(|account| account.lanes.len() == 1) {
        let (terms, totals) = (
            plan(run, Wanted::Any(1)).terms,
            Some(Totals { qps: vec![Total { messages: 9, span: SECOND }], ..Totals::default() }),
        );
        let served = Served { run, terms, standing: Standing::Gated, totals, account, trials: 0, end: None };
        following::record(&mut draft(), served, false, Required::default());
    }
});

fn draft() -> Draft {
    Draft::new(Report { port: Some(port()), ..Report::new(Role::Recv) })
}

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
            [&b"MCPR\x02\x01\0\0\0\0\0\0"[..], &checksum, &signed].concat()
        }
    }
}

fn port() -> Port {
    Port {
        host: "a".into(),
        device: "dev0".into(),
        port: 1,
        link_layer: LinkLayer::Ethernet,
        interface: "eth0".into(),
        address: Ipv4Addr::LOCALHOST.into(),
        gid: Gid(Ipv4Addr::LOCALHOST.to_ipv6_mapped()),
        lid: None,
    }
}

fn profile(session: Session, rank: Option<u16>) -> Profile {
    let place = rank.map(|rank| MeshPlace::new(rank, 0, 0));
    let identity = Identity { port: port(), port_key: 1, mtu_bytes: 1024, qps: 1, groups: 1, place, is_guest: false };
    let (sends, joined_at) = (rank.is_some(), vec![SECOND]);
    Profile {
        id: 1,
        session,
        identity,
        sends,
        quiet_time: SECOND,
        joined_at,
        queue_depths: 64..=128,
        trial_groups: None,
        invocations: Some(1),
        timeout: None,
    }
}

fn plan(run: RunId, wanted: Wanted) -> Plan {
    let terms = Terms {
        leader: port(),
        work: Work::Blasts,
        invocation: 1,
        next_run: NextRun::None,
        patience: SILENCE,
        max_silence: SILENCE,
        heartbeat: SECOND,
        parameters: Parameters::default(),
        gates: Default::default(),
        snapshot: Default::default(),
    };
    Plan {
        run,
        terms,
        wanted,
        local_port_key: None,
        shortfall: Shortfall::MeasureAll,
        share_group: false,
        listed: Vec::new(),
        sa_required: false,
        timeout: SILENCE,
        mtu_bytes: 1024,
        joined_at: SECOND,
    }
}
