//! The search for the highest rate that every receiver takes.

/// The search ends when the rates that passed and failed are this close.
pub const RESOLUTION: f64 = 0.02;
/// A sender that falls this far short of a rate did not test it.
pub const SHORTFALL: f64 = 0.98;
const LOWEST_RATE: f64 = 1.0;
/// This many steps in a row that pass and fall short show the sender's own limit.
const SHORT_STEPS: u32 = 3;
const MAX_STEPS: u32 = 40;

/// What one run at the proposed rate showed.
#[derive(Clone, Copy, Debug)]
pub struct Trial {
    pub passed: bool,
    pub sent_per_s: f64,
    /// At the slowest receiver.
    pub delivered_per_s: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    Try(f64),
    /// Run again at a rate that should pass, for longer, so that buffers hide less.
    Confirm(f64),
    Found(f64),
    NothingPasses,
}

pub struct RateSearch {
    step: Step,
    passed: Option<f64>,
    /// The lowest rate that failed.
    failed: Option<f64>,
    steps: u32,
    short_steps: u32,
    failed_confirmations: u32,
}

impl RateSearch {
    pub fn new(max_per_s: f64) -> Self {
        Self {
            step: Step::Try(max_per_s),
            passed: None,
            failed: None,
            steps: 0,
            short_steps: 0,
            failed_confirmations: 0,
        }
    }

    pub fn step(&self) -> Step {
        self.step
    }

    pub fn record(&mut self, trial: Trial) -> Step {
        let (Step::Try(asked) | Step::Confirm(asked)) = self.step else { return self.step };
        // Only what was really sent has been tested.
        let short = trial.sent_per_s < asked * SHORTFALL;
        let rate = if short { trial.sent_per_s } else { asked };
        self.steps += 1;
        self.step = match (self.step, trial.passed) {
            (Step::Confirm(_), true) => Step::Found(rate),
            (Step::Confirm(_), false) => {
                self.failed_confirmations += 1;
                Step::Confirm(rate / (1.0 + RESOLUTION * f64::from(1 << self.failed_confirmations.min(7)) / 2.0))
            }
            (_, true) => {
                let best = self.passed.map_or(rate, |before| before.max(rate));
                // A pause of the sender cuts one step short. Its own limit cuts every step short.
                self.short_steps = if short { self.short_steps + 1 } else { 0 };
                self.passed = Some(best);
                if self.short_steps == SHORT_STEPS { Step::Confirm(best) } else { self.narrow(best) }
            }
            (_, false) => {
                self.failed = Some(rate);
                // What got through is the best guess at what would get through without loss.
                self.passed.map_or(Step::Try((trial.delivered_per_s * 0.9).clamp(rate / 100.0, rate * 0.7)), |low| {
                    self.narrow(low)
                })
            }
        };
        if matches!(self.step, Step::Try(rate) | Step::Confirm(rate) if rate < LOWEST_RATE || self.steps >= MAX_STEPS) {
            self.step = Step::NothingPasses;
        }
        self.step
    }

    fn narrow(&self, low: f64) -> Step {
        match self.failed {
            Some(high) if high > low * (1.0 + RESOLUTION) => Step::Try((low * high).sqrt()),
            _ => Step::Confirm(low),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A link whose buffer lets a short trial pass a little above what a confirmation does.
    fn search(max: f64, sender_limit: f64, link_limit: f64) -> (Step, u32) {
        let mut search = RateSearch::new(max);
        loop {
            let (rate, limit) = match search.step() {
                Step::Try(rate) => (rate, link_limit * 1.05),
                Step::Confirm(rate) => (rate, link_limit),
                end => return (end, search.steps),
            };
            let sent_per_s = rate.min(sender_limit);
            search.record(Trial { passed: sent_per_s <= limit, sent_per_s, delivered_per_s: sent_per_s.min(limit) });
        }
    }

    #[test]
    fn finds_a_links_limit_from_below() {
        for limit in [37.0, 1234.0, 9e5] {
            let (Step::Found(found), steps) = search(1e6, f64::MAX, limit) else { panic!("nothing for {limit}") };
            assert!(found <= limit && found > limit * 0.92 && steps < 20, "{found} for {limit} in {steps} steps");
        }
    }

    #[test]
    fn a_step_that_a_pause_cut_short_does_not_end_the_search() {
        let mut search = RateSearch::new(1e6);
        search.record(Trial { passed: false, sent_per_s: 1e6, delivered_per_s: 5e4 });
        let next = search.record(Trial { passed: true, sent_per_s: 4e4, delivered_per_s: 4e4 });
        assert_eq!(next, Step::Try(2e5));
    }

    #[test]
    fn claims_no_more_than_was_asked_or_sent() {
        assert_eq!(search(1000.0, f64::MAX, 1e9), (Step::Found(1000.0), 2));
        assert_eq!(search(1e6, 5000.0, 1e9), (Step::Found(5000.0), 2));
        assert_eq!(search(1e6, f64::MAX, 0.0).0, Step::NothingPasses);
    }
}
