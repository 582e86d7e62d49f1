//! What differs between two sets of runs besides their results, and may explain a change.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use crate::{
    model::{Port, congestion::Readings},
    report::{Environment, Report, formats::setup::spelling, units},
};

const WHOLE_RUN: &str = "run";

/// For each place, and each fact about it, the values that the runs had.
#[derive(Default)]
pub struct Facts(BTreeMap<String, PlaceFacts>);

#[derive(Default)]
struct PlaceFacts(BTreeMap<String, BTreeSet<String>>);

#[derive(Debug, Serialize)]
pub struct Change {
    /// A port, or `run`.
    pub place: String,
    pub what: String,
    /// Every value that the side's runs had; empty when none had one.
    pub baseline: Vec<String>,
    pub current: Vec<String>,
}

impl PlaceFacts {
    fn note(&mut self, what: &str, value: Option<impl ToString>) {
        let Some(value) = value.map(|value| value.to_string()) else { return };
        match self.0.get_mut(what) {
            Some(values) => drop(values.insert(value)),
            None => drop(self.0.insert(what.into(), [value].into())),
        }
    }

    fn note_environment(&mut self, environment: &Environment) {
        self.note("mcast-probe", Some(&environment.tool_version));
        self.note("kernel", environment.kernel.as_ref());
        self.note("driver", environment.driver.as_ref());
        self.note("firmware", environment.firmware.as_ref());
        self.note("link rate", environment.link_rate_bits_per_s.map(bit_rate));
        self.note("port MTU", Some(environment.port_mtu_bytes));
    }

    fn note_settings(&mut self, kind: &str, readings: &Readings) {
        for (name, value) in &readings.settings {
            self.note(&[kind, name].concat(), Some(value));
        }
    }
}

fn bit_rate(bits_per_s: u64) -> String {
    units::bit_rate(bits_per_s as f64)
}

impl Facts {
    fn port(&mut self, port: &Port) -> &mut PlaceFacts {
        self.0.entry(port.to_string()).or_default()
    }

    pub fn of(report: &Report) -> Self {
        let mut facts = Self::default();
        facts.add_ports(report);
        facts.add_run(report);
        facts
    }

    pub fn merge(&mut self, other: Self) {
        for (place, facts) in other.0 {
            let known = &mut self.0.entry(place).or_default().0;
            facts.0.into_iter().for_each(|(what, values)| known.entry(what).or_default().extend(values));
        }
    }

    fn add_ports(&mut self, report: &Report) {
        let own = report.port.as_ref().zip(report.environment.as_ref());
        let others = report.receivers.iter().filter_map(|entry| Some((&entry.port, entry.environment.as_ref()?)));
        for (port, environment) in own.into_iter().chain(others) {
            self.port(port).note_environment(environment);
        }
        for rank in report.mesh.iter().flat_map(|mesh| &mesh.ranks) {
            if let Some(place) = rank.port.as_ref().map(|port| self.port(port)) {
                place.note("link rate", rank.link_rate_bits_per_s.map(bit_rate));
                place.note("leaf switch LID", rank.leaf_lid);
            }
        }
        for entry in &report.congestion {
            let place = self.port(&entry.port);
            place.note_settings("congestion setting ", &entry.snapshot.readings);
            if let Some(switch_port) = &entry.snapshot.switch_port {
                place.note("switch port", Some(format!("{} of {}", switch_port.port, switch_port.switch.guid)));
                place.note_settings("switch congestion setting ", &switch_port.readings);
            }
        }
    }

    fn add_run(&mut self, report: &Report) {
        let run = self.0.entry(WHOLE_RUN.into()).or_default();
        let manager = report.environment.as_ref().and_then(|environment| environment.subnet_manager.as_ref());
        run.note("subnet manager", manager.and_then(|manager| manager.description.as_ref()));
        run.note("subnet manager's GUID", manager.and_then(|manager| manager.guid));
        run.note("subnet manager's LID", manager.map(|manager| manager.lid));
        run.note("sender", report.deliveries.first().filter(|_| report.mesh.is_none()).map(|first| &first.sender));
        if let Some(group) = &report.group {
            run.note("port space", Some(group.port_space));
            run.note("group MTU", group.mtu_bytes);
            run.note("group rate", group.rate_bits_per_s.map(bit_rate));
            run.note("group SL", group.sl);
            run.note("P_Key", Some(group.pkey));
        }
        let unpaced = report.parameters.as_ref().filter(|parameters| parameters.rate_per_s.is_none());
        run.note("waits for its receivers", unpaced.map(|parameters| parameters.waits_for_receivers()));
        if let Some(gates) = &report.gates {
            run.note("--max-loss", Some(gates.max_loss));
            run.note("--max-ready", gates.max_ready_us.map(|time| units::time(time as f64)));
            run.note("--min-rate", gates.min_rate_per_s.as_ref().map(spelling));
        }
        for (key, value) in &report.labels {
            run.note(&format!("label {key}"), Some(value));
        }
    }

    /// Only for places that both sides have. Facts that only one side knows come last.
    pub fn changes_to(&self, current: &Self) -> Vec<Change> {
        let mut changes = Vec::new();
        for (place, before, after) in self.0.iter().filter_map(|(at, before)| Some((at, before, current.0.get(at)?))) {
            let names: BTreeSet<_> = before.0.keys().chain(after.0.keys()).collect();
            for what in names.into_iter().filter(|&what| before.0.get(what) != after.0.get(what)) {
                let values = |side: &PlaceFacts| side.0.get(what).into_iter().flatten().cloned().collect();
                let (place, what) = (place.clone(), what.clone());
                changes.push(Change { place, what, baseline: values(before), current: values(after) });
            }
        }
        changes.sort_by_key(|change| change.baseline.is_empty() || change.current.is_empty());
        changes
    }
}
