//! What the trials of `settle` say together.

use std::time::Duration;

use hdrhistogram::Histogram;

use super::{
    micros,
    settle::{Phase, PhaseTimes, Settle, Sleep, Trial, TrialOutcome},
};
use crate::model::JoinOrder;

const SLEEPS_MS: [u64; 9] = [0, 1, 10, 100, 500, 1000, 3000, 5000, 10_000];

impl Trial {
    /// The shortest pause after the join that is known to lose nothing; `None` if nothing was ever delivered.
    ///
    /// A trial that lost no probe needs no pause. In any other, only the first delivery is known to be safe.
    pub fn safe_after_us(&self) -> Option<u64> {
        self.first_delivery_us.map(|delivery| if self.first_delivery_min_us == Some(0) { 0 } else { delivery })
    }

    fn loses_after(&self, wait_us: u64) -> bool {
        self.safe_after_us().is_none_or(|safe| wait_us < safe)
    }
}

impl Settle {
    pub fn new(order: JoinOrder, trial_timeout: Duration, trials: Vec<Trial>, asked_sa: bool) -> Self {
        let count = |lossy: &dyn Fn(&Trial) -> bool| trials.iter().filter(|trial| lossy(trial)).count() as u64;
        let sleep = |sleep_us| Sleep { sleep_us, lossy_trials: count(&|trial| trial.loses_after(sleep_us)) };
        Self {
            order,
            trial_timeout_us: micros(trial_timeout),
            phases: Phase::ALL.into_iter().filter_map(|phase| PhaseTimes::of(phase, &trials)).collect(),
            sleeps: SLEEPS_MS.map(|milliseconds| sleep(milliseconds * 1000)).into(),
            // An SA that never lists the port counts as an endless wait, which is lossy only if nothing arrived.
            lossy_after_sa: asked_sa
                .then(|| count(&|trial| trial.loses_after(trial.sa_visible_us.unwrap_or(u64::MAX)))),
            covering_sleep_us: trials
                .iter()
                .map(Trial::safe_after_us)
                .reduce(|one, other| Some(one?.max(other?)))
                .flatten(),
            trials,
        }
    }
}

impl PhaseTimes {
    fn of(phase: Phase, trials: &[Trial]) -> Option<Self> {
        let reached = trials.iter().filter(|trial| phase != Phase::Leave || trial.outcome == TrialOutcome::Delivered);
        let mut times = Histogram::<u64>::new(3).expect("three digits are valid");
        let mut all = 0;
        for trial in reached {
            all += 1;
            trial.time_us(phase).inspect(|&time| times.record(time).expect("the histogram grows"));
        }
        let (finished, exact) = (times.len(), || trials.iter().filter_map(|trial| trial.time_us(phase)));
        let (min_us, longest) = (exact().min(), exact().max());
        let at = |percent: u64| {
            let rank = (all * percent).div_ceil(100);
            // Half a rank lower, so that rounding cannot reach the next.
            let time = (rank <= finished).then(|| times.value_at_quantile((rank as f64 - 0.5) / finished as f64));
            time.min(longest)
        };
        let measured = finished > 0 || all > 0 && matches!(phase, Phase::FirstDelivery | Phase::Leave);
        measured.then(|| Self {
            phase,
            finished,
            unfinished: all - finished,
            min_us,
            p50_us: at(50),
            p90_us: at(90),
            p99_us: at(99),
            max_us: at(100),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trial_that_times_out_counts_against_every_sleep_and_ranks_last() {
        let delivered = |min_us, delivery_us, sa_us| Trial {
            outcome: TrialOutcome::Delivered,
            first_delivery_min_us: Some(min_us),
            first_delivery_us: Some(delivery_us),
            sa_visible_us: Some(sa_us),
            ..Trial::default()
        };
        let mut trials = vec![delivered(0, 40, 700), delivered(500, 600, 700), delivered(3_199_000, 3_200_000, 700)];
        let settle = Settle::new(JoinOrder::SenderLast, Duration::from_secs(10), trials.clone(), true);
        assert_eq!(
            settle.sleeps.iter().map(|sleep| sleep.lossy_trials).collect::<Vec<_>>(),
            [2, 1, 1, 1, 1, 1, 1, 0, 0]
        );
        assert_eq!((settle.lossy_after_sa, settle.covering_sleep_us), (Some(1), Some(3_200_000)));
        assert_eq!(settle.phases[1].max_us, Some(3_200_000));

        trials.push(Trial::default());
        let settle = Settle::new(JoinOrder::SenderLast, Duration::from_secs(10), trials, false);
        assert_eq!((settle.sleeps[8].lossy_trials, settle.lossy_after_sa, settle.covering_sleep_us), (1, None, None));
        let delivery = &settle.phases[1];
        assert_eq!(
            (delivery.unfinished, delivery.min_us, delivery.p50_us, delivery.p90_us),
            (1, Some(40), Some(600), None)
        );
    }
}
