//! A group's path through the switches, read from their own tables by directed-route SMPs. The SA's copy of those
//! tables shows only what the subnet manager intends.

pub mod unheard;

use std::collections::{HashMap, HashSet};

use super::Keys;
use crate::{
    diagnosis::{
        Finding,
        tree::{self, no_route},
    },
    mad::{
        Client, Patience,
        smp::{self, NodeInfo, PortInfo, SmpData, SmpRoute},
    },
    model::{
        Guid, Lid, LinkLayer, LocalPort, Port, SecretKey,
        path::{Hop, MulticastPath, Switch},
    },
};

const PATIENCE: Patience = Patience::new(3, 200);

/// A switch, and the port by which a packet enters it.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Ingress {
    switch: Guid,
    port: u8,
}

/// A packet's way through one switch.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Crossing {
    entry: Ingress,
    out_port: u8,
}

struct KnownSwitch {
    identity: Switch,
    ports: u8,
    route: Vec<u8>,
    multicast_top: Option<Lid>,
}

/// What stays the same between traces.
#[derive(Default)]
struct Topology {
    switches: HashMap<Guid, KnownSwitch>,
    /// The switch at the end of each directed route that was tried; `None` for a host or an empty port.
    entries: HashMap<Vec<u8>, Option<Ingress>>,
    unicast_blocks: HashMap<(Guid, u32), SmpData>,
    /// The port by which a switch last led to a receiver, which is the first to try next time.
    last_ports: HashMap<(Guid, Lid), u8>,
}

/// One trace's view of the multicast tables.
struct Search {
    mlid: Lid,
    receiver: Lid,
    /// The receiver's switch and port.
    goal: (Guid, u8),
    blocks: HashMap<(Guid, u32), SmpData>,
    visited: HashSet<Guid>,
    /// Each switch that the group gets to, with the way there.
    reached: Vec<(Vec<Crossing>, Ingress)>,
}

pub struct Tracer {
    client: Client,
    m_key: SecretKey,
    port: u8,
    lid: Option<Lid>,
    topology: Topology,
    /// Set when the first switch has never answered. Each try with a wrong M_Key may raise a trap.
    refusal: Option<Finding>,
    ever_answered: bool,
}

impl Tracer {
    /// Sends nothing.
    pub fn open(local: &LocalPort, keys: &Keys) -> Result<Self, Finding> {
        if local.port.link_layer != LinkLayer::Infiniband {
            return Err(tree::not_infiniband());
        }
        let client = Client::open(&local.port.device, local.port.port).map_err(tree::no_umad)?;
        Ok(Self::over(client, local, keys))
    }

    fn over(client: Client, local: &LocalPort, keys: &Keys) -> Self {
        let (port, lid) = (local.port.port, local.port.lid);
        Self { client, m_key: keys.m, port, lid, topology: Topology::default(), refusal: None, ever_answered: false }
    }

    /// The path from this port to a receiver. The topology is kept, so repeating a trace of a whole path costs one
    /// SMP for each switch on it.
    pub fn trace(&mut self, mlid: Lid, receiver: &Port) -> Result<MulticastPath, Finding> {
        self.trace_lid(mlid, receiver.lid.ok_or_else(|| no_route(&format!("{receiver} has no LID")))?)
    }

    fn trace_lid(&mut self, mlid: Lid, lid: Lid) -> Result<MulticastPath, Finding> {
        if let Some(refusal) = &self.refusal {
            return Err(refusal.clone());
        }
        // A cable or a route may have changed, so a failure forgets them all.
        let hops = self.hops(mlid, lid).inspect_err(|_| self.topology = Topology::default())?;
        Ok(MulticastPath { mlid, hops })
    }

    fn hops(&mut self, mlid: Lid, receiver: Lid) -> Result<Vec<Hop>, Finding> {
        if self.lid == Some(receiver) {
            return Ok(Vec::new());
        }
        let Some(first) = self.entry_at(vec![self.port])? else { return Ok(Vec::new()) };
        let mut steps = self.unicast_route(first, receiver)?;
        let last = steps[steps.len() - 1];
        let mut search = Search {
            mlid,
            receiver,
            goal: (last.entry.switch, last.out_port),
            blocks: HashMap::new(),
            visited: HashSet::new(),
            reached: Vec::new(),
        };
        let mut way = Vec::new();
        if self.follow(&mut search, first, &mut way)? {
            steps = way;
        } else {
            // The gap is at the switch nearest to the receiver among those that the group gets to.
            let mut nearest = steps.len();
            for (way, entry) in std::mem::take(&mut search.reached) {
                let rest = self.unicast_route(entry, receiver)?;
                if rest.len() < nearest {
                    nearest = rest.len();
                    steps = [way, rest].concat();
                }
            }
        }
        let hop = |Crossing { entry, out_port }| {
            let forwards = self.forwards(&mut search, entry.switch, out_port)?;
            let switch = self.topology.switches[&entry.switch].identity.clone();
            Ok(Hop { switch, in_port: entry.port, out_port, forwards })
        };
        steps.into_iter().map(hop).collect()
    }

    /// Follows the group's tree depth first, likeliest port first. On success `way` is the path to the receiver.
    fn follow(&mut self, search: &mut Search, entry: Ingress, way: &mut Vec<Crossing>) -> Result<bool, Finding> {
        if !search.visited.insert(entry.switch) || way.len() >= smp::MOST_HOPS {
            return Ok(false);
        }
        search.reached.push((way.clone(), entry));
        if entry.switch == search.goal.0 {
            way.push(Crossing { entry, out_port: search.goal.1 });
            return Ok(true);
        }
        let last = self.topology.last_ports.get(&(entry.switch, search.receiver)).copied();
        let likely = [last, self.unicast_port(entry.switch, search.receiver)?];
        // Links between switches are mostly on the high ports.
        let ports = (1..=self.topology.switches[&entry.switch].ports).rev();
        for out_port in likely.into_iter().flatten().chain(ports).filter(|&port| port != entry.port) {
            if self.forwards(search, entry.switch, out_port)?
                && let Some(next) = self.beyond(entry.switch, out_port)?
            {
                way.push(Crossing { entry, out_port });
                if self.follow(search, next, way)? {
                    self.topology.last_ports.insert((entry.switch, search.receiver), out_port);
                    return Ok(true);
                }
                way.pop();
            }
        }
        Ok(false)
    }

    fn forwards(&mut self, search: &mut Search, switch: Guid, port: u8) -> Result<bool, Finding> {
        let query = smp::multicast_block(search.mlid, port);
        if let Some(block) = search.blocks.get(&(switch, query.1)) {
            return Ok(smp::multicast_forwards(block, search.mlid, port));
        }
        let block = if self.is_above_top(switch, search.mlid)? { [0; 64] } else { self.ask(switch, query)? };
        search.blocks.insert((switch, query.1), block);
        Ok(smp::multicast_forwards(&block, search.mlid, port))
    }

    /// The SM raises a switch's top for a new group, so a top that is too low is read again.
    fn is_above_top(&mut self, switch: Guid, mlid: Lid) -> Result<bool, Finding> {
        let excludes = |top: Option<Lid>| top.is_some_and(|top| top < mlid);
        if !excludes(self.topology.switches[&switch].multicast_top) {
            return Ok(false);
        }
        let top = smp::multicast_top(&self.ask(switch, (smp::SWITCH_INFO, 0))?);
        self.topology.switches.entry(switch).and_modify(|known| known.multicast_top = top);
        Ok(excludes(top))
    }

    /// The unicast route from a switch to a host. It has at least one step.
    fn unicast_route(&mut self, from: Ingress, to: Lid) -> Result<Vec<Crossing>, Finding> {
        let mut steps = Vec::new();
        let mut next = Some(from);
        while let Some(entry) = next {
            let out_port = self.unicast_port(entry.switch, to)?.filter(|_| steps.len() < smp::MOST_HOPS);
            let Some(out_port) = out_port else {
                let switch = &self.topology.switches[&entry.switch].identity;
                return Err(no_route(&format!("{switch} has no route to LID {to}")));
            };
            steps.push(Crossing { entry, out_port });
            next = self.beyond(entry.switch, out_port)?;
            if next.is_none() && !self.topology.entries.contains_key(&self.route_through(entry.switch, out_port)) {
                let switch = &self.topology.switches[&entry.switch].identity;
                return Err(no_route(&format!("port {out_port} of {switch}, which leads to LID {to}, is down")));
            }
        }
        Ok(steps)
    }

    fn unicast_port(&mut self, switch: Guid, to: Lid) -> Result<Option<u8>, Finding> {
        let query = smp::unicast_block(to);
        if !self.topology.unicast_blocks.contains_key(&(switch, query.1)) {
            let block = self.ask(switch, query)?;
            self.topology.unicast_blocks.insert((switch, query.1), block);
        }
        Ok(smp::unicast_port(&self.topology.unicast_blocks[&(switch, query.1)], to))
    }

    fn route_through(&self, switch: Guid, port: u8) -> Vec<u8> {
        [&self.topology.switches[&switch].route[..], &[port]].concat()
    }

    /// The switch at the far end of a port. A port that is down is not remembered, since it may come back.
    fn beyond(&mut self, switch: Guid, port: u8) -> Result<Option<Ingress>, Finding> {
        let route = self.route_through(switch, port);
        if !self.topology.entries.contains_key(&route)
            && PortInfo::decode(&self.ask(switch, (smp::PORT_INFO, port.into()))?).is_down
        {
            return Ok(None);
        }
        self.entry_at(route)
    }

    fn entry_at(&mut self, route: Vec<u8>) -> Result<Option<Ingress>, Finding> {
        if let Some(&known) = self.topology.entries.get(&route) {
            return Ok(known);
        }
        let info = NodeInfo::decode(&self.get(&route, (smp::NODE_INFO, 0))?);
        if info.is_switch && !self.topology.switches.contains_key(&info.node_guid) {
            let identity = Switch {
                lid: PortInfo::decode(&self.get(&route, (smp::PORT_INFO, 0))?).lid,
                guid: info.node_guid,
                description: smp::description(&self.get(&route, (smp::NODE_DESCRIPTION, 0))?),
            };
            let multicast_top = smp::multicast_top(&self.get(&route, (smp::SWITCH_INFO, 0))?);
            let known = KnownSwitch { identity, ports: info.ports, route: route.clone(), multicast_top };
            self.topology.switches.insert(info.node_guid, known);
        }
        let entry = info.is_switch.then_some(Ingress { switch: info.node_guid, port: info.arrival_port });
        self.topology.entries.insert(route, entry);
        Ok(entry)
    }

    fn ask(&mut self, switch: Guid, query: (u16, u32)) -> Result<SmpData, Finding> {
        let route = self.topology.switches[&switch].route.clone();
        self.get(&route, query)
    }

    fn get(&mut self, route: &[u8], query: (u16, u32)) -> Result<SmpData, Finding> {
        let reply =
            smp::get(&mut self.client, SmpRoute::Directed(route), query, self.m_key, PATIENCE).map_err(|error| {
                if error.is_forbidden() { tree::smp_forbidden() } else { tree::smp_unanswered(route, error) }
            });
        self.ever_answered |= reply.is_ok();
        if !self.ever_answered {
            self.refusal = reply.clone().err();
        }
        reply
    }
}

#[cfg(test)]
mod tests;
