//! `mcast-probe doctor`.

use std::{fmt::Write, process::ExitCode};

use super::output::Output;
use crate::{
    model::{GroupName, LinkLayer, printable},
    report::{Verdict, summary, units},
    session::{
        self,
        doctor::{self, Check, CheckStatus, Checkup, PortCheckup},
        station::Setup,
    },
};

/// `also` is a group to join and leave, besides the trial in the one that `setup` has.
pub fn run(setup: &Setup, also: Option<GroupName>, output: &Output) -> anyhow::Result<ExitCode> {
    let status = session::block_on(async {
        let mut interrupt = super::signals::listen()?;
        let mut checkup = doctor::examine(setup, also, &mut interrupt).await;
        checkup.labels = output.labels.clone();
        output.publish(&checkup, checkup.verdict, || summarise(&checkup))?;
        Ok(output.exit_status(&interrupt, false))
    })?;
    Ok(output.finish(status))
}

fn summarise(checkup: &Checkup) -> String {
    let mut text = format!("{}: {}\n", checkup.verdict.word(), printable(&headline(checkup)));
    text += &section(&format!("Host {}", checkup.host), &checkup.checks);
    for port in &checkup.ports {
        text += &section(&title(port), &port.checks);
    }
    text + &summary::findings(&checkup.findings)
}

fn headline(checkup: &Checkup) -> String {
    let ready = checkup.ports.iter().filter(|port| port.ready).count();
    match checkup.findings.first().filter(|_| checkup.verdict != Verdict::Pass) {
        Some(cause) => cause.message.clone(),
        None => format!("{ready} of {} ready for RDMA multicast", units::plural(checkup.ports.len() as u64, "port")),
    }
}

fn title(port: &PortCheckup) -> String {
    let link = if port.link_layer == LinkLayer::Infiniband { "InfiniBand" } else { "RoCE" };
    let interface = port.interface.as_ref().map(|name| format!(" on {name}")).unwrap_or_default();
    format!("Port {}:{} ({link}){interface}", port.device, port.port)
}

fn section(title: &str, checks: &[Check]) -> String {
    let mut text = format!("\n{}\n", printable(title));
    for check in checks {
        let status = match check.status {
            CheckStatus::Ok => "ok",
            CheckStatus::Warning => "WARN",
            CheckStatus::Failed => "FAIL",
        };
        let _ = writeln!(text, "  {status:<4}  {:<16}  {}", check.name, printable(&check.detail));
    }
    text
}
