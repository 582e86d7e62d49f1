//! The schedule of `mesh`: which ranks send, and when.

use super::roster::Roster;
use crate::{
    model::Parameters,
    protocol::{
        credit,
        message::{Stage, Turn},
    },
};

pub struct Turns {
    /// In order, and each once.
    pub senders: Vec<u16>,
    pub all_at_once: bool,
    /// A hash of the flags that all ranks must share.
    pub flags: u64,
    /// One for each sending QP, receiving QP and group.
    pub deliveries_per_pair: usize,
    /// What one sender puts into each receive queue.
    messages_per_sender: u64,
    waits_for_receivers: bool,
    taken: usize,
    /// Messages sent since every receive queue was last known to be empty.
    unflushed: u64,
}

impl Turns {
    pub fn new(senders: Vec<u16>, all_at_once: bool, flags: u64, parameters: &Parameters) -> Self {
        let messages_per_sender = parameters.count.unwrap_or(u64::MAX).saturating_mul(parameters.streams() as u64);
        let deliveries_per_pair = parameters.streams() * usize::from(parameters.qps);
        let waits_for_receivers = parameters.waits_for_receivers();
        Self {
            senders,
            all_at_once,
            flags,
            deliveries_per_pair,
            messages_per_sender,
            waits_for_receivers,
            taken: 0,
            unflushed: 0,
        }
    }

    pub(super) fn sends(&self, rank: u16) -> bool {
        self.senders.binary_search(&rank).is_ok()
    }

    /// How many of the senders are there.
    pub(super) fn sources(&self, roster: &Roster) -> u16 {
        self.senders.iter().filter(|&&rank| roster.heard_in_place(rank.into()) > 0).count() as u16
    }

    /// The stage after `finished`; `None` when every sender has had its turn.
    pub(super) fn next(&mut self, finished: &Stage, roster: &Roster) -> Option<Stage> {
        let waiting = self.senders.get(self.taken..).filter(|waiting| !waiting.is_empty())?;
        let ranks = roster.members().iter().filter(|member| member.is_gated());
        let room = credit::room(ranks.map(|member| member.queue_depth as usize).min().unwrap_or(0));
        // A source that waits for credits needs room for one message at least.
        let together = match (self.all_at_once, self.waits_for_receivers) {
            (false, _) => &waiting[..1],
            (true, false) => waiting,
            (true, true) => &waiting[..waiting.len().min(room as usize)],
        };
        let messages = self.messages_per_sender.saturating_mul(together.len() as u64);
        let earlier = if *finished == Stage::Flush { 0 } else { self.unflushed };
        self.unflushed = earlier.saturating_add(messages);
        // So that a slow rank does not lose one sender's messages for those of the sender before.
        if earlier > 0 && self.unflushed > room {
            return Some(Stage::Flush);
        }
        self.taken += together.len();
        let (ranks, sources) = (together[0]..together[together.len() - 1] + 1, together.len() as u16);
        Some(Stage::Send(Turn { ranks, sources, credits: self.waits_for_receivers && messages > room }))
    }
}
