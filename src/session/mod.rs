//! Drives one sender or one receiver: joins, control traffic, threads and deadlines. tokio lives here.

pub mod control;
pub mod doctor;
pub mod interrupt;
pub mod mckey;
pub mod membership;
pub mod mesh;
pub mod ports;
pub mod queues;
pub mod recv;
pub mod sa_watch;
pub mod send;
pub mod settle;
pub mod snapshots;
pub mod station;
pub mod timer;

use std::{io, time::Duration};

use crate::{
    model::{Finding, LinkLayer, Port, Severity, congestion::Outcome},
    rdma,
    report::{Delivery, Interval, Report, SaStatus, Verdict, gates, summary},
};

/// Why a session ended early.
#[derive(Clone, Debug)]
pub enum Stop {
    /// Exit status 2, and no report.
    Usage(String),
    Fault(Finding),
    NotReady(Finding),
    /// A peer went away.
    Failed(Finding),
    Interrupted,
}

pub type Result<T> = std::result::Result<T, Stop>;

impl From<Finding> for Stop {
    fn from(finding: Finding) -> Self {
        Self::Fault(Finding { severity: Severity::Error, ..finding })
    }
}

impl From<rdma::Error> for Stop {
    fn from(error: rdma::Error) -> Self {
        let advice = "Read the kernel's log with `dmesg`, and run `mcast-probe doctor`.";
        Finding::error("device_fault", error.to_string(), advice).into()
    }
}

impl From<io::Error> for Stop {
    fn from(error: io::Error) -> Self {
        let advice = "Check this process's limits on open files and threads with `ulimit -a`.";
        Finding::error("system_error", format!("the system refused a resource: {error}"), advice).into()
    }
}

/// Where a session's news goes while it runs.
pub trait Observer {
    /// Something that the user should know now.
    fn note(&self, text: &str);
    /// What the session is doing. It is called often, and only evaluated when it is shown.
    fn progress(&self, describe: &dyn Fn() -> String);
    fn interval(&self, interval: &Interval);
}

/// Which readings a run must get.
#[derive(Clone, Copy, Debug, Default)]
pub struct Required {
    pub sa: bool,
    pub congestion_control: bool,
}

impl Required {
    fn check_sa(self, status: SaStatus) -> Result<()> {
        let (message, advice) = match status {
            SaStatus::Confirmed => return Ok(()),
            _ if !self.sa => return Ok(()),
            SaStatus::NotApplicable => {
                ("this run needs the SA, and RoCE has none", "On RoCE, use neither --require sa nor --ready sa.")
            }
            SaStatus::Unavailable => ("this run needs the SA, which could not be asked", "See the SA's finding."),
            SaStatus::NotMember => {
                ("this run needs the SA to list every port, and it does not", "See the SA's finding.")
            }
        };
        Err(Finding::error("sa_required", message, advice).into())
    }

    fn check_congestion<'a>(self, report: &Report, mut ports: impl Iterator<Item = &'a Port>) -> Result<()> {
        let unread =
            |port: &&Port| report.snapshot_of(port).is_none_or(|snapshot| snapshot.congestion_control != Outcome::Read);
        let Some(port) = ports.find(|port| self.congestion_control && unread(port)) else { return Ok(()) };
        let message = format!("--require cc was given, and the congestion control state of {port} could not be read");
        Err(Finding::error("cc_required", message, "`congestion[].attributes` in the report gives each outcome.")
            .into())
    }
}

/// Adds what the gates and the snapshots say of the report's deliveries.
fn assess(report: &mut Report) {
    let gates = report.gates.unwrap_or_default();
    let mut findings = Vec::new();
    for deliveries in Delivery::by_receiver(&report.deliveries) {
        let judged = gates::judge(deliveries, &gates);
        let lossy = judged.iter().any(|finding| matches!(&*finding.code, "messages_lost" | "loss_allowed"));
        findings.extend(judged);
        if lossy {
            let with_snapshot = |port| (port, report.snapshot_of(port));
            let ran_dry = deliveries.iter().any(|delivery| delivery.queue_low_water == 0 && delivery.lost != Some(0));
            let (sender, receiver) = (with_snapshot(&deliveries[0].sender), with_snapshot(&deliveries[0].receiver));
            let outages = report.outages.iter().filter(|outage| outage.receiver == deliveries[0].receiver);
            let in_outages = outages.map(|outage| outage.lost).reduce(u64::saturating_add) == summary::lost(deliveries);
            let evidence = crate::fabric::congestion::evidence(sender, receiver, ran_dry).into_iter();
            findings.extend(evidence.filter(|finding| !in_outages || finding.code != "loss_unexplained"));
        }
    }
    findings.extend(report.outages.iter().map(|outage| outage.finding()));
    findings.extend(
        report.congestion.iter().filter_map(|entry| crate::fabric::congestion::unread(&entry.port, &entry.snapshot)),
    );
    report.findings.extend(findings);
}

/// Gives the report its verdict. The reason for an early stop becomes its first finding.
pub fn conclude(report: &mut Report, outcome: Result<()>) -> anyhow::Result<()> {
    let failed = report.errors().next().is_some();
    let (verdict, cause) = match outcome {
        Ok(()) => (if failed { Verdict::Fail } else { Verdict::Pass }, None),
        Err(Stop::Usage(message)) => anyhow::bail!(message),
        Err(Stop::Fault(finding)) => (Verdict::Error, Some(finding)),
        Err(Stop::Failed(finding)) => (Verdict::Fail, Some(finding)),
        Err(Stop::NotReady(finding)) => (Verdict::NotReady, Some(finding)),
        Err(Stop::Interrupted) => {
            let finding =
                Finding::error("interrupted", "stopped by a signal", "The report holds what had been measured.");
            (Verdict::Interrupted, Some(finding))
        }
    };
    report.verdict = verdict;
    report.findings.splice(0..0, cause);
    let mut seen = std::collections::HashSet::new();
    report.findings.retain(|finding| seen.insert(finding.message.clone()));
    Ok(())
}

/// What two peers that never met should compare.
fn comparison(report: &Report) -> String {
    let (Some(port), Some(group)) = (&report.port, &report.group) else { return String::new() };
    let link = match port.link_layer {
        LinkLayer::Infiniband => format!("port space {}, P_Key {}, Q_Key {}", group.port_space, group.pkey, group.qkey),
        LinkLayer::Ethernet => format!(
            "port space {}, RoCE {} and the VLAN",
            group.port_space,
            if group.mgid.octets()[0] == 0 { "v2" } else { "v1" }
        ),
    };
    let session = report.session.as_ref().map_or("no --session".into(), |name| format!("--session {name}"));
    format!("Both ends must agree on what this end has: MGID {}, {link}, {session}.", group.mgid)
}

fn other_version(version: u8) -> Finding {
    let ours = crate::protocol::wire::VERSION;
    let message = format!("a peer speaks version {version} of the wire format, and this program version {ours}");
    Finding::warning("version_mismatch", message, "Install the same release of mcast-probe on every host.")
}

fn seconds(duration: Duration) -> String {
    crate::report::units::time(duration.as_secs_f64() * 1e6)
}

/// Runs a session to its end, without waiting for a management query or an ARP that is still under way.
pub fn block_on<T>(session: impl Future<Output = T>) -> io::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(64).build()?;
    let result = runtime.block_on(session);
    runtime.shutdown_background();
    Ok(result)
}

/// Runs blocking work off the event loop.
pub async fn unblock<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(work).await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}
