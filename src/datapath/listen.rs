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
        credit::Grant,
        message::{MemberId, Message},
        tally::{Notice, Received, SharedTally},
        wire::Control,
    },
    rdma::{self, Datagram, Destination, RecvRing, SendRing},
};

/// The longest echo or credit.
pub const ANSWER_BYTES: usize = 64;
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

/// What its owner tells a receive loop.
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
        self.wake();
    }

    pub fn wake(&self) {
        // Adding 1 to a 64-bit counter cannot fail.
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
    /// For echoes and credits.
    pub answers: SendRing,
    /// Set on one QP only, so that a receiver echoes each sample once.
    pub echoes_as: Option<MemberId>,
    pub tally: SharedTally,
    pub signals: Arc<Signals>,
    pub addresses: Addresses,
}

impl Listener {
    /// Counts data until told to stop. It passes on every other packet of ours, and each answer that it cannot send.
    pub fn run(mut self, mut forward: impl FnMut(Notice)) -> rdma::Result<()> {
        let full_batch = self.ring.batch();
        let (mut backlog, mut spin_until, mut armed) = (0, Duration::ZERO, false);
        let mut notices = Vec::with_capacity(full_batch);
        let mut packet = Vec::with_capacity(ANSWER_BYTES);
        while !self.signals.stop.load(Relaxed) {
            let batch = self.ring.poll()?;
            let (time, taken, over_ipv4) = (now(), batch.len(), self.signals.over_ipv4.load(Relaxed));
            let mut tally = self.tally.lock();
            if taken > 0 {
                let arrived = batch.iter().map(|datagram| Arrived { datagram, over_ipv4 });
                tally.take(time, backlog + taken, arrived, |notice| notices.push(notice));
            }
            if notices.len() < taken {
                spin_until = spin_until.max(time + SPIN);
            }
            notices.extend(tally.grants.polled(taken, taken < full_batch).map(Notice::Grant));
            drop(tally);
            // A short batch emptied the queue, but its own buffers are still out.
            backlog = if taken == full_batch { backlog + taken } else { taken };
            for notice in notices.drain(..) {
                if matches!(notice, Notice::EchoWanted { .. }) && self.echoes_as.is_some() {
                    spin_until = time + SPIN_AFTER_ECHO;
                }
                if !self.answer(&notice, &mut packet)? {
                    forward(notice);
                }
            }
            match taken {
                1.. => {}
                0 if time < spin_until => thread::yield_now(),
                0 if std::mem::take(&mut armed) => self.sleep(),
                0 => armed = self.ring.arm().map(|()| true)?,
            }
        }
        Ok(())
    }

    /// Returns whether nothing is left to do about the notice.
    fn answer(&mut self, notice: &Notice, packet: &mut Vec<u8>) -> rdma::Result<bool> {
        let (to, run, message) = match (notice, self.echoes_as) {
            (&Notice::EchoWanted { from, run, tag, sequence }, Some(member)) => {
                (Some(from), run, Message::Echo { member, tag, sequence })
            }
            (Notice::EchoWanted { .. }, None) => return Ok(true),
            (&Notice::Grant(Grant { run, to, credit }), _) => {
                self.ring.repost()?;
                (to, run, Message::Credit(credit))
            }
            (Notice::Packet { .. }, _) => return Ok(false),
        };
        let Some(source) = to.and_then(|to| self.addresses.of(to)) else { return Ok(false) };
        Control { run, reply_to: self.answers.queue_pair().number(), message }.encode(0, packet);
        self.answers.send(&source, packet)
    }

    fn sleep(&self) {
        let mut descriptors =
            [self.ring.as_fd(), self.signals.wake.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        // A signal only ends the sleep early.
        let _ = poll(&mut descriptors, PollTimeout::NONE);
        if descriptors[1].any() == Some(true) {
            let _ = self.signals.wake.read();
        }
    }
}
