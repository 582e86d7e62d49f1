//! What checking a received message costs, beside merely reading it. `scripts/bench` runs this.
//!
//! It prints a line for each size: bytes, then nanoseconds a message to check and to read.

use std::{
    hint::black_box,
    net::Ipv6Addr,
    time::{Duration, Instant},
};

use mcast_probe::{
    model::{Gid, Lid, Peer, Qpn},
    protocol::{
        credit::Grants,
        tally::Tally,
        wire::{DATA_HEADER_BYTES, RunId, Session, Stamp},
    },
};

/// As large as a receiver's buffers, and with their spacing at an MTU of 4096.
const RING_BYTES: usize = 6 << 20;
const STRIDE: usize = 4096 + 64;
const BATCH: usize = 64;

fn main() {
    let (session, from) = (Session::named(""), Peer { gid: Gid(Ipv6Addr::LOCALHOST), lid: Lid(1), qpn: Qpn(1) });
    let mut memory = vec![0; RING_BYTES + 64];
    let start = memory.as_ptr().align_offset(64);
    let ring = &mut memory[start..][..RING_BYTES / STRIDE * STRIDE];
    for size in [64, 300, 1024, 2048, 4096] {
        let stamp = Stamp::new(RunId { session, nonce: 1 }, 0, size);
        for (sequence, slot) in (0..).zip(ring.chunks_mut(STRIDE)) {
            slot[..size].copy_from_slice(&stamp.message(size));
            slot[..DATA_HEADER_BYTES].copy_from_slice(&stamp.header(sequence));
        }
        let check = median_ns(|| {
            let mut tally = Tally::new(session, None, Grants::new(0, (0, 1), 1));
            for batch in ring.chunks(STRIDE * BATCH) {
                tally.take(Duration::ZERO, 1, batch.chunks(STRIDE).map(|slot| (&slot[..size], from)), drop);
            }
            assert_eq!(tally.streams()[0].ledger.received() as usize, RING_BYTES / STRIDE);
        });
        let read = median_ns(|| {
            for slot in ring.chunks(STRIDE) {
                black_box(slot[..size].iter().step_by(64).fold(0, |sum, byte| sum ^ byte));
            }
        });
        println!("{size} {check:.1} {read:.1}");
    }
}

fn median_ns(mut lap: impl FnMut()) -> f64 {
    let mut times = [(); 1001].map(|()| {
        let start = Instant::now();
        lap();
        start.elapsed()
    });
    times.sort_unstable();
    times[500].as_nanos() as f64 / (RING_BYTES / STRIDE) as f64
}
