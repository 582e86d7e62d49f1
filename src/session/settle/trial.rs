//! One trial: the joins in their order, the probes, the leave.

use std::time::Duration;

use super::{Options, switch_watch::SwitchWatch};
use crate::{
    datapath::now,
    diagnosis::{Finding, settle},
    model::{GroupName, JoinOrder, Port},
    protocol::{
        message::{Message, ReceiverId},
        prober::Prober,
        trial::{Order, Seat, Step, TrialProbe},
    },
    rdma::Destination,
    report::{
        micros,
        settle::{SwitchTime, Trial, TrialOutcome},
    },
    session::{
        Result, Stop,
        membership::{Halt, Membership},
        sa_watch::SaWatch,
        send::driver::Driver,
    },
};

/// Lets the fabric finish with one join before the next, and shows what the last one disturbs.
const REST: Duration = Duration::from_millis(50);
/// Traffic has stopped once a hundred probes in a row have not come.
const QUIET: Duration = Duration::from_millis(100);
/// A switch that floods multicast never stops, and should not cost each trial its whole timeout.
const LEAVE_PATIENCE: Duration = Duration::from_secs(5);
/// How long the SA, the switches and the receivers get to answer once the outcome is known.
const LAST_WORD: Duration = Duration::from_secs(1);

/// What all trials share.
pub struct Bench<'a> {
    pub options: &'a Options,
    pub receivers: Vec<(ReceiverId, Port)>,
    pub asks_sa: bool,
    pub switches: Option<SwitchWatch>,
}

struct Probing {
    membership: Membership,
    group: Destination,
    schedule: Prober,
    sequence: u32,
}

/// Why a trial ends before its leave.
enum Cut {
    TimedOut,
    Refused(Finding),
    Stop(Stop),
}

impl From<Stop> for Cut {
    fn from(stop: Stop) -> Self {
        Self::Stop(stop)
    }
}

struct Conductor<'a, 'b> {
    driver: &'a mut Driver<'b>,
    bench: &'a Bench<'a>,
    number: u32,
    group: GroupName,
    seats: Vec<Seat>,
    probing: Option<Probing>,
    rng: fastrand::Rng,
}

/// Makes trial `number` in `group`. A refused join adds its finding to the driver's.
pub async fn run(driver: &mut Driver<'_>, bench: &Bench<'_>, number: u32, group: GroupName) -> Result<Trial> {
    let seats = bench.receivers.iter().map(|(id, _)| Seat::new(*id)).collect();
    let mut conductor = Conductor { driver, bench, number, group, seats, probing: None, rng: fastrand::Rng::new() };
    let mut trial = Trial::default();
    trial.outcome = match conductor.measure(&mut trial).await {
        Ok(()) => TrialOutcome::Delivered,
        Err(Cut::TimedOut) => TrialOutcome::TimedOut,
        Err(Cut::Refused(finding)) => {
            conductor.driver.findings.push(finding);
            TrialOutcome::Refused
        }
        Err(Cut::Stop(stop)) => return Err(stop),
    };
    let unreached = conductor.seats.iter().zip(&bench.receivers).filter(|(seat, _)| seat.heard().is_none());
    trial.unreached = unreached.map(|(_, (_, port))| port.clone()).collect();
    conductor.probing = None;
    // A receiver that misses this leaves at its next order, or at the end of the run.
    conductor.give(Step::Detach, |_| true);
    conductor.until(LAST_WORD, |seats| seats.iter().all(Seat::is_detached)).await?;
    Ok(trial)
}

impl Conductor<'_, '_> {
    async fn measure(&mut self, trial: &mut Trial) -> std::result::Result<(), Cut> {
        let (bench, timeout) = (self.bench, self.bench.options.trial_timeout);
        let mut sa =
            bench.asks_sa.then(|| SaWatch::open(self.driver.station, timeout)).transpose().map_err(Stop::from)?;
        let last_ports = self.join_in_order().await?;
        let Some(own) = self.probing.as_ref().map(|probing| &probing.membership) else { return Err(Cut::TimedOut) };
        let (route, own_join) = (own.first_route(), (own.joined_at(), own.joined_at() - own.asked_at));
        (trial.mgid, trial.mlid) = (Some(route.gid()), self.driver.station.local.port.lid.map(|_| route.lid()));
        for (sa, port) in sa.iter_mut().zip([last_ports]) {
            port.iter().for_each(|port| sa.confirm(route.gid(), port.gid, port.to_string()));
        }
        let ports = bench.receivers.iter().map(|(_, port)| port.clone()).collect();
        let watching = bench.switches.as_ref().map(|switches| switches.start(route.lid(), ports));

        let delivered = self.until(timeout, |seats| seats.iter().all(|seat| seat.heard().is_some())).await?;
        self.until(REST, |_| false).await?;
        let is_answered = || {
            sa.as_ref().is_none_or(SaWatch::is_settled)
                && watching.as_ref().is_none_or(|watching| watching.sightings.is_finished())
        };
        self.until(LAST_WORD, |_| !delivered || is_answered()).await?;
        let mut sightings = Vec::new();
        if let Some(mut watching) = watching {
            watching.stop();
            sightings = self.during(&mut watching.sightings).await?.unwrap_or_default();
        }
        if delivered {
            trial.leave_us = self.leave(timeout.min(LEAVE_PATIENCE)).await?;
        }

        // The probes place a receiver's join best, since a state may wait before it is read.
        let join_of = |seat: &Seat| {
            let at = seat.heard().map(|heard| own_join.0 + heard.joined).or(seat.joined_at)?;
            Some((at, seat.join()?.as_ref().ok()?.took))
        };
        let later = |last: (Duration, Duration), join: (Duration, Duration)| if join.0 > last.0 { join } else { last };
        let (zero, took) = self.seats.iter().filter_map(join_of).fold(own_join, later);
        let since = |time: Duration| micros(time.saturating_sub(zero));
        trial.join_us = Some(micros(took));
        trial.sa_visible_us = sa.and_then(|sa| sa.all_confirmed_at()).map(since);
        let timed = sightings.into_iter().map(|seen| SwitchTime {
            switch: seen.switch,
            programmed_us: seen.open_at.map(since),
            programmed_min_us: since(seen.closed_at),
        });
        trial.switches = timed.collect();
        trial.programmed_us = trial
            .switches
            .iter()
            .map(|switch| switch.programmed_us)
            .reduce(|one, other| Some(one?.max(other?)))
            .flatten();
        let heard = || self.seats.iter().filter_map(Seat::heard);
        trial.probes_lost_later = heard().map(|heard| u64::from(heard.missed)).sum();
        if !delivered {
            return Err(Cut::TimedOut);
        }
        trial.first_delivery_us = heard().map(|heard| since(own_join.0 + heard.first.max)).max();
        trial.first_delivery_min_us = heard().map(|heard| since(own_join.0 + heard.first.min)).max();
        Ok(())
    }

    /// Returns the ports that joined last.
    async fn join_in_order(&mut self) -> std::result::Result<Vec<Port>, Cut> {
        let (own, receivers) = (self.driver.station.local.port.clone(), &self.bench.receivers);
        let ports = || receivers.iter().map(|(_, port)| port.clone());
        match self.bench.options.order {
            JoinOrder::SenderLast => {
                self.join_receivers(|_| true).await?;
                self.until(REST, |_| false).await?;
                self.join_sender().await?;
                Ok(vec![own])
            }
            JoinOrder::ReceiverLast => {
                self.join_sender().await?;
                self.until(REST, |_| false).await?;
                self.join_receivers(|_| true).await?;
                Ok(ports().collect())
            }
            JoinOrder::Together => {
                self.give(Step::Join, |_| true);
                self.turn(&mut Duration::MAX.clone()).map_err(|halt| self.driver.stop_for(halt))?;
                self.join_sender().await?;
                self.await_joins(|_| true).await?;
                Ok(ports().chain([own]).collect())
            }
            JoinOrder::Traffic => {
                let newcomer = self.number as usize % receivers.len();
                self.join_sender().await?;
                self.join_receivers(|index| index != newcomer).await?;
                let flows =
                    |seats: &[Seat]| (0..).zip(seats).all(|(index, seat)| index == newcomer || seat.heard().is_some());
                self.until(self.bench.options.trial_timeout, flows).await?.then_some(()).ok_or(Cut::TimedOut)?;
                self.until(REST, |_| false).await?;
                self.join_receivers(|index| index == newcomer).await?;
                Ok(vec![receivers[newcomer].1.clone()])
            }
        }
    }

    async fn join_sender(&mut self) -> std::result::Result<(), Cut> {
        let (station, groups) = (self.driver.station.clone(), [self.group]);
        let membership = match self.during(Membership::join(&station, &groups, self.bench.options.send_only)).await? {
            Err(Stop::Found(finding)) => return Err(Cut::Refused(finding)),
            joined => joined?,
        };
        let group = Destination::new(&station.adapter, membership.first_route()).map_err(Stop::from)?;
        self.probing = Some(Probing { membership, group, schedule: Prober::new(now(), 1), sequence: 0 });
        Ok(self.turn(&mut Duration::MAX.clone()).map_err(|halt| self.driver.stop_for(halt))?)
    }

    async fn join_receivers(&mut self, chosen: impl Fn(usize) -> bool) -> std::result::Result<(), Cut> {
        self.give(Step::Join, &chosen);
        self.await_joins(chosen).await
    }

    async fn await_joins(&mut self, chosen: impl Fn(usize) -> bool) -> std::result::Result<(), Cut> {
        let answered = |seats: &[Seat]| (0..).zip(seats).all(|(index, seat)| !chosen(index) || seat.join().is_some());
        let in_time = self.until(self.bench.options.trial_timeout, answered).await?;
        let refusal = self
            .seats
            .iter()
            .zip(&self.bench.receivers)
            .find_map(|(seat, (_, port))| Some((port, seat.join()?.as_ref().err()?)));
        if let Some((port, reason)) = refusal {
            return Err(Cut::Refused(settle::receiver_refused(port, reason)));
        }
        in_time.then_some(()).ok_or(Cut::TimedOut)
    }

    async fn leave(&mut self, patience: Duration) -> Result<Option<u64>> {
        let stopped_after = |seat: &Seat| {
            seat.heard()?.after_leave.filter(|&(_, quiet)| quiet >= QUIET).map(|(flowed, _)| micros(flowed))
        };
        let slowest =
            |seats: &[Seat]| seats.iter().try_fold(0, |slowest, seat| Some(stopped_after(seat)?.max(slowest)));
        self.give(Step::Leave, |_| true);
        self.probing.iter_mut().for_each(|probing| probing.schedule.hurry(now()));
        self.until(patience + QUIET, |seats| slowest(seats).is_some()).await?;
        Ok(slowest(&self.seats))
    }

    fn give(&mut self, step: Step, chosen: impl Fn(usize) -> bool) {
        let order = Order { trial: self.number, step, group: self.group };
        (0..).zip(&mut self.seats).filter(|(index, _)| chosen(*index)).for_each(|(_, seat)| seat.give(now(), order));
    }

    /// Takes the states that have come, and sends the probe and the orders that are due.
    fn turn(&mut self, wake_at: &mut Duration) -> std::result::Result<(), Halt> {
        let driver = &mut *self.driver;
        for (time, state) in driver.trial_states.drain(..) {
            if let Some(seat) = self.seats.iter_mut().find(|seat| seat.receiver == state.receiver) {
                seat.hear(time, state);
            }
        }
        let Some((link, _)) = &mut driver.joined else { return Ok(()) };
        if let Some(Probing { membership, group, schedule, sequence }) = &mut self.probing {
            if self.seats.iter().any(Seat::is_joining) {
                schedule.stay_fastest(now());
            }
            if let Some((_, age, previous_age)) = schedule.due(now(), |_| membership.joined_at()) {
                let probe = TrialProbe { trial: self.number, sequence: *sequence, age, previous_age };
                *sequence += u32::from(
                    link.data[0].sends.send(group, link.control.encode(driver.run, Message::TrialProbe(probe), 0))?,
                );
            }
            *wake_at = schedule.at.min(*wake_at);
        }
        for seat in &mut self.seats {
            let member = driver.machine.roster().member(seat.receiver);
            if let Some((order, member)) = seat.due(now(), &mut self.rng).zip(member) {
                link.control.unicast(member.address, driver.run, Message::Order(order))?;
            }
            *wake_at = seat.deadline().min(*wake_at);
        }
        Ok(())
    }

    /// Returns whether `done` came to hold within `patience`.
    async fn until(&mut self, patience: Duration, done: impl Fn(&[Seat]) -> bool) -> Result<bool> {
        let give_up_at = now().saturating_add(patience);
        loop {
            let mut wake_at = give_up_at;
            self.turn(&mut wake_at).and_then(|()| self.driver.act()).map_err(|halt| self.driver.stop_for(halt))?;
            super::check_receivers(self.driver, self.seats.len())?;
            if done(&self.seats) || now() >= give_up_at {
                return Ok(done(&self.seats));
            }
            self.driver.wait(wake_at).await.map_err(|halt| self.driver.stop_for(halt))?;
        }
    }

    /// Keeps the trial going while `work` runs.
    async fn during<T>(&mut self, work: impl Future<Output = T>) -> Result<T> {
        tokio::select! {
            biased;
            result = work => Ok(result),
            Err(stop) = self.until(Duration::MAX, |_| false) => Err(stop),
        }
    }
}
