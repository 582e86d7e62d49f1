//! The command line.

pub mod cc;
pub mod common;
pub mod compare;
pub mod doctor;
pub mod keys;
pub mod launcher;
pub mod mckey;
pub mod mesh;
pub mod recv;
pub mod report;
pub mod send;
pub mod settle;
pub mod values;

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
