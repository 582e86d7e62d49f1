//! The way to receivers that never answered. They have not told their LIDs, so the SA is asked for them.

use std::collections::HashSet;

use super::Tracer;
use crate::{
    diagnosis::{
        Finding,
        sa::SaError,
        tree::{not_member, target_unknown, to_unheard},
    },
    fabric::{Keys, membership::Sa},
    mad::node_record::NodeRecord,
    model::{Gid, Lid, LocalPort},
};

/// Each costs SA queries and SMPs, and a few show what is wrong.
const MOST_TRACED: usize = 16;

/// A group, and what a sender knows of its receivers.
pub struct Unheard {
    pub mgid: Gid,
    pub mlid: Lid,
    pub heard: Vec<Gid>,
    /// The hosts that were named and not heard.
    pub missing: Vec<String>,
}

/// Says where the group stops for each missing host or, with the SA's key, for each member that was not heard.
pub fn trace_unheard(local: &LocalPort, keys: &Keys, search: &Unheard) -> Vec<Finding> {
    let mut tracer = match Tracer::open(local, keys) {
        Ok(tracer) => tracer,
        Err(finding) => return vec![finding],
    };
    let mut findings = Vec::new();
    let members = Sa::open(local, keys).and_then(|mut sa| unheard_members(&mut sa, local, keys, search, &mut findings));
    findings.extend(members.as_ref().err().map(SaError::finding));
    for node in members.into_iter().flatten() {
        let name = format!("\"{}\" (LID {})", node.description, node.lid);
        let traced = tracer.trace_lid(search.mlid, node.lid);
        findings.push(traced.map_or_else(|finding| finding, |path| to_unheard(&path, &name)));
    }
    findings
}

fn unheard_members(
    sa: &mut Sa,
    local: &LocalPort,
    keys: &Keys,
    search: &Unheard,
    findings: &mut Vec<Finding>,
) -> Result<Vec<NodeRecord>, SaError> {
    if search.missing.is_empty() && !keys.has_sa() {
        findings.push(target_unknown("a receiver that was not heard"));
        return Ok(Vec::new());
    }
    let mut nodes = sa.nodes()?;
    let known: HashSet<_> = search.heard.iter().chain([&local.port.gid]).map(|gid| gid.guid()).collect();
    nodes.retain(|node| !node.info.is_switch && !known.contains(&node.info.port_guid));
    if keys.has_sa() {
        let listed: HashSet<_> = sa.members(search.mgid)?.into_iter().map(Gid::guid).collect();
        nodes.retain(|node| listed.contains(&node.info.port_guid));
        nodes.truncate(MOST_TRACED);
        findings.extend(nodes.is_empty().then(|| not_member("any port that was not heard", search.mgid)));
        return Ok(nodes);
    }
    let mut members = Vec::new();
    for host in search.missing.iter().take(MOST_TRACED) {
        let (ports, found) = (Vec::from_iter(nodes.iter().filter(|node| is_of(node, host))), members.len());
        for &node in ports.iter().take(MOST_TRACED) {
            let gid = sa.gid_of(node.info.port_guid);
            members.extend(sa.member(search.mgid, gid)?.map(|_| node.clone()));
        }
        if members.len() == found {
            findings.push(if ports.is_empty() { target_unknown(host) } else { not_member(host, search.mgid) });
        }
    }
    Ok(members)
}

/// rdma-ndd describes an adapter as its host's name followed by the device's.
fn is_of(node: &NodeRecord, host: &str) -> bool {
    let short = |name: &str| name.split([' ', '.']).next().map(str::to_ascii_lowercase);
    short(&node.description) == short(host)
}
