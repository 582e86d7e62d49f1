//! `mcast-probe report`.

use std::process::ExitCode;

use crate::cli::report::ReportArgs;

pub fn run(_: &ReportArgs) -> anyhow::Result<ExitCode> {
    anyhow::bail!("report is not built yet")
}
