//! The flags of `doctor`.

use clap::Args;

#[derive(Debug, Args)]
pub struct DoctorArgs {}
