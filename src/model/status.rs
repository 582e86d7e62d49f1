//! The status of a management datagram.

use std::fmt;

/// A reply's status word. The low byte is common to all classes; the high byte is the class's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MadStatus(pub u16);

impl MadStatus {
    pub const OK: Self = Self(0);
    pub const BUSY: Self = Self(0x0001);
    pub const REDIRECT: Self = Self(0x0002);
    pub const SA_NO_RESOURCES: Self = Self(0x0100);
    pub const SA_NO_RECORDS: Self = Self(0x0300);
    pub const SA_TOO_MANY_RECORDS: Self = Self(0x0400);
    pub const SA_DENIED: Self = Self(0x0700);

    /// The node lacks the class, the method, the attribute, or the part that the modifier names.
    pub fn is_unsupported(self) -> bool {
        self.0 & 0x1c != 0
    }
}

impl fmt::Display for MadStatus {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let meaning = match self.0 {
            0x0000 => "success",
            0x0001 => "busy",
            0x0002 => "redirect",
            0x0004 => "class version not supported",
            0x0008 => "method not supported",
            0x000c => "attribute not supported",
            0x001c => "invalid field or modifier",
            0x0100 => "no resources",
            0x0200 => "invalid request",
            0x0300 => "no records",
            0x0400 => "too many records",
            0x0500 => "invalid GID",
            0x0600 => "too few components",
            0x0700 => "denied",
            _ => "unknown",
        };
        write!(formatter, "status {:#06x} ({meaning})", self.0)
    }
}
