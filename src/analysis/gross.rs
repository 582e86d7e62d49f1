//! Runs that are grossly worse than the baseline. A rank test sees only order, so it misses them while some other
//! runs are as good as ever.

use crate::report::formats::figures::Unit;

/// Fewer baseline runs do not show how far noise reaches.
const FEWEST_BASELINE_RUNS: usize = 5;
/// Fewer gross runs may be bad luck, even if they are half of all.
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
    if baseline.len() < FEWEST_BASELINE_RUNS {
        return None;
    }
    let (last, wild) = (baseline.len() - 1, baseline.len().div_ceil(10));
    let (lowest, highest) = (baseline[0], baseline[last]);
    let usual = baseline[if unit.worse() > 0.0 { last - wild } else { wild }];
    let beyond = |limit: f64| current.iter().filter(|&&value| (value - limit) * unit.worse() > 0.0).count();
    let half = |limit| Some(beyond(limit)).filter(|&runs| runs >= FEWEST_GROSS_RUNS && 2 * runs >= current.len());
    match unit {
        Unit::Us => half(
            f64::min(TIMES_WORST * highest.max(tolerance), TIMES_USUAL * usual.max(tolerance)).max(usual + tolerance),
        ),
        Unit::MessagesPerS => {
            half(f64::max(SHARE_OF_LOWEST * lowest, SHARE_OF_USUAL * usual).min(usual * (1.0 - tolerance / 100.0)))
        }
        Unit::Percent => {
            let few = (100.0 * FEWEST_LOST / messages as f64).min(ALWAYS_GROSS_LOSS);
            let limit = f64::min(TIMES_WORST * highest, highest + ALWAYS_GROSS_LOSS) + tolerance;
            let wild_aside = (TIMES_USUAL * usual + tolerance + LONE_LOSS.max(few)).min(limit + few);
            half(wild_aside).or(Some(beyond(limit + LONE_LOSS.max(few))).filter(|&runs| runs > 0))
        }
    }
}
