//! Joining again after a fault, where the node outlives it.

use std::time::Duration;

use super::{
    Endpoint, PORT_CHECK_GAP,
    link::{Link, Queues},
};
use crate::{
    datapath::now,
    diagnosis::{host, outages},
    model::IncidentKind,
    rdma,
    session::{Result, Stop, membership::Membership},
};

const FIRST_REJOIN_GAP: Duration = Duration::from_millis(50);
const LONGEST_REJOIN_GAP: Duration = Duration::from_secs(1);
const PORT_POLL_GAP: Duration = Duration::from_millis(5);

/// Something that took the port, the membership or a queue away.
pub struct Fault {
    kind: IncidentKind,
    error: Option<rdma::Error>,
}

/// Why a turn of the loop could not go on.
pub enum TurnError {
    Fault(Fault),
    Stop(Stop),
}

impl Fault {
    pub fn of(kind: IncidentKind) -> TurnError {
        TurnError::Fault(Self { kind, error: None })
    }
}

impl From<Stop> for TurnError {
    fn from(stop: Stop) -> Self {
        Self::Stop(stop)
    }
}

impl From<rdma::Error> for TurnError {
    fn from(error: rdma::Error) -> Self {
        Self::Fault(Fault { kind: IncidentKind::QueueError, error: Some(error) })
    }
}

impl Endpoint<'_, '_> {
    pub(super) async fn outlive(&mut self, turn: std::result::Result<(), TurnError>) -> Result<()> {
        let fault = match turn {
            Ok(()) => return Ok(()),
            Err(TurnError::Stop(stop)) => return Err(stop),
            Err(TurnError::Fault(fault)) => fault,
        };
        let noticed_at = now();
        // Whatever the threads met is this fault too.
        let _ = self.senders.stop(self.link.as_mut());
        let kind = self.classify(fault.kind).await;
        let Some(patience) = self.node.outage_began(noticed_at, kind) else {
            return Err(match (kind, fault.error) {
                (IncidentKind::PortDown, _) => host::port_went_down(&self.process.station.local.port).into(),
                (_, Some(error)) => error.into(),
                (_, None) => outages::membership_lost().into(),
            });
        };
        self.process.observer.note(&format!("{kind}; joining again"));
        // The LIDs and MAC addresses in the old handles may have changed.
        (self.sentinel, self.link) = (None, None);
        self.addresses.lock().clear();
        let mut interrupt = self.process.interrupt.clone();
        let rejoined = interrupt.guard(self.rejoin(patience)).await;
        self.process.interrupt = interrupt;
        rejoined?;
        self.node.outage_ended(now());
        self.name_credit_qp();
        self.resume_blast()
    }

    /// A port that is down explains a lost membership and a failed queue.
    async fn classify(&self, kind: IncidentKind) -> IncidentKind {
        // Queues fail a moment before the port's state shows that its link is gone.
        let give_up_at = now() + if kind == IncidentKind::QueueError { PORT_CHECK_GAP } else { Duration::ZERO };
        while self.process.station.adapter.port_state().is_ok_and(|state| state.active) {
            if now() >= give_up_at {
                return kind;
            }
            tokio::time::sleep(PORT_POLL_GAP).await;
        }
        IncidentKind::PortDown
    }

    async fn rejoin(&mut self, patience: Duration) -> Result<()> {
        let (start, mut gap) = (now(), FIRST_REJOIN_GAP);
        loop {
            self.process.station.refresh()?;
            let failure = match self.process.station.local.active {
                false => host::port_down(&self.process.station.local.port),
                true => match self.rebuild().await {
                    Err(Stop::Found(finding)) => {
                        gap = (gap * 2).min(LONGEST_REJOIN_GAP);
                        finding
                    }
                    result => return result,
                },
            };
            if now() - start >= patience {
                return Err(outages::too_long(patience, failure).into());
            }
            tokio::time::sleep(gap).await;
        }
    }

    async fn rebuild(&mut self) -> Result<()> {
        let station = &self.process.station;
        let membership = Membership::join(station, &station.setup.groups, self.needs.send_only).await?;
        // Receiving QPs that still work are kept, so that a rejoin drops nothing.
        let broken = self.listeners.as_mut().is_some_and(|listeners| listeners.stop_if_broken());
        let (queues, receiving) = Queues::open(station, &self.needs, broken, &mut Vec::new())?;
        if let Some(listeners) = &mut self.listeners {
            receiving.map_or(Ok(()), |queues| listeners.spawn(station, queues))?;
            listeners.follow(station, &membership)?;
        }
        self.group.mlid = self.group.mlid.and(Some(membership.first_route().lid()));
        self.link = Some(Link::new(station, queues, membership, &self.needs, &self.addresses)?);
        Ok(())
    }
}
