//! The words by which flags name the values of plain enums.

use std::path::PathBuf;

use anyhow::Context;
use clap::{ValueEnum, builder::PossibleValue};

use crate::{
    analysis::read,
    commands::{compare::ComparisonFormat, report::ReportFormat},
    fabric::congestion::Scope,
    model::JoinOrder,
};

/// A value is `Variant "word"`, then `| "alias"` or its help.
macro_rules! choices {
    ($type:ty: $($variant:ident $word:literal $(| $alias:literal)? $($help:literal)?),*) => {
        impl ValueEnum for $type {
            fn value_variants<'a>() -> &'a [Self] {
                &[$(Self::$variant),*]
            }

            fn to_possible_value(&self) -> Option<PossibleValue> {
                Some(match self { $(Self::$variant => PossibleValue::new($word)$(.alias($alias))?$(.help($help))?),* })
            }
        }
    };
}

choices! { Scope:
    None "none" "Read nothing",
    Port "port" "The local port",
    Switch "switch" "Also the InfiniBand switch port that faces it"
}
choices! { JoinOrder:
    SenderLast "sender-last" "The sender joins a group that its receivers are in, as with mckey",
    ReceiverLast "receiver-last" "The receivers join a group that the sender is sending to",
    Together "together" "All join at once",
    Traffic "traffic" "One receiver joins a group that already carries traffic to the others"
}
// A format's alias is its file extension.
choices! { ReportFormat: Text "text" | "txt", Html "html", Markdown "markdown" | "md", Junit "junit" | "xml", Csv "csv",
    Openmetrics "openmetrics" | "prom"
}
choices! { ComparisonFormat:
    Text "text" | "txt", Json "json", Html "html", Markdown "markdown" | "md", Junit "junit" | "xml", Csv "csv"
}

/// Each file with its format: the one that was given, or else the one that its extension names.
pub fn formats_of<F: ValueEnum + Copy>(paths: &[PathBuf], given: Option<F>) -> anyhow::Result<Vec<(PathBuf, F)>> {
    let with_format = |path: &PathBuf| {
        let format = given.or_else(|| F::from_str(path.extension()?.to_str()?, true).ok());
        let unknown = || format!("the name {} tells no format; give --format", read::name(path));
        Ok((path.clone(), format.with_context(unknown)?))
    };
    paths.iter().map(with_format).collect()
}
