//! Keeps a fresh "before" reading of the port on a thread of its own, so that taking one delays nothing.

use std::{
    collections::VecDeque,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::Duration,
};

use tokio::sync::oneshot;

use crate::{
    datapath::now,
    fabric::congestion::{Monitor, Options, Reading, Scope},
    model::{LocalPort, congestion::Snapshot},
};

const REFRESH: Duration = Duration::from_secs(1);
/// Readings kept, since the start of a blast is noticed a little after it.
const HISTORY: usize = 8;

enum Job {
    Open(Box<LocalPort>, Options, oneshot::Sender<()>),
    Close(Arc<Reading>, oneshot::Sender<Snapshot>),
}

type TimedReadings = VecDeque<(Duration, Arc<Reading>)>;

#[derive(Clone, Default)]
struct History(Arc<Mutex<TimedReadings>>);

impl History {
    fn lock(&self) -> MutexGuard<'_, TimedReadings> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub struct Snapshots {
    requests: mpsc::Sender<Job>,
    history: History,
}

impl Snapshots {
    pub fn start() -> std::io::Result<Self> {
        let ((requests, inbox), history) = (mpsc::channel(), History::default());
        let kept = history.clone();
        thread::Builder::new().name("snapshots".into()).spawn(move || serve(&inbox, &kept))?;
        Ok(Self { requests, history })
    }

    /// Starts reading the port. The future ends when the first reading is in.
    pub fn watch(&self, local: &LocalPort, options: Options) -> impl Future<Output = ()> + use<> {
        let (done, answer) = oneshot::channel();
        let _ = self.requests.send(Job::Open(Box::new(local.clone()), options, done));
        async { answer.await.unwrap_or_default() }
    }

    /// The last reading that was complete by `time`.
    pub fn before(&self, time: Duration) -> Option<Arc<Reading>> {
        self.history.lock().iter().rev().find(|(read_at, _)| *read_at <= time).map(|(_, reading)| reading.clone())
    }

    /// Without `before`, no snapshot comes.
    pub fn close(&self, before: Option<Arc<Reading>>) -> oneshot::Receiver<Snapshot> {
        let (done, answer) = oneshot::channel();
        if let Some(before) = before {
            let _ = self.requests.send(Job::Close(before, done));
        }
        answer
    }
}

fn serve(inbox: &mpsc::Receiver<Job>, history: &History) {
    let mut monitor: Option<Monitor> = None;
    let refresh = |monitor: &mut Option<Monitor>| {
        if let Some(reading) = monitor.as_mut().map(Monitor::read) {
            let mut history = history.lock();
            history.push_back((now(), Arc::new(reading)));
            if history.len() > HISTORY {
                history.pop_front();
            }
        }
    };
    // An answer that nobody waits for any more is dropped.
    loop {
        match inbox.recv_timeout(REFRESH) {
            Ok(Job::Open(local, options, done)) => {
                monitor = monitor.take().filter(|_| options.scope != Scope::None);
                match &mut monitor {
                    Some(monitor) => monitor.adjust(&local, options),
                    None => monitor = (options.scope != Scope::None).then(|| Monitor::open(&local, options)),
                }
                refresh(&mut monitor);
                let _ = done.send(());
            }
            Ok(Job::Close(before, done)) => {
                let snapshot = monitor.as_mut().map(|monitor| monitor.close(&before));
                // The next run must not start from a reading that precedes this one's traffic.
                refresh(&mut monitor);
                if let Some(snapshot) = snapshot {
                    let _ = done.send(snapshot);
                }
            }
            Err(RecvTimeoutError::Timeout) => refresh(&mut monitor),
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}
