//! `mcast-probe compare`.

use std::{panic, process::ExitCode, slice, thread};

use super::report::destinations::{Destinations, print};
use crate::{
    analysis::{
        comparison::{self, Comparison, Rules, Verdict},
        read,
        runs::Runs,
    },
    cli::compare::{CompareArgs, Format},
};

pub fn run(args: &CompareArgs) -> anyhow::Result<ExitCode> {
    anyhow::ensure!(
        args.baseline != args.current || args.baseline.as_os_str() != "-",
        "only one side can come from standard input"
    );
    let format = if args.json { Some(Format::Json) } else { args.format };
    let before = read::find(slice::from_ref(&args.baseline))?;
    let after = read::find(slice::from_ref(&args.current))?;
    let destinations = Destinations::prepare(&args.output, format, &[&before[..], &after].concat())?;
    let (baseline, current) = thread::scope(|scope| {
        let baseline = scope.spawn(|| Runs::read(&before));
        let current = Runs::read(&after);
        (baseline.join().unwrap_or_else(|cause| panic::resume_unwind(cause)), current)
    });
    let rules = Rules { tolerances: &args.tolerance, strict: args.strict, partial: args.partial };
    let comparison = comparison::compare(&baseline?, &current?, &rules)?;
    destinations.write(|format| render(format, &comparison))?;
    print(&render(format.filter(|_| args.output.is_empty()).unwrap_or(Format::Text), &comparison))?;
    Ok(ExitCode::from(match comparison.verdict {
        Verdict::Pass => 0,
        Verdict::Fail => 1,
        Verdict::TooFewRuns => 5,
    }))
}

fn render(format: Format, comparison: &Comparison) -> String {
    match format {
        Format::Text => comparison.text(),
        Format::Json => serde_json::to_string(comparison).expect("its keys are all text") + "\n",
        Format::Html => comparison.html(),
        Format::Markdown => comparison.markdown(),
        Format::Junit => comparison.junit(),
        Format::Csv => comparison.csv(),
    }
}
