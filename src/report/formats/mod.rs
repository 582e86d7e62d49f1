//! Saved reports as other programs and people read them. docs/formats.md describes each.

pub mod csv;
pub mod figures;
pub mod html;
pub mod junit;
pub mod markdown;
pub mod openmetrics;
pub mod setup;
pub mod tables;

use super::Report;

/// The JSON Schema of one report.
pub fn schema() -> String {
    format!("{:#}\n", schemars::schema_for!(Report).as_value())
}
