//! Turns a run that a receiver has served into its report.

use std::time::Duration;

use crate::{
    model::{Finding, Standing},
    protocol::{message::Ending, receiver::Outcome, wire::RunId},
    report::{Congestion, Delivery, Outage, Receiver, ReceiverDetails, Report, Sent, units},
    session::{Result, Stop, assess, seconds, station::Station},
};

/// Fills the report, and says whether the sender ended the run early. `own_stop` is set when this end did.
pub fn record(station: &Station, run: RunId, outcome: &Outcome, own_stop: bool, report: &mut Report) -> Result<()> {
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
    const ASK_SENDER: &str = "The sender's report has the details.";
    let received = units::plural(Delivery::sum(&report.deliveries, |delivery| delivery.received), "message");
    let mut result = Ok(());
    match ending {
        Some(Ending::NotReady) => {
            let message = format!("{sender} gave up waiting for the receivers that it wants");
            result = Err(Stop::NotReady(Finding::error("sender_not_ready", message, ASK_SENDER)));
        }
        Some(Ending::GroupInUse) => {
            let message = format!("{sender} stopped, because another program is using the group");
            let advice = "Choose another group with -m, or give the sender --share-group.";
            result = Err(Finding::error("group_in_use", message, advice).into());
        }
        Some(Ending::Interrupted | Ending::Failed) => {
            let why = if ending == Some(Ending::Failed) { "an error" } else { "a signal" };
            report.findings.push(Finding::error(
                "sender_stopped",
                format!("{sender} was stopped by {why}"),
                ASK_SENDER,
            ));
        }
        Some(Ending::Complete) | None if totals.is_some() || own_stop => {}
        Some(Ending::Complete) | None => report.findings.push(Finding::error(
            "sender_silent",
            match ending {
                Some(_) => format!("{sender} ended the run without this receiver, after {received}"),
                None => format!("{sender} was silent for {}, after {received}", seconds(terms.max_silence)),
            },
            "Its process was killed, or a link went down. Its total never came, so the loss is unknown.",
        )),
    }
    assess(report);
    result?;
    if *standing == Standing::Gated && !own_stop {
        station.setup.required.check_congestion(report, [port].into_iter())?;
    }
    Ok(())
}
