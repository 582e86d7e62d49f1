//! The counters and settings that a driver shows as files.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
    time::Duration,
};

use super::sample::{CounterValue, Overflow, PortReading};
use crate::{
    mad::port_counters::COUNTERS,
    model::{LinkLayer, LocalPort, congestion::ReadStatus, counters},
};

pub const DCQCN: &str = "dcqcn";
const DRIVER_COUNTERS: &str = "hw_counters";
const PORT_COUNTERS: &str = "counters";

/// The kernel's limit for `lifespan`.
const LONGEST_CACHE_MS: u64 = 10_000;
/// The kernel ages its cache in ticks, of 10 ms at most.
const TICK_MS: u64 = 10;

pub struct Sysfs {
    ethernet: bool,
    port_counters: PathBuf,
    /// The port's own folder, or else the device's.
    driver_counters: PathBuf,
    /// Each folder of DCQCN settings, with the prefix for its names.
    settings: Vec<(&'static str, PathBuf)>,
}

impl Sysfs {
    pub fn new(local: &LocalPort) -> Self {
        let port = local.sysfs.join(format!("ports/{}", local.port.port));
        let own = port.join(DRIVER_COUNTERS);
        Self {
            ethernet: local.port.link_layer == LinkLayer::Ethernet,
            port_counters: port.join(PORT_COUNTERS),
            driver_counters: if own.is_dir() { own } else { local.sysfs.join(DRIVER_COUNTERS) },
            settings: settings_folders(local),
        }
    }

    /// How long the kernel may go on serving a reading from before the last packet.
    pub fn cache_time(&self) -> Duration {
        let lifespan = number(&self.driver_counters.join("lifespan"));
        Duration::from_millis(lifespan.map_or(0, |ms| ms.min(LONGEST_CACHE_MS) + TICK_MS))
    }

    /// Adds to what the port's management agents gave.
    pub fn read_into(&self, reading: &mut PortReading, settings: bool) {
        if reading.counters.is_empty() {
            // An Ethernet port shows InfiniBand's error counters too, but they do not describe its link.
            let meaningful = COUNTERS.iter().filter(|counter| !self.ethernet || counter.name.starts_with("multicast"));
            let counters = meaningful.map(|counter| (counter.name, Overflow::Sticks(counter.sysfs_bits())));
            read_counters(reading, PORT_COUNTERS, &self.port_counters, counters);
        }
        let width = |name| if counters::NARROW.contains(&name) { 32 } else { 64 };
        let counters = counters::driver_counters().map(|name| (name, Overflow::Wraps(width(name))));
        read_counters(reading, DRIVER_COUNTERS, &self.driver_counters, counters);
        if settings && self.ethernet {
            let outcomes =
                self.settings.iter().map(|(prefix, path)| read_settings(&mut reading.settings, prefix, path));
            reading.outcomes.insert(DCQCN, outcomes.min().unwrap_or(ReadStatus::Unsupported));
        }
    }
}

/// NVIDIA's own driver has the settings beside the network interface; mainline drivers have them in debugfs.
fn settings_folders(local: &LocalPort) -> Vec<(&'static str, PathBuf)> {
    let device = local.sysfs.join("device");
    let vendor = device.join("net").join(&local.port.interface).join("ecn");
    let mut folders = vec![("roce_np.", vendor.join("roce_np")), ("roce_rp.", vendor.join("roce_rp"))];
    let link_name = |link: &Path| Some(fs::read_link(link).ok()?.file_name()?.to_str()?.to_owned());
    let debugfs = || {
        let (driver, folder) = match link_name(&device.join("driver"))?.as_str() {
            "mlx5_core" => ("mlx5", "cc_params"),
            "bnxt_en" => ("bnxt_re", "cc_config"),
            _ => return None,
        };
        // The device's folder is <sysfs>/class/infiniband/<name>.
        Some(local.sysfs.ancestors().nth(3)?.join("kernel/debug").join(driver).join(link_name(&device)?).join(folder))
    };
    folders.extend(debugfs().map(|path| ("", path)));
    folders
}

fn number(path: &Path) -> Result<u64, ReadStatus> {
    let text = fs::read_to_string(path).map_err(|error| outcome_of(&error))?;
    // The kernel writes "N/A (no PMA)" for a counter that the port lacks.
    text.trim().parse().map_err(|_| ReadStatus::Unsupported)
}

fn outcome_of(error: &io::Error) -> ReadStatus {
    match error.kind() {
        io::ErrorKind::PermissionDenied => ReadStatus::Denied,
        io::ErrorKind::NotFound | io::ErrorKind::Unsupported => ReadStatus::Unsupported,
        _ => ReadStatus::Failed,
    }
}

fn read_counters(
    reading: &mut PortReading,
    source: &'static str,
    folder: &Path,
    counters: impl Iterator<Item = (&'static str, Overflow)>,
) {
    let outcomes = counters.map(|(name, overflow)| {
        number(&folder.join(name)).map_or_else(
            |outcome| outcome,
            |value| {
                reading.counters.entry(name).or_insert(CounterValue { value, overflow });
                ReadStatus::Read
            },
        )
    });
    let outcome = outcomes.min().unwrap_or(ReadStatus::Unsupported);
    reading.outcomes.insert(source, outcome);
}

fn read_settings(settings: &mut BTreeMap<String, u64>, prefix: &str, folder: &Path) -> ReadStatus {
    let entries = match fs::read_dir(folder) {
        Ok(entries) => entries.flatten(),
        Err(error) => return outcome_of(&error),
    };
    let outcomes = entries.map(|entry| {
        let name = format!("{prefix}{}", entry.file_name().to_string_lossy());
        // `enable` is a folder with a file for each priority.
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            return read_settings(settings, &format!("{name}."), &entry.path());
        }
        number(&entry.path()).map(|value| settings.insert(name, value)).err().unwrap_or(ReadStatus::Read)
    });
    outcomes.min().unwrap_or(ReadStatus::Unsupported)
}
