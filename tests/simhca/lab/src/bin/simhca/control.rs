//! `labctl`: sweeps, subnet managers, ibsim's console and faults.

use anyhow::{Context, bail, ensure};
use simhca::link::Link;
use simhca::mad;
use simhca::mapping::Mapping;
use simhca::message::{Notice, OutgoingMad, Request};
use simhca::paths::Lab;
use simhca::settings::parse_hex;
use simhca::subnet::{FIRST_MLID, Faults, MLIDS, Subnet};
use simhca::topology::Node;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

pub const FIRST_SM_HOST: &str = "h0-0";
const SM_DEADLINE: Duration = Duration::from_secs(120);
const SWEEP_ENDED: &str = "SUBNET UP";

#[derive(clap::Subcommand)]
pub enum Action {
    /// Prints a host's IPoIB address
    Address { host: String },
    /// Prints a host's LID
    Lid { host: String },
    /// Starts a heavy sweep, and returns once it is under way
    Sweep {
        /// Return when it has ended
        #[arg(long)]
        wait: bool,
        /// Keep it from getting on until `release-sweep`. The SA answers meanwhile, and no switch is programmed.
        #[arg(long, conflicts_with = "wait")]
        hold: bool,
    },
    /// Lets a held sweep go on, and returns when it has ended
    ReleaseSweep,
    /// Starts an OpenSM, and returns once it is master or standby
    StartSm {
        #[arg(default_value = FIRST_SM_HOST)]
        host: String,
        /// A further line for its opensm.conf
        #[arg(long, value_name = "LINE")]
        sm_option: Vec<String>,
    },
    /// Kills an OpenSM
    KillSm(Sm),
    /// Freezes an OpenSM, so that the SA is silent
    StopSm(Sm),
    /// Thaws an OpenSM
    ResumeSm(Sm),
    /// Gives ibsim a console command, and prints its answer
    Console { command: String },
    /// Drops a share of the data packets that reach a host
    Loss {
        host: String,
        percent: f64,
        #[arg(long, default_value_t = 1)]
        seed: u64,
    },
    /// Drops the data packets that reach a host beyond this many a second; 0 lifts the cap
    Cap { host: String, rate: u64 },
    /// Drops all data packets to or from a host, while its port stays active
    Cut { host: String, direction: Direction },
    /// Keeps a host's late sends in their queues, as a link without credits does
    HoldSends { host: String },
    /// Lets them go
    ReleaseSends { host: String },
    /// Makes the switches drop a group's packets for this long after each change to its tree; 0s ends all such waits
    SlowTables {
        #[arg(value_parser = humantime::parse_duration)]
        delay: Duration,
    },
    /// Prints the ports to which each switch forwards an MLID
    Tree {
        #[arg(value_parser = parse_hex)]
        mlid: u64,
    },
    /// Clears an MLID from one switch's table, behind the SM's back
    Forget {
        switch: String,
        #[arg(value_parser = parse_hex)]
        mlid: u64,
    },
    /// Joins groups on behalf of many ports
    Storm(crate::storm::Options),
}

#[derive(clap::Args)]
pub struct Sm {
    #[arg(default_value = FIRST_SM_HOST)]
    host: String,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Direction {
    In,
    Out,
    Both,
    None,
}

pub struct Controller {
    lab: Lab,
    pub subnet: Mapping<Subnet>,
}

fn wait_until(what: &str, mut done: impl FnMut() -> anyhow::Result<bool>) -> anyhow::Result<()> {
    let start = Instant::now();
    while !done()? {
        ensure!(start.elapsed() < SM_DEADLINE, "{what} within {} s", SM_DEADLINE.as_secs());
        std::thread::sleep(Duration::from_millis(1).max(start.elapsed() / 50));
    }
    Ok(())
}

fn table_entry(mlid: u64) -> anyhow::Result<usize> {
    (mlid as usize).checked_sub(FIRST_MLID.into()).filter(|&entry| entry < MLIDS).context("not an MLID")
}

impl Controller {
    pub fn new(lab: Lab) -> anyhow::Result<Self> {
        Ok(Self { subnet: Subnet::open(&lab).context("the lab has ended")?, lab })
    }

    pub fn from_environment() -> anyhow::Result<Self> {
        Self::new(Lab::from_environment().context("this works only inside `scripts/lab ib`")?)
    }

    pub fn open(&self, host: usize) -> anyhow::Result<Link> {
        Ok(Link::open(&self.lab, host, false)?.0)
    }

    fn ask(&self, request: &Request) -> anyhow::Result<String> {
        Link::connect(&self.lab)?.ask(request)
    }

    fn host(&self, name: &str) -> anyhow::Result<usize> {
        self.subnet.topology().host(name)
    }

    fn sm_log(&self, host: &str) -> String {
        String::from_utf8_lossy(&std::fs::read(self.lab.sm_log(host)).unwrap_or_default()).into_owned()
    }

    /// Returns the new OpenSM's process id.
    pub fn start_sm(&self, name: &str, options: Vec<String>) -> anyhow::Result<String> {
        let host = self.host(name)?;
        let pid = self.ask(&Request::StartSm { host, options })?;
        wait_until("OpenSM did not come up", || {
            let log = self.sm_log(name);
            if self.ask(&Request::SignalSm { host, signal: 0 }).is_err() {
                bail!("OpenSM ended:\n{log}");
            }
            Ok(log.contains(SWEEP_ENDED) || log.contains("Entering STANDBY state"))
        })?;
        Ok(pid)
    }

    fn signal_sm(&self, host: &str, signal: i32) -> anyhow::Result<()> {
        self.ask(&Request::SignalSm { host: self.host(host)?, signal }).map(drop)
    }

    fn master(&self) -> anyhow::Result<String> {
        let topology = self.subnet.topology();
        let mut active = self.subnet.hosts[..topology.hosts()].iter().filter(|port| port.is_active());
        let master = active.find_map(|port| self.subnet.node_at(port.sm_lid.load(SeqCst)));
        Ok(topology.name(master.context("the subnet has no SM")?))
    }

    fn start_sweep(&self) -> anyhow::Result<()> {
        let discovered = || self.subnet.nodes_discovered.load(SeqCst);
        let before = discovered();
        self.signal_sm(&self.master()?, libc::SIGHUP)?;
        wait_until("no sweep began", || Ok(discovered() > before))
    }

    /// Waits for the end of the sweep that `start` sets going.
    fn finish_sweep(&self, start: impl FnOnce() -> anyhow::Result<()>) -> anyhow::Result<()> {
        let master = self.master()?;
        let sweeps = || self.sm_log(&master).matches(SWEEP_ENDED).count();
        let before = sweeps();
        start()?;
        wait_until("the sweep did not end", || Ok(sweeps() > before))
    }

    fn set_faults(&self, host: &str, change: impl FnOnce(&Faults)) -> anyhow::Result<()> {
        change(&self.subnet.hosts[self.host(host)?].faults);
        self.subnet.changed();
        Ok(())
    }

    fn forget(&self, name: &str, mlid: u64) -> anyhow::Result<()> {
        const MULTICAST_TABLE: u16 = 0x1b;
        const BLOCK: usize = 32;
        let (entry, topology) = (table_entry(mlid)?, self.subnet.topology());
        let Some(node @ Node::Switch(switch)) = topology.find(name) else { bail!("{name} is not a switch") };
        let lid = (1..FIRST_MLID).find(|&lid| self.subnet.node_at(lid) == Some(node)).context("it has no LID")?;
        let link = self.open(0)?;
        for position in 0..=topology.ports(node) / 16 {
            let mut smp = vec![0; mad::SIZE];
            mad::put(&mut smp, 0, [1, mad::LID_ROUTED, 1, mad::SET]);
            mad::put(&mut smp, 16, MULTICAST_TABLE.to_be_bytes());
            mad::put(&mut smp, 20, (((position << 28) | (entry / BLOCK)) as u32).to_be_bytes());
            for kept in (entry / BLOCK * BLOCK..).take(BLOCK).filter(|&other| other != entry) {
                let mask = self.subnet.switches[switch].mft[kept][position].load(SeqCst);
                mad::put(&mut smp, mad::SMP_DATA + kept % BLOCK * 2, mask.to_be_bytes());
            }
            link.send(&Request::Mad(OutgoingMad { qpn: 0, qkey: 0, ..OutgoingMad::to_sa(lid, 0, smp) }))?;
            ensure!(matches!(link.receive(None)?, Notice::Mad(reply) if reply.status == 0), "{name} did not answer");
        }
        Ok(())
    }

    fn print_tree(&self, mlid: u64) -> anyhow::Result<()> {
        let entry = table_entry(mlid)?;
        let topology = self.subnet.topology();
        for (index, switch) in self.subnet.switches[..topology.switches()].iter().enumerate() {
            let ports = switch.port_list(entry);
            if ports != "-" {
                println!("{} {ports}", topology.name(Node::Switch(index)));
            }
        }
        Ok(())
    }
}

pub fn run(action: Action) -> anyhow::Result<()> {
    let lab = Controller::from_environment()?;
    match action {
        Action::Address { host } => println!("{}", lab.subnet.topology().address(lab.host(&host)?)),
        Action::Lid { host } => println!("{}", lab.subnet.hosts[lab.host(&host)?].lid.load(SeqCst)),
        Action::Sweep { wait: true, .. } => lab.finish_sweep(|| lab.start_sweep())?,
        Action::Sweep { hold, .. } => {
            lab.subnet.sweeps_held.fetch_or(hold, SeqCst);
            lab.start_sweep()?;
        }
        Action::ReleaseSweep => lab.finish_sweep(|| {
            ensure!(lab.subnet.sweeps_held.swap(false, SeqCst), "no sweep is held");
            Ok(())
        })?,
        Action::StartSm { host, sm_option } => println!("{}", lab.start_sm(&host, sm_option)?),
        Action::KillSm(sm) => lab.signal_sm(&sm.host, libc::SIGKILL)?,
        Action::StopSm(sm) => lab.signal_sm(&sm.host, libc::SIGSTOP)?,
        Action::ResumeSm(sm) => lab.signal_sm(&sm.host, libc::SIGCONT)?,
        Action::Console { command } => print!("{}", lab.ask(&Request::Console(command))?),
        Action::Loss { host, percent, seed } => {
            ensure!((0.0..=100.0).contains(&percent), "the loss must be 0 to 100 percent");
            lab.set_faults(&host, |faults| {
                faults.loss_state.store(seed, SeqCst);
                faults.loss.store((percent / 100.0 * 2_f64.powi(32)) as u64, SeqCst);
            })?;
        }
        Action::Cap { host, rate } => {
            lab.set_faults(&host, |faults| {
                faults.gap_ns.store(1_000_000_000_u64.checked_div(rate).unwrap_or(0), SeqCst)
            })?;
        }
        Action::Cut { host, direction } => lab.set_faults(&host, |faults| {
            faults.cut_in.store(matches!(direction, Direction::In | Direction::Both), SeqCst);
            faults.cut_out.store(matches!(direction, Direction::Out | Direction::Both), SeqCst);
        })?,
        Action::HoldSends { host } => lab.set_faults(&host, |faults| faults.sends_held.store(true, SeqCst))?,
        Action::ReleaseSends { host } => lab.set_faults(&host, |faults| faults.sends_held.store(false, SeqCst))?,
        Action::SlowTables { delay } => {
            lab.subnet.table_delay_ns.store(delay.as_nanos().try_into()?, SeqCst);
            if delay.is_zero() {
                lab.subnet.mlid_settled_ns.iter().for_each(|time| time.store(0, SeqCst));
            }
        }
        Action::Tree { mlid } => lab.print_tree(mlid)?,
        Action::Forget { switch, mlid } => lab.forget(&switch, mlid)?,
        Action::Storm(options) => crate::storm::run(&lab, &options)?,
    }
    Ok(())
}
