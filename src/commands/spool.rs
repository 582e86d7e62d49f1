//! Writes to a pipe or a terminal from a thread, so that a reader that has stopped holds up no run and no signal.

use std::{
    io::{self, Write},
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, mpsc},
    thread,
    time::{Duration, Instant},
};

use super::signals;

/// What may wait for a reader.
const MAX_WAITING_BYTES: usize = 16 << 20;
/// A reader that takes longer is left behind. Until then a write waits, which keeps the streams in order.
const PATIENCE: Duration = Duration::from_secs(1);
const SIGNAL_CHECK_GAP: Duration = Duration::from_millis(50);

#[derive(Default)]
struct Progress {
    waiting_bytes: usize,
    /// Nothing is written after it.
    error: Option<Arc<io::Error>>,
}

#[derive(Default)]
struct Shared(Mutex<Progress>, Condvar);

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Progress> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub struct Spool {
    texts: mpsc::Sender<String>,
    shared: Arc<Shared>,
}

impl Spool {
    pub fn new(mut stream: impl Write + Send + 'static) -> io::Result<Self> {
        let ((texts, inbox), shared) = (mpsc::channel::<String>(), Arc::<Shared>::default());
        let told = shared.clone();
        thread::Builder::new().name("output".into()).spawn(move || {
            for text in inbox {
                let has_failed = told.lock().error.is_some();
                let written =
                    if has_failed { Ok(()) } else { stream.write_all(text.as_bytes()).and_then(|()| stream.flush()) };
                let mut progress = told.lock();
                progress.waiting_bytes -= text.len();
                progress.error = progress.error.take().or(written.err().map(Arc::new));
                told.1.notify_all();
            }
        })?;
        Ok(Self { texts, shared })
    }

    /// For text that may be dropped when the reader is far behind. Returns whether it was taken.
    pub fn offer(&self, text: String) -> bool {
        let has_room = self.shared.lock().waiting_bytes < MAX_WAITING_BYTES;
        if has_room {
            self.queue(text);
        }
        has_room
    }

    /// Waits for room, unless a signal has come. The error may be an earlier write's.
    pub fn write(&self, text: String) -> io::Result<()> {
        self.wait_until(MAX_WAITING_BYTES, || signals::latest().is_some());
        self.queue(text);
        self.outcome()
    }

    /// Waits until all is written, or briefly once a signal has come. Returns whether all was.
    pub fn finish(&self) -> io::Result<bool> {
        let is_empty = self.wait_until(0, || signals::latest().is_some()) || self.wait_briefly();
        self.outcome().map(|()| is_empty)
    }

    fn queue(&self, text: String) {
        let mut progress = self.shared.lock();
        let is_keeping_up = progress.waiting_bytes == 0;
        progress.waiting_bytes += text.len();
        drop(progress);
        self.texts.send(text).expect("the thread runs for as long as its spool is kept");
        if is_keeping_up {
            self.wait_briefly();
        }
    }

    fn wait_briefly(&self) -> bool {
        let start = Instant::now();
        self.wait_until(0, || start.elapsed() >= PATIENCE)
    }

    /// Returns whether at most this many bytes are left.
    fn wait_until(&self, bytes: usize, gives_up: impl Fn() -> bool) -> bool {
        let mut progress = self.shared.lock();
        while progress.waiting_bytes > bytes && !gives_up() {
            progress = self.shared.1.wait_timeout(progress, SIGNAL_CHECK_GAP).unwrap_or_else(PoisonError::into_inner).0;
        }
        progress.waiting_bytes <= bytes
    }

    fn outcome(&self) -> io::Result<()> {
        self.shared.lock().error.clone().map_or(Ok(()), |error| Err(io::Error::new(error.kind(), error)))
    }
}
