//! The flags of `report`.

use std::{path::PathBuf, process::ExitCode};

use clap::Args;

use super::choices::formats_of;
use crate::commands::report::{self, ReportFormat};

const EXAMPLES: &str = "Examples:
  mcast-probe report run.json                          the summary again
  mcast-probe report nights/ --output trends.html      one page with charts, for every run in a folder
  mcast-probe report run.json --format markdown        for a pull request
  mcast-probe report run.json --output junit.xml --output mcast.prom
  mcast-probe report --schema                          the report's JSON Schema";

#[derive(Debug, Args)]
#[command(after_help = EXAMPLES)]
pub struct ReportArgs {
    /// Files of reports, folders of them, or - for standard input
    #[arg(value_name = "FILE", required_unless_present = "schema")]
    pub files: Vec<PathBuf>,
    /// [default: by the extension of --output, or text]
    #[arg(long, value_enum)]
    pub format: Option<ReportFormat>,
    /// Write to this file, in one step, and not to standard output; may be repeated
    #[arg(long, value_name = "FILE")]
    pub output: Vec<PathBuf>,
    /// Print the JSON Schema of a report
    #[arg(long, exclusive = true)]
    pub schema: bool,
}

impl ReportArgs {
    pub fn run(&self) -> anyhow::Result<ExitCode> {
        let printed = self.output.is_empty().then(|| self.format.unwrap_or(ReportFormat::Text));
        let outputs = formats_of(&self.output, self.format)?;
        if self.schema { report::schema() } else { report::run(&self.files, &outputs, printed) }
            .map(|()| ExitCode::SUCCESS)
    }
}
