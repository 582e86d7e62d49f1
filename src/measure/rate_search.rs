//! The search for the highest rate that every receiver takes.

use crate::model::SHORTFALL;

/// The search ends when the rates that passed and failed are this close.
pub const RESOLUTION: f64 = 0.02;
const LOWEST_RATE: f64 = 1.0;
/// A pause of the sender cuts one run short. This many in a row show its own limit.
const SHORT_RUNS: u32 = 3;
const MAX_STEPS: u32 = 40;

/// What one run at the proposed rate showed.
#[derive(Clone, Copy, Debug)]
pub struct StepResult {
    pub passed: bool,
    pub sent_per_s: f64,
    /// At the slowest receiver.
    pub delivered_per_s: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SearchStep {
    Try(f64),
    /// Run again at a rate that should pass, for longer, so that buffers hide less.
    Confirm(f64),
    Found(f64),
    NothingPasses,
}

pub struct RateFinder {
    step: SearchStep,
    passed: Option<f64>,
    /// The lowest rate that failed.
    failed: Option<f64>,
    steps: u32,
    short_runs: u32,
    failed_confirmations: u32,
}

impl RateFinder {
    pub fn new(max_per_s: f64) -> Self {
        Self {
            step: SearchStep::Try(max_per_s),
            passed: None,
            failed: None,
            steps: 0,
            short_runs: 0,
            failed_confirmations: 0,
        }
    }

    pub fn step(&self) -> SearchStep {
        self.step
    }

    pub fn record(&mut self, trial: StepResult) -> SearchStep {
        let (SearchStep::Try(asked) | SearchStep::Confirm(asked)) = self.step else { return self.step };
        let short = trial.sent_per_s < asked * SHORTFALL;
        // Only what was really sent can be claimed.
        let sustained = if short { trial.sent_per_s } else { asked };
        // A sender that paused still reached the asked rate in between; assume at most twice its average.
        let peak = asked.min(2.0 * sustained);
        self.steps += 1;
        self.short_runs = if short && trial.passed { self.short_runs + 1 } else { 0 };
        let doubtful = (1..SHORT_RUNS).contains(&self.short_runs);
        self.step = match (self.step, trial.passed, self.failed) {
            (SearchStep::Confirm(_), true, _) | (_, true, None) if doubtful => self.step,
            (SearchStep::Confirm(_), true, _) => SearchStep::Found(sustained),
            (SearchStep::Confirm(_), false, _) => {
                self.failed_confirmations += 1;
                SearchStep::Confirm(peak / (1.0 + RESOLUTION * f64::from(1 << self.failed_confirmations.min(7)) / 2.0))
            }
            (_, true, None) => self.narrow(sustained, sustained),
            (_, true, Some(failed)) => self.narrow(asked, failed),
            (_, false, _) => {
                self.failed = Some(peak);
                // What got through is the best guess at what would get through without loss.
                let guess = (trial.delivered_per_s * 0.9).clamp(sustained / 100.0, sustained * 0.7);
                self.passed.map_or(SearchStep::Try(guess), |passed| self.narrow(passed, peak))
            }
        };
        if matches!(self.step, SearchStep::Try(rate) | SearchStep::Confirm(rate) if rate < LOWEST_RATE || self.steps >= MAX_STEPS)
        {
            self.step = SearchStep::NothingPasses;
        }
        self.step
    }

    fn narrow(&mut self, passed: f64, failed: f64) -> SearchStep {
        (self.passed, self.short_runs) = (Some(passed), 0);
        if failed <= passed * (1.0 + RESOLUTION) {
            SearchStep::Confirm(passed)
        } else {
            SearchStep::Try((passed * failed).sqrt())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A link whose buffer lets a short trial pass a little above what a confirmation does.
    fn search(max: f64, sender_limit: f64, link_limit: f64) -> (SearchStep, u32) {
        search_with_pauses(max, sender_limit, link_limit, |_| 0.0)
    }

    /// `paused` is the share of each step for which the sender does not run.
    fn search_with_pauses(
        max: f64,
        sender_limit: f64,
        link_limit: f64,
        paused: impl Fn(u32) -> f64,
    ) -> (SearchStep, u32) {
        let mut search = RateFinder::new(max);
        loop {
            let (rate, limit) = match search.step() {
                SearchStep::Try(rate) => (rate, link_limit * 1.05),
                SearchStep::Confirm(rate) => (rate, link_limit),
                end => return (end, search.steps),
            };
            let (peak, running) = (rate.min(sender_limit), 1.0 - paused(search.steps));
            let (sent_per_s, delivered_per_s) = (peak * running, peak.min(limit) * running);
            search.record(StepResult { passed: peak <= limit, sent_per_s, delivered_per_s });
        }
    }

    #[test]
    fn finds_a_links_limit_from_below() {
        for limit in [37.0, 1234.0, 9e5] {
            let (SearchStep::Found(found), steps) = search(1e6, f64::MAX, limit) else { panic!("nothing for {limit}") };
            assert!(found <= limit && found > limit * 0.92 && steps < 20, "{found} for {limit} in {steps} steps");
        }
    }

    #[test]
    fn a_pause_in_any_one_step_does_not_lower_the_result() {
        for unlucky in 0..16 {
            let paused = |step| if step == unlucky { 0.2 } else { 0.0 };
            assert_eq!(search_with_pauses(1000.0, f64::MAX, 1e9, paused).0, SearchStep::Found(1000.0));
            let (end, _) = search_with_pauses(1e6, f64::MAX, 1e5, paused);
            assert!(matches!(end, SearchStep::Found(95e3..=1e5)), "{end:?} after a pause in step {unlucky}");
        }
    }

    #[test]
    fn a_sender_that_always_pauses_claims_the_limit_less_its_pauses() {
        let (end, _) = search_with_pauses(1e6, f64::MAX, 9e5, |_| 0.03);
        assert!(matches!(end, SearchStep::Found(83e4..=873e3)), "{end:?}");
    }

    #[test]
    fn finds_a_limit_that_lies_just_under_the_senders() {
        let (end, steps) = search(1e9, 5000.0, 4500.0);
        assert!(matches!(end, SearchStep::Found(4200.0..=4500.0)) && steps < 20, "{end:?} in {steps} steps");
    }

    #[test]
    fn claims_no_more_than_was_asked_or_sent() {
        assert_eq!(search(1000.0, f64::MAX, 1e9), (SearchStep::Found(1000.0), 2));
        assert_eq!(search(1e6, 5000.0, 1e9), (SearchStep::Found(5000.0), SHORT_RUNS + 1));
        assert_eq!(search(1e6, f64::MAX, 0.0).0, SearchStep::NothingPasses);
    }
}
