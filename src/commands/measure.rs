//! `send`, `recv`, `settle` and `mesh`: each opens its port, runs the engine, and publishes the reports.

use std::process::ExitCode;

use super::{output::Output, signals};
use crate::{
    diagnosis::{Draft, host},
    protocol::message::NextRun,
    report::{Report, Role, SeriesPlace, Verdict, summary},
    session::{self, conclude, find_rate, lead, process::Process, station::Setup},
};

/// The runs of one `send`.
pub struct Series {
    pub sizes: Vec<u32>,
    pub repeat: u32,
    pub find_rate: Option<f64>,
}

/// `work` returns the exit status if it is not that of the worst report. `until_stopped` is for a command that only
/// a signal ends.
fn with_process(
    setup: Setup,
    role: Role,
    output: &Output,
    until_stopped: bool,
    work: impl AsyncFnOnce(&mut Process) -> anyhow::Result<Option<u8>>,
) -> anyhow::Result<ExitCode> {
    let status = session::block_on(async {
        let interrupt = signals::listen()?;
        let status = match Process::open(setup, interrupt.clone(), output).await {
            Ok(mut process) => work(&mut process).await?,
            Err(stop) => {
                output.publish_run(conclude(Draft::new(Report::new(role)), Err(stop))?.report, summary::full)?;
                None
            }
        };
        Ok(status.unwrap_or(output.exit_status(&interrupt, until_stopped)))
    })?;
    Ok(output.finish(status))
}

pub fn recv(setup: Setup, options: session::recv::Options, output: &Output) -> anyhow::Result<ExitCode> {
    let mut separator = "";
    let mut publish = |report| {
        output.publish_run(report, |report| std::mem::replace(&mut separator, "\n").to_owned() + &summary::full(report))
    };
    with_process(setup, Role::Recv, output, options.senders.is_none(), async |process| {
        session::recv::serve(process, options, &mut publish).await.map(|()| None)
    })
}

pub fn settle(setup: Setup, options: &session::settle::Options, output: &Output) -> anyhow::Result<ExitCode> {
    with_process(setup, Role::Settle, output, false, async |process| {
        output.publish_run(session::settle::run(process, options).await?, summary::full).map(|()| None)
    })
}

pub fn mesh(setup: Setup, options: &session::mesh::Options, output: &Output) -> anyhow::Result<ExitCode> {
    with_process(setup, Role::Mesh, output, false, async |process| {
        let interrupt = process.interrupt.clone();
        let mut publish = |report| {
            output.publish_run(report, summary::full)?;
            Ok(output.exit_status(&interrupt, false))
        };
        session::mesh::run(process, options, &mut publish).await.map(Some)
    })
}

pub fn send(setup: Setup, mut options: lead::Options, series: &Series, output: &Output) -> anyhow::Result<ExitCode> {
    with_process(setup, Role::Send, output, false, async |process| {
        // A size that is too large is refused in the first run of a series, and not in the middle of it.
        let too_large =
            series.sizes.iter().max().filter(|&&size| host::check_size(&process.station.local, size).is_err());
        let sizes = too_large.map_or(&series.sizes[..], std::slice::from_ref);
        let planned = if too_large.is_some() { 1 } else { sizes.len() as u64 * u64::from(series.repeat) };
        let (id, mut passed) = (format!("{:016x}", fastrand::u64(..)), 0);
        for (number, &size) in (1..=planned).zip(sizes.iter().cycle()) {
            options.parameters.size_bytes = size;
            options.next_run = if number < planned { NextRun::Another } else { NextRun::None };
            let Draft { mut report, .. } = match series.find_rate.filter(|_| too_large.is_none()) {
                Some(max_per_s) => find_rate::run(process, &options, max_per_s).await?,
                None => session::send::run(process, &options, |_| options.next_run).await?,
            };
            report.series = Some(SeriesPlace { id: id.clone(), number, planned });
            if planned == 1 {
                return output.publish_run(report, summary::full).map(|()| None);
            }
            options.keep_receivers_of(&report);
            passed += u64::from(report.verdict == Verdict::Pass);
            let (is_last, worst) =
                (number == planned || report.verdict > Verdict::Fail, output.worst().max(report.verdict));
            output.publish_run(report, |report| {
                let heading = if number == 1 { summary::series_heading(report) } else { String::new() };
                let ending =
                    if is_last { summary::series_verdict(worst, passed, planned, report) } else { String::new() };
                heading + &summary::series_row(report) + &ending
            })?;
            if is_last {
                break;
            }
        }
        Ok(None)
    })
}
