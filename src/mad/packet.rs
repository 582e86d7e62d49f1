//! The header that every management datagram starts with.

use super::field::{put, u16_at, u32_at};
use crate::model::MadStatus;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Class {
    LidRoutedSmp = 0x01,
    SubnetAdministration = 0x03,
    Performance = 0x04,
    CongestionControl = 0x21,
    DirectedSmp = 0x81,
}

impl Class {
    pub fn version(self) -> u8 {
        match self {
            Self::SubnetAdministration | Self::CongestionControl => 2,
            Self::LidRoutedSmp | Self::DirectedSmp | Self::Performance => 1,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Method {
    Get = 0x01,
    Set = 0x02,
    GetTable = 0x12,
    Delete = 0x15,
}

impl Method {
    /// The method that the reply carries.
    pub fn reply(self) -> u8 {
        0x80 | if self == Self::Set { Self::Get } else { self } as u8
    }
}

/// A request. It may hold a key, so it has no `Debug`.
#[derive(Clone)]
pub struct Mad {
    class: Class,
    method: Method,
    bytes: [u8; Self::LEN],
}

impl Mad {
    pub const LEN: usize = 256;
    pub const HEADER_LEN: usize = 24;
    /// Where the data starts in every class but the SA's.
    pub const DATA: usize = 64;
    pub const SA_DATA: usize = 56;

    pub fn new(class: Class, method: Method, attribute: u16, modifier: u32) -> Self {
        Self { class, method, bytes: [0; Self::LEN] }
            .with(0, &[1, class as u8, class.version(), method as u8])
            .with(16, &attribute.to_be_bytes())
            .with(20, &modifier.to_be_bytes())
    }

    pub fn with(mut self, at: usize, bytes: &[u8]) -> Self {
        put(&mut self.bytes, at, bytes);
        self
    }

    /// The kernel overwrites the upper half of the transaction ID, so only the lower half is ours.
    pub fn with_transaction(self, transaction: u32) -> Self {
        self.with(12, &transaction.to_be_bytes())
    }

    pub fn class(&self) -> Class {
        self.class
    }

    pub fn bytes(&self) -> &[u8; Self::LEN] {
        &self.bytes
    }

    pub fn attribute(&self) -> u16 {
        u16_at(&self.bytes, 16)
    }

    pub fn modifier(&self) -> u32 {
        u32_at(&self.bytes, 20)
    }

    /// Whether a header is that of a reply to this kind of request.
    pub fn is_answered_by(&self, reply: &[u8]) -> bool {
        reply[1] == self.class as u8 && reply[3] == self.method.reply()
    }

    /// Whether a reply holds the attribute, and the block of it, that was asked for. The SA uses no modifier.
    pub fn has_subject_of(&self, reply: &[u8]) -> bool {
        u16_at(reply, 16) == self.attribute()
            && (self.class == Class::SubnetAdministration || u32_at(reply, 20) == self.modifier())
    }

    pub fn transaction_of(header: &[u8]) -> Option<u32> {
        (header.len() >= Self::HEADER_LEN).then(|| u32_at(header, 12))
    }

    /// The top bit gives a directed route's direction, and is no part of the status.
    pub fn status_of(header: &[u8]) -> MadStatus {
        MadStatus(u16_at(header, 4) & 0x7fff)
    }
}
