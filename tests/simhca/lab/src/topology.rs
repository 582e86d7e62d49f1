//! The two-level fat tree: names, addresses and cables.

use std::net::Ipv4Addr;

/// A host or a switch, by index. Leaves come before spines.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Node {
    Host(usize),
    Switch(usize),
}

#[derive(Clone, Copy)]
pub struct Topology {
    pub leaves: usize,
    pub hosts_per_leaf: usize,
    pub spines: usize,
}

impl Topology {
    pub fn hosts(self) -> usize {
        self.leaves * self.hosts_per_leaf
    }

    pub fn switches(self) -> usize {
        self.leaves + self.spines
    }

    pub fn nodes(self) -> impl Iterator<Item = Node> {
        (0..self.hosts()).map(Node::Host).chain((0..self.switches()).map(Node::Switch))
    }

    pub fn ports(self, node: Node) -> usize {
        match node {
            Node::Host(_) => 1,
            Node::Switch(leaf) if leaf < self.leaves => self.hosts_per_leaf + self.spines,
            Node::Switch(_) => self.leaves,
        }
    }

    pub fn leaf_of(self, host: usize) -> usize {
        host / self.hosts_per_leaf
    }

    /// The node and port at the other end of a cable.
    pub fn peer(self, node: Node, port: usize) -> Option<(Node, usize)> {
        let per_leaf = self.hosts_per_leaf;
        (1..=self.ports(node)).contains(&port).then(|| match node {
            Node::Host(host) => (Node::Switch(self.leaf_of(host)), host % per_leaf + 1),
            Node::Switch(spine) if spine >= self.leaves => (Node::Switch(port - 1), per_leaf + spine - self.leaves + 1),
            Node::Switch(leaf) if port <= per_leaf => (Node::Host(leaf * per_leaf + port - 1), 1),
            Node::Switch(leaf) => (Node::Switch(self.leaves + port - per_leaf - 1), leaf + 1),
        })
    }

    pub fn name(self, node: Node) -> String {
        match node {
            Node::Host(host) => format!("h{}-{}", self.leaf_of(host), host % self.hosts_per_leaf),
            Node::Switch(leaf) if leaf < self.leaves => format!("leaf{leaf}"),
            Node::Switch(spine) => format!("spine{}", spine - self.leaves),
        }
    }

    pub fn host_name(self, host: usize) -> String {
        self.name(Node::Host(host))
    }

    pub fn find(self, name: &str) -> Option<Node> {
        let below = |number: &str, limit: usize| number.parse().ok().filter(|&number| number < limit);
        if let Some(leaf) = name.strip_prefix("leaf") {
            below(leaf, self.leaves).map(Node::Switch)
        } else if let Some(spine) = name.strip_prefix("spine") {
            below(spine, self.spines).map(|spine| Node::Switch(self.leaves + spine))
        } else {
            let (leaf, place) = name.strip_prefix('h')?.split_once('-')?;
            Some(Node::Host(below(leaf, self.leaves)? * self.hosts_per_leaf + below(place, self.hosts_per_leaf)?))
        }
    }

    pub fn host(self, name: &str) -> anyhow::Result<usize> {
        match self.find(name) {
            Some(Node::Host(host)) => Ok(host),
            _ => anyhow::bail!("no host {name}: this lab has h0-0 to {}", self.host_name(self.hosts() - 1)),
        }
    }

    /// The IPoIB address: hL-N has 10.1.L.N.
    pub fn address(self, host: usize) -> Ipv4Addr {
        Ipv4Addr::new(10, 1, self.leaf_of(host) as u8, (host % self.hosts_per_leaf) as u8)
    }
}

/// ibsim numbers adapters in file order from 0x100000, one GUID for the node and one for its port.
pub fn node_guid(host: usize) -> u64 {
    0x10_0000 + 2 * host as u64
}

pub fn port_gid(host: usize) -> [u8; 16] {
    (0xfe80 << 112 | u128::from(node_guid(host) + 1)).to_be_bytes()
}
