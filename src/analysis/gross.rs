//! Runs that are grossly worse than the baseline. A rank test sees only order, so it misses them while some other
//! runs are as good as ever.

use crate::report::formats::figures::Unit;

/// Fewer baseline runs do not show how far noise reaches, so only the far limits hold for them.
const FEWEST_BASELINE_RUNS: usize = 5;
/// Fewer gross runs may be bad luck, even if they are half of all, unless they pass the far limits.
const FEWEST_GROSS_RUNS: usize = 3;
/// A gross time or loss is this many times the baseline's worst, and a gross rate this share of its lowest.
const TIMES_WORST: f64 = 3.0;
const SHARE_OF_LOWEST: f64 = 2.0 / 3.0;
/// Or it is this far from the worst but for a tenth of the runs, so that a wild baseline run hides nothing.
const TIMES_USUAL: f64 = 100.0;
const SHARE_OF_USUAL: f64 = 0.05;
/// A loss this far above the baseline's worst is gross, even if it is not several times as much. In percent.
const ALWAYS_GROSS_LOSS: f64 = 50.0;
/// One run alone must lose this much more still, in percent.
const LONE_LOSS: f64 = 1.0;
/// Fewer lost messages are never gross, however short the run.
const FEWEST_LOST: f64 = 10.0;

/// How many current runs are gross, if that is a regression. `baseline` is sorted, `tolerance` is in the unit of a
/// row's change, and `messages` is what the shortest run sent.
pub fn runs(unit: Unit, baseline: &[f64], current: &[f64], tolerance: f64, messages: u64) -> Option<usize> {
    let worst_but = |runs: usize| baseline[if unit.worse() > 0.0 { baseline.len() - 1 - runs } else { runs }];
    let shows_noise = baseline.len() >= FEWEST_BASELINE_RUNS;
    let (worst, usual) = (worst_but(0), worst_but(if shows_noise { baseline.len().div_ceil(10) } else { 0 }));
    let few = (100.0 * FEWEST_LOST / messages as f64).min(ALWAYS_GROSS_LOSS);
    let (near, far, lone) = match unit {
        Unit::Us => {
            let limit = |times: f64, time: f64| (times * time.max(tolerance)).max(time + tolerance);
            (limit(TIMES_WORST, worst), limit(TIMES_USUAL, usual), None)
        }
        Unit::MessagesPerS => {
            let limit = |share: f64, rate: f64| rate * share.min(1.0 - tolerance / 100.0);
            (limit(SHARE_OF_LOWEST, worst), limit(SHARE_OF_USUAL, usual), None)
        }
        Unit::Percent => {
            let gross = f64::min(TIMES_WORST * worst, worst + ALWAYS_GROSS_LOSS) + tolerance;
            (gross + few, TIMES_USUAL * usual + tolerance + LONE_LOSS.max(few), Some(gross + LONE_LOSS.max(few)))
        }
    };
    let beyond = |limit: f64, fewest: usize| {
        Some(current.iter().filter(|&&value| (value - limit) * unit.worse() > 0.0).count())
            .filter(|&runs| runs >= fewest)
    };
    let half = current.len().div_ceil(2);
    let near = beyond(near, half.max(FEWEST_GROSS_RUNS)).filter(|_| shows_noise);
    near.or(beyond(far, half.max(2))).or(lone.and_then(|limit| beyond(limit, 1)))
}
