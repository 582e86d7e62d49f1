//! The followers that a leader has heard, and whether they are the ones that it wants.

use std::{collections::HashMap, net::IpAddr, time::Duration};

use crate::{
    model::{Peer, Port, Standing},
    protocol::{
        MAX_RECEIVERS,
        account::Account,
        message::{BlastState, Cue, Identity, MemberId, Progress, Stage, Status, Totals, credit_id},
    },
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Wanted {
    Any(usize),
    /// Host names or IP addresses. A host that is named twice must run two receivers.
    Hosts(Vec<String>),
    /// Each rank of a mesh.
    Ranks(usize),
}

impl Wanted {
    pub fn count(&self) -> usize {
        match self {
            Self::Any(count) | Self::Ranks(count) => *count,
            Self::Hosts(hosts) => hosts.len(),
        }
    }
}

/// A short name matches a qualified one, but two qualified names must be equal.
fn is_host(name: &str, port: &Port) -> bool {
    if let Ok(address) = name.parse::<IpAddr>() {
        return address == port.address;
    }
    let shortens_to =
        |long: &str, short: &str| long.split('.').next().is_some_and(|first| first.eq_ignore_ascii_case(short));
    name.eq_ignore_ascii_case(&port.host) || shortens_to(name, &port.host) || shortens_to(&port.host, name)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Departure {
    Silent,
    /// It said goodbye before giving its account.
    Left,
    /// It answered, but its account never arrived whole.
    NoAccount,
    /// Its statuses came, but nothing that the leader sent to it alone arrived.
    NoUnicast,
}

pub struct Member {
    pub id: MemberId,
    pub identity: Identity,
    pub address: Peer,
    pub standing: Standing,
    pub first_heard: Duration,
    /// It has done the present stage, or has no part in it.
    pub done: bool,
    pub has_terms: bool,
    /// What it sent, once its turn is over.
    pub totals: Option<Totals>,
    pub departure: Option<Departure>,
    pub progress: Progress,
    pub account: Option<Vec<u8>>,
    pub(super) last_heard: Duration,
    pub(super) queue_depth: u32,
    pub(super) is_busy: bool,
    /// Whether the leader's own source waits for it.
    pub(super) is_in_window: bool,
    pub(super) serial: u32,
    pub(super) collecting: bool,
    pub(super) said_bye: bool,
    /// The places that it can fill.
    places: Vec<usize>,
}

impl Member {
    pub fn is_present(&self) -> bool {
        self.departure.is_none()
    }

    /// Whether the run waits for it.
    pub fn is_gated(&self) -> bool {
        self.is_present() && self.standing == Standing::Gated
    }

    pub(super) fn is_waited_for(&self) -> bool {
        self.is_gated() || self.is_present() && self.is_busy
    }

    /// What it is told. One that is not wanted waits for another sender, even if it is on this one's port.
    pub(super) fn standing_to_tell(&self) -> Standing {
        if self.places.is_empty() { Standing::Unexpected } else { self.standing }
    }

    pub fn decode_account(&self) -> Option<Account> {
        Account::decode(self.account.as_ref()?).filter(|account| account.lanes.len() == usize::from(self.identity.qps))
    }

    /// Whether it may still be waiting for the end.
    pub(super) fn is_lingering(&self) -> bool {
        !self.said_bye && self.departure != Some(Departure::Silent)
    }
}

/// One name of `--expect`, one rank, or all of `--receivers`.
struct Place {
    name: Option<String>,
    needed: usize,
    heard: usize,
    done: usize,
}

/// Running sums, so that no packet costs a pass over all members.
#[derive(Clone, Copy, Default)]
pub struct Census {
    /// Present and gated.
    pub heard: usize,
    pub done: usize,
    /// Present, of any standing, and yet to give an account.
    pub owing: usize,
    pub lingering: usize,
}

pub struct Roster {
    members: Vec<Member>,
    index: HashMap<MemberId, usize>,
    by_credit_id: HashMap<u64, usize>,
    places: Vec<Place>,
    /// The fewest members that can fill every place.
    needed: usize,
    census: Census,
    /// The leader's own port, when followers on it do not count.
    local_port_key: Option<u64>,
    fixed: bool,
}

impl Roster {
    pub fn new(wanted: &Wanted, local_port_key: Option<u64>) -> Self {
        let place = |name, needed| Place { name, needed, heard: 0, done: 0 };
        let mut places = Vec::<Place>::new();
        match wanted {
            Wanted::Any(count) => places.push(place(None, *count)),
            Wanted::Ranks(count) => places.resize_with(*count, || place(None, 1)),
            Wanted::Hosts(hosts) => {
                for host in hosts {
                    match places.iter_mut().find(|place| place.name.as_ref() == Some(host)) {
                        Some(place) => place.needed += 1,
                        None => places.push(place(Some(host.clone()), 1)),
                    }
                }
            }
        }
        // One host may go by two names.
        let (needed, census) = (if let Wanted::Hosts(_) = wanted { 1 } else { wanted.count() }, Census::default());
        let (members, index, by_credit_id) = Default::default();
        Self { members, index, by_credit_id, places, needed, census, local_port_key, fixed: false }
    }

    pub fn members(&self) -> &[Member] {
        &self.members
    }

    /// Without the guests.
    pub fn followers(&self) -> impl Iterator<Item = &Member> + Clone {
        self.members.iter().filter(|member| !member.identity.is_guest)
    }

    pub fn member(&self, id: MemberId) -> Option<&Member> {
        self.find(id).map(|index| &self.members[index])
    }

    pub fn by_credit_id(&self, id: u64) -> Option<&Member> {
        self.by_credit_id.get(&id).map(|&index| &self.members[index])
    }

    pub fn census(&self) -> Census {
        self.census
    }

    pub fn is_fixed(&self) -> bool {
        self.fixed
    }

    pub fn all_heard(&self) -> bool {
        self.census.heard >= self.needed && self.places.iter().all(|place| place.heard >= place.needed)
    }

    pub fn all_done(&self) -> bool {
        self.census.done >= self.needed && self.places.iter().all(|place| place.done >= place.needed)
    }

    pub(super) fn heard_in_place(&self, place: usize) -> usize {
        self.places[place].heard
    }

    /// One entry for each wanted receiver that no member stands for: its name, if it was given one.
    pub fn vacancies(&self) -> Vec<Option<&str>> {
        let mut filled = vec![0; self.places.len()];
        let on_roster = |member: &&Member| member.standing == Standing::Gated && (self.fixed || member.is_present());
        self.members.iter().filter(on_roster).flat_map(|member| &member.places).for_each(|&place| filled[place] += 1);
        let places = self.places.iter().zip(filled);
        places
            .flat_map(|(place, filled)| std::iter::repeat_n(place.name.as_deref(), place.needed.saturating_sub(filled)))
            .collect()
    }

    pub(super) fn find(&self, id: MemberId) -> Option<usize> {
        self.index.get(&id).copied()
    }

    pub(super) fn admit(&mut self, now: Duration, id: MemberId, identity: Identity, address: Peer) -> Option<usize> {
        if self.members.len() >= MAX_RECEIVERS {
            return None;
        }
        let fills = |place: &usize| self.places[*place].name.as_ref().is_none_or(|name| is_host(name, &identity.port));
        let places: Vec<_> = match identity.place.map(|place| usize::from(place.rank())) {
            Some(rank) => Vec::from_iter((rank < self.places.len()).then_some(rank)),
            None if identity.is_guest => Vec::new(),
            None => (0..self.places.len()).filter(fills).collect(),
        };
        let standing =
            if self.local_port_key == Some(identity.port_key) && identity.place.is_none() && !identity.is_guest {
                Standing::Local
            } else if places.is_empty() {
                Standing::Unexpected
            } else if self.fixed {
                Standing::Late
            } else {
                Standing::Gated
            };
        let index = self.members.len();
        self.index.insert(id, index);
        self.by_credit_id.extend(
            (standing == Standing::Gated || identity.place.is_none()).then_some((credit_id(id, identity.place), index)),
        );
        self.members.push(Member {
            id,
            identity,
            address,
            standing,
            first_heard: now,
            done: false,
            has_terms: false,
            totals: None,
            departure: None,
            progress: Progress::default(),
            account: None,
            last_heard: now,
            queue_depth: 0,
            is_busy: false,
            is_in_window: false,
            serial: 0,
            collecting: false,
            said_bye: false,
            places,
        });
        self.count(index, 1);
        Some(index)
    }

    pub(super) fn hear(&mut self, now: Duration, index: usize, from: Peer, status: &Status, cue: &Cue) {
        let is_open = !self.fixed;
        self.update(index, |member| {
            if member.departure == Some(Departure::Silent) && (is_open || member.standing != Standing::Gated) {
                member.departure = None;
            }
            member.last_heard = now;
            member.has_terms |= status.identity.is_none();
            member.done |= status.done == cue.serial;
            if status.serial >= member.serial {
                (member.serial, member.address, member.queue_depth) = (status.serial, from, status.queue_depth);
                member.is_busy = status.is_busy;
                member.progress = status.progress.unwrap_or(member.progress);
            }
            // The accounts are closed without a blast that ends later.
            if let (BlastState::Ended(totals), Stage::Send(_)) = (&status.blast, &cue.stage) {
                member.totals.get_or_insert_with(|| totals.clone());
            }
        });
    }

    pub(super) fn update<T>(&mut self, index: usize, change: impl FnOnce(&mut Member) -> T) -> T {
        self.count(index, -1);
        let result = change(&mut self.members[index]);
        self.count(index, 1);
        result
    }

    pub(super) fn update_all(&mut self, mut change: impl FnMut(&mut Member)) {
        (0..self.members.len()).for_each(|index| self.update(index, &mut change));
    }

    /// Closes the roster. Those that are absent, or unproved where proof was asked for, are no longer gated.
    pub(super) fn fix(&mut self, needs_proof: bool) {
        self.fixed = true;
        self.update_all(|member| {
            if member.standing == Standing::Gated && (!member.is_present() || needs_proof && !member.done) {
                member.standing = Standing::Late;
            }
        });
    }

    fn count(&mut self, index: usize, sign: isize) {
        let member = &self.members[index];
        let add = |sum: &mut usize, counts: bool| *sum = sum.wrapping_add_signed(sign * isize::from(counts));
        let heard = member.is_gated();
        add(&mut self.census.heard, heard);
        add(&mut self.census.done, heard && member.done);
        add(&mut self.census.owing, member.is_present() && member.account.is_none());
        add(&mut self.census.lingering, member.is_lingering());
        for &place in &member.places {
            add(&mut self.places[place].heard, heard);
            add(&mut self.places[place].done, heard && member.done);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::is_host;
    use crate::model::Port;

    #[test]
    fn hosts_match_by_short_name_or_address_but_not_by_prefix() {
        let mut port = Port::example(1);
        port.host = "Node1.lab.example".into();
        let matches = ["node1", "node1.lab.example", "10.0.0.1", "node", "node1.other.example", "10.0.0.10"];
        assert_eq!(matches.map(|name| is_host(name, &port)), [true, true, true, false, false, false]);
    }
}
