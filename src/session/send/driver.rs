//! The event loop of one run: it feeds the sender's state machine and carries out what that decides.

use std::{pin::pin, time::Duration};

use super::{
    Options,
    crew::Crew,
    link::{Link, Queues},
};
use crate::{
    datapath::now,
    diagnosis::{
        Finding,
        peers::{self, version_mismatch},
    },
    model::{IncidentKind, Standing},
    protocol::{
        MAX_RECEIVERS,
        message::Message,
        sender::{Action, Sender},
        trial::TrialState,
        wire::{Packet, RunId},
    },
    session::{
        Observer, Result, Stop,
        interrupt::Interrupt,
        membership::{self, Halt, Membership, PORT_CHECK_GAP, Upset},
        sa_watch::SaWatch,
        station::Station,
        timer::{Ticker, Timer},
    },
};

pub struct Driver<'a> {
    pub station: &'a mut Station,
    pub options: &'a Options,
    pub observer: &'a dyn Observer,
    pub interrupt: &'a mut Interrupt,
    pub run: RunId,
    pub machine: Sender,
    pub sa: SaWatch,
    pub crew: Crew,
    /// `None` after an outage that did not end. The queues go before the membership.
    pub joined: Option<(Link, Membership)>,
    pub findings: Vec<Finding>,
    /// Each with the time that it came, until the trial takes it.
    pub trial_states: Vec<(Duration, TrialState)>,
    pub timer: Timer,
    pub port_check: Ticker,
}

impl Driver<'_> {
    /// When the join was asked for, and when it was answered.
    pub fn join_times(&self) -> (Duration, Duration) {
        self.joined.as_ref().map(|(_, membership)| (membership.asked_at, membership.joined_at())).unwrap_or_default()
    }

    /// Lets the state machine act on the time and on what it has heard.
    pub fn act(&mut self) -> std::result::Result<(), Halt> {
        let time = now();
        if self.port_check.is_due(time) && !self.station.adapter.port_state()?.active {
            return Err(Upset::of(IncidentKind::PortDown));
        }
        self.machine.tick(now());
        let Some((link, membership)) = &mut self.joined else { return Ok(()) };
        while let Some(action) = self.machine.next_action() {
            match action {
                Action::Probe(probe) => link.probe(self.run, probe, self.options.parameters.size_bytes)?,
                Action::Multicast(message) => link.control.multicast(&link.groups[0], self.run, message)?,
                Action::Unicast(peer, message) => link.control.unicast(peer, self.run, message)?,
                Action::Heard(index) => {
                    let member = &self.machine.roster().members()[index];
                    let port = &member.identity.port;
                    match member.standing {
                        Standing::Gated => {
                            self.sa.confirm(membership.first_route().gid(), port.gid, port.to_string());
                        }
                        Standing::Local => {
                            let Some(finding) = peers::not_gated(port, member.standing) else { continue };
                            self.observer.note(&format!("{}. {}", finding.message, finding.advice));
                            self.findings.push(finding);
                        }
                        _ => {}
                    }
                }
            }
        }
        Ok(())
    }

    /// Waits for a packet, a deadline or other news.
    pub async fn wait(&mut self, until: Duration) -> std::result::Result<(), Halt> {
        let Some((link, membership)) = &mut self.joined else {
            return Err(Upset::of(IncidentKind::PortDown));
        };
        let deadline = self.machine.deadline().min(self.port_check.at).min(until);
        let packets = tokio::select! {
            biased;
            stop = self.interrupt.next() => return Err(stop.into()),
            reset = membership.reset() => return Err(reset),
            packets = link.control.receive() => packets?,
            () = self.crew.finished.notified() => return Ok(()),
            () = self.sa.changed() => return Ok(()),
            slept = self.timer.until(deadline) => return slept.map_err(|error| Stop::from(error).into()),
        };
        let time = now();
        for (from, packet) in packets {
            match packet {
                Packet::Control(control) if control.run == self.run => match control.message {
                    Message::TrialState(state) if self.trial_states.len() < MAX_RECEIVERS => {
                        self.trial_states.push((time, state))
                    }
                    message => self.machine.hear(time, from, message),
                },
                Packet::OtherVersion { version, .. } if !self.findings.contains(&version_mismatch(version)) => {
                    self.observer.note(&version_mismatch(version).message);
                    self.findings.push(version_mismatch(version));
                }
                _ => {}
            }
        }
        // A flood of packets must not keep signals from being seen.
        tokio::task::coop::consume_budget().await;
        Ok(())
    }

    /// Turns the loop until `check` has an answer. `check` may name a time at which it wants to be asked again.
    pub async fn turn_until<T>(
        &mut self,
        mut check: impl FnMut(&mut Self, &mut Duration) -> Option<T>,
    ) -> std::result::Result<T, Halt> {
        loop {
            self.act()?;
            let mut until = Duration::MAX;
            if let Some(answer) = check(self, &mut until) {
                return Ok(answer);
            }
            self.wait(until).await?;
        }
    }

    /// Keeps answering the receivers while `work` runs.
    pub async fn meanwhile<T>(&mut self, work: impl Future<Output = T>) -> std::result::Result<T, Halt> {
        let mut work = pin!(work);
        tokio::select! {
            result = &mut work => Ok(result),
            halt = self.turn_until(|_, _| None) => halt,
        }
    }

    pub fn stop_for(&self, halt: Halt) -> Stop {
        halt.into_stop(self.station)
    }

    /// Builds the queues and joins again, within `patience`.
    pub async fn rejoin(&mut self, patience: Duration) -> Result<()> {
        self.joined = None;
        let (options, findings) = (self.options, &mut self.findings);
        let rebuild = |station: &Station, membership: &Membership| {
            let queues =
                Queues::open(station, &options.parameters, options.wanted.count(), options.block_loopback, findings)?;
            Link::new(station, queues, membership, options.parameters.tos)
        };
        let rejoined = membership::rejoin(self.station, options.parameters.send_only, patience, rebuild);
        let (membership, link) = self.interrupt.guard(rejoined).await?;
        self.joined = Some((link, membership));
        self.port_check = Ticker::after(now(), PORT_CHECK_GAP);
        Ok(())
    }
}
