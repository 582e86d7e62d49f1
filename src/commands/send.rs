//! `mcast-probe send`: one run, or a series over sizes and repeats.

use std::{process::ExitCode, time::Duration};

use super::output::Output;
use crate::{
    cli::{common, send::SendArgs},
    model::Parameters,
    protocol::message::Sequel,
    report::{Role, SeriesPlace, Verdict, micros, summary},
    session::{
        self,
        interrupt::Interrupt,
        send::{Invocation, Options},
        station::Station,
    },
};

const DEFAULT_SEARCH_STEP: Duration = Duration::from_secs(1);

pub fn run(args: &SendArgs) -> anyhow::Result<ExitCode> {
    let setup = common::setup(&args.group, &args.spread, &args.fabric, args.interval)?;
    let options = options(args)?;
    let output = args.output.open()?;
    session::block_on(async {
        let interrupt = Interrupt::listen()?;
        let largest = args.blast.size.0.iter().copied().max().unwrap_or_default();
        let opened = async { Invocation::new(Station::open(setup)?, interrupt.clone(), &output).await };
        match opened.await {
            Ok(mut invocation) if invocation.station.check_size(largest).is_err() => {
                // Refused before the first run of a series, and not in the middle of it.
                let options =
                    Options { parameters: Parameters { size_bytes: largest, ..options.parameters }, ..options };
                output.publish_run(&mut invocation.run(&options, |_| Sequel::None).await?.report, summary::full)?;
            }
            Ok(invocation) => series(args, options, invocation, &output).await?,
            Err(stop) => output.publish_failure(Role::Send, stop)?,
        }
        Ok(output.exit_code(&interrupt, false))
    })?
}

fn options(args: &SendArgs) -> anyhow::Result<Options> {
    let (blast, peers) = (&args.blast, &args.peers);
    let duration = blast.duration.or(blast.find_rate.map(|_| DEFAULT_SEARCH_STEP));
    anyhow::ensure!(
        blast.max_outage >= Duration::from_secs(2),
        "--max-outage is at least 2s, since heartbeats may be a second apart"
    );
    let parameters = Parameters {
        size_bytes: blast.size.0[0],
        count: blast.count.or(Parameters::default().count).filter(|_| duration.is_none()),
        duration_us: duration.map(micros),
        rate_per_s: blast.rate,
        burst: blast.burst.unwrap_or(1),
        qps: args.spread.qps,
        groups: args.spread.groups,
        ready: args.ready,
        send_only: args.send_only,
        tos: blast.tos,
        latency: blast.latency,
    };
    let options = peers.options(parameters, args.gates.gates())?;
    Ok(Options { block_loopback: args.no_loopback, trace: args.trace, max_outage: blast.max_outage, ..options })
}

async fn series(
    args: &SendArgs,
    mut options: Options,
    mut invocation: Invocation<'_>,
    output: &Output,
) -> anyhow::Result<()> {
    let sizes = &args.blast.size.0;
    let planned = sizes.len() as u64 * u64::from(args.blast.repeat);
    let (id, mut passed) = (format!("{:016x}", fastrand::u64(..)), 0);
    for (number, &size) in (1..=planned).zip(sizes.iter().cycle()) {
        options.parameters.size_bytes = size;
        options.sequel = if number < planned { Sequel::Another } else { Sequel::None };
        let mut report = match args.blast.find_rate {
            Some(max_per_s) => invocation.find_rate(&options, max_per_s).await?,
            None => invocation.run(&options, |_| options.sequel).await?,
        };
        report.series = Some(SeriesPlace { id: id.clone(), number, planned });
        if planned == 1 {
            return output.publish_run(&mut report, summary::full);
        }
        let heading = if number == 1 { summary::series_heading(&report) } else { String::new() };
        output.publish_run(&mut report, |report| heading + &summary::series_row(report))?;
        passed += u64::from(report.verdict == Verdict::Pass);
        if number == planned || report.verdict > Verdict::Fail {
            return output.print_summary(&summary::series_verdict(output.worst(), passed, planned, &report));
        }
        options.keep_receivers_of(&report);
    }
    Ok(())
}
