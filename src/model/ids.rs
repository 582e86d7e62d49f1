//! The fabric's addresses and keys, each a type of its own.

use std::{fmt, net::Ipv6Addr, num::ParseIntError, str::FromStr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

macro_rules! identifier {
    ($(#[$doc:meta])* $name:ident($inner:ty), $format:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
        #[serde(transparent)]
        pub struct $name(pub $inner);

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(formatter, $format, self.0)
            }
        }
    };
}

identifier!(
    /// A port's or a group's global identifier, written like an IPv6 address.
    Gid(Ipv6Addr), "{}"
);
identifier!(
    /// A local identifier: a port's address, or from 0xc000 up a group's, in one InfiniBand subnet.
    Lid(u16), "{}"
);
identifier!(
    /// A partition key. The top bit marks full membership.
    PKey(u16), "{:#06x}"
);
identifier!(
    /// The key that a datagram must carry for a UD queue pair to take it.
    QKey(u32), "{:#010x}"
);
identifier!(
    /// A queue pair's number on its adapter.
    #[derive(Default)]
    Qpn(u32), "{:#x}"
);

/// A node's or a port's burnt-in identifier. It is saved as hexadecimal text, since many JSON readers round a number
/// of more than 53 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(into = "String", try_from = "String")]
pub struct Guid(pub u64);

impl fmt::Display for Guid {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:#018x}", self.0)
    }
}

impl From<Guid> for String {
    fn from(guid: Guid) -> Self {
        guid.to_string()
    }
}

impl TryFrom<String> for Guid {
    type Error = ParseIntError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        u64::from_str_radix(text.trim_start_matches("0x"), 16).map(Self)
    }
}

impl Gid {
    pub fn octets(self) -> [u8; 16] {
        self.0.octets()
    }

    /// The lower half, which on InfiniBand is the port's GUID.
    pub fn guid(self) -> Guid {
        Guid(self.0.to_bits() as u64)
    }
}

impl From<[u8; 16]> for Gid {
    fn from(octets: [u8; 16]) -> Self {
        Self(octets.into())
    }
}

/// An SM_Key, M_Key or CC_Key. It can be neither serialised nor printed, so it cannot reach a report or a log.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct SecretKey(u64);

impl SecretKey {
    pub const fn new(value: u64) -> Self {
        Self(value)
    }

    /// The value, for a management datagram.
    pub const fn expose(self) -> u64 {
        self.0
    }
}

impl fmt::Debug for SecretKey {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("SecretKey(..)")
    }
}

impl FromStr for SecretKey {
    type Err = ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.strip_prefix("0x").map_or_else(|| text.parse(), |digits| u64::from_str_radix(digits, 16)).map(Self)
    }
}

#[cfg(test)]
mod tests {
    use super::Guid;

    #[test]
    fn a_guid_keeps_every_bit_in_json() {
        let (guid, json) = (Guid(0xb859_9f03_00d4_0001), "\"0xb8599f0300d40001\"");
        assert_eq!(serde_json::to_string(&guid).unwrap(), json);
        assert_eq!(serde_json::from_str::<Guid>(json).unwrap(), guid);
    }
}
