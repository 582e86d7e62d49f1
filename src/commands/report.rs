//! `mcast-probe report`.

use std::path::PathBuf;

use super::destinations::{Destinations, print};
use crate::{
    analysis::read,
    diagnosis::assess,
    report::{Report, formats, summary},
};

#[derive(Clone, Copy, Debug)]
pub enum ReportFormat {
    Text,
    Html,
    Markdown,
    Junit,
    Csv,
    Openmetrics,
}

pub fn schema() -> anyhow::Result<()> {
    print(&formats::schema())
}

pub fn run(
    inputs: &[PathBuf],
    outputs: &[(PathBuf, ReportFormat)],
    printed: Option<ReportFormat>,
) -> anyhow::Result<()> {
    let files = read::find(inputs)?;
    let destinations = Destinations::prepare(outputs, &files)?;
    let mut reports = Vec::new();
    for file in &files {
        read::each_report(file, |report| reports.push(report))?;
    }
    reports.sort_by(|a, b| a.started_at.cmp(&b.started_at));
    destinations.write(|format| render(format, &reports))?;
    printed.map_or(Ok(()), |format| print(&render(format, &reports)))
}

fn render(format: ReportFormat, reports: &[Report]) -> String {
    match format {
        ReportFormat::Text => reports.iter().map(summary::full).collect::<Vec<_>>().join("\n"),
        ReportFormat::Html => formats::html::render(reports),
        ReportFormat::Markdown => formats::markdown::render(reports),
        ReportFormat::Junit => formats::junit::render(reports, |report, rows| {
            assess::receiver(report, rows).into_iter().map(Into::into).collect()
        }),
        ReportFormat::Csv => formats::csv::render(reports),
        ReportFormat::Openmetrics => formats::openmetrics::render(reports),
    }
}
