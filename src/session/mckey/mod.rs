//! mckey's test: join, pause, then send or count plain datagrams. There is no handshake, because a stock receiver
//! would count it as data.

mod port;
mod receive;
mod send;

use std::{net::IpAddr, time::Duration};

use nix::sys::resource::{Resource, getrlimit, setrlimit};

use super::{
    Result, Stop,
    interrupt::Interrupt,
    membership::Membership,
    queues::{self, Share},
    station::Station,
};
use crate::{
    diagnosis::{Finding, host, outages},
    model::{GroupName, PortSpace},
    rdma::{self, CmEvent, CountingRing, QueuePair, SendRing, Shape},
};

/// The longest that a transfer keeps the event loop from looking at signals and events.
const TURN: Duration = Duration::from_millis(5);

#[derive(Clone, Debug)]
pub struct Options {
    pub group: GroupName,
    pub bind: Option<IpAddr>,
    pub port_space: PortSpace,
    pub send: bool,
    pub qps: u16,
    /// For each QP. Zero, along with `bytes`, only joins.
    pub count: u64,
    pub bytes: usize,
    pub send_only: bool,
    pub block_loopback: bool,
    pub pause: Duration,
    pub timeout: Duration,
    pub quiet_time: Duration,
}

pub trait Console {
    /// One of mckey's own lines, which scripts parse.
    fn line(&self, text: &str);
    fn finding(&self, finding: &Finding);
}

pub async fn run(options: &Options, interrupt: &mut Interrupt, console: &dyn Console) -> Result<()> {
    let station = port::open(options, console)?;
    let (sends, receives) = open_queues(&station, options, console)?.into_iter().unzip();
    let names = vec![options.group; options.qps.into()];
    let refused = |errno| console.line(&format!("mckey: event: RDMA_CM_EVENT_MULTICAST_ERROR, error: -{errno}"));
    let membership = interrupt.guard(Membership::join_noting(&station, &names, options.send_only, refused)).await?;
    let test = Test { options, console, station: &station, membership: &membership };

    if options.count == 0 {
        test.perform(interrupt, test.pause(None)).await?;
        return test.check_port();
    }
    if options.send {
        send::run(&test, interrupt, sends).await?;
    } else {
        receive::run(&test, interrupt, receives).await?;
    }
    console.line("data transfers complete");
    Ok(())
}

fn open_queues(station: &Station, options: &Options, console: &dyn Console) -> Result<Vec<(SendRing, CountingRing)>> {
    // Each QP has descriptors of its own, and the usual soft limit would stop at about 340 QPs.
    let _ = getrlimit(Resource::RLIMIT_NOFILE).and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard));
    let most = options.count.min(station.limits.queue_depth as u64) as usize;
    let send_bytes = if options.send { options.bytes } else { 0 };
    let shape = |share: Share| Shape {
        send_depth: share.of(if options.send { most.min(send::DEPTH) } else { 0 }),
        send_bytes,
        usual_bytes: send_bytes,
        recv_depth: if options.send { 0 } else { share.of(most) },
        recv_bytes: station.local.mtu_bytes as usize,
        block_loopback: options.block_loopback,
    };
    let (mut findings, mut errno) = (Vec::new(), None);
    let queues = queues::fit(station, &mut findings, |share| {
        let queues = (0..options.qps).map(|_| QueuePair::open_counting(&station.adapter, shape(share)));
        queues.collect::<rdma::Result<_>>().inspect_err(|error| errno = error.errno())
    });
    findings.iter().for_each(|finding| console.finding(finding));
    if queues.is_err() && options.block_loopback && matches!(errno, Some(libc::EOPNOTSUPP | libc::EINVAL)) {
        return Err(host::cannot_block_loopback(&station.local.port.device).into());
    }
    queues
}

/// What both ends have once they have joined.
struct Test<'a> {
    options: &'a Options,
    console: &'a dyn Console,
    station: &'a Station,
    /// One join for each QP.
    membership: &'a Membership,
}

impl Test<'_> {
    /// Announces the joins, then runs `work` for as long as the membership holds and no signal comes.
    async fn perform(&self, interrupt: &mut Interrupt, work: impl Future<Output = Result<()>>) -> Result<()> {
        for route in self.membership.groups.iter().map(|group| group.route) {
            let (mgid, mlid, sl) = (route.gid(), route.lid().0, route.service_level());
            self.console.line(&format!("mckey: joined dgid: {mgid} mlid {mlid:#x} sl {sl}"));
        }
        tokio::select! {
            biased;
            outcome = interrupt.guard(work) => outcome,
            stop = self.membership_lost() => Err(stop),
        }
    }

    async fn pause(&self, then_say: Option<&str>) -> Result<()> {
        tokio::time::sleep(self.options.pause).await;
        then_say.inspect(|line| self.console.line(line));
        Ok(())
    }

    async fn membership_lost(&self) -> Stop {
        loop {
            match self.membership.next_event().await {
                Ok(CmEvent::Failed { errno, .. }) => {
                    self.console.line(&format!("mckey: event: RDMA_CM_EVENT_MULTICAST_ERROR, status: -{errno}"));
                    return self.check_port().err().unwrap_or(outages::membership_lost().into());
                }
                Ok(_) => {}
                Err(stop) => return stop,
            }
        }
    }

    /// Sends on a port that is down complete as if they had left, and RoCE has no event for it.
    fn check_port(&self) -> Result<()> {
        let active = self.station.adapter.port_state()?.active;
        if active { Ok(()) } else { Err(host::port_down(&self.station.local.port).into()) }
    }
}
