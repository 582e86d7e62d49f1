//! Polls the SA, on a thread of its own, until it lists each port that it is asked about.

use std::{collections::HashSet, sync::mpsc, thread, time::Duration};

use tokio::sync::{oneshot, watch};

use super::station::Station;
use crate::{
    datapath::now,
    diagnosis::{
        Finding,
        sa::{self, SaError},
    },
    fabric::membership::Sa,
    model::{Gid, Group, GroupRecord, LinkLayer, Listing, Port, path::SubnetManager},
    report::{SaCheck, SaStatus, micros},
};

/// How long a silent SA, or one that does not list a port, may hold back a group that delivers.
pub const SA_PATIENCE: Duration = Duration::from_millis(500);
const FIRST_GAP: Duration = Duration::from_millis(1);
const LONGEST_GAP: Duration = Duration::from_millis(100);

enum Request {
    Confirm { mgid: Gid, port: Gid, name: String },
    Describe { mgid: Gid, done: oneshot::Sender<Option<SubnetManager>> },
}

#[derive(Clone, Default)]
struct Seen {
    answered: usize,
    /// The first port's record, and when it came.
    record: Option<(GroupRecord, Duration)>,
    confirmed: Vec<Gid>,
    last_confirmed_at: Duration,
    members: Option<Vec<Gid>>,
    failure: Option<SaStatus>,
    findings: Vec<Finding>,
}

pub struct SaWatch {
    requests: mpsc::Sender<Request>,
    seen: watch::Receiver<Seen>,
    asked: HashSet<Gid>,
}

impl SaWatch {
    /// Opens the way to the SA, which is slow enough to be done before the join. It sends nothing.
    pub fn open(station: &Station, patience: Duration) -> std::io::Result<Self> {
        let (requests, inbox) = mpsc::channel();
        let (news, seen) = watch::channel(Seen::default());
        if station.local.port.link_layer == LinkLayer::Ethernet {
            news.send_modify(|seen| seen.failure = Some(SaStatus::NotApplicable));
        } else {
            match Sa::open(&station.local, &station.setup.keys) {
                Ok(sa) => {
                    let poller = Poller { sa, news, patience, has_key: station.setup.keys.has_sa() };
                    thread::Builder::new().name("sa".into()).spawn(move || poller.serve(inbox))?;
                }
                Err(error) => news.send_modify(|seen| seen.fail(SaStatus::Unavailable, error.finding())),
            }
        }
        Ok(Self { requests, seen, asked: HashSet::new() })
    }

    /// Ask about this end's own port first.
    pub fn confirm(&mut self, mgid: Gid, port: &Port) {
        if self.asked.insert(port.gid) {
            let _ = self.requests.send(Request::Confirm { mgid, port: port.gid, name: port.to_string() });
        }
    }

    /// Whether every port is listed, or never will be.
    pub fn is_settled(&self) -> bool {
        let seen = self.seen.borrow();
        seen.failure.is_some() || seen.answered == self.asked.len()
    }

    pub fn all_confirmed_at(&self) -> Option<Duration> {
        let seen = self.seen.borrow();
        (seen.confirmed.len() == self.asked.len()).then_some(seen.last_confirmed_at)
    }

    pub fn listing(&self) -> Listing {
        let (settled, seen) = (self.is_settled(), self.seen.borrow());
        Listing { own_port: seen.record.is_some(), settled, failed: seen.failure.is_some() }
    }

    /// Refuses a size above the group's MTU, once the SA has told it.
    pub fn check_size(&self, size_bytes: u32) -> super::Result<()> {
        Ok(sa::check_size(self.seen.borrow().record.map(|(record, _)| record.mtu_bytes), size_bytes)?)
    }

    pub fn status(&self) -> SaStatus {
        let seen = self.seen.borrow();
        seen.failure.unwrap_or(if seen.record.is_some() { SaStatus::Confirmed } else { SaStatus::Unavailable })
    }

    pub async fn changed(&mut self) {
        if self.seen.changed().await.is_err() {
            std::future::pending().await
        }
    }

    /// Lists the members, if there is a key, and names the SM. It comes after every question asked so far.
    pub fn describe(&self, mgid: Gid) -> impl Future<Output = Option<SubnetManager>> + use<> {
        let (done, answer) = oneshot::channel();
        let _ = self.requests.send(Request::Describe { mgid, done });
        async { answer.await.ok().flatten() }
    }

    /// What the SA has said. Its record completes `group`.
    pub fn check(&self, station: &Station, joined_at: Duration, group: &mut Group) -> (SaCheck, Vec<Finding>) {
        let Seen { record, confirmed, members, mut findings, .. } = self.seen.borrow().clone();
        if let Some((record, _)) = record {
            (group.mtu_bytes, group.pkey) = (Some(record.mtu_bytes), record.pkey);
            group.rate_bits_per_s = record.rate_bits_per_s.or(group.rate_bits_per_s);
        }
        findings.extend(sa::group_rate_below_port(group, &station.local));
        let visible_us = record.map(|(_, at)| micros(at.saturating_sub(joined_at)));
        (SaCheck { status: self.status(), visible_us, confirmed_ports: confirmed, members }, findings)
    }
}

impl Seen {
    fn fail(&mut self, status: SaStatus, finding: Finding) {
        self.failure = Some(status);
        self.findings.push(finding);
    }
}

struct Poller {
    sa: Sa,
    news: watch::Sender<Seen>,
    patience: Duration,
    has_key: bool,
}

impl Poller {
    fn serve(mut self, inbox: mpsc::Receiver<Request>) {
        for request in inbox {
            // An SA that has failed once is left in peace.
            let failure = self.news.borrow().failure;
            match request {
                Request::Confirm { mgid, port, name } if failure.is_none() => self.confirm(mgid, port, &name),
                Request::Describe { mgid, done } if failure != Some(SaStatus::Unavailable) => {
                    match self.has_key.then(|| self.sa.members(mgid)) {
                        Some(Ok(members)) => self.news.send_modify(|seen| seen.members = Some(members)),
                        Some(Err(error)) => self.news.send_modify(|seen| seen.findings.push(error.finding())),
                        None => {}
                    }
                    let _ = done.send(self.sa.subnet_manager().ok());
                }
                _ => {}
            }
        }
    }

    fn confirm(&mut self, mgid: Gid, port: Gid, name: &str) {
        let (give_up_at, mut gap) = (now() + self.patience, FIRST_GAP);
        let answer = loop {
            let answer = self.sa.member(mgid, port);
            let worth_repeating = answer.as_ref().map_or_else(SaError::is_transient, Option::is_none);
            if !worth_repeating || now() >= give_up_at || self.news.is_closed() {
                break answer;
            }
            thread::sleep(gap);
            gap = (gap * 2).min(LONGEST_GAP);
        };
        self.news.send_modify(|seen| {
            seen.answered += 1;
            match answer {
                Ok(Some(record)) => {
                    seen.record.get_or_insert((record, now()));
                    seen.confirmed.push(port);
                    seen.last_confirmed_at = now();
                }
                Ok(None) => seen.fail(SaStatus::NotMember, sa::not_member(name, port, mgid)),
                Err(error) => seen.fail(SaStatus::Unavailable, error.finding()),
            }
        });
    }
}
