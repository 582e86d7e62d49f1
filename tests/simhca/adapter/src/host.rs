//! The host that this process runs on.

use crate::{Errno, errno_of};
use simhca::link::Link;
use simhca::mapping::Mapping;
use simhca::paths::{Journal, Lab};
use simhca::settings::Settings;
use simhca::subnet::{self, Subnet};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{LazyLock, OnceLock};

pub static SETTINGS: LazyLock<Settings> =
    LazyLock::new(|| Settings::from_environment().expect("the simulated adapter needs to be started by `on`"));

pub static HOST: LazyLock<Host> = LazyLock::new(|| {
    let lab = Lab::from_environment().expect("the simulated adapter needs a lab");
    let subnet = Subnet::open(&lab).expect("the lab is running");
    let index = subnet.topology().host(&SETTINGS.host).expect("`on` checked the name");
    let journal = Journal::open(&lab).expect("the lab's folder takes the journal");
    Host { journal, lab, subnet, index, owner: OnceLock::new(), handles: AtomicU32::new(1) }
});

pub struct Host {
    pub lab: Lab,
    pub journal: Journal,
    pub subnet: Mapping<Subnet>,
    pub index: usize,
    /// The connection whose end makes the fabric process remove this process's queues.
    owner: OnceLock<Result<(Link, u32), Errno>>,
    handles: AtomicU32,
}

impl Host {
    pub fn port(&self) -> &subnet::Host {
        &self.subnet.hosts[self.index]
    }

    pub fn connect(&self, port_events: bool) -> Result<Link, Errno> {
        Ok(Link::open(&self.lab, self.index, port_events).map_err(errno_of)?.0)
    }

    /// This process's client number, and the folder for its queues.
    pub fn client(&self) -> Result<(u32, PathBuf), Errno> {
        let owner = self.owner.get_or_init(|| {
            let (link, client) = Link::open(&self.lab, self.index, false).map_err(errno_of)?;
            std::fs::create_dir(self.lab.client(client)).map_err(errno_of)?;
            Ok((link, client))
        });
        owner.as_ref().map(|&(_, client)| (client, self.lab.client(client))).map_err(|&errno| errno)
    }

    /// A number that is not 0, and that nothing else in this process has.
    pub fn new_handle(&self) -> u32 {
        self.handles.fetch_add(1, Relaxed)
    }
}
