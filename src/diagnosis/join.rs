//! Why a join failed. On InfiniBand the kernel reports every refusal as EINVAL and drops the SA's own status, so the
//! reason is worked out from the port and from what the SA says of the group.

use std::{io, net::IpAddr};

use super::{Code, Finding, sa::SaError};
use crate::model::{Gid, GroupName, GroupRecord, Lid, LocalPort, MadStatus, PKey, PortSpace, QKey};

/// The kernel's internal ENOTSUPP, which has no name in libc.
const NOT_SUPPORTED: i32 = 524;
/// The Q_Key of RDMA-CM's UDP port space.
const UDP_QKEY: QKey = QKey(0x0123_4567);
const FULL_MEMBER: u16 = 0x8000;
/// The signatures in an MGID's second 16 bits.
const IPOIB_V4: u16 = 0x401b;
const IPOIB_V6: u16 = 0x601b;
const UDP_V4: u16 = 0x4001;
const UDP_V6: u16 = 0x6001;
const SA_ASSIGNED: u16 = 0xa01b;

#[derive(Clone, Copy, Debug)]
pub struct JoinRequest {
    pub group: GroupName,
    pub port_space: PortSpace,
    pub send_only: bool,
}

impl JoinRequest {
    /// The MGID that the kernel asks for (`cma_set_mgid`), in the usual link-local scope. `None` lets the SA choose.
    pub fn mgid(&self, pkey: PKey) -> Option<Gid> {
        let udp = self.port_space == PortSpace::Udp;
        let mgid = match self.group {
            GroupName::Mgid(mgid) => mgid,
            GroupName::Address(IpAddr::V6(v6)) if v6.to_bits() >> 96 & 0xfff0_ffff == 0xff10_a01b => Gid(v6),
            GroupName::Address(IpAddr::V6(v6)) if !v6.is_unspecified() => {
                mapped(if udp { UDP_V6 } else { IPOIB_V6 }, pkey, v6.to_bits() & ((1 << 80) - 1))
            }
            GroupName::Address(IpAddr::V4(v4)) if !v4.is_unspecified() => {
                mapped(if udp { UDP_V4 } else { IPOIB_V4 }, pkey, (v4.to_bits() & 0x0fff_ffff).into())
            }
            _ => return None,
        };
        Some(mgid).filter(|mgid| !mgid.0.is_unspecified())
    }
}

fn mapped(signature: u16, pkey: PKey, low_bits: u128) -> Gid {
    let prefix = 0xff12 << 32 | u128::from(signature) << 16 | u128::from(pkey.0 | FULL_MEMBER);
    (prefix << 80 | low_bits).to_be_bytes().into()
}

pub fn broadcast_mgid(pkey: PKey) -> Gid {
    mapped(IPOIB_V4, pkey, 0xffff_ffff)
}

/// The questions that tell one refusal from another. They are asked only as needed, since the last changes the SA.
pub trait AskSa {
    fn group(&mut self, mgid: Gid) -> Result<Option<GroupRecord>, SaError>;
    fn takes_send_only_members(&mut self) -> Result<bool, SaError>;
    fn try_creating_a_group(&mut self, pkey: PKey) -> Result<(), SaError>;
}

/// The partition in an MGID that was mapped from an IP address.
fn partition_named_in(mgid: Gid) -> Option<PKey> {
    let [_, signature, pkey, ..] = mgid.0.segments();
    ([IPOIB_V4, IPOIB_V6, UDP_V4, UDP_V6].contains(&signature) && pkey & !FULL_MEMBER != 0).then_some(PKey(pkey))
}

fn gigabits(bits_per_s: u64) -> String {
    format!("{} Gb/s", bits_per_s as f64 / 1e9)
}

pub fn outside_partition(local: &LocalPort, pkey: PKey, table: &[PKey]) -> Finding {
    let held: Vec<_> = table.iter().filter(|key| key.0 & !FULL_MEMBER != 0).map(PKey::to_string).collect();
    Code::PortOutsidePartition.finding(
        format!("{} is not in the group's partition {pkey}; its P_Keys are: {}", local.port, held.join(", ")),
        format!(
            "Add port GUID {} to that partition in the subnet manager's partitions file, or bind (-b) to the IPoIB \
             interface of a partition that the port is in.",
            local.port.gid.guid()
        ),
    )
}

pub struct FailedJoin<'a> {
    pub local: &'a LocalPort,
    pub request: JoinRequest,
    /// Positive, from the call or from its MULTICAST_ERROR event.
    pub errno: i32,
}

impl FailedJoin<'_> {
    pub fn on_roce(&self) -> Finding {
        let (group, use_ipv4) = (self.request.group, "Use an IPv4 group, such as -m 239.255.77.77.");
        if group.is_wildcard() {
            Code::GroupNotSupported.finding("only InfiniBand's SA can choose a group, and this port is RoCE", use_ipv4)
        } else if self.errno == NOT_SUPPORTED {
            let message = format!("Linux joins only IPv4 groups on RoCE v2, not the IPv6 group or MGID {group}");
            Code::GroupNotSupported.finding(message, use_ipv4)
        } else {
            let (interface, error) = (&self.local.port.interface, io::Error::from_raw_os_error(self.errno));
            let advice = "Check that the interface is up and has an IPv4 address, and run `mcast-probe doctor`.";
            Code::JoinRefused.finding(format!("the kernel refused to join {group} on {interface}: {error}"), advice)
        }
    }

    /// The partitions that the port must be in.
    pub fn partitions(&self) -> impl Iterator<Item = PKey> {
        [self.local.pkey].into_iter().chain(self.request.mgid(self.local.pkey).and_then(partition_named_in))
    }

    /// On InfiniBand, for a port that has an SM and is in those partitions.
    pub fn explain(&self, sa: &mut impl AskSa) -> Result<Finding, SaError> {
        let broadcast = sa.group(broadcast_mgid(self.local.pkey))?;
        match self.errno {
            libc::EADDRNOTAVAIL => Ok(self.without_ipoib(broadcast)),
            libc::EINVAL => self.refusal(sa, broadcast),
            libc::ETIMEDOUT => Ok(Code::SaSilent.finding(
                "the SA did not answer the join, although it answers now",
                "Try again. If it recurs, the subnet manager is overloaded or management packets are being lost: read \
                 its log.",
            )),
            _ => Ok(self.other_failure()),
        }
    }

    fn refusal(&self, sa: &mut impl AskSa, broadcast: Option<GroupRecord>) -> Result<Finding, SaError> {
        let mgid = self.request.mgid(self.local.pkey);
        let group = mgid.map(|mgid| sa.group(mgid)).transpose()?.flatten();
        // A new group in the IPoIB port space takes the broadcast group's MTU and rate.
        let model = group.or(broadcast.filter(|_| self.request.port_space == PortSpace::Ipoib));
        if let Some(finding) = model.and_then(|model| self.beyond_port(&model)) {
            return Ok(finding);
        }
        if let Some(finding) = group.and_then(|group| self.mismatch(&group, broadcast)) {
            return Ok(finding);
        }
        if self.request.send_only && !sa.takes_send_only_members()? {
            return Ok(Code::SendOnlyUnsupported.finding(
                "the subnet manager does not support send-only full members",
                "Leave out --send-only, or upgrade the subnet manager.",
            ));
        }
        if group.is_none()
            && let Some(finding) = self.cannot_create(sa, mgid)?
        {
            return Ok(finding);
        }
        Ok(Code::JoinRefused.finding(
            "the SA refused the join, although the port meets all that it can see of the group",
            "The group may exist in a partition that this port is not in, which hides it; another process on this \
             port may have joined it with other parameters; or the SA was busy. The subnet manager's log gives the \
             reason (OpenSM: ERR 1Bxx).",
        ))
    }

    fn cannot_create(&self, sa: &mut impl AskSa, mgid: Option<Gid>) -> Result<Option<Finding>, SaError> {
        if let Some(mgid) = mgid.filter(|mgid| mgid.0.segments()[..2] == [0xff12, SA_ASSIGNED]) {
            return Ok(Some(Code::GroupGone.finding(
                format!("group {mgid} does not exist, and only the SA may create an MGID that starts ff12:a01b"),
                "Such a group lasts only while it has a member. Start the side that uses -m 0.0.0.0 first, and give \
                 this side the MGID that it prints.",
            )));
        }
        match sa.try_creating_a_group(self.local.pkey) {
            Err(SaError::Refused(MadStatus::SA_NO_RESOURCES)) => Ok(Some(Code::NoMlidLeft.finding(
                "the SA cannot create a group: every multicast LID that the switches can hold is in use",
                "List the groups with `saquery -g` and end those not needed, or use one that exists. IPv6 takes a \
                 group for each host, unless OpenSM has `consolidate_ipv6_snm_req TRUE`.",
            ))),
            Ok(()) | Err(SaError::Refused(_)) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// The SA admits only ports that can carry a group's MTU and rate.
    fn beyond_port(&self, group: &GroupRecord) -> Option<Finding> {
        let (port, mgid) = (&self.local.port, group.mgid);
        let remedy = |setting: &str| {
            format!(
                "A group takes the {setting} of the port that creates it, or the one in the subnet manager's \
                 partitions file. Start this host first on a new group (-m), or lower `{}=` in that file.",
                setting.to_lowercase()
            )
        };
        let (have, need) = (self.local.mtu_bytes, group.mtu_bytes);
        if have < need {
            let message = format!("group {mgid} has an MTU of {need} bytes, but {port} carries only {have}");
            return Some(Code::PortMtuTooSmall.finding(message, remedy("MTU")));
        }
        let (have, need) = self.local.rate_bits_per_s.zip(group.rate_bits_per_s).filter(|(have, need)| have < need)?;
        Some(Code::PortSlowerThanGroup.finding(
            format!("group {mgid} runs at {}, but {port} runs at only {}", gigabits(need), gigabits(have)),
            format!("Check with `ibstat` that the link came up at its full width and speed. {}", remedy("rate")),
        ))
    }

    /// The kernel's request names these, and the SA refuses it unless they equal the group's.
    fn mismatch(&self, group: &GroupRecord, broadcast: Option<GroupRecord>) -> Option<Finding> {
        let ipoib = broadcast.filter(|_| self.request.port_space == PortSpace::Ipoib);
        let qkey = if self.request.port_space == PortSpace::Udp { Some(UDP_QKEY) } else { ipoib.map(|b| b.qkey) };
        let partition = |pkey: PKey| PKey(pkey.0 | FULL_MEMBER).to_string();
        let fields = [
            ("P_Key", Some(partition(group.pkey)), Some(partition(self.local.pkey))),
            ("Q_Key", Some(group.qkey.to_string()), qkey.map(|qkey| qkey.to_string())),
            ("SL", Some(group.sl.to_string()), broadcast.map(|broadcast| broadcast.sl.to_string())),
            ("MTU", Some(format!("{} bytes", group.mtu_bytes)), ipoib.map(|b| format!("{} bytes", b.mtu_bytes))),
            ("rate", group.rate_bits_per_s.map(gigabits), ipoib.and_then(|b| b.rate_bits_per_s).map(gigabits)),
        ];
        let differences: Vec<_> = fields
            .into_iter()
            .filter_map(|(name, has, asked)| Some((name, has?, asked?)))
            .filter(|(_, has, asked)| has != asked)
            .map(|(name, has, asked)| format!("{name} {has} where this join asks for {asked}"))
            .collect();
        (!differences.is_empty()).then(|| {
            Code::GroupParametersDiffer.finding(
                format!("group {} exists with {}", group.mgid, differences.join(", and ")),
                "Use the port space (-p) and the partition's interface (-b) of the group's other members, or another \
                 group (-m).",
            )
        })
    }

    /// Every join starts from the kernel's copy of the IPoIB broadcast group.
    fn without_ipoib(&self, broadcast: Option<GroupRecord>) -> Finding {
        let (pkey, mgid, interface) = (self.local.pkey, broadcast_mgid(self.local.pkey), &self.local.port.interface);
        match broadcast.map(|broadcast| self.beyond_port(&broadcast)) {
            None => Code::NoBroadcastGroup.finding(
                format!("partition {pkey} has no IPoIB broadcast group ({mgid}), which every join starts from"),
                "Add the `ipoib` flag to the partition in the subnet manager's partitions file, and reload it.",
            ),
            Some(Some(unfit)) => unfit.code.finding(
                format!("IPoIB cannot join its broadcast group: {}", unfit.message),
                "Check the link with `ibstat`, or lower the partition's `mtu=` and `rate=` in the subnet manager's \
                 partitions file.",
            ),
            Some(None) => Code::IpoibNotJoined.finding(
                format!("{interface} has not joined the IPoIB broadcast group, which every join starts from"),
                format!("Run `ip link set {interface} up`, wait for its carrier, and see `dmesg` if none comes."),
            ),
        }
    }

    /// What the errno alone allows, when the SA cannot be asked.
    pub fn guess(&self, why: &SaError) -> Finding {
        let unchecked = format!("The cause could not be narrowed down: {why}. {}", why.finding().advice);
        match self.errno {
            libc::EINVAL => Code::JoinRefused.finding(
                "the SA refused the join. The likely causes: this port is slower than the group; its MTU is smaller \
                 than the group's; the group is in another partition or has another Q_Key; no multicast LID is left",
                format!("Compare `ibstat` with `saquery -g`, or read the subnet manager's log. {unchecked}"),
            ),
            libc::EADDRNOTAVAIL => Code::IpoibNotJoined.finding(
                format!(
                    "{} has not joined the IPoIB broadcast group, which every join starts from. The likely causes: \
                     the interface is down; the partition has no broadcast group; this port is slower than that \
                     group, or has a smaller MTU",
                    self.local.port.interface
                ),
                format!("See `ip link` and `dmesg`. {unchecked}"),
            ),
            libc::ETIMEDOUT => SaError::Silent(self.local.sm_lid.unwrap_or(Lid(0))).finding(),
            _ => self.other_failure(),
        }
    }

    fn other_failure(&self) -> Finding {
        match self.errno {
            libc::EAGAIN => Finding {
                message: "the kernel has no address for the subnet manager at the moment".into(),
                ..SaError::NoSubnetManager.finding()
            },
            libc::ENETRESET => Code::MembershipReset.finding(
                "the membership was reset: the port went down, its LID or P_Keys changed, or an SM took over",
                "Try again once `ibstat` shows the port active.",
            ),
            errno => Code::JoinFailed.finding(
                format!("the join failed: {}", io::Error::from_raw_os_error(errno)),
                "Run `mcast-probe doctor`, and see `dmesg`.",
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn maps_addresses_to_mgids_as_the_kernel_does() {
        for (address, port_space, mgid) in [
            ("239.1.2.3", PortSpace::Udp, Some("ff12:4001:8001::f01:203")),
            ("239.1.2.3", PortSpace::Ipoib, Some("ff12:401b:8001::f01:203")),
            ("ff05:1:2:3:4:5:6:7", PortSpace::Udp, Some("ff12:6001:8001:3:4:5:6:7")),
            ("ff02::1", PortSpace::Ipoib, Some("ff12:601b:8001::1")),
            ("ff12:a01b:fe80::9", PortSpace::Udp, Some("ff12:a01b:fe80::9")),
            ("0.0.0.0", PortSpace::Udp, None),
        ] {
            let request =
                JoinRequest { group: GroupName::Address(address.parse().unwrap()), port_space, send_only: false };
            assert_eq!(request.mgid(PKey(1)).map(|mgid| mgid.to_string()).as_deref(), mgid);
        }
    }
}
