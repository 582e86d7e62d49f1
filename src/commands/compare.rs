//! `mcast-probe compare`.

use std::process::ExitCode;

use crate::cli::compare::CompareArgs;

pub fn run(_: &CompareArgs) -> anyhow::Result<ExitCode> {
    anyhow::bail!("compare is not built yet")
}
