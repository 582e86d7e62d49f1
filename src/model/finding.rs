//! Something that a run saw, and what to do about it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    Info,
    Warning,
    Error,
}

/// Something that a run saw, and what to do about it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, thiserror::Error)]
#[error("{message}")]
pub struct Finding {
    /// A stable name for programs to match on.
    pub code: String,
    pub severity: Severity,
    /// What was seen.
    pub message: String,
    /// What to do.
    pub advice: String,
}

impl Finding {
    pub fn new(severity: Severity, code: &str, message: impl Into<String>, advice: impl Into<String>) -> Self {
        Self { code: code.into(), severity, message: message.into(), advice: advice.into() }
    }

    pub fn info(code: &str, message: impl Into<String>, advice: impl Into<String>) -> Self {
        Self::new(Severity::Info, code, message, advice)
    }

    pub fn warning(code: &str, message: impl Into<String>, advice: impl Into<String>) -> Self {
        Self::new(Severity::Warning, code, message, advice)
    }

    pub fn error(code: &str, message: impl Into<String>, advice: impl Into<String>) -> Self {
        Self::new(Severity::Error, code, message, advice)
    }
}
