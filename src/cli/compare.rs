//! The flags of `compare`.

use clap::Args;

#[derive(Debug, Args)]
pub struct CompareArgs {}
