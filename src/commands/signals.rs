//! SIGINT, SIGTERM and SIGHUP.

use std::{
    fs, io,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use tokio::{
    signal::unix::{SignalKind, signal},
    sync::watch,
};

use crate::session::interrupt::Interrupt;

static LATEST: LazyLock<Arc<AtomicUsize>> = LazyLock::new(Arc::default);

/// For code that blocks, and so keeps the event loop from seeing signals.
pub fn latest() -> Option<u8> {
    Some(LATEST.load(Relaxed) as u8).filter(|&number| number > 0)
}

/// Installs the handlers. Call it inside the runtime.
pub fn listen() -> io::Result<Interrupt> {
    let (sender, receiver) = watch::channel(None);
    let hangup = (!is_hangup_ignored()).then(SignalKind::hangup);
    for kind in [SignalKind::interrupt(), SignalKind::terminate()].into_iter().chain(hangup) {
        signal_hook::flag::register_usize(kind.as_raw_value(), LATEST.clone(), kind.as_raw_value() as usize)?;
        let (mut signals, sender) = (signal(kind)?, sender.clone());
        tokio::spawn(async move {
            while signals.recv().await.is_some() {
                sender.send_modify(|first| *first = first.or(Some(kind.as_raw_value())));
            }
        });
    }
    Ok(Interrupt::new(receiver))
}

/// Under `nohup`, a handler would undo what the user asked for. SIGHUP is the lowest bit of the mask in proc(5).
fn is_hangup_ignored() -> bool {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok()).is_some_and(|mask| mask & 1 == 1)
}
