//! Counts the invocations of `send` that a follower has served. One invocation may make many runs.

use std::{collections::VecDeque, time::Duration};

use crate::protocol::{
    action::{Action, Event, Outbox, Served},
    message::{NextRun, Terms},
};

/// Invocations between two runs. One more makes the oldest lapse.
const MAX_PAUSED: usize = 64;

enum LastRun {
    /// Another was announced to follow it.
    Reported(Box<Terms>),
    /// Another was to take its place, so it counts only if that never comes.
    HeldBack(Box<Served>),
}

#[derive(Default)]
pub struct Invocations {
    pub ended: u64,
    /// Each with its identifier, and the time at which it lapses.
    paused: VecDeque<(u32, Duration, LastRun)>,
}

impl Invocations {
    pub fn run_began(&mut self, invocation: u32, out: &mut Outbox) {
        let index = self.paused.iter().position(|(paused, ..)| *paused == invocation);
        if let Some((.., LastRun::HeldBack(served))) = index.and_then(|index| self.paused.remove(index)) {
            out.push_back(Action::Forget(served.run));
        }
    }

    /// `next_begun` is whether a later run of the same invocation is being served already.
    pub fn run_ended(&mut self, now: Duration, served: Box<Served>, next_begun: bool, out: &mut Outbox) {
        // A sender that vanished in mid-blast will not be back.
        let planned = if served.totals.is_some() { served.terms.next_run } else { NextRun::None };
        let (invocation, lapses_at) = (served.terms.invocation, now + served.terms.patience);
        let last = match served.end.map_or(planned, |end| end.next_run) {
            NextRun::Replacement => LastRun::HeldBack(served),
            NextRun::Another => {
                let terms = Box::new(served.terms.clone());
                out.push_back(Action::Tell(Event::Served(served)));
                LastRun::Reported(terms)
            }
            NextRun::None => {
                self.ended += 1;
                return out.push_back(Action::Tell(Event::Served(served)));
            }
        };
        self.run_began(invocation, out);
        self.paused.push_back((invocation, lapses_at, last));
        if next_begun {
            self.run_began(invocation, out);
        } else if self.paused.len() > MAX_PAUSED {
            self.paused[0].1 = now;
            self.lapse(now, out);
        }
    }

    /// Ends those whose next run has not come by `now`.
    pub fn lapse(&mut self, now: Duration, out: &mut Outbox) {
        while let Some(index) = self.paused.iter().position(|&(_, lapses_at, _)| now >= lapses_at) {
            self.ended += 1;
            out.extend(self.paused.remove(index).map(|(.., last)| match last {
                LastRun::Reported(terms) => Action::Tell(Event::CutShort(terms)),
                LastRun::HeldBack(served) => Action::Tell(Event::Served(served)),
            }));
        }
    }
}
