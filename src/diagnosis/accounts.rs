//! Turns one follower's account into deliveries, outages and latencies. Both ends of every command use it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Code, Draft, Finding};
use crate::{
    measure::latency::EchoRecord,
    model::{Incident, Lid, Parameters, Port, Standing, congestion::Snapshot},
    protocol::{
        account::Account,
        message::{MemberId, Totals},
    },
    report::{Cause, Congestion, Delivery, Environment, Latency, Outage, Receiver, Role, SaStatus, units},
};

/// What a follower tells its leader besides the counts. Only a rank of a mesh fills in more than the first two.
#[derive(Default, Serialize, Deserialize)]
pub struct HostDetails {
    pub environment: Option<Environment>,
    pub snapshot: Option<Snapshot>,
    pub leaf_lid: Option<Lid>,
    pub sa: Option<SaStatus>,
    pub findings: Vec<Finding>,
    pub blast: Option<BlastRecord>,
}

/// What a source knows of its own blast.
#[derive(Serialize, Deserialize)]
pub struct BlastRecord {
    pub totals: Totals,
    /// On the source's clock.
    pub began: Duration,
    /// From the first post of any QP to the end of the last.
    pub span: Duration,
    /// Since it began.
    pub incidents: Vec<Incident>,
    pub echoes: EchoRecord,
    /// The receiver whose credits it waited for longest, by `credit_id`.
    pub slowest: Option<u64>,
}

/// A source of a run.
pub struct Origin<'a> {
    pub port: &'a Port,
    pub nonce: u32,
    /// `None` when it vanished without giving them.
    pub totals: Option<&'a Totals>,
    pub blast: Option<&'a BlastRecord>,
    /// Only the leader exchanges heartbeats with the followers.
    pub leads: bool,
}

/// A follower of a run.
#[derive(Clone, Copy)]
pub struct Recipient<'a> {
    pub id: MemberId,
    pub port: &'a Port,
    pub standing: Standing,
    /// The rise of its port's count of packets that found no posted receive.
    pub own_drops: Option<u64>,
}

impl HostDetails {
    pub fn parse(json: &str) -> Self {
        serde_json::from_str(json).unwrap_or_default()
    }

    pub fn recipient<'a>(&self, id: MemberId, port: &'a Port, standing: Standing) -> Recipient<'a> {
        Recipient { id, port, standing, own_drops: self.snapshot.as_ref().and_then(Snapshot::own_drops) }
    }

    pub fn add_to(&self, draft: &mut Draft, to: Recipient, heard_us: Option<u64>) {
        let (port, environment) = (to.port.clone(), self.environment.clone());
        draft.report.receivers.push(Receiver { port: port.clone(), standing: to.standing, heard_us, environment });
        draft.report.congestion.extend(self.snapshot.clone().map(|snapshot| Congestion { port, snapshot }));
    }
}

/// Returns the deliveries from each origin. The outages and the latencies go into the draft.
pub fn read<'a>(
    draft: &mut Draft,
    parameters: &Parameters,
    origins: impl Iterator<Item = &'a Origin<'a>>,
    to: Recipient,
    mut account: Account,
) -> Vec<Vec<Delivery>> {
    let (mut heard, own_drops) = (account.take_streams(), to.own_drops);
    let from = |origin: &Origin| {
        let streams = heard.close(origin.nonce, parameters.streams(), origin.totals);
        let (incidents, end) =
            (origin.blast.map_or(&[][..], |blast| &blast.incidents), origin.totals.map(Totals::span));
        let timed = parameters.duration_us.is_some();
        let mut outages = Outage::list(to.port, &account, &streams, incidents, timed, end);
        for outage in outages.iter_mut().filter(|outage| outage.cause == Cause::GroupNotForwarded && !origin.leads) {
            outage.cause = Cause::Unknown;
        }
        draft.report.outages.extend(outages);
        if let Some(echoes) = origin.blast.map(|blast| &blast.echoes).filter(|_| parameters.latency) {
            let (answered, round_trips) = echoes.from(to.id);
            draft.findings.extend(echoes_missing(to.port, echoes.samples, answered));
            let sender = (draft.report.role == Role::Mesh).then(|| origin.port.clone());
            draft
                .report
                .latency
                .push(Latency { sender, ..Latency::new(to.port.clone(), echoes.samples, answered, &round_trips) });
        }
        let delivery =
            |stream| Delivery::new((origin.port, to.port), to.standing, parameters, origin.totals, (&account, stream));
        streams.iter().map(delivery).collect()
    };
    let mut deliveries: Vec<Vec<_>> = origins.map(from).collect();
    Delivery::split_loss(deliveries.iter_mut().flatten().collect(), own_drops);
    deliveries
}

fn echoes_missing(receiver: &Port, samples: u64, answered: u64) -> Option<Finding> {
    let share = format!("{} of {}", units::count(answered), units::plural(samples, "sample"));
    let message = format!("{receiver} echoed {share}; the percentiles cover only those");
    (answered < samples || samples == 0)
        .then(|| Code::EchoesMissing.finding(message, "Lower --rate until nothing is lost."))
}
