//! The receiver: counts what arrives on every QP, from the join on, until each has its share or the group falls silent.

use std::{future::poll_fn, task::Poll, thread, time::Duration};

use super::{TURN, Test};
use crate::{
    datapath::now,
    diagnosis::mckey,
    rdma::{self, Attachment, CountingRing},
    session::{Result, interrupt::Interrupt, wakeup::Wakeup},
};

/// How long the loop keeps polling after data. An interrupt costs about as much.
const SPIN: Duration = Duration::from_micros(50);

struct CountingQp {
    _attachment: Option<Attachment>,
    wakeup: Wakeup,
    ring: CountingRing,
    missing: u64,
    /// Counted messages whose size was not the expected one.
    odd: u64,
}

pub async fn run(test: &Test<'_>, interrupt: &mut Interrupt, rings: Vec<CountingRing>) -> Result<()> {
    let options = test.options;
    if options.send_only {
        test.console.finding(&mckey::send_only_receiver());
    }
    let mut counters = Vec::new();
    for (ring, group) in rings.into_iter().zip(&test.membership.groups) {
        let attachment = (!options.send_only).then(|| ring.ring().queue_pair().attach(group.route)).transpose()?;
        let wakeup = Wakeup::new(ring.ring())?;
        counters.push(CountingQp { _attachment: attachment, wakeup, ring, missing: options.count, odd: 0 });
    }
    let transfer =
        async { tokio::try_join!(test.pause(Some("receiving data transfers")), count(test, &mut counters)).map(drop) };
    let outcome = test.perform(interrupt, transfer).await;

    let odd: u64 = counters.iter().map(|counter| counter.odd).sum();
    if odd > 0 {
        test.console.finding(&mckey::other_size(odd, options.bytes));
    }
    for (number, counter) in (1..).zip(&counters).filter(|(_, counter)| counter.missing > 0) {
        test.console.finding(&mckey::missing(counter.missing, options.count, number, options.qps));
    }
    outcome
}

async fn count(test: &Test<'_>, counters: &mut [CountingQp]) -> Result<()> {
    let options = test.options;
    let pause_ends = now() + options.pause;
    let (mut last_arrival, mut turn_ends, mut armed) = (None, now() + TURN, false);
    let mut waiting: Vec<_> = counters.iter_mut().collect();
    loop {
        let mut arrived = false;
        for counter in &mut waiting {
            arrived |= counter.take(options.bytes)?;
        }
        waiting.retain(|counter| counter.missing > 0);
        let time = now();
        if waiting.is_empty() {
            return Ok(());
        } else if arrived {
            last_arrival = Some(time);
        } else if last_arrival.is_some_and(|last| time < last + SPIN) {
            thread::yield_now();
        } else if armed {
            armed = false;
            let (since, patience) =
                last_arrival.map_or((pause_ends, options.timeout), |last| (last, options.quiet_time));
            let left = (since.max(pause_ends) + patience).saturating_sub(time);
            if left.is_zero() {
                test.check_port()?;
                return Err(mckey::silence(patience, last_arrival.is_some()).into());
            }
            // Either way, the queues are polled again before the time is judged.
            let _ = tokio::time::timeout(left, any_completion(&waiting)).await;
        } else {
            waiting.iter().try_for_each(|counter| counter.ring.ring().arm())?;
            armed = true;
        }
        if time >= turn_ends {
            tokio::task::yield_now().await;
            turn_ends = now() + TURN;
        }
    }
}

impl CountingQp {
    /// Counts one batch, and says whether there was any.
    #[inline]
    fn take(&mut self, expected_bytes: usize) -> rdma::Result<bool> {
        let lengths = self.ring.poll()?;
        let wanted = self.missing.min(lengths.len() as u64);
        self.odd += lengths.take(wanted as usize).filter(|&bytes| bytes != expected_bytes).count() as u64;
        self.missing -= wanted;
        Ok(wanted > 0)
    }
}

async fn any_completion(counters: &[&mut CountingQp]) {
    poll_fn(|context| {
        let woken = counters.iter().filter(|counter| counter.wakeup.poll_next(context).is_ready()).count();
        if woken > 0 { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
}
