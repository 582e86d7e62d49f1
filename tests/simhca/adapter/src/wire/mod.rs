//! How packets cross from one process to another: routes over the mirrored subnet, and a ring in
//! shared memory for each QP.

pub mod bell;
pub mod ring;
pub mod route;
