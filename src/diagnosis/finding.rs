//! A finding in memory. A report saves its code as text, so that a release can read codes that are newer than it.

use serde::{Deserialize, Serialize};

use super::Code;
use crate::report::{self, Severity};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub code: Code,
    pub severity: Severity,
    /// What was seen.
    pub message: String,
    /// What to do.
    pub advice: String,
}

impl Code {
    /// A finding with this code's usual severity.
    pub fn finding(self, message: impl Into<String>, advice: impl Into<String>) -> Finding {
        Finding { code: self, severity: self.entry().severity, message: message.into(), advice: advice.into() }
    }
}

impl Finding {
    pub fn with_severity(self, severity: Severity) -> Self {
        Self { severity, ..self }
    }

    /// As an error: what is a warning beside a run that works may be what stops another.
    pub fn fatal(self) -> Self {
        self.with_severity(Severity::Error)
    }

    pub fn is_error(&self) -> bool {
        self.severity == Severity::Error
    }
}

impl From<Finding> for report::Finding {
    fn from(Finding { code, severity, message, advice }: Finding) -> Self {
        Self { code: code.entry().name.into(), severity, message, advice }
    }
}
