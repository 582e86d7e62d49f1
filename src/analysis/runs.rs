//! One side of a comparison: its reports, reduced to what is compared.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    path::PathBuf,
};

use super::{changes::Facts, read};
use crate::report::{
    Report, Role, SeriesPlace, Verdict,
    formats::{
        figures::{self, Samples, Subject},
        setup::RunSetup,
    },
};

#[derive(Default)]
pub struct Runs {
    /// By setup, the runs that were measured to their end.
    pub(super) series: BTreeMap<RunSetup, SetupRuns>,
    /// A line for each report that did not pass.
    pub(super) failures: Vec<String>,
    /// Reports that repeat another, and are left out.
    pub(super) copies: u64,
    /// Runs that were left out, because the other side has them too.
    pub(super) left_out: u64,
    pub(super) ids: HashSet<String>,
    /// For each invocation of `send`: its file, the runs that it planned, and the numbers of those seen.
    pub(super) invocations: BTreeMap<String, (String, u64, BTreeSet<u64>)>,
    pub(super) facts: Facts,
}

#[derive(Default)]
pub(super) struct SetupRuns {
    pub runs: u64,
    /// In one delivery.
    pub fewest_messages: Option<u64>,
    /// In how many of the runs each port took part.
    pub attendance: BTreeMap<Subject, u64>,
    pub samples: Samples,
}

/// What is kept of a report until both sides are read.
pub struct Reduced {
    id: Option<String>,
    file: String,
    place: Option<SeriesPlace>,
    failure: Option<String>,
    facts: Facts,
    measured: Option<Measured>,
}

struct Measured {
    role: Role,
    setup: RunSetup,
    /// What the command line of an older release's report may give today.
    successors: Vec<RunSetup>,
    subjects: Vec<Subject>,
    samples: Samples,
    fewest_messages: Option<u64>,
}

pub fn read(files: &[PathBuf]) -> anyhow::Result<Vec<Reduced>> {
    let mut reports = Vec::new();
    for file in files {
        let name = read::name(file);
        read::each_report(file, |report| reports.push(Reduced::of(&name, &report)))?;
    }
    Ok(reports)
}

impl Reduced {
    fn of(file: &str, report: &Report) -> Self {
        let failure = (report.verdict != Verdict::Pass).then(|| {
            let number = report.series.as_ref().map_or(String::new(), |place| format!(" {}", place.number));
            let cause = report.errors().next().map_or(String::new(), |finding| format!(": {}", finding.message));
            format!("run{number} of {} in {file}: {}{cause}", report.started_at, report.verdict.word())
        });
        let (id, place, facts) = (report.run_id.clone(), report.series.clone(), Facts::of(report));
        Self { id, file: file.into(), place, failure, facts, measured: Measured::of(report) }
    }
}

impl Measured {
    fn of(report: &Report) -> Option<Self> {
        // A search that found nothing ended on a step of another length.
        let is_whole = report.verdict <= Verdict::Fail
            && report.rate_search.as_ref().is_none_or(|search| search.found_per_s.is_some());
        let ports = is_whole.then(|| figures::by_port(report))?;
        let samples = figures::samples(report, &ports);
        (!samples.is_empty()).then(|| Self {
            role: report.role,
            setup: RunSetup::of(report),
            successors: RunSetup::successors(report),
            subjects: ports.into_keys().collect(),
            samples,
            fewest_messages: report.deliveries.iter().filter_map(|delivery| delivery.expected).min(),
        })
    }
}

impl Runs {
    /// A run that stands on both sides would hide its own change, so it leaves the baseline. On a job's first night
    /// there are no others, and it stays.
    pub fn of_both(mut baseline: Vec<Reduced>, current: Vec<Reduced>) -> [Self; 2] {
        let current_ids: HashSet<_> = current.iter().filter_map(|report| report.id.clone()).collect();
        let (mut before, mut after) = (Self::default(), Self::default());
        after.note_invocations(&current);
        after.pool(current);
        for measured in baseline.iter_mut().filter_map(|report| report.measured.as_mut()) {
            let successor = measured.successors.iter().find(|setup| after.series.contains_key(setup));
            measured.setup = successor.unwrap_or(&measured.setup).clone();
        }
        let is_shared = |report: &Reduced| report.id.as_ref().is_some_and(|id| current_ids.contains(id));
        let own = baseline.iter().filter(|report| !is_shared(report));
        let has_others: BTreeSet<_> = own.filter_map(|report| Some(report.measured.as_ref()?.setup.clone())).collect();
        before.note_invocations(&baseline);
        let leaves = |report: &mut Reduced| {
            is_shared(report) && report.measured.as_ref().is_none_or(|measured| has_others.contains(&measured.setup))
        };
        if !has_others.is_empty() {
            before.left_out =
                baseline.extract_if(.., leaves).map(|report| report.id).collect::<HashSet<_>>().len() as u64;
        }
        before.pool(baseline);
        [before, after]
    }

    pub fn count(&self) -> u64 {
        self.series.values().map(|series| series.runs).sum()
    }

    fn note_invocations(&mut self, reports: &[Reduced]) {
        for (file, SeriesPlace { id, number, planned }) in
            reports.iter().filter_map(|report| Some((&report.file, report.place.as_ref()?)))
        {
            self.invocations.entry(id.clone()).or_insert((file.clone(), *planned, BTreeSet::new())).2.insert(*number);
        }
    }

    /// Counts each run once. A sender's report stands for its receivers', and theirs together make one run.
    fn pool(&mut self, reports: Vec<Reduced>) {
        let is_senders = |report: &&Reduced| report.measured.as_ref().is_some_and(|run| run.role != Role::Recv);
        let of_senders: HashSet<_> = reports.iter().filter(is_senders).filter_map(|report| report.id.clone()).collect();
        let (mut seen, mut of_receivers) = (BTreeSet::new(), HashSet::new());
        for Reduced { id, failure, facts, measured, .. } in reports {
            self.facts.merge(facts);
            self.failures.extend(failure);
            let Some(run) = measured else { continue };
            let is_receivers = run.role == Role::Recv;
            if is_receivers && id.as_ref().is_some_and(|id| of_senders.contains(id)) {
                continue;
            }
            let values: Vec<_> = run.samples.values().flatten().map(|value| value.to_bits()).collect();
            if !seen.insert((id.clone(), run.subjects.first().cloned(), values)) {
                self.copies += 1;
                continue;
            }
            let series = self.series.entry(run.setup).or_default();
            series.runs += u64::from(!is_receivers || of_receivers.insert(id.clone()));
            series.fewest_messages = series.fewest_messages.into_iter().chain(run.fewest_messages).min();
            self.ids.extend(id);
            for subject in run.subjects {
                *series.attendance.entry(subject).or_default() += 1;
            }
            for (key, values) in run.samples {
                series.samples.entry(key).or_default().extend(values);
            }
        }
    }
}
