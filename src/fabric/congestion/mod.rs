//! A port's congestion and drop counters around a run.

mod agent;
pub mod query;
mod sample;
mod sysfs;
#[cfg(test)]
mod tests;

use std::{
    thread,
    time::{Duration, Instant},
};

use agent::Agent;
use sample::{PortReading, ReadStatuses};
use sysfs::Sysfs;

use super::{Keys, membership::Sa};
use crate::{
    diagnosis::sa::SaError,
    mad::{Client, MadStatus},
    model::{
        LinkLayer, LocalPort,
        congestion::{ReadStatus, Readings, SWITCH_PORT, Snapshot, SwitchPort},
        counters,
        path::Switch,
    },
};

/// Settings seldom change, so a receiver that waits reads them only this often.
const SETTINGS_LIFESPAN: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Scope {
    None,
    #[default]
    Port,
    /// The port, and the InfiniBand switch port that faces it.
    Switch,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Options {
    pub scope: Scope,
    /// Reading the congestion log may clear it for the fabric's own monitoring.
    pub read_log: bool,
    pub keys: Keys,
}

/// The state at one moment, to be given back to [`Monitor::close`].
#[derive(Clone, Debug)]
pub struct Reading {
    at: Instant,
    port: PortReading,
    switch: PortReading,
}

struct FacingPort {
    switch: Switch,
    port: u8,
    agent: Agent,
}

pub struct Monitor {
    options: Options,
    /// `None` when nothing is to be read.
    sysfs: Option<Sysfs>,
    /// The port's own management agents, on InfiniBand with access to umad.
    agent: Option<Agent>,
    facing: Option<FacingPort>,
    /// What could not be set up.
    missing: ReadStatuses,
    /// The last reading that included the settings.
    settings: Option<Reading>,
}

impl Monitor {
    /// Never fails: what cannot be read shows as an outcome in the snapshot.
    pub fn open(local: &LocalPort, options: Options) -> Self {
        Self::over(local, &options, || connect(local))
    }

    /// Reads more or less from now on. What each node has refused is remembered, so no key is tried again.
    pub fn adjust(&mut self, local: &LocalPort, options: Options) {
        self.prepare(local, &options, || connect(local));
    }

    fn over(local: &LocalPort, options: &Options, connect: impl FnMut() -> Result<Client, SaError>) -> Self {
        let (idle, missing) = (Options::default(), ReadStatuses::new());
        let mut monitor = Self { options: idle, sysfs: None, agent: None, facing: None, missing, settings: None };
        monitor.prepare(local, options, connect);
        monitor
    }

    fn prepare(&mut self, local: &LocalPort, options: &Options, mut connect: impl FnMut() -> Result<Client, SaError>) {
        (self.options, self.settings) = (options.clone(), None);
        self.missing.clear();
        self.sysfs = (options.scope != Scope::None).then(|| Sysfs::new(local));
        let infiniband = local.port.link_layer == LinkLayer::Infiniband;
        if self.sysfs.is_some() && infiniband && self.agent.is_none() {
            match connect().and_then(|client| Agent::of_own_port(client, local, options.keys.cc)) {
                Ok(agent) => self.agent = Some(agent),
                Err(error) => self.missing.extend(agent::attributes(false).map(|name| (name, outcome_of(&error)))),
            }
        }
        if options.scope == Scope::Switch {
            let found = match self.facing.take() {
                None if infiniband => connect().and_then(|client| facing(client, local, options)),
                known => Ok(known),
            };
            let outcome = |found: &Option<_>| if found.is_some() { ReadStatus::Read } else { ReadStatus::Unsupported };
            self.missing.insert(SWITCH_PORT, found.as_ref().map_or_else(outcome_of, outcome));
            self.facing = found.ok().flatten();
        }
    }

    /// Reads the counters. Once the first call has learnt what each node has, it sends two MADs to each.
    pub fn read(&mut self) -> Reading {
        let fresh = self.settings.take().filter(|settings| settings.at.elapsed() < SETTINGS_LIFESPAN);
        let mut reading = self.read_all(fresh.is_none(), false);
        if let Some(fresh) = &fresh {
            reading.port.settings.clone_from(&fresh.port.settings);
            reading.switch.settings.clone_from(&fresh.switch.settings);
        }
        self.settings = fresh.or_else(|| Some(reading.clone()));
        reading
    }

    /// Reads everything again, and compares. Call it after the last packet; the monitor can be used again.
    pub fn close(&mut self, before: &Reading) -> Snapshot {
        if let Some(sysfs) = &self.sysfs {
            thread::sleep(sysfs.cache_time());
        }
        let after = self.read_all(true, self.options.read_log);
        let mut readings = after.port.since(&before.port);
        readings.attributes.extend(self.missing.iter().map(|(&name, &outcome)| (name.into(), outcome)));
        let switch_port =
            self.facing.as_ref().filter(|_| self.options.scope == Scope::Switch).map(|facing| SwitchPort {
                switch: facing.switch.clone(),
                port: facing.port,
                readings: after.switch.since(&before.switch),
            });
        let (status, congestion_control) =
            if self.sysfs.is_some() { statuses(&readings) } else { (ReadStatus::Skipped, ReadStatus::Skipped) };
        let interval_us = (!readings.counters.is_empty()).then(|| (after.at - before.at).as_micros() as u64);
        self.settings = Some(after);
        Snapshot { status, congestion_control, interval_us, readings, switch_port }
    }

    /// The port and the switch are asked at once, so that two silent nodes cost one timeout.
    fn read_all(&mut self, settings: bool, log: bool) -> Reading {
        // An SM that gave the port another LID may have given the switch's to some other node.
        if self.agent.as_mut().is_some_and(Agent::follow_own_lid) && self.facing.take().is_some() {
            self.missing.insert(SWITCH_PORT, ReadStatus::Failed);
        }
        let wanted = self.options.scope;
        thread::scope(|scope| {
            let facing = self.facing.as_mut().filter(|_| wanted == Scope::Switch);
            let switch = facing.map(|facing| scope.spawn(move || facing.agent.read(settings, log)));
            let agent = self.agent.as_mut().filter(|_| wanted != Scope::None);
            let mut port = agent.map(|agent| agent.read(settings, log)).unwrap_or_default();
            if let Some(sysfs) = &self.sysfs {
                sysfs.read_into(&mut port, settings);
            }
            let switch = switch.map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
            Reading { at: Instant::now(), port, switch: switch.unwrap_or_default() }
        })
    }
}

fn connect(local: &LocalPort) -> Result<Client, SaError> {
    Client::open(&local.port.device, local.port.port).map_err(SaError::from_io)
}

/// Finds the switch port through the SA, which needs neither SMPs nor a key. `None` when the cable ends at a host.
fn facing(client: Client, local: &LocalPort, options: &Options) -> Result<Option<FacingPort>, SaError> {
    let hidden = || SaError::Refused(MadStatus::SA_DENIED);
    let mut sa = Sa::over(client, local, &options.keys)?;
    let link = sa.link()?.ok_or_else(hidden)?;
    let node = sa.node(link.to_lid)?.ok_or_else(hidden)?;
    if !node.info.is_switch {
        return Ok(None);
    }
    let agent = Agent::of_switch(sa.into_client(), local, link, node.info.port_guid, options.keys.cc)?;
    let switch = Switch { lid: link.to_lid, guid: node.info.node_guid, description: node.description };
    Ok(Some(FacingPort { switch, port: link.to_port, agent }))
}

fn outcome_of(error: &SaError) -> ReadStatus {
    match error {
        SaError::NoAccess | SaError::Refused(MadStatus::SA_DENIED) => ReadStatus::Denied,
        SaError::Silent(_) | SaError::Busy | SaError::NoSubnetManager => ReadStatus::TimedOut,
        SaError::NoDevice(_) => ReadStatus::Unsupported,
        _ => ReadStatus::Failed,
    }
}

/// The outcome for the port as a whole, and for congestion control. Without a reading, it is the most telling failure.
fn statuses(readings: &Readings) -> (ReadStatus, ReadStatus) {
    let summary = |read: bool, concerns: &dyn Fn(&str) -> bool| {
        let outcomes = readings.attributes.iter().filter(|(name, _)| concerns(name)).map(|(_, &outcome)| outcome);
        let failure = outcomes.filter(|&outcome| outcome != ReadStatus::Read).min();
        if read { ReadStatus::Read } else { failure.unwrap_or(ReadStatus::Unsupported) }
    };
    let has_settings = !readings.settings.is_empty();
    let has_marks = readings.counters.keys().any(|name| counters::counts_congestion(name));
    (
        summary(has_settings || !readings.counters.is_empty(), &|name| name != SWITCH_PORT),
        summary(has_settings || has_marks, &|name| name == sysfs::DCQCN || name.contains("Congestion")),
    )
}
