//! An endpoint's membership, its sending queues and its ways to the groups: all that an outage makes it build again.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use super::control::{ControlPort, ControlQueues};
use crate::{
    datapath::{blast::DataQp, listen::Addresses},
    diagnosis::{Finding, host},
    model::{Parameters, Qpn},
    protocol::{
        message::{Message, Probe},
        wire::RunId,
    },
    rdma::{self, Destination, QueuePair, RecvRing, Shape},
    session::{
        Result,
        listeners::{Listening, ReceiveQueues},
        membership::Membership,
        queues::{self, Share},
        station::Station,
    },
};

const DEPTH: usize = 256;
/// All send buffers together, which leaves room under an 8 MiB memlock limit for echoes and control.
const BUFFER_BYTES: usize = 2 << 20;
/// Room for a probe, where messages are smaller than one.
const MIN_SLOT_BYTES: usize = 128;

/// What a process's parts need of its endpoint.
#[derive(Default)]
pub struct Needs {
    /// Set where this end may be a source.
    pub parameters: Option<Parameters>,
    pub block_loopback: bool,
    pub send_only: bool,
    pub listening: Option<Listening>,
    /// The receive loops answer other sources than the leader.
    pub answers_every_source: bool,
    /// How many receivers may answer the blast.
    pub receivers: usize,
    /// How many peers may write to the control QP at once.
    pub peers: usize,
    /// How long to ask an SA that does not list a port.
    pub sa_patience: Duration,
}

pub struct Queues {
    control: ControlQueues,
    data: Vec<DataQp>,
    credits: Option<RecvRing>,
}

impl Queues {
    /// The receiving queues, if they are needed and `with_receiving`, shrink together with these.
    pub fn open(
        station: &Station,
        needs: &Needs,
        with_receiving: bool,
        findings: &mut Vec<Finding>,
    ) -> Result<(Self, Option<ReceiveQueues>)> {
        let mut refused_flag = false;
        let queues = queues::fit(station, findings, |share| {
            let control = ControlQueues::open(station, needs.peers, share)?;
            let data = data_qps(station, needs, share).inspect_err(|error| {
                refused_flag = needs.block_loopback && matches!(error.errno(), Some(libc::EOPNOTSUPP | libc::EINVAL));
            })?;
            let listening = needs.listening.filter(|_| with_receiving);
            let receiving = listening.map(|listening| ReceiveQueues::open(station, listening.queue_depth, share));
            Ok((Self { control, data, credits: credit_qp(station, needs, share)? }, receiving.transpose()?))
        });
        if refused_flag { Err(host::cannot_block_loopback(&station.local.port.device).into()) } else { queues }
    }
}

fn data_qps(station: &Station, needs: &Needs, share: Share) -> rdma::Result<Vec<DataQp>> {
    let Some(parameters) = &needs.parameters else { return Ok(Vec::new()) };
    let (size, qps) = (parameters.size_bytes as usize, usize::from(parameters.qps));
    let shape = Shape {
        send_depth: share.of((BUFFER_BYTES / qps / size).clamp(16, DEPTH).min(station.limits.queue_depth)),
        send_bytes: size.max(MIN_SLOT_BYTES),
        usual_bytes: size,
        recv_depth: if parameters.latency { share.of((8 * needs.receivers).clamp(128, 512)) } else { 0 },
        recv_bytes: station.local.mtu_bytes as usize,
        block_loopback: needs.block_loopback,
    };
    (0..qps).map(|_| QueuePair::open(&station.adapter, shape).map(|(sends, echoes)| DataQp { sends, echoes })).collect()
}

fn credit_qp(station: &Station, needs: &Needs, share: Share) -> rdma::Result<Option<RecvRing>> {
    let shape = Shape {
        send_depth: 1,
        send_bytes: 0,
        usual_bytes: 0,
        recv_depth: share.of((8 * needs.receivers).clamp(128, 256).min(station.limits.queue_depth)),
        recv_bytes: station.local.mtu_bytes as usize,
        block_loopback: false,
    };
    let is_needed = needs.parameters.as_ref().is_some_and(Parameters::waits_for_receivers);
    is_needed.then(|| QueuePair::open(&station.adapter, shape).map(|(_, ring)| ring)).transpose()
}

pub struct Link {
    pub control: ControlPort,
    /// Empty while the send loops have them.
    pub data: Vec<DataQp>,
    pub credits: Option<Arc<Mutex<RecvRing>>>,
    pub credit_qpn: Qpn,
    pub groups: Arc<[Destination]>,
    proof_bytes: usize,
    pub membership: Membership,
}

impl Link {
    pub fn new(
        station: &Station,
        queues: Queues,
        membership: Membership,
        needs: &Needs,
        addresses: &Addresses,
    ) -> Result<Self> {
        Ok(Self {
            control: ControlPort::new(station, queues.control, membership.first_route(), addresses.clone())?,
            data: queues.data,
            credit_qpn: queues.credits.as_ref().map(|ring| ring.queue_pair().number()).unwrap_or_default(),
            credits: queues.credits.map(|ring| Arc::new(Mutex::new(ring))),
            groups: Self::destinations(station, &membership, needs)?.into(),
            proof_bytes: needs.parameters.as_ref().map_or(0, |parameters| parameters.size_bytes as usize),
            membership,
        })
    }

    /// The way to each group, in the data's traffic class.
    pub fn destinations(station: &Station, membership: &Membership, needs: &Needs) -> rdma::Result<Vec<Destination>> {
        let tos = needs.parameters.as_ref().and_then(|parameters| parameters.tos);
        let routes = membership.groups.iter().map(|group| group.route);
        let routes = routes.map(|route| tos.map_or(route, |tos| route.with_traffic_class(tos)));
        routes.map(|route| Destination::new(&station.adapter, route)).collect()
    }

    /// From the stream's own QP. A proof is padded to the data's size.
    pub fn probe(&mut self, run: RunId, probe: Probe) -> rdma::Result<()> {
        let (stream, qps) = (usize::from(probe.stream), self.data.len());
        let Some(qp) = stream.checked_rem(qps) else { return Ok(()) };
        let packet = self.control.encode(run, Message::Probe(probe), probe.proof.map_or(0, |_| self.proof_bytes));
        self.data[qp].sends.send(&self.groups[stream / qps], packet).map(drop)
    }
}
