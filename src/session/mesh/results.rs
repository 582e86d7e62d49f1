//! Turns the ranks' accounts into rank 0's report.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use serde::{Deserialize, Serialize};

use super::{Options, driver::Driver};
use crate::{
    diagnosis::{Finding, assess, gates, mesh, mesh_faults, peers},
    model::{Lid, Port, Standing, congestion::Snapshot},
    protocol::{
        account::StreamAccount,
        mesh::{Coordinator, DETAILED_PAIRS, RankAccount, Seat, Trouble},
        message::{Total, Totals},
        tally::Stream,
    },
    report::{
        Congestion, Delivery, Environment, Receiver, SaStatus, Sent,
        mesh::{Mesh, Rank},
        micros,
    },
    session::{Draft, Result},
};

/// What a rank tells rank 0 besides the counts.
#[derive(Serialize, Deserialize)]
pub struct RankDetails {
    pub environment: Environment,
    pub snapshot: Option<Snapshot>,
    pub leaf_lid: Option<Lid>,
    pub sa: SaStatus,
    pub findings: Vec<Finding>,
}

fn port_of(seat: &Seat) -> &Port {
    &seat.application.identity.port
}

/// Fills the report, and says whether the job fell short of a whole measurement.
pub fn record(driver: &Driver, report: &mut Draft) -> Result<()> {
    let Some(coordinator) = driver.node.coordinator() else { return Ok(()) };
    let (readiness, group, findings) = driver.readiness();
    (report.readiness, report.group) = (Some(readiness), Some(group));
    report.findings.extend(findings);
    if let Some(trouble) = &coordinator.trouble {
        return Err(explain(trouble).into());
    }
    let mut sheet = Sheet::new(driver.options, coordinator, driver.node.plan.probe_gap());
    for (rank, seat) in coordinator.seats.iter().enumerate() {
        seat.iter().for_each(|seat| sheet.add_rank(rank, seat, report));
    }
    sheet.close(report);

    if let Some(finding) =
        mesh::ranks_not_heard(report, |rank| coordinator.late.contains(&rank), driver.options.timeout)
    {
        return Err(finding.into());
    }
    let required = driver.station.setup.required;
    report.readiness.iter().try_for_each(|readiness| required.check_sa(readiness.sa.status))?;
    Ok(required.check_congestion(report, report.receivers.iter().map(|receiver| &receiver.port))?)
}

fn explain(trouble: &Trouble) -> Finding {
    match trouble {
        Trouble::GroupInUse { receiver, packets } => peers::group_in_use(receiver, *packets),
        Trouble::Conflict { rank } => mesh::rank_conflict(*rank),
        Trouble::OtherFlags { rank, port } => mesh::ranks_disagree(*rank, port),
    }
}

/// The matrices as they fill, one receiving rank at a time, so that only one account is decoded at once.
struct Sheet<'a> {
    options: &'a Options,
    /// For each row of the matrices, its seat and what it sent, if it finished sending.
    senders: Vec<Option<(&'a Seat, Totals)>>,
    mesh: Mesh,
    /// The rank of the sender and of the receiver.
    faulty: Vec<(u32, u32)>,
    /// The deliveries to receivers that get findings, which wait for every sender's snapshot.
    judged: Vec<Vec<Delivery>>,
    port_keys: HashSet<u64>,
}

impl<'a> Sheet<'a> {
    fn new(options: &'a Options, coordinator: &'a Coordinator, probe_gap: Duration) -> Self {
        let sender = |&rank: &u16| {
            let seat = coordinator.seats[usize::from(rank)].as_ref()?;
            Some((seat, Totals(vec![seat.total?])))
        };
        let rank = |(rank, seat): (u32, &Option<Seat>)| Rank {
            rank,
            port: seat.as_ref().map(|seat| port_of(seat).clone()),
            link_rate_bits_per_s: None,
            leaf_lid: None,
        };
        let ranks: Vec<_> = (0..).zip(&coordinator.seats).map(rank).collect();
        let blank = vec![vec![None; ranks.len()]; options.senders.len()];
        let mesh = Mesh {
            all_at_once: options.all_at_once,
            senders: options.senders.iter().map(|&rank| rank.into()).collect(),
            never_heard: ranks.iter().filter(|rank| rank.port.is_none()).map(|rank| rank.rank).collect(),
            lost: blank.clone(),
            join_to_ready_us: blank.clone(),
            probe_gap_us: micros(probe_gap),
            messages_per_s: blank,
            deliveries_truncated: options.senders.len() * ranks.len() > DETAILED_PAIRS,
            suspects: Vec::new(),
            ranks,
        };
        let senders = options.senders.iter().map(sender).collect();
        Self { options, senders, mesh, faulty: Vec::new(), judged: Vec::new(), port_keys: HashSet::new() }
    }

    fn add_rank(&mut self, rank: usize, seat: &Seat, report: &mut Draft) {
        let port = port_of(seat);
        self.port_keys.insert(seat.application.identity.port_key);
        let Some(account) = seat.account.as_deref().and_then(|bytes| postcard::from_bytes::<RankAccount>(bytes).ok())
        else {
            return report.missing_receivers.push(port.host.clone());
        };
        let details = serde_json::from_str::<RankDetails>(&account.details).ok();
        let environment = details.as_ref().map(|details| details.environment.clone());
        report.receivers.push(Receiver { port: port.clone(), standing: Standing::Gated, heard_us: None, environment });
        details.into_iter().for_each(|details| self.add_details(rank, port, details, report));

        let deliveries = self.add_column(rank, seat, account);
        let findings = assess::receiver(report, &deliveries);
        let fails = |findings: &[Finding]| findings.iter().any(Finding::is_error);
        let is_first_failure =
            || fails(&findings) && !self.judged.iter().any(|rows| fails(&assess::receiver(report, rows)));
        if !findings.is_empty() && (self.judged.len() < mesh::MOST_LISTED || is_first_failure()) {
            self.judged.push(deliveries.clone());
        }
        let wanted = |delivery: &Delivery| !self.mesh.deliveries_truncated || self.is_faulty(delivery);
        let room = DETAILED_PAIRS - report.deliveries.len();
        report.deliveries.extend(deliveries.into_iter().filter(wanted).take(room));
    }

    fn add_details(&mut self, rank: usize, port: &Port, details: RankDetails, report: &mut Draft) {
        let entry = &mut self.mesh.ranks[rank];
        (entry.link_rate_bits_per_s, entry.leaf_lid) = (details.environment.link_rate_bits_per_s, details.leaf_lid);
        report.congestion.extend(details.snapshot.map(|snapshot| Congestion { port: port.clone(), snapshot }));
        if rank == 0 {
            report.environment = Some(details.environment);
            return;
        }
        if let Some(sa) = report.readiness.as_mut().map(|readiness| &mut readiness.sa) {
            match details.sa {
                SaStatus::Confirmed => sa.confirmed_ports.push(port.gid),
                status => sa.status = status,
            }
        }
        mesh::merge(&mut report.findings, &port.host, details.findings);
    }

    fn add_column(&mut self, rank: usize, seat: &Seat, account: RankAccount) -> Vec<Delivery> {
        let mut heard: HashMap<_, _> = account.streams.into_iter().collect();
        let mut deliveries = Vec::new();
        for (row, sender) in self.senders.iter().enumerate() {
            let Some((sender, totals)) = sender.as_ref().filter(|(sender, _)| sender.run != seat.run) else { continue };
            let nothing = || {
                let stream = Stream::new(Duration::ZERO, sender.run, 0);
                stream.close(totals.of_stream(0), Duration::ZERO, account.queue_depth as usize)
            };
            let stream = StreamAccount { stream: 0, ..heard.remove(&sender.run.nonce).unwrap_or_else(nothing) };
            let ports = (port_of(sender), port_of(seat));
            let delivery = Delivery::new(ports, Standing::Gated, &self.options.parameters, Some(totals), &stream);
            self.mesh.lost[row][rank] = delivery.lost;
            self.mesh.join_to_ready_us[row][rank] = delivery.join_to_ready_us;
            self.mesh.messages_per_s[row][rank] = delivery.messages_per_s.map(|rate| rate.round() as u64);
            if self.is_faulty(&delivery) {
                self.faulty.push((self.mesh.senders[row], rank as u32));
            }
            deliveries.push(delivery);
        }
        deliveries
    }

    fn is_faulty(&self, delivery: &Delivery) -> bool {
        !gates::admits(delivery, &self.options.gates)
    }

    fn close(mut self, report: &mut Draft) {
        let totals: Vec<Total> = self.senders.iter().flatten().map(|(_, totals)| totals.0[0]).collect();
        let spans = totals.iter().map(|total| total.span);
        let span = if self.options.all_at_once { spans.max() } else { spans.reduce(Duration::saturating_add) };
        report.sent = span.map(|span| Sent::new(&self.options.parameters, &Totals(totals), span));

        let mut leading = Vec::from_iter(mesh::ranks_silent(&report.missing_receivers));
        let heard = self.mesh.ranks.len() - self.mesh.never_heard.len();
        leading.extend(mesh::shared_ports(heard, self.port_keys.len(), self.options.allow_local));
        leading.extend(mesh_faults::locate(&mut self.mesh, &self.faulty, span.unwrap_or_default()));
        report.findings.splice(0..0, leading);
        report.findings.extend(self.judged.iter().flat_map(|rows| assess::receiver(&report.report, rows)));
        report.findings.extend(assess::run(&report.report));
        report.mesh = Some(self.mesh);
    }
}
