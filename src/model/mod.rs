//! Plain types that every layer shares.

pub mod congestion;
pub mod counters;
mod group;
mod ids;
mod pace;
mod parameters;
pub mod path;
mod peer;
mod port;
mod status;
mod text;

pub use group::{Group, GroupName, GroupRange, GroupRecord, Listing, PortSpace};
pub use ids::{Gid, Guid, Lid, PKey, QKey, Qpn, SecretKey};
pub use pace::{LimitedBy, Pace, Pauses, SHORTFALL};
pub use parameters::{Gates, Incident, IncidentKind, JoinOrder, LossLimit, Parameters, Ready, Standing};
pub use peer::Peer;
pub use port::{LinkLayer, LocalPort, Port};
pub use status::MadStatus;
pub use text::{parse_list, printable};
