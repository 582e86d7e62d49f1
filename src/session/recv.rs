//! `recv`: follows senders, and gives a report for each run.

use std::time::Duration;

use super::{
    Result, Stop, conclude,
    endpoint::{Endpoint, Needs},
    listeners::Listening,
    process::Process,
    progress::ReceiverProgress,
    sa_watch::SA_PATIENCE,
};
use crate::{
    datapath::now,
    diagnosis::{Draft, following, peers},
    model::GroupRange,
    protocol::{
        action::Event,
        follower::{Exit, Follower, Profile},
        node::Node,
    },
    report::{Report, Role},
};

/// Senders whose packets the control queue is sized for.
const SENDERS_AT_ONCE: usize = 64;

#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// Invocations of `send` to serve; `None` serves until a signal.
    pub senders: Option<u64>,
    /// How long to wait for each; `None` waits for ever.
    pub timeout: Option<Duration>,
    pub quiet_time: Duration,
    pub queue_depth: Option<usize>,
    /// The groups that `settle` may have it join; `None` allows any.
    pub trial_groups: Option<GroupRange>,
}

/// Gives `publish` each run's report as the run ends, and one more for an end that no run explains.
pub async fn serve(
    process: &mut Process<'_>,
    options: Options,
    publish: &mut dyn FnMut(Report) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let unopened = process.draft(Role::Recv);
    let mut endpoint = match open(process, options).await {
        Ok(endpoint) => endpoint,
        Err(stop) => return publish(conclude(unopened, Err(stop))?.report),
    };
    let (mut progress, mut published) = (ReceiverProgress::default(), false);
    let stop = loop {
        let required = endpoint.process.station.setup.required;
        let check_sa = |endpoint: &Endpoint| match endpoint.sa.is_settled() {
            true => required.check_sa(endpoint.sa.status()),
            false => Ok(()),
        };
        let exit = |endpoint: &Endpoint| endpoint.node.follower.as_ref().and_then(|follower| follower.exit);
        let is_over = |endpoint: &mut Endpoint| {
            progress.show(endpoint);
            exit(endpoint).is_some() || check_sa(endpoint).is_err()
        };
        match endpoint.next(is_over).await {
            Ok(Some(event)) => {
                if let Some(draft) = report_on(&mut endpoint, event, None).await? {
                    published = true;
                    publish(draft.report)?;
                }
            }
            Ok(None) if exit(&endpoint) == Some(Exit::NobodyCame) => {
                let waited = options.timeout.unwrap_or_default();
                break peers::sender_not_heard(&blank(&endpoint).report, waited).into();
            }
            Ok(None) => match check_sa(&endpoint) {
                Ok(()) => return Ok(()),
                Err(finding) => break finding.into(),
            },
            Err(stop) => break stop,
        }
    };
    // Every open run is reported with what it has counted. Stopping a `--keep` that has served and is idle is no run.
    let mut explained = stop.is_interrupt() && options.senders.is_none() && published;
    for event in endpoint.stop() {
        if let Some(draft) = report_on(&mut endpoint, event, Some(&stop)).await? {
            explained = true;
            publish(draft.report)?;
        }
    }
    if explained {
        return Ok(());
    }
    let mut draft = blank(&endpoint);
    draft.findings.append(&mut endpoint.notes);
    publish(conclude(draft, Err(stop))?.report)
}

async fn open<'a, 'p>(process: &'a mut Process<'p>, options: Options) -> Result<Endpoint<'a, 'p>> {
    let listening = Listening { id: fastrand::u64(..), place: None, queue_depth: options.queue_depth };
    let needs =
        Needs { listening: Some(listening), peers: SENDERS_AT_ONCE, sa_patience: SA_PATIENCE, ..Needs::default() };
    Endpoint::open(process, needs, |Process { station, observer, .. }, joined_at, lanes| {
        observer.note(&format!("{} has joined {}; waiting for a sender", station.local.port, station.setup.groups[0]));
        let follower = lanes.map(|lanes| {
            let Options { senders: invocations, timeout, quiet_time, trial_groups, .. } = options;
            let queue_depths = listening.depths(station, &lanes);
            let (id, session, identity) = (listening.id, station.session(), station.identity(None));
            let profile = Profile {
                id,
                session,
                identity,
                sends: false,
                quiet_time,
                joined_at,
                queue_depths,
                trial_groups,
                invocations,
                timeout,
            };
            Follower::new(now(), profile, lanes, fastrand::Rng::new())
        });
        Node::new(None, follower, None, fastrand::Rng::new())
    })
    .await
}

fn blank(endpoint: &Endpoint) -> Draft {
    let mut draft = endpoint.process.draft(Role::Recv);
    endpoint.describe_in(&mut draft);
    draft
}

/// `own_stop` is set when this end is leaving.
async fn report_on(
    endpoint: &mut Endpoint<'_, '_>,
    event: Event,
    own_stop: Option<&Stop>,
) -> anyhow::Result<Option<Draft>> {
    let draft = match event {
        Event::Served(mut served) => {
            let mut draft = blank(endpoint);
            if served.account.details.is_empty() {
                served.account.details = endpoint.details(served.run, served.account.first_arrival()).await;
                served.account.incidents = endpoint.node.incidents().collect();
            }
            draft.report.started_at = endpoint.forget(served.run).unwrap_or(draft.report.started_at);
            following::record(&mut draft, *served, own_stop.is_some(), endpoint.process.station.setup.required);
            endpoint.notes.clear();
            draft
        }
        Event::CutShort(terms) => {
            let mut draft = blank(endpoint);
            draft.report.parameters = Some(terms.parameters);
            draft.findings.push(peers::next_run_never_began());
            draft
        }
        other => {
            match other {
                Event::Unanswered => endpoint.note(peers::sender_unanswered()),
                Event::NotWanted(sender) => endpoint.note(peers::not_wanted_by(&sender)),
                Event::OtherSession => endpoint.note(peers::other_session()),
                _ => {}
            }
            return Ok(None);
        }
    };
    conclude(draft, own_stop.cloned().map_or(Ok(()), Err)).map(Some)
}
