//! The QP on which a source's send loops take their receivers' credits.

use std::{
    os::fd::AsFd,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use nix::poll::{PollFd, PollFlags, poll};

use crate::{
    protocol::{
        credit::SharedWindow,
        message::Message,
        source::CREDIT_WAIT,
        wire::{self, Control, Packet, RunId},
    },
    rdma::{self, RecvRing},
};

/// A sleep is cut up, so that a stop, and a credit that came through the leader, are seen.
const LONGEST_NAP_MS: u128 = 20;

pub struct CreditQp {
    pub run: RunId,
    pub window: SharedWindow,
    /// Polled by whichever loop is about to post.
    pub ring: Arc<Mutex<RecvRing>>,
    /// Makes the event loop look at the window.
    pub wake_owner: Box<dyn Fn() + Send + Sync>,
}

impl CreditQp {
    #[inline]
    pub fn claim(&self, now: Duration, wanted: u64) -> rdma::Result<Option<u64>> {
        if let Ok(mut ring) = self.ring.try_lock() {
            self.take_credits(&mut ring)?;
        }
        Ok(self.window.lock().claim(now, wanted))
    }

    pub fn completed(&self, messages: u64) {
        self.window.lock().completed(messages);
    }

    pub fn tell_if_overdue(&self, waited: Duration) {
        if waited >= CREDIT_WAIT {
            (self.wake_owner)();
        }
    }

    /// Until a credit comes, or for a part of the time already `waited`. The other loops sleep on the lock.
    pub fn sleep(&self, waited: Duration) -> rdma::Result<()> {
        let mut ring = self.ring.lock().unwrap_or_else(PoisonError::into_inner);
        ring.arm()?;
        self.take_credits(&mut ring)?;
        if !self.window.lock().is_open() {
            let nap_ms = (waited.as_millis() / 8).clamp(1, LONGEST_NAP_MS) as u16;
            // A signal only ends the sleep early.
            let _ = poll(&mut [PollFd::new(ring.as_fd(), PollFlags::POLLIN)], nap_ms);
        }
        Ok(())
    }

    #[inline]
    fn take_credits(&self, ring: &mut RecvRing) -> rdma::Result<()> {
        while let datagrams @ [_, ..] = ring.poll()? {
            let mut window = self.window.lock();
            for datagram in datagrams {
                if let Packet::Control(Control { run, message: Message::Credit(credit), .. }) =
                    wire::decode(datagram.payload())
                    && run == self.run
                {
                    window.take(credit);
                }
            }
        }
        Ok(())
    }
}
