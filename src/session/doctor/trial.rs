//! A real join, a message to itself, and a leave.

use std::time::Duration;

use super::{Check, checkup::needed, management};
use crate::{
    datapath::wait,
    diagnosis::doctor,
    model::{GroupName, LinkLayer},
    rdma::{Destination, QueuePair, Route, Shape},
    report::{summary::describe_group, units},
    session::{Result, membership::Membership, station::Station, unblock},
};

/// Enough for an adapter or a bridge that learns of the join late.
const TRIES: u32 = 10;
const POLLS_PER_TRY: u32 = 100;
const POLL_GAP: Duration = Duration::from_millis(2);
const MESSAGE_BYTES: usize = 64;
/// A run's smallest queue, so that it fits any memlock limit that a run fits.
const RECV_DEPTH: usize = 4;

pub async fn run(station: &Station, checks: &mut Vec<Check>) -> Option<()> {
    let membership = join(station, "join", station.setup.groups[0], checks).await?;
    let route = membership.first_route();
    let is_roce = station.local.port.link_layer == LinkLayer::Ethernet;
    checks.extend(is_roce.then(|| roce_version(route.is_over_ipv4(), &station.local.port.device)));
    if needed(checks, "loopback", send_to_itself(station, route).await).is_some() {
        checks.push(Check::ok("loopback", "a message to the group came back intact"));
    }
    drop(membership);
    let (local, keys, mgid) = (station.local.clone(), station.setup.keys.clone(), route.gid());
    checks.push(if is_roce {
        Check::ok("leave", "left")
    } else {
        unblock(move || management::left(&local, &keys, mgid)).await
    });
    Some(())
}

pub async fn join(station: &Station, check: &str, name: GroupName, checks: &mut Vec<Check>) -> Option<Membership> {
    let membership = needed(checks, check, Membership::join(station, &[name], false).await)?;
    let took = units::duration(membership.joined_at() - membership.asked_at);
    checks.push(Check::ok(check, format!("{}, in {took}", describe_group(&membership.describe(station, name)))));
    Some(membership)
}

/// RDMA-CM's choice shows only in the MGID of a join.
fn roce_version(is_v2: bool, device: &str) -> Check {
    Check::of("roce_version", is_v2.then(|| "v2".into()).ok_or_else(|| doctor::roce_v1(device)))
}

async fn send_to_itself(station: &Station, group: Route) -> Result<()> {
    let shape = Shape {
        send_depth: TRIES as usize,
        send_bytes: MESSAGE_BYTES,
        usual_bytes: MESSAGE_BYTES,
        recv_depth: RECV_DEPTH,
        recv_bytes: station.local.mtu_bytes as usize,
        block_loopback: false,
    };
    let (mut sends, mut receives) = QueuePair::open(&station.adapter, shape)?;
    let _attachment = receives.queue_pair().attach(group)?;
    let destination = Destination::new(&station.adapter, group)?;
    let message: [u8; MESSAGE_BYTES] = std::array::from_fn(|_| fastrand::u8(..));
    for _ in 0..TRIES {
        sends.send(&destination, &message)?;
        wait::for_sends(&mut sends, 0, || Ok(()))?;
        for _ in 0..POLLS_PER_TRY {
            if receives.poll()?.iter().any(|datagram| datagram.payload() == message) {
                return Ok(());
            }
            tokio::time::sleep(POLL_GAP).await;
        }
    }
    Err(doctor::no_loopback(&station.local.port, TRIES).into())
}
