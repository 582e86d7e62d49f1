//! `mcast-probe doctor`.

use std::{fmt::Write, process::ExitCode};

use super::output::Output;
use crate::{
    cli::{
        common::{self, FabricArgs, GroupArgs, SpreadArgs},
        doctor::DoctorArgs,
    },
    model::{LinkLayer, printable},
    report::{Verdict, summary, units},
    session::{
        self,
        doctor::{self, Check, Checkup, PortCheckup, Status},
        interrupt::Interrupt,
    },
};

pub fn run(args: &DoctorArgs) -> anyhow::Result<ExitCode> {
    let (bind, port_space) = (args.bind.clone(), args.port_space);
    let trial = GroupArgs { group: doctor::TRIAL_GROUP.into(), mgid: None, bind, port_space, session: None };
    let fabric = FabricArgs { keys: args.keys.clone(), ..FabricArgs::default() };
    let setup = common::setup(&trial, &SpreadArgs::default(), &fabric, None)?;
    let output = Output::open(&args.output)?;
    session::block_on(async {
        let mut interrupt = Interrupt::listen()?;
        let mut checkup = doctor::examine(&setup, args.group(), &mut interrupt).await;
        checkup.labels = output.labels.clone();
        output.publish(&checkup, checkup.verdict, || summarise(&checkup))?;
        Ok(output.exit_code(&interrupt, false))
    })?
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
            Status::Ok => "ok",
            Status::Warning => "WARN",
            Status::Failed => "FAIL",
        };
        let _ = writeln!(text, "  {status:<4}  {:<16}  {}", check.name, printable(&check.detail));
    }
    text
}
