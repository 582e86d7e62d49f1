//! What the subnet administrator (SA) says of groups and their members.
//!
//! The SA lists a member before any switch forwards to it, so none of this proves delivery.

use super::Keys;
use crate::{
    diagnosis::{join::AskSa, sa::SaError},
    mad::{
        Client, Mad, MadAddress, MadError, MadStatus, Method, Patience, UmadState,
        class_port_info::{self, Capabilities},
        link_record::{self, LinkRecord},
        mc_member_record::{self, MemberRecord},
        node_record::{self, NodeRecord},
        sa::{self, Record},
    },
    model::{Gid, GroupRecord, Guid, Lid, LinkLayer, LocalPort, PKey, QKey, SecretKey, path::SubnetManager},
};

const QUICK: Patience = Patience::new(3, 100);
/// One try, since the SM logs each request with a wrong key, and a long one, since a table may be large.
const KEYED: Patience = Patience::new(1, 500);
const WHOLE_SUBNET: Patience = Patience::new(1, 3000);
/// In the SA's CapabilityMask2.
const HAS_SEND_ONLY_FULL_MEMBERS: u32 = 1 << 12;

pub struct Sa {
    client: Client,
    state: UmadState,
    grh_required: bool,
    /// Forgotten after a timeout, since another SM may have taken over.
    address: Option<MadAddress>,
    key: SecretKey,
    key_was_refused: bool,
}

impl Sa {
    /// Sends nothing.
    pub fn open(local: &LocalPort, keys: &Keys) -> Result<Self, SaError> {
        if local.port.link_layer != LinkLayer::Infiniband {
            return Err(SaError::NotInfiniband);
        }
        Self::over(Client::open(&local.port.device, local.port.port).map_err(SaError::from_io)?, local, keys)
    }

    pub(super) fn over(client: Client, local: &LocalPort, keys: &Keys) -> Result<Self, SaError> {
        let state = client.state().map_err(SaError::from_io)?;
        let address = sa::address(&state, local.grh_required);
        Ok(Self { client, state, grh_required: local.grh_required, address, key: keys.sa, key_was_refused: false })
    }

    /// The group, if the port is a member. It needs no key, and takes 300 ms at most.
    pub fn member(&mut self, mgid: Gid, port_gid: Gid) -> Result<Option<GroupRecord>, SaError> {
        let record: Option<MemberRecord> = self.get(&mc_member_record::by_member(mgid, port_gid))?;
        if record.and_then(|record| record.port_gid).is_some_and(|listed| listed.guid() != port_gid.guid()) {
            return Err(SaError::Malformed("it is about another port"));
        }
        record.map(|record| about(mgid, record).map(|record| record.group)).transpose()
    }

    /// The group, if it exists in a partition that this port belongs to.
    pub fn group(&mut self, mgid: Gid) -> Result<Option<GroupRecord>, SaError> {
        let record = match self.get(&mc_member_record::by_group(Method::Get, mgid)) {
            // An SA that trusts keyless requests has a record for each member. Any of them describes the group.
            Err(SaError::Refused(MadStatus::SA_TOO_MANY_RECORDS)) => {
                Some(self.ask(&mc_member_record::by_group(Method::GetTable, mgid), QUICK, sa::record)?)
            }
            other => other?,
        };
        record.map(|record| about(mgid, record).map(|record| record.group)).transpose()
    }

    /// Every member port, in order. It needs the SA's key; a wrong one takes a second to tell, and is not sent again.
    pub fn members(&mut self, mgid: Gid) -> Result<Vec<Gid>, SaError> {
        if self.key_was_refused {
            return Err(SaError::WrongKey);
        }
        let request = sa::trusted(mc_member_record::by_group(Method::GetTable, mgid), self.key);
        let has_key = self.key != SecretKey::default();
        let mut table = self.ask(&request, KEYED, sa::table::<MemberRecord>);
        // OpenSM meets a wrong key with silence. So the key is wrong if the SA answers without it, and then ignores
        // it a second time, which rules out one lost packet.
        if matches!(table, Err(SaError::Silent(_))) {
            self.group(mgid)?;
            table = self.ask(&request, KEYED, sa::table);
        }
        let records = match table {
            Err(SaError::Silent(_) | SaError::Refused(MadStatus::SA_DENIED)) if has_key => {
                self.key_was_refused = true;
                return Err(SaError::WrongKey);
            }
            Err(SaError::Refused(MadStatus::SA_DENIED)) => return Err(SaError::KeyNeeded),
            Err(SaError::Refused(MadStatus::SA_NO_RECORDS)) => Vec::new(),
            other => other?,
        };
        let hidden = || if has_key { SaError::WrongKey } else { SaError::KeyNeeded };
        let ports = records.into_iter().map(|record| about(mgid, record)?.port_gid.ok_or_else(hidden));
        let mut ports = ports.collect::<Result<Vec<_>, _>>()?;
        ports.sort_unstable();
        ports.dedup();
        Ok(ports)
    }

    /// The master SM. An `Ok` also shows that its SA answers.
    pub fn subnet_manager(&mut self) -> Result<SubnetManager, SaError> {
        self.address()?;
        let lid = self.state.sm_lid.ok_or(SaError::NoSubnetManager)?;
        let node = match self.node(lid) {
            Err(SaError::Refused(_)) => None,
            other => other?,
        };
        let (guid, description) = node.map(|node| (node.info.port_guid, node.description)).unzip();
        Ok(SubnetManager { lid, guid, description })
    }

    pub(super) fn node(&mut self, lid: Lid) -> Result<Option<NodeRecord>, SaError> {
        self.get(&node_record::by_lid(lid))
    }

    pub(super) fn nodes(&mut self) -> Result<Vec<NodeRecord>, SaError> {
        self.ask(&node_record::all(), WHOLE_SUBNET, sa::table)
    }

    pub(super) fn gid_of(&self, port: Guid) -> Gid {
        self.state.gid_of(port.0)
    }

    /// The LID of the switch that a port is plugged into, or of the other port if a cable joins two hosts.
    /// `None` when the SA knows no such link, or hides it from this port's partitions.
    pub fn leaf_switch(&mut self, port: Lid) -> Result<Option<Lid>, SaError> {
        Ok(self.get::<LinkRecord>(&link_record::from_lid(port))?.map(|link| link.to_lid))
    }

    /// The far end of this port's cable.
    pub(super) fn link(&mut self) -> Result<Option<LinkRecord>, SaError> {
        self.get(&link_record::from_lid(self.state.lid))
    }

    pub(super) fn into_client(self) -> Client {
        self.client
    }

    pub(super) fn client(&mut self) -> &mut Client {
        &mut self.client
    }

    fn address(&mut self) -> Result<MadAddress, SaError> {
        if self.address.is_none() {
            self.state = self.client.state().map_err(SaError::from_io)?;
            self.address = sa::address(&self.state, self.grh_required);
        }
        self.address.ok_or(SaError::NoSubnetManager)
    }

    fn get<R: Record>(&mut self, request: &Mad) -> Result<Option<R>, SaError> {
        match self.ask(request, QUICK, sa::record) {
            Err(SaError::Refused(MadStatus::SA_NO_RECORDS)) => Ok(None),
            other => other.map(Some),
        }
    }

    fn ask<T>(
        &mut self,
        request: &Mad,
        patience: Patience,
        decode: impl FnOnce(&[u8]) -> Result<T, MadError>,
    ) -> Result<T, SaError> {
        let mut address = self.address()?;
        let reply = self.client.ask(&mut address, request, patience);
        self.address = (!matches!(reply, Err(MadError::TimedOut))).then_some(address);
        reply.and_then(|reply| decode(&reply)).map_err(|error| sa_error(error, address.lid))
    }
}

impl AskSa for Sa {
    fn group(&mut self, mgid: Gid) -> Result<Option<GroupRecord>, SaError> {
        Sa::group(self, mgid)
    }

    fn takes_send_only_members(&mut self) -> Result<bool, SaError> {
        let request = sa::request(Method::Get, class_port_info::ID, 0, &[]);
        let capabilities: Capabilities = self.ask(&request, QUICK, sa::record)?;
        Ok(capabilities.mask2 & HAS_SEND_ONLY_FULL_MEMBERS != 0)
    }

    /// Creates a group and deletes it at once, to see the status that the kernel does not pass on. Its MGID is
    /// random, so no other member and no join of the kernel's is touched.
    fn try_creating_a_group(&mut self, pkey: PKey) -> Result<(), SaError> {
        let mgid = Gid::from(
            (0xff12_4d50_u128 << 96 | u128::from(pkey.0) << 80 | u128::from(fastrand::u64(..))).to_be_bytes(),
        );
        let port = self.state.gid;
        let created = self.ask(&mc_member_record::create(mgid, port, pkey, QKey(1)), QUICK, |_| Ok(()));
        if !matches!(created, Err(SaError::Refused(_))) {
            // Also after silence, since only the reply may have been lost.
            let _ = self.ask(&mc_member_record::leave(mgid, port), QUICK, |_| Ok(()));
        }
        created
    }
}

fn sa_error(error: MadError, sa: Lid) -> SaError {
    match error {
        MadError::TimedOut => SaError::Silent(sa),
        MadError::Status(MadStatus::BUSY) => SaError::Busy,
        MadError::Status(status) => SaError::Refused(status),
        MadError::Truncated => SaError::Truncated,
        MadError::Malformed(reason) => SaError::Malformed(reason),
        MadError::Io(error) => SaError::from_io(error),
    }
}

fn about(mgid: Gid, record: MemberRecord) -> Result<MemberRecord, SaError> {
    if record.group.mgid == mgid { Ok(record) } else { Err(SaError::Malformed("it is about another group")) }
}

#[cfg(test)]
mod tests;
