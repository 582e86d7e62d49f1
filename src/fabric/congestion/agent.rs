//! One InfiniBand port's counters and congestion settings, from its node's management agents.

use std::collections::BTreeMap;

use super::sample::{CounterValue, Overflow, PortReading, ReadStatuses};
use crate::{
    diagnosis::sa::SaError,
    mad::{
        Client, Mad, MadAddress, MadError, Patience,
        class_port_info::{self, Capabilities},
        congestion::{self as cc, Attribute, Field, Kind},
        field::hex,
        link_record::LinkRecord,
        port_counters::{self, CounterSet::*},
    },
    model::{
        Guid, Lid, LocalPort, SecretKey,
        congestion::{Log, ReadStatus},
    },
};

const USUAL_PATIENCE: Patience = Patience::new(2, 100);
/// A node without congestion control may never answer, and that must cost a run less than 100 ms. There is one try,
/// since a node also meets a wrong key with silence, and each such request may raise a trap.
const FIRST_CONGESTION_PATIENCE: Patience = Patience::new(1, 70);
/// Counters that have been read before are given up after this many failures in a row.
const MOST_MISSES: u32 = 3;

fn settings_attributes(is_switch: bool) -> [Attribute; 3] {
    if is_switch {
        [Attribute::CongestionInfo, Attribute::SwitchCongestionSetting, Attribute::SwitchPortCongestionSetting]
    } else {
        [Attribute::CongestionInfo, Attribute::CaCongestionSetting, Attribute::CongestionControlTable]
    }
}

/// The names of the attributes that an agent reads.
pub fn attributes(is_switch: bool) -> impl Iterator<Item = &'static str> {
    [PortCounters.name(), PortCountersExtended.name()]
        .into_iter()
        .chain(settings_attributes(is_switch).map(Attribute::name))
}

pub struct Agent {
    client: Client,
    /// Each class has its own address, since a node may redirect one alone.
    performance: MadAddress,
    congestion: MadAddress,
    lid: Lid,
    port: u8,
    is_switch: bool,
    key: SecretKey,
    capabilities: Option<Capabilities>,
    /// Attributes that are not asked for again, and why.
    abandoned: ReadStatuses,
    /// How many more failures each attribute that has been read is allowed.
    misses_left: BTreeMap<&'static str, u32>,
    /// Set once the congestion control class has met a request with silence.
    silence: Option<ReadStatus>,
    /// From then on, silence is a lost packet.
    key_accepted: bool,
}

impl Agent {
    pub fn of_own_port(client: Client, local: &LocalPort, key: SecretKey) -> Result<Self, SaError> {
        let lid = local.port.lid.filter(|lid| lid.0 != 0).ok_or(SaError::NoSubnetManager)?;
        let own = LinkRecord { to_lid: lid, to_port: local.port.port };
        Ok(Self { is_switch: false, ..Self::of_switch(client, local, own, local.port.gid.guid(), key)? })
    }

    pub fn of_switch(
        client: Client,
        local: &LocalPort,
        link: LinkRecord,
        port_guid: Guid,
        key: SecretKey,
    ) -> Result<Self, SaError> {
        let state = client.state().map_err(SaError::from_io)?;
        let gid = local.grh_required.then(|| state.gid_of(port_guid.0));
        let address = MadAddress { gid, ..state.services_at(link.to_lid) };
        Ok(Self {
            client,
            performance: address,
            congestion: address,
            lid: link.to_lid,
            port: link.to_port,
            is_switch: true,
            key,
            capabilities: None,
            abandoned: ReadStatuses::new(),
            misses_left: BTreeMap::new(),
            silence: None,
            key_accepted: false,
        })
    }

    /// Keeps addressing the local port after the SM has renumbered it, and says whether it has.
    pub fn follow_own_lid(&mut self) -> bool {
        let state = self.client.state().ok().filter(|state| state.lid.0 != 0 && state.lid != self.lid);
        let Some(state) = state else { return false };
        let address = MadAddress { gid: self.performance.gid, ..state.services_at(state.lid) };
        (self.lid, self.performance, self.congestion) = (state.lid, address, address);
        true
    }

    pub fn read(&mut self, settings: bool, log: bool) -> PortReading {
        let mut reading = PortReading::default();
        // The extended counters come second, so that they replace their narrow namesakes.
        for attribute in [PortCounters, PortCountersExtended] {
            let outcome = self.attempt(attribute.name(), |agent| agent.read_counters(attribute, &mut reading));
            reading.outcomes.insert(attribute.name(), outcome);
        }
        let settings = settings_attributes(self.is_switch).into_iter().filter(|_| settings);
        for attribute in settings.chain(log.then_some(Attribute::CongestionLog)) {
            let outcome = self.attempt(attribute.name(), |agent| agent.read_congestion(attribute, &mut reading));
            reading.outcomes.insert(attribute.name(), outcome);
        }
        reading
    }

    fn attempt(&mut self, name: &'static str, read: impl FnOnce(&mut Self) -> Result<(), ReadStatus>) -> ReadStatus {
        if let Some(&outcome) = self.abandoned.get(name) {
            return outcome;
        }
        let outcome = read(self).err().unwrap_or(ReadStatus::Read);
        let left = self.misses_left.entry(name).or_insert(0);
        *left = if outcome == ReadStatus::Read { MOST_MISSES } else { left.saturating_sub(1) };
        if *left == 0 {
            self.abandoned.insert(name, outcome);
        }
        outcome
    }

    fn ask_performance(&mut self, request: &Mad) -> Result<Vec<u8>, ReadStatus> {
        self.client.ask(&mut self.performance, request, USUAL_PATIENCE).map_err(|error| ReadStatus::from(&error))
    }

    fn read_counters(
        &mut self,
        attribute: port_counters::CounterSet,
        reading: &mut PortReading,
    ) -> Result<(), ReadStatus> {
        if self.capabilities.is_none() {
            // A node that did not give its capabilities for the first attribute is not asked again for the second.
            if let Some(&outcome) = self.abandoned.get(PortCounters.name()) {
                return Err(outcome);
            }
            let reply = self.ask_performance(&port_counters::capabilities_request())?;
            self.capabilities = Some(class_port_info::capabilities(&reply[Mad::DATA..]));
        }
        let node = self.capabilities.filter(|&node| attribute.is_offered(node)).ok_or(ReadStatus::Unsupported)?;
        let reply = self.ask_performance(&attribute.request(self.port))?;
        for counter in attribute.decode(&reply, self.port, node).map_err(|error| ReadStatus::from(&error))? {
            let sample = CounterValue { value: counter.value, overflow: Overflow::Sticks(counter.bits) };
            reading.counters.insert(counter.name, sample);
        }
        Ok(())
    }

    fn read_congestion(&mut self, attribute: Attribute, reading: &mut PortReading) -> Result<(), ReadStatus> {
        if let Some(outcome) = self.silence {
            return Err(outcome);
        }
        let port = usize::from(self.port);
        let block = if attribute == Attribute::SwitchPortCongestionSetting { port / cc::PORTS_PER_BLOCK } else { 0 };
        let patience = if self.key_accepted { USUAL_PATIENCE } else { FIRST_CONGESTION_PATIENCE };
        let reply = match self.client.ask(&mut self.congestion, &attribute.request(block, self.key), patience) {
            Ok(reply) => reply,
            Err(MadError::TimedOut) if !self.key_accepted => {
                // A node that gives its counters, but ignores the first request with a key, has refused that key.
                let refused = self.key != SecretKey::default() && !reading.counters.is_empty();
                return Err(*self.silence.insert(if refused { ReadStatus::Denied } else { ReadStatus::TimedOut }));
            }
            Err(error) => return Err(ReadStatus::from(&error)),
        };
        // CongestionInfo may be open to anyone, so only a setting shows that the key is right.
        self.key_accepted |= attribute != Attribute::CongestionInfo;
        let data = attribute.data(&reply);
        let mut keep = |prefix: &str, fields: &[Field], data: &[u8]| {
            let value = |field: &Field| match field.kind {
                Kind::PortMask => field.members(data).contains(&port).into(),
                _ => field.number(data),
            };
            reading.settings.extend(fields.iter().map(|field| (format!("{prefix}{}", field.key), value(field))));
        };
        match attribute {
            Attribute::CongestionInfo => keep("", cc::INFO, data),
            Attribute::SwitchCongestionSetting => keep("", cc::SWITCH_SETTING, data),
            Attribute::SwitchPortCongestionSetting => {
                keep("port.", cc::SWITCH_PORTS.fields, cc::SWITCH_PORTS.get(data, port % cc::PORTS_PER_BLOCK));
            }
            Attribute::CaCongestionSetting => {
                keep("", cc::CA_SETTING, data);
                for sl in cc::CA_CONTROL_MAP.members(data) {
                    keep(&format!("sl{sl}."), cc::CA_SERVICE_LEVELS.fields, cc::CA_SERVICE_LEVELS.get(data, sl));
                }
            }
            Attribute::CongestionControlTable => keep("", &[cc::TABLE_LIMIT], data),
            _ => reading.log = Some(log(data).ok_or(ReadStatus::Failed)?),
        }
        Ok(())
    }
}

fn log(data: &[u8]) -> Option<Log> {
    let layout = cc::log_layout(data)?;
    let ports = layout.ports.map(|mask| mask.members(data).into_iter().map(|port| port as u8).collect());
    Some(Log { events: layout.events.number(data) as u16, ports, raw: hex(data) })
}

impl From<&MadError> for ReadStatus {
    fn from(error: &MadError) -> Self {
        match error {
            MadError::TimedOut => Self::TimedOut,
            MadError::Status(status) if status.is_unsupported() => Self::Unsupported,
            _ if error.is_forbidden() => Self::Denied,
            _ => Self::Failed,
        }
    }
}
