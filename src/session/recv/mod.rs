//! A receiver: joins, serves senders, and gives a report for each run.

mod driver;
mod invocations;
pub mod listeners;
mod results;
mod runs;
mod trials;

use std::time::Duration;

use super::{Draft, Observer, Result, conclude, interrupt::Interrupt, station::Station};
use crate::report::{Report, Role};

#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// Invocations of `send` to serve; `None` serves until a signal.
    pub senders: Option<u64>,
    /// How long to wait for each; `None` waits for ever.
    pub timeout: Option<Duration>,
    pub quiet_time: Duration,
    pub queue_depth: Option<usize>,
}

/// Gives `publish` each run's report as the run ends, and one more for an end that no run explains.
pub async fn serve(
    mut station: Station,
    options: Options,
    mut interrupt: Interrupt,
    observer: &dyn Observer,
    publish: &mut dyn FnMut(Report) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let mut report = Draft::new(Role::Recv);
    station.describe_in(&mut report);
    let opened: Result<_> = driver::Driver::open(&mut station, options, &mut interrupt, observer, &mut report).await;
    match opened {
        Ok(driver) => driver.serve(publish).await,
        Err(stop) => {
            conclude(&mut report, Err(stop))?;
            publish(report.report)
        }
    }
}
