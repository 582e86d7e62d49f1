//! SIGINT, SIGTERM and SIGHUP.

use std::{fs, io};

use tokio::{
    signal::unix::{SignalKind, signal},
    sync::watch,
};

use super::{Result, Stop};
use crate::diagnosis;

/// Each clone sees each signal once.
#[derive(Clone)]
pub struct Interrupt(watch::Receiver<Option<i32>>);

impl Interrupt {
    pub fn listen() -> io::Result<Self> {
        let (sender, receiver) = watch::channel(None);
        let hangup = (!is_hangup_ignored()).then(SignalKind::hangup);
        for kind in [SignalKind::interrupt(), SignalKind::terminate()].into_iter().chain(hangup) {
            let (mut signals, sender) = (signal(kind)?, sender.clone());
            tokio::spawn(async move {
                while signals.recv().await.is_some() {
                    sender.send_modify(|first| *first = first.or(Some(kind.as_raw_value())));
                }
            });
        }
        Ok(Self(receiver))
    }

    /// The first signal that came.
    pub fn signal(&self) -> Option<i32> {
        *self.0.borrow()
    }

    pub async fn next(&mut self) -> Stop {
        if self.0.changed().await.is_err() {
            std::future::pending::<()>().await;
        }
        diagnosis::interrupted().into()
    }

    /// Hands a signal that was seen, but could not be acted on, to the next wait.
    pub fn rearm(&mut self) {
        self.0.mark_changed();
    }

    /// Runs `work` unless a signal comes first.
    pub async fn guard<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            stop = self.next() => Err(stop),
            result = work => result,
        }
    }
}

/// Under `nohup`, a handler would undo what the user asked for. SIGHUP is the lowest bit of the mask in proc(5).
fn is_hangup_ignored() -> bool {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok()).is_some_and(|mask| mask & 1 == 1)
}
