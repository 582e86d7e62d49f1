//! The state machines of every command, and the verdicts on what they collect, in virtual time.

mod credits;
mod cuts;
mod mesh;
mod network;
mod send;
mod settle;
mod world;
