//! Groups that are not ours to send to.

use super::{Code, Finding};
use crate::{
    model::{Gid, GroupName, Port},
    report::units::{names, plural},
};

const CHOOSE_ANOTHER: &str = "Choose another group, or send to this one regardless with --share-group.";

pub fn group_in_use(listener: &Port, packets: u64) -> Finding {
    let message = format!("{listener} has heard another program in this group ({})", plural(packets, "packet"));
    Code::GroupInUse.finding(message, format!("It may be someone's live feed. {CHOOSE_ANOTHER}"))
}

pub fn well_known(group: GroupName) -> Finding {
    Code::GroupInUse
        .finding(format!("{group} is a well-known group, which the hosts' own network stacks use"), CHOOSE_ANOTHER)
}

pub fn more_members_than_wanted(members: &[Gid], wanted: usize) -> Finding {
    let listed = plural(members.len() as u64, "other port");
    let message = format!("the SA lists {listed} in this group, and this run wants {wanted}: {}", names(members));
    Code::GroupInUse.finding(
        message,
        format!("If all are yours, ask for all of them with --receivers or --expect. {CHOOSE_ANOTHER}"),
    )
}

pub fn other_members(members: &[Gid]) -> Finding {
    let message = format!("the SA lists members of this group that are no part of this run: {}", names(members));
    Code::GroupInUse.finding(message, format!("They may be someone's subscribers. {CHOOSE_ANOTHER}"))
}

pub fn sender_found_group_in_use(sender: &Port) -> Finding {
    let advice = "Choose another group with -m, or give the sender --share-group.";
    Code::GroupInUse.finding(format!("{sender} stopped, because another program is using the group"), advice)
}

pub fn no_fresh_group() -> Finding {
    let message = "every group of the trials' range is in use, or already exists on this subnet";
    Code::GroupInUse.finding(message, "Choose another range with --first-group.")
}
