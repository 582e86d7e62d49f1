//! The congestion control class. Each attribute is a table of fields under the names that `ibccquery` prints, so
//! that its text, its JSON and a run's snapshot come from one layout.

use std::ops::Range;

use super::{Class, Mad, Method, field::bits};
use crate::model::SecretKey;

pub const PORTS_PER_BLOCK: usize = 48;
pub const TABLE_ENTRIES_PER_BLOCK: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u16)]
pub enum Attribute {
    ClassPortInfo = 0x01,
    CongestionInfo = 0x11,
    CongestionKeyInfo = 0x12,
    CongestionLog = 0x13,
    SwitchCongestionSetting = 0x14,
    SwitchPortCongestionSetting = 0x15,
    CaCongestionSetting = 0x16,
    CongestionControlTable = 0x17,
    Timestamp = 0x18,
}

impl Attribute {
    pub const ALL: [Self; 9] = [
        Self::ClassPortInfo,
        Self::CongestionInfo,
        Self::CongestionKeyInfo,
        Self::CongestionLog,
        Self::SwitchCongestionSetting,
        Self::SwitchPortCongestionSetting,
        Self::CaCongestionSetting,
        Self::CongestionControlTable,
        Self::Timestamp,
    ];

    pub fn name(self) -> &'static str {
        self.name_and_alias().0
    }

    pub fn name_and_alias(self) -> (&'static str, &'static str) {
        match self {
            Self::ClassPortInfo => ("ClassPortInfo", "CP"),
            Self::CongestionInfo => ("CongestionInfo", "CI"),
            Self::CongestionKeyInfo => ("CongestionKeyInfo", "CK"),
            Self::CongestionLog => ("CongestionLog", "CL"),
            Self::SwitchCongestionSetting => ("SwitchCongestionSetting", "SS"),
            Self::SwitchPortCongestionSetting => ("SwitchPortCongestionSetting", "SP"),
            Self::CaCongestionSetting => ("CACongestionSetting", "CS"),
            Self::CongestionControlTable => ("CongestionControlTable", "CT"),
            Self::Timestamp => ("Timestamp", "TI"),
        }
    }

    pub fn applies_to(self, is_switch: bool) -> bool {
        match self {
            Self::SwitchCongestionSetting | Self::SwitchPortCongestionSetting => is_switch,
            Self::CaCongestionSetting | Self::CongestionControlTable => !is_switch,
            _ => true,
        }
    }

    pub fn request(self, block: usize, key: SecretKey) -> Mad {
        Mad::new(Class::CongestionControl, Method::Get, self as u16, block as u32).with(24, &key.expose().to_be_bytes())
    }

    /// The attribute within a whole reply. The log also takes the 32 bytes that the others leave reserved.
    pub fn data(self, reply: &[u8]) -> &[u8] {
        &reply[if self == Self::CongestionLog { 32 } else { Mad::DATA }..Mad::LEN]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Decimal,
    Hex,
    Flag,
    /// One bit for each service level.
    SlMask,
    /// One bit for each of 256 ports.
    PortMask,
    Gid,
    Key,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field {
    pub name: &'static str,
    /// Its name in JSON.
    pub key: &'static str,
    offset: usize,
    pub width: usize,
    pub kind: Kind,
}

impl Field {
    /// The value of a field of up to 64 bits.
    pub fn number(&self, data: &[u8]) -> u64 {
        bits(data, self.offset, self.width)
    }

    /// The bytes of a GID or a mask.
    pub fn bytes<'a>(&self, data: &'a [u8]) -> &'a [u8] {
        &data[self.offset / 8..(self.offset + self.width) / 8]
    }

    /// The ports or service levels in a mask, which is one big-endian integer with bit n for member n.
    pub fn members(&self, data: &[u8]) -> Vec<usize> {
        (0..self.width).filter(|member| bits(data, self.offset + self.width - 1 - member, 1) == 1).collect()
    }
}

const fn field(name: &'static str, key: &'static str, offset: usize, width: usize, kind: Kind) -> Field {
    Field { name, key, offset, width, kind }
}

/// A run of equal entries within an attribute.
pub struct Entries {
    start: usize,
    stride: usize,
    count: usize,
    pub fields: &'static [Field],
}

impl Entries {
    pub fn get<'a>(&self, data: &'a [u8], index: usize) -> &'a [u8] {
        &data[self.start + index * self.stride..][..self.stride]
    }

    pub fn indices(&self) -> Range<usize> {
        0..self.count
    }
}

use Kind::{Decimal, Flag, Gid, Hex, Key, PortMask, SlMask};

pub const CLASS_PORT_INFO: &[Field] = &[
    field("BaseVersion", "base_version", 0, 8, Decimal),
    field("ClassVersion", "class_version", 8, 8, Decimal),
    field("CapabilityMask", "capability_mask", 16, 16, Hex),
    field("CapabilityMask2", "capability_mask2", 32, 27, Hex),
    field("RespTimeVal", "resp_time_val", 59, 5, Decimal),
    field("RedirectGID", "redirect_gid", 64, 128, Gid),
    field("RedirectTC", "redirect_tc", 192, 8, Hex),
    field("RedirectSL", "redirect_sl", 200, 4, Decimal),
    field("RedirectFL", "redirect_fl", 204, 20, Hex),
    field("RedirectLID", "redirect_lid", 224, 16, Decimal),
    field("RedirectPKey", "redirect_pkey", 240, 16, Hex),
    field("RedirectQP", "redirect_qp", 264, 24, Hex),
    field("RedirectQKey", "redirect_qkey", 288, 32, Hex),
    field("TrapGID", "trap_gid", 320, 128, Gid),
    field("TrapTC", "trap_tc", 448, 8, Hex),
    field("TrapSL", "trap_sl", 456, 4, Decimal),
    field("TrapFL", "trap_fl", 460, 20, Hex),
    field("TrapLID", "trap_lid", 480, 16, Decimal),
    field("TrapPKey", "trap_pkey", 496, 16, Hex),
    field("TrapHL", "trap_hl", 512, 8, Decimal),
    field("TrapQP", "trap_qp", 520, 24, Hex),
    field("TrapQKey", "trap_qkey", 544, 32, Hex),
];

pub const INFO: &[Field] = &[
    field("CongestionInfo", "congestion_info", 0, 16, Hex),
    field("ControlTableCap", "control_table_cap", 16, 8, Decimal),
];

pub const KEY_INFO: &[Field] = &[
    field("CC_Key", "cc_key", 0, 64, Key),
    field("CC_KeyProtectBit", "cc_key_protect_bit", 64, 1, Flag),
    field("CC_KeyLeasePeriod", "cc_key_lease_period", 80, 16, Decimal),
    field("CC_KeyViolations", "cc_key_violations", 96, 16, Decimal),
];

pub const LOG_TYPE: Field = field("LogType", "log_type", 0, 8, Decimal);
const LOG_FLAGS: Field = field("CongestionFlags", "congestion_flags", 8, 8, Hex);

/// One of the log's two forms.
pub struct LogLayout {
    pub fields: &'static [Field],
    /// Events since the log was last read.
    pub events: Field,
    /// The ports that had events; only a switch has it.
    pub ports: Option<Field>,
    pub entries: Entries,
}

const SWITCH_EVENTS: Field = field("LogEventsCounter", "log_events_counter", 16, 16, Decimal);
const SWITCH_PORT_MAP: Field = field("PortMap", "port_map", 64, 256, PortMask);
const SWITCH_LOG: LogLayout = LogLayout {
    fields: &[
        LOG_TYPE,
        LOG_FLAGS,
        SWITCH_EVENTS,
        field("CurrentTimeStamp", "current_time_stamp", 32, 32, Decimal),
        SWITCH_PORT_MAP,
    ],
    events: SWITCH_EVENTS,
    ports: Some(SWITCH_PORT_MAP),
    entries: Entries {
        start: 40,
        stride: 12,
        count: 15,
        fields: &[
            field("SLID", "slid", 0, 16, Decimal),
            field("DLID", "dlid", 16, 16, Decimal),
            field("SL", "sl", 32, 4, Decimal),
            field("Timestamp", "timestamp", 64, 32, Decimal),
        ],
    },
};

const CA_EVENTS: Field = field("ThresholdEventCounter", "threshold_event_counter", 16, 16, Decimal);
/// This is libibmad's layout. OpenSM and Linux's qib driver each lay the entries out differently.
const CA_LOG: LogLayout = LogLayout {
    fields: &[
        LOG_TYPE,
        LOG_FLAGS,
        CA_EVENTS,
        field("ThresholdCongestionEventMap", "threshold_congestion_event_map", 32, 16, SlMask),
        field("CurrentTimeStamp", "current_time_stamp", 64, 32, Decimal),
    ],
    events: CA_EVENTS,
    ports: None,
    entries: Entries {
        start: 12,
        stride: 16,
        count: 13,
        fields: &[
            field("Local_QP_CN_Entry", "local_qp", 0, 24, Decimal),
            field("SL_CN_Entry", "sl", 24, 4, Decimal),
            field("Service_Type_CN_Entry", "service_type", 28, 4, Hex),
            field("Remote_QP_Number_CN_Entry", "remote_qp", 32, 24, Decimal),
            field("Local_LID_CN", "local_lid", 64, 16, Decimal),
            field("Remote_LID_CN_Entry", "remote_lid", 80, 16, Decimal),
            field("Timestamp_CN_Entry", "timestamp", 96, 32, Decimal),
        ],
    },
};

/// `None` for a type that is neither a switch's nor an adapter's.
pub fn log_layout(data: &[u8]) -> Option<&'static LogLayout> {
    match LOG_TYPE.number(data) {
        1 => Some(&SWITCH_LOG),
        2 => Some(&CA_LOG),
        _ => None,
    }
}

pub const SWITCH_SETTING: &[Field] = &[
    field("Control_Map", "control_map", 0, 32, Hex),
    field("Victim_Mask", "victim_mask", 32, 256, PortMask),
    field("Credit_Mask", "credit_mask", 288, 256, PortMask),
    field("Threshold", "threshold", 544, 4, Hex),
    field("Packet_Size", "packet_size", 552, 8, Decimal),
    field("CS_Threshold", "cs_threshold", 560, 4, Hex),
    field("CS_ReturnDelay", "cs_return_delay", 576, 16, Hex),
    field("Marking_Rate", "marking_rate", 592, 16, Decimal),
];

pub const SWITCH_PORTS: Entries = Entries {
    start: 0,
    stride: 4,
    count: PORTS_PER_BLOCK,
    fields: &[
        field("Valid", "valid", 0, 1, Flag),
        field("Control_Type", "control_type", 1, 1, Decimal),
        field("Threshold", "threshold", 4, 4, Hex),
        field("Packet_Size", "packet_size", 8, 8, Decimal),
        field("Cong_Parm_Marking_Rate", "marking_rate", 16, 16, Decimal),
    ],
};

pub const CA_CONTROL_MAP: Field = field("Control_Map", "control_map", 16, 16, SlMask);
pub const CA_SETTING: &[Field] = &[field("Port_Control", "port_control", 0, 16, Hex), CA_CONTROL_MAP];

pub const CA_SERVICE_LEVELS: Entries = Entries {
    start: 4,
    stride: 8,
    count: 16,
    fields: &[
        field("CCTI_Timer", "ccti_timer", 0, 16, Decimal),
        field("CCTI_Increase", "ccti_increase", 16, 8, Decimal),
        field("Trigger_Threshold", "trigger_threshold", 24, 8, Decimal),
        field("CCTI_Min", "ccti_min", 32, 8, Decimal),
    ],
};

/// The table's last valid index.
pub const TABLE_LIMIT: Field = field("CCTI_Limit", "ccti_limit", 0, 16, Decimal);

pub const TABLE_ENTRIES: Entries = Entries {
    start: 4,
    stride: 2,
    count: TABLE_ENTRIES_PER_BLOCK,
    fields: &[field("CCT_Shift", "shift", 0, 2, Decimal), field("CCT_Multiplier", "multiplier", 2, 14, Decimal)],
};

/// In ticks of 1.024 µs.
pub const TIMESTAMP: &[Field] = &[field("Timestamp", "timestamp", 0, 32, Decimal)];
