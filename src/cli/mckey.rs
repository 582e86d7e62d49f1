//! The flags of `mckey`.

use clap::Args;

#[derive(Debug, Args)]
pub struct MckeyArgs {}
