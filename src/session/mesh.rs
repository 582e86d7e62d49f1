//! One rank of `mesh`. Every rank follows, the senders are sources too, and rank 0 leads.

use std::time::Duration;

use xxhash_rust::xxh3::xxh3_64;

use super::{
    Result, conclude,
    endpoint::{Endpoint, Needs},
    lead,
    listeners::Listening,
    process::Process,
};
use crate::{
    datapath::now,
    diagnosis::{mesh, sharing},
    protocol::{
        follower::{Exit, Follower, Profile},
        leader::{Schedule, turns::Turns},
        message::{MeshPlace, NextRun},
        node::Node,
        wire::RunId,
    },
    report::{Report, Role},
};

/// The exit status of the other ranks when rank 0 cannot write its report.
const UNWRITABLE: u8 = 2;

#[derive(Clone, Debug)]
pub struct Options {
    pub rank: u16,
    /// In order, and each once.
    pub senders: Vec<u16>,
    pub all_at_once: bool,
    pub quiet_time: Duration,
    /// The user's name for it, without the launcher's job.
    pub session: Option<String>,
    pub run: lead::Options,
}

/// Returns the exit status. `publish` gets rank 0's report, or another rank's own failure, and gives the status for it.
pub async fn run(
    process: &mut Process<'_>,
    options: &Options,
    publish: &mut dyn FnMut(Report) -> anyhow::Result<u8>,
) -> anyhow::Result<u8> {
    let mut draft = process.draft(Role::Mesh);
    draft.report.session = options.session.clone();
    (draft.report.parameters, draft.report.gates) = (Some(options.run.parameters.clone()), Some(options.run.gates));
    let mut endpoint = match open(process, options).await {
        Ok(endpoint) => endpoint,
        Err(stop) => return publish(conclude(draft, Err(stop))?.report),
    };
    if options.rank == 0 {
        let outcome = lead::measure(&mut endpoint, &options.run, &mut draft, async |_, _| Ok(())).await;
        let draft = conclude(draft, outcome)?;
        // A launcher may kill the whole job when any rank fails, so the report is out before the others are released.
        let status = publish(draft.report.clone());
        lead::finish(endpoint, &draft, NextRun::None, *status.as_ref().unwrap_or(&UNWRITABLE)).await;
        return status;
    }
    let exit = |endpoint: &Endpoint| endpoint.node.follower.as_ref().and_then(|follower| follower.exit);
    let stop = loop {
        let turned = endpoint.next(|endpoint| exit(endpoint).is_some()).await;
        match (turned, exit(&endpoint)) {
            (_, Some(Exit::Told(status))) => return Ok(status),
            (Err(stop), _) => break stop,
            (Ok(Some(_)), _) => {}
            (Ok(None), Some(Exit::GroupInUse(packets))) => {
                break sharing::group_in_use(&endpoint.process.station.local.port, packets).into();
            }
            (Ok(None), Some(Exit::Rank0Silent)) => break mesh::rank_0_silent().into(),
            (Ok(None), _) => {
                endpoint.describe_in(&mut draft);
                break mesh::rank_0_not_heard(&draft.report, options.run.timeout).into();
            }
        }
    };
    endpoint.stop();
    publish(conclude(draft, Err(stop))?.report)
}

async fn open<'a, 'p>(process: &'a mut Process<'p>, options: &Options) -> Result<Endpoint<'a, 'p>> {
    let Options { rank, senders, all_at_once, quiet_time, run: lead, .. } = options;
    let shared = (lead.wanted.count(), senders, all_at_once, &lead.parameters);
    let flags = xxh3_64(&postcard::to_stdvec(&shared).expect("a Vec takes any flags"));
    let place = MeshPlace::new(*rank, flags, fastrand::u32(..));
    let (own, id) = (RunId { session: process.station.session(), nonce: place.nonce }, fastrand::u64(..));
    let (listening, listed) = (Listening { id, place: Some(place), queue_depth: None }, lead.vet(process).await?);
    let needs = Needs {
        listening: Some(listening),
        answers_every_source: lead.parameters.latency,
        peers: if *rank == 0 { lead.wanted.count() } else { 1 },
        ..lead.needs()
    };
    Endpoint::open(process, needs, |process, joined_at, lanes| {
        let turns = || Schedule::Turns(Turns::new(senders.clone(), *all_at_once, flags, &lead.parameters));
        let leader = (*rank == 0).then(|| lead.leader(process, own, &joined_at, listed, turns()));
        let sends = senders.contains(rank);
        let source = sends.then(|| lead.source(own, &joined_at, Some(senders.len())));
        let follower = lanes.map(|lanes| {
            let (identity, session) = (process.station.identity(Some(place)), own.session);
            let (quiet_time, invocations, timeout) = (*quiet_time, Some(1), Some(lead.timeout));
            let (queue_depths, trial_groups) = (listening.depths(&process.station, &lanes), None);
            let profile = Profile {
                id,
                session,
                identity,
                sends,
                quiet_time,
                joined_at,
                queue_depths,
                trial_groups,
                invocations,
                timeout,
            };
            Follower::new(now(), profile, lanes, fastrand::Rng::new())
        });
        Node::new(leader, follower, source, fastrand::Rng::new())
    })
    .await
}
