//! Moves bytes and events between one endpoint and the state machines of `protocol`. tokio lives here.

pub mod doctor;
pub mod endpoint;
pub mod find_rate;
mod guard;
pub mod interrupt;
pub mod lead;
pub mod listeners;
pub mod mckey;
pub mod membership;
pub mod mesh;
pub mod ports;
pub mod process;
mod progress;
pub mod queues;
pub mod recv;
pub mod sa_watch;
pub mod send;
pub mod settle;
pub mod snapshots;
pub mod station;
mod timer;
mod wakeup;

use std::io;

use crate::{
    diagnosis::{Code, Draft, Finding, host},
    rdma,
    report::Interval,
};

/// Why a session ended early.
#[derive(Clone, Debug)]
pub enum Stop {
    /// Exit status 2, and no report.
    Usage(String),
    /// Always an error.
    Found(Finding),
}

pub type Result<T> = std::result::Result<T, Stop>;

impl Stop {
    pub fn is_interrupt(&self) -> bool {
        matches!(self, Self::Found(finding) if finding.code == Code::Interrupted)
    }
}

impl From<Finding> for Stop {
    fn from(finding: Finding) -> Self {
        Self::Found(finding.fatal())
    }
}

impl From<rdma::Error> for Stop {
    fn from(error: rdma::Error) -> Self {
        host::device_fault(error).into()
    }
}

impl From<io::Error> for Stop {
    fn from(error: io::Error) -> Self {
        host::system_error(error).into()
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

/// Gives the report its findings and its verdict, with the reason for an early stop first.
pub fn conclude(mut draft: Draft, outcome: Result<()>) -> anyhow::Result<Draft> {
    match outcome {
        Ok(()) => {}
        Err(Stop::Usage(message)) => anyhow::bail!(message),
        Err(Stop::Found(finding)) => draft.findings.insert(0, finding),
    }
    Ok(draft.conclude())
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
