//! What the trials of `settle` show, and what got in their way.

use super::{Code, Finding};
use crate::{
    model::{Gates, Port},
    report::{
        settle::{Settle, Trial, TrialOutcome},
        units,
    },
};

pub fn judge(settle: &Settle, gates: &Gates) -> Vec<Finding> {
    let all = units::plural(settle.trials.len() as u64, "trial");
    let share = |is_counted: &dyn Fn(&Trial) -> bool| {
        let count = settle.trials.iter().filter(|trial| is_counted(trial)).count() as u64;
        (count > 0).then(|| format!("{} of {all}", units::count(count)))
    };
    let mut findings = Vec::new();
    if let Some(some) = share(&|trial| trial.outcome == TrialOutcome::TimedOut) {
        let message = format!("{some} had not delivered after {}", units::time(settle.trial_timeout_us as f64));
        let advice = "`settle.trials` names the receivers and the switches. --trial-timeout waits longer.";
        findings.push(Code::TrialsTimedOut.finding(message, advice));
    }
    let limit = gates.max_ready_us.unwrap_or(u64::MAX);
    if let Some(some) = share(&|trial| trial.first_delivery_us > Some(limit)) {
        let message = format!("{some} took longer than --max-ready, {}", units::time(limit as f64));
        findings.push(Code::ReadyTooSlow.finding(message, "The table of phases shows which one is slow."));
    }
    if let Some(some) = share(&|trial| trial.probes_lost_later > 0) {
        let message = format!("in {some}, probes were lost after the first had arrived");
        let advice = "A later join may have moved the tree, or the path is lossy. Check it with `mcast-probe send`.";
        findings.push(Code::ProbesLostLater.finding(message, advice));
    }
    if let Some(some) = share(&|trial| trial.outcome == TrialOutcome::Delivered && trial.leave_us.is_none()) {
        let message = format!("in {some}, traffic had not stopped when the wait after the leave ended");
        let advice = "On Ethernet, a switch without IGMP snooping floods every group. On InfiniBand, the SM was busy.";
        findings.push(Code::FlowAfterLeave.finding(message, advice));
    }
    findings
}

pub fn traffic_without_tree() -> Finding {
    let message = "with one receiver, a group carries traffic to nobody before the last join";
    Code::TrafficWithoutTree.finding(message, "Start a second recv and give -r 2.")
}

pub fn no_sa_phase() -> Finding {
    Code::SaNotApplicable.finding("RoCE has no SA, so that phase is absent", "Nothing.")
}

pub fn switches_not_watched() -> Finding {
    Code::SwitchesNotWatched.finding("--no-switches was given, so that phase is absent", "Nothing.")
}

/// A receiver's reason for `receiver_refused`.
pub fn own_group() -> Finding {
    Code::GroupInUse.finding("it is one of that receiver's own groups", "Choose another.")
}

pub fn receiver_refused(receiver: &Port, reason: &str) -> Finding {
    let message = format!("{receiver} could not join a trial's group: {reason}");
    Code::JoinRefused.finding(message, "Check that receiver's flags, and run `mcast-probe doctor` on its host.")
}

pub fn receiver_gone(receiver: &Port) -> Finding {
    let message = format!("{receiver} left or fell silent during the trials");
    Code::ReceiverGone.finding(message, "Read its own report. This one holds the trials that were finished.")
}

pub fn trials_served(trials: u64, sender: &Port) -> Finding {
    let message = format!("took part in {} of {sender}", units::plural(trials, "trial"));
    Code::TrialsServed.finding(message, "The report of settle has the results.")
}

#[test]
fn a_trial_that_times_out_fails_the_run() {
    let settle = Settle::new(crate::model::JoinOrder::Together, Default::default(), vec![Trial::default()], false);
    assert_eq!(judge(&settle, &Gates::default())[0].code, Code::TrialsTimedOut);
}
