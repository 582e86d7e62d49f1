//! One file per command.

mod cc;
mod compare;
mod doctor;
mod manuals;
mod mckey;
mod mesh;
mod output;
mod recv;
mod report;
mod report_file;
mod send;
mod settle;

use std::process::ExitCode;

use crate::cli::Command;

/// An `Err` means wrong usage or an unusable file; every other outcome is an exit code.
pub fn run(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Recv(args) => recv::run(&args),
        Command::Send(args) => send::run(&args),
        Command::Compare(args) => compare::run(&args),
        Command::Doctor(args) => doctor::run(&args),
        Command::Mckey(args) => mckey::run(&args),
        Command::Mesh(args) => mesh::run(&args),
        Command::Manuals { share } => manuals::run(&share),
        Command::Report(args) => report::run(&args),
        Command::Settle(args) => settle::run(&args),
        Command::Cc(args) => cc::run(&args),
    }
}
