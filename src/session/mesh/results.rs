//! Turns the ranks' accounts into rank 0's report.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use serde::{Deserialize, Serialize};

use super::{Options, driver::Driver};
use crate::{
    fabric::congestion,
    model::{Finding, Lid, Port, Severity, Standing, congestion::Snapshot},
    protocol::{
        account::StreamAccount,
        mesh::{Coordinator, DETAILED_PAIRS, RankAccount, Seat, Trouble},
        message::{Total, Totals},
        tally::Stream,
    },
    report::{
        Congestion, Delivery, Environment, Receiver, Report, SaStatus, Sent, gates,
        mesh::{Mesh, Rank},
        mesh_faults, micros,
        units::{self, names},
    },
    session::{Result, Stop, comparison, seconds, send::results::group_in_use},
};

/// Receivers that get findings of their own. The matrices hold the rest.
const JUDGED_RANKS: usize = 32;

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
pub fn record(driver: &Driver, report: &mut Report) -> Result<()> {
    let Some(coordinator) = driver.node.coordinator() else { return Ok(()) };
    let (readiness, group, findings) = driver.readiness();
    (report.readiness, report.group) = (Some(readiness), Some(group));
    report.findings.extend(findings);
    if let Some(trouble) = &coordinator.trouble {
        return Err(explain(trouble));
    }
    let mut sheet = Sheet::new(driver.options, coordinator, driver.node.plan.probe_gap());
    for (rank, seat) in coordinator.seats.iter().enumerate() {
        seat.iter().for_each(|seat| sheet.add_rank(rank, seat, report));
    }
    sheet.close(report);

    if let Some(finding) = never_heard(driver.options, coordinator, report) {
        return Err(Stop::NotReady(finding));
    }
    let required = driver.station.setup.required;
    report.readiness.iter().try_for_each(|readiness| required.check_sa(readiness.sa.status))?;
    required.check_congestion(report, report.receivers.iter().map(|receiver| &receiver.port))
}

fn explain(trouble: &Trouble) -> Stop {
    match trouble {
        Trouble::GroupInUse { receiver, packets } => group_in_use(receiver, *packets),
        Trouble::Conflict { rank } => {
            let advice = "If two jobs run at once under a launcher that names no job, give each its own --session.";
            Finding::error("rank_conflict", format!("two processes claim to be rank {rank}"), advice).into()
        }
        Trouble::OtherFlags { rank, port } => Finding::error(
            "ranks_disagree",
            format!("rank {rank} ({port}) was started with other flags than rank 0"),
            "Give every rank the same --ranks, --senders, --all-at-once, --count, --size and --rate.",
        )
        .into(),
    }
}

fn never_heard(options: &Options, coordinator: &Coordinator, report: &Report) -> Option<Finding> {
    let unheard = report.mesh.as_ref().map(|mesh| &mesh.never_heard).filter(|ranks| !ranks.is_empty())?;
    let name = |rank: &u32| {
        if coordinator.late.contains(&(*rank as u16)) { format!("{rank} (came later)") } else { rank.to_string() }
    };
    let message = format!(
        "{} of {} did not answer in {}: {}",
        unheard.len(),
        units::plural(options.ranks.into(), "rank"),
        seconds(options.timeout),
        names(unheard.iter().map(name).collect())
    );
    let advice = format!("A rank that cannot join says why on its standard error. {}", comparison(report));
    Some(Finding::error("ranks_not_heard", message, advice))
}

/// The matrices as they fill, one receiving rank at a time, so that only one account is decoded at once.
struct Sheet<'a> {
    options: &'a Options,
    /// For each row of the matrices, its seat and what it sent, if it finished sending.
    senders: Vec<Option<(&'a Seat, Totals)>>,
    mesh: Mesh,
    /// The rank of the sender and of the receiver.
    faulty: Vec<(u32, u32)>,
    judged: usize,
    /// Receivers that lost messages: the sender that they lost most of, and whether their own queue ran dry.
    lossy: Vec<(Port, Port, bool)>,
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
        Self { options, senders, mesh, faulty: Vec::new(), judged: 0, lossy: Vec::new(), port_keys: HashSet::new() }
    }

    fn add_rank(&mut self, rank: usize, seat: &Seat, report: &mut Report) {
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
        let findings = gates::judge(&deliveries, &self.options.gates).into_iter();
        let findings: Vec<_> = findings.filter(|finding| finding.code != "join_to_ready_unmeasured").collect();
        let fails = findings.iter().any(|finding| finding.severity == Severity::Error);
        if !findings.is_empty() && (self.judged < JUDGED_RANKS || fails && report.errors().next().is_none()) {
            self.judged += 1;
            report.findings.extend(findings);
            if let Some(worst) =
                deliveries.iter().max_by_key(|delivery| delivery.lost).filter(|worst| worst.lost > Some(0))
            {
                self.lossy.push((worst.sender.clone(), port.clone(), worst.queue_low_water == 0));
            }
        }
        let wanted = |delivery: &Delivery| !self.mesh.deliveries_truncated || self.is_faulty(delivery);
        let room = DETAILED_PAIRS - report.deliveries.len();
        report.deliveries.extend(deliveries.into_iter().filter(wanted).take(room));
    }

    fn add_details(&mut self, rank: usize, port: &Port, details: RankDetails, report: &mut Report) {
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
        // What one host has to say, such as that it may not ask the SA, most others have too.
        for finding in details.findings.into_iter().take(JUDGED_RANKS) {
            if report.findings.iter().all(|known| known.code != finding.code) {
                report.findings.push(Finding { message: format!("on {}: {}", port.host, finding.message), ..finding });
            }
        }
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

    fn close(mut self, report: &mut Report) {
        let totals: Vec<Total> = self.senders.iter().flatten().map(|(_, totals)| totals.0[0]).collect();
        let spans = totals.iter().map(|total| total.span);
        let span = if self.options.all_at_once { spans.max() } else { spans.reduce(Duration::saturating_add) };
        report.sent = span.map(|span| Sent::new(&self.options.parameters, &Totals(totals), span));

        let mut leading = Vec::new();
        if !report.missing_receivers.is_empty() {
            let count = units::plural(report.missing_receivers.len() as u64, "rank");
            let message = format!("{count} gave no account: {}", names(report.missing_receivers.clone()));
            let advice = "Each was killed, met an error or lost its link. Read the launcher's messages.";
            leading.push(Finding::error("ranks_silent", message, advice));
        }
        leading.extend(self.shared_ports());
        leading.extend(mesh_faults::locate(&mut self.mesh, &self.faulty, span.unwrap_or_default()));
        report.findings.splice(0..0, leading);
        for (sender, receiver, ran_dry) in &self.lossy {
            let with_snapshot = |port| (port, report.snapshot_of(port));
            let evidence = congestion::evidence(with_snapshot(sender), with_snapshot(receiver), *ran_dry);
            report.findings.extend(evidence);
        }
        let unread = report.congestion.iter().find_map(|entry| congestion::unread(&entry.port, &entry.snapshot));
        report.findings.extend(unread);
        report.mesh = Some(self.mesh);
    }

    fn shared_ports(&self) -> Option<Finding> {
        let (heard, ports) = (self.mesh.ranks.len() - self.mesh.never_heard.len(), self.port_keys.len());
        let severity = if ports == 1 && !self.options.allow_local { Severity::Error } else { Severity::Warning };
        let message = format!(
            "{heard} ranks share {}, and a pair on one port proves nothing about the fabric",
            units::plural(ports as u64, "port")
        );
        let advice = "Start one rank on each host: `srun --ntasks-per-node 1`, or `mpirun --map-by ppr:1:node`.";
        (ports < heard).then(|| Finding::new(severity, "ranks_share_ports", message, advice))
    }
}
