//! The ibsim process: its topology file, its console and its client sockets.

use super::{Setup, tied};
use anyhow::{Context, bail, ensure};
use simhca::mad::{self, control, packet};
use simhca::message::OutgoingMad;
use simhca::paths::{LAB_VARIABLE, Lab};
use simhca::topology::{Node, Topology};
use std::collections::VecDeque;
use std::fmt::Write as _;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::os::unix::process::CommandExt;
use std::process::{ChildStdin, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

/// ibsim takes ten clients. The rest are left for subnet managers.
const SEATS: usize = 5;
const PROMPT: &[u8] = b"sim> ";
/// ibsim reads console lines into a buffer of 128 bytes.
const LONGEST_COMMAND: usize = 125;
const DEADLINE: Duration = Duration::from_secs(20);

/// One of ibsim's client slots, attached to a host's port.
struct Seat {
    host: usize,
    id: u32,
    socket: UnixDatagram,
}

pub struct Ibsim {
    name: String,
    topology: Topology,
    input: ChildStdin,
    output: ChildStdout,
    control: UnixDatagram,
    /// Least recently used first.
    seats: VecDeque<Seat>,
    /// Stands in for a process id in socket names, so it starts above any real one.
    next_socket: u32,
}

fn describe(topology: Topology, narrow: &[usize]) -> String {
    let mut text = String::new();
    for node in topology.nodes() {
        let kind = if matches!(node, Node::Host(_)) { "Hca" } else { "Switch" };
        let _ = writeln!(text, "{kind} {} \"{}\"", topology.ports(node), topology.name(node));
        for (port, (peer, peer_port)) in (1..).map_while(|port| Some(port).zip(topology.peer(node, port))) {
            let is_narrow = narrow.iter().any(|&host| [node, peer].contains(&Node::Host(host)));
            let width = if is_narrow { " w=1" } else { "" };
            let _ = writeln!(text, "[{port}] \"{}\"[{peer_port}]{width}", topology.name(peer));
        }
        text.push('\n');
    }
    text
}

fn address(name: &str, suffix: &str) -> std::io::Result<SocketAddr> {
    // ibsim counts the terminating NUL as part of the name.
    SocketAddr::from_abstract_name(format!("{name}:{suffix}\0"))
}

impl Ibsim {
    pub fn start(lab: &Lab, topology: Topology, setup: &Setup) -> anyhow::Result<Self> {
        let (file, log) = (lab.0.join("topology"), lab.0.join("ibsim.log"));
        fs::write(&file, describe(topology, &setup.narrow))?;
        let ports: usize = topology.nodes().map(|node| topology.ports(node) + 1).sum();
        let limits = [("-N", topology.nodes().count()), ("-S", topology.switches()), ("-P", ports)];
        let name = lab.ibsim_name();
        let mut child = tied(&mut Command::new("ibsim"))
            .args(limits.into_iter().flat_map(|(flag, count)| [flag.to_owned(), (count + 1).to_string()]))
            .args(["-M", &setup.mlids.next_multiple_of(32).to_string(), "-s"])
            .arg(file)
            .env("LD_PRELOAD", crate::artefact("libsimhca_tap.so")?)
            .envs([("SIMHCA_TAP", "ibsim"), ("IBSIM_SOCKNAME", &name)])
            .env(LAB_VARIABLE, &lab.0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(File::create(&log)?)
            .process_group(0)
            .spawn()
            .context("cannot run ibsim (Debian: ibsim-utils)")?;
        let (input, output) = child.stdin.take().zip(child.stdout.take()).context("ibsim has no console")?;
        let control = UnixDatagram::bind_addr(&address(&name, "fabric")?)?;
        control.set_read_timeout(Some(DEADLINE))?;
        let mut ibsim = Self { name, topology, input, output, control, seats: VecDeque::new(), next_socket: 1 << 30 };
        // It opens its sockets between the first prompt and the first command.
        ibsim
            .read_answer()
            .and_then(|_| ibsim.console(""))
            .with_context(|| fs::read_to_string(log).unwrap_or_default())?;
        ibsim.control.connect_addr(&address(&ibsim.name, "ctl")?)?;
        Ok(ibsim)
    }

    fn read_answer(&mut self) -> anyhow::Result<String> {
        let mut answer = Vec::new();
        while !answer.ends_with(PROMPT) {
            let mut chunk = [0; 4096];
            match self.output.read(&mut chunk)? {
                0 => bail!("ibsim ended: {}", String::from_utf8_lossy(&answer)),
                count => answer.extend(&chunk[..count]),
            }
        }
        Ok(String::from_utf8_lossy(&answer[..answer.len() - PROMPT.len()]).into_owned())
    }

    pub fn console(&mut self, command: &str) -> anyhow::Result<String> {
        ensure!(command.len() <= LONGEST_COMMAND && !command.contains('\n'), "ibsim takes one short line at a time");
        self.input.write_all(format!("{command}\n").as_bytes())?;
        self.read_answer()
    }

    /// Exchanges a `struct sim_ctl`, and returns the first word of the answer's data.
    fn control(&self, kind: u32, client: u32, data: &[u8]) -> anyhow::Result<u32> {
        let mut message = [0xdead_beef, client, kind, data.len() as u32].map(u32::to_ne_bytes).concat();
        message.extend(data);
        message.resize(control::SIZE, 0);
        self.control.send(&message)?;
        self.control.recv(&mut message)?;
        let word = |at: usize| u32::from_ne_bytes(mad::be32(&message, at).to_be_bytes());
        ensure!(word(8) == kind, "ibsim has no room for another client");
        Ok(word(16))
    }

    fn vacate(&self, seat: &Seat) -> anyhow::Result<()> {
        // ibsim must read what was sent from this port before the seat moves to another.
        let start = Instant::now();
        let mut unread: libc::c_int = 0;
        // SAFETY: TIOCOUTQ stores one int.
        while unsafe { libc::ioctl(seat.socket.as_raw_fd(), libc::TIOCOUTQ, &mut unread) } == 0 && unread > 0 {
            ensure!(start.elapsed() < DEADLINE, "ibsim has stopped reading");
            std::thread::sleep(Duration::from_micros(10));
        }
        self.control(control::DISCONNECT, seat.id, &[]).map(drop)
    }

    fn take_seat(&mut self, host: usize) -> anyhow::Result<Seat> {
        if let Some(seat) = self.seats.iter().position(|seat| seat.host == host).and_then(|at| self.seats.remove(at)) {
            return Ok(seat);
        }
        if self.seats.len() == SEATS
            && let Some(oldest) = self.seats.pop_front()
        {
            self.vacate(&oldest)?;
        }
        self.next_socket += 1;
        let socket = UnixDatagram::bind_addr(&address(&self.name, &format!("in{}", self.next_socket))?)?;
        let mut client_info = [self.next_socket, 0, 0].map(u32::to_ne_bytes).concat();
        client_info.extend(self.topology.host_name(host).bytes());
        let id = self.control(control::CONNECT, 0, &client_info)?;
        socket.connect_addr(&address(&self.name, &format!("out{id}"))?)?;
        Ok(Seat { host, id, socket })
    }

    /// Puts a MAD on the wire at a host's port. Any answer comes back through the tap.
    pub fn transmit(&mut self, host: usize, request: &OutgoingMad, transaction: u32) -> anyhow::Result<()> {
        let mut bytes = [0; packet::SIZE];
        mad::put(&mut bytes, packet::DLID, request.lid.to_be_bytes());
        // ibsim fills in a source LID of 0.
        mad::put(&mut bytes, packet::SLID, if request.lid == 0xffff { [0xff; 2] } else { [0; 2] });
        mad::put(&mut bytes, packet::DQP, request.qpn.to_be_bytes());
        mad::put(&mut bytes, packet::SQP, request.qpn.to_be_bytes());
        mad::put(&mut bytes, packet::LENGTH, (mad::SIZE as u64).to_be_bytes());
        bytes[packet::MAD..].copy_from_slice(&request.bytes);
        mad::put(&mut bytes, packet::MAD + 10, mad::RELAY_MARK);
        mad::put(&mut bytes, packet::MAD + 12, transaction.to_be_bytes());
        let seat = self.take_seat(host)?;
        let sent = seat.socket.send(&bytes);
        self.seats.push_back(seat);
        Ok(sent.map(drop)?)
    }
}
