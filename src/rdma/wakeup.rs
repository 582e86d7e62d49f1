//! Lets an event loop wait for a channel's descriptor.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
};

use tokio::io::{Interest, unix::AsyncFd};

pub type Wakeup = AsyncFd<OwnedFd>;

/// Watches a copy of the descriptor, so that the channel may be closed before or after it.
pub fn wakeup(channel: &impl AsFd) -> io::Result<Wakeup> {
    let copy = channel.as_fd().try_clone_to_owned()?;
    // SAFETY: the `AsyncFd` owns the copy, which therefore stays open and the same.
    Ok(unsafe { AsyncFd::register_with_interest(copy, Interest::READABLE) }?)
}
