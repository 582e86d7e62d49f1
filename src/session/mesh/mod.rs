//! One rank of a mesh: it sets up a sender's queues and a receiver's, and follows rank 0.

mod driver;
mod results;

use std::time::Duration;

use driver::Driver;

use super::{
    Draft, Observer, conclude,
    interrupt::Interrupt,
    station::{Setup, Station},
};
use crate::{
    datapath::now,
    diagnosis::mesh,
    model::{Gates, Parameters},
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
    let mut report = Draft::new(Role::Mesh);
    (report.parameters, report.gates) = (Some(options.parameters.clone()), Some(options.gates));
    let opened = async { Driver::open(Station::open(setup)?, options, interrupt, observer, &mut report).await };
    let mut driver = match opened.await {
        Ok(driver) => driver,
        Err(stop) => return conclude(&mut report, Err(stop)).and_then(|()| publish(report.report)),
    };
    if options.rank > 0 {
        let stop = match driver.turn_until(Node::ending).await {
            Ok(Ending::Told(status)) => return Ok(status),
            Ok(Ending::LeaderNeverHeard) => mesh::rank_0_not_heard(&report, options.timeout).into(),
            Ok(Ending::LeaderSilent) => mesh::rank_0_silent().into(),
            Err(stop) => stop,
        };
        return conclude(&mut report, Err(stop)).and_then(|()| publish(report.report));
    }

    let collected = driver.turn_until(|node| node.coordinator().is_some_and(Coordinator::is_collected).then_some(()));
    let outcome = collected.await.and(results::record(&driver, &mut report));
    // A launcher may kill the whole job when any rank fails, so the report is out before the others are released.
    let status = conclude(&mut report, outcome).and_then(|()| publish(report.report));
    driver.node.finish(now(), *status.as_ref().unwrap_or(&UNWRITABLE));
    // A rank that is not told ends by itself.
    let _ = driver.turn_until(Node::ending).await;
    status
}
