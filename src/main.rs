use std::{env, ffi::OsString, path::Path, process::ExitCode};

use clap::Parser;
use mcast_probe::cli::Cli;
use mcast_probe::commands::destinations::tell;
use mcast_probe::commands::output::USAGE;

const MCKEY_USAGE: u8 = 1;

fn main() -> ExitCode {
    let mut words: Vec<OsString> = env::args_os().collect();
    if words.first().is_some_and(|program| Path::new(program).ends_with("mckey")) {
        words.splice(..1, ["mcast-probe".into(), "mckey".into()]);
    }
    let cli = match Cli::try_parse_from(&words) {
        Ok(cli) => cli,
        Err(error) if error.use_stderr() && words.get(1).is_some_and(|command| command == "mckey") => {
            let _ = error.print();
            return ExitCode::from(MCKEY_USAGE);
        }
        Err(error) => error.exit(),
    };
    cli.command.run().unwrap_or_else(|error| {
        tell(format!("mcast-probe: {error:#}"));
        ExitCode::from(USAGE)
    })
}
