//! Packets for a subnet manager whose socket is full.
//!
//! ibsim would spin until there is room, and read nothing meanwhile. OpenSM may be unable to read until ibsim has
//! taken what it is sending, so both would wait for ever. On a real host umad queues what its reader has not taken.

use libc::c_int;
use simhca::mad::packet;
use std::io::{self, ErrorKind};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::thread;

pub type Packet = [u8; packet::SIZE];

/// One socket's queue, and the thread that empties it.
pub struct Backlog {
    packets: mpsc::Sender<Packet>,
    length: Arc<AtomicUsize>,
}

impl Backlog {
    pub fn new(socket: c_int) -> Self {
        let (packets, queue) = mpsc::channel();
        let length = Arc::new(AtomicUsize::new(0));
        let unsent = Arc::clone(&length);
        thread::spawn(move || {
            for packet in queue {
                deliver(socket, &packet);
                unsent.fetch_sub(1, SeqCst);
            }
        });
        Self { packets, length }
    }

    pub fn is_empty(&self) -> bool {
        self.length.load(SeqCst) == 0
    }

    pub fn push(&self, packet: Packet) {
        self.length.fetch_add(1, SeqCst);
        self.packets.send(packet).expect("the thread lives as long as the backlog");
    }
}

/// Waits for room. A packet for a client that has ended is dropped.
pub fn deliver(socket: c_int, packet: &Packet) {
    // SAFETY: the pointer and the length are the packet's.
    let send = || unsafe { libc::send(socket, packet.as_ptr().cast(), packet.len(), 0) };
    while is_full(send()) {
        // SAFETY: one valid entry.
        unsafe { libc::poll(&mut libc::pollfd { fd: socket, events: libc::POLLOUT, revents: 0 }, 1, -1) };
    }
}

/// Whether the write that has just returned this found no room.
pub fn is_full(written: isize) -> bool {
    written < 0 && io::Error::last_os_error().kind() == ErrorKind::WouldBlock
}
