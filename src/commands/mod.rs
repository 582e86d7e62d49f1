//! The commands. Each takes plain values, which its file in `cli` makes of the flags.

pub mod cc;
pub mod compare;
pub mod destinations;
pub mod doctor;
pub mod mckey;
pub mod measure;
pub mod output;
pub mod report;
pub mod report_file;
mod signals;
mod spool;
