//! How one receiving QP shares its queue among the sources that ask.

use std::collections::BTreeMap;

use super::room;
use crate::{
    model::{Peer, Qpn},
    protocol::{
        message::{Ask, Credit},
        wire::RunId,
    },
};

/// Credits for each window's worth of messages, so that one or two may be lost without a wait.
const CREDITS_PER_WINDOW: u64 = 4;
/// The most that one source may have on its way. More would only wait in the queue.
const LARGEST_WINDOW: u64 = 2048;

#[derive(Debug, PartialEq)]
pub struct Grant {
    pub run: RunId,
    /// `None` for an answer that goes back through the leader.
    pub to: Option<Peer>,
    pub credit: Credit,
}

/// One source's blast. Messages are counted over all its QPs and groups.
#[derive(Default)]
struct Flow {
    /// Its port, as its packets on the group show it.
    port: Option<Peer>,
    credit_qpn: Qpn,
    sources: u16,
    /// The sum of its streams' highest numbers, which misses what was lost at their ends.
    numbered: u64,
    /// What the source last said it had sent. Later arrivals are not added to it: the question may have overtaken
    /// them, and a message that is counted twice would widen the window for good.
    sent: u64,
    limit: u64,
    /// How much must have left the queue for the next credit.
    next_credit: u64,
}

impl Flow {
    /// Messages that are known to need no buffer any more.
    fn gone(&self) -> u64 {
        self.numbered.max(self.sent)
    }

    fn promised(&self) -> u64 {
        self.limit.saturating_sub(self.gone())
    }
}

/// A question that came by unicast, and so has overtaken the queue.
struct Waiting {
    ask: Ask,
    /// Packets to take before the queue has surely turned over; `None` until a poll has begun after the question.
    ahead: Option<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Occasion {
    Progress,
    AskedOnGroup,
    AskedByLeader,
}

pub struct Grants {
    /// Names this QP. Its source and limit are filled in for each grant.
    own: Credit,
    pub queue_depth: usize,
    flows: BTreeMap<RunId, Flow>,
    waiting: BTreeMap<RunId, Waiting>,
    /// Over all flows.
    promised: u64,
    due: Vec<Grant>,
}

impl Grants {
    pub fn new(receiver: u64, (lane, lanes): (u16, u16), queue_depth: usize) -> Self {
        let (flows, waiting, promised, due) = Default::default();
        Self {
            own: Credit { source: 0, receiver, lane, lanes, limit: 0, is_answer: false },
            queue_depth,
            flows,
            waiting,
            promised,
            due,
        }
    }

    /// A question that came on the group, behind all that its source had sent.
    pub(in crate::protocol) fn hear(&mut self, run: RunId, ask: Ask, from: Peer) {
        self.flows.entry(run).or_default().port = Some(from);
        self.answer(run, ask, Occasion::AskedOnGroup);
    }

    pub(in crate::protocol) fn hear_from_leader(&mut self, run: RunId, ask: Ask) {
        self.waiting.entry(run).or_insert(Waiting { ask, ahead: None });
    }

    /// `numbered` is how far a stream's highest number has risen.
    #[inline]
    pub(in crate::protocol) fn count(&mut self, run: RunId, from: Option<Peer>, numbered: u64) {
        let Some(flow) = self.flows.get_mut(&run) else { return };
        self.promised -= flow.promised();
        flow.numbered = flow.numbered.saturating_add(numbered);
        self.promised += flow.promised();
        flow.port = from.or(flow.port);
        if flow.gone() >= flow.next_credit {
            self.grant(run, Occasion::Progress);
        }
    }

    /// Call it after every poll, with the packets taken. Returns the credits to send, once their buffers are posted.
    pub fn polled(&mut self, taken: usize, is_empty: bool) -> impl Iterator<Item = Grant> {
        if !self.waiting.is_empty() {
            for (run, Waiting { ask, ahead }) in std::mem::take(&mut self.waiting) {
                let left = |ahead: usize| if is_empty { 0 } else { ahead.saturating_sub(taken) };
                match ahead.map_or(self.queue_depth, left) {
                    0 => self.answer(run, ask, Occasion::AskedByLeader),
                    ahead => drop(self.waiting.insert(run, Waiting { ask, ahead: Some(ahead) })),
                }
            }
        }
        self.due.drain(..)
    }

    pub(in crate::protocol) fn knows(&self, run: RunId) -> bool {
        self.flows.contains_key(&run) || self.waiting.contains_key(&run)
    }

    /// Takes back what was promised to these sources.
    pub(in crate::protocol) fn end(&mut self, has_ended: impl Fn(RunId) -> bool) {
        self.flows.retain(|&run, _| !has_ended(run));
        self.waiting.retain(|&run, _| !has_ended(run));
        self.promised = self.flows.values().map(Flow::promised).sum();
    }

    fn answer(&mut self, run: RunId, ask: Ask, occasion: Occasion) {
        let flow = self.flows.entry(run).or_default();
        self.promised -= flow.promised();
        (flow.credit_qpn, flow.sources, flow.sent) = (ask.credit_qpn, ask.sources, flow.sent.max(ask.sent));
        self.promised += flow.promised();
        self.grant(run, occasion);
    }

    fn grant(&mut self, run: RunId, occasion: Occasion) {
        let (room, flows) = (room(self.queue_depth), self.flows.len() as u64);
        let Some(flow) = self.flows.get_mut(&run) else { return };
        // A lone source leaves half for the next, which could otherwise wait for as long as this one stands still.
        let share = (room / flows.max(flow.sources.into()).max(2)).min(LARGEST_WINDOW);
        let (others, is_first) = (self.promised - flow.promised(), flow.limit == 0);
        // Without a window of one, two sources could each hold all the room at one of two receivers.
        let window = share.min(room.saturating_sub(others)).max(1);
        flow.limit = flow.limit.max(flow.gone().saturating_add(window));
        self.promised = others + flow.promised();
        let step = window.div_ceil(CREDITS_PER_WINDOW);
        // All receivers see the same messages, and should not all answer the same one.
        let step = if is_first { 1 + self.own.receiver % step } else { step };
        flow.next_credit = flow.gone().saturating_add(step);

        let credit =
            Credit { source: run.nonce, limit: flow.limit, is_answer: occasion != Occasion::Progress, ..self.own };
        let through_leader = occasion == Occasion::AskedByLeader;
        let direct = flow.port.map(|port| Some(Peer { qpn: flow.credit_qpn, ..port }));
        self.due.extend(direct.into_iter().chain(through_leader.then_some(None)).map(|to| Grant { run, to, credit }));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::wire::Session;

    /// Soft-RoCE hands each QP's packets to a worker of its own, so a question can pass the data that it counts.
    #[test]
    fn messages_that_come_after_they_were_written_off_do_not_widen_the_window() {
        const WINDOW: u64 = 24;
        let run = RunId { session: Session::named(""), nonce: 1 };
        let mut grants = Grants::new(0, (0, 1), 64);
        for sent in (1..=5).map(|round| round * WINDOW) {
            grants.hear_from_leader(run, Ask { source: 1, credit_qpn: Qpn(1), sent, sources: 1 });
            assert_eq!(grants.polled(0, true).count(), 0);
            assert_eq!(Vec::from_iter(grants.polled(0, true).map(|grant| grant.credit.limit)), [sent + WINDOW]);
            grants.count(run, None, WINDOW);
            assert_eq!(grants.flows[&run].limit, sent + WINDOW);
        }
    }
}
