//! Finds this host's RDMA ports, and the one that `--bind` means.

use std::{
    fs,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use nix::{ifaddrs::getifaddrs, net::if_::InterfaceFlags, unistd::gethostname};

use super::{Result, Stop};
use crate::{
    model::{Finding, LinkLayer, LocalPort, Port, PortSpace, printable},
    rdma::{self, Adapter, PortState},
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
            Err(error) => {
                let advice = "Load the driver with `modprobe rdma_ucm`, and check that this user may open /dev/infiniband/rdma_cm.";
                return Err(Finding::error("rdma_cm_unavailable", error.to_string(), advice).into());
            }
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
    rdma::devices().map_err(|error| match fs::read_dir("/dev/infiniband").into_iter().flatten().flatten().any(is_closed) {
        true => {
            let advice = "Let this user open /dev/infiniband/uverbs*: rdma-core's udev rules give them mode 0666. A \
                          container needs them passed as devices, not as a volume.";
            Finding::error("uverbs_no_access", "this user may not open the RDMA devices", advice).into()
        }
        false => error.into(),
    })
}

pub fn no_device() -> Finding {
    Finding::error(
        "no_rdma_device",
        "this host has no RDMA device",
        "Load the adapter's driver and rdma_ucm, and install ibverbs-providers. A container needs /dev/infiniband. \
         Without an adapter, `rdma link add rxe0 type rxe netdev eth0` makes a Soft-RoCE device.",
    )
}

pub fn port_down(name: &str) -> Finding {
    Finding::error(
        "port_down",
        format!("{name} is down"),
        "Check the cable and `ip link`. An InfiniBand port becomes active only when a subnet manager runs.",
    )
}

pub fn no_address(name: &str) -> Finding {
    Finding::error(
        "no_ip_address",
        format!("{name} is active, but no interface of it is up with an IP address, which RDMA-CM needs to join"),
        "Give its interface an address and bring it up. On InfiniBand, first `modprobe ib_ipoib`.",
    )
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
        inactive_port(&name, &state)
    } else if let Some(entry) = selection.addresses.iter().find(|entry| selection.by_address && !entry.link_up) {
        port_down(&entry.interface)
    } else if let Some(port) = named.iter().find(|(_, _, state)| state.active) {
        no_address(&name_of(port))
    } else if let Some(port) = named.first() {
        inactive_port(&name_of(port), port.2)
    } else {
        let usable = choices(&open_all(&host_addresses()?, port_space)?);
        let advice = if usable.is_empty() {
            "Run `mcast-probe doctor`.".into()
        } else {
            format!("Choose one: {}", usable.join("; "))
        };
        let message = format!(
            "{} is not the address, the interface or the name of an RDMA port of this host",
            bind.unwrap_or_default()
        );
        Finding::error("no_rdma_port", message, advice)
    };
    Err(finding.into())
}

pub fn inactive_port(name: &str, state: &PortState) -> Finding {
    if !state.link_up || state.link_layer == LinkLayer::Ethernet {
        return port_down(name);
    }
    Finding::error(
        "no_subnet_manager",
        format!("{name} has a link, but no subnet manager has made it active"),
        "Start a subnet manager: `systemctl start opensm` on one host, or the one in a managed switch.",
    )
}

fn choices(ports: &[OpenPort]) -> Vec<String> {
    let choice = |open: &OpenPort| {
        let Port { interface, device, port, address, .. } = &open.local.port;
        printable(&format!("-b {address}  # {device}:{port} on {interface}"))
    };
    ports.iter().map(choice).collect()
}
