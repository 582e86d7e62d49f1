//! The threads of a source's blast.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    thread::JoinHandle,
    time::Duration,
};

use tokio::sync::Notify;

use super::link::Link;
use crate::{
    datapath::{
        self,
        blast::{Blast, DataQp, Gauge},
    },
    diagnosis::accounts::BlastRecord,
    measure::latency::{EchoRecord, Sampler},
    model::{Incident, Parameters},
    protocol::{message::Totals, wire::RunId},
    rdma,
};

/// The gap between latency samples, and each receiver's share of it when there are many.
const SAMPLE_GAP: Duration = Duration::from_micros(100);
const SAMPLE_GAP_PER_RECEIVER: Duration = Duration::from_micros(20);

type Returned = (Blast, DataQp, rdma::Result<()>);

/// Dropping it stops the threads and waits for them.
#[derive(Default)]
pub struct Senders {
    /// One for each QP. Empty while the threads have them.
    blasts: Vec<Blast>,
    threads: Vec<(Arc<Gauge>, JoinHandle<Returned>)>,
    finished: Arc<Notify>,
    /// From the start of the blast to its end, outages included.
    under_way: bool,
}

impl Senders {
    pub fn prepare(&mut self, run: RunId, parameters: &Parameters, receivers: usize, steady: bool) {
        let sample_gap = SAMPLE_GAP.max(SAMPLE_GAP_PER_RECEIVER * receivers as u32) * parameters.qps.into();
        let sampler = || parameters.latency.then(|| Sampler::new(sample_gap, receivers));
        self.blasts = (0..parameters.qps).map(|qp| Blast::new(run, parameters, qp, sampler()).steady(steady)).collect();
        self.under_way = true;
    }

    /// Starts the threads, or starts them again after an outage, if a blast is under way.
    pub fn start(&mut self, link: &mut Link, cpus: &[usize]) -> std::io::Result<()> {
        if !self.under_way {
            return Ok(());
        }
        for (index, (mut blast, mut qp)) in self.blasts.drain(..).zip(link.data.drain(..)).enumerate() {
            let gauge = Arc::new(Gauge::default());
            let (shared, groups, finished) = (gauge.clone(), link.groups.clone(), self.finished.clone());
            let thread = datapath::spawn("send", index, cpus, move || {
                let result = blast.run(&mut qp, &groups, &shared);
                shared.failed.store(result.is_err(), Relaxed);
                shared.finished.store(true, Relaxed);
                finished.notify_one();
                (blast, qp, result)
            })?;
            self.threads.push((gauge, thread));
        }
        Ok(())
    }

    /// Waits until a thread has finished.
    pub async fn finished(&self) {
        self.finished.notified().await;
    }

    /// Whether all threads have finished, or one has failed.
    pub fn is_done(&self) -> bool {
        let all_finished = !self.threads.is_empty() && self.gauges().all(|gauge| gauge.finished.load(Relaxed));
        all_finished || self.gauges().any(|gauge| gauge.failed.load(Relaxed))
    }

    pub fn sent(&self) -> Option<u64> {
        self.gauges().map(|gauge| gauge.sent.load(Relaxed)).reduce(|sum, sent| sum + sent)
    }

    /// Stops the threads, which drain their queues first, and gives their QPs back.
    pub fn stop(&mut self, mut link: Option<&mut Link>) -> rdma::Result<()> {
        self.gauges().for_each(|gauge| gauge.stop.store(true, Relaxed));
        let mut outcome = Ok(());
        for (_, thread) in self.threads.drain(..) {
            let (blast, qp, result) = thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            self.blasts.push(blast);
            if let Some(link) = &mut link {
                link.data.push(qp);
            }
            outcome = outcome.and(result);
        }
        outcome
    }

    /// Ends a stopped blast for good. `None` if none was under way.
    pub fn finish(&mut self) -> Option<Totals> {
        std::mem::take(&mut self.under_way).then(|| self.totals())
    }

    /// `None` unless a blast has been made and has stopped.
    pub fn record(&self, incidents: impl Iterator<Item = Incident>) -> Option<BlastRecord> {
        let began = self.blasts.iter().filter_map(|blast| blast.began).min()?;
        let ended =
            self.blasts.iter().filter_map(|blast| Some(blast.began?.saturating_add(blast.total().span))).max()?;
        let since_first = |incident: Incident| Some(Incident { start: incident.start.checked_sub(began)?, ..incident });
        let (totals, incidents) = (self.totals(), incidents.filter_map(since_first).collect());
        let echoes = EchoRecord::of(self.blasts.iter().filter_map(|blast| blast.sampler.as_ref()));
        Some(BlastRecord { totals, began, span: ended - began, incidents, echoes })
    }

    fn totals(&self) -> Totals {
        Totals(self.blasts.iter().map(Blast::total).collect())
    }

    fn gauges(&self) -> impl Iterator<Item = &Gauge> {
        self.threads.iter().map(|(gauge, _)| &**gauge)
    }
}

impl Drop for Senders {
    fn drop(&mut self) {
        let _ = self.stop(None);
    }
}
