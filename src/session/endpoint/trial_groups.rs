//! The groups of `settle`'s trials, which an endpoint joins beside its own: one trial's at a time for each run.

use super::{Endpoint, Finished, link::Link};
use crate::{
    datapath::now,
    protocol::{
        message::{Message, Order, OrderKind, TrialProbe},
        wire::RunId,
    },
    rdma::{self, Attachment, Destination, Route},
    session::{Result, Stop, membership::Membership},
};

/// A reason is cut to this many characters, so that a state fits any MTU's packet but the two smallest.
const REASON_CHARS: usize = 200;

/// Dropping it leaves the groups.
pub struct TrialGroups {
    order: Order,
    destinations: Vec<Destination>,
    attached: Vec<Attachment>,
    membership: Option<Membership>,
}

impl Endpoint<'_, '_> {
    /// The last of the groups that this end has joined for a run's present trial.
    pub fn trial_route(&self, run: RunId) -> Option<Route> {
        Some(self.trials.get(&run)?.membership.as_ref()?.groups.last()?.route)
    }

    pub(super) fn obey(&mut self, run: RunId, order: Order) {
        match order.kind {
            OrderKind::Join => {
                let (destinations, attached) = Default::default();
                self.trials.insert(run, TrialGroups { order, destinations, attached, membership: None });
                let (station, send_only) = (self.process.station.clone(), self.needs.send_only);
                self.background.spawn(async move {
                    let joined = Membership::join(&station, &order.group_names().unwrap_or_default(), send_only).await;
                    Finished::TrialJoin(run, order, joined.map(Box::new))
                });
            }
            OrderKind::Leave => {
                self.trials.entry(run).and_modify(|groups| (groups.order, groups.membership) = (order, None));
            }
            OrderKind::Detach => drop(self.trials.remove(&run)),
        }
    }

    pub(super) fn trial_joined(&mut self, run: RunId, order: Order, joined: Result<Box<Membership>>) {
        let Some(groups) = self.trials.get_mut(&run).filter(|groups| groups.order == order) else { return };
        let station = &self.process.station;
        let times = joined.and_then(|membership| {
            let membership = groups.membership.insert(*membership);
            let Some(listeners) = &self.listeners else {
                groups.destinations = Link::destinations(station, membership, &self.needs)?;
                return Ok((membership.asked_at, membership.joined_at()));
            };
            for group in &membership.groups {
                groups.attached.extend(listeners.attach_extra(station, group.route)?);
            }
            Ok((membership.asked_at, now()))
        });
        let times = times.map_err(|stop| {
            let Stop::Found(finding) = stop else { return String::new() };
            let reason = finding.message.chars().take(REASON_CHARS).collect();
            self.findings.extend(self.node.leader.is_some().then_some(finding));
            reason
        });
        self.node.trial_joined(now(), run, times);
    }

    pub(super) fn send_trial_probe(&mut self, run: RunId, probe: TrialProbe) -> rdma::Result<()> {
        let group = self.trials.get(&run).and_then(|groups| groups.destinations.get(usize::from(probe.group)));
        if let Some((link, group)) = self.link.as_mut().zip(group)
            && !link.data[0].sends.send(group, link.control.encode(run, Message::TrialProbe(probe), 0))?
            && let Some(trials) = self.node.trials()
        {
            trials.probe_not_sent(probe.group);
        }
        Ok(())
    }
}
