//! Round trips to one receiver, under the blast's load.

use hdrhistogram::Histogram;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::model::Port;

/// Each percentile is null when no echo came, and accurate to 1% otherwise.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Latency {
    pub receiver: Port,
    /// Set in a mesh. Otherwise it is the report's own port.
    #[serde(default)]
    pub sender: Option<Port>,
    /// Both ends of a round trip are read from this clock, on the sender.
    pub clock: String,
    pub samples: u64,
    pub answered: u64,
    pub min_us: Option<f64>,
    pub p50_us: Option<f64>,
    pub p90_us: Option<f64>,
    pub p99_us: Option<f64>,
    pub p999_us: Option<f64>,
    pub p9999_us: Option<f64>,
    pub max_us: Option<f64>,
    /// Each bucket's upper bound and its count, with the samples that stalls omitted filled in.
    pub histogram_ns: Vec<[u64; 2]>,
}

impl Latency {
    pub fn name(&self) -> String {
        self.sender.as_ref().map_or(String::new(), |sender| format!("{} → ", sender.host)) + &self.receiver.to_string()
    }

    pub fn new(receiver: Port, samples: u64, answered: u64, round_trips_ns: &Histogram<u64>) -> Self {
        let at = |quantile| (answered > 0).then(|| round_trips_ns.value_at_quantile(quantile) as f64 / 1000.0);
        Self {
            receiver,
            sender: None,
            clock: "CLOCK_MONOTONIC".into(),
            samples,
            answered,
            min_us: at(0.0),
            p50_us: at(0.5),
            p90_us: at(0.9),
            p99_us: at(0.99),
            p999_us: at(0.999),
            p9999_us: at(0.9999),
            max_us: at(1.0),
            histogram_ns: round_trips_ns
                .iter_recorded()
                .map(|step| [step.value_iterated_to(), step.count_at_value()])
                .collect(),
        }
    }
}
