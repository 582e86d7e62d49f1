//! Other programs' packets in the group.

use std::time::Duration;

/// A feed publishes at least this often, and has done so for at least this long.
const FEED_GAP: Duration = Duration::from_secs(1);
/// A packet is forgotten when no other follows it for this long.
const MEMORY: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, Default)]
pub struct ForeignTraffic {
    pub packets: u64,
    recent: u64,
    latest: Duration,
    /// The first packet since a longer pause than a feed's.
    steady_since: Duration,
}

impl ForeignTraffic {
    pub fn count(&mut self, now: Duration) {
        if self.packets == 0 || now > self.latest + FEED_GAP {
            self.steady_since = now;
        }
        (self.packets, self.recent, self.latest) = (self.packets + 1, self.recent(now) + 1, now);
    }

    pub fn recent(&self, now: Duration) -> u64 {
        if now < self.latest + MEMORY { self.recent } else { 0 }
    }

    pub fn is_steady(&self, now: Duration) -> bool {
        self.latest > self.steady_since + FEED_GAP && now <= self.latest + FEED_GAP
    }
}
