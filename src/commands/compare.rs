//! `mcast-probe compare`.

use std::{panic, path::PathBuf, process::ExitCode, slice, thread};

use super::destinations::{Destinations, print};
use crate::analysis::{
    comparison::{self, Comparison, Conclusion, Rules},
    read,
    runs::{self, Runs},
};

#[derive(Clone, Copy, Debug)]
pub enum ComparisonFormat {
    Text,
    Json,
    Html,
    Markdown,
    Junit,
    Csv,
}

pub fn run(
    [baseline, current]: [&PathBuf; 2],
    rules: &Rules,
    outputs: &[(PathBuf, ComparisonFormat)],
    printed: ComparisonFormat,
) -> anyhow::Result<ExitCode> {
    anyhow::ensure!(baseline != current || baseline.as_os_str() != "-", "only one side can come from standard input");
    let (before, after) = (read::find(slice::from_ref(baseline))?, read::find(slice::from_ref(current))?);
    let destinations = Destinations::prepare(outputs, &[&before[..], &after].concat())?;
    let (baseline, current) = thread::scope(|scope| {
        let baseline = scope.spawn(|| runs::read(&before));
        let current = runs::read(&after);
        (baseline.join().unwrap_or_else(|cause| panic::resume_unwind(cause)), current)
    });
    let [baseline, current] = Runs::of_both(baseline?, current?);
    let comparison = comparison::compare(&baseline, &current, rules)?;
    destinations.write(|format| render(format, &comparison))?;
    print(&render(printed, &comparison))?;
    Ok(ExitCode::from(match comparison.verdict {
        Conclusion::Pass => 0,
        Conclusion::Fail => 1,
        Conclusion::TooFewRuns => 5,
    }))
}

fn render(format: ComparisonFormat, comparison: &Comparison) -> String {
    match format {
        ComparisonFormat::Text => comparison.text(),
        ComparisonFormat::Json => serde_json::to_string(comparison).expect("its keys are all text") + "\n",
        ComparisonFormat::Html => comparison.html(),
        ComparisonFormat::Markdown => comparison.markdown(),
        ComparisonFormat::Junit => comparison.junit(),
        ComparisonFormat::Csv => comparison.csv(),
    }
}
