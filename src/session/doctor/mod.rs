//! The checks of `doctor`: whether this host can do RDMA multicast, and what to fix if not.

mod checkup;
mod host;
mod management;
mod port;
mod trial;

use std::{cmp::Reverse, collections::HashSet, net::Ipv4Addr, path::Path};

use checkup::needed;
pub use checkup::{Check, CheckStatus, Checkup, PortCheckup};

use super::{
    interrupt::Interrupt,
    ports::{self, Selection},
    station::Setup,
};
use crate::{
    diagnosis::doctor,
    model::GroupName,
    report::{Finding, SCHEMA_VERSION, Verdict, timestamp},
};

/// Just below the default group, from which `--groups` counts upwards, so that the trial's packets reach no run.
pub const TRIAL_GROUP: Ipv4Addr = Ipv4Addr::new(239, 255, 77, 76);

/// Checks each port that `setup` selects, with a trial on its group. `also` is only joined and left.
pub async fn examine(setup: &Setup, also: Option<GroupName>, interrupt: &mut Interrupt) -> Checkup {
    let mut checkup = Checkup {
        schema_version: SCHEMA_VERSION,
        role: "doctor".into(),
        verdict: Verdict::Error,
        started_at: timestamp(),
        tool_version: env!("CARGO_PKG_VERSION").into(),
        labels: Default::default(),
        host: ports::host_name(),
        findings: Vec::new(),
        checks: Vec::new(),
        ports: Vec::new(),
    };
    match interrupt.guard(async { Ok(examine_ports(setup, also, &mut checkup).await) }).await {
        Ok(_) if checkup.ports.iter().any(|port| port.ready) => checkup.verdict = Verdict::Pass,
        Ok(_) => {}
        Err(_) => {
            checkup.verdict = Verdict::Interrupted;
            checkup.checks.push(Check::found("complete", doctor::interrupted()));
        }
    }
    checkup.findings = findings(&checkup);
    checkup
}

async fn examine_ports(setup: &Setup, also: Option<GroupName>, checkup: &mut Checkup) -> Option<()> {
    let checks = &mut checkup.checks;
    let devices = ports::devices().and_then(|devices| match devices.is_empty() {
        true => Err(host::why_no_device(Path::new("/")).into()),
        false => Ok(devices),
    });
    let Some(devices) = needed(checks, "devices", devices) else {
        checks.push(host::memlock());
        return None;
    };
    checks.push(Check::ok("devices", Vec::from_iter(devices.iter().map(|device| device.name.as_str())).join(", ")));
    let selection = needed(checks, "interfaces", Selection::new(setup.bind.as_deref()))?;
    let opened = needed(checks, "rdma_cm", selection.open(setup.port_space))?;
    let locals = Vec::from_iter(opened.into_iter().map(|open| open.local));

    for device in &devices {
        for (number, state) in (1..).zip(&device.ports) {
            let on_port = locals.iter().filter(|local| local.port.device == device.name && local.port.port == number);
            let mut interfaces = Vec::from_iter(on_port.map(Some));
            if interfaces.is_empty() && selection.names_port(&device.name, number) {
                interfaces.push(None);
            }
            for local in interfaces {
                let link_up = local.is_some_and(|local| selection.has_carrier(&local.port.interface));
                let entry = checkup.ports.len();
                checkup.ports.push(port::describe(device, number, state, local));
                let entry = &mut checkup.ports[entry];
                let finished = match local.filter(|_| state.active) {
                    Some(local) => port::exercise(setup, local, link_up, also, &mut entry.checks).await.is_some(),
                    None => false,
                };
                entry.ready = finished && entry.checks.iter().all(|check| check.status != CheckStatus::Failed);
            }
        }
    }
    if checkup.ports.is_empty() {
        needed(&mut checkup.checks, "bind", ports::choose(setup.bind.as_deref(), setup.port_space));
    }
    Some(())
}

fn findings(checkup: &Checkup) -> Vec<Finding> {
    let checks = checkup.checks.iter().chain(checkup.ports.iter().flat_map(|port| &port.checks));
    let mut seen = HashSet::new();
    let mut findings: Vec<_> = checks
        .filter_map(|check| check.finding.as_ref())
        .filter(|found| seen.insert(&found.message))
        .cloned()
        .collect();
    let ready = checkup.ports.iter().filter(|port| port.ready);
    let choices: Vec<_> = ready.filter_map(|port| Some(format!("-b {}", port.address?))).collect();
    findings.extend(doctor::several_ports(&choices).map(Into::into));
    findings.sort_by_key(|finding| Reverse(finding.severity));
    findings
}
