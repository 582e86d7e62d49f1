//! Queue sizes, and making them fit the memlock limit.

use nix::sys::resource::{Resource, getrlimit};

use super::{Result, station::Station};
use crate::{
    diagnosis::{Finding, host},
    fabric::refusal::missing_partition,
    rdma,
};

/// Below this a queue cannot keep a chain in flight while the next is written.
const MIN_DEPTH: usize = 4;

/// How much of its wanted depth each queue gets, in 1024ths.
#[derive(Clone, Copy)]
pub struct Share(usize);

impl Share {
    pub const FULL: Self = Self(1024);

    pub fn of(self, depth: usize) -> usize {
        (depth * self.0 / Self::FULL.0).max(MIN_DEPTH)
    }
}

/// Builds a process's queues as large as the limit allows. Only the kernel knows what is pinned already and who is
/// exempt, so this tries rather than computes.
pub fn fit<T>(
    station: &Station,
    findings: &mut Vec<Finding>,
    mut build: impl FnMut(Share) -> rdma::Result<T>,
) -> Result<T> {
    let mut share = Share::FULL;
    loop {
        match build(share) {
            Ok(queues) => {
                if share.0 < Share::FULL.0 {
                    let percent = share.0 as f64 * 100.0 / Share::FULL.0 as f64;
                    findings.push(host::queues_shrunk(percent, memlock_bytes()));
                }
                return Ok(queues);
            }
            // The kernel answers EPERM when the limit is zero.
            Err(error) if !matches!(error.errno(), Some(libc::ENOMEM | libc::EPERM)) => {
                // A queue pair needs the index of its P_Key, so this shows before any join does.
                return Err(missing_partition(&station.local, station.local.pkey).map_or(error.into(), Into::into));
            }
            Err(error) if share.0 == 0 => return Err(host::memlock_too_low(error, memlock_bytes()).into()),
            Err(_) => share = Share(share.0 * 2 / 3),
        }
    }
}

/// `None` when there is no limit.
pub fn memlock_bytes() -> Option<u64> {
    getrlimit(Resource::RLIMIT_MEMLOCK).ok().map(|(bytes, _)| bytes).filter(|&bytes| bytes != libc::RLIM_INFINITY)
}
