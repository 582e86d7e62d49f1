//! `mcast-probe mckey`.

use std::process::ExitCode;

use crate::cli::mckey::MckeyArgs;

pub fn run(_: &MckeyArgs) -> anyhow::Result<ExitCode> {
    anyhow::bail!("mckey is not built yet")
}
