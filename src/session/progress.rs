//! The progress line and the lines of `--interval`.

use std::{collections::HashMap, mem::take, time::Duration};

use super::endpoint::Endpoint;
use crate::{
    datapath::now,
    protocol::{
        leader::{Leader, Phase, Schedule},
        message::{MemberId, Progress, Stage},
        wire::RunId,
    },
    report::{
        Interval, IntervalReceiver,
        units::{duration, plural},
    },
};

#[derive(Default)]
pub struct LeaderProgress {
    previous: HashMap<MemberId, Progress>,
}

impl LeaderProgress {
    pub fn show(&mut self, endpoint: &mut Endpoint) {
        let (is_due, Some(leader)) = (take(&mut endpoint.interval_due), &endpoint.node.leader) else { return };
        let own = endpoint.sent().filter(|_| endpoint.node.follower.is_none());
        let sent = own.map(|sent| sent * u64::from(leader.plan.terms.parameters.groups));
        endpoint.process.observer.progress(&|| describe(leader, sent));
        let Some(began) = leader.began.filter(|_| leader.phase == Phase::Working) else { return };
        let members = leader.roster.followers();
        if self.previous.is_empty() {
            self.previous = members.clone().map(|member| (member.id, member.progress)).collect();
        }
        if is_due {
            let lines = members.map(|member| {
                let previous = self.previous.insert(member.id, member.progress).unwrap_or(member.progress);
                IntervalReceiver::new(member.identity.port.clone(), previous, member.progress)
            });
            let interval = Interval::new(leader.plan.run.to_string(), now() - began, sent, lines.collect());
            endpoint.process.observer.interval(&interval);
        }
    }
}

fn describe(leader: &Leader, sent: Option<u64>) -> String {
    let (census, since) = (leader.roster.census(), |start: Duration| duration(now().saturating_sub(start)));
    let noun = if let Schedule::Turns(_) = leader.schedule { "rank" } else { "receiver" };
    let (wanted, waited) = (plural(leader.plan.wanted.count() as u64, noun), since(leader.plan.joined_at));
    let busy = plural((census.heard - census.done) as u64, noun);
    match (leader.stage(), &leader.schedule, sent) {
        (Stage::Gather, ..) => format!("waiting: {} of {wanted} heard after {waited}", census.heard),
        (Stage::Prove { .. }, ..) => format!("waiting for the proof to reach {busy}"),
        (Stage::Close(_), ..) => format!("collecting: {} to come", plural(census.owing as u64, "account")),
        (_, Schedule::Trials(trials), _) => format!("trial {} of {}", trials.number + 1, trials.plan.trials),
        (_, _, Some(sent)) => {
            format!("sending: {} in {}", plural(sent, "message"), since(leader.began.unwrap_or_default()))
        }
        (Stage::Send(turn), ..) if turn.sources == 1 => format!("rank {} is sending", turn.ranks.start),
        _ => format!("waiting for {busy}"),
    }
}

#[derive(Default)]
pub struct ReceiverProgress {
    previous: HashMap<RunId, Progress>,
}

impl ReceiverProgress {
    pub fn show(&mut self, endpoint: &mut Endpoint) {
        let (is_due, Some(follower)) = (take(&mut endpoint.interval_due), &endpoint.node.follower) else { return };
        let (observer, time) = (endpoint.process.observer, now());
        observer.progress(&|| match follower.serving().next() {
            Some((run, terms)) => {
                let received = follower.survey(time, run).progress.received;
                format!("receiving from {}: {}", terms.leader, plural(received, "message"))
            }
            None => format!("waiting for a sender: {}", duration(time.saturating_sub(follower.idle_since))),
        });
        if !is_due {
            return;
        }
        let earlier = take(&mut self.previous);
        for (run, survey) in follower.serving().map(|(run, _)| (run, follower.survey(time, run))) {
            let Some(first) = survey.first_arrival else { continue };
            let previous = earlier.get(&run).copied().unwrap_or(Progress { at: first, ..Progress::default() });
            let line = IntervalReceiver::new(endpoint.process.station.local.port.clone(), previous, survey.progress);
            observer.interval(&Interval::new(run.to_string(), time.saturating_sub(first), None, vec![line]));
            self.previous.insert(run, survey.progress);
        }
    }
}
