//! CSV as in RFC 4180: a row for each receiver of a run, each pair of a mesh, or each trial of `settle`.

use super::{
    figures::{self, PortName},
    setup::spelling,
    tables,
};
use crate::{
    model::printable,
    report::{Report, Role, settle::Phase},
};

const HEADING: &str = "started_at,run_id,role,verdict,session,labels,size_bytes,\
    sender_host,sender_device,sender_port,receiver_host,receiver_device,receiver_port,\
    expected,lost,join_to_ready_us,messages_per_s,latency_p50_us,latency_p99_us,\
    trial,join_us,sa_visible_us,programmed_us,leave_us\r\n";

/// A spreadsheet runs a cell that starts like a formula, even a quoted one, unless an apostrophe comes first.
pub fn text(value: &str) -> String {
    let value = printable(value);
    let guard = if value.trim_start().starts_with(['=', '+', '-', '@']) { "'" } else { "" };
    if value.contains(['"', ',', ';']) {
        format!("\"{guard}{}\"", value.replace('"', "\"\""))
    } else {
        format!("{guard}{value}")
    }
}

/// Empty when it was not measured.
pub fn number(value: Option<impl ToString>) -> String {
    value.map_or(String::new(), |value| value.to_string())
}

/// Three cells.
pub fn port(port: Option<&PortName>) -> String {
    port.map_or(",,".into(), |port| format!("{},{},{}", text(&port.host), text(&port.device), port.port))
}

pub fn render(reports: &[Report]) -> String {
    let mut csv = String::from(HEADING);
    for report in reports {
        let run = [
            text(&report.started_at),
            text(report.run_id.as_deref().unwrap_or_default()),
            spelling(&report.role),
            spelling(&report.verdict),
            text(report.session.as_deref().unwrap_or_default()),
            text(&tables::labels(report)),
            number(report.parameters.as_ref().map(|parameters| parameters.size_bytes)),
        ]
        .join(",");
        let row = |sender: &str, receiver: &str, measured: [String; 6], trial: [String; 5]| {
            csv += &format!("{run},{sender},{receiver},{},{}\r\n", measured.join(","), trial.join(","));
        };
        rows(report, row);
    }
    csv
}

fn rows(report: &Report, mut row: impl FnMut(&str, &str, [String; 6], [String; 5])) {
    let (nobody, none) = (port(None), String::new);
    let own_port = report.port.as_ref().filter(|_| report.role != Role::Recv);
    let sender = port(own_port.or(report.deliveries.first().map(|first| &first.sender)).map(PortName::from).as_ref());
    if let Some(mesh) = &report.mesh {
        let ports: Vec<_> =
            mesh.ranks.iter().map(|rank| port(rank.port.as_ref().map(PortName::from).as_ref())).collect();
        for (at, &rank) in mesh.senders.iter().enumerate() {
            for (column, receiver) in ports.iter().enumerate().filter(|&(column, _)| column != rank as usize) {
                let cells = [&mesh.lost, &mesh.join_to_ready_us, &mesh.messages_per_s];
                let [lost, ready, rate] = cells.map(|matrix| figures::cell(matrix, at, column));
                let measured = [lost.and(report.expected_in_row(at)), lost, ready, rate, None, None].map(number);
                row(ports.get(rank as usize).unwrap_or(&nobody), receiver, measured, Default::default());
            }
        }
    } else if let Some(settle) = report.settle.as_ref().filter(|settle| !settle.trials.is_empty()) {
        for (ordinal, trial) in (1u64..).zip(&settle.trials) {
            let [join, visible, programmed, ready, leave] = Phase::ALL.map(|phase| number(trial.time_us(phase)));
            let measured = [none(), none(), ready, none(), none(), none()];
            row(&sender, &nobody, measured, [ordinal.to_string(), join, visible, programmed, leave]);
        }
    } else {
        let ports = figures::by_port(report);
        for (subject, figures) in &ports {
            let [expected, lost] = [figures.expected, figures.lost].map(number);
            let [ready, rate, p50, p99] =
                [figures.ready_us, figures.messages_per_s, figures.p50_us, figures.p99_us].map(number);
            row(&sender, &port(subject.port()), [expected, lost, ready, rate, p50, p99], Default::default());
        }
        for host in &report.missing_receivers {
            row(&sender, &format!("{},,", text(host)), Default::default(), Default::default());
        }
        if ports.is_empty() && report.missing_receivers.is_empty() {
            row(&sender, &nobody, Default::default(), Default::default());
        }
    }
}
