//! Joining groups, and noticing when the port or the membership goes away.

use std::{sync::Arc, time::Duration};

use super::{Result, Stop, station::Station, unblock};
use crate::{
    datapath::now,
    diagnosis::{
        host,
        join::{FailedJoin, JoinRequest},
        outages,
    },
    fabric::refusal,
    model::{Group, GroupName, IncidentKind, LinkLayer},
    rdma::{self, CmEvent, CmId, EventChannel, Route},
};

/// The kernel gives up on the SA after about 3.3 s, but delivers no event at all if the SA's Q_Key differs.
const JOIN_PATIENCE: Duration = Duration::from_secs(10);
/// Joins asked for at once, so that many groups do not flood the SA into timeouts.
const JOIN_WINDOW: usize = 16;
/// RoCE has no event for a lost link, so the port is asked.
pub const PORT_CHECK_GAP: Duration = Duration::from_millis(200);
const REJOIN_GAP: Duration = Duration::from_millis(50);

/// Something that took the port, the membership or a queue away, and that a run may outlive.
pub struct Upset {
    kind: IncidentKind,
    error: Option<rdma::Error>,
    classified: bool,
}

impl Upset {
    pub fn of(kind: IncidentKind) -> Halt {
        Halt::Upset(Self { kind, error: None, classified: false })
    }

    pub fn queue(error: rdma::Error) -> Self {
        Self { kind: IncidentKind::QueueError, error: Some(error), classified: false }
    }

    /// What happened. A port that is down explains a lost membership and a failed queue.
    pub fn kind(&mut self, station: &Station) -> IncidentKind {
        // Queues fail a moment before the port's state shows that its link is gone.
        let give_up_at = now() + if self.kind == IncidentKind::QueueError { PORT_CHECK_GAP } else { Duration::ZERO };
        while !self.classified {
            if !station.adapter.port_state().is_ok_and(|state| state.active) {
                self.kind = IncidentKind::PortDown;
            }
            self.classified = self.kind == IncidentKind::PortDown || now() >= give_up_at;
            if !self.classified {
                std::thread::sleep(Duration::from_millis(5));
            }
        }
        self.kind
    }
}

/// Why a turn of an event loop could not go on.
pub enum Halt {
    Upset(Upset),
    Stop(Stop),
}

impl Halt {
    /// The error for a halt that the run does not outlive.
    pub fn into_stop(self, station: &Station) -> Stop {
        match self {
            Self::Stop(stop) => stop,
            Self::Upset(upset) => fatal(station, upset),
        }
    }
}

impl From<Stop> for Halt {
    fn from(stop: Stop) -> Self {
        Self::Stop(stop)
    }
}

impl From<rdma::Error> for Halt {
    fn from(error: rdma::Error) -> Self {
        Self::Upset(Upset::queue(error))
    }
}

#[derive(Clone, Copy)]
pub struct Joined {
    pub route: Route,
    /// When the join event came.
    pub at: Duration,
}

/// Dropping it leaves the groups.
pub struct Membership {
    wakeup: rdma::Wakeup,
    channel: Arc<EventChannel>,
    id: CmId,
    pub groups: Vec<Joined>,
    pub asked_at: Duration,
}

impl Membership {
    pub async fn join(station: &Station, names: &[GroupName], send_only: bool) -> Result<Self> {
        Self::join_noting(station, names, send_only, drop).await
    }

    /// `refused` gets the kernel's errno for a refusal, before its reason is worked out.
    pub async fn join_noting(
        station: &Station,
        names: &[GroupName],
        send_only: bool,
        refused: impl FnOnce(i32),
    ) -> Result<Self> {
        let channel = EventChannel::open()?;
        let id = station.adapter.bind(&channel)?;
        let mut membership = Self { wakeup: rdma::wakeup(&channel)?, channel, id, groups: Vec::new(), asked_at: now() };
        match membership.join_all(names, send_only).await? {
            None => Ok(membership),
            Some((index, errno)) => {
                refused(errno);
                let (local, keys) = (station.local.clone(), station.setup.keys.clone());
                let request = JoinRequest { group: names[index], port_space: station.adapter.port_space(), send_only };
                Err(unblock(move || refusal::explain(&FailedJoin { local: &local, request, errno }, &keys))
                    .await
                    .into())
            }
        }
    }

    /// Returns the first group that was refused, with the errno.
    async fn join_all(&mut self, names: &[GroupName], send_only: bool) -> Result<Option<(usize, i32)>> {
        let mut joined = vec![None; names.len()];
        let mut asked = 0;
        for answered in 0..names.len() {
            while asked < names.len().min(answered + JOIN_WINDOW) {
                if let Err(error) = self.id.join(names[asked], send_only, asked) {
                    return Ok(Some((asked, error.errno().unwrap_or_default())));
                }
                asked += 1;
            }
            match tokio::time::timeout(JOIN_PATIENCE, self.next_event()).await {
                Ok(event) => match event? {
                    CmEvent::Joined { token, route } => joined[token] = Some(Joined { route, at: now() }),
                    CmEvent::Failed { token, errno } => return Ok(Some((token, errno))),
                    CmEvent::DeviceRemoved | CmEvent::Other => unreachable!("next_event keeps these"),
                },
                Err(_) => return Ok(joined.iter().position(Option::is_none).map(|index| (index, libc::ETIMEDOUT))),
            }
        }
        self.groups = joined.into_iter().flatten().collect();
        Ok(None)
    }

    /// The next join or refusal.
    pub async fn next_event(&self) -> Result<CmEvent> {
        loop {
            let mut ready = self.wakeup.readable().await?;
            match self.channel.next_event()? {
                Some(CmEvent::DeviceRemoved) => return Err(host::device_removed().into()),
                Some(CmEvent::Other) => {}
                Some(event) => return Ok(event),
                None => ready.clear_ready(),
            }
        }
    }

    /// Waits until the kernel says that the membership is gone.
    pub async fn reset(&self) -> Halt {
        loop {
            match self.next_event().await {
                Ok(CmEvent::Failed { .. }) => return Upset::of(IncidentKind::MembershipReset),
                Ok(_) => {}
                Err(stop) => return stop.into(),
            }
        }
    }

    /// When the last join event came.
    pub fn joined_at(&self) -> Duration {
        self.groups.iter().map(|group| group.at).max().unwrap_or(self.asked_at)
    }

    pub fn first_route(&self) -> Route {
        self.groups[0].route
    }

    /// The first group. Its MTU on InfiniBand is left for the SA to tell.
    pub fn describe(&self, station: &Station, name: GroupName) -> Group {
        let route = self.first_route();
        let infiniband = station.local.port.link_layer == LinkLayer::Infiniband;
        Group {
            address: name.address().filter(|_| !name.is_wildcard()),
            port_space: station.adapter.port_space(),
            mgid: route.gid(),
            mlid: infiniband.then(|| route.lid()),
            mtu_bytes: (!infiniband).then_some(station.local.mtu_bytes),
            rate_bits_per_s: route.rate_bits_per_s().filter(|_| infiniband),
            sl: infiniband.then(|| route.service_level()),
            pkey: station.local.pkey,
            qkey: route.qkey,
        }
    }
}

/// Joins the station's groups. A group that the SA chose is known by its MGID from then on.
pub async fn join_station(station: &mut Station, send_only: bool, note: impl FnOnce(&str)) -> Result<Membership> {
    let membership = Membership::join(station, &station.setup.groups, send_only).await?;
    if station.setup.groups[0].is_wildcard() {
        let mgid = membership.first_route().gid();
        station.setup.groups[0] = GroupName::Mgid(mgid);
        note(&format!("the SA chose a group; give the other side -M {mgid}"));
    }
    Ok(membership)
}

/// The error for an incident that the run does not outlive.
pub fn fatal(station: &Station, mut upset: Upset) -> Stop {
    match (upset.kind(station), upset.error) {
        (IncidentKind::PortDown, _) => host::port_went_down(&station.local.port).into(),
        (_, Some(error)) => error.into(),
        _ => outages::membership_lost().into(),
    }
}

/// Joins again once the port is back, and calls `rebuild`; both are retried for `patience`.
pub async fn rejoin<T>(
    station: &mut Station,
    send_only: bool,
    patience: Duration,
    mut rebuild: impl FnMut(&Station, &Membership) -> Result<T>,
) -> Result<(Membership, T)> {
    let start = now();
    let mut gap = REJOIN_GAP;
    loop {
        station.refresh()?;
        let failure = if station.local.active {
            let joined = Membership::join(station, &station.setup.groups, send_only).await;
            match joined.and_then(|membership| Ok((rebuild(station, &membership)?, membership))) {
                Ok((rebuilt, membership)) => return Ok((membership, rebuilt)),
                Err(Stop::Found(finding)) => {
                    gap = (gap * 2).min(Duration::from_secs(1));
                    finding
                }
                Err(stop) => return Err(stop),
            }
        } else {
            host::port_down(&station.local.port)
        };
        if now() - start >= patience {
            return Err(outages::too_long(patience, failure).into());
        }
        tokio::time::sleep(gap).await;
    }
}
