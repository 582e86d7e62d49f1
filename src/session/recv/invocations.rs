//! Counts the invocations of `send` that a receiver has served. One invocation may make many runs.

use std::{collections::HashMap, time::Duration};

use crate::{
    protocol::message::{Sequel, Terms},
    report::Report,
};

/// An invocation between two of its runs.
struct Paused {
    until: Duration,
    /// Its last report, and whether that has been held back for a replacement.
    last: Box<Report>,
    held: bool,
}

#[derive(Default)]
pub struct Invocations {
    paused: HashMap<u32, Paused>,
    pub ended: u64,
}

/// An invocation whose next run never came.
pub enum Lapsed {
    /// Its last run was to be replaced, and so turned out to be the one that counts.
    Final(Box<Report>),
    /// It had announced more runs than it made.
    CutShort(Box<Report>),
}

impl Invocations {
    pub fn any_paused(&self) -> bool {
        !self.paused.is_empty()
    }

    pub fn run_began(&mut self, terms: &Terms) {
        self.paused.remove(&terms.invocation);
    }

    /// Returns the report, unless it must wait to see whether its run was the last.
    pub fn run_ended(
        &mut self,
        now: Duration,
        terms: &Terms,
        sequel: Sequel,
        next_begun: bool,
        report: Report,
    ) -> Option<Report> {
        let held = sequel == Sequel::Replacement;
        if sequel == Sequel::None {
            self.ended += 1;
        } else if !next_begun {
            self.paused
                .insert(terms.invocation, Paused { until: now + terms.patience, last: Box::new(report.clone()), held });
        }
        (!held).then_some(report)
    }

    pub fn lapsed(&mut self, now: Duration) -> Vec<Lapsed> {
        let lapsed = self.paused.extract_if(|_, paused| now >= paused.until);
        let lapsed: Vec<_> = lapsed
            .map(|(_, paused)| if paused.held { Lapsed::Final(paused.last) } else { Lapsed::CutShort(paused.last) })
            .collect();
        self.ended += lapsed.len() as u64;
        lapsed
    }
}
