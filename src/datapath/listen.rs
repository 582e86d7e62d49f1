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
    model::Peer,
    protocol::{
        message::{Message, ReceiverId},
        receiver::SharedTally,
        tally::{Notice, Received},
        wire::{Control, Packet, RunId},
    },
    rdma::{self, Datagram, Destination, RecvRing, SendRing},
};

/// How long the loop keeps polling after data. An interrupt costs about as much.
const SPIN: Duration = Duration::from_micros(50);
/// The same after an echo: a wake-up would count in the next round trip.
const SPIN_AFTER_ECHO: Duration = Duration::from_millis(200);

/// What the receive loops share with their owner.
pub struct Switchboard {
    /// How to read a packet's source, which only the join tells.
    pub over_ipv4: AtomicBool,
    stop: AtomicBool,
    wake: EventFd,
    /// The way to each sender that wants echoes.
    echo_routes: Mutex<HashMap<RunId, Destination>>,
}

impl Switchboard {
    pub fn new() -> std::io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            over_ipv4: false.into(),
            stop: false.into(),
            wake: EventFd::new()?,
            echo_routes: Mutex::default(),
        }))
    }

    /// One for new loops, with the same routes.
    pub fn successor(&self) -> std::io::Result<Arc<Self>> {
        let next = Self::new()?;
        *next.routes() = self.routes().clone();
        Ok(next)
    }

    pub fn stop(&self) {
        self.stop.store(true, Relaxed);
        // Adding 1 to a counter that nobody else writes cannot fail.
        let _ = self.wake.write(1);
    }

    pub fn set_echo_route(&self, run: RunId, route: Option<Destination>) {
        let mut routes = self.routes();
        match route {
            Some(route) => routes.insert(run, route),
            None => routes.remove(&run),
        };
    }

    fn routes(&self) -> MutexGuard<'_, HashMap<RunId, Destination>> {
        self.echo_routes.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Heard<'a> {
    datagram: &'a Datagram,
    over_ipv4: bool,
}

impl Received for Heard<'_> {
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
    pub echoes: Option<(ReceiverId, SendRing)>,
    pub tally: SharedTally,
    pub switchboard: Arc<Switchboard>,
}

impl Listener {
    /// Counts data until told to stop, and passes every other packet of ours to `forward`.
    pub fn run(mut self, mut forward: impl FnMut(Peer, Packet)) -> rdma::Result<()> {
        let full_batch = self.ring.batch();
        let (mut backlog, mut spin_until, mut armed) = (0, Duration::ZERO, false);
        let mut notices = Vec::with_capacity(full_batch);
        let mut packet = Vec::with_capacity(128);
        while !self.switchboard.stop.load(Relaxed) {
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
            let (taken, over_ipv4) = (batch.len(), self.switchboard.over_ipv4.load(Relaxed));
            let heard = batch.iter().map(|datagram| Heard { datagram, over_ipv4 });
            self.tally.lock().take(time, backlog + taken, heard, |notice| notices.push(notice));
            // A short batch emptied the queue, but its own buffers are still out.
            backlog = if taken == full_batch { backlog + taken } else { taken };
            if notices.len() < taken {
                spin_until = spin_until.max(time + SPIN);
            }
            for notice in notices.drain(..) {
                match notice {
                    Notice::Packet { from, packet } => forward(from, packet),
                    Notice::EchoWanted { from, run, tag, sequence } => {
                        let Some((receiver, sends)) = &mut self.echoes else { continue };
                        let Some(route) = self.switchboard.routes().get(&run).cloned() else { continue };
                        let message = Message::Echo { receiver: *receiver, tag, sequence };
                        Control { run, reply_to: sends.queue_pair().number(), message }.encode(0, &mut packet);
                        sends.send(&Destination { qpn: from.qpn, ..route }, &packet)?;
                        spin_until = time + SPIN_AFTER_ECHO;
                    }
                }
            }
        }
        Ok(())
    }

    fn sleep(&self) {
        let mut descriptors =
            [self.ring.as_fd(), self.switchboard.wake.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        // A signal only ends the sleep early.
        let _ = poll(&mut descriptors, PollTimeout::NONE);
    }
}
