//! Carries MADs for every host, with the kernel's matching, retries and timeouts.

use super::Fabric;
use simhca::mad;
use simhca::message::{IncomingMad, Notice, OutgoingMad};
use simhca::subnet::FULL_MEMBER;
use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::io::ErrorKind;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

#[derive(Clone, Copy, PartialEq)]
pub enum Asker {
    Program(u32),
    /// The host's kernel, for the group with this number.
    Group(u64),
}

struct Transaction {
    host: usize,
    asker: Asker,
    request: OutgoingMad,
}

#[derive(Default)]
pub struct Relay {
    last: u32,
    open: HashMap<u32, Transaction>,
    deadlines: BTreeSet<(Instant, u32)>,
}

impl Relay {
    pub fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|deadline| deadline.0)
    }

    pub fn cancel(&mut self, asker: Asker) {
        self.open.retain(|_, transaction| transaction.asker != asker);
    }
}

/// What an agent that did not ask the kernel for RMPP gets of a long reply: its first segment.
fn first_segment(mut reply: Vec<u8>) -> Vec<u8> {
    const ACTIVE_AND_FIRST: u8 = 0b011;
    const SA_HEADER: usize = 20;
    let data = reply.len() - mad::SA_DATA;
    let payload = data + data.div_ceil(mad::SIZE - mad::SA_DATA) * SA_HEADER;
    mad::put(&mut reply, mad::HEADER, [1, 1, ACTIVE_AND_FIRST, 0, 0, 0, 0, 1]);
    mad::put(&mut reply, mad::HEADER + 8, (payload as u32).to_be_bytes());
    reply.truncate(mad::SIZE);
    reply
}

impl Fabric {
    pub fn send_mad(&mut self, host: usize, asker: Asker, mut request: OutgoingMad) {
        request.bytes.resize(mad::SIZE, 0);
        if let Asker::Program(client) = asker {
            // The kernel keeps the upper half of the TID for itself.
            mad::put(&mut request.bytes, 8, (client << 8 | request.agent).to_be_bytes());
        }
        self.relay.last = self.relay.last.wrapping_add(1);
        self.try_mad(self.relay.last, Transaction { host, asker, request });
    }

    fn try_mad(&mut self, number: u32, transaction: Transaction) {
        let Transaction { host, request, .. } = &transaction;
        let class = request.bytes[1];
        let mut local_reply = None;
        if !self.is_deliverable(*host, request) {
            // Lost without a trace, as on a real link.
        } else if mad::is_smp(class) || class == mad::SA || class == mad::PERFORMANCE {
            // When the lab ends, ibsim is killed while the last leaves are still on their way.
            let has_ended = |error: &anyhow::Error| {
                let kind = error.downcast_ref().map(std::io::Error::kind);
                matches!(kind, Some(ErrorKind::ConnectionRefused | ErrorKind::NotConnected))
            };
            if let Some(error) = self.ibsim.transmit(*host, request, number).err().filter(|error| !has_ended(error)) {
                eprintln!("InfiniBand lab: a MAD was lost: {error:#}");
            }
        } else if let Some(node) = self.subnet.node_at(request.lid).filter(|&node| self.subnet.reaches(*host, node)) {
            // ibsim would mistake other classes for SMPs, and answer with success and zeros.
            local_reply = self.congestion.answer(self.subnet.topology(), node, &request.bytes);
        }
        // With no timeout the kernel keeps no record, so the reply matches nothing.
        if request.timeout_ms == 0 {
            return;
        }
        if let Some(reply) = local_reply {
            return self.finish(transaction, Some(reply));
        }
        self.relay.deadlines.insert((Instant::now() + Duration::from_millis(request.timeout_ms.into()), number));
        self.relay.open.insert(number, transaction);
    }

    fn is_deliverable(&self, host: usize, request: &OutgoingMad) -> bool {
        let port = &self.subnet.hosts[host];
        if mad::is_smp(request.bytes[1]) {
            return request.qpn == 0;
        }
        let pkey = port.pkeys.get(usize::from(request.pkey_index)).map_or(0, |pkey| pkey.load(SeqCst));
        // A Q_Key with its top bit set stands for the QP's own, which is the well-known one.
        port.is_active() && request.qpn == 1 && request.qkey >> 31 == 1 && pkey & !FULL_MEMBER != 0
    }

    pub fn expire_mads(&mut self, now: Instant) {
        while let Some(&(_, number)) = self.relay.deadlines.first().filter(|deadline| deadline.0 <= now) {
            self.relay.deadlines.pop_first();
            match self.relay.open.remove(&number) {
                Some(transaction) if transaction.request.retries == 0 => self.finish(transaction, None),
                Some(mut transaction) => {
                    transaction.request.retries -= 1;
                    self.try_mad(number, transaction);
                }
                None => {}
            }
        }
    }

    /// Takes a reply from ibsim, in its whole length if OpenSM sent more than ibsim carries.
    pub fn answer(&mut self, mut reply: Vec<u8>) {
        let Some(number) = mad::relayed_transaction(&reply) else { return };
        let whole = self.lab.long_reply(number);
        if reply.len() == mad::SIZE
            && let Ok(bytes) = fs::read(&whole)
        {
            reply = bytes;
            let _ = fs::remove_file(whole);
        }
        let Some(transaction) = self.relay.open.remove(&number) else { return };
        if mad::is_smp(reply[1]) || self.subnet.hosts[transaction.host].is_active() {
            self.finish(transaction, Some(reply));
        } else {
            self.relay.open.insert(number, transaction);
        }
    }

    fn finish(&mut self, Transaction { host, asker, request }: Transaction, reply: Option<Vec<u8>>) {
        let client = match asker {
            Asker::Group(group) => return self.sa_answered(host, group, reply.as_deref()),
            Asker::Program(client) => client,
        };
        let (status, mut bytes) = match reply {
            None => (libc::ETIMEDOUT, request.bytes[..mad::HEADER].to_vec()),
            Some(reply) if reply.len() > mad::SIZE && !request.rmpp => (0, first_segment(reply)),
            Some(mut reply) => {
                // Only RMPP tells the receiver a length. Anything else is a whole MAD.
                if !(request.rmpp && reply[1] == mad::SA && reply[mad::HEADER + 2] & 1 == 1) {
                    reply.resize(mad::SIZE, 0);
                }
                (0, reply)
            }
        };
        bytes[8..16].copy_from_slice(&request.bytes[8..16]);
        let OutgoingMad { agent, lid, qpn, pkey_index, .. } = request;
        self.tell(client, Notice::Mad(IncomingMad { agent, status, lid, qpn, pkey_index, bytes }));
    }
}
