//! Turns a run that a receiver has served into its report.

use std::time::Duration;

use crate::{
    diagnosis::peers,
    model::Standing,
    protocol::{message::Ending, receiver::Outcome, wire::RunId},
    report::{Congestion, Delivery, Outage, Receiver, ReceiverDetails, Sent},
    session::{Draft, Result, assess, station::Station},
};

/// Fills the report, and says whether the sender ended the run early. `own_stop` is set when this end did.
pub fn record(station: &Station, run: RunId, outcome: &Outcome, own_stop: bool, report: &mut Draft) -> Result<()> {
    let Outcome { terms, standing, totals, frozen, end, .. } = outcome;
    let (port, parameters, account) = (&station.local.port, &terms.parameters, &frozen.account);
    let details: ReceiverDetails = serde_json::from_str(&account.details).unwrap_or_default();
    let ending = end.map(|end| end.ending);
    let span = totals.iter().flat_map(|totals| &totals.0).map(|total| total.span).max();
    report.run_id = Some(run.to_string());
    (report.parameters, report.gates) = (Some(parameters.clone()), Some(terms.gates));
    report.receivers.push(Receiver {
        port: port.clone(),
        standing: *standing,
        heard_us: None,
        environment: details.environment,
    });
    report.sent = totals.as_ref().zip(span).map(|(totals, span)| Sent::new(parameters, totals, span));
    report.congestion.extend(details.snapshot.map(|snapshot| Congestion { port: port.clone(), snapshot }));
    if terms.settling {
        (report.parameters, report.sent) = (None, None);
    } else if totals.is_some() || frozen.first_arrival.is_some() {
        let delivery = |stream| Delivery::new((&terms.sender, port), *standing, parameters, totals.as_ref(), stream);
        report.deliveries = account.streams.iter().map(delivery).collect();
        report.outages =
            Outage::list(port, account, &[], parameters.duration_us.is_some(), span.unwrap_or(Duration::ZERO));
    }

    let sender = &terms.sender;
    let received = Delivery::sum(&report.deliveries, |delivery| delivery.received);
    let mut result = Ok(());
    match ending {
        Some(Ending::NotReady) => result = Err(peers::sender_not_ready(sender)),
        Some(Ending::GroupInUse) => result = Err(peers::sender_found_group_in_use(sender)),
        Some(Ending::Interrupted) => report.findings.push(peers::sender_interrupted(sender)),
        Some(Ending::Failed) => report.findings.push(peers::sender_failed(sender)),
        Some(Ending::Complete) | None if totals.is_some() || own_stop => {}
        Some(Ending::Complete) => report.findings.push(peers::sender_ended_without_us(sender, received)),
        None => report.findings.push(peers::sender_silent(sender, terms.max_silence, received)),
    }
    assess(report);
    result?;
    if *standing == Standing::Gated && !own_stop {
        station.setup.required.check_congestion(report, [port].into_iter())?;
    }
    Ok(())
}
