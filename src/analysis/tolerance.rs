//! How much worse a metric may get.

use std::str::FromStr;

use anyhow::{Context, anyhow, bail};
use serde::{Deserialize, de::value};

use crate::report::formats::figures::{Metric, Unit};

/// The larger of a percentage and a time. For loss the percentage is of the messages; otherwise of the baseline.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tolerance {
    metric: Metric,
    /// Infinite for a metric that is switched off.
    percent: f64,
    micros: f64,
}

impl Tolerance {
    /// The last one given for this metric, or its default.
    pub fn of(metric: Metric, given: &[Self]) -> Self {
        let (percent, micros) = match metric {
            Metric::Loss => (0.01, 0.0),
            Metric::Throughput | Metric::MaxRate => (5.0, 0.0),
            Metric::Latency => (10.0, 0.0),
            Metric::TailLatency => (25.0, 0.0),
            // These are found by probes and polls that start 100 µs apart, so a smaller change means nothing.
            Metric::Ready | Metric::Join | Metric::SaVisible | Metric::Programmed | Metric::Leave => (10.0, 100.0),
        };
        given.iter().rfind(|given| given.metric == metric).copied().unwrap_or(Self { metric, percent, micros })
    }

    pub fn is_off(self) -> bool {
        self.percent.is_infinite()
    }

    /// In the unit of the metric's change: microseconds for times, and percent otherwise.
    pub fn allowed(self, baseline: f64) -> f64 {
        if self.metric.unit() == Unit::Us { self.micros.max(baseline * self.percent / 100.0) } else { self.percent }
    }
}

impl FromStr for Tolerance {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let (name, amount) = text.split_once('=').context("expected METRIC=AMOUNT, such as throughput=10%")?;
        let name = name.trim().to_ascii_lowercase();
        let metric = Metric::deserialize(value::StrDeserializer::<value::Error>::new(&name))
            .map_err(|error| anyhow!(error.to_string().replace("variant", "metric")))?;
        let (amount, is_time) = (amount.trim(), metric.unit() == Unit::Us);
        let percent = amount.strip_suffix('%').and_then(|number| number.trim().parse::<f64>().ok());
        let (percent, micros) = match (percent, humantime::parse_duration(amount)) {
            _ if amount == "off" => (f64::INFINITY, 0.0),
            _ if amount == "0" => (0.0, 0.0),
            (Some(percent), _) if (0.0..=if is_time { 1e9 } else { 100.0 }).contains(&percent) => (percent, 0.0),
            (_, Ok(time)) if is_time => (0.0, time.as_secs_f64() * 1e6),
            _ if is_time => bail!("expected a percentage such as 20%, a time such as 2ms, or off"),
            _ => bail!("expected a percentage from 0% to 100%, or off"),
        };
        Ok(Self { metric, percent, micros })
    }
}
