//! What `-d` and `-e` show. Only headers are shown, since the keys follow them.

use std::{io, time::Duration};

use crate::commands::destinations::tell;
use crate::mad::{Incoming, Mad, MadAddress, MadStatus, Transport, UmadState, umad::UmadPort};

pub struct Logged {
    pub port: UmadPort,
    pub everything: bool,
    pub failures: bool,
}

impl Transport for Logged {
    fn state(&self) -> io::Result<UmadState> {
        self.port.state()
    }

    fn send(&mut self, to: &MadAddress, request: &Mad, timeout: Duration) -> io::Result<()> {
        if self.everything {
            let (class, attribute, modifier) = (request.class(), request.attribute(), request.modifier());
            tell(format!("request: LID {}, {class:?}, attribute {attribute:#x}, modifier {modifier}", to.lid));
        }
        self.port.send(to, request, timeout)
    }

    fn receive(&mut self, wait: Duration) -> io::Result<Option<Incoming>> {
        let received = self.port.receive(wait)?;
        let status = match &received {
            Some(Incoming::Reply(reply)) if reply.len() >= Mad::HEADER_LEN => Some(Mad::status_of(reply)),
            _ => None,
        };
        if self.everything || self.failures && status != Some(MadStatus::OK) {
            tell(format!("reply: {}", status.map_or("none".into(), |status| status.to_string())));
        }
        Ok(received)
    }
}
