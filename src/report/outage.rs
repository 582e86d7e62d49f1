//! Outages: a receiver's breaks, matched with what either end saw happen to its port.

use std::{ops::Range, time::Duration};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::micros;
use crate::{
    model::{Incident, IncidentKind, Port},
    protocol::account::{Account, Break},
};

/// A shorter or smaller break is plain loss, unless an incident explains it.
const SHORTEST: Duration = Duration::from_millis(100);
const FEWEST_LOST: u64 = 3;
/// Ports are checked five times a second, so an incident may be noticed this long after it began.
const SLACK: Duration = Duration::from_millis(300);
/// Heartbeats are too sparse to say whether unicast worked during a shorter break.
const SHORTEST_TO_TELL: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Outage {
    pub receiver: Port,
    /// Since the first message.
    pub start_us: u64,
    pub length_us: u64,
    pub cause: Cause,
    /// Over all of the receiver's deliveries. A sender pauses while its own port is out, so this may be 0.
    pub lost: u64,
}

/// From the most to the least telling.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    SenderPortDown,
    ReceiverPortDown,
    /// The subnet manager restarted or failed over, or changed the port's LID or partition.
    MembershipReset,
    QueueError,
    /// Unicast between the two went on.
    GroupNotForwarded,
    /// Unicast stopped too.
    PathDown,
    Unknown,
}

struct Piece {
    time: Range<Duration>,
    cause: Cause,
    lost: u64,
}

impl Outage {
    /// `timed` runs list long breaks too; others are over too soon to tell an outage from loss.
    pub fn list(
        receiver: &Port,
        account: &Account,
        sender_incidents: &[Incident],
        timed: bool,
        end: Duration,
    ) -> Vec<Self> {
        let incident = |incident: &Incident, port_down| Piece {
            time: incident.start
                ..incident.length.map_or(end.max(incident.start), |length| incident.start.saturating_add(length)),
            cause: match incident.kind {
                IncidentKind::PortDown => port_down,
                IncidentKind::MembershipReset => Cause::MembershipReset,
                IncidentKind::QueueError => Cause::QueueError,
            },
            lost: 0,
        };
        let at_sender = sender_incidents.iter().map(|seen| incident(seen, Cause::SenderPortDown));
        let mut pieces: Vec<_> =
            at_sender.chain(account.incidents.iter().map(|seen| incident(seen, Cause::ReceiverPortDown))).collect();
        let incidents = pieces.len();
        for pause in account.streams.iter().flat_map(|stream| &stream.breaks) {
            let piece = Piece::of_break(pause);
            let explained = pieces[..incidents].iter().any(|incident| incident.is_near(&piece));
            if explained || timed && pause.length >= SHORTEST && pause.lost >= FEWEST_LOST {
                pieces.push(piece);
            }
        }
        pieces.sort_by_key(|piece| piece.time.start);
        pieces.dedup_by(|next, merged| {
            let joins = next.time.start <= merged.time.end
                || merged.cause.min(next.cause) <= Cause::QueueError && merged.is_near(next);
            if joins {
                merged.time.end = merged.time.end.max(next.time.end);
                (merged.cause, merged.lost) = (merged.cause.min(next.cause), merged.lost.saturating_add(next.lost));
            }
            joins
        });
        let outage = |piece: Piece| Self {
            receiver: receiver.clone(),
            start_us: micros(piece.time.start),
            length_us: micros(piece.time.end - piece.time.start),
            cause: piece.cause,
            lost: piece.lost,
        };
        pieces.into_iter().map(outage).collect()
    }
}

impl Piece {
    fn of_break(pause: &Break) -> Self {
        let cause = if pause.length < SHORTEST_TO_TELL {
            Cause::Unknown
        } else if pause.unicast_silence >= pause.length / 2 {
            Cause::PathDown
        } else {
            Cause::GroupNotForwarded
        };
        Self { time: pause.start..pause.start.saturating_add(pause.length), cause, lost: pause.lost }
    }

    fn is_near(&self, other: &Self) -> bool {
        self.time.start <= other.time.end.saturating_add(SLACK)
            && other.time.start <= self.time.end.saturating_add(SLACK)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::{account::StreamAccount, simulation::port};

    #[test]
    fn breaks_take_the_cause_of_an_incident_or_of_the_heartbeats() {
        let ms = Duration::from_millis;
        let pause = |start, length, lost, silence| Break {
            start: ms(start),
            length: ms(length),
            lost,
            unicast_silence: ms(silence),
        };
        let breaks = vec![
            pause(100, 2, 1, 0),
            pause(1000, 2000, 200, 2000),
            pause(5000, 3000, 300, 0),
            pause(9000, 1500, 150, 1400),
            pause(12_000, 5, 2, 0),
        ];
        let stream = StreamAccount { breaks, ..StreamAccount::default() };
        let down = Incident { kind: IncidentKind::PortDown, start: ms(1150), length: Some(ms(1800)) };
        let reset = Incident { kind: IncidentKind::MembershipReset, start: ms(12_100), length: Some(ms(3)) };
        let account = Account { streams: vec![stream.clone(), stream], incidents: vec![down], ..Account::default() };
        let outages = Outage::list(&port(1), &account, &[reset], true, ms(20_000));
        assert_eq!(
            outages
                .iter()
                .map(|outage| (outage.start_us / 1000, outage.length_us / 1000, outage.cause, outage.lost))
                .collect::<Vec<_>>(),
            [
                (1000, 2000, Cause::ReceiverPortDown, 400),
                (5000, 3000, Cause::GroupNotForwarded, 600),
                (9000, 1500, Cause::PathDown, 300),
                (12_000, 103, Cause::MembershipReset, 4),
            ]
        );
    }
}
