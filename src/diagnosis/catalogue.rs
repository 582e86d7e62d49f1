//! Every finding's code. docs/findings.md is generated from this table.

use serde::{Deserialize, Serialize};

use crate::report::{Severity, Verdict};

pub struct Entry {
    /// Stable, for programs to match on.
    pub name: &'static str,
    pub section: Section,
    /// The usual one. Where there is another, the meaning says when.
    pub severity: Severity,
    /// What the code makes of a run when its severity is `error`.
    pub verdict: Verdict,
    pub meaning: &'static str,
}

/// A section is `Name "title" verdict`, and a line is `Code "name" severity "meaning"`, with `=> verdict` after the
/// severity where that differs from its section's.
macro_rules! catalogue {
    ($($section:ident $title:literal $usual:ident {
        $($code:ident $name:literal $severity:ident $(=> $verdict:ident)? $meaning:literal)*
    })*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Section { $($section),* }

        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        pub enum Code { $($(#[serde(rename = $name)] $code,)*)* }

        impl Section {
            pub fn title(self) -> &'static str {
                match self { $(Self::$section => $title),* }
            }
        }

        impl Code {
            pub const ALL: &[Self] = &[$($(Self::$code,)*)*];

            pub fn entry(self) -> Entry {
                match self {
                    $($(Self::$code => Entry {
                        name: $name,
                        section: Section::$section,
                        severity: Severity::$severity,
                        verdict: [$(Verdict::$verdict,)? Verdict::$usual][0],
                        meaning: $meaning,
                    },)*)*
                }
            }
        }
    };
}

catalogue! {
    Host "The host and its port" Error {
        NoRdmaDevice "no_rdma_device" Error "The host has no RDMA device"
        UverbsNoAccess "uverbs_no_access" Error "This user may not open `/dev/infiniband/uverbs*`"
        RdmaCmUnavailable "rdma_cm_unavailable" Error "RDMA-CM's driver is not loaded, or its node is closed"
        NoRdmaPort "no_rdma_port" Error "`-b`, or the route to the group, leads to no RDMA port"
        PortDown "port_down" Error "The port has no link, or lost it during the run"
        NoIpAddress "no_ip_address" Error "No interface of the port is up with an address that can reach the group"
        SizeAboveMtu "size_above_mtu" Error "A message does not fit the port's MTU, or the group's"
        QueuesShrunk "queues_shrunk" Warning "The queues were cut to fit the memlock limit"
        MemlockTooLow "memlock_too_low" Error "Even the smallest queues do not fit the memlock limit"
        NoLoopbackUnsupported "no_loopback_unsupported" Error "The adapter cannot do what `-l` asks"
        AttachFailed "attach_failed" Error "The adapter takes no more groups, or no more QPs in one"
        DeviceRemoved "device_removed" Error "The driver was unloaded, or the adapter failed"
        DeviceFault "device_fault" Error "A verb or a completion failed"
        SystemError "system_error" Error "The system refused a resource, such as a file or a thread"
        Interrupted "interrupted" Error => Interrupted "SIGINT, SIGTERM or SIGHUP came"
    }
    Join "A refused join" Error {
        PortSlowerThanGroup "port_slower_than_group" Error
            "The group's rate is above the port's. Mend the link, or create the group with a lower `rate=`."
        PortMtuTooSmall "port_mtu_too_small" Error "The group's MTU is above the port's. Create it with a lower `mtu=`."
        PortOutsidePartition "port_outside_partition" Error "The port lacks the P_Key. Add its GUID to the partition."
        GroupParametersDiffer "group_parameters_differ" Error
            "The group exists with another P_Key, Q_Key, SL, MTU or rate. Use another group."
        NoBroadcastGroup "no_broadcast_group" Error "The partition has no IPoIB broadcast group. Add `ipoib` to it."
        IpoibNotJoined "ipoib_not_joined" Error "The interface is not in the IPoIB broadcast group. Bring it up."
        NoMlidLeft "no_mlid_left" Error "The switches' multicast tables are full. Remove unused groups."
        GroupGone "group_gone" Error "A group that the SA chose has lost its last member"
        SendOnlyUnsupported "send_only_unsupported" Error "The SM has no send-only full members"
        GroupNotSupported "group_not_supported" Error
            "On RoCE v2, an IPv6 group, an MGID, `-m 0.0.0.0` or a unicast address. Use an IPv4 group."
        MembershipReset "membership_reset" Error "The port or the SM changed during the join"
        JoinRefused "join_refused" Error "The join was refused for no visible reason, or the SA could not be asked why"
        JoinFailed "join_failed" Error "The join failed with an unexpected errno"
    }
    Sa "The SM and the SA" Error {
        NoSubnetManager "no_subnet_manager" Warning "No SM runs; see `sminfo`. An error when it stops the join."
        SaSilent "sa_silent" Warning "The SA does not answer; see the SM's log. An error when it stops the join."
        SaBusy "sa_busy" Warning "The SA is too busy to answer"
        SaRefused "sa_refused" Warning "The SA refused a query"
        SaReplyTruncated "sa_reply_truncated" Warning "A reply of several packets (RMPP) was cut short"
        SaReplyMalformed "sa_reply_malformed" Warning "A reply made no sense"
        SaKeyNeeded "sa_key_needed" Warning "Listing a group's members needs the SA's key"
        SaKeyWrong "sa_key_wrong" Warning "The SA refuses the key that was given"
        SaNotMember "sa_not_member" Warning "The SA does not list a port that has joined"
        SaNotApplicable "sa_not_applicable" Info "RoCE has no SA"
        UmadNoAccess "umad_no_access" Warning "This user has no [access to umad](infiniband.md#access-to-umad)"
        UmadUnavailable "umad_unavailable" Warning "The port has no umad device"
        GroupRateBelowPort "group_rate_below_port" Warning "The group holds its senders below the port's rate"
    }
    Peers "Peers" Fail {
        ReceiversNotHeard "receivers_not_heard" Error => NotReady
            "Too few receivers answered. Compare the MGID, port space, partition or VLAN, and `--session` on both ends."
        SenderNotHeard "sender_not_heard" Error => NotReady "No sender came in time. Compare the same settings."
        ProofNotConfirmed "proof_not_confirmed" Error => NotReady
            "Small probes pass and data-sized ones do not, as with a smaller MTU on the way"
        SenderNotReady "sender_not_ready" Error => NotReady "The sender gave up waiting for its receivers"
        SenderUnanswered "sender_unanswered" Warning "The group delivers, but unicast back to the sender is blocked"
        OtherSession "other_session" Info "A sender with another `--session` is in the group"
        VersionMismatch "version_mismatch" Warning "The hosts have releases with different wire formats"
        GroupInUse "group_in_use" Error => Error
            "The group is [someone else's](send-recv.md#other-programs-groups), and `--share-group` was not given"
        TooFewGroups "too_few_groups" Error => Error "A receiver has joined fewer `--groups` than the run uses"
        LocalReceiver "local_receiver" Warning "Both ends are on one port, so the receiver is not gated"
        LateReceiver "late_receiver" Warning "A receiver came after the blast had begun, and is not gated"
        UnexpectedReceiver "unexpected_receiver" Warning "A receiver is not named by `--expect`, and is not gated"
        ReceiversMissing "receivers_missing" Error "With `--allow-missing`, wanted receivers never became ready"
        ReceiverSilent "receiver_silent" Error "A receiver was killed, or lost its link"
        ReceiverLeft "receiver_left" Error "A receiver was stopped, or met an error"
        AccountMissing "account_missing" Error "A receiver did not give its account in time"
        SenderSilent "sender_silent" Error "The sender vanished, or never began a run that it had announced"
        SenderStopped "sender_stopped" Error "The sender was stopped by a signal or an error"
    }
    Gates "Gates and rates" Fail {
        MessagesLost "messages_lost" Error "A receiver lost more than `--max-loss`. In `mckey`, any that never came."
        LossAllowed "loss_allowed" Info "A receiver lost messages, within `--max-loss`"
        MessagesCorrupted "messages_corrupted" Error "Messages had a valid link checksum and the wrong contents"
        MessagesDisordered "messages_disordered" Warning "Messages came twice, or out of order"
        ForeignTraffic "foreign_traffic" Warning "Another program's packets came. None was counted as data."
        ReadyTooSlow "ready_too_slow" Error "Join-to-ready, or a trial's first delivery, exceeded `--max-ready`"
        JoinToReadyUnmeasured "join_to_ready_unmeasured" Info "No probe arrived ahead of the data"
        RateTooLow "rate_too_low" Error "A delivery ran below `--min-rate`"
        RateNotReached "rate_not_reached" Warning "The sender fell short of `--rate`. An error when it sent under 90% of what \
            `--rate` and `--duration` ask for."
        SenderPaused "sender_paused" Info "The sender stood still for 10 ms or more in all"
        MessagesUnsent "messages_unsent" Warning "Messages fell due during the sender's own outage, and count as lost. An error \
            when an unpaced `--duration` run stood still in outages for more than `--max-loss` allows."
        CreditsLost "credits_lost" Info "The blast was slowed by credits that never came, so its rate is too low"
        SlowReceiver "slow_receiver" Info "Names the receiver that [set the pace](send-recv.md#flow-control)"
        NoRatePasses "no_rate_passes" Error "`--find-rate` found no rate within `--max-loss`, or a loss that does not depend on the rate"
        TooFewMessages "too_few_messages" Error "`--find-rate` could not send enough messages to show a rate"
        LimitNotReached "limit_not_reached" Info "`--find-rate` lost nothing at the highest rate that it could try"
        EchoesMissing "echoes_missing" Warning "Some samples of `--latency` were not echoed"
        SaRequired "sa_required" Error => Error "`--require sa` or `--ready sa`, and the SA did not list every port"
        CcRequired "cc_required" Error => Error "`--require cc`, and a port's congestion control state was not read"
    }
    Evidence "Where loss points" Fail {
        LossInReceiverQueue "loss_in_receiver_queue" Warning
            "The receiver's `out_of_buffer` rose. Without that counter: its queue ran low, and may have overflowed."
        LossAtSwitchPort "loss_at_switch_port" Warning
            "Discards on the switch port that faces the receiver, or relay errors on the one that faces the sender"
        LossOnBadLink "loss_on_bad_link" Warning
            "Symbol, CRC or receive errors where the data enters a port, or a link that went down or recovered"
        LossByPartitionFilter "loss_by_partition_filter" Warning "Constraint errors"
        LossAtAdapter "loss_at_adapter" Warning "The sending or receiving adapter's own discards"
        LossWithCongestion "loss_with_congestion" Warning
            "ECN marks at the receiver, or congestion notifications at the sender"
        LossUnexplained "loss_unexplained" Info
            "No such counter rose. It names the ports that were read, and any counter that is stuck."
        BackPressure "back_pressure" Info "`port_xmit_wait` rose"
        CongestionLogged "congestion_logged" Info "The congestion log holds events"
        CongestionUnread "congestion_unread" Info "Part of a snapshot was denied, timed out or failed"
    }
    Outages "Outages" Error {
        Outage "outage" Warning "The run outlived [an outage](send-recv.md#long-runs-and-outages)"
        GroupNotForwarded "group_not_forwarded" Warning "The group stopped for a second or more while unicast went on"
        MembershipLost "membership_lost" Error "The SM reset the membership, and the run could not join again"
    }
    Tree "The path through the switches" Fail {
        SwitchNotForwarding "switch_not_forwarding" Warning "Names the first switch that does not forward the group"
        GroupForwarded "group_forwarded" Info "Every switch forwards to a member that did not answer"
        ReceiverNotMember "receiver_not_member" Warning "The SA does not list a receiver that was not heard"
        TraceTargetUnknown "trace_target_unknown" Info "The port of a receiver that was not heard is unknown"
        TraceNoRoute "trace_no_route" Warning "No unicast route leads to the receiver"
        TraceNotApplicable "trace_not_applicable" Info "Ethernet switches cannot be asked"
        SmpUnavailable "smp_unavailable" Warning "This user or this port, such as a virtual function, may send no SMPs"
        SmpUnanswered "smp_unanswered" Warning "A switch ignored an SMP, as with a wrong M_Key"
    }
    Mesh "`mesh`" Fail {
        FaultAtSender "fault_at_sender" Error "The failed pairs point at one rank's sending"
        FaultAtReceiver "fault_at_receiver" Error "They point at one rank's receiving"
        FaultAtLink "fault_at_link" Error "They point at one rank's sending and receiving"
        FaultAtLeaf "fault_at_leaf" Error "They point at one leaf switch. It needs the SA, so InfiniBand and umad."
        FaultsScattered "faults_scattered" Error "They have nothing in common"
        SlowLink "slow_link" Warning "A port's rate is below the median, or its pairs ran at under half the median in \
            blasts of 100 ms or more. An error when the failed pairs point at it."
        RanksNotHeard "ranks_not_heard" Error => NotReady "Ranks did not answer in time. The others are measured."
        RanksSilent "ranks_silent" Error "Ranks died. Their cells are null."
        RanksUnreachable "ranks_unreachable" Error "Ranks answered, but got no unicast from rank 0. Their cells are null."
        RanksSharePorts "ranks_share_ports" Warning
            "Some pairs never left their port. An error when all ranks are on one port, unless `--allow-local`."
        RankConflict "rank_conflict" Error => Error "Two processes claim one rank"
        RanksDisagree "ranks_disagree" Error => Error "A rank was started with other flags than rank 0"
        Rank0NotHeard "rank_0_not_heard" Error => NotReady "This rank never heard rank 0"
        Rank0Silent "rank_0_silent" Error "This rank stopped hearing rank 0"
    }
    Settle "`settle`" Fail {
        TrialsTimedOut "trials_timed_out" Error "Trials had not delivered after `--trial-timeout`"
        ReceiverGone "receiver_gone" Error "A receiver left or fell silent during the trials"
        ProbesLostLater "probes_lost_later" Warning "Probes were lost after the first had arrived"
        FlowAfterLeave "flow_after_leave" Warning "Traffic did not stop after a leave"
        TrafficWithoutTree "traffic_without_tree" Warning "`--order traffic` has only one receiver"
        SwitchesNotWatched "switches_not_watched" Info "`--no-switches` was given"
        TrialsServed "trials_served" Info "In a receiver's report: how many trials it took part in"
    }
    Doctor "`doctor`" Error {
        RdmaDriverMissing "rdma_driver_missing" Error "An adapter that may offer RDMA has no RDMA driver"
        UverbsMissing "uverbs_missing" Error "The kernel has a device, but `ib_uverbs` is not loaded"
        DeviceNodesMissing "device_nodes_missing" Error "`/dev/infiniband` has no uverbs node"
        ProviderMissing "provider_missing" Error "libibverbs has no provider for the device"
        MemlockLow "memlock_low" Warning "The memlock limit is under 8 MiB"
        MulticastUnsupported "multicast_unsupported" Error "The adapter attaches no QP to a group"
        RoceV1 "roce_v1" Warning "The port uses RoCE v1"
        NoLoopback "no_loopback" Error "The port's own messages to the group did not come back"
        StillAMember "still_a_member" Warning "The SA lists the port a second after it left"
        SeveralPorts "several_ports" Info "Several ports are ready, so a run needs `-b`"
        WrongUsage "wrong_usage" Error "The flags kept a check from being made"
    }
    Mckey "`mckey`" Fail {
        SendOnlyReceiver "send_only_receiver" Warning "`-o` was given without `-s`, so nothing can arrive"
        OtherSize "other_size" Warning "Counted messages were not of the size that `-S` gives"
        BlastCutShort "blast_cut_short" Info "How many messages had left when the sender stopped"
    }
}
