//! The lab's one program. As `simhca` it runs a lab; inside one it is also `on` and `labctl`.

mod control;
mod fabric;
mod on;
mod run;
mod storm;

use clap::Parser;
use std::path::PathBuf;
use std::process::ExitCode;

/// As `env` and `timeout` do, to tell the lab's own failure from its command's.
const LAB_FAILED: u8 = 125;

#[derive(Parser)]
#[command(multicall = true)]
enum Program {
    /// Runs a command against OpenSM on a simulated fat tree
    Simhca(run::Options),
    /// Runs a program on one of the lab's hosts
    On(on::Options),
    /// Acts on the running lab
    #[command(subcommand)]
    Labctl(control::Action),
}

/// A file that was built beside this program.
fn artefact(name: &str) -> anyhow::Result<PathBuf> {
    let path = std::env::current_exe()?.with_file_name(name);
    anyhow::ensure!(path.exists(), "{} is missing: run cargo build --release --workspace", path.display());
    Ok(path)
}

fn main() -> ExitCode {
    let outcome = match Program::parse() {
        Program::Simhca(options) => run::run(&options),
        Program::On(options) => on::run(&options),
        Program::Labctl(action) => control::run(action).map(|()| 0),
    };
    ExitCode::from(outcome.unwrap_or_else(|error| {
        eprintln!("InfiniBand lab: {error:#}");
        LAB_FAILED
    }))
}
