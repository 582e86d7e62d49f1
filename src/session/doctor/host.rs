//! What can be said of a host on which libibverbs finds no device.

use std::{fs, path::Path};

use super::Check;
use crate::{
    diagnosis::{Finding, doctor, host},
    session::queues::memlock_bytes,
};

/// PCI classes of InfiniBand controllers (pci.ids).
const INFINIBAND_CLASSES: [&str; 2] = ["0x0207", "0x0c06"];
const ETHERNET_CLASS: &str = "0x0200";
const MELLANOX: &str = "0x15b3";
/// Network drivers whose adapters may have RoCE, with the module that adds it.
const RDMA_MODULES: [(&str, &str); 5] =
    [("mlx5_core", "mlx5_ib"), ("mlx4_core", "mlx4_ib"), ("ice", "irdma"), ("bnxt_en", "bnxt_re"), ("qede", "qedr")];

fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    names.sort_unstable();
    names
}

/// Names the lowest layer that is missing: the adapter, its driver, the verbs driver, the nodes or the provider.
pub fn why_no_device(root: &Path) -> Finding {
    let devices = names_in(&root.join("sys/class/infiniband")).join(", ");
    let has_verbs = |folder| names_in(&root.join(folder)).iter().any(|name| name.starts_with("uverbs"));
    if devices.is_empty() {
        return adapter_without_driver(&root.join("sys/bus/pci/devices")).unwrap_or_else(host::no_device);
    }
    doctor::devices_unusable(&devices, has_verbs("sys/class/infiniband_verbs"), has_verbs("dev/infiniband"))
}

fn adapter_without_driver(bus: &Path) -> Option<Finding> {
    names_in(bus).into_iter().find_map(|slot| {
        let says = |file: &str, start: &str| {
            fs::read_to_string(bus.join(&slot).join(file)).is_ok_and(|text| text.starts_with(start))
        };
        let driver = fs::read_link(bus.join(&slot).join("driver")).unwrap_or_default();
        let module = RDMA_MODULES.iter().find(|(network, _)| driver.ends_with(network)).map(|(_, module)| *module);
        let has_rdma = INFINIBAND_CLASSES.iter().any(|class| says("class", class))
            || says("class", ETHERNET_CLASS) && says("vendor", MELLANOX);
        (has_rdma || module.is_some()).then(|| doctor::driver_missing(&slot, module))
    })
}

pub fn memlock() -> Check {
    Check::of("memlock", doctor::memlock_low(memlock_bytes()).map_or(Ok(memlock_limit() + " is enough"), Err))
}

pub fn memlock_limit() -> String {
    memlock_bytes().map_or("unlimited memlock".into(), |bytes| format!("the memlock limit of {} KiB", bytes >> 10))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::diagnosis::Code;

    #[test]
    fn names_each_missing_layer_in_turn() {
        let root = tempfile::tempdir().unwrap();
        let add = |path: &str, text: &str| {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
            why_no_device(root.path())
        };
        assert_eq!(add("sys/bus/pci/devices/0000:01:00.0/class", "0x020000\n").code, Code::NoRdmaDevice);
        let unbound = add("sys/bus/pci/devices/0000:3b:00.0/class", "0x020700\n");
        assert!(unbound.advice.contains("lspci -k -s 0000:3b:00.0"), "{unbound:?}");
        let driver = root.path().join("sys/bus/pci/devices/0000:3b:00.0/driver");
        std::os::unix::fs::symlink("../../drivers/mlx5_core", driver).unwrap();
        assert!(why_no_device(root.path()).advice.contains("modprobe -a mlx5_ib"));
        assert_eq!(add("sys/class/infiniband/mlx5_0", "").code, Code::UverbsMissing);
        assert_eq!(add("sys/class/infiniband_verbs/abi_version", "6").code, Code::UverbsMissing);
        assert_eq!(add("sys/class/infiniband_verbs/uverbs0", "").code, Code::DeviceNodesMissing);
        assert_eq!(add("dev/infiniband/uverbs0", "").code, Code::ProviderMissing);
    }
}
