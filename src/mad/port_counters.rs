//! PortCounters and PortCountersExtended: the counters that can explain loss. They stick at their maximum.

use super::{
    Class, Mad, MadError, Method,
    class_port_info::{self, Capabilities},
    field::bits,
};

const HAS_EXTENDED: u16 = 1 << 9;
/// PortCountersExtended without its unicast and multicast counters.
const HAS_EXTENDED_WITHOUT_MULTICAST: u16 = 1 << 10;
const HAS_XMIT_WAIT: u16 = 1 << 12;
/// In CapabilityMask2: PortCountersExtended has the error counters too.
const HAS_WIDE_ERRORS: u32 = 1 << 1;

pub struct PortCounter {
    /// Its name in sysfs, and in reports.
    pub name: &'static str,
    /// Its bit offset and width in PortCounters, if it is there.
    narrow: Option<(usize, usize)>,
    /// Its bit offset in PortCountersExtended, where each has 64 bits.
    wide: usize,
}

impl PortCounter {
    /// Its width in sysfs, which reads the extended attribute only for what the other lacks.
    pub fn sysfs_bits(&self) -> u32 {
        self.narrow.map_or(64, |(_, width)| width as u32)
    }
}

const fn counter(name: &'static str, offset: usize, width: usize, wide: usize) -> PortCounter {
    PortCounter { name, narrow: Some((offset, width)), wide }
}

pub const COUNTERS: [PortCounter; 15] = [
    counter("symbol_error", 32, 16, 576),
    counter("link_error_recovery", 48, 8, 640),
    counter("link_downed", 56, 8, 704),
    counter("port_rcv_errors", 64, 16, 768),
    counter("port_rcv_remote_physical_errors", 80, 16, 832),
    counter("port_rcv_switch_relay_errors", 96, 16, 896),
    counter("port_xmit_discards", 112, 16, 960),
    counter("port_xmit_constraint_errors", 128, 8, 1024),
    counter("port_rcv_constraint_errors", 136, 8, 1088),
    counter("local_link_integrity_errors", 152, 4, 1152),
    counter("excessive_buffer_overrun_errors", 156, 4, 1216),
    counter("VL15_dropped", 176, 16, 1280),
    counter("port_xmit_wait", 320, 32, 1344),
    PortCounter { name: "multicast_xmit_packets", narrow: None, wide: 448 },
    PortCounter { name: "multicast_rcv_packets", narrow: None, wide: 512 },
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Value {
    pub name: &'static str,
    pub value: u64,
    pub bits: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u16)]
pub enum CounterSet {
    PortCounters = 0x12,
    PortCountersExtended = 0x1d,
}

pub fn capabilities_request() -> Mad {
    Mad::new(Class::Performance, Method::Get, class_port_info::ID, 0)
}

impl CounterSet {
    pub fn name(self) -> &'static str {
        match self {
            Self::PortCounters => "PortCounters",
            Self::PortCountersExtended => "PortCountersExtended",
        }
    }

    pub fn is_offered(self, node: Capabilities) -> bool {
        self == Self::PortCounters || node.mask & (HAS_EXTENDED | HAS_EXTENDED_WITHOUT_MULTICAST) != 0
    }

    pub fn request(self, port: u8) -> Mad {
        Mad::new(Class::Performance, Method::Get, self as u16, 0).with(Mad::DATA + 1, &[port])
    }

    /// The counters that the node says it has. The others' places hold zeros that mean nothing.
    pub fn decode(self, reply: &[u8], port: u8, node: Capabilities) -> Result<Vec<Value>, MadError> {
        let data = &reply[Mad::DATA..];
        if data[1] != port {
            return Err(MadError::Malformed("it holds another port's counters"));
        }
        let place = |counter: &PortCounter| match (self, counter.narrow) {
            _ if counter.name == "port_xmit_wait" && node.mask & HAS_XMIT_WAIT == 0 => None,
            (Self::PortCounters, narrow) => narrow,
            (Self::PortCountersExtended, None) => (node.mask & HAS_EXTENDED != 0).then_some((counter.wide, 64)),
            (Self::PortCountersExtended, Some(_)) => (node.mask2 & HAS_WIDE_ERRORS != 0).then_some((counter.wide, 64)),
        };
        let value = |counter: &PortCounter| {
            let (offset, width) = place(counter)?;
            Some(Value { name: counter.name, value: bits(data, offset, width), bits: width as u32 })
        };
        Ok(COUNTERS.iter().filter_map(value).collect())
    }
}
