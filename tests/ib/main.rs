//! The release binary on InfiniBand: a real OpenSM, ibsim's switches and the simulated adapter.

mod checkup;
mod doctor;
mod groups;
mod hosts;
#[path = "../support/ib.rs"]
mod ib;
mod loss;
mod outages;
#[path = "../support/probe.rs"]
mod probe;
mod refusals;
mod snapshots;
mod sweep;
mod trace;
