//! Reads the switches' own multicast tables again and again, to time when each is programmed.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use tokio::task::JoinHandle;

use crate::{
    datapath::now,
    diagnosis::Finding,
    fabric::tree::Tracer,
    model::{
        Guid, Lid, Port,
        path::{Hop, Switch},
    },
    session::{station::Station, unblock},
};

/// The pause between rounds is 5% of the wait so far, within these, so that the switches see few SMPs.
const SHORTEST_PAUSE: Duration = Duration::from_micros(200);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

/// When a switch was last seen not to forward, and when it was first seen to after that.
#[derive(Clone)]
pub struct Sighting {
    pub switch: Switch,
    pub closed_at: Duration,
    pub open_at: Option<Duration>,
}

#[derive(Clone)]
pub struct SwitchWatch(Arc<Mutex<Tracer>>);

/// Dropping it ends the watching.
pub struct Watching {
    stop: Arc<AtomicBool>,
    sightings: JoinHandle<Vec<Sighting>>,
}

impl SwitchWatch {
    /// Learns the topology from a group that works, so that no trial's time holds that.
    pub async fn open(station: Station, mlid: Lid, receivers: Vec<Port>) -> Result<Self, Finding> {
        unblock(move || {
            let mut tracer = Tracer::open(&station.local, &station.setup.keys)?;
            receivers.iter().try_for_each(|receiver| tracer.trace(mlid, receiver).map(drop))?;
            Ok(Self(Arc::new(Mutex::new(tracer))))
        })
        .await
    }

    /// Watches until the group reaches every receiver.
    pub fn start(&self, mlid: Lid, receivers: Vec<Port>) -> Watching {
        let (tracer, stop) = (self.0.clone(), Arc::new(AtomicBool::new(false)));
        let stopped = stop.clone();
        let sightings = tokio::task::spawn_blocking(move || {
            watch(&mut tracer.lock().unwrap_or_else(PoisonError::into_inner), mlid, &receivers, &stopped)
        });
        Watching { stop, sightings }
    }
}

impl Watching {
    /// Gives the switches `patience` more to be programmed.
    pub async fn finish(mut self, patience: Duration) -> Vec<Sighting> {
        if let Ok(sightings) = tokio::time::timeout(patience, &mut self.sightings).await {
            return sightings.unwrap_or_default();
        }
        self.stop.store(true, Relaxed);
        (&mut self.sightings).await.unwrap_or_default()
    }
}

impl Drop for Watching {
    fn drop(&mut self) {
        self.stop.store(true, Relaxed);
    }
}

/// One sighting for each switch on the final paths, or none at all if a path could never be read.
fn watch(tracer: &mut Tracer, mlid: Lid, receivers: &[Port], stop: &AtomicBool) -> Vec<Sighting> {
    let started = now();
    let mut ports = HashMap::<(Guid, u8), Sighting>::new();
    let mut paths: Vec<Option<Vec<Hop>>> = vec![None; receivers.len()];
    let is_open = |path: &Option<Vec<Hop>>| path.as_ref().is_some_and(|hops| hops.iter().all(|hop| hop.forwards));
    loop {
        for (receiver, path) in receivers.iter().zip(&mut paths).filter(|(_, path)| !is_open(path)) {
            let asked_at = now();
            // An SMP may be lost, and the next round asks again.
            let Ok(traced) = tracer.trace(mlid, receiver) else { continue };
            for hop in &traced.hops {
                let unseen = || Sighting { switch: hop.switch.clone(), closed_at: Duration::ZERO, open_at: None };
                let seen = ports.entry((hop.switch.guid, hop.out_port)).or_insert_with(unseen);
                if hop.forwards {
                    seen.open_at.get_or_insert(now());
                } else {
                    (seen.closed_at, seen.open_at) = (asked_at, None);
                }
            }
            *path = Some(traced.hops);
        }
        if paths.iter().all(is_open) || stop.load(Relaxed) {
            break;
        }
        thread::sleep(((now() - started) / 20).clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
    }

    // A switch that leads to several receivers is programmed when its last port is.
    let mut switches = Vec::<Sighting>::new();
    for hop in paths.into_iter().collect::<Option<Vec<_>>>().into_iter().flatten().flatten() {
        let port = &ports[&(hop.switch.guid, hop.out_port)];
        match switches.iter_mut().find(|known| known.switch.guid == hop.switch.guid) {
            Some(known) => {
                known.closed_at = known.closed_at.max(port.closed_at);
                known.open_at = known.open_at.zip(port.open_at).map(|(one, other)| one.max(other));
            }
            None => switches.push(port.clone()),
        }
    }
    switches
}
