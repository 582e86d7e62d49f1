//! The checks of InfiniBand's management: umad, the subnet manager and its SA. A run works without any of them once
//! it has joined, so their failures are warnings, and the trial join decides.

use std::{thread, time::Duration};

use super::Check;
use crate::{
    diagnosis::{doctor, join::broadcast_mgid, sa::SaError},
    fabric::{Keys, membership::Sa, refusal::silent_sa},
    model::{Gid, LocalPort},
};

/// The kernel leaves in the background, and repeats a lost request after 300 ms.
const LEAVE_POLLS: u32 = 50;
const LEAVE_GAP: Duration = Duration::from_millis(20);

pub fn checks(local: &LocalPort, keys: &Keys) -> Vec<Check> {
    let known = local.sm_lid.map(|lid| format!("the port was configured by the SM at LID {lid}"));
    let mut checks = vec![Check::of("subnet_manager", known.ok_or_else(|| SaError::NoSubnetManager.finding()))];
    let mut sa = match Sa::open(local, keys) {
        Ok(sa) => sa,
        Err(error) => return checks.into_iter().chain([Check::found("umad", error.finding())]).collect(),
    };
    checks.push(Check::ok("umad", "this user can send management packets"));
    let manager = sa.subnet_manager();
    let answers = match &manager {
        Ok(manager) => Ok(format!("answers from {}", manager.description.as_deref().unwrap_or("the SM's port"))),
        Err(SaError::Silent(lid)) => Err(silent_sa(&mut sa, keys, *lid)),
        Err(error) => Err(error.finding()),
    };
    checks.push(Check::of("sa", answers));
    if manager.is_ok() && keys.has_sa() {
        let members = sa.members(broadcast_mgid(local.pkey));
        checks.push(Check::of("sa_key", members.map(|_| "accepted".into()).map_err(|error| error.finding())));
    }
    checks
}

/// Whether the SA has dropped the port from a group that it has just left.
pub fn left(local: &LocalPort, keys: &Keys, mgid: Gid) -> Check {
    let is_gone = Sa::open(local, keys).and_then(|mut sa| {
        for _ in 0..LEAVE_POLLS {
            if sa.member(mgid, local.port.gid)?.is_none() {
                return Ok(true);
            }
            thread::sleep(LEAVE_GAP);
        }
        Ok(false)
    });
    let outcome = match is_gone {
        Ok(true) => Ok("the SA no longer lists this port".into()),
        Ok(false) => Err(doctor::still_a_member(&local.port, mgid)),
        // The checks of umad and the SA have the reason.
        Err(_) => Ok("left; the SA could not be asked to confirm it".into()),
    };
    Check::of("leave", outcome)
}
