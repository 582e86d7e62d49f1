//! A management port for tests, whose replies come from a closure.

use std::{
    collections::VecDeque,
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

use super::{Client, Incoming, Mad, MadAddress, MadStatus, Transport, UmadState, field::put};
use crate::model::{Gid, Lid, PKey};

pub type SentMads = Arc<Mutex<Vec<(MadAddress, Mad)>>>;

struct Script<F> {
    answer: F,
    sent: SentMads,
    queue: VecDeque<Incoming>,
}

/// A limited member of the default partition, which is second in its table.
pub fn port_state() -> UmadState {
    UmadState {
        device: "mlx5_0".into(),
        number: 1,
        infiniband: true,
        lid: Lid(7),
        gid: gid("fe80::10:7"),
        sm_lid: Some(Lid(1)),
        sm_sl: 3,
        pkeys: vec![PKey(0x8001), PKey(0x7fff), PKey(0)],
    }
}

pub fn gid(text: &str) -> Gid {
    Gid(text.parse().unwrap())
}

/// A client, and what it has sent. After `answer`'s replies each request comes back unanswered, so no test waits.
pub fn client(answer: impl FnMut(&Mad) -> Vec<Vec<u8>> + Send + 'static) -> (Client, SentMads) {
    let sent = SentMads::default();
    (Client::new(Script { answer, sent: sent.clone(), queue: VecDeque::new() }), sent)
}

/// A whole reply to a Get or GetTable, with `data` at byte `at` and zeros around it.
pub fn reply(request: &Mad, status: MadStatus, at: usize, data: &[u8]) -> Vec<u8> {
    let mut reply = request.bytes()[..Mad::HEADER_LEN].to_vec();
    reply.resize(Mad::LEN.max(at + data.len()), 0);
    reply[3] = if reply[3] == 0x02 { 0x81 } else { reply[3] | 0x80 };
    put(&mut reply, 4, &status.0.to_be_bytes());
    put(&mut reply, 8, &[0xab; 4]);
    put(&mut reply, at, data);
    reply
}

impl<F: FnMut(&Mad) -> Vec<Vec<u8>> + Send> Transport for Script<F> {
    fn state(&self) -> io::Result<UmadState> {
        Ok(port_state())
    }

    fn send(&mut self, to: &MadAddress, request: &Mad, _: Duration) -> io::Result<()> {
        self.sent.lock().unwrap().push((*to, request.clone()));
        self.queue.extend((self.answer)(request).into_iter().map(Incoming::Reply));
        self.queue.push_back(Incoming::Unanswered(request.bytes()[..Mad::HEADER_LEN].to_vec()));
        Ok(())
    }

    fn receive(&mut self, _: Duration) -> io::Result<Option<Incoming>> {
        Ok(self.queue.pop_front())
    }
}

/// A captured message of `length` bytes, from hexadecimal that leaves out its trailing zeros.
pub fn captured(length: usize, hex: &str) -> Vec<u8> {
    let digits: Vec<_> = hex.chars().filter_map(|digit| digit.to_digit(16)).collect();
    let mut bytes: Vec<_> = digits.chunks(2).map(|pair| (pair[0] << 4 | pair[1]) as u8).collect();
    bytes.resize(length, 0);
    bytes
}

/// The IPoIB broadcast group's record, as OpenSM 3.3.23 gives it without a key.
pub const BROADCAST_RECORD: &str = "ff12401bffff000000000000ffffffff 00000000000000000000000000000000 \
                                    00000b1b c000 84 00 ffff 83 92 00000000 20";
