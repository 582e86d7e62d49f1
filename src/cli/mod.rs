//! The command line.

pub mod cc;
mod choices;
pub mod common;
pub mod compare;
pub mod doctor;
pub mod keys;
pub mod launcher;
mod manuals;
pub mod mckey;
pub mod mesh;
pub mod recv;
pub mod report;
mod run;
pub mod send;
pub mod settle;
pub mod values;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

const EXAMPLES: &str = "Examples:
  mcast-probe recv     on one host
  mcast-probe send     on another: a complete test
  mcast-probe doctor   when that does not work";

#[derive(Debug, Parser)]
#[command(version, about, after_help = EXAMPLES)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Join a group, answer senders, and account for every message
    Recv(Box<recv::RecvArgs>),
    /// Join a group, wait for proof that it delivers, blast, and report on every receiver
    Send(Box<send::SendArgs>),
    /// Join fresh groups again and again against `recv`, and show how long each phase takes
    Settle(Box<settle::SettleArgs>),
    /// Test every pair of hosts in an allocation, under srun or mpirun
    Mesh(Box<mesh::MeshArgs>),
    /// Say whether this host can do RDMA multicast, and what to fix if not
    Doctor(Box<doctor::DoctorArgs>),
    /// Query InfiniBand congestion control, as ibccquery does
    Cc(Box<cc::CcArgs>),
    /// Judge saved runs against a baseline
    Compare(Box<compare::CompareArgs>),
    /// Draw saved runs, or convert them for CI and monitoring
    Report(Box<report::ReportArgs>),
    /// Run with mckey's flags, output and wire behaviour
    Mckey(Box<mckey::MckeyArgs>),
    /// Write the man pages and shell completions under a prefix's share folder
    #[command(hide = true)]
    Manuals { share: std::path::PathBuf },
}

impl Command {
    /// An `Err` means wrong usage or an unusable file; every other outcome is an exit code.
    pub fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Recv(args) => args.run(),
            Self::Send(args) => args.run(),
            Self::Settle(args) => args.run(),
            Self::Mesh(args) => args.run(),
            Self::Doctor(args) => args.run(),
            Self::Cc(args) => args.run(),
            Self::Compare(args) => args.run(),
            Self::Report(args) => args.run(),
            Self::Mckey(args) => args.run(),
            Self::Manuals { share } => manuals::run(&share),
        }
    }
}
