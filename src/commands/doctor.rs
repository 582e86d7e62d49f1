//! `mcast-probe doctor`.

use std::process::ExitCode;

use crate::cli::doctor::DoctorArgs;

pub fn run(_: &DoctorArgs) -> anyhow::Result<ExitCode> {
    anyhow::bail!("doctor is not built yet")
}
