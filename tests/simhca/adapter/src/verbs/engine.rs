//! The thread that carries out late sends some time after their post, whether or not the program polls.
//!
//! What a send refers to must stay until then. An adapter reads the buffer by DMA, and Soft-RoCE also looks the
//! address handle up only when it builds the packet. Both would send wrong bytes or fail the send, which a test can
//! miss, so here the program is aborted.

use super::qp::Qp;
use super::send::Resource;
use crate::host::{HOST, SETTINGS};
use crate::lock;
use nix::sys::signal::{SigSet, SigmaskHow};
use std::collections::VecDeque;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{LazyLock, Mutex};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

/// Long enough for the program to get to its next call first.
const DELAY: Duration = Duration::from_micros(50);
/// How often held sends look for their release.
const HOLD_POLL: Duration = Duration::from_millis(1);

#[derive(Clone, Copy)]
struct Doorbell {
    qp: *const Qp,
    /// How many sends the QP had posted in all.
    posted: u64,
    due: Instant,
}

// SAFETY: a QP is made for use by several threads, and `forget` runs before it is freed.
unsafe impl Send for Doorbell {}

/// Oldest first. No other lock is taken while this one is held.
static DOORBELLS: Mutex<VecDeque<Doorbell>> = Mutex::new(VecDeque::new());
/// Held while following a doorbell to its QP, and taken before that QP's lock.
static WORKING: Mutex<()> = Mutex::new(());

static ENGINE: LazyLock<Thread> = LazyLock::new(|| {
    // The thread inherits the mask, and must take none of the program's signals.
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK).expect("a valid mask");
    let engine = thread::Builder::new().name("simhca".into()).spawn(run).expect("the adapter can start a thread");
    mask.thread_set_mask().expect("a valid mask");
    engine.thread().clone()
});

fn run() {
    loop {
        match serve_oldest() {
            Some(wait) => thread::sleep(wait),
            None => thread::park(),
        }
    }
}

/// Returns how long to wait before the next call, or `None` if no send is queued.
fn serve_oldest() -> Option<Duration> {
    let _working = lock(&WORKING);
    let Doorbell { qp, posted, due } = *lock(&DOORBELLS).front()?;
    let held = HOST.port().faults.sends_held.load(SeqCst);
    let wait = if held { HOLD_POLL } else { due.saturating_duration_since(Instant::now()) };
    if wait.is_zero() {
        lock(&DOORBELLS).pop_front();
        // SAFETY: `forget` waits for `WORKING`, so the QP is live.
        let qp = unsafe { &*qp };
        lock(&qp.sends).process(qp, posted);
    }
    Some(wait)
}

/// Has the QP's first `posted` sends carried out soon.
pub fn schedule(qp: &Qp, posted: u64) {
    lock(&DOORBELLS).push_back(Doorbell { qp, posted, due: Instant::now() + DELAY });
    ENGINE.unpark();
}

/// Drops the queued sends of a QP that is being destroyed. They get no completion.
pub fn forget(qp: &Qp) {
    let _working = lock(&WORKING);
    lock(&DOORBELLS).retain(|doorbell| !std::ptr::eq(doorbell.qp, qp));
}

/// Whether a queued send refers to this.
pub fn needs(resource: Resource) -> bool {
    let _working = lock(&WORKING);
    let mut qps = Vec::from_iter(lock(&DOORBELLS).iter().map(|doorbell| doorbell.qp));
    qps.dedup();
    // SAFETY: `forget` waits for `WORKING`, so the QPs are live.
    qps.into_iter().any(|qp| lock(&unsafe { &*qp }.sends).needs(resource))
}

pub fn abort(misuse: &str) -> ! {
    eprintln!("simulated adapter on {}: {misuse} while its send was in flight", SETTINGS.host);
    std::process::abort()
}
