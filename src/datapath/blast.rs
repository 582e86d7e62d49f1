//! The send loop of one QP.

use std::{
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    thread,
    time::Duration,
};

use super::{credits::CreditQp, now, wait};
use crate::{
    measure::{latency::Sampler, pacer::Pacer},
    model::{Parameters, Pauses},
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
/// How long the loop polls for a credit before it sleeps. An interrupt costs about as much.
const CREDIT_SPIN: Duration = Duration::from_micros(50);
/// A paced loop that is this late has lost its CPU to another thread. It then stops spinning for a while.
const TIME_SLICE: Duration = Duration::from_micros(500);
const CROWDED_FOR: Duration = Duration::from_secs(1);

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

/// What a send loop shares with the other loops and its owner.
#[derive(Clone, Copy)]
pub struct Surroundings<'a> {
    pub groups: &'a [Destination],
    pub gauge: &'a Gauge,
    /// Set when the blast waits for its receivers.
    pub credits: Option<&'a CreditQp>,
}

/// One QP's messages to every group. It outlives its QP, so that it can go on after an outage.
pub struct Blast {
    run: RunId,
    size: usize,
    count: u64,
    duration: Option<Duration>,
    pacer: Option<Pacer>,
    streams: Vec<Stream>,
    /// Messages that were claimed from the window, and have not been reported to it as complete.
    claimed: u64,
    /// When the loop last looked at the clock, or had last waited for credits.
    last_awake: Duration,
    /// Until then the loop takes its CPU to be shared.
    crowded_until: Duration,
    ended: Duration,
    pub sampler: Option<Sampler>,
    pub began: Option<Duration>,
    pub pauses: Pauses,
    /// To each group: numbers that were passed over, because they fell due during an outage.
    pub unsent: u64,
}

impl Blast {
    /// `sampling` is the gap between latency samples, and how many receivers echo them.
    pub fn new(run: RunId, parameters: &Parameters, qp: u16, sampling: Option<(Duration, usize)>) -> Self {
        let size = parameters.size_bytes as usize;
        let stream = |group| Stream { stamp: Stamp::new(run, group * parameters.qps + qp, size), next: 0 };
        let pacer = parameters.rate_per_s.map(|rate| Pacer::new(rate, parameters.burst.into()));
        let burst_gap = pacer.map_or(Duration::ZERO, |pacer| pacer.time_for(pacer.burst));
        Self {
            run,
            size,
            count: parameters.count.unwrap_or(MAX_SEQUENCE),
            duration: parameters.duration(),
            pacer,
            streams: (0..parameters.groups).map(stream).collect(),
            claimed: 0,
            last_awake: Duration::ZERO,
            crowded_until: Duration::ZERO,
            ended: Duration::ZERO,
            sampler: sampling.map(|(gap, receivers)| Sampler::new(gap, burst_gap, receivers)),
            began: None,
            pauses: Pauses::default(),
            unsent: 0,
        }
    }

    /// Messages to each group, and the time from the first post to the last completion. A paced blast's time runs
    /// to the end of its last period, as N messages at a rate of R take N/R.
    pub fn total(&self) -> Total {
        let span = self.began.map_or(Duration::ZERO, |began| self.ended.saturating_sub(began));
        Total { messages: self.next_number(), span }
    }

    /// How long the messages that were sent would take at `--rate`.
    pub fn time_on_schedule(&self) -> Option<Duration> {
        self.pacer.map(|pacer| pacer.time_for(self.sent()))
    }

    /// To each group.
    pub fn sent(&self) -> u64 {
        self.next_number() - self.unsent
    }

    fn next_number(&self) -> u64 {
        self.streams.last().map_or(0, |stream| stream.next)
    }

    /// Sends until the count, the duration or `gauge.stop`, and drains the queue.
    pub fn run(&mut self, qp: &mut DataQp, around: Surroundings) -> rdma::Result<()> {
        wait::for_sends(&mut qp.sends, 0, || Ok(()))?;
        qp.sends.fill(&self.streams[0].stamp.message(self.size));
        let sent = self.send(qp, around).inspect_err(|_| self.ended = now());
        around.credits.inspect(|credits| credits.completed(std::mem::take(&mut self.claimed)));
        sent?;
        self.await_echoes(qp)
    }

    fn send(&mut self, qp: &mut DataQp, around: Surroundings) -> rdma::Result<()> {
        let chain = if self.sampler.is_some() { CHAIN_WITH_ECHOES } else { CHAIN }.min(qp.sends.depth() / 2).max(1);
        // Groups take turns by the chain. One group needs the clock and the stop flag less often.
        let is_plain = around.groups.len() == 1 && self.sampler.is_none() && self.pacer.is_none();
        let stride = if is_plain { chain.max(qp.sends.depth()) } else { chain } as u64;
        wait::wake_on_time();
        if self.began.is_none() {
            self.claim(qp, around, 0)?;
        }
        let stop_at = self.begin(now());
        let mut idle_since = None;
        loop {
            let (sent, time) = (self.next_number(), now());
            around.gauge.sent.store(self.sent(), Relaxed);
            let is_stopped = around.gauge.stop.load(Relaxed);
            if sent < self.count && !is_stopped {
                self.note_lateness(time, sent, idle_since.is_some());
            }
            let next_due = self.pacer.map_or(time, |pacer| pacer.due_at(sent));
            if sent >= self.count || is_stopped || next_due.max(time) >= stop_at {
                self.wait_for_sends(qp, 0)?;
                // Waiting for a message that a stop then called off is no part of the blast.
                let ended = idle_since.filter(|_| is_stopped).unwrap_or_else(now);
                self.ended = self.pacer.map_or(ended, |pacer| pacer.end_of(sent).max(ended));
                return Ok(());
            }
            if next_due > time {
                idle_since.get_or_insert(time);
                self.idle(qp, next_due - time)?;
                continue;
            }
            // A round that an outage cut short is finished first, so that all groups get the same count.
            let due = self.pacer.map_or(u64::MAX, |pacer| pacer.due_by(time));
            let due = due.min(self.count).clamp(sent + 1, sent + stride).max(self.streams[0].next);
            for group in 0..around.groups.len() {
                // A round over many groups takes long without any pause.
                if group > 0 && self.pacer.is_none() {
                    self.note_lateness(now(), sent, false);
                }
                self.send_to(qp, around, group, (due, chain), time)?;
            }
            idle_since = None;
        }
    }

    /// Starts the schedule, or starts it again after an outage. Returns when the blast must stop.
    fn begin(&mut self, now: Duration) -> Duration {
        let (resumes, began) = (self.began.is_some(), *self.began.get_or_insert(now));
        let (sent, stop_at) = (self.next_number(), self.duration.map_or(Duration::MAX, |duration| began + duration));
        if let Some(pacer) = &mut self.pacer {
            // What fell due meanwhile is not sent late, which would be a burst. The receivers count it as lost.
            let missed = if resumes { pacer.due_by(now.min(stop_at)) - pacer.burst } else { 0 };
            let next = missed.min(self.count).max(sent);
            self.streams.iter_mut().for_each(|stream| stream.next = stream.next.max(next));
            self.unsent += next - sent;
            pacer.start(now, next);
        }
        self.last_awake = now;
        stop_at
    }

    #[inline]
    fn note_lateness(&mut self, time: Duration, sent: u64, was_idle: bool) {
        let since_awake = time - std::mem::replace(&mut self.last_awake, time);
        let Some(pacer) = &mut self.pacer else { return self.pauses.note(since_awake) };
        let delay = pacer.give_up_lateness(time, sent);
        if delay >= TIME_SLICE {
            self.crowded_until = time + CROWDED_FOR;
            if was_idle { self.pauses.add(delay) } else { self.pauses.note(delay) }
        }
        self.sampler.iter_mut().for_each(|sampler| sampler.delayed(delay));
    }

    #[inline]
    fn send_to(
        &mut self,
        qp: &mut DataQp,
        around: Surroundings,
        group: usize,
        (until, chain): (u64, usize),
        time: Duration,
    ) -> rdma::Result<()> {
        let destination = &around.groups[group];
        while self.streams[group].next < until {
            let Stream { stamp, next: mut sequence } = self.streams[group];
            let wanted = ((until - sequence) as usize).min(chain);
            self.wait_for_sends(qp, qp.sends.depth() - wanted)?;
            let count @ 1.. = self.claim(qp, around, wanted.min(qp.sends.room()))? else { break };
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
                    let eligible = is_eligible(sequence, self.pacer.map_or(chain as u64, |pacer| pacer.burst));
                    let scheduled = || self.pacer.map(|pacer| pacer.due_at(sequence));
                    let tag = eligible.then(|| sampler.sample(time, scheduled(), sequence)).flatten();
                    write(slot, tag.map_or(sequence, |tag| wire::echo_word(sequence, tag)));
                    sequence += 1;
                })?,
            }
            take_echoes(self.run, &mut self.sampler, &mut qp.echoes)?;
        }
        Ok(())
    }

    /// Waits until the receivers have room, and returns for how many of the wanted messages. After a stop it is 0.
    #[inline]
    fn claim(&mut self, qp: &mut DataQp, around: Surroundings, wanted: usize) -> rdma::Result<usize> {
        let Some(credits) = around.credits else { return Ok(wanted) };
        if credits.window.lock().claim_at_once(wanted as u64) {
            self.claimed += wanted as u64;
            return Ok(wanted);
        }
        let mut waiting_since = None;
        while !around.gauge.stop.load(Relaxed) {
            let time = now();
            if let Some(granted) = credits.claim(time, wanted as u64)? {
                self.last_awake += waiting_since.map_or(Duration::ZERO, |since| time - since);
                self.claimed += granted;
                return Ok(granted as usize);
            }
            let waited = time - *waiting_since.get_or_insert(time);
            if waited >= CREDIT_SPIN {
                self.wait_for_sends(qp, 0)?;
                credits.completed(std::mem::take(&mut self.claimed));
                credits.tell_if_overdue(waited);
            }
            if waited >= CREDIT_SPIN && self.sampler.is_none() {
                credits.sleep(waited)?;
            } else if !take_echoes(self.run, &mut self.sampler, &mut qp.echoes)? {
                // The receiver may need this CPU.
                thread::yield_now();
            }
        }
        Ok(0)
    }

    #[inline]
    fn wait_for_sends(&mut self, qp: &mut DataQp, in_flight: usize) -> rdma::Result<()> {
        wait::for_sends(&mut qp.sends, in_flight, || take_echoes(self.run, &mut self.sampler, &mut qp.echoes).map(drop))
    }

    fn idle(&mut self, qp: &mut DataQp, remaining: Duration) -> rdma::Result<()> {
        let is_crowded = self.last_awake < self.crowded_until;
        if let Some(pacer) = self.pacer.filter(|_| is_crowded && self.sampler.is_none()) {
            wait::without_spinning(remaining.max(pacer.catch_up.min(TIME_SLICE) / 8));
        } else if self.sampler.is_none() {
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
