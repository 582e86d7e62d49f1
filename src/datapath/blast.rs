//! The send loop of one QP.

use std::{
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    thread,
    time::Duration,
};

use super::{now, wait};
use crate::{
    measure::{latency::Sampler, pacer::Pacer},
    model::Parameters,
    protocol::{
        MAX_SEQUENCE,
        message::{Message, Total},
        wire::{self, Control, DATA_HEADER_BYTES, Number, Packet, RunId, Stamp},
    },
    rdma::{self, CHAIN, Destination, RecvRing, SendRing},
};

/// Echoes are polled between posts, so a long chain would add to their time.
const CHAIN_WITH_ECHOES: usize = 8;
/// How long after the last echo the rest are given up.
const ECHO_PATIENCE: Duration = Duration::from_millis(250);

pub struct DataQp {
    pub sends: SendRing,
    /// Empty unless latency is measured. It is not attached to the group.
    pub echoes: RecvRing,
}

/// What the loop and its owner tell each other. It fills a cache line, so that loops do not slow each other.
#[derive(Default)]
#[repr(align(128))]
pub struct Gauge {
    pub stop: AtomicBool,
    pub finished: AtomicBool,
    pub failed: AtomicBool,
    pub sent: AtomicU64,
}

/// One QP's messages to one group. It has cache lines of its own, as another loop's would otherwise lie beside it.
#[derive(Clone, Copy)]
#[repr(align(128))]
struct Stream {
    stamp: Stamp,
    next: u64,
}

/// One QP's messages to every group. It outlives its QP, so that it can go on after an outage.
pub struct Blast {
    run: RunId,
    size: usize,
    count: u64,
    duration: Option<Duration>,
    pacer: Option<Pacer>,
    /// After a pause of its thread, the schedule moves back, and no burst makes up for it.
    steady: bool,
    streams: Vec<Stream>,
    pub sampler: Option<Sampler>,
    pub began: Option<Duration>,
    ended: Duration,
}

impl Blast {
    pub fn new(run: RunId, parameters: &Parameters, qp: u16, sampler: Option<Sampler>) -> Self {
        let size = parameters.size_bytes as usize;
        let stream = |group| Stream { stamp: Stamp::new(run, group * parameters.qps + qp, size), next: 0 };
        Self {
            run,
            size,
            count: parameters.count.unwrap_or(MAX_SEQUENCE),
            duration: parameters.duration(),
            pacer: parameters.rate_per_s.map(|messages_per_s| Pacer { messages_per_s, burst: parameters.burst.into() }),
            steady: false,
            streams: (0..parameters.groups).map(stream).collect(),
            sampler,
            began: None,
            ended: Duration::ZERO,
        }
    }

    /// Round trips are timed from the schedule, so one that has them keeps to it.
    pub fn steady(self, wanted: bool) -> Self {
        Self { steady: wanted && self.sampler.is_none(), ..self }
    }

    /// Messages to each group, and the time from the first post to the last completion. A paced blast's time runs
    /// to the end of its last period, as N messages at a rate of R take N/R.
    pub fn total(&self) -> Total {
        let span = self.began.map_or(Duration::ZERO, |began| self.ended.saturating_sub(began));
        Total { messages: self.sent_to_all(), span }
    }

    fn sent_to_all(&self) -> u64 {
        self.streams.last().map_or(0, |stream| stream.next)
    }

    /// Sends until the count, the duration or `gauge.stop`, and drains the queue.
    pub fn run(&mut self, qp: &mut DataQp, groups: &[Destination], gauge: &Gauge) -> rdma::Result<()> {
        wait::for_sends(&mut qp.sends, 0, || Ok(()))?;
        qp.sends.fill(&self.streams[0].stamp.message(self.size));
        self.send(qp, groups, gauge).inspect_err(|_| self.ended = now())?;
        self.await_echoes(qp)
    }

    fn send(&mut self, qp: &mut DataQp, groups: &[Destination], gauge: &Gauge) -> rdma::Result<()> {
        let chain = if self.sampler.is_some() { CHAIN_WITH_ECHOES } else { CHAIN }.min(qp.sends.depth() / 2).max(1);
        let start = now();
        let began = *self.began.get_or_insert(start);
        let stop_at = self.duration.map(|duration| began + duration);
        // After an outage the schedule starts afresh: making up for it would be a burst that nobody asked for.
        let mut schedule = Schedule { start, first: self.sent_to_all(), pacer: self.pacer };
        let timed = stop_at.is_some() || self.pacer.is_some() || self.sampler.is_some();
        // Groups take turns by the chain. One group needs the clock and the stop flag less often.
        let stride =
            if groups.len() == 1 && self.sampler.is_none() { chain.max(qp.sends.depth()) } else { chain } as u64;
        let mut idle_since = None;
        loop {
            let sent = self.sent_to_all();
            gauge.sent.store(sent, Relaxed);
            let time = if timed { now() } else { start };
            let next_due = schedule.due_at(sent).unwrap_or(time);
            if sent >= self.count || gauge.stop.load(Relaxed) || stop_at.is_some_and(|stop| next_due.max(time) >= stop)
            {
                self.wait_for_sends(qp, 0)?;
                // Waiting for a message that was then not sent is no part of the blast.
                self.ended = idle_since.unwrap_or_else(now).max(schedule.end_of(sent));
                return Ok(());
            }
            if next_due > time {
                idle_since.get_or_insert(time);
                self.idle(qp, next_due - time)?;
                continue;
            }
            if let Some(pacer) = self.pacer.filter(|_| self.steady) {
                schedule.start += pacer.excess(time - next_due);
            }
            // A round that an outage cut short is finished first, so that all groups get the same count.
            let due = schedule.due_by(time).min(self.count).clamp(sent + 1, sent + stride).max(self.streams[0].next);
            for (group, destination) in groups.iter().enumerate() {
                self.send_to(qp, group, destination, due, chain, (time, &schedule))?;
            }
            idle_since = None;
        }
    }

    #[inline]
    fn send_to(
        &mut self,
        qp: &mut DataQp,
        group: usize,
        destination: &Destination,
        until: u64,
        chain: usize,
        (time, schedule): (Duration, &Schedule),
    ) -> rdma::Result<()> {
        while self.streams[group].next < until {
            let Stream { stamp, next: mut sequence } = self.streams[group];
            let wanted = ((until - sequence) as usize).min(chain);
            self.wait_for_sends(qp, qp.sends.depth() - wanted)?;
            let count = wanted.min(qp.sends.room());
            // Counted first: if the post fails, part of the chain may have left.
            self.streams[group].next += count as u64;
            let write = |slot: &mut [u8], word| slot[..DATA_HEADER_BYTES].copy_from_slice(&stamp.header(word));
            match self.sampler.as_mut().filter(|_| group == 0) {
                // With one group, every slot names its stream already.
                None if self.streams.len() == 1 => {
                    let mut number = stamp.number(sequence);
                    qp.sends.post(destination, count, self.size, |slot| {
                        slot[Number::PLACE].copy_from_slice(&number.bytes());
                        number = number.next();
                    })?
                }
                None => qp.sends.post(destination, count, self.size, |slot| {
                    write(slot, sequence);
                    sequence += 1;
                })?,
                Some(sampler) => qp.sends.post(destination, count, self.size, |slot| {
                    let eligible = is_eligible(sequence, schedule.pacer.map_or(chain as u64, |pacer| pacer.burst));
                    let tag = eligible.then(|| sampler.sample(time, schedule.due_at(sequence), sequence)).flatten();
                    write(slot, tag.map_or(sequence, |tag| wire::echo_word(sequence, tag)));
                    sequence += 1;
                })?,
            }
            take_echoes(self.run, &mut self.sampler, &mut qp.echoes)?;
        }
        Ok(())
    }

    #[inline]
    fn wait_for_sends(&mut self, qp: &mut DataQp, in_flight: usize) -> rdma::Result<()> {
        wait::for_sends(&mut qp.sends, in_flight, || take_echoes(self.run, &mut self.sampler, &mut qp.echoes).map(drop))
    }

    fn idle(&mut self, qp: &mut DataQp, remaining: Duration) -> rdma::Result<()> {
        if self.sampler.is_none() {
            wait::towards(remaining);
        } else if !take_echoes(self.run, &mut self.sampler, &mut qp.echoes)? {
            // Sleeping would add its wake-up to every round trip.
            thread::yield_now();
        }
        Ok(())
    }

    fn await_echoes(&mut self, qp: &mut DataQp) -> rdma::Result<()> {
        let mut last_echo = now();
        while self.sampler.as_ref().is_some_and(|sampler| !sampler.all_answered()) && now() < last_echo + ECHO_PATIENCE
        {
            if take_echoes(self.run, &mut self.sampler, &mut qp.echoes)? {
                last_echo = now();
            }
            thread::yield_now();
        }
        Ok(())
    }
}

/// A pacer, anchored at the message with which the loop started.
struct Schedule {
    start: Duration,
    first: u64,
    pacer: Option<Pacer>,
}

impl Schedule {
    #[inline]
    fn due_at(&self, sequence: u64) -> Option<Duration> {
        self.pacer.map(|pacer| self.start.saturating_add(pacer.due_at(sequence - self.first)))
    }

    /// When the period of the message before `sequence` is over.
    fn end_of(&self, sequence: u64) -> Duration {
        self.start.saturating_add(self.pacer.map_or(Duration::ZERO, |pacer| pacer.time_for(sequence - self.first)))
    }

    #[inline]
    fn due_by(&self, time: Duration) -> u64 {
        self.pacer.map_or(u64::MAX, |pacer| pacer.due_by(time - self.start).saturating_add(self.first))
    }
}

/// One message in each burst may be sampled, at a scattered place, since the first of a burst waits least.
fn is_eligible(sequence: u64, burst: u64) -> bool {
    sequence % burst == ((sequence / burst).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) % burst
}

/// Returns whether an echo of this run came.
#[inline]
fn take_echoes(run: RunId, sampler: &mut Option<Sampler>, ring: &mut RecvRing) -> rdma::Result<bool> {
    let Some(sampler) = sampler else { return Ok(false) };
    let mut any = false;
    let datagrams = ring.poll()?;
    let time = if datagrams.is_empty() { Duration::ZERO } else { now() };
    for datagram in datagrams {
        if let Packet::Control(Control { run: echoed, message: Message::Echo { member, tag, sequence }, .. }) =
            wire::decode(datagram.payload())
            && echoed == run
        {
            sampler.echo(time, member, tag, sequence);
            any = true;
        }
    }
    Ok(any)
}
