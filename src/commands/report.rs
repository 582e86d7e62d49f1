//! `mcast-probe report`.

pub mod destinations;

use std::process::ExitCode;

use destinations::{Destinations, print};

use crate::{
    analysis::read,
    cli::report::{Format, ReportArgs},
    diagnosis::assess,
    report::{Report, formats, summary},
};

pub fn run(args: &ReportArgs) -> anyhow::Result<ExitCode> {
    if args.schema {
        print(&formats::schema())?;
        return Ok(ExitCode::SUCCESS);
    }
    let files = read::find(&args.files)?;
    let destinations = Destinations::prepare(&args.output, args.format, &files)?;
    let mut reports = Vec::new();
    for file in &files {
        read::each_report(file, |report| reports.push(report))?;
    }
    reports.sort_by(|a, b| a.started_at.cmp(&b.started_at));
    destinations.write(|format| render(format, &reports))?;
    if args.output.is_empty() {
        print(&render(args.format.unwrap_or(Format::Text), &reports))?;
    }
    Ok(ExitCode::SUCCESS)
}

fn render(format: Format, reports: &[Report]) -> String {
    match format {
        Format::Text => reports.iter().map(summary::full).collect::<Vec<_>>().join("\n"),
        Format::Html => formats::html::render(reports),
        Format::Markdown => formats::markdown::render(reports),
        Format::Junit => formats::junit::render(reports, |report, rows| {
            assess::receiver(report, rows).into_iter().map(Into::into).collect()
        }),
        Format::Csv => formats::csv::render(reports),
        Format::Openmetrics => formats::openmetrics::render(reports),
    }
}
