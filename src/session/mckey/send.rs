//! The sender: each QP in turn sends all its messages, and waits until they have left.

use super::{TURN, Test};
use crate::{
    datapath::{now, wait},
    diagnosis::mckey,
    rdma::{CHAIN, Destination, SendRing},
    session::{Result, interrupt::Interrupt},
};

/// Keeps the adapter busy while the next chain is posted.
pub const DEPTH: usize = 4 * CHAIN;

pub async fn run(test: &Test<'_>, interrupt: &mut Interrupt, mut rings: Vec<SendRing>) -> Result<()> {
    let options = test.options;
    let mut posted = 0;
    let transfer = async {
        test.pause(Some("initiating data transfers")).await?;
        for (ring, group) in rings.iter_mut().zip(&test.membership.groups) {
            let group = Destination::new(&test.station.adapter, group.route)?;
            blast(ring, &group, options.count, options.bytes, &mut posted).await?;
        }
        test.check_port()
    };
    test.perform(interrupt, transfer).await.inspect_err(|_| {
        let sent = posted - rings.iter().map(|ring| ring.in_flight() as u64).sum::<u64>();
        test.console.finding(&mckey::cut_short(sent, u128::from(options.count) * u128::from(options.qps)));
    })
}

/// The payload is the zeroes that the ring's buffers start with.
async fn blast(ring: &mut SendRing, group: &Destination, count: u64, bytes: usize, posted: &mut u64) -> Result<()> {
    ring.set_immediate(ring.queue_pair().number().0);
    let longest = CHAIN.min(ring.depth().div_ceil(2));
    let (mut left, mut turn_ends) = (count, now() + TURN);
    while left > 0 {
        wait::for_sends(ring, ring.depth() - longest, || Ok(()))?;
        let chain = left.min(longest.min(ring.room()) as u64);
        left -= chain;
        *posted += chain;
        ring.post(group, chain as usize, bytes, |_| ())?;
        if now() >= turn_ends {
            tokio::task::yield_now().await;
            turn_ends = now() + TURN;
        }
    }
    Ok(wait::for_sends(ring, 0, || Ok(()))?)
}
