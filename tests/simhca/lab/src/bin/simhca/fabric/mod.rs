//! The fabric process: every host's kernel, and ibsim's one client on their behalf.
//!
//! One thread owns all state. Each connection has a reader and a writer thread, so neither a
//! stopped program nor ibsim can block it.

mod congestion;
mod groups;
mod ibsim;
mod managers;
mod ports;
mod relay;

use anyhow::Context;
use groups::{Member, Owner};
use ports::Port;
use relay::{Asker, Relay};
use simhca::link::Link;
use simhca::mapping::Mapping;
use simhca::message::{Notice, Request};
use simhca::paths::{Journal, Lab};
use simhca::subnet::Subnet;
use std::collections::HashMap;
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{fs, thread};

pub struct Setup {
    pub narrow: Vec<usize>,
    pub mlids: u16,
    /// `None` leaves congestion control unsupported.
    pub cc_key: Option<u64>,
}

enum Input {
    Connected(mpsc::Sender<Notice>),
    Request(Request),
    Closed,
}

struct Client {
    outbox: mpsc::Sender<Notice>,
    host: Option<usize>,
    port_events: bool,
}

struct Fabric {
    lab: Lab,
    subnet: Mapping<Subnet>,
    journal: Journal,
    ibsim: ibsim::Ibsim,
    managers: managers::Managers,
    congestion: congestion::Model,
    relay: Relay,
    clients: HashMap<u32, Client>,
    ports: HashMap<usize, Port>,
    /// When IPoIB next tries a broadcast group, by host and P_Key.
    ipoib_retries: std::collections::BTreeSet<(Instant, usize, u16)>,
}

/// Makes a child die with the thread that starts it, even if the lab is killed outright.
pub fn tied(command: &mut Command) -> &mut Command {
    use nix::sys::signal::{SigSet, Signal};
    // SAFETY: both are plain system calls, which are safe between fork and exec.
    unsafe {
        command.pre_exec(|| {
            SigSet::empty().thread_set_mask()?;
            Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?)
        })
    }
}

/// Starts ibsim, and serves the lab's socket until the process ends.
pub fn start(lab: &Lab, subnet: Mapping<Subnet>, setup: &Setup) -> anyhow::Result<()> {
    let listener = UnixListener::bind(lab.socket())?;
    let mut fabric = Fabric {
        lab: lab.clone(),
        journal: Journal::open(lab)?,
        ibsim: ibsim::Ibsim::start(lab, subnet.topology(), setup)?,
        managers: managers::Managers::default(),
        congestion: congestion::Model::new(setup.cc_key),
        relay: Relay::default(),
        clients: HashMap::new(),
        ports: HashMap::new(),
        ipoib_retries: Default::default(),
        subnet,
    };
    let (inputs, inbox) = mpsc::channel();
    thread::spawn(move || {
        for (client, stream) in (1..).zip(listener.incoming().flatten()) {
            serve(client, Arc::new(stream.into()), inputs.clone());
        }
    });
    thread::spawn(move || {
        loop {
            let wait = fabric.run_timers();
            if let Ok((client, input)) = inbox.recv_timeout(wait) {
                fabric.handle(client, input);
            }
        }
    });
    Ok(())
}

fn serve(client: u32, link: Arc<Link>, inputs: mpsc::Sender<(u32, Input)>) {
    let (outbox, notices) = mpsc::channel::<Notice>();
    let writer = Arc::clone(&link);
    thread::spawn(move || notices.iter().try_for_each(|notice| writer.send(&notice)));
    thread::spawn(move || {
        let requests = std::iter::from_fn(|| link.receive(None).ok()).map(Input::Request);
        let mut life = [Input::Connected(outbox)].into_iter().chain(requests).chain([Input::Closed]);
        life.try_for_each(|input| inputs.send((client, input))).is_ok()
    });
}

impl Fabric {
    fn tell(&self, client: u32, notice: Notice) {
        if let Some(client) = self.clients.get(&client) {
            // A program that has ended is about to be seen as `Closed`.
            let _ = client.outbox.send(notice);
        }
    }

    /// Does what is due, and returns how long nothing else is.
    fn run_timers(&mut self) -> Duration {
        let now = Instant::now();
        while let Some(&(_, host, pkey)) = self.ipoib_retries.first().filter(|retry| retry.0 <= now) {
            self.ipoib_retries.pop_first();
            self.join_broadcast(host, pkey);
        }
        self.expire_mads(now);
        let next = self.relay.next_deadline().into_iter().chain(self.ipoib_retries.first().map(|retry| retry.0)).min();
        next.map_or(Duration::MAX, |next| next.saturating_duration_since(now))
    }

    fn handle(&mut self, client: u32, input: Input) {
        match input {
            Input::Connected(outbox) => {
                drop(self.clients.insert(client, Client { outbox, host: None, port_events: false }))
            }
            Input::Closed => self.close(client),
            Input::Request(request) => {
                if let Err(error) = self.obey(client, request) {
                    self.tell(client, Notice::Done(Err(format!("{error:#}"))));
                }
            }
        }
    }

    fn obey(&mut self, client: u32, request: Request) -> anyhow::Result<()> {
        let own_host = self.clients[&client].host;
        let own_host = || own_host.context("this connection belongs to no host");
        match request {
            Request::Open { host, port_events } => {
                self.watch(host)?;
                self.clients
                    .entry(client)
                    .and_modify(|entry| (entry.host, entry.port_events) = (Some(host), port_events));
                self.tell(client, Notice::Opened { client });
            }
            Request::StartIpoib { pkey } => self.start_ipoib(own_host()?, pkey, client)?,
            Request::Join(join) => self.join(own_host()?, client, &join),
            Request::Leave { token } => {
                self.leave(own_host()?, |member: &Member| member.owner == Owner::Program { client, token });
            }
            Request::Mad(mad) => self.send_mad(own_host()?, Asker::Program(client), mad),
            Request::Echo(notice) => self.tell(client, notice),
            Request::Console(command) => {
                let answer = self.console(&command)?;
                self.tell(client, Notice::Done(Ok(answer)));
            }
            Request::StartSm { host, options } => {
                let pid = self.managers.start(&self.lab, &self.subnet.topology().host_name(host), &options)?;
                self.tell(client, Notice::Done(Ok(pid.to_string())));
            }
            Request::SignalSm { host, signal } => {
                self.managers.signal(&mut self.ibsim, &self.subnet.topology().host_name(host), signal)?;
                self.tell(client, Notice::Done(Ok(String::new())));
            }
            Request::PortChanged { host, reregister } => self.port_changed(host, reregister),
            Request::Answer(mad) => self.answer(mad),
        }
        Ok(())
    }

    /// Releases what a program held, as the kernel does when its descriptors close.
    fn close(&mut self, client: u32) {
        let Some(Client { host: Some(host), .. }) = self.clients.remove(&client) else { return };
        for qp in self.subnet.hosts[host].used_qps().iter().filter(|qp| qp.load(SeqCst) >> 32 == u64::from(client)) {
            qp.store(0, SeqCst);
            self.subnet.changed();
        }
        self.leave(host, |member| matches!(member.owner, Owner::Program { client: owner, .. } if owner == client));
        self.relay.cancel(Asker::Program(client));
        // Only a connection that made queues has a folder.
        let _ = fs::remove_dir_all(self.lab.client(client));
    }
}
