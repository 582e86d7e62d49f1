//! One request and its reply: retries, redirects, and replies that belong to something else.

use std::{
    io, thread,
    time::{Duration, Instant},
};

use super::{Class, Incoming, Mad, MadAddress, MadStatus, Transport, UmadState, class_port_info, umad::UmadPort};

const MOST_REDIRECTS: u32 = 4;

/// How long an exchange may take: `tries` times `per_try` in all, redirects included.
#[derive(Clone, Copy, Debug)]
pub struct Patience {
    pub per_try: Duration,
    pub tries: u32,
}

impl Patience {
    pub const fn new(tries: u32, per_try_ms: u64) -> Self {
        Self { per_try: Duration::from_millis(per_try_ms), tries }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum MadError {
    #[error("no reply")]
    TimedOut,
    #[error("{0}")]
    Status(MadStatus),
    #[error("the reply was cut short")]
    Truncated,
    #[error("the reply is unusable: {0}")]
    Malformed(&'static str),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl MadError {
    /// The kernel or the adapter does not let this port use the class.
    pub fn is_forbidden(&self) -> bool {
        matches!(self, Self::Io(error) if error.kind() == io::ErrorKind::PermissionDenied)
    }
}

pub struct Client {
    transport: Box<dyn Transport>,
    next_transaction: u32,
}

impl Client {
    pub fn open(device: &str, port: u8) -> io::Result<Self> {
        UmadPort::open(device, port).map(Self::new)
    }

    pub fn new(transport: impl Transport + 'static) -> Self {
        Self { transport: Box::new(transport), next_transaction: fastrand::u32(..) }
    }

    pub fn state(&self) -> io::Result<UmadState> {
        self.transport.state()
    }

    /// The successful reply, header included: at least an SA header from the SA, and a whole MAD from any other.
    /// A redirect changes `to`, so that later requests go straight there.
    pub fn ask(&mut self, to: &mut MadAddress, request: &Mad, patience: Patience) -> Result<Vec<u8>, MadError> {
        let deadline = Instant::now() + patience.per_try * patience.tries;
        let left = || deadline.saturating_duration_since(Instant::now());
        let (mut tries, mut redirects) = (0, 0);
        let mut failure = MadError::TimedOut;
        let mut awaited = Vec::new();
        while tries < patience.tries && (tries + redirects == 0 || !left().is_zero()) {
            // The kernel refuses an ID that is still in flight, so each try has its own. All stay open until the
            // deadline, so that a slow reply to an earlier try counts.
            self.next_transaction = self.next_transaction.wrapping_add(1);
            awaited.push(self.next_transaction);
            self.transport.send(to, &request.clone().with_transaction(self.next_transaction), left())?;
            let Some(reply) = self.await_reply(&awaited, patience.per_try.min(left()))? else {
                tries += 1;
                continue;
            };
            if !request.is_answered_by(&reply) {
                return Err(MadError::Malformed("it has another class or method than the request"));
            }
            match Mad::status_of(&reply) {
                MadStatus::OK => return whole(request, reply),
                MadStatus::BUSY => {
                    tries += 1;
                    failure = MadError::Status(MadStatus::BUSY);
                    if tries < patience.tries {
                        thread::sleep((patience.per_try / 4).min(left()));
                    }
                }
                MadStatus::REDIRECT if redirects < MOST_REDIRECTS => {
                    redirects += 1;
                    awaited.clear();
                    self.redirect(to, request.class(), &reply)?;
                }
                MadStatus::REDIRECT => return Err(MadError::Malformed("it redirects without end")),
                status => return Err(MadError::Status(status)),
            }
        }
        Err(failure)
    }

    fn await_reply(&mut self, awaited: &[u32], wait: Duration) -> io::Result<Option<Vec<u8>>> {
        let deadline = Instant::now() + wait;
        loop {
            match self.transport.receive(deadline.saturating_duration_since(Instant::now()))? {
                Some(Incoming::Reply(reply)) if Mad::transaction_of(&reply).is_some_and(|id| awaited.contains(&id)) => {
                    return Ok(Some(reply));
                }
                Some(Incoming::Unanswered(header)) if Mad::transaction_of(&header).as_ref() == awaited.last() => {
                    return Ok(None);
                }
                _ if Instant::now() >= deadline => return Ok(None),
                _ => {}
            }
        }
    }

    fn redirect(&self, to: &mut MadAddress, class: Class, reply: &[u8]) -> Result<(), MadError> {
        let start = if class == Class::SubnetAdministration { Mad::SA_DATA } else { Mad::DATA };
        let data = reply.get(start..start + class_port_info::LEN).ok_or(MadError::Truncated)?;
        let target = class_port_info::redirect(data).ok_or(MadError::Malformed("it redirects to no LID"))?;
        *to = MadAddress {
            lid: target.lid,
            qpn: target.qpn,
            qkey: target.qkey,
            sl: target.sl,
            pkey_index: target.pkey.and_then(|pkey| self.state().ok()?.pkey_index(pkey)).unwrap_or(to.pkey_index),
            gid: to.gid.map(|gid| target.gid.unwrap_or(gid)),
        };
        Ok(())
    }
}

fn whole(request: &Mad, reply: Vec<u8>) -> Result<Vec<u8>, MadError> {
    let shortest = if request.class() == Class::SubnetAdministration { Mad::SA_DATA } else { Mad::LEN };
    if !request.has_subject_of(&reply) {
        Err(MadError::Malformed("it holds another attribute or block than was asked for"))
    } else if reply.len() < shortest {
        Err(MadError::Truncated)
    } else {
        Ok(reply)
    }
}
