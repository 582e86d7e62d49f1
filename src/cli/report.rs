//! The flags of `report`.

use clap::Args;

#[derive(Debug, Args)]
pub struct ReportArgs {}
