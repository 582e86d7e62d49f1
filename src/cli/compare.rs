//! The flags of `compare`.

use std::{path::PathBuf, process::ExitCode};

use clap::Args;

use super::choices::formats_of;
use crate::{
    analysis::{comparison::Rules, tolerance::Tolerance},
    commands::compare::{self, ComparisonFormat},
};

const EXAMPLES: &str = "Examples:
  mcast-probe send --repeat 10 --output tonight.jsonl     make the runs
  mcast-probe compare baseline.jsonl tonight.jsonl        judge them
  mcast-probe compare good/ tonight/ --tolerance throughput=10%,ready=2ms
  mcast-probe compare good/ tonight/ --output junit.xml --output comment.md

Exit status: 0 no regression; 1 a regression, or a run or receiver that is missing or failed;
2 different parameters, or a file that cannot be used; 5 too few runs to tell.";

#[derive(Debug, Args)]
#[command(after_help = EXAMPLES)]
pub struct CompareArgs {
    /// The runs that were good: a file of reports, a folder of them, or - for standard input
    pub baseline: PathBuf,
    /// The runs to judge, likewise
    pub current: PathBuf,
    /// How much worse a metric may get: a percentage, a time, or off. The defaults are loss=0.01% (of the
    /// messages), throughput=5%, max-rate=5%, latency=10% and tail-latency=25%, and the larger of 10% and 100us for
    /// ready, join, sa-visible, programmed and leave
    #[arg(long, value_name = "METRIC=AMOUNT", value_delimiter = ',')]
    pub tolerance: Vec<Tolerance>,
    /// Also exit 5 when the runs are too noisy to rule a regression out
    #[arg(long)]
    pub strict: bool,
    /// Accept current runs that are only a part of what one `send --repeat` made
    #[arg(long)]
    pub partial: bool,
    /// [default: by the extension of --output, or text]
    #[arg(long, value_enum)]
    pub format: Option<ComparisonFormat>,
    /// The same as --format json
    #[arg(long, conflicts_with = "format")]
    pub json: bool,
    /// Write the comparison to this file, and its text to standard output; may be repeated
    #[arg(long, value_name = "FILE")]
    pub output: Vec<PathBuf>,
}

impl CompareArgs {
    pub fn run(&self) -> anyhow::Result<ExitCode> {
        let format = if self.json { Some(ComparisonFormat::Json) } else { self.format };
        let printed = format.filter(|_| self.output.is_empty()).unwrap_or(ComparisonFormat::Text);
        let rules = Rules { tolerances: &self.tolerance, strict: self.strict, partial: self.partial };
        compare::run([&self.baseline, &self.current], &rules, &formats_of(&self.output, format)?, printed)
    }
}
