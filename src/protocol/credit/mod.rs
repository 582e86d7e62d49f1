//! Flow control, which keeps an unpaced blast within what its receivers have room for.
//!
//! A source asks on the group. Each receiving QP then tells it, again and again, how many messages it may have sent
//! in all. Those credits go from data thread to data thread. A source that has waited too long asks through the
//! leader and says how many it has sent, which writes off lost messages and replaces lost credits.

mod depth;
mod grants;
mod window;

pub use depth::depth_for;
pub use grants::{Grant, Grants};
pub use window::{SharedWindow, Window};

/// The part of a receive queue that data may fill. The rest is for probes and cues.
pub fn room(queue_depth: usize) -> u64 {
    (queue_depth as u64 * 3 / 4).max(1)
}
