//! A receiver's part in the trials of `settle`: one extra group at a time for each sender.

use super::{driver::Driver, runs::Chore};
use crate::{
    datapath::now,
    model::Peer,
    protocol::{
        message::Message,
        trial::{Order, Step, TrialProbe, Witness},
        wire::RunId,
    },
    rdma::Attachment,
    session::{
        Result, Stop,
        membership::{Halt, Membership},
    },
};

/// A reason is cut to this many characters, so that a state fits any MTU's packet but the two smallest.
const REASON_CHARS: usize = 200;

/// Dropping it leaves the trial's group.
pub struct Trial {
    witness: Witness,
    sender: Peer,
    attached: Vec<Attachment>,
    membership: Option<Membership>,
    /// How many trials of the run this end has joined.
    pub count: u64,
}

impl Driver<'_> {
    pub(super) fn obey(&mut self, run: RunId, sender: Peer, order: Order) -> std::result::Result<(), Halt> {
        let settling = self.machine.serving().any(|(id, terms)| id == run && terms.settling);
        let Some(served) = self.runs.get_mut(&run).filter(|_| settling) else { return Ok(()) };
        match &mut served.trial {
            Some(trial) if trial.witness.order.trial > order.trial => return Ok(()),
            Some(trial) if trial.witness.order.trial == order.trial => {
                if order.step >= Step::Leave {
                    trial.witness.advance(now(), order.step);
                    trial.membership = None;
                }
                if order.step == Step::Detach {
                    trial.attached.clear();
                }
            }
            previous => {
                let count = previous.take().map_or(0, |trial| trial.count);
                *previous =
                    Some(Trial { witness: Witness::new(order), sender, attached: Vec::new(), membership: None, count });
                if order.step == Step::Join {
                    let station = self.station.clone();
                    self.chores.spawn(async move {
                        Chore::TrialJoined(
                            run,
                            order,
                            Membership::join(&station, &[order.group], false).await.map(Box::new),
                        )
                    });
                    return Ok(());
                }
            }
        }
        self.tell_state(run)
    }

    pub(super) fn trial_joined(
        &mut self,
        run: RunId,
        order: Order,
        joined: Result<Box<Membership>>,
    ) -> std::result::Result<(), Halt> {
        let trial = self.runs.get_mut(&run).and_then(|served| served.trial.as_mut());
        let Some(trial) = trial.filter(|trial| trial.witness.order == order) else { return Ok(()) };
        let attached = joined.and_then(|membership| {
            trial.attached = self.listeners.attach_extra(self.station, membership.first_route())?;
            trial.count += 1;
            Ok((trial.membership.insert(*membership).asked_at, now()))
        });
        trial.witness.joined(attached.map_err(|stop| match stop {
            Stop::Found(finding) => finding.message.chars().take(REASON_CHARS).collect(),
            _ => String::new(),
        }));
        self.tell_state(run)
    }

    pub(super) fn hear_trial_probe(&mut self, run: RunId, probe: TrialProbe) -> std::result::Result<(), Halt> {
        let trial = self.runs.get_mut(&run).and_then(|served| served.trial.as_mut());
        if trial.is_some_and(|trial| trial.witness.hear(now(), probe)) { self.tell_state(run) } else { Ok(()) }
    }

    fn tell_state(&mut self, run: RunId) -> std::result::Result<(), Halt> {
        let Some(trial) = self.runs.get_mut(&run).and_then(|served| served.trial.as_mut()) else { return Ok(()) };
        let (sender, state) = (trial.sender, trial.witness.state(now(), self.listeners.id));
        Ok(self.control()?.unicast(sender, run, Message::TrialState(state))?)
    }
}
