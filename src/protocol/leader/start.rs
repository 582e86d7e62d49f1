//! The rule that starts the work: proof of delivery, the SA's list, and `--ready`.

use std::time::Duration;

use super::roster::Roster;
use crate::{
    model::{Listing, Ready},
    protocol::SILENCE,
};

/// How long followers beyond the wanted ones may hold up the run.
const GRACE: Duration = Duration::from_millis(50);

/// How long a member that the SA lists gets to show that it is a follower, once the run could start.
const STRANGERS_GRACE: Duration = Duration::from_secs(1);

/// What to do when the wanted followers are not all ready in time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortfall {
    GiveUp,
    /// `--allow-missing`.
    MeasureProved,
    /// In a mesh, a pair that does not deliver is a result.
    MeasureAll,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    Wait,
    /// A wanted follower has gone, so look for it again.
    Gather,
    /// All are heard. The last join may have rebuilt the tree, so only proof from now on counts.
    Prove,
    Go,
    NotReady,
    NotListed,
}

pub struct Start {
    /// When the decision may change although nothing is heard.
    pub wake_at: Duration,
    joined_at: Duration,
    timeout: Duration,
    shortfall: Shortfall,
    give_up_at: Duration,
    /// When the wanted followers had all answered.
    satisfied_at: Option<Duration>,
    accepts_fewer: bool,
    ready_at: Option<Duration>,
    held_until: Duration,
}

impl Start {
    pub fn new(now: Duration, joined_at: Duration, timeout: Duration, shortfall: Shortfall) -> Self {
        let give_up_at = now + timeout;
        Self {
            wake_at: now,
            joined_at,
            timeout,
            shortfall,
            give_up_at,
            satisfied_at: None,
            accepts_fewer: false,
            ready_at: None,
            held_until: Duration::ZERO,
        }
    }

    pub fn decide(
        &mut self,
        now: Duration,
        ready: Ready,
        proving: bool,
        roster: &Roster,
        listing: Listing,
        sa_required: bool,
    ) -> Decision {
        self.wake_at = Duration::MAX;
        if !self.has_come(now, self.held_until) {
            return Decision::Wait;
        }
        // Whoever asks the SA gives up by itself, and is given time to say why.
        let sa_overdue = !listing.settled && self.has_come(now, self.give_up_at + SILENCE);
        if (sa_required || ready == Ready::Sa) && (listing.failed || sa_overdue) {
            return Decision::NotListed;
        }
        let go = match ready {
            Ready::None => true,
            Ready::SleepUs(micros) => self.has_come(now, self.joined_at + Duration::from_micros(micros)),
            Ready::Sa => listing.own_port,
            Ready::Handshake => match self.prove(now, proving, roster) {
                Decision::Go => listing.settled || sa_overdue,
                other => return other,
            },
        };
        if go { Decision::Go } else { Decision::Wait }
    }

    /// For a blast that did not wait for its followers: whether to collect from those that are heard.
    pub fn after_blast(&mut self, now: Duration, roster: &Roster) -> Decision {
        self.wake_at = Duration::MAX;
        match (self.are_enough_heard(now, roster), now >= self.give_up_at) {
            // The others heard the blast too, and get a moment to say so.
            (true, _) if self.is_grace_over(now) => Decision::Go,
            (false, true) => Decision::NotReady,
            _ => Decision::Wait,
        }
    }

    /// Nothing starts or gives up before then, or in the moment after it that the proof may need.
    pub fn hold(&mut self, until: Duration) {
        self.held_until = self.held_until.max(until.min(self.joined_at + 2 * self.timeout + SILENCE));
        self.give_up_at = self.give_up_at.max(self.held_until + 10 * GRACE);
    }

    pub fn has_waited_for_strangers(&mut self, now: Duration) -> bool {
        let end = *self.ready_at.get_or_insert(now) + STRANGERS_GRACE;
        self.has_come(now, end)
    }

    fn prove(&mut self, now: Duration, proving: bool, roster: &Roster) -> Decision {
        let (heard, overdue) = (self.are_enough_heard(now, roster), now >= self.give_up_at);
        if !heard {
            return match (overdue, proving) {
                (_, true) => Decision::Gather,
                (true, false) => Decision::NotReady,
                (false, false) => Decision::Wait,
            };
        }
        if !proving {
            let patience =
                if self.shortfall == Shortfall::MeasureAll { self.timeout } else { self.timeout.min(SILENCE) };
            // A follower that comes and goes must not put the end off for ever.
            let latest = self.joined_at + 2 * self.timeout + SILENCE;
            (self.give_up_at, self.satisfied_at) = (self.give_up_at.max((now + patience).min(latest)), None);
            return Decision::Prove;
        }
        let census = roster.census();
        let enough = roster.all_done()
            || overdue && self.shortfall == Shortfall::MeasureAll
            || overdue && self.shortfall == Shortfall::MeasureProved && census.done > 0;
        if census.done == census.heard || enough && self.is_grace_over(now) {
            Decision::Go
        } else if overdue && !enough {
            Decision::NotReady
        } else {
            Decision::Wait
        }
    }

    fn are_enough_heard(&mut self, now: Duration, roster: &Roster) -> bool {
        let any = roster.census().heard > 0;
        self.accepts_fewer |= self.has_come(now, self.give_up_at) && any && self.shortfall != Shortfall::GiveUp;
        let enough = roster.is_fixed() || roster.all_heard() || self.accepts_fewer && any;
        self.satisfied_at = self.satisfied_at.filter(|_| enough);
        enough
    }

    fn is_grace_over(&mut self, now: Duration) -> bool {
        let end = *self.satisfied_at.get_or_insert(now) + GRACE;
        self.has_come(now, end)
    }

    /// If it has not, the rule is asked again then.
    fn has_come(&mut self, now: Duration, time: Duration) -> bool {
        if time > now {
            self.wake_at = self.wake_at.min(time);
        }
        time <= now
    }
}
