//! A connection to the fabric process: length-prefixed messages on a Unix socket.
//!
//! Programs get its descriptor as their event channel, and may make it non-blocking.

use crate::message::{Notice, Request};
use crate::paths::Lab;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde::{Serialize, de::DeserializeOwned};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::time::Duration;

/// How long the fabric process may take over a request that it answers.
const ANSWER_DEADLINE: Duration = Duration::from_secs(60);

pub struct Link {
    stream: UnixStream,
    reading: Mutex<()>,
    writing: Mutex<()>,
}

/// Whether the descriptor became ready in time. `None` waits for ever.
pub fn wait_for(fd: BorrowedFd, events: PollFlags, timeout: Option<Duration>) -> io::Result<bool> {
    let timeout = timeout.map_or(PollTimeout::NONE, |timeout| timeout.try_into().unwrap_or(PollTimeout::MAX));
    loop {
        match poll(&mut [PollFd::new(fd, events)], timeout) {
            Err(Errno::EINTR) => {}
            ready => return Ok(ready? > 0),
        }
    }
}

impl From<UnixStream> for Link {
    fn from(stream: UnixStream) -> Self {
        Self { stream, reading: Mutex::default(), writing: Mutex::default() }
    }
}

impl Link {
    pub fn connect(lab: &Lab) -> io::Result<Self> {
        UnixStream::connect(lab.socket()).map(Self::from)
    }

    /// Connects on behalf of a host, and returns the connection's client number too.
    pub fn open(lab: &Lab, host: usize, port_events: bool) -> io::Result<(Self, u32)> {
        let link = Self::connect(lab)?;
        link.send(&Request::Open { host, port_events })?;
        match link.receive(Some(ANSWER_DEADLINE))? {
            Notice::Opened { client } => Ok((link, client)),
            _ => Err(ErrorKind::InvalidData.into()),
        }
    }

    pub fn fd(&self) -> RawFd {
        self.stream.as_raw_fd()
    }

    /// Sends a request that is answered by `Done`.
    pub fn ask(&self, request: &Request) -> anyhow::Result<String> {
        self.send(request)?;
        self.outcome()
    }

    pub fn outcome(&self) -> anyhow::Result<String> {
        match self.receive(Some(ANSWER_DEADLINE))? {
            Notice::Done(outcome) => outcome.map_err(anyhow::Error::msg),
            _ => anyhow::bail!("the fabric process gave an answer of the wrong kind"),
        }
    }

    pub fn send(&self, message: &impl Serialize) -> io::Result<()> {
        let mut frame = postcard::to_extend(message, vec![0; 4]).map_err(io::Error::other)?;
        let length = frame.len() as u32 - 4;
        frame[..4].copy_from_slice(&length.to_ne_bytes());
        let _turn = self.writing.lock();
        self.transfer(frame.len(), PollFlags::POLLOUT, |done| (&self.stream).write(&frame[done..]))
    }

    pub fn is_readable(&self, timeout: Option<Duration>) -> io::Result<bool> {
        wait_for(self.stream.as_fd(), PollFlags::POLLIN, timeout)
    }

    /// The next message, or `WouldBlock` if none starts in time.
    pub fn receive<T: DeserializeOwned>(&self, timeout: Option<Duration>) -> io::Result<T> {
        while self.is_readable(timeout)? {
            let _turn = self.reading.lock();
            // Another thread may have taken the message.
            if self.is_readable(Some(Duration::ZERO))? {
                let mut length = [0; 4];
                self.fill(&mut length)?;
                let mut body = vec![0; u32::from_ne_bytes(length) as usize];
                self.fill(&mut body)?;
                return postcard::from_bytes(&body).map_err(io::Error::other);
            }
        }
        Err(Errno::EAGAIN.into())
    }

    /// The next notice, waiting for it unless the program set O_NONBLOCK.
    pub fn next_event(&self) -> io::Result<Notice> {
        let flags = OFlag::from_bits_retain(fcntl(&self.stream, FcntlArg::F_GETFL)?);
        self.receive(flags.contains(OFlag::O_NONBLOCK).then_some(Duration::ZERO))
    }

    fn fill(&self, buffer: &mut [u8]) -> io::Result<()> {
        self.transfer(buffer.len(), PollFlags::POLLIN, |done| (&self.stream).read(&mut buffer[done..]))
    }

    fn transfer(
        &self,
        total: usize,
        ready: PollFlags,
        mut step: impl FnMut(usize) -> io::Result<usize>,
    ) -> io::Result<()> {
        let mut done = 0;
        while done < total {
            match step(done) {
                Ok(0) => return Err(Errno::ENODEV.into()),
                Ok(count) => done += count,
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                    wait_for(self.stream.as_fd(), ready, None)?;
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}
