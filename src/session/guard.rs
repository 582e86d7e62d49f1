//! Keeps our packets out of other programs' groups: a look before the first join, and an ear while probes leave.

use std::time::Duration;

use super::{
    Result,
    listeners::{Listeners, Listening, ReceiveQueues},
    membership::Membership,
    queues,
    station::{Setup, Station},
    unblock,
};
use crate::{
    datapath::{listen::Addresses, now},
    diagnosis::{
        join::{JoinRequest, broadcast_mgid},
        sharing,
    },
    fabric::membership::Sa,
    model::{Gid, GroupName},
    protocol::{message::Foreign, tally::Lanes},
};

/// A feed publishes twice a second or more. The rest is for the switches to take up the join.
const LISTEN: Duration = Duration::from_millis(900);
const LOOK_GAP: Duration = Duration::from_millis(10);
/// Lets the fabric finish with the leave, so that the run's own join is a fresh one.
const REST: Duration = Duration::from_millis(50);
const DEPTH: usize = 32;

/// Counts other programs' packets in some groups, and answers nothing.
pub struct Sentinel {
    lanes: Lanes,
    _listeners: Listeners,
}

impl Sentinel {
    pub fn start(station: &Station, membership: &Membership) -> Result<Self> {
        // No run is of this session, so none is counted or given credits.
        let setup = Setup { qps: 1, session: Some(format!("{:x}", fastrand::u64(..))), ..station.setup.clone() };
        let station = Station { setup, ..station.clone() };
        let queues = queues::fit(&station, &mut Vec::new(), |share| ReceiveQueues::open(&station, Some(DEPTH), share))?;
        let listening = Listening { id: 0, place: None, queue_depth: Some(DEPTH) };
        let (mut listeners, lanes) = Listeners::start(&station, listening, queues, &Addresses::default())?;
        listeners.follow(&station, membership)?;
        Ok(Self { lanes, _listeners: listeners })
    }

    pub fn heard(&self) -> Foreign {
        self.lanes.foreign(now())
    }
}

/// By name, or by MGID: several IPv6 addresses map to each one.
pub fn refuse_well_known(station: &Station, groups: &[GroupName]) -> Result<()> {
    let is_well_known = |&&group: &&GroupName| {
        group.is_well_known() || mgid_of(station, group).is_some_and(|mgid| GroupName::Mgid(mgid).is_well_known())
    };
    groups.iter().find(is_well_known).map_or(Ok(()), |&group| Err(sharing::well_known(group).into()))
}

/// On InfiniBand, in the usual scope.
fn mgid_of(station: &Station, group: GroupName) -> Option<Gid> {
    JoinRequest { group, port_space: station.setup.port_space, send_only: false }.mgid(station.local.pkey)
}

/// Refuses groups that are someone else's, for a run with `wanted` other ports. Returns the other ports that the SA
/// shows in them.
pub async fn vet(station: &Station, wanted: usize) -> Result<Vec<Gid>> {
    let groups = &station.setup.groups;
    refuse_well_known(station, groups)?;
    if !station.setup.is_named || groups[0].is_wildcard() || exist(station, groups).await == Some(false) {
        return Ok(Vec::new());
    }
    let foreign = listen(station, groups).await?;
    if foreign.forbids_start() {
        return Err(sharing::group_in_use(&station.local.port, foreign.packets).into());
    }
    let members = if station.setup.keys.has_sa() { members(station, groups).await } else { Vec::new() };
    if members.len() > wanted { Err(sharing::more_members_than_wanted(&members, wanted).into()) } else { Ok(members) }
}

/// Joins, listens and leaves.
pub async fn listen(station: &Station, groups: &[GroupName]) -> Result<Foreign> {
    let membership = Membership::join(station, groups, false).await?;
    let sentinel = Sentinel::start(station, &membership)?;
    let (until, mut heard) = (now() + LISTEN, Foreign::default());
    while (now() < until || !heard.in_doubt_for.is_zero()) && !heard.forbids_start() {
        tokio::time::sleep(LOOK_GAP).await;
        heard = sentinel.heard();
    }
    drop((sentinel, membership));
    tokio::time::sleep(REST).await;
    Ok(heard)
}

/// Whether any of the groups exists; `None` when the SA cannot tell.
pub async fn exist(station: &Station, groups: &[GroupName]) -> Option<bool> {
    let any_exists = |sa: &mut Sa, mgids: Vec<Gid>| {
        mgids.into_iter().map(|mgid| Some(sa.group(mgid).ok()?.is_some())).find(|&exists| exists != Some(false))
    };
    ask_sa(station, groups, any_exists).await?.unwrap_or(Some(false))
}

/// Without this port. What the SA does not tell is left out; the run itself says why.
async fn members(station: &Station, groups: &[GroupName]) -> Vec<Gid> {
    let list =
        |sa: &mut Sa, mgids: Vec<Gid>| mgids.into_iter().map_while(|mgid| sa.members(mgid).ok()).flatten().collect();
    let mut members: Vec<Gid> = ask_sa(station, groups, list).await.unwrap_or_default();
    members.retain(|&port| port != station.local.port.gid);
    members.sort_unstable();
    members.dedup();
    members
}

async fn ask_sa<T: Send + 'static>(
    station: &Station,
    groups: &[GroupName],
    ask: fn(&mut Sa, Vec<Gid>) -> T,
) -> Option<T> {
    let (station, groups) = (station.clone(), groups.to_vec());
    unblock(move || {
        let mut sa = Sa::open(&station.local, &station.setup.keys).ok()?;
        // The usual scope is the partition's if its broadcast group has it.
        sa.group(broadcast_mgid(station.local.pkey)).ok()??;
        let mgids = groups.into_iter().map(|group| mgid_of(&station, group)).collect::<Option<_>>()?;
        Some(ask(&mut sa, mgids))
    })
    .await
}
