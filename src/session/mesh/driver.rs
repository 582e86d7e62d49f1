//! The event loop of one rank: it feeds the state machine and carries out what that decides.

use std::sync::Arc;

use tokio::task::JoinSet;
use xxhash_rust::xxh3::xxh3_64;

use super::{Options, results::RankDetails};
use crate::{
    datapath::{blast::Blast, now},
    diagnosis::{Finding, peers::version_mismatch},
    fabric::{congestion::Reading, membership::Sa},
    model::{Group, IncidentKind, Peer},
    protocol::{
        mesh::{self, Action, Node, Plan, Stage},
        wire::Packet,
    },
    report::{Readiness, Report, SaStatus, micros, units},
    session::{
        Observer, Result, Stop,
        interrupt::Interrupt,
        membership::{self, Halt, Membership, PORT_CHECK_GAP, Upset},
        recv::listeners::{DataQueues, Heard, Listeners},
        sa_watch::{SA_PATIENCE, SaWatch},
        send::{
            crew::Crew,
            link::{Link, Queues},
        },
        snapshots::Snapshots,
        station::Station,
        timer::{Ticker, Timer},
        unblock,
    },
};

/// The ranks whose answers rank 0's control queue is sized for. More than that take turns.
const ANSWERS_AT_ONCE: usize = 128;

pub struct Driver<'a> {
    pub node: Node,
    pub station: Station,
    pub options: &'a Options,
    pub findings: Vec<Finding>,
    group: Group,
    observer: &'a dyn Observer,
    interrupt: Interrupt,
    /// The threads and the queues go before the membership.
    crew: Crew,
    link: Link,
    listeners: Listeners,
    membership: Membership,
    sa: SaWatch,
    snapshots: Snapshots,
    before: Option<Arc<Reading>>,
    details: JoinSet<RankDetails>,
    timer: Timer,
    port_check: Ticker,
}

impl<'a> Driver<'a> {
    pub async fn open(
        mut station: Station,
        options: &'a Options,
        mut interrupt: Interrupt,
        observer: &'a dyn Observer,
        report: &mut Report,
    ) -> Result<Self> {
        let Options { rank, ranks, senders, all_at_once, parameters, .. } = options;
        station.describe_in(report);
        station.check_size(parameters.size_bytes)?;
        let (snapshots, mut findings) = (Snapshots::start()?, Vec::new());
        let first_reading = snapshots.watch(&station.local, station.congestion_options());
        let peers = if *rank == 0 { ANSWERS_AT_ONCE.min((*ranks).into()) } else { 1 };
        let receiving = |share| DataQueues::open(&station, None, share);
        let (queues, receiving) = Queues::open_with(&station, parameters, peers, false, &mut findings, receiving)?;
        let (mut listeners, lanes) = Listeners::start(&station, receiving, (*rank).into())?;
        let (mut sa, timer, mut rng) = (SaWatch::open(&station, SA_PATIENCE)?, Timer::new()?, fastrand::Rng::new());
        let (identity, run) = (station.identity(), mesh::run_id(station.session(), *rank, &mut rng));
        first_reading.await;

        let membership = interrupt.guard(membership::join_station(&mut station, false, |_| {})).await?;
        let joined_at = listeners.follow(&station, &membership)?[0];
        let link = Link::new(&station, queues, &membership, None)?;
        sa.confirm(membership.first_route().gid(), station.local.port.gid, station.local.port.to_string());
        let group = membership.describe(&station, station.setup.groups[0]);
        (report.run_id, report.group) = (Some(run.to_string()), Some(group.clone()));
        let flags = postcard::to_stdvec(&(ranks, senders, all_at_once, parameters)).expect("a Vec takes any flags");
        let plan = Plan {
            run,
            rank: *rank,
            ranks: *ranks,
            senders: senders.clone(),
            all_at_once: *all_at_once,
            count: parameters.count.unwrap_or_default(),
            flags: xxh3_64(&flags),
            identity,
            joined_at,
            timeout: options.timeout,
            quiet_time: options.quiet_time,
            share_group: options.share_group,
        };
        Ok(Self {
            node: Node::new(now(), plan, lanes, rng),
            station,
            options,
            findings,
            group,
            observer,
            interrupt,
            crew: Crew::default(),
            link,
            listeners,
            membership,
            sa,
            snapshots,
            before: None,
            details: JoinSet::new(),
            timer,
            port_check: Ticker::after(now(), PORT_CHECK_GAP),
        })
    }

    /// This rank's join, its group as the SA has it, and what there is to say of either.
    pub fn readiness(&self) -> (Readiness, Group, Vec<Finding>) {
        let (mut group, joined_at) = (self.group.clone(), self.membership.joined_at());
        let (sa, mut findings) = self.sa.check(&self.station, joined_at, &mut group);
        findings.extend(self.findings.iter().cloned());
        let began = self.node.coordinator().and_then(|coordinator| coordinator.began);
        let waited_us = began.map(|began| micros(began.saturating_sub(joined_at)));
        (Readiness { join_us: micros(joined_at - self.membership.asked_at), waited_us, sa }, group, findings)
    }

    /// Turns the loop until `check` has an answer. A mesh is too short to outlive an outage.
    pub async fn turn_until<T>(&mut self, check: impl Fn(&Node) -> Option<T>) -> Result<T> {
        let turned = async {
            loop {
                self.act()?;
                if let Some(answer) = check(&self.node) {
                    self.link.control.drain();
                    return Ok(answer);
                }
                self.wait().await?;
            }
        };
        turned.await.map_err(|halt: Halt| halt.into_stop(&self.station))
    }

    fn act(&mut self) -> std::result::Result<(), Halt> {
        if self.port_check.is_due(now()) && !self.station.adapter.port_state()?.active {
            return Err(Upset::of(IncidentKind::PortDown));
        }
        if self.sa.is_settled() && self.before.is_none() && !matches!(self.node.stage(), Stage::End { .. }) {
            self.sa.check_size(self.options.parameters.size_bytes)?;
            self.node.prepared();
        }
        if self.link.data.is_empty() && self.crew.is_done() {
            let (blasts, qps, failure) = self.crew.stop();
            self.link.data = qps;
            failure.map_or(Ok(()), Err)?;
            self.node.sent(now(), blasts[0].total());
        }
        self.node.tick(now());
        let (run, parameters) = (self.node.plan.run, &self.options.parameters);
        while let Some(action) = self.node.next_action() {
            match action {
                Action::Probe(probe) if !self.link.data.is_empty() => {
                    self.link.probe(run, probe, parameters.size_bytes)?
                }
                Action::Multicast(message) => self.link.control.multicast(&self.link.groups[0], run, message)?,
                Action::Unicast(peer, message) => self.link.control.unicast(peer, run, message)?,
                Action::Begin => self.before = self.snapshots.before(now()),
                Action::Blast if !self.link.data.is_empty() => {
                    let (blast, qps) = (Blast::new(run, parameters, 0, None), std::mem::take(&mut self.link.data));
                    self.crew.start(vec![blast], qps, &self.link.groups, &[]).map_err(Stop::from)?;
                }
                Action::Frozen => self.gather_details(),
                Action::Probe(_) | Action::Blast => {}
            }
        }
        self.show_progress();
        Ok(())
    }

    /// Each rank asks the SA about its own port only, so that the queries grow linearly with the ranks.
    fn gather_details(&mut self) {
        let (snapshot, station) = (self.snapshots.close(self.before.clone()), self.station.clone());
        let (readiness, _, findings) = self.readiness();
        let manager = (self.options.rank == 0).then(|| self.sa.describe(self.group.mgid));
        self.details.spawn(async move {
            let (mut environment, sa) = (station.environment(), readiness.sa.status);
            let lid = station.local.port.lid.filter(|_| sa == SaStatus::Confirmed);
            let leaf = move || {
                let lid = lid?;
                Sa::open(&station.local, &station.setup.keys).and_then(|mut sa| sa.leaf_switch(lid)).ok()?
            };
            let (snapshot, leaf_lid) = tokio::join!(snapshot, unblock(leaf));
            if let Some(manager) = manager {
                environment.subnet_manager = manager.await;
            }
            RankDetails { environment, snapshot, leaf_lid, sa, findings }
        });
    }

    async fn wait(&mut self) -> std::result::Result<(), Halt> {
        let deadline = self.node.deadline().min(self.port_check.at);
        tokio::select! {
            stop = self.interrupt.next() => return Err(stop.into()),
            reset = self.membership.reset() => return Err(reset),
            packets = self.link.control.receive() => packets?.into_iter().for_each(|(from, packet)| self.hear(false, from, packet)),
            heard = self.listeners.next() => {
                let Heard { from, packet, .. } = heard?;
                self.hear(true, from, packet);
            }
            Some(Ok(details)) = self.details.join_next() => {
                self.node.offer(now(), serde_json::to_string(&details).unwrap_or_default());
            }
            () = self.crew.finished.notified() => {}
            () = self.sa.changed() => {}
            slept = self.timer.until(deadline) => slept.map_err(Stop::from)?,
        }
        // A flood of packets must not keep signals from being seen.
        tokio::task::coop::consume_budget().await;
        Ok(())
    }

    fn hear(&mut self, on_group: bool, from: Peer, packet: Packet) {
        match packet {
            Packet::Control(control) => self.node.hear(now(), on_group, from, control),
            Packet::OtherVersion { version, .. } if !self.findings.contains(&version_mismatch(version)) => {
                self.findings.push(version_mismatch(version));
            }
            _ => {}
        }
    }

    fn show_progress(&self) {
        let Some(coordinator) = self.node.coordinator() else { return };
        self.observer.progress(&|| {
            let ranks = units::plural(coordinator.waiting_for() as u64, "rank");
            match coordinator.stage() {
                Stage::Gather => format!("waiting for {ranks} to start"),
                Stage::Prove { .. } => format!("waiting for {ranks} to hear every sender"),
                Stage::Send { rank: Some(rank) } => format!("rank {rank} is sending"),
                Stage::Send { rank: None } => format!("{ranks} sending"),
                _ => format!("waiting for {ranks}"),
            }
        });
    }
}
