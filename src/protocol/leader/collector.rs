//! Pulls followers' accounts in parts, through one bounded window.

use std::{
    collections::{HashMap, VecDeque},
    time::Duration,
};

use fastrand::Rng;

use crate::protocol::{repeat::Repeat, wire::CONTROL_BYTES};

/// Parts asked for at once: few enough that their answers fit any control queue.
const WINDOW: usize = 16;
/// All accounts of a run together.
const MAX_ACCOUNT_BYTES: usize = 256 << 20;
/// The most that a part's packet holds besides the part.
const PART_OVERHEAD: u16 = 64;

#[derive(Clone, Copy)]
pub struct Pull {
    pub member: usize,
    pub offset: u32,
    pub bytes: u16,
}

struct Transfer {
    length: u32,
    part_bytes: u16,
    asked: u32,
    arrived: u32,
    /// Grows only as parts are answered, whatever length was claimed.
    contents: Vec<u8>,
}

#[derive(Default)]
pub struct Collector {
    transfers: HashMap<usize, Transfer>,
    /// Members with parts that have not been asked for.
    waiting: VecDeque<usize>,
    window: Vec<(Pull, Repeat)>,
    claimed_bytes: usize,
}

impl Collector {
    /// Returns false for an account that is empty or past the limit.
    pub fn start(&mut self, member: usize, length: u32, mtu_bytes: u16) -> bool {
        let part_bytes = mtu_bytes.min(CONTROL_BYTES as u16) - PART_OVERHEAD;
        if length == 0 || self.claimed_bytes + length as usize > MAX_ACCOUNT_BYTES {
            return false;
        }
        self.claimed_bytes += length as usize;
        self.transfers.insert(member, Transfer { length, part_bytes, asked: 0, arrived: 0, contents: Vec::new() });
        self.waiting.push_back(member);
        true
    }

    pub fn abandon(&mut self, member: usize) {
        self.transfers.remove(&member);
        self.window.retain(|(pull, _)| pull.member != member);
    }

    /// Takes a part. Returns `None` unless it was awaited, and then the account if it is now whole.
    pub fn take(&mut self, member: usize, offset: u32, bytes: &[u8]) -> Option<Option<Vec<u8>>> {
        let awaited =
            |pull: &Pull| (pull.member, pull.offset, usize::from(pull.bytes)) == (member, offset, bytes.len());
        self.window.swap_remove(self.window.iter().position(|(pull, _)| awaited(pull))?);
        let transfer = self.transfers.get_mut(&member)?;
        let place = offset as usize..offset as usize + bytes.len();
        transfer.contents.resize(transfer.contents.len().max(place.end), 0);
        transfer.contents[place].copy_from_slice(bytes);
        transfer.arrived += bytes.len() as u32;
        let whole = transfer.arrived == transfer.length;
        Some(whole.then(|| self.transfers.remove(&member)).flatten().map(|transfer| transfer.contents))
    }

    /// Calls `send` for each pull that is new or due again.
    pub fn tick(&mut self, now: Duration, rng: &mut Rng, mut send: impl FnMut(Pull)) {
        while self.window.len() < WINDOW
            && let Some(member) = self.waiting.pop_front()
        {
            let Some(transfer) = self.transfers.get_mut(&member) else { continue };
            let bytes = (transfer.length - transfer.asked).min(transfer.part_bytes.into()) as u16;
            self.window.push((Pull { member, offset: transfer.asked, bytes }, Repeat::starting(now)));
            transfer.asked += u32::from(bytes);
            if transfer.asked < transfer.length {
                self.waiting.push_back(member);
            }
        }
        for (pull, repeat) in &mut self.window {
            if repeat.is_due(now, rng) {
                send(*pull);
            }
        }
    }

    pub fn deadline(&self) -> Option<Duration> {
        self.window.iter().map(|(_, repeat)| repeat.at).min()
    }
}
