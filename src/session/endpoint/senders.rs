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
        blast::{Blast, DataQp, Gauge, Surroundings},
        credits::CreditQp,
        now,
    },
    diagnosis::accounts::BlastRecord,
    measure::latency::EchoRecord,
    model::{Incident, LimitedBy, Pace, Parameters, Pauses},
    protocol::{credit::SharedWindow, message::Totals, wire::RunId},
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
    /// Told when a thread has finished, or has waited too long for credits.
    news: Arc<Notify>,
    window: Option<(RunId, SharedWindow)>,
    groups: u64,
    /// From the start of the blast to its end, outages included.
    under_way: bool,
}

impl Senders {
    pub fn prepare(&mut self, run: RunId, parameters: &Parameters, receivers: usize, window: Option<SharedWindow>) {
        let sample_gap = SAMPLE_GAP.max(SAMPLE_GAP_PER_RECEIVER * receivers as u32) * parameters.qps.into();
        let sampling = parameters.latency.then_some((sample_gap, receivers));
        self.blasts = (0..parameters.qps).map(|qp| Blast::new(run, parameters, qp, sampling)).collect();
        (self.window, self.groups) = (window.map(|window| (run, window)), parameters.groups.into());
        self.under_way = true;
    }

    /// Starts the threads, or starts them again after an outage, if a blast is under way.
    pub fn start(&mut self, link: &mut Link, cpus: &[usize]) -> std::io::Result<()> {
        if !self.under_way {
            return Ok(());
        }
        let news = self.news.clone();
        let credits = self.window.clone().zip(link.credits.clone()).map(|((run, window), ring)| {
            Arc::new(CreditQp { run, window, ring, wake_owner: Box::new(move || news.notify_one()) })
        });
        for (index, (mut blast, mut qp)) in self.blasts.drain(..).zip(link.data.drain(..)).enumerate() {
            let gauge = Arc::new(Gauge { sent: blast.sent().into(), ..Gauge::default() });
            let (shared, groups, news, credits) =
                (gauge.clone(), link.groups.clone(), self.news.clone(), credits.clone());
            let thread = datapath::spawn("send", index, cpus, move || {
                let result =
                    blast.run(&mut qp, Surroundings { groups: &groups, gauge: &shared, credits: credits.as_deref() });
                shared.failed.store(result.is_err(), Relaxed);
                shared.finished.store(true, Relaxed);
                news.notify_one();
                (blast, qp, result)
            })?;
            self.threads.push((gauge, thread));
        }
        Ok(())
    }

    pub async fn news(&self) {
        self.news.notified().await;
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
        Some(BlastRecord { totals, began, span: ended - began, incidents, echoes, slowest: self.waits().1 })
    }

    fn totals(&self) -> Totals {
        let mut totals = Totals { qps: self.blasts.iter().map(Blast::total).collect(), pace: Pace::default() };
        let (waited, _) = self.waits();
        let on_schedule = self.blasts.iter().filter_map(Blast::time_on_schedule).min();
        // One pause of the process is a pause of every loop.
        let pauses = self.blasts.iter().map(|blast| blast.pauses).max_by_key(|pauses| pauses.total).unwrap_or_default();
        totals.pace = Pace {
            limited_by: LimitedBy::of(totals.span(), waited, on_schedule),
            waited,
            pauses: self.window.iter().map(|(_, window)| window.lock().pauses).fold(pauses, Pauses::with),
            unsent: self.blasts.iter().map(|blast| blast.unsent).sum::<u64>() * self.groups,
        };
        totals
    }

    fn waits(&self) -> (Duration, Option<u64>) {
        self.window.as_ref().map(|(_, window)| window.lock().close(now())).unwrap_or_default()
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
