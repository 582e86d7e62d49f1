//! The threads of one blast.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    thread::JoinHandle,
};

use tokio::sync::Notify;

use crate::{
    datapath::{
        self,
        blast::{Blast, DataQp, Gauge},
    },
    rdma::{self, Destination},
};

type Returned = (Blast, DataQp, rdma::Result<()>);

/// Dropping it stops the threads and waits for them.
#[derive(Default)]
pub struct Crew {
    hands: Vec<(Arc<Gauge>, JoinHandle<Returned>)>,
    pub finished: Arc<Notify>,
}

impl Crew {
    pub fn start(
        &mut self,
        blasts: Vec<Blast>,
        qps: Vec<DataQp>,
        groups: &Arc<[Destination]>,
        cpus: &[usize],
    ) -> std::io::Result<()> {
        for (index, (mut blast, mut qp)) in blasts.into_iter().zip(qps).enumerate() {
            let gauge = Arc::new(Gauge::default());
            let (shared, groups, finished) = (gauge.clone(), groups.clone(), self.finished.clone());
            let thread = datapath::spawn("send", index, cpus, move || {
                let result = blast.run(&mut qp, &groups, &shared);
                shared.failed.store(result.is_err(), Relaxed);
                shared.finished.store(true, Relaxed);
                finished.notify_one();
                (blast, qp, result)
            })?;
            self.hands.push((gauge, thread));
        }
        Ok(())
    }

    /// Whether all have finished, or one has failed.
    pub fn is_done(&self) -> bool {
        self.gauges().all(|gauge| gauge.finished.load(Relaxed)) || self.gauges().any(|gauge| gauge.failed.load(Relaxed))
    }

    /// Messages to each group, over all QPs.
    pub fn sent(&self) -> u64 {
        self.gauges().map(|gauge| gauge.sent.load(Relaxed)).sum()
    }

    /// Stops the threads, which drain their queues first, and gives back what they had.
    pub fn stop(&mut self) -> (Vec<Blast>, Vec<DataQp>, Option<rdma::Error>) {
        self.gauges().for_each(|gauge| gauge.stop.store(true, Relaxed));
        let (mut blasts, mut qps, mut failure) = (Vec::new(), Vec::new(), None);
        for (_, thread) in self.hands.drain(..) {
            let (blast, qp, result) = thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            blasts.push(blast);
            qps.push(qp);
            failure = failure.or(result.err());
        }
        (blasts, qps, failure)
    }

    fn gauges(&self) -> impl Iterator<Item = &Gauge> {
        self.hands.iter().map(|(gauge, _)| &**gauge)
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        self.stop();
    }
}
