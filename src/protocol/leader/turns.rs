//! The schedule of `mesh`: which ranks send, and when.

use super::roster::Roster;
use crate::{
    model::{Parameters, Standing},
    protocol::message::Stage,
};

pub struct Turns {
    /// In order, and each once.
    pub senders: Vec<u16>,
    pub all_at_once: bool,
    /// A hash of the flags that all ranks must share.
    pub flags: u64,
    /// One for each sending QP, receiving QP and group.
    pub deliveries_per_pair: usize,
    /// What one turn puts into each receive queue.
    messages_per_turn: u64,
    taken: usize,
    /// Messages sent since every receive queue was last known to be empty.
    unflushed: u64,
}

impl Turns {
    pub fn new(senders: Vec<u16>, all_at_once: bool, flags: u64, parameters: &Parameters) -> Self {
        let messages_per_turn = parameters.count.unwrap_or(u64::MAX).saturating_mul(parameters.streams() as u64);
        let deliveries_per_pair = parameters.streams() * usize::from(parameters.qps);
        Self { senders, all_at_once, flags, deliveries_per_pair, messages_per_turn, taken: 0, unflushed: 0 }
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
        let sent = *finished != Stage::Flush;
        self.unflushed = if sent { self.unflushed.saturating_add(self.messages_per_turn) } else { 0 };
        let &rank = self.senders.get(self.taken)?;
        // So that a slow rank does not lose one sender's messages for those of the sender before.
        let ranks = roster.members().iter().filter(|member| member.is_present() && member.standing == Standing::Gated);
        let shallowest = ranks.map(|member| u64::from(member.identity.queue_depth)).min().unwrap_or(0);
        if sent && self.unflushed.saturating_add(self.messages_per_turn) > shallowest * 3 / 4 {
            return Some(Stage::Flush);
        }
        self.taken = if self.all_at_once { self.senders.len() } else { self.taken + 1 };
        Some(Stage::Send { rank: (!self.all_at_once).then_some(rank) })
    }
}
