//! Reads saved reports, and judges one set of runs against another. docs/compare.md gives the method.

mod changes;
pub mod comparison;
mod gross;
pub mod read;
pub mod render;
pub mod runs;
mod shift;
pub mod tolerance;
