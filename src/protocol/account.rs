//! A follower's frozen record of one run. Both ends build their reports from it, so they agree.

use std::{collections::HashMap, ops::Range, time::Duration};

use serde::{Deserialize, Serialize};

use super::{
    MAX_WAIT,
    message::{ReadyBounds, Total, Totals},
};
use crate::{
    measure::{ledger::Counts, series::Series},
    model::Incident,
};

/// Times are on the follower's clock.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Account {
    /// What the host adds, as JSON. It comes first, so that it can be read without the rest.
    pub details: String,
    /// One for each receiving QP.
    pub lanes: Vec<LaneAccount>,
    /// Only those of which something was heard, each counted up to its highest number.
    pub streams: Vec<StreamAccount>,
    pub incidents: Vec<Incident>,
    /// When the leader's replies were overdue.
    pub silences: Vec<Range<Duration>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LaneAccount {
    pub foreign: u64,
    pub queue_depth: u32,
}

/// One sending QP's messages to one group, as one receiving QP saw them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StreamAccount {
    /// The source's nonce.
    pub source: u32,
    pub lane: u16,
    pub stream: u16,
    pub counts: Counts,
    pub corrupted: u64,
    pub ready: Option<ReadyBounds>,
    pub first_arrival: Option<Duration>,
    /// From the first poll that held a message to the last.
    pub span: Duration,
    /// Messages by microseconds since the first.
    pub arrivals: Series,
    pub breaks: Vec<Break>,
    /// An upper bound on the messages that waited in the receive queue at once.
    pub peak_backlog: u32,
}

/// A pause in a stream during which messages were lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Break {
    pub start: Duration,
    pub length: Duration,
    pub lost: u64,
}

impl Account {
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).expect("a Vec takes any account")
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes).ok().filter(|account: &Self| account.streams.iter().all(StreamAccount::is_sane))
    }

    pub fn decode_details(bytes: &[u8]) -> Option<&str> {
        postcard::from_bytes(bytes).ok()
    }

    pub fn first_arrival(&self) -> Option<Duration> {
        self.streams.iter().filter_map(|stream| stream.first_arrival).min()
    }

    /// Takes the streams out, to be asked for by source.
    pub fn take_streams(&mut self) -> HeardStreams {
        let keyed = self.streams.drain(..).map(|heard| ((heard.source, heard.lane, heard.stream), heard));
        HeardStreams { streams: keyed.collect(), lanes: self.lanes.len() as u16 }
    }
}

pub struct HeardStreams {
    streams: HashMap<(u32, u16, u16), StreamAccount>,
    lanes: u16,
}

impl HeardStreams {
    /// Every stream of one source on every lane, heard or not. Without totals, only the gaps seen count as lost.
    pub fn close(&mut self, source: u32, streams: usize, totals: Option<&Totals>) -> Vec<StreamAccount> {
        let all = (0..self.lanes).flat_map(|lane| (0..streams as u16).map(move |stream| (lane, stream)));
        let close = |(lane, stream)| {
            let unheard = || StreamAccount { source, lane, stream, ..StreamAccount::default() };
            let heard = self.streams.remove(&(source, lane, stream)).unwrap_or_else(unheard);
            heard.close(totals.and_then(|totals| totals.of_stream(stream.into())).unwrap_or_default())
        };
        all.map(close).collect()
    }
}

impl StreamAccount {
    fn close(mut self, total: Total) -> Self {
        let lost = self.counts.lose_tail(total.messages);
        if let Some(first) = self.first_arrival.filter(|_| lost > 0 && total.span > self.span) {
            self.breaks.push(Break { start: first + self.span, length: total.span - self.span, lost });
        }
        self
    }

    fn is_sane(&self) -> bool {
        let times = self.breaks.iter().flat_map(|pause| [pause.start, pause.length]);
        times.chain(self.first_arrival).chain([self.span]).all(|time| time <= 1000 * MAX_WAIT) && self.counts.is_sane()
    }
}
