//! The release binary on InfiniBand: a real OpenSM, ibsim's switches and the simulated adapter.

mod checkup;
mod doctor;
mod flow;
mod groups;
mod hosts;
#[path = "../support/ib.rs"]
mod ib;
mod keep;
mod launchers;
mod loss;
mod mckey;
mod mesh;
mod nightly;
mod outages;
mod outputs;
mod package;
#[path = "../support/probe.rs"]
mod probe;
mod refusals;
mod series;
mod settle;
mod sharing;
mod snapshots;
mod sweep;
mod trace;
