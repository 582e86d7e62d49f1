use std::process::ExitCode;

use clap::Parser;
use mcast_probe::{cli::Cli, commands};

/// Wrong usage, or a file that cannot be read or written. clap uses the same status.
const USAGE: u8 = 2;

fn main() -> ExitCode {
    commands::run(Cli::parse().command).unwrap_or_else(|error| {
        eprintln!("mcast-probe: {error:#}");
        ExitCode::from(USAGE)
    })
}
