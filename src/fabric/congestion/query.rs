//! Whole congestion control attributes from any node, asked for as `ibccquery` asks.

use crate::{
    fabric::Keys,
    mad::{
        Client, Mad, MadAddress, MadError, Patience,
        congestion::{self as cc, Attribute, Entries, Field},
        node_record::{self, NodeRecord},
        path_record::{self, PathRecord},
        sa::{self, Record},
        smp::{self, NodeInfo, SmpRoute},
    },
    model::{Guid, Lid, congestion::ReadStatus},
};

#[derive(Clone, Copy, Debug)]
pub enum Target {
    Lid(Lid),
    Guid(Guid),
}

#[derive(Debug, thiserror::Error)]
pub enum QueryError {
    #[error(transparent)]
    Exchange(#[from] MadError),
    #[error("the node's type and ports could not be read: {0}")]
    NodeInfo(MadError),
    #[error("the SA gave no path to it: {0}")]
    NoPath(MadError),
    #[error("no subnet manager has configured the local port")]
    NoSubnetManager,
    #[error("the node is not a switch")]
    NotASwitch,
    #[error("the switch has only {0} ports")]
    NoSuchPort(u8),
    #[error("the log's type is {0}, which is neither a switch's nor an adapter's")]
    LogType(u64),
}

impl QueryError {
    pub fn outcome(&self) -> ReadStatus {
        match self {
            Self::Exchange(error) => error.into(),
            _ => ReadStatus::Failed,
        }
    }
}

/// An attribute with all of its blocks.
pub struct Dump {
    pub attribute: Attribute,
    /// The LID that `ibccquery` names: after a redirect, mostly the new one.
    pub lid: Lid,
    pub fields: &'static [Field],
    /// The first block, which `fields` describes.
    pub data: Vec<u8>,
    pub entry_fields: &'static [Field],
    /// Each entry's port, service level or index, and its bytes.
    pub entries: Vec<(usize, Vec<u8>)>,
}

impl Dump {
    fn add(&mut self, layout: &Entries, block: &[u8], number: usize) {
        self.entry_fields = layout.fields;
        self.entries.push((number, layout.get(block, number % layout.indices().len()).to_vec()));
    }
}

pub struct Access {
    pub keys: Keys,
    pub patience: Patience,
    /// In place of the port's own SM.
    pub sm_lid: Option<Lid>,
    /// In place of the default partition's index.
    pub pkey_index: Option<u16>,
}

pub struct CcNode {
    client: Client,
    access: Access,
    sa: Option<MadAddress>,
    /// The node's own LID, which a redirect of `address` leaves alone.
    lid: Lid,
    address: MadAddress,
    info: Option<NodeInfo>,
}

impl CcNode {
    pub fn find(client: Client, target: Target, access: Access) -> Result<Self, QueryError> {
        let state = client.state().map_err(MadError::Io)?;
        let in_partition =
            |address: MadAddress| MadAddress { pkey_index: access.pkey_index.unwrap_or(address.pkey_index), ..address };
        let sa = access.sm_lid.map(|lid| state.services_at(lid)).or(sa::address(&state, false)).map(in_partition);
        let address = in_partition(state.services_at(state.lid));
        let mut node = Self { client, access, sa, lid: state.lid, address, info: None };
        let path = match target {
            Target::Lid(dlid) => PathRecord { dlid, sl: 0 },
            Target::Guid(_) if node.sa.is_none() => return Err(QueryError::NoSubnetManager),
            Target::Guid(guid) => {
                node.ask_sa(&path_record::between(state.gid, state.gid_of(guid.0))).map_err(QueryError::NoPath)?
            }
        };
        (node.lid, node.address.lid, node.address.sl) = (path.dlid, path.dlid, path.sl);
        Ok(node)
    }

    pub fn lid(&self) -> Lid {
        self.lid
    }

    /// Asks the node itself. Where SMPs are forbidden or ignored, the SA's copy serves as well.
    pub fn info(&mut self) -> Result<NodeInfo, QueryError> {
        if let Some(info) = self.info {
            return Ok(info);
        }
        let Access { keys, patience, .. } = &self.access;
        let info = match smp::get(&mut self.client, SmpRoute::Lid(self.lid), (smp::NODE_INFO, 0), keys.m, *patience) {
            Ok(data) => NodeInfo::decode(&data),
            Err(error) => {
                self.ask_sa::<NodeRecord>(&node_record::by_lid(self.lid)).or(Err(QueryError::NodeInfo(error)))?.info
            }
        };
        Ok(*self.info.insert(info))
    }

    /// `port` picks one of a switch's port settings; without it, all are read.
    pub fn dump(&mut self, attribute: Attribute, port: Option<u8>) -> Result<Dump, QueryError> {
        let mut dump =
            Dump { attribute, lid: self.lid, fields: &[], data: Vec::new(), entry_fields: &[], entries: Vec::new() };
        if attribute == Attribute::SwitchPortCongestionSetting {
            self.add_ports(&mut dump, port)?;
            return Ok(dump);
        }
        let data = self.block(attribute, 0, &[])?;
        dump.lid = self.address.lid;
        dump.fields = match attribute {
            Attribute::ClassPortInfo => cc::CLASS_PORT_INFO,
            Attribute::CongestionInfo => cc::INFO,
            Attribute::CongestionKeyInfo => cc::KEY_INFO,
            Attribute::SwitchCongestionSetting => cc::SWITCH_SETTING,
            Attribute::SwitchPortCongestionSetting => &[],
            Attribute::Timestamp => cc::TIMESTAMP,
            Attribute::CongestionLog => {
                let log = cc::log_layout(&data).ok_or(QueryError::LogType(cc::LOG_TYPE.number(&data)))?;
                let is_used = |&index: &usize| log.entries.get(&data, index).iter().any(|&byte| byte != 0);
                log.entries.indices().filter(is_used).for_each(|index| dump.add(&log.entries, &data, index));
                log.fields
            }
            Attribute::CaCongestionSetting => {
                cc::CA_SERVICE_LEVELS.indices().for_each(|sl| dump.add(&cc::CA_SERVICE_LEVELS, &data, sl));
                cc::CA_SETTING
            }
            Attribute::CongestionControlTable => {
                self.add_table(&mut dump, data.clone())?;
                &[cc::TABLE_LIMIT]
            }
        };
        Ok(Dump { data, ..dump })
    }

    fn add_ports(&mut self, dump: &mut Dump, only: Option<u8>) -> Result<(), QueryError> {
        let info = self.info()?;
        let ports = match only {
            _ if !info.is_switch => return Err(QueryError::NotASwitch),
            Some(port) if port > info.ports => return Err(QueryError::NoSuchPort(info.ports)),
            Some(port) => port..=port,
            None => 0..=info.ports,
        };
        let mut block = Vec::new();
        for port in ports.map(usize::from) {
            if block.is_empty() || port % cc::PORTS_PER_BLOCK == 0 {
                block = self.block(dump.attribute, port / cc::PORTS_PER_BLOCK, &[])?;
            }
            dump.add(&cc::SWITCH_PORTS, &block, port);
        }
        Ok(())
    }

    fn add_table(&mut self, dump: &mut Dump, mut block: Vec<u8>) -> Result<(), QueryError> {
        for index in 0..=cc::TABLE_LIMIT.number(&block) as usize {
            if index > 0 && index % cc::TABLE_ENTRIES_PER_BLOCK == 0 {
                // ibccquery's Get carries the previous block. Doing the same sends nodes nothing that it does not.
                block = self.block(dump.attribute, index / cc::TABLE_ENTRIES_PER_BLOCK, &block)?;
            }
            dump.add(&cc::TABLE_ENTRIES, &block, index);
        }
        Ok(())
    }

    fn block(&mut self, attribute: Attribute, block: usize, payload: &[u8]) -> Result<Vec<u8>, MadError> {
        let request = attribute.request(block, self.access.keys.cc).with(Mad::DATA, payload);
        Ok(attribute.data(&self.client.ask(&mut self.address, &request, self.access.patience)?).to_vec())
    }

    fn ask_sa<R: Record>(&mut self, request: &Mad) -> Result<R, MadError> {
        let sa = self.sa.as_mut().ok_or(MadError::TimedOut)?;
        sa::record(&self.client.ask(sa, request, self.access.patience)?)
    }
}
