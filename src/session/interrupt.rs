//! A request to stop.

use tokio::sync::watch;

use super::{Result, Stop};
use crate::diagnosis;

/// Each clone sees each signal once.
#[derive(Clone)]
pub struct Interrupt(watch::Receiver<Option<i32>>);

impl Interrupt {
    /// Its owner sends the first signal's number each time that a signal comes.
    pub fn new(signals: watch::Receiver<Option<i32>>) -> Self {
        Self(signals)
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
