//! The kernel's timeout, for SMInfo requests from one subnet manager to another.
//!
//! ibsim reports only what it cannot deliver. A master that dies with a poll unread would leave that poll open for
//! ever, and OpenSM does not take over while it has a request open.

use crate::backlog::{self, Packet};
use libc::c_int;
use simhca::mad::{self, be16, be32, packet};
use std::collections::BTreeSet;
use std::sync::{Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

const SM_INFO: u16 = 0x20;
/// OpenSM's default: four tries of 200 ms.
const TIMEOUT: Duration = Duration::from_millis(800);

/// The transaction ids of the unanswered requests.
fn open_requests() -> MutexGuard<'static, BTreeSet<(u32, u32)>> {
    static OPEN: Mutex<BTreeSet<(u32, u32)>> = Mutex::new(BTreeSet::new());
    OPEN.lock().expect("no holder panics")
}

/// Follows a packet that ibsim is passing on from the client at the socket `source`.
pub fn watch(source: c_int, mut packet: Packet) {
    let mad = &packet[packet::MAD..];
    if !mad::is_smp(mad[1]) || be16(mad, 16) != SM_INFO {
        return;
    }
    let transaction = (be32(mad, 8), be32(mad, 12));
    if mad::is_response(mad) || be32(&packet, packet::STATUS) != 0 {
        open_requests().remove(&transaction);
    } else if mad::relayed_transaction(mad).is_none() {
        open_requests().insert(transaction);
        thread::spawn(move || {
            thread::sleep(TIMEOUT);
            if open_requests().remove(&transaction) {
                mad::put(&mut packet, packet::STATUS, libc::ETIMEDOUT.to_be_bytes());
                backlog::deliver(source, &packet);
            }
        });
    }
}
