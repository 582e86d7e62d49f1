//! `labctl storm`: joins on behalf of other ports, which OpenSM accepts without a key.

use crate::control::Controller;
use anyhow::{bail, ensure};
use simhca::link::Link;
use simhca::mad::{self, MemberRecord, component};
use simhca::message::{Notice, OutgoingMad, Request};
use simhca::topology::port_gid;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

/// How many requests wait for the SA at once.
const WINDOW: usize = 16;
/// 239.200.0.0, as the low 28 bits that reach an MGID.
const FIRST_GROUP: u128 = 0x0fc8_0000;

#[derive(clap::Args)]
pub struct Options {
    /// How many ports join each group, spread evenly over the subnet
    ports: usize,
    /// How many groups, from 239.200.0.0 up
    #[arg(long, default_value_t = 1)]
    groups: u16,
    /// Leave and join again for this long, and end with all gone. Without it the members stay.
    #[arg(long, value_parser = humantime::parse_duration)]
    duration: Option<Duration>,
}

/// Sends the requests, and returns how many the SA accepted.
fn exchange(link: &Link, sm_lid: u16, requests: impl Iterator<Item = Vec<u8>>) -> anyhow::Result<usize> {
    let mut requests = requests.fuse();
    let (mut waiting, mut accepted) = (0, 0);
    loop {
        for request in requests.by_ref().take(WINDOW - waiting) {
            link.send(&Request::Mad(OutgoingMad::to_sa(sm_lid, 0, request)))?;
            waiting += 1;
        }
        if waiting == 0 {
            return Ok(accepted);
        }
        match link.receive(None)? {
            Notice::Mad(reply) if reply.status == 0 => accepted += usize::from(mad::be16(&reply.bytes, 4) == 0),
            _ => bail!("the SA did not answer"),
        }
        waiting -= 1;
    }
}

pub fn run(lab: &Controller, options: &Options) -> anyhow::Result<()> {
    let hosts = lab.subnet.topology().hosts();
    ensure!((1..=hosts).contains(&options.ports), "a storm takes 1 to {hosts} ports");
    let link = lab.open(0)?;
    let round = |method, components| {
        let members = (0..options.groups).flat_map(|group| (0..options.ports).map(move |port| (group, port)));
        let records = members.map(|(group, port)| MemberRecord {
            mgid: mad::mapped_mgid(0x4001, 0xffff, FIRST_GROUP + u128::from(group)),
            port_gid: port_gid(port * hosts / options.ports),
            qkey: 0x0123_4567,
            pkey: 0xffff,
            join_state: mad::JOIN_FULL,
            ..MemberRecord::default()
        });
        exchange(
            &link,
            lab.subnet.hosts[0].sm_lid.load(SeqCst),
            records.map(|record| record.request(method, components)),
        )
    };
    let start = Instant::now();
    let mut joins = 0;
    loop {
        joins += round(mad::SET, component::CREATE)?;
        let Some(duration) = options.duration else { break };
        round(mad::DELETE, component::LEAVE)?;
        if start.elapsed() >= duration {
            break;
        }
    }
    println!("{joins} joins accepted");
    Ok(())
}
