//! Turns evidence into findings, and findings into a verdict. It does no I/O.
//!
//! A new finding gets a line in the catalogue, and a function in the file of its subject.

pub mod accounts;
pub mod assess;
mod catalogue;
pub mod doctor;
mod draft;
pub mod evidence;
mod finding;
pub mod following;
pub mod gates;
pub mod host;
pub mod join;
pub mod leading;
mod matrices;
pub mod mckey;
pub mod mesh;
pub mod mesh_faults;
pub mod outages;
mod pace;
pub mod peers;
pub mod rate;
mod required;
pub mod sa;
pub mod settle;
pub mod sharing;
pub mod tree;
mod verdict;

pub use catalogue::{Code, Section};
pub use draft::Draft;
pub use finding::Finding;
pub use required::Required;
pub use verdict::{conclude, interrupted};
