//! The event loop of `send`, `recv`, `settle` and `mesh`. It joins, feeds a [`Node`] with packets and events, and
//! carries out what that decides. The decisions are all in `protocol`.

mod control;
mod details;
mod link;
mod recovery;
mod senders;
mod trial_groups;

use std::{
    collections::{HashMap, VecDeque},
    future::pending,
    pin::{Pin, pin},
    time::Duration,
};

use details::Followed;
pub use link::Needs;
use link::{Link, Queues};
use recovery::{Fault, TurnError};
use senders::Senders;
use tokio::{sync::oneshot, task::JoinSet};
use trial_groups::TrialGroups;

use super::{
    Result, Stop,
    guard::Sentinel,
    listeners::Listeners,
    membership::Membership,
    process::Process,
    sa_watch::SaWatch,
    timer::{Ticker, Timer},
};
use crate::{
    datapath::{listen::Addresses, now},
    diagnosis::{Draft, Finding, accounts::BlastRecord, host, peers},
    model::{Group, GroupName, IncidentKind, Peer, congestion::Snapshot},
    protocol::{
        action::{Action, Event},
        credit::{Grant, SharedWindow},
        message::{Message, Order},
        node::Node,
        tally::{Lanes, Notice},
        wire::{Packet, RunId},
    },
    report::{Readiness, micros},
};

/// RoCE has no event for a lost link, so the port is asked.
const PORT_CHECK_GAP: Duration = Duration::from_millis(200);
/// A sender that is ready sooner than this spends no time on a QP that listens for other programs.
const SENTINEL_DELAY: Duration = Duration::from_millis(100);
const MAX_NOTES: usize = 16;

/// The result of work that ran beside the loop.
enum Finished {
    Prepared(RunId),
    Details(RunId, String),
    TrialJoin(RunId, Order, Result<Box<Membership>>),
}

pub struct Endpoint<'a, 'p> {
    pub node: Node,
    pub process: &'a mut Process<'p>,
    pub sa: SaWatch,
    /// What every report of this endpoint holds.
    pub findings: Vec<Finding>,
    /// What was heard of other peers, which may explain why the wanted ones never came.
    pub notes: Vec<Finding>,
    /// When the first join was answered.
    pub joined_at: Duration,
    /// Set at each `--interval`, until the line is shown.
    pub interval_due: bool,
    /// Around the blast of a source that follows nobody.
    pub own_snapshot: Option<oneshot::Receiver<Snapshot>>,
    join_took: Duration,
    group: Group,
    needs: Needs,
    /// Against the group's MTU, which only the SA tells.
    size_checked: bool,
    events: VecDeque<Event>,
    followed: HashMap<RunId, Followed>,
    background: JoinSet<Finished>,
    addresses: Addresses,
    timer: Timer,
    port_check: Ticker,
    interval: Option<Ticker>,
    /// The threads go before their queues, and those before the membership.
    senders: Senders,
    trials: HashMap<RunId, TrialGroups>,
    listeners: Option<Listeners>,
    /// While a source without listeners probes. `Some(None)` if the adapter had no room for it.
    sentinel: Option<Option<Sentinel>>,
    /// `None` after an outage that did not end.
    link: Option<Link>,
}

impl<'a, 'p> Endpoint<'a, 'p> {
    /// Makes the queues, then joins, so that the first probe follows the join event at once. `make_node` gets the
    /// time of each group's join, and the tallies if this end listens.
    pub async fn open(
        process: &'a mut Process<'p>,
        needs: Needs,
        make_node: impl FnOnce(&Process, Vec<Duration>, Option<Lanes>) -> Node,
    ) -> Result<Self> {
        let (station, addresses, mut findings) = (&mut process.station, Addresses::default(), Vec::new());
        needs.parameters.iter().try_for_each(|parameters| host::check_size(&station.local, parameters.size_bytes))?;
        let (queues, receiving) = Queues::open(station, &needs, true, &mut findings)?;
        let started =
            needs.listening.zip(receiving).map(|(role, queues)| Listeners::start(station, role, queues, &addresses));
        let (mut listeners, lanes) = started.transpose()?.unzip();
        let (mut sa, timer, name) =
            (SaWatch::open(station, needs.sa_patience)?, Timer::new()?, station.setup.groups[0]);

        let joining = Membership::join(station, &station.setup.groups, needs.send_only);
        let membership = process.interrupt.guard(joining).await?;
        let joined_at = match &mut listeners {
            Some(listeners) => listeners.follow(station, &membership)?,
            None => membership.groups.iter().map(|group| group.at).collect(),
        };
        let (group, last_join) = (membership.describe(station, name), membership.joined_at());
        sa.confirm(group.mgid, &station.local.port);
        if name.is_wildcard() {
            station.setup.groups[0] = GroupName::Mgid(group.mgid);
            process.observer.note(&format!("the SA chose a group; give the other side -M {}", group.mgid));
        }
        let endpoint = Self {
            join_took: last_join - membership.asked_at,
            link: Some(Link::new(station, queues, membership, &needs, &addresses)?),
            interval: station.setup.interval.map(|interval| Ticker::after(now(), interval)),
            node: make_node(process, joined_at, lanes),
            process,
            sa,
            findings,
            notes: Vec::new(),
            joined_at: last_join,
            interval_due: false,
            own_snapshot: None,
            group,
            needs,
            size_checked: false,
            events: VecDeque::new(),
            followed: HashMap::new(),
            background: JoinSet::new(),
            addresses,
            timer,
            port_check: Ticker::after(now(), PORT_CHECK_GAP),
            senders: Senders::default(),
            trials: HashMap::new(),
            listeners,
            sentinel: None,
        };
        endpoint.name_credit_qp();
        Ok(endpoint)
    }

    fn name_credit_qp(&self) {
        if let Some((window, link)) = self.node.window().zip(self.link.as_ref()) {
            window.lock().listen_on(link.credit_qpn);
        }
    }

    /// The first group, as the latest join resolved it.
    pub fn group(&self) -> &Group {
        &self.group
    }

    /// Adds the port, the group, the join and what the SA has said of them.
    pub fn describe_in(&self, draft: &mut Draft) {
        let (station, mut group) = (&self.process.station, self.group.clone());
        let (sa, findings) = self.sa.check(station, self.joined_at, &mut group);
        draft.report.readiness = Some(Readiness { join_us: micros(self.join_took), waited_us: None, sa });
        (draft.report.port, draft.report.group) = (Some(station.local.port.clone()), Some(group));
        draft.findings.extend(self.findings.iter().cloned().chain(findings));
    }

    /// Messages to each group so far, while this end blasts.
    pub fn sent(&self) -> Option<u64> {
        self.senders.sent()
    }

    pub fn blast_record(&self) -> Option<BlastRecord> {
        self.senders.record(self.node.incidents())
    }

    pub fn note(&mut self, finding: Finding) {
        if self.notes.len() < MAX_NOTES && !self.notes.contains(&finding) {
            self.process.observer.note(&finding.message);
            self.notes.push(finding);
        }
    }

    /// Turns the loop until the node has news, or with `None` until `is_over`, which is asked at every turn.
    pub async fn next(&mut self, mut is_over: impl FnMut(&mut Self) -> bool) -> Result<Option<Event>> {
        loop {
            let acted = self.act();
            self.outlive(acted).await?;
            if !self.events.is_empty() || is_over(self) {
                return Ok(self.events.pop_front());
            }
            let waited = self.wait(pin!(pending::<()>())).await;
            self.outlive(waited.map(drop)).await?;
        }
    }

    /// Turns the loop while `work` runs. News is kept for [`Self::next`].
    pub async fn during<T>(&mut self, work: impl Future<Output = T>) -> Result<T> {
        let mut work = pin!(work);
        loop {
            let acted = self.act();
            self.outlive(acted).await?;
            match self.wait(work.as_mut()).await {
                Ok(Some(result)) => return Ok(result),
                waited => self.outlive(waited.map(drop)).await?,
            }
        }
    }

    /// Ends this process's part early, and returns the news that is left.
    pub fn stop(&mut self) -> VecDeque<Event> {
        self.node.stop(now());
        // The port may be what failed.
        let _ = self.act();
        std::mem::take(&mut self.events)
    }

    /// Lets the node act on the time and on what it has heard. An action that fails does not drop the others.
    fn act(&mut self) -> std::result::Result<(), TurnError> {
        let listing = self.sa.listing();
        if let Some(parameters) = self.needs.parameters.as_ref().filter(|_| listing.own_port && !self.size_checked) {
            self.size_checked = true;
            self.sa.check_size(parameters.size_bytes)?;
        }
        let mut result = self.check_blast();
        self.node.set_listing(listing);
        self.keep_watch();
        self.node.tick(now());
        // It would hear the whole blast.
        self.sentinel.take_if(|_| !self.node.must_keep_watch());
        while let Some(action) = self.node.next_action() {
            result = result.and(self.carry_out(action));
        }
        self.interval_due |= self.interval.as_mut().is_some_and(|ticker| ticker.is_due(now()));
        if self.port_check.is_due(now()) {
            self.pin_snapshots();
            if !self.process.station.adapter.port_state()?.active {
                return Err(Fault::of(IncidentKind::PortDown));
            }
        }
        result
    }

    fn keep_watch(&mut self) {
        let is_due =
            self.node.must_keep_watch() && self.listeners.is_none() && now() >= self.joined_at + SENTINEL_DELAY;
        let Some(link) = self.link.as_ref().filter(|_| is_due) else { return };
        if let Some(sentinel) =
            self.sentinel.get_or_insert_with(|| Sentinel::start(&self.process.station, &link.membership).ok())
        {
            self.node.hear_others(now(), sentinel.heard());
        }
    }

    fn carry_out(&mut self, action: Action) -> std::result::Result<(), TurnError> {
        match (action, &mut self.link) {
            (Action::Probe(run, probe), Some(link)) => link.probe(run, probe)?,
            (Action::Multicast(run, message), Some(link)) => link.control.multicast(&link.groups[0], run, message)?,
            (Action::Unicast(peer, run, message), Some(link)) => link.control.unicast(peer, run, message)?,
            (Action::Resize(depth), Some(link)) => {
                if let Some(listeners) = &mut self.listeners {
                    listeners.resize(&self.process.station, &link.membership, depth)?;
                }
            }
            (Action::ShareMembership, Some(link)) => {
                // Later joins are full ones.
                if self.group.mlid.is_some() && std::mem::take(&mut self.needs.send_only) {
                    link.membership.hold_full(&self.process.station)?;
                }
            }
            (Action::ShareMembership, None) => {}
            (Action::Probe(..) | Action::Multicast(..) | Action::Unicast(..) | Action::Resize(_), None) => {}
            (Action::TrialProbe(run, probe), _) => self.send_trial_probe(run, probe)?,
            (Action::Obey(run, order), _) => self.obey(run, order),
            (Action::AskSa(port), _) => self.sa.confirm(self.group.mgid, &port),
            (Action::StartBlast { run, receivers, window }, _) => self.start_blast(run, receivers, window)?,
            (Action::WakeLanes, _) => self.listeners.iter().for_each(Listeners::wake),
            (Action::StopBlast, _) => self.end_blast()?,
            (Action::Opened(run), _) => drop(self.followed.insert(run, Followed::new(&self.process.snapshots))),
            (Action::Welcomed(run, terms), _) => self.prepare(run, terms.snapshot),
            (Action::Frozen(run, first_arrival), _) => self.gather_details(run, first_arrival),
            (Action::Forget(run), _) => drop(self.forget(run)),
            (Action::Tell(event), _) => self.events.push_back(event),
        }
        Ok(())
    }

    fn start_blast(&mut self, run: RunId, receivers: usize, window: Option<SharedWindow>) -> Result<()> {
        let Some(parameters) = &self.needs.parameters else { return Ok(()) };
        self.senders.prepare(run, parameters, receivers, window);
        if self.node.follower.is_none() {
            self.followed.insert(run, Followed::new(&self.process.snapshots));
            self.interval = self.process.station.setup.interval.map(|interval| Ticker::after(now(), interval));
            self.interval_due = false;
        }
        self.followed.values_mut().for_each(|followed| followed.pin(&self.process.snapshots, Some(now())));
        self.resume_blast()
    }

    fn resume_blast(&mut self) -> Result<()> {
        let cpus = &self.process.station.setup.cpus;
        Ok(self.link.as_mut().map_or(Ok(()), |link| self.senders.start(link, cpus))?)
    }

    fn check_blast(&mut self) -> std::result::Result<(), TurnError> {
        if self.senders.is_done() {
            self.senders.stop(self.link.as_mut())?;
            self.end_blast()?;
        }
        Ok(())
    }

    fn end_blast(&mut self) -> std::result::Result<(), TurnError> {
        let stopped = self.senders.stop(self.link.as_mut());
        if let Some(totals) = self.senders.finish() {
            self.node.blast_ended(now(), totals);
            if self.node.follower.is_none() {
                let before = self.followed.drain().find_map(|(_, followed)| followed.before);
                self.own_snapshot = Some(self.process.snapshots.close(before));
            }
        }
        Ok(stopped?)
    }

    /// Waits for a packet, a deadline or other news.
    async fn wait<T>(&mut self, work: Pin<&mut impl Future<Output = T>>) -> std::result::Result<Option<T>, TurnError> {
        let link = self.link.as_mut().ok_or(Fault::of(IncidentKind::PortDown))?;
        let interval_at = self.interval.as_ref().map_or(Duration::MAX, |ticker| ticker.at);
        let deadline = self.node.deadline().min(self.port_check.at).min(interval_at);
        let forwarded = async {
            match &mut self.listeners {
                Some(listeners) => listeners.next().await,
                None => pending().await,
            }
        };
        tokio::select! {
            biased;
            stop = self.process.interrupt.next() => return Err(stop.into()),
            result = work => return Ok(Some(result)),
            reset = link.membership.reset() => return Err(reset.map_or_else(Into::into, |()| Fault::of(IncidentKind::MembershipReset))),
            Some(Ok(finished)) = self.background.join_next() => self.take(finished),
            packets = link.control.receive() => {
                packets?.into_iter().try_for_each(|(from, packet)| self.hear(None, from, packet))?;
            }
            notices = forwarded => notices?.into_iter().try_for_each(|(lane, notice)| self.hear_on_group(lane, notice))?,
            () = self.senders.news() => {}
            () = self.sa.changed() => {}
            slept = self.timer.until(deadline) => slept.map_err(Stop::from)?,
        }
        // A flood of packets must not keep signals from being seen.
        tokio::task::coop::consume_budget().await;
        Ok(None)
    }

    fn take(&mut self, finished: Finished) {
        match finished {
            Finished::Prepared(run) => self.node.prepared(run),
            Finished::Details(run, details) => self.node.offer(now(), run, details),
            Finished::TrialJoin(run, order, joined) => self.trial_joined(run, order, joined),
        }
    }

    fn hear_on_group(&mut self, lane: usize, notice: Notice) -> std::result::Result<(), TurnError> {
        match (notice, &mut self.link) {
            (Notice::Packet { from, packet }, _) => self.hear(Some(lane), from, packet),
            // The receive loop had no way to that source.
            (Notice::EchoWanted { from, .. }, Some(link)) => Ok(link.control.resolve(from).map(drop)?),
            (Notice::Grant(Grant { run, to: Some(to), credit }), Some(link)) => {
                Ok(link.control.unicast(to, run, Message::Credit(credit))?)
            }
            (Notice::Grant(Grant { run, to: None, credit }), _) => {
                self.node.relay(run, credit);
                Ok(())
            }
            (Notice::EchoWanted { .. } | Notice::Grant(_), None) => Ok(()),
        }
    }

    fn hear(&mut self, lane: Option<usize>, from: Peer, packet: Packet) -> std::result::Result<(), TurnError> {
        let Some(link) = &mut self.link else { return Ok(()) };
        match packet {
            Packet::Control(control) => {
                // A rank takes no proof from a source until it could echo that source's first message.
                let is_proof = matches!(&control.message, Message::Probe(probe) if probe.proof.is_some());
                if !(is_proof && self.needs.answers_every_source) || link.control.resolve(from)? {
                    self.node.hear(now(), lane, from, control);
                }
            }
            Packet::OtherVersion { version, reply_to } => {
                // A few answers are enough, and a peer probes a thousand times a second.
                if let Some(qpn) = reply_to.filter(|_| lane == Some(0) && fastrand::u8(..16) == 0) {
                    link.control.tell_version(Peer { qpn, ..from })?;
                }
                self.note(peers::version_mismatch(version));
            }
            Packet::Data(_) | Packet::Foreign => {}
        }
        Ok(())
    }
}
