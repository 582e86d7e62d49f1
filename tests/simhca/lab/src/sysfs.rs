//! The text of the adapter's sysfs files.

use crate::subnet::{Host, PKEYS};
use crate::topology::{node_guid, port_gid};
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::{fs, io};

pub const DEVICE: &str = "sim0";
pub const FIRMWARE: &str = "0.1.0";
pub const MODEL: &str = "simulated";

fn hex_groups(bytes: &[u8]) -> String {
    bytes.chunks(2).map(|pair| format!("{:02x}{:02x}", pair[0], pair[1])).collect::<Vec<_>>().join(":")
}

/// The files whose text can change, by their path below the device's folder.
pub fn live_files(port: &Host) -> Vec<(String, String)> {
    let state = port.state.load(Relaxed);
    let state_name = ["NOP", "DOWN", "INIT", "ARMED", "ACTIVE"].get(usize::from(state)).unwrap_or(&"UNKNOWN");
    let physical = port.physical_state();
    let speed = u32::from(port.speed.load(Relaxed));
    let speed_name = ["SDR", "DDR", "QDR"][speed.ilog2().min(2) as usize];
    let rate = port.rate_mbps();
    let files = [
        ("state", format!("{state}: {state_name}")),
        ("phys_state", format!("{physical}: {}", if physical == 5 { "LinkUp" } else { "Polling" })),
        ("rate", format!("{} Gb/sec ({}X {speed_name})", f64::from(rate) / 1000.0, rate / 2500 / speed)),
        ("lid", format!("{:#x}", port.lid.load(Relaxed))),
        ("sm_lid", format!("{:#x}", port.sm_lid.load(Relaxed))),
        ("sm_sl", port.sm_sl.load(Relaxed).to_string()),
        ("cap_mask", format!("{:#010x}", port.capabilities.load(Relaxed))),
        ("hw_counters/out_of_buffer", port.out_of_buffer.load(Relaxed).to_string()),
    ];
    let pkeys = (0..PKEYS).map(|index| (format!("pkeys/{index}"), format!("{:#06x}", port.pkeys[index].load(Relaxed))));
    let files = files.into_iter().map(|(name, text)| (name.to_owned(), text)).chain(pkeys);
    files.map(|(name, text)| (format!("ports/1/{name}"), text)).collect()
}

/// Writes the device's folder. The adapter replaces the live files' text whenever one is opened.
pub fn create(folder: &Path, host: usize, port: &Host) -> io::Result<()> {
    let guid = hex_groups(&node_guid(host).to_be_bytes());
    let fixed = [
        ("fw_ver", FIRMWARE),
        ("hca_type", MODEL),
        ("board_id", "SIMHCA"),
        ("node_type", "1: CA"),
        ("node_guid", &guid),
        ("sys_image_guid", &guid),
        ("device/numa_node", "-1"),
        ("device/local_cpulist", &fs::read_to_string("/sys/devices/system/cpu/online")?),
        ("ports/1/link_layer", "InfiniBand"),
        ("ports/1/lid_mask_count", "0"),
        ("ports/1/gids/0", &hex_groups(&port_gid(host))),
        ("ports/1/hw_counters/lifespan", "0"),
    ]
    .map(|(name, text)| (name.to_owned(), text.trim_end().to_owned()));
    for (name, text) in fixed.into_iter().chain(live_files(port)) {
        let path = folder.join(name);
        fs::create_dir_all(path.parent().unwrap_or(folder))?;
        fs::write(path, text + "\n")?;
    }
    fs::create_dir_all(folder.join("../../../drivers/simhca"))?;
    std::os::unix::fs::symlink("../../../../drivers/simhca", folder.join("device/driver"))
}
