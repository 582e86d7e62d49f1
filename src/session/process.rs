//! What a measuring process keeps from one run to the next.

use super::{
    Observer, Result,
    interrupt::Interrupt,
    snapshots::Snapshots,
    station::{Setup, Station},
};
use crate::{
    diagnosis::Draft,
    fabric::congestion,
    report::{Report, Role},
};

pub struct Process<'a> {
    pub station: Station,
    pub interrupt: Interrupt,
    pub observer: &'a dyn Observer,
    pub snapshots: Snapshots,
    /// What is being read, which a leader may raise above this process's own flags.
    pub snapshot_options: congestion::Options,
    /// Receivers serve an invocation to its end, however many runs it makes.
    pub invocation: u32,
    /// Whether a run has made sure that the groups are not someone else's.
    pub has_vetted: bool,
}

impl<'a> Process<'a> {
    pub async fn open(setup: Setup, interrupt: Interrupt, observer: &'a dyn Observer) -> Result<Self> {
        let station = Station::open(setup)?;
        station.move_near_adapter();
        let (snapshots, snapshot_options) = (Snapshots::start()?, station.congestion_options());
        snapshots.watch(&station.local, snapshot_options.clone()).await;
        Ok(Self {
            station,
            interrupt,
            observer,
            snapshots,
            snapshot_options,
            invocation: fastrand::u32(..),
            has_vetted: false,
        })
    }

    /// For a run that starts now.
    pub fn draft(&self, role: Role) -> Draft {
        let (port, environment) = (Some(self.station.local.port.clone()), Some(self.station.environment()));
        Draft::new(Report { port, environment, session: self.station.setup.session.clone(), ..Report::new(role) })
    }
}
