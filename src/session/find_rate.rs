//! `--find-rate`: runs at one rate after another, of which the last is reported.

use super::{lead::Options, process::Process, send};
use crate::{
    diagnosis::{Draft, rate},
    measure::rate_search::{RateFinder, SearchStep, StepResult},
    model::Standing,
    protocol::message::NextRun,
    report::{self, RateStep, Verdict, micros},
};

pub async fn run(process: &mut Process<'_>, options: &Options, max_per_s: f64) -> anyhow::Result<Draft> {
    let mut search = RateFinder::new(max_per_s, options.parameters.duration().unwrap_or_default());
    let mut steps = Vec::new();
    let mut trial = Options { next_run: NextRun::Replacement, ..options.clone() };
    loop {
        let (asked_per_s, confirmation) = match search.step() {
            SearchStep::Try(rate) => (rate, false),
            SearchStep::Confirm(rate) => (rate, true),
            _ => unreachable!("the search ended with its last run"),
        };
        trial.parameters.rate_per_s = Some(asked_per_s);
        trial.parameters.duration_us = Some(micros(search.time()));
        let mut searching = false;
        let review = |Draft { report, findings }: &Draft| {
            let gated = || report.deliveries.iter().filter(|delivery| delivery.standing == Standing::Gated);
            let sent = report.sent.as_ref().and_then(|sent| sent.messages_per_s);
            let sent_per_s = sent.unwrap_or_default() / trial.parameters.streams() as f64;
            let (lost, messages) =
                gated().filter_map(|delivery| delivery.lost.zip(delivery.expected)).max().unwrap_or_default();
            let passed = report.verdict == Verdict::Pass;
            steps.push(RateStep { asked_per_s, sent_per_s, lost, passed, confirmation });
            let curable = rate::lower_may_pass(findings);
            let delivered_per_s = gated().filter_map(|delivery| delivery.messages_per_s).fold(sent_per_s, f64::min);
            searching = curable
                && matches!(
                    search.record(StepResult { passed, sent_per_s, delivered_per_s, messages, lost }),
                    SearchStep::Try(_) | SearchStep::Confirm(_)
                );
            if searching { NextRun::Replacement } else { options.next_run }
        };
        let mut draft = send::run(process, &trial, review).await?;
        if searching {
            trial.keep_receivers_of(&draft.report);
            continue;
        }
        let found_per_s = if let SearchStep::Found(rate) = search.step() { Some(rate) } else { None };
        match search.step() {
            SearchStep::NothingPasses => draft.findings.insert(0, rate::none_passes(&steps)),
            SearchStep::TooFewMessages(rate) => draft.findings.insert(0, rate::too_few_messages(&draft.report, rate)),
            _ => {}
        }
        let search = report::RateSearch { max_per_s, step_us: options.parameters.duration_us, found_per_s, steps };
        draft.findings.extend(rate::limit_not_reached(&draft.report, &search));
        draft.report.rate_search = Some(search);
        return Ok(draft.conclude());
    }
}
