//! Joining groups, and noticing when the membership goes away.

use std::{sync::Arc, time::Duration};

use super::{Result, station::Station, unblock, wakeup::Wakeup};
use crate::{
    datapath::now,
    diagnosis::{
        host,
        join::{FailedJoin, JoinRequest},
    },
    fabric::refusal,
    model::{Group, GroupName, LinkLayer},
    rdma::{CmEvent, CmId, EventChannel, Route},
};

/// The kernel gives up on the SA after about 3.3 s, but delivers no event at all if the SA's Q_Key differs.
const JOIN_PATIENCE: Duration = Duration::from_secs(10);
/// Joins asked for at once, so that many groups do not flood the SA into timeouts.
const JOIN_WINDOW: usize = 16;

#[derive(Clone, Copy)]
pub struct Joined {
    pub route: Route,
    /// When the join event came.
    pub at: Duration,
}

/// Dropping it leaves the groups.
pub struct Membership {
    wakeup: Wakeup,
    channel: Arc<EventChannel>,
    id: CmId,
    /// Leaves after `id`.
    full_id: Option<CmId>,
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
        let mut membership =
            Self { wakeup: Wakeup::new(&channel)?, channel, id, full_id: None, groups: Vec::new(), asked_at: now() };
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

    /// Adds a share in the full membership that another process on this port holds, to outlast a send-only one. OpenSM
    /// keeps a group for good if its only port gives up the full membership first (`osm_mgrp_remove_port`).
    pub fn hold_full(&mut self, station: &Station) -> Result<()> {
        let id = self.full_id.insert(station.adapter.bind(&self.channel)?);
        Ok(station.setup.groups.iter().enumerate().try_for_each(|(token, &name)| id.join(name, false, token))?)
    }

    /// The next join or refusal.
    pub async fn next_event(&self) -> Result<CmEvent> {
        loop {
            match self.channel.next_event()? {
                Some(CmEvent::DeviceRemoved) => return Err(host::device_removed().into()),
                Some(CmEvent::Other) => {}
                Some(event) => return Ok(event),
                None => self.wakeup.next().await?,
            }
        }
    }

    /// Waits until the kernel says that the membership is gone.
    pub async fn reset(&self) -> Result<()> {
        while !matches!(self.next_event().await?, CmEvent::Failed { .. }) {}
        Ok(())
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
