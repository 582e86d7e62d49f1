//! How a leader tells its followers of each stage, and repeats that until they answer.

use std::time::Duration;

use super::{Leader, Schedule, Trouble, roster::Member};
use crate::{
    model::Peer,
    protocol::{
        ANSWER_SLOT,
        action::{Action, Outbox},
        message::{Cue, MeshPlace, Message, Stage},
        repeat::Repeat,
    },
};

/// Between the cues of a stage that waits for nobody. They find late followers, and tell a new address.
const BEACON_GAP: Duration = Duration::from_millis(250);
/// Between a mesh's first cues, since rank 0 may send no probes.
const GATHER_GAP: Duration = Duration::from_millis(10);
/// Followers asked by unicast at once, few enough that their answers fit the control queue.
const POLLED: usize = 64;

impl Leader {
    pub(super) fn enter(&mut self, now: Duration, stage: Stage) {
        let takes_part = |member: &Member| match (&stage, &self.schedule, member.identity.place.map(MeshPlace::rank)) {
            (Stage::Send(turn), Schedule::Turns(turns), Some(rank)) => turn.ranks.contains(&rank) && turns.sends(rank),
            (stage, ..) => matches!(stage, Stage::Prove { .. } | Stage::Flush),
        };
        self.roster.update_all(|member| member.done = !takes_part(member));
        self.give_up_at = match (&stage, &self.schedule) {
            (Stage::Close(_), _) => now + self.collection_patience(),
            (Stage::Flush | Stage::Send(_), Schedule::Turns(_)) => now + self.plan.terms.max_silence,
            // `Start` and `Trials` keep their own deadlines, and the send loops end when their queues stall.
            _ => Duration::MAX,
        };
        if matches!(stage, Stage::Send(_) | Stage::Trials) {
            self.began.get_or_insert(now);
        }
        self.cue = Cue { serial: self.cue.serial + 1, stage, crowd: self.crowd() };
        self.announce = Repeat::starting(now).no_faster_than(ANSWER_SLOT * 3 * self.cue.crowd.into());
        self.announced = false;
        // The leader's own probes and data come first.
        if !matches!(self.schedule, Schedule::Turns(_)) && matches!(self.cue.stage, Stage::Gather | Stage::Send(_)) {
            self.announce.at = now + BEACON_GAP;
        }
    }

    /// One packet to the group reaches most followers. Unicast is for the few that have not answered it.
    pub(super) fn announce(&mut self, now: Duration, out: &mut Outbox) {
        let (run, first) = (self.plan.run, !std::mem::replace(&mut self.announced, true));
        let is_awaited = |member: &Member| match (self.end, &self.cue.stage) {
            (Some(_), _) => member.is_lingering(),
            (None, Stage::Close(_)) => member.is_present() && !member.collecting,
            (None, _) => member.is_gated() && !member.done,
        };
        let message = |member: Option<&Member>| match self.end {
            Some(end) => Message::End(end, member.map(|member| self.terms_of(member))),
            None => Message::Cue(self.cue.clone()),
        };
        let members = self.roster.members();
        let waits = members.iter().any(is_awaited);
        let to_one = self.end.is_none() && matches!(&self.cue.stage, Stage::Send(turn) if turn.ranks.len() == 1);
        let is_in_use = matches!(self.trouble, Some(Trouble::GroupInUse { .. } | Trouble::OtherMembers(_)));
        let on_group = !is_in_use && (!to_one || now >= self.beacon_at);
        if on_group {
            out.push_back(Action::Multicast(run, message(None)));
        }
        let in_turn = (self.next_polled..members.len()).chain(0..self.next_polled);
        let polled = in_turn.filter(|&index| is_awaited(&members[index]));
        let mut next_polled = self.next_polled;
        for index in
            polled.filter(|&index| to_one || is_in_use || !first || members[index].address == Peer::OWN).take(POLLED)
        {
            out.push_back(Action::Unicast(members[index].address, run, message(Some(&members[index]))));
            next_polled = index + 1;
        }
        self.next_polled = next_polled;
        if on_group {
            self.beacon_at = now + BEACON_GAP;
        }
        if !waits && self.end.is_none() {
            let waited = now.saturating_sub(self.plan.joined_at);
            self.announce.at = now
                + match (&self.cue.stage, &self.schedule) {
                    (Stage::Gather, Schedule::Turns(_)) => GATHER_GAP.max(waited / 100).min(BEACON_GAP),
                    // The probes do the same job.
                    (Stage::Gather, _) => BEACON_GAP.max(waited),
                    _ => BEACON_GAP,
                };
        }
    }
}
