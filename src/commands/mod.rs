//! One file per command.

mod cc;

use std::process::ExitCode;

use crate::cli::Command;

/// An `Err` means wrong usage or an unusable file; every other outcome is an exit code.
pub fn run(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Cc(args) => cc::run(&args),
    }
}
