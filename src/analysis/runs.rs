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
    pub(super) ids: HashSet<String>,
    /// For each invocation of `send`: its file, the runs that it planned, and the numbers of those seen.
    pub(super) invocations: BTreeMap<String, (String, u64, BTreeSet<u64>)>,
    pub(super) facts: Facts,
}

#[derive(Default)]
pub(super) struct SetupRuns {
    pub runs: u64,
    /// In how many of the runs each port took part.
    pub attendance: BTreeMap<Subject, u64>,
    pub samples: Samples,
}

/// What is kept of a report until all are read.
struct Measured {
    id: Option<String>,
    role: Role,
    setup: RunSetup,
    subjects: Vec<Subject>,
    samples: Samples,
}

impl Runs {
    pub fn read(files: &[PathBuf]) -> anyhow::Result<Self> {
        let (mut runs, mut measured) = (Self::default(), Vec::new());
        for file in files {
            let name = read::name(file);
            read::each_report(file, |report| measured.extend(runs.note(&name, &report)))?;
        }
        runs.pool(measured);
        Ok(runs)
    }

    pub fn count(&self) -> u64 {
        self.series.values().map(|series| series.runs).sum()
    }

    fn note(&mut self, file: &str, report: &Report) -> Option<Measured> {
        self.facts.add(report);
        if let Some(SeriesPlace { id, number, planned }) = &report.series {
            self.invocations.entry(id.clone()).or_insert((file.into(), *planned, BTreeSet::new())).2.insert(*number);
        }
        if report.verdict != Verdict::Pass {
            let number = report.series.as_ref().map_or(String::new(), |place| format!(" {}", place.number));
            let cause = report.errors().next().map_or(String::new(), |finding| format!(": {}", finding.message));
            self.failures.push(format!(
                "run{number} of {} in {file}: {}{cause}",
                report.started_at,
                report.verdict.word()
            ));
        }
        // A search that found nothing ended on a step of another length.
        let is_whole = report.verdict <= Verdict::Fail
            && report.rate_search.as_ref().is_none_or(|search| search.found_per_s.is_some());
        let ports = is_whole.then(|| figures::by_port(report))?;
        let samples = figures::samples(report, &ports);
        (!samples.is_empty()).then(|| Measured {
            id: report.run_id.clone(),
            role: report.role,
            setup: RunSetup::of(report),
            subjects: ports.into_keys().collect(),
            samples,
        })
    }

    /// Counts each run once. A sender's report stands for its receivers', and theirs together make one run.
    fn pool(&mut self, measured: Vec<Measured>) {
        let of_senders: HashSet<_> =
            measured.iter().filter(|run| run.role != Role::Recv).filter_map(|run| run.id.clone()).collect();
        let (mut seen, mut of_receivers) = (BTreeSet::new(), HashSet::new());
        for run in measured {
            let is_receivers = run.role == Role::Recv;
            if is_receivers && run.id.as_ref().is_some_and(|id| of_senders.contains(id)) {
                continue;
            }
            let values: Vec<_> = run.samples.values().flatten().map(|value| value.to_bits()).collect();
            if !seen.insert((run.id.clone(), run.subjects.first().cloned(), values)) {
                self.copies += 1;
                continue;
            }
            let series = self.series.entry(run.setup).or_default();
            series.runs += u64::from(!is_receivers || of_receivers.insert(run.id.clone()));
            self.ids.extend(run.id);
            for subject in run.subjects {
                *series.attendance.entry(subject).or_default() += 1;
            }
            for (key, values) in run.samples {
                series.samples.entry(key).or_default().extend(values);
            }
        }
    }
}
