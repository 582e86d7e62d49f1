//! SIGINT, SIGTERM and SIGHUP.

use std::io;

use tokio::{
    signal::unix::{SignalKind, signal},
    sync::watch,
};

use super::{Result, Stop};

/// Each clone sees each signal once.
#[derive(Clone)]
pub struct Interrupt(watch::Receiver<Option<i32>>);

impl Interrupt {
    pub fn listen() -> io::Result<Self> {
        let (sender, receiver) = watch::channel(None);
        for kind in [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()] {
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
        Stop::Interrupted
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
