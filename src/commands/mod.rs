//! One file per command. Each takes plain values, which its file in `cli` makes of the flags.

pub mod cc;
pub mod compare;
mod destinations;
pub mod doctor;
pub mod mckey;
pub mod mesh;
pub mod output;
pub mod recv;
pub mod report;
mod report_file;
pub mod send;
pub mod settle;
