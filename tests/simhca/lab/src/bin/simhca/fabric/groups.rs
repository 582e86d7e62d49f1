//! Memberships, kept as the kernel keeps them (core/multicast.c): one at the SA for each port,
//! MGID and join state, shared by the port's users, with one request at a time for each group.

use super::Fabric;
use super::relay::Asker;
use simhca::mad::{self, MemberRecord, component};
use simhca::message::{Join, Notice, OutgoingMad};
use simhca::topology::port_gid;
use std::collections::{BTreeMap, VecDeque};
use std::net::Ipv6Addr;
use std::sync::atomic::Ordering::SeqCst;

#[derive(Clone, Copy, PartialEq)]
pub enum Owner {
    Program { client: u32, token: u64 },
    Ipoib { pkey: u16 },
}

#[derive(Clone, Copy)]
pub struct Member {
    pub owner: Owner,
    pub wanted: MemberRecord,
    pub components: u64,
}

#[derive(Clone, Copy)]
enum Asked {
    Join(Owner),
    Leave,
}

#[derive(Default)]
struct Group {
    /// As the SA last gave it. The join state is what this port holds.
    record: MemberRecord,
    members: Vec<Member>,
    waiting: VecDeque<Member>,
    asked: Option<Asked>,
}

/// One port's groups, by a number that is unique in the lab.
#[derive(Default)]
pub struct Groups {
    all: BTreeMap<u64, Group>,
    created: u32,
}

impl Member {
    /// Whether it can share a membership that the port already holds.
    fn accepts(&self, held: &MemberRecord) -> bool {
        let wanted = &self.wanted;
        let basics = |record: &MemberRecord| (record.qkey, record.traffic_class, record.sl_flow_hop >> 8);
        let limits = |record: &MemberRecord| (record.mtu & 0x3f, record.rate & 0x3f, record.sl_flow_hop as u8);
        wanted.pkey == held.pkey
            && (self.components == component::JOIN || basics(wanted) == basics(held))
            && (self.components & component::IPOIB == 0 || limits(wanted) == limits(held))
    }
}

impl Fabric {
    fn groups(&mut self, host: usize) -> &mut Groups {
        &mut self.port(host).groups
    }

    /// RDMA-CM's join, which starts from the broadcast group's record (core/cma.c).
    pub fn join(&mut self, host: usize, client: u32, join: &Join) {
        let &Join { token, mgid, pkey, qkey, join_state, ipoib_port_space } = join;
        let Some(broadcast) = self.port(host).broadcast(pkey) else {
            return self.tell(client, Notice::Membership { token, outcome: Err(libc::EADDRNOTAVAIL) });
        };
        let wanted = MemberRecord { mgid, port_gid: port_gid(host), qkey, pkey, join_state, ..broadcast };
        let components = component::CREATE | if ipoib_port_space { component::IPOIB } else { 0 };
        self.add_member(host, Member { owner: Owner::Program { client, token }, wanted, components });
    }

    pub fn add_member(&mut self, host: usize, member: Member) {
        let groups = self.groups(host);
        let mgid = member.wanted.mgid;
        // Each join of the zero MGID makes a group of its own.
        let known = groups.all.iter().find(|(_, group)| group.record.mgid == mgid && mgid != [0; 16]);
        let number = known.map(|(&number, _)| number).unwrap_or_else(|| {
            groups.created += 1;
            (host as u64) << 32 | u64::from(groups.created)
        });
        let group = groups.all.entry(number).or_default();
        group.record.mgid = mgid;
        group.waiting.push_back(member);
        self.advance(host, number);
    }

    pub fn leave(&mut self, host: usize, leaves: impl Fn(&Member) -> bool) {
        let mut changed = Vec::new();
        for (&number, group) in &mut self.groups(host).all {
            if group.members.iter().chain(&group.waiting).any(&leaves) {
                group.members.retain(|member| !leaves(member));
                group.waiting.retain(|member| !leaves(member));
                changed.push(number);
            }
        }
        changed.into_iter().for_each(|number| self.advance(host, number));
    }

    /// Forgets the memberships of the partitions that `lost` picks, and tells their users.
    pub fn reset_groups(&mut self, host: usize, lost: impl Fn(u16) -> bool) {
        let mut members = Vec::new();
        for group in self.groups(host).all.values_mut().filter(|group| lost(group.record.pkey)) {
            members.append(&mut group.members);
            group.record.join_state = 0;
        }
        self.groups(host).all.retain(|_, group| group.asked.is_some() || group.record.join_state != 0);
        members.iter().for_each(|member| self.report(host, member, Err(libc::ENETRESET)));
    }

    /// Serves waiting members, or else gives up unused join states, until the SA must be asked.
    fn advance(&mut self, host: usize, number: u64) {
        while let Some(group) = self.groups(host).all.get_mut(&number).filter(|group| group.asked.is_none()) {
            let held = group.record;
            let Some(&member) = group.waiting.front() else {
                let used = group.members.iter().fold(0, |states, member| states | member.wanted.join_state);
                let unused = held.join_state & !used;
                if unused != 0 {
                    group.record.join_state &= used;
                    group.asked = Some(Asked::Leave);
                    let request = MemberRecord { join_state: unused, ..held }.request(mad::DELETE, component::LEAVE);
                    self.ask_sa(host, number, request);
                } else if used == 0 {
                    self.groups(host).all.remove(&number);
                }
                return;
            };
            if held.join_state & member.wanted.join_state == 0 {
                group.asked = Some(Asked::Join(member.owner));
                return self.ask_sa(host, number, member.wanted.request(mad::SET, member.components));
            }
            group.waiting.pop_front();
            let accepted = member.accepts(&held);
            group.members.extend(accepted.then_some(member));
            self.report(host, &member, if accepted { Ok(held) } else { Err(libc::EINVAL) });
        }
    }

    fn ask_sa(&mut self, host: usize, number: u64, request: Vec<u8>) {
        let port = &self.subnet.hosts[host];
        let request =
            OutgoingMad::to_sa(port.sm_lid.load(SeqCst), port.pkey_index(0xffff).unwrap_or(0) as u16, request);
        self.send_mad(host, Asker::Group(number), request);
    }

    pub fn sa_answered(&mut self, host: usize, number: u64, reply: Option<&[u8]>) {
        let Some(group) = self.groups(host).all.get_mut(&number) else { return };
        if let Some(Asked::Join(owner)) = group.asked.take() {
            // The kernel loses the SA's own status.
            let outcome =
                reply.ok_or(libc::ETIMEDOUT).and_then(|mad| MemberRecord::from_reply(mad).ok_or(libc::EINVAL));
            // The member may have left meanwhile.
            let member = group.waiting.front().copied().filter(|member| member.owner == owner);
            if let Ok(record) = outcome {
                group.record = record;
                group.members.extend(member);
            }
            if let Some(member) = member {
                group.waiting.pop_front();
                self.report(host, &member, outcome);
            }
        }
        self.advance(host, number);
    }

    fn report(&mut self, host: usize, member: &Member, outcome: Result<MemberRecord, i32>) {
        match (member.owner, outcome) {
            (Owner::Ipoib { pkey }, _) => self.broadcast_changed(host, pkey, outcome),
            // Linux 6.12 delivers no event when the group has another Q_Key.
            (_, Ok(record)) if record.qkey != member.wanted.qkey => {}
            (Owner::Program { client, token }, _) => {
                if let Ok(MemberRecord { mgid, mlid, .. }) = outcome {
                    let name = self.subnet.topology().host_name(host);
                    self.journal.note(format_args!("joined {name} {mlid:#x} {}", Ipv6Addr::from(mgid)));
                }
                self.tell(client, Notice::Membership { token, outcome });
            }
        }
    }
}
