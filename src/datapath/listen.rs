//! The receive loop of one QP.

use std::{
    collections::HashMap,
    os::fd::AsFd,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::eventfd::EventFd,
};

use super::now;
use crate::{
    model::{Gid, Lid, Peer},
    protocol::{
        message::{MemberId, Message},
        tally::{Notice, Received, SharedTally},
        wire::Control,
    },
    rdma::{self, Datagram, Destination, RecvRing, SendRing},
};

/// How long the loop keeps polling after data. An interrupt costs about as much.
const SPIN: Duration = Duration::from_micros(50);
/// The same after an echo: a wake-up would count in the next round trip.
const SPIN_AFTER_ECHO: Duration = Duration::from_millis(200);

/// The way to each peer's port. The control QP fills it, and the receive loops answer through it.
#[derive(Clone, Default)]
pub struct Addresses(Arc<Mutex<HashMap<(Gid, Lid), Destination>>>);

impl Addresses {
    pub fn lock(&self) -> MutexGuard<'_, HashMap<(Gid, Lid), Destination>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn of(&self, peer: Peer) -> Option<Destination> {
        self.lock().get(&(peer.gid, peer.lid)).map(|port| Destination { qpn: peer.qpn, ..port.clone() })
    }
}

/// What their owner tells the receive loops.
pub struct Signals {
    /// How to read a packet's source, which only the join tells.
    pub over_ipv4: AtomicBool,
    stop: AtomicBool,
    wake: EventFd,
}

impl Signals {
    pub fn new() -> std::io::Result<Arc<Self>> {
        Ok(Arc::new(Self { over_ipv4: false.into(), stop: false.into(), wake: EventFd::new()? }))
    }

    pub fn stop(&self) {
        self.stop.store(true, Relaxed);
        // Adding 1 to a counter that nobody else writes cannot fail.
        let _ = self.wake.write(1);
    }
}

struct Arrived<'a> {
    datagram: &'a Datagram,
    over_ipv4: bool,
}

impl Received for Arrived<'_> {
    #[inline]
    fn bytes(&self) -> &[u8] {
        self.datagram.payload()
    }

    fn source(&self) -> Peer {
        self.datagram.source(self.over_ipv4)
    }
}

pub struct Listener {
    pub ring: RecvRing,
    /// Set on one QP only, so that a receiver echoes each sample once.
    pub echoes: Option<(MemberId, SendRing)>,
    pub tally: SharedTally,
    pub signals: Arc<Signals>,
    pub addresses: Addresses,
}

impl Listener {
    /// Counts data until told to stop, and passes on every other packet of ours, and each echo that it has no way to send.
    pub fn run(mut self, mut forward: impl FnMut(Notice)) -> rdma::Result<()> {
        let full_batch = self.ring.batch();
        let (mut backlog, mut spin_until, mut armed) = (0, Duration::ZERO, false);
        let mut notices = Vec::with_capacity(full_batch);
        let mut packet = Vec::with_capacity(128);
        while !self.signals.stop.load(Relaxed) {
            let batch = self.ring.poll()?;
            let time = now();
            if batch.is_empty() {
                backlog = 0;
                if time < spin_until {
                    thread::yield_now();
                } else if armed {
                    self.sleep();
                    armed = false;
                } else {
                    self.ring.arm()?;
                    armed = true;
                }
                continue;
            }
            let (taken, over_ipv4) = (batch.len(), self.signals.over_ipv4.load(Relaxed));
            let arrived = batch.iter().map(|datagram| Arrived { datagram, over_ipv4 });
            self.tally.lock().take(time, backlog + taken, arrived, |notice| notices.push(notice));
            // A short batch emptied the queue, but its own buffers are still out.
            backlog = if taken == full_batch { backlog + taken } else { taken };
            if notices.len() < taken {
                spin_until = spin_until.max(time + SPIN);
            }
            for notice in notices.drain(..) {
                let Notice::EchoWanted { from, run, tag, sequence } = notice else {
                    forward(notice);
                    continue;
                };
                let Some((member, sends)) = &mut self.echoes else { continue };
                let Some(source) = self.addresses.of(from) else {
                    forward(notice);
                    continue;
                };
                let message = Message::Echo { member: *member, tag, sequence };
                Control { run, reply_to: sends.queue_pair().number(), message }.encode(0, &mut packet);
                sends.send(&source, &packet)?;
                spin_until = time + SPIN_AFTER_ECHO;
            }
        }
        Ok(())
    }

    fn sleep(&self) {
        let mut descriptors =
            [self.ring.as_fd(), self.signals.wake.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        // A signal only ends the sleep early.
        let _ = poll(&mut descriptors, PollTimeout::NONE);
    }
}
