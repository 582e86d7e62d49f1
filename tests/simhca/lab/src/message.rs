//! What is said to the fabric process, which plays every host's kernel, and what it says back.

use crate::mad::{GSI_QKEY, MemberRecord};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Ties this connection to a host. Answered by `Opened`.
    Open {
        host: usize,
        port_events: bool,
    },
    /// Brings up IPoIB on a partition. Answered by `Done` after the first try at its broadcast group.
    StartIpoib {
        pkey: u16,
    },
    Join(Join),
    Leave {
        token: u64,
    },
    Mad(OutgoingMad),
    /// Queues a notice on this connection, so that its descriptor becomes readable.
    Echo(Notice),
    /// This and the next two are answered by `Done`.
    Console(String),
    StartSm {
        host: usize,
        options: Vec<String>,
    },
    SignalSm {
        host: usize,
        signal: i32,
    },
    /// From the tap: the SM changed a watched port.
    PortChanged {
        host: usize,
        reregister: bool,
    },
    /// From the tap: the answer to a relayed MAD.
    Answer(Vec<u8>),
}

#[derive(Serialize, Deserialize)]
pub struct Join {
    /// Names this join in later messages on its connection.
    pub token: u64,
    pub mgid: [u8; 16],
    pub pkey: u16,
    pub qkey: u32,
    pub join_state: u8,
    pub ipoib_port_space: bool,
}

#[derive(Serialize, Deserialize)]
pub struct OutgoingMad {
    pub agent: u32,
    pub rmpp: bool,
    pub timeout_ms: u32,
    pub retries: u32,
    pub lid: u16,
    pub qpn: u32,
    pub qkey: u32,
    pub pkey_index: u16,
    pub bytes: Vec<u8>,
}

impl OutgoingMad {
    /// A request with the timing of the kernel's SA client (core/sa_query.c).
    pub fn to_sa(sm_lid: u16, pkey_index: u16, bytes: Vec<u8>) -> Self {
        let qkey = GSI_QKEY;
        Self { agent: 0, rmpp: false, timeout_ms: 300, retries: 10, lid: sm_lid, qpn: 1, qkey, pkey_index, bytes }
    }
}

#[derive(Serialize, Deserialize)]
pub struct IncomingMad {
    pub agent: u32,
    /// 0, or ETIMEDOUT with the request's own header as the bytes.
    pub status: i32,
    pub lid: u16,
    pub qpn: u32,
    pub pkey_index: u16,
    pub bytes: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
pub enum Notice {
    Opened {
        client: u32,
    },
    Done(Result<String, String>),
    /// A join's outcome, or its later loss. The error is an errno.
    Membership {
        token: u64,
        outcome: Result<MemberRecord, i32>,
    },
    AddressResolved {
        token: u64,
        errno: i32,
    },
    Mad(IncomingMad),
    Port(PortEvent),
    /// The completion queue at this address overflowed.
    CqOverrun(usize),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum PortEvent {
    Active,
    Down,
    LidChange,
    PkeyChange,
    SmChange,
    Reregister,
}
