//! Plain types that every layer shares.

pub mod congestion;
mod finding;
mod group;
mod ids;
mod parameters;
pub mod path;
mod peer;
mod port;
mod text;

pub use finding::{Finding, Severity};
pub use group::{Group, GroupName, PortSpace};
pub use ids::{Gid, Guid, Lid, PKey, QKey, Qpn, SecretKey};
pub use parameters::{Gates, Incident, IncidentKind, JoinOrder, LossLimit, Parameters, Ready, Standing};
pub use peer::Peer;
pub use port::{LinkLayer, LocalPort, Port};
pub use text::printable;
