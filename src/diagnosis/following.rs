//! A receiver's report on a run that it has served.

use super::{
    Draft, Required,
    accounts::{self, HostDetails, Origin},
    assess, gates, pace, peers, settle, sharing,
};
use crate::{
    model::Standing,
    protocol::{
        action::Served,
        message::{Ending, Work},
    },
    report::{Delivery, Sent},
};

/// The draft has the receiver's port. `own_stop` is set when this end left the run.
pub fn record(draft: &mut Draft, served: Served, own_stop: bool, required: Required) {
    let Served { run, terms, standing, totals, account, trials, end } = served;
    let Some(port) = draft.report.port.clone() else { return };
    let (sender, parameters, details) = (&terms.leader, &terms.parameters, HostDetails::parse(&account.details));
    let to = details.recipient(0, &port, standing);
    (draft.report.run_id, draft.report.gates) = (Some(run.to_string()), Some(terms.gates));
    details.add_to(draft, to, None);
    if terms.work == Work::Trials {
        draft.report.trials_served = Some(trials);
        draft.findings.push(settle::trials_served(trials, sender));
    } else {
        draft.report.parameters = Some(parameters.clone());
        draft.report.sent = totals.as_ref().map(|totals| Sent::new(parameters, totals, totals.span()));
        draft.findings.extend(totals.iter().flat_map(|totals| pace::judge(&terms, totals)));
        if totals.is_some() || account.first_arrival().is_some() {
            let origin = Origin { port: sender, nonce: run.nonce, totals: totals.as_ref(), blast: None, leads: true };
            draft.report.deliveries = accounts::read(draft, parameters, [&origin].into_iter(), to, account).concat();
        }
    }
    let received = Delivery::sum(&draft.report.deliveries, |delivery| delivery.received);
    draft.findings.extend(match end.map(|end| end.ending) {
        Some(Ending::NotReady) => Some(peers::sender_not_ready(sender)),
        Some(Ending::GroupInUse) => Some(sharing::sender_found_group_in_use(sender)),
        Some(Ending::Interrupted) => Some(peers::sender_interrupted(sender)),
        Some(Ending::Failed) => Some(peers::sender_failed(sender)),
        _ if totals.is_some() || own_stop => None,
        Some(Ending::Complete) => Some(peers::sender_ended_without_us(sender, received)),
        None => Some(peers::sender_silent(sender, terms.max_silence, received)),
    });
    draft.findings.extend(assess::all(&draft.report));
    if standing == Standing::Late {
        draft.findings.extend(gates::judge_late(&draft.report.deliveries, &terms.gates, parameters));
    }
    if standing == Standing::Gated && totals.is_some() && !own_stop {
        draft.findings.extend(required.check_congestion(&draft.report, [&port].into_iter()).err());
    }
}
