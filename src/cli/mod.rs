//! The command line.

pub mod cc;
pub mod keys;

use clap::{Parser, Subcommand};

#[derive(Debug, Parser)]
#[command(version, about)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Query InfiniBand congestion control, as ibccquery does
    Cc(cc::CcArgs),
}
