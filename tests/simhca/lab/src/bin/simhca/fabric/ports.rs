//! A host's port as its kernel sees it: events, and IPoIB's hold on the broadcast groups.

use super::Fabric;
use super::groups::{Groups, Member, Owner};
use anyhow::ensure;
use simhca::mad::{self, MemberRecord, component};
use simhca::message::{Notice, PortEvent};
use simhca::subnet::{DOWN, FULL_MEMBER, Host, INIT, PKEYS};
use simhca::topology::{Node, port_gid};
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

const FIRST_RETRY: Duration = Duration::from_millis(250);
const LAST_RETRY: Duration = Duration::from_secs(16);

#[derive(Clone, Copy)]
struct Snapshot {
    active: bool,
    lid: u16,
    sm_lid: u16,
    pkeys: [u16; PKEYS],
}

impl Snapshot {
    fn of(port: &Host) -> Self {
        let pkeys = port.pkeys.each_ref().map(|pkey| pkey.load(SeqCst));
        Self { active: port.is_active(), lid: port.lid.load(SeqCst), sm_lid: port.sm_lid.load(SeqCst), pkeys }
    }

    fn place_of(&self, pkey: u16) -> Option<usize> {
        self.pkeys.iter().position(|entry| entry | FULL_MEMBER == pkey | FULL_MEMBER)
    }
}

/// IPoIB on one partition.
struct Interface {
    pkey: u16,
    broadcast: Option<MemberRecord>,
    joining: bool,
    backoff: Duration,
    /// The connections that wait for the first outcome; `None` after it.
    waiting: Option<Vec<u32>>,
}

pub struct Port {
    seen: Snapshot,
    interfaces: Vec<Interface>,
    pub groups: Groups,
}

impl Port {
    pub fn broadcast(&self, pkey: u16) -> Option<MemberRecord> {
        self.interfaces.iter().find(|interface| interface.pkey == pkey)?.broadcast
    }

    fn interface(&mut self, pkey: u16) -> (usize, &mut Interface) {
        let mut interfaces = self.interfaces.iter_mut().enumerate();
        interfaces.find(|(_, interface)| interface.pkey == pkey).expect("interfaces are never removed")
    }
}

impl Fabric {
    pub fn port(&mut self, host: usize) -> &mut Port {
        self.ports.get_mut(&host).expect("a host is watched before it is used")
    }

    /// Starts following a host's port, and gives it its sysfs folder.
    pub fn watch(&mut self, host: usize) -> anyhow::Result<()> {
        let shared = &self.subnet.hosts[host];
        if !shared.watched.swap(true, SeqCst) {
            self.ports
                .insert(host, Port { seen: Snapshot::of(shared), interfaces: Vec::new(), groups: Groups::default() });
            simhca::sysfs::create(&self.lab.sysfs(&self.subnet.topology().host_name(host)), host, shared)?;
        }
        Ok(())
    }

    pub fn start_ipoib(&mut self, host: usize, pkey: u16, client: u32) -> anyhow::Result<()> {
        let limit = self.subnet.hosts[host].broadcasts.len();
        let interfaces = &mut self.port(host).interfaces;
        if let Some(interface) = interfaces.iter_mut().find(|interface| interface.pkey == pkey) {
            match &mut interface.waiting {
                Some(waiting) => waiting.push(client),
                None => self.tell(client, Notice::Done(Ok(String::new()))),
            }
        } else {
            ensure!(interfaces.len() < limit, "a host has at most {limit} IPoIB interfaces");
            let waiting = Some(vec![client]);
            interfaces.push(Interface { pkey, broadcast: None, joining: false, backoff: FIRST_RETRY, waiting });
            self.join_broadcast(host, pkey);
        }
        Ok(())
    }

    pub fn join_broadcast(&mut self, host: usize, pkey: u16) {
        let port = self.port(host);
        let usable = port.seen.active && port.seen.place_of(pkey).is_some();
        let (_, interface) = port.interface(pkey);
        if interface.joining || interface.broadcast.is_some() {
            return;
        }
        if !usable {
            return self.broadcast_changed(host, pkey, Err(libc::ENETDOWN));
        }
        interface.joining = true;
        let mgid = mad::mapped_mgid(0x401b, pkey, 0xffff_ffff);
        let wanted =
            MemberRecord { mgid, port_gid: port_gid(host), pkey, join_state: mad::JOIN_FULL, ..Default::default() };
        self.add_member(host, Member { owner: Owner::Ipoib { pkey }, wanted, components: component::JOIN });
    }

    pub fn broadcast_changed(&mut self, host: usize, pkey: u16, outcome: Result<MemberRecord, i32>) {
        let (place, interface) = self.port(host).interface(pkey);
        interface.broadcast = outcome.ok();
        interface.joining = false;
        let waiting = interface.waiting.take();
        let backoff = interface.backoff;
        interface.backoff = if outcome.is_ok() { FIRST_RETRY } else { LAST_RETRY.min(backoff * 2) };
        // The other failures are retried on the next port event.
        if let Err(libc::EINVAL | libc::ETIMEDOUT) = outcome {
            self.ipoib_retries.insert((Instant::now() + backoff, host, pkey));
        }
        let entry = outcome.map_or(0, |record| u64::from(pkey) << 32 | u64::from(record.qkey));
        self.subnet.hosts[host].broadcasts[place].store(entry, SeqCst);
        waiting.into_iter().flatten().for_each(|client| self.tell(client, Notice::Done(Ok(String::new()))));
    }

    pub fn port_changed(&mut self, host: usize, reregister: bool) {
        let Some(port) = self.ports.get_mut(&host) else { return };
        let now = Snapshot::of(&self.subnet.hosts[host]);
        let before = std::mem::replace(&mut port.seen, now);
        let partitions: Vec<_> = port.interfaces.iter().map(|interface| interface.pkey).collect();
        let resets = [
            (before.active && !now.active, PortEvent::Down),
            (before.lid != now.lid, PortEvent::LidChange),
            (before.sm_lid != now.sm_lid, PortEvent::SmChange),
            (reregister, PortEvent::Reregister),
        ];
        let others =
            [(before.pkeys != now.pkeys, PortEvent::PkeyChange), (!before.active && now.active, PortEvent::Active)];
        let events: Vec<_> =
            resets.iter().chain(&others).filter_map(|&(happened, event)| happened.then_some(event)).collect();
        if events.is_empty() {
            return;
        }
        for (&number, _) in self.clients.iter().filter(|(_, client)| client.port_events && client.host == Some(host)) {
            events.iter().for_each(|&event| self.tell(number, Notice::Port(event)));
        }
        let all_lost = resets.iter().any(|&(happened, _)| happened);
        // Programs that rejoin at once must find the broadcast group gone already.
        if all_lost {
            self.subnet.hosts[host].broadcasts.iter().for_each(|entry| entry.store(0, SeqCst));
        }
        self.reset_groups(host, |pkey| all_lost || before.place_of(pkey) != now.place_of(pkey));
        partitions.into_iter().for_each(|pkey| self.join_broadcast(host, pkey));
    }

    /// Runs a console command, then copies the link states of the node that it names.
    pub fn console(&mut self, command: &str) -> anyhow::Result<String> {
        let verb = command.split_whitespace().next().unwrap_or_default().to_lowercase();
        let allowed =
            ["attached", "clear", "dump", "error", "help", "performanceset", "relink", "route", "unlink", "verbose"];
        ensure!(allowed.contains(&verb.as_str()), "the lab can follow only these commands: {}", allowed.join(", "));
        let topology = self.subnet.topology();
        let name = command.split('"').nth(1);
        let node = name.and_then(|name| topology.find(name));
        ensure!(name.is_none() || node.is_some(), "no such node in: {command}");
        let answer = self.ibsim.console(command)?;
        let Some(node) = node else { return Ok(answer) };
        for line in self.ibsim.console(&format!("Dump \"{}\"", topology.name(node)))?.lines() {
            let port = line.split_once("\t[").and_then(|(_, rest)| rest.split_once(']')?.0.parse().ok());
            let Some((port, peer)) = port.and_then(|port| Some(port).zip(topology.peer(node, port))) else { continue };
            for (end, port) in [(node, port), peer] {
                let state = self.subnet.port_state(end, port);
                if line.contains("Down/") {
                    state.store(DOWN, SeqCst);
                } else {
                    // The SM may have taken it further already, which the tap has seen.
                    let _ = state.compare_exchange(DOWN, INIT, SeqCst, SeqCst);
                }
                self.subnet.changed();
                if let Node::Host(host) = end {
                    self.port_changed(host, false);
                }
            }
        }
        Ok(answer)
    }
}
