//! What was sent, and what each receiver got of it.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{micros, per_second};
use crate::{
    measure::series::Series,
    model::{LimitedBy, Pace, Parameters, Port, Standing},
    protocol::{
        account::{Account, StreamAccount},
        message::Totals,
    },
};

/// The whole blast, over all QPs and groups.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Sent {
    pub messages: u64,
    pub bytes: u64,
    /// From the first post to the last completion; for a paced blast, to the end of its last period.
    pub duration_us: u64,
    pub messages_per_s: Option<f64>,
    pub payload_bits_per_s: Option<f64>,
    /// What set the pace. Null, like the fields below, in reports that were saved before it was measured.
    #[serde(default)]
    pub limited_by: Option<LimitedBy>,
    /// How long the blast waited for its receivers' credits.
    #[serde(default)]
    pub waited_us: Option<u64>,
    #[serde(default)]
    pub pauses: Option<SenderPauses>,
    /// Messages that fell due during the sender's own outages. They are not in `messages`, and count as lost.
    #[serde(default)]
    pub unsent: Option<u64>,
}

/// Times for which the sender stood still, beyond what it caught up: from 0.5 ms between paced messages, else from 10 ms.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SenderPauses {
    pub count: u64,
    pub total_us: u64,
    pub longest_us: u64,
}

impl Sent {
    pub fn new(parameters: &Parameters, totals: &Totals, span: Duration) -> Self {
        let Pace { limited_by, waited, pauses, unsent } = totals.pace;
        let messages = totals.messages().saturating_mul(parameters.groups.into()).saturating_sub(unsent);
        let (total_us, longest_us) = (micros(pauses.total), micros(pauses.longest));
        let messages_per_s = per_second(messages, span);
        Self {
            messages,
            bytes: messages.saturating_mul(parameters.size_bytes.into()),
            duration_us: micros(span),
            messages_per_s,
            payload_bits_per_s: payload_bits_per_s(messages_per_s, parameters),
            limited_by: Some(limited_by),
            waited_us: Some(micros(waited)),
            pauses: Some(SenderPauses { count: pauses.count, total_us, longest_us }),
            unsent: Some(unsent),
        }
    }
}

fn payload_bits_per_s(messages_per_s: Option<f64>, parameters: &Parameters) -> Option<f64> {
    messages_per_s.map(|rate| rate * f64::from(parameters.size_bytes) * 8.0)
}

/// Counts in consecutive buckets of equal width, from zero. Buckets past the last are empty.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Buckets {
    pub width: u64,
    pub counts: Vec<u64>,
}

impl From<&Series> for Buckets {
    fn from(series: &Series) -> Self {
        Self { width: series.width(), counts: series.counts().to_vec() }
    }
}

/// One sending QP's messages to one group, as one receiving QP saw them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Delivery {
    pub sender: Port,
    pub receiver: Port,
    /// Counted from 0.
    pub sender_qp: u16,
    pub receiver_qp: u16,
    pub group_index: u16,
    pub standing: Standing,
    /// From the later of the two joins to the first probe that got through.
    pub join_to_ready_us: Option<u64>,
    /// The same for the probe before, which did not. The true value lies between the two.
    pub join_to_ready_min_us: Option<u64>,
    /// Null, like `lost` and `lost_at_end`, when the sender vanished without giving its total.
    pub expected: Option<u64>,
    /// Distinct, intact messages.
    pub received: u64,
    pub lost: Option<u64>,
    /// The part of `lost` that the receiving host dropped for want of a posted receive; null where that is unknown.
    #[serde(default)]
    pub lost_in_receiver: Option<u64>,
    pub lost_at_start: u64,
    pub lost_at_end: Option<u64>,
    /// Inclusive ranges of sequence numbers.
    pub lost_ranges: Vec<[u64; 2]>,
    pub lost_ranges_truncated: bool,
    /// Lost messages by sequence number.
    pub lost_by_sequence: Buckets,
    pub duplicated: u64,
    /// Messages that came after a higher number.
    pub reordered: u64,
    /// Messages that came more than 8,192 gaps late. They count as neither received nor duplicated.
    pub too_late: u64,
    /// Damaged messages. They stay lost.
    pub corrupted: u64,
    /// Packets of other programs that the receiving QP heard.
    pub foreign: u64,
    /// Over the sender's time or the receiver's, whichever is longer.
    pub messages_per_s: Option<f64>,
    pub payload_bits_per_s: Option<f64>,
    /// Received messages by microseconds since the first, as the receiver polled them.
    pub received_by_us: Buckets,
    pub queue_depth: u32,
    /// At least this many receives stayed posted. At 0, loss may be the receiver's own.
    pub queue_low_water: u32,
}

impl Delivery {
    pub fn new(
        (sender, receiver): (&Port, &Port),
        standing: Standing,
        parameters: &Parameters,
        totals: Option<&Totals>,
        (whole, account): (&Account, &StreamAccount),
    ) -> Self {
        let (counts, lane) = (&account.counts, whole.lanes[usize::from(account.lane)]);
        let total = totals.and_then(|totals| totals.of_stream(account.stream.into()));
        // A receiver that wakes late empties its queue faster than anything arrived.
        let messages_per_s = total.and_then(|total| per_second(counts.received, total.span.max(account.span)));
        Self {
            sender: sender.clone(),
            receiver: receiver.clone(),
            sender_qp: account.stream % parameters.qps,
            receiver_qp: account.lane,
            group_index: account.stream / parameters.qps,
            standing,
            join_to_ready_us: account.ready.map(|ready| micros(ready.max)),
            join_to_ready_min_us: account.ready.map(|ready| ready.min.as_micros() as u64),
            expected: total.map(|_| counts.received.saturating_add(counts.lost)),
            received: counts.received,
            lost: total.map(|_| counts.lost),
            lost_in_receiver: None,
            lost_at_start: counts.lost_at_start,
            lost_at_end: total.map(|_| counts.lost_at_end),
            lost_ranges: counts.lost_ranges.clone(),
            lost_ranges_truncated: counts.lost_ranges_truncated,
            lost_by_sequence: (&counts.lost_by_position).into(),
            duplicated: counts.duplicated,
            reordered: counts.reordered,
            too_late: counts.too_late,
            corrupted: account.corrupted,
            foreign: lane.foreign,
            messages_per_s,
            payload_bits_per_s: payload_bits_per_s(messages_per_s, parameters),
            received_by_us: (&account.arrivals).into(),
            queue_depth: lane.queue_depth,
            queue_low_water: lane.queue_depth.saturating_sub(account.peak_backlog),
        }
    }

    /// Fills in `lost_in_receiver` of all deliveries to one process. `own_drops` is the rise of its port's counter,
    /// which covers every QP on the port, and probes too.
    pub fn split_loss(mut rows: Vec<&mut Self>, own_drops: Option<u64>) {
        let may_be_own = |row: &Self| row.lost.filter(|&lost| lost > 0 && row.queue_low_water == 0);
        let (candidates, most) = rows
            .iter()
            .filter_map(|row| may_be_own(row))
            .fold((0, 0u64), |(count, sum), lost| (count + 1, sum.saturating_add(lost)));
        for row in &mut rows {
            row.lost_in_receiver = match (may_be_own(row), own_drops) {
                (None, _) => row.lost.map(|_| 0),
                (Some(lost), Some(drops)) if drops == 0 || drops >= most || candidates == 1 => Some(lost.min(drops)),
                (Some(_), _) => None,
            };
        }
    }

    /// Splits a report's deliveries into those of each receiving process, which follow one another.
    pub fn by_receiver(deliveries: &[Self]) -> impl Iterator<Item = &[Self]> {
        let is_first = |delivery: &Self| (delivery.sender_qp, delivery.receiver_qp, delivery.group_index) == (0, 0, 0);
        deliveries.chunk_by(move |previous, next| previous.receiver == next.receiver && !is_first(next))
    }

    /// Saturating, since the counts are a peer's word.
    pub fn sum(deliveries: &[Self], count: impl Fn(&Self) -> u64) -> u64 {
        deliveries.iter().map(count).fold(0, u64::saturating_add)
    }

    pub fn lost(rows: &[Self]) -> Option<u64> {
        rows.iter().try_fold(0, |sum: u64, delivery| Some(sum.saturating_add(delivery.lost?)))
    }

    pub fn slowest_ready(rows: &[Self]) -> Option<u64> {
        rows.iter().filter_map(|delivery| delivery.join_to_ready_us).max()
    }

    /// Each receiving QP gets its own copy of every message, so the copies' rates are not added.
    pub fn rate_per_qp(rows: &[Self], rate: fn(&Self) -> Option<f64>) -> Option<f64> {
        rows.chunk_by(|a, b| a.receiver_qp == b.receiver_qp)
            .map(|lane| lane.iter().map(rate).sum())
            .collect::<Option<Vec<f64>>>()?
            .into_iter()
            .reduce(f64::min)
    }
}
