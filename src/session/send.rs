//! One run of `send`.

use super::{
    conclude,
    lead::{self, Options},
    process::Process,
};
use crate::{
    diagnosis::Draft,
    protocol::{leader::Schedule, message::NextRun},
    report::{Role, Verdict},
};

/// Makes one run, with a fresh join. `review` sees the report before the receivers are released, and says what follows.
pub async fn run(
    process: &mut Process<'_>,
    options: &Options,
    review: impl FnOnce(&Draft) -> NextRun,
) -> anyhow::Result<Draft> {
    let mut draft = process.draft(Role::Send);
    (draft.report.parameters, draft.report.gates) = (Some(options.parameters.clone()), Some(options.gates));
    let mut endpoint = match options.open(process, |_| Schedule::Blast).await {
        Ok(endpoint) => endpoint,
        Err(stop) => return conclude(draft, Err(stop)),
    };
    let outcome = lead::measure(&mut endpoint, options, &mut draft, async |_, _| Ok(())).await;
    let draft = conclude(draft, outcome)?;
    let next_run = if draft.report.verdict <= Verdict::Fail { review(&draft) } else { NextRun::None };
    lead::finish(endpoint, &draft, next_run, 0).await;
    Ok(draft)
}
