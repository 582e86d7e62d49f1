//! Other programs' packets in the group.

use std::time::Duration;

use crate::protocol::message::Foreign;

/// A feed publishes at least this often, and has done so for at least this long.
const FEED_GAP: Duration = Duration::from_secs(1);
/// A feed that publishes twice a second has sent its next packet by then.
const DOUBT: Duration = Duration::from_millis(600);
/// A packet is forgotten when no other follows it for this long.
const MEMORY: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, Default)]
pub struct ForeignTraffic {
    pub packets: u64,
    remembered: u64,
    latest: Duration,
    /// The first packet since a longer pause than a feed's, and how many have come since, with it.
    steady: (Duration, u64),
}

impl ForeignTraffic {
    pub fn count(&mut self, now: Duration) {
        if self.packets == 0 || now > self.latest + FEED_GAP {
            self.steady = (now, 0);
        }
        self.remembered = 1 + if now < self.latest + MEMORY { self.remembered } else { 0 };
        (self.packets, self.latest, self.steady.1) = (self.packets + 1, now, self.steady.1 + 1);
    }

    /// The first `reported` packets were in an earlier run's account, and count again only if they keep coming.
    pub fn recent(&self, now: Duration, reported: u64) -> Foreign {
        let (ago, (since, in_a_row)) = (now.saturating_sub(self.latest), self.steady);
        let remembered = if ago < MEMORY { self.remembered.min(self.packets - reported) } else { 0 };
        Foreign {
            packets: remembered.max(if ago <= FEED_GAP { in_a_row } else { 0 }),
            steady: self.latest > since + FEED_GAP && ago <= FEED_GAP,
            in_doubt_for: if self.packets > 0 { DOUBT.saturating_sub(ago) } else { Duration::ZERO },
        }
    }
}
