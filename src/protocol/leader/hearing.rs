//! What a leader does with each message from a follower.

use std::time::Duration;

use super::{Leader, Phase, Schedule, Trouble, relay, roster::Departure};
use crate::{
    model::{Peer, Standing},
    protocol::{
        action::{Action, Event, Outbox},
        message::{BlastState, Cue, MemberId, Message, Reply, Stage, Status},
        wire::RunId,
    },
};

impl Leader {
    pub(in crate::protocol) fn hear(
        &mut self,
        now: Duration,
        from: Peer,
        run: RunId,
        message: &Message,
        out: &mut Outbox,
    ) {
        let in_this_mesh = matches!(self.schedule, Schedule::Turns(_)) && run.session == self.plan.run.session;
        match message {
            // A rank that hears nothing on the group calls out under an identifier of its own.
            Message::Status(status) if run == self.plan.run || in_this_mesh && status.serial == 0 => {
                self.hear_status(now, from, status, out)
            }
            Message::Cue(Cue { stage: Stage::Gather, .. })
                if run != self.plan.run && in_this_mesh && self.cue.stage == Stage::Gather =>
            {
                self.fail(now, Trouble::RankClaimedTwice(0));
            }
            _ if run != self.plan.run => {}
            Message::Part { member, offset, bytes } => self.hear_part(now, *member, *offset, bytes),
            Message::Bye { member } => self.hear_bye(*member),
            Message::TrialState(state) => self.trials().into_iter().for_each(|trials| trials.hear(now, state)),
            _ => relay::hear(run, &self.roster, from, message, out),
        }
    }

    fn hear_status(&mut self, now: Duration, from: Peer, status: &Status, out: &mut Outbox) {
        let known = self.roster.find(status.member);
        if let Some(end) = self.end {
            let terms = known.map(|index| self.terms_of(&self.roster.members()[index]));
            return out.push_back(Action::Unicast(from, self.plan.run, Message::End(end, terms)));
        }
        let Some(index) = known.or_else(|| self.admit(now, from, status, out)) else { return };
        self.roster.hear(now, index, from, status, &self.cue);
        self.heard_since_briefing.insert(index);
        self.hold_start(now, status.foreign.in_doubt_for);
        let member = &self.roster.members()[index];
        if status.progress.is_some() {
            let terms = status.identity.is_some().then(|| Box::new(self.plan.terms.clone()));
            let reply =
                Reply { serial: status.serial, standing: member.standing_to_tell(), terms, cue: self.cue.clone() };
            out.push_back(Action::Unicast(from, self.plan.run, Message::Reply(reply)));
        }
        if status.blast == BlastState::Running && !member.done && matches!(self.cue.stage, Stage::Send(_)) {
            self.give_up_at = now + self.plan.terms.max_silence;
        }
        let in_use = status.foreign.steady || self.phase == Phase::Starting && status.foreign.forbids_start();
        if in_use && !self.plan.share_group && self.phase <= Phase::Working {
            let receiver = member.identity.port.clone();
            return self.fail(now, Trouble::GroupInUse { receiver, packets: status.foreign.packets });
        }
        if let Some(length) = status.account_bytes.filter(|_| member.is_present() && !member.collecting) {
            let accepted = self.collector.start(index, length, member.identity.mtu_bytes.min(self.plan.mtu_bytes));
            self.roster.update(index, |member| {
                (member.collecting, member.departure) = (true, (!accepted).then_some(Departure::NoAccount));
            });
        }
    }

    fn admit(&mut self, now: Duration, from: Peer, status: &Status, out: &mut Outbox) -> Option<usize> {
        let identity = status.identity.as_deref().filter(|_| self.phase != Phase::Collected)?;
        let index = self.roster.admit(now, status.member, identity.clone(), from)?;
        self.cue.crowd = self.crowd();
        let (port, standing) = (identity.port.clone(), self.roster.members()[index].standing);
        if port.gid == self.plan.terms.leader.gid {
            out.push_back(Action::ShareMembership);
        }
        let trouble = match (&self.schedule, identity.place, standing) {
            (Schedule::Turns(turns), Some(place), _) if !self.roster.is_fixed() => {
                let rank = place.rank();
                if place.flags != turns.flags || standing != Standing::Gated {
                    Some(Trouble::OtherFlags { rank, port })
                } else {
                    (self.roster.heard_in_place(rank.into()) > 1).then_some(Trouble::RankClaimedTwice(rank))
                }
            }
            (_, None, Standing::Gated) => {
                out.push_back(Action::AskSa(port.clone()));
                let groups = identity.groups;
                (groups < self.plan.terms.parameters.groups).then_some(Trouble::TooFewGroups { receiver: port, groups })
            }
            (_, _, Standing::Local) => {
                out.push_back(Action::Tell(Event::LocalReceiver(port)));
                None
            }
            _ => None,
        };
        if let Some(trouble) = trouble {
            self.fail(now, trouble);
        }
        Some(index)
    }

    fn hear_part(&mut self, now: Duration, member: MemberId, offset: u32, bytes: &[u8]) {
        let Some(index) = self.roster.find(member) else { return };
        let Some(account) = self.collector.take(index, offset, bytes) else { return };
        self.roster.update(index, |member| (member.last_heard, member.account) = (now, account));
        if self.phase == Phase::Collecting {
            self.give_up_at = now + self.collection_patience();
        }
    }

    fn hear_bye(&mut self, member: MemberId) {
        let Some(index) = self.roster.find(member) else { return };
        self.roster.update(index, |member| member.said_bye = true);
        if self.roster.members()[index].account.is_none() && self.end.is_none() {
            self.give_up_on(Departure::Left, |other| other.id == member);
        }
    }
}
