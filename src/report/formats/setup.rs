//! What two runs must share to be comparable.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use serde_json::Value;

use crate::{
    measure::rate_search::CONFIRMATION_STEPS,
    model::Parameters,
    report::{Report, Role},
};

const COMMAND: &str = "command";
const OPEN_LOOP: &str = "open_loop";
const SIZE: &str = "size_bytes";

/// The command and its parameters, under their names in the report. Unset ones are left out.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RunSetup(BTreeMap<String, String>);

/// A value as the report spells it, without quotes.
pub fn spelling(value: &impl Serialize) -> String {
    serde_json::to_string(value).unwrap_or_default().replace('"', "")
}

impl RunSetup {
    pub fn of(report: &Report) -> Self {
        let mut fields = BTreeMap::new();
        if let Ok(Value::Object(parameters)) = serde_json::to_value(&report.parameters) {
            let set = parameters
                .into_iter()
                .filter(|(name, value)| !(value.is_null() || name == OPEN_LOOP && value == false));
            fields.extend(set.map(|(name, value)| (name, spelling(&value))));
        }
        // A receiver's report describes its sender's run.
        let role = if report.role == Role::Recv { Role::Send } else { report.role };
        fields.insert(COMMAND.into(), spelling(&role));
        if let Some(search) = &report.rate_search {
            // The rate of a search's last step is its result.
            fields.remove("rate_per_s");
            // A confirmation may have been stretched.
            let usual_us = search.step_us.map(|step| step.saturating_mul(CONFIRMATION_STEPS.into()));
            fields.extend(usual_us.map(|time| ("duration_us".into(), spelling(&time))));
            fields.insert("rate_search.max_per_s".into(), spelling(&search.max_per_s));
        }
        fields.extend(report.settle.iter().map(|settle| ("settle.order".into(), spelling(&settle.order))));
        fields.extend(report.mesh.iter().map(|mesh| ("mesh.all_at_once".into(), spelling(&mesh.all_at_once))));
        Self(fields)
    }

    /// For a report from before `--open-loop`: the setups that stand for its own today. That flag is its blast, and the
    /// senders of `mesh --all-at-once` shared the default count.
    pub fn successors(report: &Report) -> Vec<Self> {
        let Some(parameters) = report.parameters.as_ref().filter(|parameters| parameters.open_loop.is_none()) else {
            return Vec::new();
        };
        let with = |setup: &Self, name: &str, value: String| {
            Self(setup.0.clone().into_iter().chain([(name.into(), value)]).collect())
        };
        let (mut setups, usual) = (vec![Self::of(report)], Parameters::default().count.unwrap_or_default());
        let senders = report.mesh.iter().filter(|mesh| mesh.all_at_once).map(|mesh| mesh.senders.len() as u64).sum();
        if usual.checked_div(senders).is_some_and(|share| parameters.count == Some(share.max(1))) {
            setups.push(with(&setups[0], "count", spelling(&usual)));
        }
        let open: Vec<_> = setups.iter().map(|setup| with(setup, OPEN_LOOP, spelling(&true))).collect();
        [setups, open].concat()
    }

    pub fn get(&self, name: &str) -> &str {
        self.0.get(name).map_or("unset", String::as_str)
    }

    /// The names of the fields that differ. Between two commands, only that does.
    pub fn differences<'a>(&'a self, other: &'a Self) -> BTreeSet<&'a str> {
        if !self.is_same_command(other) {
            return [COMMAND].into();
        }
        let names = self.0.keys().chain(other.0.keys());
        names.map(String::as_str).filter(|name| self.get(name) != other.get(name)).collect()
    }

    pub fn size_bytes(&self) -> Option<u32> {
        self.get(SIZE).parse().ok()
    }

    pub fn differs_only_in_size(&self, other: &Self) -> bool {
        self.differences(other).iter().all(|&name| name == SIZE)
    }

    pub fn is_same_command(&self, other: &Self) -> bool {
        self.get(COMMAND) == other.get(COMMAND)
    }

    /// Names each setup by its command and size, and by whatever else varies among that command's setups.
    pub fn titles<'a>(all: impl IntoIterator<Item = &'a Self>) -> BTreeMap<&'a Self, String> {
        let all: BTreeSet<_> = all.into_iter().collect();
        let mut varying = BTreeMap::new();
        for &setup in &all {
            let (first, names) = varying.entry(setup.get(COMMAND)).or_insert((setup, BTreeSet::new()));
            names.extend(setup.differences(first).into_iter().filter(|&name| name != SIZE));
        }
        let title = |setup: &Self| {
            let size = setup.0.get(SIZE).map_or(String::new(), |size| format!(" {size} B"));
            let others = varying[setup.get(COMMAND)].1.iter().map(|name| format!(" {name}={}", setup.get(name)));
            format!("{}{size}{}", setup.get(COMMAND), others.collect::<String>())
        };
        all.iter().map(|&setup| (setup, title(setup))).collect()
    }
}
