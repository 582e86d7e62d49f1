//! What a follower's host adds to its account: a snapshot around the data, and its environment.

use std::{sync::Arc, time::Duration};

use super::{Endpoint, Finished};
use crate::{
    datapath::now,
    diagnosis::accounts::HostDetails,
    fabric::{
        congestion::{Reading, Scope},
        membership::Sa,
    },
    protocol::{message::SnapshotWish, wire::RunId},
    report::{Role, SaStatus, timestamp},
    session::{snapshots::Snapshots, unblock},
};

/// What the endpoint keeps of a run besides the node's part.
pub struct Followed {
    started_at: String,
    pub before: Option<Arc<Reading>>,
    /// Set once data has come or left, and `before` is final.
    pinned: bool,
}

impl Followed {
    pub fn new(snapshots: &Snapshots) -> Self {
        Self { started_at: timestamp(), before: snapshots.before(now()), pinned: false }
    }

    /// Moves `before` to the last reading that precedes the data.
    pub fn pin(&mut self, snapshots: &Snapshots, first_data: Option<Duration>) {
        if let Some(time) = first_data.filter(|_| !self.pinned) {
            (self.before, self.pinned) = (snapshots.before(time).or(self.before.take()), true);
        }
    }
}

impl Endpoint<'_, '_> {
    /// Reads as much as the leader wishes, and tells the node when a first such reading is in.
    pub(super) fn prepare(&mut self, run: RunId, wish: SnapshotWish) {
        if let Some(followed) = self.followed.get_mut(&run).filter(|_| !wish.port) {
            (followed.before, followed.pinned) = (None, true);
        }
        let (mut wanted, process) = (self.process.station.congestion_options(), &mut *self.process);
        if wanted.scope == Scope::Port && wish.switch {
            wanted.scope = Scope::Switch;
        }
        wanted.read_log |= wish.log;
        if wanted == process.snapshot_options {
            return self.node.prepared(run);
        }
        let first_reading = process.snapshots.watch(&process.station.local, wanted.clone());
        process.snapshot_options = wanted;
        self.background.spawn(async move {
            first_reading.await;
            Finished::Prepared(run)
        });
    }

    /// Called a few times a second, since only the last few readings are kept.
    pub(super) fn pin_snapshots(&mut self) {
        let Some(follower) = &self.node.follower else { return };
        for (&run, followed) in self.followed.iter_mut().filter(|(_, followed)| !followed.pinned) {
            followed.pin(&self.process.snapshots, follower.survey(now(), run).first_arrival);
        }
    }

    pub(super) fn gather_details(&mut self, run: RunId, first_arrival: Option<Duration>) {
        let details = self.details(run, first_arrival);
        self.background.spawn(async move { Finished::Details(run, details.await) });
    }

    /// As JSON, for the account.
    pub fn details(&mut self, run: RunId, first_arrival: Option<Duration>) -> impl Future<Output = String> + use<> {
        let before = self.followed.get_mut(&run).and_then(|followed| {
            followed.pin(&self.process.snapshots, first_arrival);
            followed.before.clone()
        });
        let (snapshot, station) = (self.process.snapshots.close(before), self.process.station.clone());
        let mut details = HostDetails { environment: Some(station.environment()), ..HostDetails::default() };
        // A rank has no report of its own, so rank 0's holds the rest too.
        if self.needs.parameters.is_some() {
            let mut own = self.process.draft(Role::Mesh);
            self.describe_in(&mut own);
            (details.sa, details.blast) = (Some(self.sa.status()), self.blast_record());
            details.findings = own.findings.into_iter().chain(self.notes.iter().cloned()).collect();
        }
        async move {
            if let Some(lid) = station.local.port.lid.filter(|_| details.sa == Some(SaStatus::Confirmed)) {
                let leaf = move || Sa::open(&station.local, &station.setup.keys)?.leaf_switch(lid);
                details.leaf_lid = unblock(leaf).await.ok().flatten();
            }
            details.snapshot = snapshot.await.ok();
            serde_json::to_string(&details).unwrap_or_default()
        }
    }

    /// Drops all that was kept for a run, and says when it was first heard.
    pub fn forget(&mut self, run: RunId) -> Option<String> {
        self.trials.remove(&run);
        self.followed.remove(&run).map(|followed| followed.started_at)
    }
}
