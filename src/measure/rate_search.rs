//! The search for the highest rate that every receiver takes.

use std::time::Duration;

use crate::model::SHORTFALL;

/// The search ends when the rates that passed and failed are this close.
pub const RESOLUTION: f64 = 0.02;
/// A confirmation lasts this many steps at least, so that buffers on the way hide less.
pub const CONFIRMATION_STEPS: u32 = 3;
/// No rate is claimed on fewer messages. With 95% confidence, they show a loss of 0.3%.
pub const FEWEST_MESSAGES: u64 = 1000;
/// A confirmation may be stretched to the longer of these.
const LONGEST_CONFIRMATION: (u32, Duration) = (15, Duration::from_secs(30));
/// A step loses clearly less than a share when it is this many standard deviations under it: 1 chance in 4,000.
const CLEARLY: f64 = 3.5;
/// A rate this many times another is well past any limit near that one.
const WELL_ABOVE: f64 = 1.25;
/// Fewer lost messages than this say nothing of how loss depends on the rate.
const TELLING_LOSS: f64 = 3.0;
const LOWEST_RATE: f64 = 1.0;
/// A pause of the sender cuts one run short. This many in a row show its own limit.
const SHORT_RUNS: u32 = 3;
const MAX_STEPS: usize = 40;

/// What one run at the proposed rate showed.
#[derive(Clone, Copy, Debug)]
pub struct StepResult {
    pub passed: bool,
    pub sent_per_s: f64,
    /// At the slowest receiver.
    pub delivered_per_s: f64,
    /// In the worst delivery.
    pub messages: u64,
    pub lost: u64,
}

impl StepResult {
    fn lost_share(&self) -> f64 {
        self.lost as f64 / self.messages as f64
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SearchStep {
    Try(f64),
    /// Run again at a rate that should pass, for longer.
    Confirm(f64),
    Found(f64),
    /// Every rate fails, or passes only on too few messages to show the loss of the higher ones.
    NothingPasses,
    /// This rate passed, but is too low to be confirmed in time.
    TooFewMessages(f64),
}

pub struct RateFinder {
    step: SearchStep,
    step_time: Duration,
    results: Vec<StepResult>,
    passed: Option<f64>,
    /// The lowest rate that failed.
    failed: Option<f64>,
    short_runs: u32,
    failed_confirmations: u32,
}

impl RateFinder {
    pub fn new(max_per_s: f64, step_time: Duration) -> Self {
        let (results, passed, failed, short_runs, failed_confirmations) = Default::default();
        Self { step: SearchStep::Try(max_per_s), step_time, results, passed, failed, short_runs, failed_confirmations }
    }

    pub fn step(&self) -> SearchStep {
        self.step
    }

    /// How long the present step lasts.
    pub fn time(&self) -> Duration {
        let SearchStep::Confirm(rate) = self.step else { return self.step_time };
        let messages = self.unexplained_share(rate).map_or(0.0, |share| CLEARLY * CLEARLY / share);
        // A tenth more, in case the sender pauses.
        let time = Duration::try_from_secs_f64(1.1 * messages.max(FEWEST_MESSAGES as f64) / rate);
        time.unwrap_or(Duration::MAX).max(self.step_time * CONFIRMATION_STEPS)
    }

    pub fn record(&mut self, trial: StepResult) -> SearchStep {
        let (SearchStep::Try(asked) | SearchStep::Confirm(asked)) = self.step else { return self.step };
        let short = trial.sent_per_s < asked * SHORTFALL;
        // Only what was really sent can be claimed.
        let sustained = if short { trial.sent_per_s } else { asked };
        // A sender that paused still reached the asked rate in between; assume at most twice its average.
        let peak = asked.min(2.0 * sustained);
        let was_tested_for_luck =
            self.unexplained_share(sustained).is_some() && self.time() > self.step_time * CONFIRMATION_STEPS;
        self.results.push(trial);
        let is_like_the_first = self.results[0].lost_share() < 1.5 * trial.lost_share();
        self.short_runs = if short && trial.passed { self.short_runs + 1 } else { 0 };
        let doubtful = (1..SHORT_RUNS).contains(&self.short_runs);
        self.step = match (self.step, trial.passed, self.failed) {
            (SearchStep::Confirm(_), true, _) | (_, true, None) if doubtful => self.step,
            (SearchStep::Confirm(_), true, _) if trial.messages < FEWEST_MESSAGES => SearchStep::Confirm(sustained),
            (SearchStep::Confirm(_), true, _) if self.unexplained_share(sustained).is_none() => {
                SearchStep::Found(sustained)
            }
            (SearchStep::Confirm(_), true, _) => SearchStep::NothingPasses,
            (SearchStep::Confirm(_), false, _) if was_tested_for_luck && is_like_the_first => SearchStep::NothingPasses,
            (SearchStep::Confirm(_), false, _) => {
                self.failed_confirmations += 1;
                let lower = peak / (1.0 + RESOLUTION * f64::from(1 << self.failed_confirmations.min(7)) / 2.0);
                SearchStep::Confirm(lower.min(peak * (1.0 - trial.lost_share())))
            }
            (_, true, None) => self.narrow(sustained, sustained),
            (_, true, Some(failed)) => self.narrow(asked, failed),
            (_, false, _) => {
                self.failed = Some(peak);
                match self.passed {
                    Some(passed) => self.narrow(passed, peak),
                    None => self.descend(sustained, trial.delivered_per_s),
                }
            }
        };
        let longest = (self.step_time * LONGEST_CONFIRMATION.0).max(LONGEST_CONFIRMATION.1);
        self.step = match self.step {
            SearchStep::Confirm(rate) if self.time() > longest && self.unexplained_share(rate).is_none() => {
                SearchStep::TooFewMessages(rate)
            }
            SearchStep::Try(rate) | SearchStep::Confirm(rate)
                if rate < LOWEST_RATE || self.time() > longest || self.results.len() >= MAX_STEPS =>
            {
                SearchStep::NothingPasses
            }
            step => step,
        };
        self.step
    }

    /// The next rate while none has passed.
    fn descend(&self, sustained: f64, delivered_per_s: f64) -> SearchStep {
        // What got through is the best guess at what would get through without loss.
        let factor = 0.7f64.powi(self.results.len() as i32).max(0.2);
        let guess = (delivered_per_s * 0.9).clamp(sustained / 100.0, sustained * factor);
        let expected_loss = self.unexplained_share(guess).map(|share| share * guess * self.step_time.as_secs_f64());
        let would_be_luck = self.results.len() >= 3 && expected_loss.is_some_and(|lost| lost < TELLING_LOSS);
        if would_be_luck { SearchStep::NothingPasses } else { SearchStep::Try(guess) }
    }

    /// The share that failed steps lost, unless a step that passed has lost clearly less. A link that loses that share
    /// at every rate could then still pass at `rate` by luck.
    fn unexplained_share(&self, rate: f64) -> Option<f64> {
        let failures = || self.results.iter().filter(|result| !result.passed && result.lost > 0);
        let well_above = failures().filter(|result| result.sent_per_s >= rate * WELL_ABOVE);
        let least = well_above.map(StepResult::lost_share).reduce(f64::min);
        let (lost, messages) =
            failures().fold((0.0, 0.0), |sum, result| (sum.0 + result.lost as f64, sum.1 + result.messages as f64));
        let share = least.or((lost >= TELLING_LOSS).then_some(lost / messages))?;
        let loses_less = |result: &StepResult| {
            let expected = share * result.messages as f64;
            result.passed && result.messages > 0 && result.lost as f64 <= expected - CLEARLY * expected.sqrt()
        };
        (!self.results.iter().any(loses_less)).then_some(share)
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
        let mut search = RateFinder::new(max, Duration::from_secs(1));
        loop {
            let (rate, limit) = match search.step() {
                SearchStep::Try(rate) => (rate, link_limit * 1.05),
                SearchStep::Confirm(rate) => (rate, link_limit),
                end => return (end, search.results.len() as u32),
            };
            let (peak, running) = (rate.min(sender_limit), 1.0 - paused(search.results.len() as u32));
            let (sent_per_s, delivered_per_s) = (peak * running, peak.min(limit) * running);
            let [messages, lost] = [sent_per_s, sent_per_s - delivered_per_s]
                .map(|rate| (rate * search.time().as_secs_f64()).ceil() as u64);
            search.record(StepResult { passed: peak <= limit, sent_per_s, delivered_per_s, messages, lost });
        }
    }

    #[test]
    fn finds_a_links_limit_from_below() {
        for limit in [47.0, 1234.0, 9e5] {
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

    #[test]
    fn a_buffer_that_hides_the_limit_from_short_steps_is_no_flat_loss() {
        for limit in [100.0, 150.0, 300.0, 500.0, 1000.0] {
            let mut search = RateFinder::new(1e6, Duration::from_millis(200));
            while let SearchStep::Try(rate) | SearchStep::Confirm(rate) = search.step() {
                let time = search.time().as_secs_f64();
                let (messages, fit) = ((rate * time).ceil() as u64, (limit * time) as u64 + 64);
                let (lost, delivered_per_s) = (messages.saturating_sub(fit), messages.min(fit) as f64 / time);
                search.record(StepResult { passed: lost == 0, sent_per_s: rate, delivered_per_s, messages, lost });
            }
            let is_near = matches!(search.step(), SearchStep::Found(found) if (0.9..1.1).contains(&(found / limit)));
            assert!(is_near, "{:?} for {limit}: {:?}", search.step(), search.results);
        }
    }

    #[test]
    fn claims_no_rate_on_too_few_messages() {
        assert_eq!(search(0.5, f64::MAX, 1e9).0, SearchStep::TooFewMessages(0.5));
        assert_eq!(search(100.0, f64::MAX, 1e9).0, SearchStep::Found(100.0));
    }

    #[test]
    fn a_link_that_loses_a_share_at_every_rate_does_not_pass_by_luck() {
        // The last is also overrun at the highest rates.
        for (share, allowed, limit) in
            [(0.01, 0.0, 1e9), (0.001, 0.0, 1e9), (0.3, 0.0, 1e9), (0.01, 0.005, 1e9), (0.002, 0.0, 4000.0)]
        {
            for seed in 0..200 {
                let (mut search, mut rng) =
                    (RateFinder::new(1e4, Duration::from_secs(1)), fastrand::Rng::with_seed(seed));
                while let SearchStep::Try(rate) | SearchStep::Confirm(rate) = search.step() {
                    let messages = (rate * search.time().as_secs_f64()).ceil() as u64;
                    let arrives = (1.0 - share) * f64::min(limit / rate, 1.0);
                    let lost = (0..messages).filter(|_| rng.f64() >= arrives).count() as u64;
                    let passed = lost as f64 <= allowed * messages as f64;
                    search.record(StepResult {
                        passed,
                        sent_per_s: rate,
                        delivered_per_s: rate * arrives,
                        messages,
                        lost,
                    });
                }
                assert_eq!(search.step(), SearchStep::NothingPasses, "{share}, seed {seed}: {:?}", search.results);
            }
        }
    }
}
