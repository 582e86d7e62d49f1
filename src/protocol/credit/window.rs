//! How much a source may send: the least that its receivers have granted.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use crate::{
    model::{Pauses, Qpn},
    protocol::message::Credit,
};

/// A waiting loop looks again sooner than this, unless the source itself stands still.
const LONGEST_LOOK_GAP: Duration = Duration::from_millis(50);

/// The credits of this many receiving QPs can wait in the source's queue until it needs them.
const FEW_LANES: usize = 16;

/// Locked once for each chain by the send loops, and by the source while they wait.
#[derive(Clone, Default)]
pub struct SharedWindow(Arc<Mutex<Window>>);

impl SharedWindow {
    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, Window> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Default)]
struct Receiver {
    /// One for each of its QPs; empty until its first credit.
    limits: Vec<u64>,
    /// The least of them.
    limit: u64,
    /// Only the waits that it ended unasked, which were for its queue and not for something lost.
    waited_for: Duration,
    /// Whether the credit that last let the source go on was an answer.
    was_asked: bool,
}

/// Messages are counted over all QPs and groups.
#[derive(Default)]
pub struct Window {
    pub(in crate::protocol) credit_qpn: Qpn,
    /// Those that have surely left the adapter.
    pub(in crate::protocol) sent: u64,
    pub(in crate::protocol) waiting_since: Option<Duration>,
    waiting_for: u64,
    receivers: BTreeMap<u64, Receiver>,
    /// The receiver with the lowest limit, and that limit, which may be out of date.
    lowest: (u64, u64),
    /// Of all receivers.
    lanes: usize,
    claimed: u64,
    waited: Duration,
    looked_at: Duration,
    /// Those that fell in a wait.
    pub pauses: Pauses,
}

impl Window {
    /// Names the QP that takes credits. It is new after an outage, whose length is no receiver's fault.
    pub fn listen_on(&mut self, qpn: Qpn) {
        (self.credit_qpn, self.waiting_since) = (qpn, None);
    }

    pub(in crate::protocol) fn wait_for(&mut self, receiver: u64) {
        let entry = self.receivers.entry(receiver).or_default();
        self.lanes -= std::mem::take(&mut entry.limits).len();
        entry.limit = 0;
        self.lowest = (receiver, 0);
    }

    /// Credits of others than those waited for are ignored.
    pub fn take(&mut self, credit: Credit) {
        let Some(receiver) = self.receivers.get_mut(&credit.receiver) else { return };
        self.lanes = self.lanes + usize::from(credit.lanes) - receiver.limits.len();
        receiver.limits.resize(credit.lanes.into(), 0);
        let limit = &mut receiver.limits[usize::from(credit.lane)];
        *limit = credit.limit.max(*limit);
        if receiver.limit <= self.claimed {
            receiver.was_asked = credit.is_answer;
        }
        receiver.limit = receiver.limits.iter().copied().min().unwrap_or(0).max(receiver.limit);
    }

    /// Whether any message may be sent.
    pub fn is_open(&mut self) -> bool {
        self.available(1) > 0
    }

    /// The usual case, which needs neither the time nor new credits: claims all the wanted messages, or none.
    #[inline]
    pub fn claim_at_once(&mut self, wanted: u64) -> bool {
        let fits = self.lowest.1 > self.claimed + wanted && self.waiting_since.is_none() && self.lanes <= FEW_LANES;
        self.claimed += if fits { wanted } else { 0 };
        fits
    }

    /// Returns how many of the wanted messages may be sent now, which then must be; `None` if the window is shut.
    #[inline]
    pub fn claim(&mut self, now: Duration, wanted: u64) -> Option<u64> {
        let gap = now.saturating_sub(std::mem::replace(&mut self.looked_at, now));
        if let Some(since) = self.waiting_since.as_mut().filter(|_| gap > LONGEST_LOOK_GAP) {
            *since += gap;
            self.pauses.note(gap);
        }
        let available = self.available(wanted.max(1));
        if available == 0 {
            self.waiting_since.get_or_insert(now);
            self.waiting_for = self.lowest.0;
            return None;
        }
        self.end_wait(now);
        self.claimed += available.min(wanted);
        Some(available.min(wanted))
    }

    /// A send loop has seen this many more complete.
    pub fn completed(&mut self, messages: u64) {
        self.sent += messages;
    }

    /// Ends the blast. Returns how long it waited, and the receiver that it waited for longest, unless most of that
    /// time went on lost messages or credits.
    pub fn close(&mut self, now: Duration) -> (Duration, Option<u64>) {
        self.end_wait(now);
        let slowest = self.receivers.iter().max_by_key(|(_, receiver)| receiver.waited_for);
        let for_queues: Duration = self.receivers.values().map(|receiver| receiver.waited_for).sum();
        (self.waited, slowest.filter(|_| for_queues > self.waited / 2).map(|(&id, _)| id))
    }

    /// The receivers that hold up the next message.
    pub(in crate::protocol) fn holding_up(&self) -> Vec<u64> {
        self.receivers.iter().filter(|(_, receiver)| receiver.limit <= self.claimed).map(|(&id, _)| id).collect()
    }

    fn end_wait(&mut self, now: Duration) {
        // The wait for the first credits comes before the blast.
        let Some(since) = self.waiting_since.take().filter(|_| self.claimed > 0) else { return };
        let time = now.saturating_sub(since);
        self.waited += time;
        if let Some(receiver) = self.receivers.get_mut(&self.waiting_for).filter(|receiver| !receiver.was_asked) {
            receiver.waited_for += time;
        }
    }

    #[inline]
    fn available(&mut self, wanted: u64) -> u64 {
        if self.lowest.1 < self.claimed + wanted {
            let limits = self.receivers.iter().map(|(&id, receiver)| (id, receiver.limit));
            self.lowest = limits.min_by_key(|&(_, limit)| limit).unwrap_or((0, u64::MAX));
        }
        self.lowest.1.saturating_sub(self.claimed).min(wanted)
    }
}
