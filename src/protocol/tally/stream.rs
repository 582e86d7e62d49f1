//! One sequence of messages, as one receiving QP sees it.

use std::time::Duration;

use super::{Received, ready::ReadyTimer};
use crate::{
    measure::{
        ledger::{Arrival, Ledger},
        series::Series,
    },
    model::Peer,
    protocol::{
        account::{Break, StreamAccount},
        message::Probe,
        wire::{DATA_HEADER_BYTES, Data, PATTERN, RunId, Stamp},
    },
};

/// Only the longest breaks are kept.
const MAX_BREAKS: usize = 64;
const SHORTEST_BREAK: Duration = Duration::from_millis(1);

pub struct Stream {
    pub run: RunId,
    pub number: u16,
    pub ledger: Ledger,
    pub last_heard: Duration,
    pub(super) source: Option<Peer>,
    pub(super) corrupted: u64,
    pub(super) peak_backlog: usize,
    stamp: Stamp,
    /// Unknown until the first intact message; no packet has this length.
    size: usize,
    ready: Option<ReadyTimer>,
    /// The first and the latest arrival of new data.
    arrived: Option<(Duration, Duration)>,
    arrivals: Series,
    breaks: Vec<Break>,
}

impl Stream {
    pub fn new(now: Duration, run: RunId, number: u16) -> Self {
        Self {
            run,
            number,
            ledger: Ledger::default(),
            last_heard: now,
            source: None,
            corrupted: 0,
            peak_backlog: 0,
            stamp: Stamp::new(run, number, 0),
            size: usize::MAX,
            ready: None,
            arrived: None,
            arrivals: Series::default(),
            breaks: Vec::new(),
        }
    }

    pub fn first_arrival(&self) -> Option<Duration> {
        self.arrived.map(|(first, _)| first)
    }

    /// The fast path: takes packets while each is exactly the next message. Returns how many, and the first that is not.
    #[inline]
    pub(super) fn take_in_order<R: Received>(
        &mut self,
        now: Duration,
        packets: &mut impl Iterator<Item = R>,
    ) -> (u64, Option<R>) {
        let Some(pattern) = PATTERN.get(DATA_HEADER_BYTES..self.size) else { return (0, packets.next()) };
        let (stamp, first, bytes) = (self.stamp, self.ledger.next(), pattern.len());
        // A call to memcmp costs more than comparing a short payload as two blocks that may overlap.
        let (next, unusual) = match bytes {
            32..=64 => skip_in_order(stamp, first, bytes, packets, has_ends_of::<32>(pattern)),
            65..=128 => skip_in_order(stamp, first, bytes, packets, has_ends_of::<64>(pattern)),
            _ => skip_in_order(stamp, first, bytes, packets, |payload| payload == pattern),
        };
        if let taken @ 1.. = next - first {
            self.ledger.advance(taken);
            self.note_arrivals(now, taken);
        }
        (next - first, unusual)
    }

    /// Takes a message whose header is intact. Returns whether it was whole and new.
    pub(super) fn take(&mut self, now: Duration, data: Data, size: usize, from: Peer) -> bool {
        (self.last_heard, self.source) = (now, Some(from));
        if !data.payload_intact {
            self.corrupted += 1;
            return false;
        }
        if size != self.size {
            (self.size, self.stamp) = (size, Stamp::new(self.run, self.number, size));
        }
        match self.ledger.record(data.sequence) {
            Arrival::Duplicate | Arrival::TooLate => return false,
            Arrival::Ahead { skipped: lost @ 1.. } => self.note_break(now, lost),
            Arrival::Ahead { .. } | Arrival::Reordered => {}
        }
        self.note_arrivals(now, 1);
        true
    }

    pub(super) fn take_probe(&mut self, now: Duration, probe: Probe, from: Peer) {
        (self.last_heard, self.source) = (now, Some(from));
        match &mut self.ready {
            Some(timer) => timer.refine(now, probe.age),
            // If data came first, the path was open before this probe, and nobody knows since when.
            None if self.arrived.is_some() => {}
            None => self.ready = Some(ReadyTimer::new(now, probe.age, probe.previous_age)),
        }
    }

    #[inline]
    fn note_arrivals(&mut self, now: Duration, count: u64) {
        let first = self.first_arrival().unwrap_or(now);
        (self.arrived, self.last_heard) = (Some((first, now)), now);
        self.arrivals.add(now.saturating_sub(first).as_micros() as u64, count);
    }

    fn note_break(&mut self, now: Duration, lost: u64) {
        let Some((_, last)) = self.arrived else { return };
        let length = now.saturating_sub(last);
        if length >= SHORTEST_BREAK {
            self.breaks.push(Break { start: last, length, lost });
        }
        if self.breaks.len() > MAX_BREAKS {
            let shortest = (0..self.breaks.len()).min_by_key(|&index| self.breaks[index].length);
            self.breaks.remove(shortest.unwrap_or_default());
        }
    }

    pub(super) fn close(self, joined_at: Duration) -> StreamAccount {
        StreamAccount {
            source: self.run.nonce,
            lane: 0,
            stream: self.number,
            corrupted: self.corrupted,
            ready: self.ready.map(|timer| timer.bounds(joined_at)),
            first_arrival: self.first_arrival(),
            span: self.arrived.map_or(Duration::ZERO, |(first, last)| last - first),
            counts: self.ledger.close(),
            arrivals: self.arrivals,
            breaks: self.breaks,
            peak_backlog: self.peak_backlog as u32,
        }
    }
}

/// Passes over the intact messages that count up from `first`. Returns the next number, and the packet that was not it.
/// Out of line, it has every register to itself.
#[inline(never)]
fn skip_in_order<R: Received>(
    stamp: Stamp,
    first: u64,
    payload_bytes: usize,
    packets: &mut impl Iterator<Item = R>,
    is_intact: impl Fn(&[u8]) -> bool,
) -> (u64, Option<R>) {
    let mut next = stamp.number(first);
    for packet in packets {
        match packet.bytes().split_first_chunk() {
            Some((header, payload))
                if payload.len() == payload_bytes && stamp.is_header(header, next) && is_intact(payload) =>
            {
                next = next.next()
            }
            _ => return (next.word(), Some(packet)),
        }
    }
    (next.word(), None)
}

#[inline(always)]
fn has_ends_of<const N: usize>(pattern: &[u8]) -> impl Fn(&[u8]) -> bool {
    let ends = |bytes: &[u8]| Some((*bytes.first_chunk::<N>()?, *bytes.last_chunk::<N>()?));
    let (head, tail) = ends(pattern).expect("the pattern holds a block");
    move |payload| payload.first_chunk() == Some(&head) && payload.last_chunk() == Some(&tail)
}
