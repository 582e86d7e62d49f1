//! Outages: a receiver's breaks, matched with what either end saw happen to its port.

use std::{ops::Range, time::Duration};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::micros;
use crate::{
    model::{Incident, IncidentKind, Port},
    protocol::account::{Account, Break, StreamAccount},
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
    /// The outages of one source's `streams`, whose blast lasted `span`. `timed` runs list long breaks too; others are
    /// over too soon to tell an outage from loss.
    pub fn list(
        receiver: &Port,
        account: &Account,
        streams: &[StreamAccount],
        sender_incidents: &[Incident],
        timed: bool,
        span: Option<Duration>,
    ) -> Vec<Self> {
        let first = streams.iter().filter_map(|stream| stream.first_arrival).min();
        // In a mesh, a later incident belongs to another source's turn.
        let in_blast = |seen: &Incident| {
            let start =
                seen.start.checked_sub(first?).filter(|&start| span.is_none_or(|span| start <= span + SLACK))?;
            Some(Incident { start, ..*seen })
        };
        let end = span.unwrap_or_default();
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
        let mut pieces: Vec<_> = at_sender
            .chain(account.incidents.iter().filter_map(in_blast).map(|seen| incident(&seen, Cause::ReceiverPortDown)))
            .collect();
        let incidents = pieces.len();
        for pause in streams.iter().flat_map(|stream| &stream.breaks) {
            let piece = Piece::of_break(pause, &account.silences, first.unwrap_or_default());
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
    /// How long the leader's unicast was silent meanwhile tells a dead path from a dead group.
    fn of_break(pause: &Break, silences: &[Range<Duration>], first_arrival: Duration) -> Self {
        let end = pause.start + pause.length;
        let overlap = |silence: &Range<Duration>| silence.end.min(end).saturating_sub(silence.start.max(pause.start));
        let cause = if pause.length < SHORTEST_TO_TELL {
            Cause::Unknown
        } else if silences.iter().any(|silence| overlap(silence) >= pause.length / 2) {
            Cause::PathDown
        } else {
            Cause::GroupNotForwarded
        };
        Self {
            time: pause.start.saturating_sub(first_arrival)..end.saturating_sub(first_arrival),
            cause,
            lost: pause.lost,
        }
    }

    fn is_near(&self, other: &Self) -> bool {
        self.time.start <= other.time.end.saturating_add(SLACK)
            && other.time.start <= self.time.end.saturating_add(SLACK)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn breaks_take_the_cause_of_an_incident_or_of_the_heartbeats() {
        let ms = Duration::from_millis;
        let pause = |(start, length, lost)| Break { start: ms(start), length: ms(length), lost };
        let breaks = [(100, 2, 1), (1000, 2000, 200), (5000, 3000, 300), (9000, 1500, 150), (12_000, 5, 2)].map(pause);
        let stream = StreamAccount { breaks: breaks.into(), first_arrival: Some(ms(0)), ..StreamAccount::default() };
        let down = Incident { kind: IncidentKind::PortDown, start: ms(1150), length: Some(ms(1800)) };
        let reset = Incident { kind: IncidentKind::MembershipReset, start: ms(12_100), length: Some(ms(3)) };
        let silences = vec![ms(1000)..ms(3000), ms(9000)..ms(10_400)];
        let (account, streams) =
            (Account { incidents: vec![down], silences, ..Account::default() }, [stream.clone(), stream]);
        let outages = Outage::list(&Port::example(1), &account, &streams, &[reset], true, Some(ms(20_000)));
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
