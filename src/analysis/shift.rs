//! How far one sample lies from another: the Hodges-Lehmann estimate, which is the median of all pairwise
//! differences, and the interval that the Mann-Whitney test gives it. Neither assumes a shape for the noise.

/// Both samples are sorted, and neither is empty.
pub fn estimate(baseline: &[f64], current: &[f64]) -> f64 {
    let [low, high] = interval(baseline, current, last_rank(baseline, current) / 2);
    low.midpoint(high)
}

/// `trim` is `trim(..)` for the samples' sizes.
pub fn interval(baseline: &[f64], current: &[f64], trim: u64) -> [f64; 2] {
    [trim, last_rank(baseline, current) - trim].map(|rank| difference_at(baseline, current, rank))
}

fn last_rank(baseline: &[f64], current: &[f64]) -> u64 {
    baseline.len() as u64 * current.len() as u64 - 1
}

/// The pairwise difference of this rank, from 0. It bisects the floats, so the pairs are never listed.
fn difference_at(baseline: &[f64], current: &[f64], rank: u64) -> f64 {
    // Integers that order as the floats do. The mapping is its own inverse.
    let flip = |bits: i64| bits ^ ((bits >> 63) as u64 >> 1) as i64;
    let float = |key: i64| f64::from_bits(flip(key) as u64);
    let pairs_up_to = |limit: f64| {
        let mut above = 0;
        let count = |value: &f64| {
            above += baseline[above..].iter().take_while(|&base| value - base > limit).count();
            (baseline.len() - above) as u64
        };
        current.iter().map(count).sum::<u64>()
    };
    let ends = [current[0] - baseline[baseline.len() - 1], current[current.len() - 1] - baseline[0]];
    let [mut low, mut high] = ends.map(|end| flip(end.to_bits() as i64));
    while low < high {
        let middle = low.saturating_add_unsigned(high.abs_diff(low) / 2);
        if pairs_up_to(float(middle)) > rank { high = middle } else { low = middle + 1 }
    }
    // Adding 0 turns -0 into 0.
    float(low) + 0.0
}

/// How many pairwise differences may be dropped from each end, with a chance of at most `risk` for each end that the
/// true shift lies beyond it. `None` when even the outermost would not do.
pub fn trim(first: usize, second: usize, risk: f64) -> Option<u64> {
    let (fewer, more) = (first.min(second), first.max(second));
    let orders = (1..=fewer).fold(1.0, |orders, step| orders * (more + step) as f64 / step as f64);
    if orders < 2f64.powi(126) { exact_trim(fewer, more, risk * orders) } else { normal_trim(fewer, more, risk) }
}

/// The number of orders with each value of Mann and Whitney's U is a coefficient of the Gaussian binomial.
fn exact_trim(fewer: usize, more: usize, allowed_orders: f64) -> Option<u64> {
    let mut orders = vec![0u128; fewer * more / 2 + 1];
    orders[0] = 1;
    for step in 1..=fewer {
        for u in (more + step..orders.len()).rev() {
            orders[u] = orders[u].wrapping_sub(orders[u - more - step]);
        }
        for u in step..orders.len() {
            orders[u] = orders[u].wrapping_add(orders[u - step]);
        }
    }
    let mut total = 0;
    let within = orders.iter().take_while(|&&count| {
        total += count;
        total as f64 <= allowed_orders
    });
    (within.count() as u64).checked_sub(1)
}

/// U's tails are lighter than the normal's, and the normal's lie under density / z, so this errs on the safe side.
fn normal_trim(fewer: usize, more: usize, risk: f64) -> Option<u64> {
    let z = (0..20).fold(3.0, |z: f64, _| (-2.0 * (risk * z * std::f64::consts::TAU.sqrt()).ln()).sqrt());
    let pairs = fewer as f64 * more as f64;
    let trim = pairs / 2.0 - z * (pairs * (fewer + more + 1) as f64 / 12.0).sqrt() - 0.5;
    Some(trim.max(0.0) as u64)
}

/// The fewest runs on each side that give an interval.
pub fn runs_needed(risk: f64) -> usize {
    (1..).find(|&runs| trim(runs, runs, risk).is_some()).expect("enough runs give any confidence")
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    #[test]
    fn trims_are_the_critical_values_found_by_listing_every_order() {
        for (first, second) in [(1, 15), (3, 3), (4, 9), (8, 8), (10, 10)] {
            let places = (0u32..1 << (first + second)).filter(|places| places.count_ones() as usize == first);
            let u_of =
                |places: u32| (0..32).filter(|at| places >> at & 1 == 1).sum::<usize>() - first * (first - 1) / 2;
            let mut all: Vec<_> = places.map(u_of).collect();
            all.sort_unstable();
            for risk in [0.07, 0.0125, 1e-3, 1e-5] {
                let first_too_likely = all[(risk * all.len() as f64) as usize] as u64;
                assert_eq!(trim(first, second, risk), first_too_likely.checked_sub(1), "{first} {second} {risk}");
            }
        }
    }

    #[test]
    fn the_approximation_is_close_and_never_bolder() {
        for (fewer, more, risk) in [(60, 60, 0.0125), (60, 60, 1e-6), (12, 4000, 0.004), (30, 150, 1e-4)] {
            let (exact, normal) = (trim(fewer, more, risk).unwrap(), normal_trim(fewer, more, risk).unwrap());
            assert!(normal <= exact && normal as f64 > 0.95 * exact as f64, "{normal} for {exact}");
        }
    }

    proptest! {
        #[test]
        fn finds_every_rank_among_the_listed_differences(
            mut baseline in vec((-5..5).prop_map(|n| f64::from(n) * 0.1), 1..8),
            mut current in vec(prop_oneof![Just(0.0), -1e9..1e9], 1..8),
        ) {
            baseline.sort_by(f64::total_cmp);
            current.sort_by(f64::total_cmp);
            let mut listed: Vec<f64> = current.iter().flat_map(|c| baseline.iter().map(move |b| c - b)).collect();
            listed.sort_by(f64::total_cmp);
            for (rank, &difference) in (0..).zip(&listed) {
                prop_assert_eq!(difference_at(&baseline, &current, rank), difference);
            }
        }
    }
}
