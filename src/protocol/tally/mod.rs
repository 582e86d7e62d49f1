//! Sorts what one receiving QP hears on the group, and counts it.

mod foreign;
mod lanes;
mod ready;
mod stream;

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    num::NonZeroU16,
    time::Duration,
};

use foreign::ForeignTraffic;
pub use lanes::{Lanes, SharedTally, Survey};
pub use ready::ReadyTimer;
pub use stream::Stream;

use super::{
    MAX_OPEN_STREAMS,
    credit::{Grant, Grants},
    message::Message,
    wire::{self, Data, Packet, RunId, Session},
};
use crate::model::Peer;

/// Ended runs whose stragglers are still recognised.
const REMEMBERED_RUNS: usize = 256;

/// A packet, with its sender worked out only on demand.
pub trait Received {
    fn bytes(&self) -> &[u8];
    fn source(&self) -> Peer;
}

impl Received for (&[u8], Peer) {
    fn bytes(&self) -> &[u8] {
        self.0
    }

    fn source(&self) -> Peer {
        self.1
    }
}

/// What the tally cannot deal with by counting.
#[derive(Debug, PartialEq)]
pub enum Notice {
    /// A control packet, or one of another version.
    Packet {
        from: Peer,
        packet: Packet,
    },
    EchoWanted {
        from: Peer,
        run: RunId,
        tag: NonZeroU16,
        sequence: u64,
    },
    /// A credit that the receive loop has no way to send.
    Grant(Grant),
}

/// It has cache lines of its own, since each QP's is locked by another thread.
#[repr(align(128))]
pub struct Tally {
    session: Session,
    /// What this process sends, if the adapter loops it back.
    own: Option<RunId>,
    streams: Vec<Stream>,
    places: HashMap<(RunId, u16), usize>,
    /// The stream that most likely owns the next packet.
    hot: usize,
    ended: VecDeque<RunId>,
    foreign: ForeignTraffic,
    last_other_session: Option<Duration>,
    pub grants: Grants,
}

impl Tally {
    pub fn new(session: Session, own: Option<RunId>, grants: Grants) -> Self {
        Self {
            session,
            own,
            grants,
            streams: Vec::new(),
            places: HashMap::new(),
            hot: 0,
            ended: VecDeque::new(),
            foreign: ForeignTraffic::default(),
            last_other_session: None,
        }
    }

    /// Counts one poll's packets. `backlog` is how many have been taken since the queue was last found empty,
    /// which is at least as many as ever waited in it at once.
    #[inline]
    pub fn take<R: Received>(
        &mut self,
        now: Duration,
        backlog: usize,
        packets: impl IntoIterator<Item = R>,
        mut notify: impl FnMut(Notice),
    ) {
        let mut packets = packets.into_iter();
        loop {
            let unusual = match self.streams.get_mut(self.hot) {
                Some(stream) => {
                    let (taken, unusual) = stream.take_in_order(now, &mut packets);
                    self.grants.count(stream.run, None, taken);
                    unusual
                }
                None => packets.next(),
            };
            let Some(packet) = unusual else { break };
            self.take_unusual(now, packet.bytes(), packet.source(), &mut notify);
        }
        let backlog = backlog.min(self.grants.queue_depth);
        // An older stream has seen every backlog that a newer one has.
        let newer = self.streams.iter_mut().rev().take_while(|stream| stream.peak_backlog < backlog);
        newer.for_each(|stream| stream.peak_backlog = backlog);
    }

    #[inline(never)]
    fn take_unusual(&mut self, now: Duration, bytes: &[u8], from: Peer, notify: &mut dyn FnMut(Notice)) {
        match wire::decode(bytes) {
            Packet::Data(data) if data.header_intact => self.take_data(now, data, bytes.len(), from, notify),
            Packet::Control(control) => {
                if let Message::Probe(probe) = control.message
                    && let Some(place) = self.open(now, control.run, probe.stream)
                {
                    self.streams[place].take_probe(now, probe, from);
                }
                match control.message {
                    // The stream is opened so that the grants end with it.
                    Message::Ask(ask) if self.open(now, control.run, 0).is_some() => {
                        self.grants.hear(control.run, ask, from)
                    }
                    Message::Ask(_) => {}
                    _ => notify(Notice::Packet { from, packet: Packet::Control(control) }),
                }
            }
            packet => {
                let claimed = match packet {
                    Packet::Data(data) => self.places.get(&(data.run, data.stream)).copied(),
                    _ => None,
                };
                // Whatever comes from a sender's data QP is its own message, however damaged.
                let sent_by = |place: &usize| self.streams[*place].source == Some(from);
                match (claimed.filter(sent_by).or_else(|| (0..self.streams.len()).find(sent_by)), packet) {
                    (Some(place), _) => self.streams[place].corrupted += 1,
                    (None, packet @ Packet::OtherVersion { .. }) => notify(Notice::Packet { from, packet }),
                    (None, _) => self.foreign.count(now),
                }
            }
        }
    }

    fn take_data(&mut self, now: Duration, data: Data, size: usize, from: Peer, notify: &mut dyn FnMut(Notice)) {
        let Some(place) = self.open(now, data.run, data.stream) else { return };
        self.hot = place;
        let stream = &mut self.streams[place];
        let (highest, is_new) = (stream.ledger.next(), stream.take(now, data, size, from));
        self.grants.count(data.run, Some(from), stream.ledger.next() - highest);
        if let Some(tag) =
            data.echo.filter(|_| is_new && self.own != Some(data.run) && data.run.session == self.session)
        {
            notify(Notice::EchoWanted { from, run: data.run, tag, sequence: data.sequence });
        }
    }

    fn open(&mut self, now: Duration, run: RunId, number: u16) -> Option<usize> {
        if let Some(&place) = self.places.get(&(run, number)) {
            return Some(place);
        }
        // Another session's run is counted only while it is given credits.
        if run.session != self.session && !self.grants.knows(run) {
            self.last_other_session = Some(now);
            return None;
        }
        if self.streams.len() >= MAX_OPEN_STREAMS || self.ended.contains(&run) {
            return None;
        }
        self.places.insert((run, number), self.streams.len());
        self.streams.push(Stream::new(now, run, number));
        Some(self.streams.len() - 1)
    }

    pub fn streams(&self) -> &[Stream] {
        &self.streams
    }

    /// Stops counting these runs, for good, and gives their streams.
    fn end(&mut self, ended: impl Fn(RunId) -> bool) -> Vec<Stream> {
        let streams = self.remove(|stream| ended(stream.run));
        self.ended.extend(streams.iter().map(|stream| stream.run).collect::<BTreeSet<_>>());
        self.ended.drain(..self.ended.len().saturating_sub(REMEMBERED_RUNS));
        streams
    }

    fn remove(&mut self, mut unwanted: impl FnMut(&Stream) -> bool) -> Vec<Stream> {
        let removed: Vec<_> = self.streams.extract_if(.., |stream| unwanted(stream)).collect();
        if !removed.is_empty() {
            self.places =
                self.streams.iter().zip(0..).map(|(stream, place)| ((stream.run, stream.number), place)).collect();
            let left: BTreeSet<_> = self.streams.iter().map(|stream| stream.run).collect();
            self.grants.end(|run| !left.contains(&run));
        }
        removed
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv6Addr;

    use super::*;
    use crate::{
        model::{Gid, Lid, Qpn},
        protocol::wire::Stamp,
    };

    const SENDER: Peer = Peer { gid: Gid(Ipv6Addr::LOCALHOST), lid: Lid(1), qpn: Qpn(5) };
    const STRANGER: Peer = Peer { qpn: Qpn(6), ..SENDER };

    fn run(session: &str, nonce: u32) -> RunId {
        RunId { session: Session::named(session), nonce }
    }

    fn message(run: RunId, sequence: u64, size: usize) -> Vec<u8> {
        let stamp = Stamp::new(run, 0, size);
        let mut message = stamp.message(size);
        message[..wire::DATA_HEADER_BYTES].copy_from_slice(&stamp.header(sequence));
        message
    }

    fn tally_of(packets: &[(Vec<u8>, Peer)]) -> Tally {
        let mut tally = Tally::new(Session::named(""), None, Grants::new(0, (0, 1), 8));
        tally.take(Duration::ZERO, 3, packets.iter().map(|(bytes, from)| (&bytes[..], *from)), |_| {});
        tally
    }

    #[test]
    fn damage_to_any_byte_is_corrupted_and_stays_lost() {
        let ours = run("", 1);
        for size in [32, 33, 47, 48, 63, 64, 65, 96, 97, 100, 129, 160, 161, 1024] {
            for index in 0..size {
                let mut packets = [0, 1, 2].map(|sequence| (message(ours, sequence, size), SENDER));
                packets[1].0[index] ^= 0x40;
                let mut tally = tally_of(&packets);
                let account = tally.end(|run| run == ours).remove(0).close(Duration::ZERO);
                let seen = (account.corrupted, account.counts.received, account.counts.lost, tally.foreign.packets);
                assert_eq!(seen, (1, 2, 1, 0), "byte {index} of {size}");
            }
        }
    }

    #[test]
    fn other_runs_sessions_and_programs_never_mix() {
        let (ours, restarted, other_session) = (run("", 1), run("", 2), run("nightly", 1));
        let mut tally = tally_of(&[
            (message(ours, 0, 64), SENDER),
            (message(restarted, 1, 64), STRANGER),
            (message(other_session, 1, 64), STRANGER),
            (vec![0; 64], Peer { qpn: Qpn(7), ..SENDER }),
            (message(ours, 2, 64), SENDER),
        ]);
        assert_eq!((tally.streams.len(), tally.foreign.packets), (2, 1));
        let account = tally.end(|run| run == ours).remove(0).close(Duration::ZERO);
        assert_eq!((account.counts.lost_ranges, account.peak_backlog), (vec![[1, 1]], 3));
    }
}
