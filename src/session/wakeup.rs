//! Lets the event loop wait for a channel's descriptor.

use std::{
    future::poll_fn,
    io,
    os::fd::AsFd,
    task::{Context, Poll, ready},
};

use tokio::net::unix::pipe;

/// A pipe's reader takes any descriptor, and unlike `AsyncFd` needs no `unsafe`. Nothing is read through it.
pub struct Wakeup(pipe::Receiver);

impl Wakeup {
    /// Watches a copy of the descriptor, so that the channel may be closed before or after it.
    pub fn new(channel: &impl AsFd) -> io::Result<Self> {
        pipe::Receiver::from_owned_fd_unchecked(channel.as_fd().try_clone_to_owned()?).map(Self)
    }

    /// Waits for the next time that the descriptor becomes readable.
    pub async fn next(&self) -> io::Result<()> {
        poll_fn(|context| self.poll_next(context)).await
    }

    pub fn poll_next(&self, context: &mut Context) -> Poll<io::Result<()>> {
        ready!(self.0.poll_read_ready(context))?;
        // That is how tokio is told to forget this readiness.
        let _ = self.0.try_io(|| Err::<(), _>(io::ErrorKind::WouldBlock.into()));
        Poll::Ready(Ok(()))
    }
}
