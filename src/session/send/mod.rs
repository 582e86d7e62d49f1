//! One run of a sender: join, wait for readiness, blast, collect, end.

pub mod crew;
pub mod driver;
mod find_rate;
pub mod link;
pub mod results;
mod stages;

use std::time::Duration;

use driver::Driver;
use link::{Link, Queues};

use super::{
    Draft, Observer, Result, conclude,
    interrupt::Interrupt,
    membership::{self, PORT_CHECK_GAP},
    sa_watch::{SA_PATIENCE, SaWatch},
    snapshots::Snapshots,
    station::Station,
    timer::{Ticker, Timer},
};
use crate::{
    datapath::now,
    diagnosis::Code,
    fabric::congestion::Scope,
    model::{Gates, Parameters, Ready, Standing},
    protocol::{
        SILENCE,
        message::{End, Ending, Sequel, SnapshotWish, Terms},
        roster::Wanted,
        sender::{Phase, Plan, Sender},
        wire::RunId,
    },
    report::{Report, Role, Verdict},
};

const HEARTBEAT: Duration = Duration::from_millis(250);

#[derive(Clone, Debug)]
pub struct Options {
    pub parameters: Parameters,
    pub gates: Gates,
    pub wanted: Wanted,
    pub allow_missing: bool,
    pub allow_local: bool,
    pub share_group: bool,
    pub block_loopback: bool,
    pub trace: bool,
    /// The trials of `settle` take the place of the blast.
    pub settling: bool,
    /// The paced sender does not catch up after a pause.
    pub steady: bool,
    pub timeout: Duration,
    /// How long a timed run waits for a port or a peer to come back.
    pub max_outage: Duration,
    pub sequel: Sequel,
}

impl Options {
    /// Makes the next run wait for as many receivers as this one gated, so that none misses part of a series.
    pub fn keep_receivers_of(&mut self, report: &Report) {
        if let Wanted::Any(count) = &mut self.wanted {
            *count =
                report.receivers.iter().filter(|receiver| receiver.standing == Standing::Gated).count().max(*count);
        }
    }

    fn max_silence(&self) -> Duration {
        if self.parameters.duration_us.is_some() { self.max_outage } else { SILENCE }
    }
}

/// One invocation of `send`, which its receivers serve to the end, however many runs it makes.
pub struct Invocation<'a> {
    pub station: Station,
    pub interrupt: Interrupt,
    observer: &'a dyn Observer,
    snapshots: Snapshots,
    id: u32,
}

impl<'a> Invocation<'a> {
    pub async fn new(station: Station, interrupt: Interrupt, observer: &'a dyn Observer) -> Result<Self> {
        let snapshots = Snapshots::start()?;
        snapshots.watch(&station.local, station.congestion_options()).await;
        Ok(Self { station, interrupt, observer, snapshots, id: fastrand::u32(..) })
    }

    /// Makes one run, with a fresh join. `review` sees the report before the receivers are released, and says what
    /// follows.
    pub async fn run(&mut self, options: &Options, review: impl FnOnce(&Draft) -> Sequel) -> anyhow::Result<Draft> {
        let mut report = Draft::new(Role::Send);
        self.station.describe_in(&mut report);
        (report.parameters, report.gates) = (Some(options.parameters.clone()), Some(options.gates));
        let snapshots = &self.snapshots;
        let opened = match self.station.check_size(options.parameters.size_bytes) {
            Ok(()) => open(&mut self.station, &mut self.interrupt, self.observer, self.id, options, &mut report).await,
            Err(stop) => Err(stop),
        };
        let mut driver = match opened {
            Ok(driver) => driver,
            Err(stop) => return conclude(&mut report, Err(stop)).map(|()| report),
        };
        let outcome = stages::measure(&mut driver, snapshots, &mut report).await;
        conclude(&mut report, outcome)?;
        let sequel = if report.verdict <= Verdict::Fail { review(&report) } else { Sequel::None };
        driver.finish(&report, sequel).await;
        Ok(report)
    }
}

/// Makes the queues, then joins, so that the first probe follows the join event at once.
pub async fn open<'a>(
    station: &'a mut Station,
    interrupt: &'a mut Interrupt,
    observer: &'a dyn Observer,
    invocation: u32,
    options: &'a Options,
    report: &mut Draft,
) -> Result<Driver<'a>> {
    let parameters = &options.parameters;
    let queues =
        Queues::open(station, parameters, options.wanted.count(), options.block_loopback, &mut report.findings)?;
    let mut sa = SaWatch::open(station, if parameters.ready == Ready::Sa { options.timeout } else { SA_PATIENCE })?;
    let (timer, local_port_key) = (Timer::new()?, (!options.allow_local).then(|| station.port_key()));
    let run = RunId { session: station.session(), nonce: fastrand::u32(..) };
    report.run_id = Some(run.to_string());
    let name = station.setup.groups[0];

    let membership =
        interrupt.guard(membership::join_station(station, parameters.send_only, |text| observer.note(text))).await?;
    sa.confirm(membership.first_route().gid(), station.local.port.gid, station.local.port.to_string());
    report.group = Some(membership.describe(station, name));
    let link = Link::new(station, queues, &membership, parameters.tos)?;
    let setup = &station.setup;
    let terms = Terms {
        sender: station.local.port.clone(),
        invocation,
        sequel: options.sequel,
        patience: options.timeout.max(SILENCE),
        max_silence: options.max_silence(),
        heartbeat: setup.interval.map_or(HEARTBEAT, |interval| (interval / 4).min(HEARTBEAT)),
        parameters: parameters.clone(),
        gates: options.gates,
        snapshot: SnapshotWish {
            port: setup.snapshot != Scope::None,
            switch: setup.snapshot == Scope::Switch,
            log: setup.read_congestion_log,
        },
        settling: options.settling,
    };
    let plan = Plan {
        terms,
        wanted: options.wanted.clone(),
        local_port_key,
        allow_missing: options.allow_missing,
        share_group: options.share_group,
        timeout: options.timeout,
        mtu_bytes: station.local.mtu_bytes as u16,
        joined_at: membership.groups.iter().map(|group| group.at).collect(),
    };
    Ok(Driver {
        station,
        options,
        observer,
        interrupt,
        run,
        machine: Sender::new(now(), plan, fastrand::Rng::new()),
        sa,
        crew: Default::default(),
        joined: Some((link, membership)),
        findings: Vec::new(),
        trial_states: Vec::new(),
        timer,
        port_check: Ticker::after(now(), PORT_CHECK_GAP),
    })
}

impl Driver<'_> {
    /// Tells the receivers how the run ended, and leaves the groups.
    pub async fn finish(mut self, report: &Draft, sequel: Sequel) {
        let ending = match report.verdict {
            Verdict::Pass | Verdict::Fail => Ending::Complete,
            Verdict::NotReady => Ending::NotReady,
            Verdict::Interrupted => Ending::Interrupted,
            Verdict::Error if report.findings[0].code == Code::GroupInUse => Ending::GroupInUse,
            Verdict::Error => Ending::Failed,
        };
        self.machine.finish(now(), End { ending, sequel });
        // The report is final. A receiver that is not told ends by itself.
        let told = self.turn_until(|driver, _| (driver.machine.phase() == Phase::Done).then_some(())).await;
        if let Err(membership::Halt::Stop(stop)) = told
            && stop.is_interrupt()
        {
            self.interrupt.rearm();
        }
    }
}
