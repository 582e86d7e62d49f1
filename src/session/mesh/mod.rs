//! One rank of a mesh: it sets up a sender's queues and a receiver's, and follows rank 0.

mod driver;
mod results;

use std::time::Duration;

use driver::Driver;

use super::{
    Observer, Stop, comparison, conclude,
    interrupt::Interrupt,
    seconds,
    station::{Setup, Station},
};
use crate::{
    datapath::now,
    model::{Finding, Gates, Parameters},
    protocol::mesh::{Coordinator, Ending, Node},
    report::{Report, Role},
};

/// The exit status of the other ranks when rank 0 cannot write its report.
const UNWRITABLE: u8 = 2;

#[derive(Clone, Debug)]
pub struct Options {
    pub rank: u16,
    pub ranks: u16,
    /// In order, and each once.
    pub senders: Vec<u16>,
    pub all_at_once: bool,
    pub parameters: Parameters,
    pub gates: Gates,
    pub timeout: Duration,
    pub quiet_time: Duration,
    pub allow_local: bool,
    pub share_group: bool,
}

/// Returns the exit status. `publish` gets rank 0's report, or another rank's own failure, and gives the status for it.
pub async fn run(
    setup: Setup,
    options: &Options,
    interrupt: Interrupt,
    observer: &dyn Observer,
    publish: &mut dyn FnMut(Report) -> anyhow::Result<u8>,
) -> anyhow::Result<u8> {
    let mut report = Report::new(Role::Mesh);
    (report.parameters, report.gates) = (Some(options.parameters.clone()), Some(options.gates));
    let opened = async { Driver::open(Station::open(setup)?, options, interrupt, observer, &mut report).await };
    let mut driver = match opened.await {
        Ok(driver) => driver,
        Err(stop) => return conclude(&mut report, Err(stop)).and_then(|()| publish(report)),
    };
    if options.rank > 0 {
        let stop = match driver.turn_until(Node::ending).await {
            Ok(Ending::Told(status)) => return Ok(status),
            Ok(Ending::LeaderNeverHeard) => {
                let message = format!("rank 0 was not heard in {}", seconds(options.timeout));
                let advice = format!("Read its messages, or raise --timeout. {}", comparison(&report));
                Stop::NotReady(Finding::error("rank_0_not_heard", message, advice))
            }
            Ok(Ending::LeaderSilent) => {
                let advice = "Its process was killed, or its link went down, so this job has no report.";
                Stop::Failed(Finding::error("rank_0_silent", "rank 0 fell silent", advice))
            }
            Err(stop) => stop,
        };
        return conclude(&mut report, Err(stop)).and_then(|()| publish(report));
    }

    let collected = driver.turn_until(|node| node.coordinator().is_some_and(Coordinator::is_collected).then_some(()));
    let outcome = collected.await.and(results::record(&driver, &mut report));
    // A launcher may kill the whole job when any rank fails, so the report is out before the others are released.
    let status = conclude(&mut report, outcome).and_then(|()| publish(report));
    driver.node.finish(now(), *status.as_ref().unwrap_or(&UNWRITABLE));
    // A rank that is not told ends by itself.
    let _ = driver.turn_until(Node::ending).await;
    status
}
