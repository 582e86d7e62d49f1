//! Finds this host's RDMA ports, and the one that `--bind` means.

use std::{
    fs,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use nix::{ifaddrs::getifaddrs, net::if_::InterfaceFlags, unistd::gethostname};

use super::{Result, Stop};
use crate::{
    diagnosis::host::{self, inactive_port, no_address, no_device, port_down},
    model::{LocalPort, Port, PortSpace, printable},
    rdma::{self, Adapter},
};

#[derive(Clone, Debug)]
pub struct HostAddress {
    pub interface: String,
    pub address: SocketAddr,
    pub link_up: bool,
}

/// A port, opened through one of its interfaces' addresses.
pub struct OpenPort {
    pub adapter: Arc<Adapter>,
    pub local: LocalPort,
}

/// IPv4 first, since RoCE v2 multicast has no IPv6.
pub fn host_addresses() -> Result<Vec<HostAddress>> {
    let entries = getifaddrs().map_err(std::io::Error::from)?;
    let mut addresses: Vec<_> = entries
        .filter_map(|entry| {
            let storage = entry.address?;
            let address =
                storage.as_sockaddr_in().map(|&v4| v4.into()).or(storage.as_sockaddr_in6().map(|&v6| v6.into()))?;
            let link_up = entry.flags.contains(InterfaceFlags::IFF_UP | InterfaceFlags::IFF_RUNNING);
            Some(HostAddress { interface: entry.interface_name, address, link_up })
        })
        .collect();
    addresses.sort_by_key(|entry| entry.address.is_ipv6());
    Ok(addresses)
}

/// The ports behind these addresses, each through the first address of each of its interfaces.
pub fn open_all(addresses: &[HostAddress], port_space: PortSpace) -> Result<Vec<OpenPort>> {
    let mut ports = Vec::<OpenPort>::new();
    for entry in addresses.iter().filter(|entry| !entry.address.ip().is_loopback()) {
        if ports.iter().any(|open| open.local.port.interface == entry.interface) {
            continue;
        }
        match Adapter::open(entry.address, port_space) {
            Ok(adapter) => {
                ports.push(OpenPort { local: describe(&adapter, &entry.interface, entry.address.ip())?, adapter })
            }
            Err(error) if matches!(error.errno(), Some(libc::ENODEV | libc::EADDRNOTAVAIL | libc::EAFNOSUPPORT)) => {}
            Err(error) => return Err(host::rdma_cm_unavailable(error).into()),
        }
    }
    Ok(ports)
}

pub fn describe(adapter: &Adapter, interface: &str, address: IpAddr) -> rdma::Result<LocalPort> {
    let ((device, sysfs), (gid, pkey), state) =
        (adapter.name_and_sysfs(), adapter.gid_and_pkey(), adapter.port_state()?);
    let number = adapter.port_number();
    // Such as "100 Gb/sec (4X EDR)". The kernel's own arithmetic knows every speed; old libraries do not.
    let rate = fs::read_to_string(sysfs.join(format!("ports/{number}/rate"))).unwrap_or_default();
    let gigabits = rate.split(' ').next().and_then(|number| number.parse::<f64>().ok());
    Ok(LocalPort {
        port: Port {
            host: host_name(),
            device,
            port: number,
            link_layer: state.link_layer,
            interface: interface.into(),
            address,
            gid,
            lid: state.lid,
        },
        sysfs,
        active: state.active,
        mtu_bytes: state.mtu_bytes,
        rate_bits_per_s: gigabits.map(|gigabits| (gigabits * 1e9) as u64),
        pkey,
        sm_lid: state.sm_lid,
        grh_required: state.grh_required,
    })
}

pub fn host_name() -> String {
    gethostname().unwrap_or_default().to_string_lossy().into_owned()
}

pub fn devices() -> Result<Vec<rdma::Device>> {
    // libibverbs tries a second path, and reports only that one's error.
    let is_closed = |node: fs::DirEntry| {
        node.file_name().as_encoded_bytes().starts_with(b"uverbs")
            && fs::File::options()
                .write(true)
                .open(node.path())
                .is_err_and(|error| error.kind() == std::io::ErrorKind::PermissionDenied)
    };
    let any_closed = || fs::read_dir("/dev/infiniband").into_iter().flatten().flatten().any(is_closed);
    rdma::devices().map_err(|error| if any_closed() { host::uverbs_no_access().into() } else { error.into() })
}

/// What `--bind` selects: an address, an interface, a device with an optional port, or without it every port.
pub struct Selection<'a> {
    bind: Option<&'a str>,
    by_address: bool,
    addresses: Vec<HostAddress>,
}

impl<'a> Selection<'a> {
    pub fn new(bind: Option<&'a str>) -> Result<Self> {
        let mut addresses = host_addresses()?;
        let is_named = |entry: &HostAddress| {
            bind.is_some_and(|name| name == entry.interface || name.parse() == Ok(entry.address.ip()))
        };
        let by_address = addresses.iter().any(is_named);
        addresses.retain(|entry| !by_address || is_named(entry));
        Ok(Self { bind, by_address, addresses })
    }

    /// Whether it selects the port whatever addresses that has.
    pub fn names_port(&self, device: &str, number: u8) -> bool {
        !self.by_address && self.bind.is_none_or(|name| name == device || name == format!("{device}:{number}"))
    }

    pub fn has_carrier(&self, interface: &str) -> bool {
        self.addresses.iter().any(|entry| entry.interface == interface && entry.link_up)
    }

    /// The selected ports that have an address.
    pub fn open(&self, port_space: PortSpace) -> Result<Vec<OpenPort>> {
        let mut ports = open_all(&self.addresses, port_space)?;
        ports.retain(|open| self.by_address || self.names_port(&open.local.port.device, open.local.port.port));
        Ok(ports)
    }
}

/// The only active port that `bind` selects.
pub fn choose(bind: Option<&str>, port_space: PortSpace) -> Result<OpenPort> {
    let devices = devices()?;
    if devices.is_empty() {
        return Err(no_device().into());
    }
    let selection = Selection::new(bind)?;
    let ports = selection.open(port_space)?;
    let (mut active, inactive): (Vec<_>, Vec<_>) = ports.into_iter().partition(|open| open.local.active);
    if active.len() > 1 {
        return Err(Stop::Usage(format!(
            "several RDMA ports are active; choose one:\n  {}",
            choices(&active).join("\n  ")
        )));
    }
    if let Some(port) = active.pop() {
        return Ok(port);
    }

    let numbered = devices
        .iter()
        .flat_map(|device| (1..).zip(&device.ports).map(move |(number, state)| (&device.name, number, state)));
    let named: Vec<_> = numbered.filter(|(device, number, _)| selection.names_port(device, *number)).collect();
    let name_of = |(device, number, _): &(&String, u8, _)| format!("{device}:{number}");
    let finding = if let Some(open) = inactive.first() {
        let name = format!("{}:{}", open.local.port.device, open.local.port.port);
        let state = open.adapter.port_state()?;
        inactive_port(&name, state.link_layer, state.link_up)
    } else if let Some(entry) = selection.addresses.iter().find(|entry| selection.by_address && !entry.link_up) {
        port_down(&entry.interface)
    } else if let Some(port) = named.iter().find(|(_, _, state)| state.active) {
        no_address(&name_of(port))
    } else if let Some(port) = named.first() {
        inactive_port(&name_of(port), port.2.link_layer, port.2.link_up)
    } else {
        host::no_such_port(bind.unwrap_or_default(), &choices(&open_all(&host_addresses()?, port_space)?))
    };
    Err(finding.into())
}

fn choices(ports: &[OpenPort]) -> Vec<String> {
    let choice = |open: &OpenPort| {
        let Port { interface, device, port, address, .. } = &open.local.port;
        printable(&format!("-b {address}  # {device}:{port} on {interface}"))
    };
    ports.iter().map(choice).collect()
}
