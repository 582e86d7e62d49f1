//! What a process sets up once: its port, its groups and its CPUs.

use std::{fs, path::Path, sync::Arc, time::Duration};

use nix::{
    sched::{CpuSet, sched_getaffinity, sched_setaffinity},
    sys::utsname::uname,
    unistd::Pid,
};
use xxhash_rust::xxh3::xxh3_64;

use super::{
    Result, Stop,
    ports::{self, OpenPort},
};
use crate::{
    diagnosis::{Required, host},
    fabric::{Keys, congestion},
    model::{GroupName, LinkLayer, LocalPort, PortSpace, parse_list},
    protocol::{
        message::{Identity, MeshPlace},
        wire::Session,
    },
    rdma::{self, Adapter, Limits},
    report::Environment,
};

/// What both ends of a test are told.
#[derive(Clone, Debug)]
pub struct Setup {
    pub bind: Option<String>,
    pub port_space: PortSpace,
    pub groups: Vec<GroupName>,
    /// The user chose them, so they may be someone else's.
    pub is_named: bool,
    pub qps: u16,
    pub session: Option<String>,
    /// One for each data thread, in turn. When empty, threads run anywhere on the adapter's NUMA node.
    pub cpus: Vec<usize>,
    pub keys: Keys,
    pub snapshot: congestion::Scope,
    pub read_congestion_log: bool,
    pub required: Required,
    pub interval: Option<Duration>,
}

#[derive(Clone)]
pub struct Station {
    pub setup: Setup,
    pub adapter: Arc<Adapter>,
    pub local: LocalPort,
    pub limits: Limits,
    /// The same in every process on this physical port, in any container and on any VLAN.
    pub port_key: u64,
}

impl Station {
    pub fn open(setup: Setup) -> Result<Self> {
        let allowed = sched_getaffinity(Pid::from_raw(0)).map_err(std::io::Error::from)?;
        if let Some(cpu) = setup.cpus.iter().find(|&&cpu| allowed.is_set(cpu) != Ok(true)) {
            return Err(Stop::Usage(format!(
                "--cpus names CPU {cpu}, which this process may not use; see `taskset -cp $$`"
            )));
        }
        let OpenPort { adapter, local } = ports::choose(setup.bind.as_deref(), setup.port_space)?;
        let roce_group = setup.groups[0].address().filter(|_| local.port.link_layer == LinkLayer::Ethernet);
        if roce_group.is_some_and(|group| group.is_ipv4()) && local.port.address.is_ipv6() {
            return Err(host::no_ipv4_address(local.port.address).into());
        }
        let boot = line_of(Path::new("/proc/sys/kernel/random/boot_id")).unwrap_or_else(|| local.port.gid.to_string());
        let port_key = xxh3_64(format!("{boot} {} {}", local.sysfs.display(), local.port.port).as_bytes());
        Ok(Self { limits: adapter.limits()?, setup, adapter, local, port_key })
    }

    /// Reads the port again: after an outage its LID may differ.
    pub fn refresh(&mut self) -> rdma::Result<()> {
        self.local = ports::describe(&self.adapter, &self.local.port.interface, self.local.port.address)?;
        Ok(())
    }

    pub fn session(&self) -> Session {
        Session::named(self.setup.session.as_deref().unwrap_or_default())
    }

    pub fn identity(&self, place: Option<MeshPlace>) -> Identity {
        let (port, port_key, qps) = (self.local.port.clone(), self.port_key, self.setup.qps);
        let (mtu_bytes, groups) = (self.local.mtu_bytes as u16, self.setup.groups.len() as u16);
        Identity { port, port_key, mtu_bytes, qps, groups, place, is_guest: false }
    }

    /// Unless `--cpus` was given, moves this thread, and so every later thread and buffer, to the allowed CPUs that
    /// are next to the adapter.
    pub fn move_near_adapter(&self) {
        let Some(allowed) = sched_getaffinity(Pid::from_raw(0)).ok().filter(|_| self.setup.cpus.is_empty()) else {
            return;
        };
        let near =
            line_of(&self.local.sysfs.join("device/local_cpulist")).and_then(|list| parse_list(&list, CpuSet::count()));
        let mut set = CpuSet::new();
        for cpu in near.into_iter().flatten().filter(|&cpu| allowed.is_set(cpu) == Ok(true)) {
            let _ = set.set(cpu);
        }
        // The kernel refuses an empty set, which leaves the thread where it was.
        let _ = sched_setaffinity(Pid::from_raw(0), &set);
    }

    pub fn congestion_options(&self) -> congestion::Options {
        congestion::Options {
            scope: self.setup.snapshot,
            read_log: self.setup.read_congestion_log,
            keys: self.setup.keys.clone(),
        }
    }

    pub fn environment(&self) -> Environment {
        let driver = fs::read_link(self.local.sysfs.join("device/driver")).ok();
        Environment {
            tool_version: env!("CARGO_PKG_VERSION").into(),
            kernel: uname().ok().map(|system| system.release().to_string_lossy().into_owned()),
            driver: driver.and_then(|path| Some(path.file_name()?.to_string_lossy().into_owned())),
            firmware: line_of(&self.local.sysfs.join("fw_ver")),
            link_rate_bits_per_s: self.local.rate_bits_per_s,
            port_mtu_bytes: self.local.mtu_bytes,
            subnet_manager: None,
        }
    }
}

fn line_of(path: &Path) -> Option<String> {
    fs::read_to_string(path).ok().map(|text| text.trim().to_owned()).filter(|text| !text.is_empty())
}
