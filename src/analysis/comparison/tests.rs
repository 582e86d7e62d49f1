//! The error rates, by simulation. The seeds are fixed.

use fastrand::Rng;

use super::*;
use crate::report::{Report, Role, formats::figures::PortName};

/// The logarithm of a run's factor, with a standard deviation near 1.
type Noise = fn(&mut Rng) -> f64;

fn normal(rng: &mut Rng) -> f64 {
    (-2.0 * (1.0 - rng.f64()).ln()).sqrt() * (std::f64::consts::TAU * rng.f64()).cos()
}

const NOISES: [(&str, Noise); 4] = [
    ("normal", normal),
    ("skewed", |rng| (1.0 - rng.f64()).ln()),
    ("two modes", |rng| if rng.bool() { 1.0 } else { -1.0 } + 0.1 * normal(rng)),
    ("outliers", |rng| normal(rng) * if rng.f64() < 0.05 { 10.0 } else { 1.0 }),
];

/// Ten runs with 5% of noise, in which the first receiver's throughput is multiplied by `factor`.
fn side(rng: &mut Rng, noise: Noise, receivers: usize, factor: f64) -> Runs {
    let mut series = SetupRuns { runs: 10, ..SetupRuns::default() };
    for receiver in 0..receivers {
        let subject = Subject::Receiver(PortName { host: receiver.to_string(), device: String::new(), port: 1 });
        for metric in [Metric::Loss, Metric::Ready, Metric::Throughput] {
            let level = if receiver == 0 && metric == Metric::Throughput { 50.0 * factor } else { 50.0 };
            let level = if metric == Metric::Loss { 1.0 } else { level };
            let values = (0..10).map(|_| level * (0.05 * noise(rng)).exp()).collect();
            series.samples.insert((subject.clone(), metric), values);
        }
        series.attendance.insert(subject, 10);
    }
    Runs { series: [(RunSetup::of(&Report::new(Role::Send)), series)].into(), ..Runs::default() }
}

fn failing_share(trials: u32, noise: Noise, receivers: usize, factor: f64, tolerances: &[Tolerance]) -> f64 {
    let (rng, rules) = (&mut Rng::with_seed(1), Rules { tolerances, strict: false, partial: false });
    let failed = (0..trials).filter(|_| {
        let (baseline, current) = (side(rng, noise, receivers, 1.0), side(rng, noise, receivers, factor));
        compare(&baseline, &current, &rules).unwrap().verdict == Conclusion::Fail
    });
    failed.count() as f64 / f64::from(trials)
}

#[test]
fn false_alarms_stay_under_one_in_fifty_with_no_tolerance_and_many_receivers() {
    let none = ["loss=0", "ready=0", "throughput=0"].map(|text| text.parse().unwrap());
    for (receivers, trials) in [(1, 2000), (16, 500)] {
        let shares = NOISES.map(|(name, noise)| (name, failing_share(trials, noise, receivers, 1.0, &none)));
        let mean = shares.iter().map(|share| share.1).sum::<f64>() / 4.0;
        println!("{receivers} receivers: false alarms {mean:.4} {shares:?}");
        assert!(mean > 0.002 && mean < 0.02, "{shares:?}");
    }
}

#[test]
fn a_fifth_less_throughput_is_caught() {
    for (receivers, least) in [(1, 0.99), (16, 0.9)] {
        let shares = NOISES.map(|(name, noise)| (name, failing_share(200, noise, receivers, 0.8, &[])));
        println!("{receivers} receivers: caught {shares:?}");
        assert!(shares[0].1 >= least, "{shares:?}");
    }
}

#[test]
fn a_real_change_just_within_the_tolerance_is_seldom_red() {
    let shares = NOISES.map(|(name, noise)| (name, failing_share(500, noise, 1, 0.951, &[])));
    assert!(shares.iter().all(|share| share.1 < 0.05), "{shares:?}");
}

#[test]
fn a_regression_is_surely_real_and_likely_beyond_the_tolerance() {
    assert_eq!(judge([1.0, 30.0], 6.0, 5.0), Judgement::Regressed);
    assert_eq!(judge([-1.0, 30.0], 6.0, 5.0), Judgement::Unclear);
    assert_eq!(judge([1.0, 30.0], 4.0, 5.0), Judgement::Unclear);
}

#[test]
fn a_change_of_exactly_the_tolerance_is_inside_it() {
    let one_message_in_ten_thousand = 0.1 * 0.1;
    assert_eq!(judge([0.03 - 0.02, one_message_in_ten_thousand], one_message_in_ten_thousand, 0.01), Judgement::Ok);
    assert_eq!(judge([0.0, 0.011], 0.0, 0.01), Judgement::Unclear);
    assert_eq!(judge([0.011, 0.012], 0.011, 0.01), Judgement::Regressed);
}

#[test]
fn gross_runs_are_red_among_good_ones() {
    let (rng, rules) = (&mut Rng::with_seed(1), Rules { tolerances: &[], strict: false, partial: false });
    for (metric, runs, factor, verdict) in [
        (Metric::Ready, 5, 1000.0, Conclusion::Fail),
        (Metric::Ready, 4, 1000.0, Conclusion::Pass),
        (Metric::Throughput, 5, 0.5, Conclusion::Fail),
        (Metric::Throughput, 1, 0.01, Conclusion::Pass),
        (Metric::Loss, 1, 10.0, Conclusion::Fail),
        (Metric::Loss, 1, 2.0, Conclusion::Pass),
    ] {
        let (baseline, mut current) = (side(rng, normal, 1, 1.0), side(rng, normal, 1, 1.0));
        let samples = current.series.values_mut().flat_map(|series| &mut series.samples);
        let values = samples.filter(|(key, _)| key.1 == metric).flat_map(|(_, values)| &mut values[..runs]);
        values.for_each(|value| *value *= factor);
        assert_eq!(compare(&baseline, &current, &rules).unwrap().verdict, verdict, "{metric:?} {runs}");
    }
}
