//! A sender's queues and its ways to the groups: all that an outage makes it build again.

use std::sync::Arc;

use crate::{
    datapath::blast::DataQp,
    diagnosis::{Finding, host},
    model::Parameters,
    protocol::{
        message::{Message, Probe, Purpose},
        wire::RunId,
    },
    rdma::{self, Destination, QueuePair, Shape},
    session::{
        Result,
        control::{ControlPort, ControlQueues},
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

pub struct Queues {
    control: ControlQueues,
    data: Vec<DataQp>,
}

impl Queues {
    pub fn open(
        station: &Station,
        parameters: &Parameters,
        receivers: usize,
        block_loopback: bool,
        findings: &mut Vec<Finding>,
    ) -> Result<Self> {
        Self::open_with(station, parameters, receivers, block_loopback, findings, |_| Ok(())).map(|(queues, ())| queues)
    }

    /// `more` makes further queues, which shrink together with these.
    pub fn open_with<T>(
        station: &Station,
        parameters: &Parameters,
        receivers: usize,
        block_loopback: bool,
        findings: &mut Vec<Finding>,
        more: impl Fn(Share) -> rdma::Result<T>,
    ) -> Result<(Self, T)> {
        let (size, qps) = (parameters.size_bytes as usize, usize::from(parameters.qps));
        let depth = (BUFFER_BYTES / qps / size).clamp(16, DEPTH).min(station.limits.queue_depth);
        let mut refused_flag = false;
        let queues = queues::fit(station, findings, |share| {
            let shape = Shape {
                send_depth: share.of(depth),
                send_bytes: size.max(MIN_SLOT_BYTES),
                usual_bytes: size,
                recv_depth: if parameters.latency { share.of((8 * receivers).clamp(128, 512)) } else { 0 },
                recv_bytes: station.local.mtu_bytes as usize,
                block_loopback,
            };
            let control = ControlQueues::open(station, receivers, share)?;
            let data = (0..qps)
                .map(|_| QueuePair::open(&station.adapter, shape).map(|(sends, echoes)| DataQp { sends, echoes }));
            let data = data.collect::<std::result::Result<_, _>>().inspect_err(|error| {
                refused_flag = block_loopback && matches!(error.errno(), Some(libc::EOPNOTSUPP | libc::EINVAL));
            });
            Ok((Self { control, data: data? }, more(share)?))
        });
        queues.map_err(|stop| match refused_flag {
            true => host::cannot_block_loopback(&station.local.port.device).into(),
            false => stop,
        })
    }
}

pub struct Link {
    pub control: ControlPort,
    /// Empty while the send loops have them.
    pub data: Vec<DataQp>,
    pub groups: Arc<[Destination]>,
}

impl Link {
    pub fn new(station: &Station, queues: Queues, membership: &Membership, tos: Option<u8>) -> Result<Self> {
        let routes =
            membership.groups.iter().map(|group| tos.map_or(group.route, |tos| group.route.with_traffic_class(tos)));
        let groups =
            routes.map(|route| Destination::new(&station.adapter, route)).collect::<std::result::Result<_, _>>()?;
        Ok(Self {
            control: ControlPort::new(station, queues.control, membership.first_route())?,
            data: queues.data,
            groups,
        })
    }

    /// From the stream's own QP. A proof is padded to the data's size.
    pub fn probe(&mut self, run: RunId, probe: Probe, size_bytes: u32) -> rdma::Result<()> {
        let (group, qp) = (usize::from(probe.stream / probe.qps), usize::from(probe.stream % probe.qps));
        let size = if matches!(probe.purpose, Purpose::Proof { .. }) { size_bytes as usize } else { 0 };
        self.data[qp].sends.send(&self.groups[group], self.control.encode(run, Message::Probe(probe), size)).map(drop)
    }
}
