//! The lab's OpenSM processes.

use super::ibsim::Ibsim;
use super::tied;
use anyhow::{Context, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use simhca::paths::{LAB_VARIABLE, Lab};
use std::collections::HashMap;
use std::fs;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

/// Process ids by host name.
#[derive(Default)]
pub struct Managers(HashMap<String, Pid>);

/// Where Debian keeps the library through which OpenSM reaches ibsim. The loader expands `$LIB`.
const UMAD2SIM: &str = "/usr/$LIB/umad2sim/libumad2sim.so";

impl Managers {
    pub fn start(&mut self, lab: &Lab, host: &str, options: &[String]) -> anyhow::Result<Pid> {
        ensure!(self.0.get(host).is_none_or(|&pid| kill(pid, None).is_err()), "{host} already runs an OpenSM");
        // The folder outlives the process, so that a restarted SM finds its cache of LIDs.
        let folder = lab.0.join(format!("opensm-{host}"));
        fs::create_dir_all(&folder)?;
        let configuration = folder.join("opensm.conf");
        fs::write(&configuration, fs::read_to_string(lab.sm_options())? + &options.join("\n") + "\n")?;
        fs::write(lab.sm_log(host), "")?;
        let preload = format!("{} {UMAD2SIM}", crate::artefact("libsimhca_tap.so")?.display());
        let child = tied(&mut Command::new("opensm"))
            .arg("-F")
            .arg(configuration)
            .arg("-P")
            .arg(lab.partitions())
            .args(["-d2", "-f"])
            .arg(lab.sm_log(host))
            .envs([("LD_PRELOAD", preload), ("SIM_HOST", host.to_owned()), ("IBSIM_SOCKNAME", lab.ibsim_name())])
            .envs([("OSM_CACHE_DIR", &folder), ("OSM_TMP_DIR", &folder), (LAB_VARIABLE, &lab.0)])
            .current_dir(&folder)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(fs::File::options().append(true).open(lab.sm_log(host))?)
            .process_group(0)
            .spawn()
            .context("cannot run opensm (Debian: opensm)")?;
        let pid = Pid::from_raw(child.id() as i32);
        self.0.insert(host.to_owned(), pid);
        Ok(pid)
    }

    /// Signal 0 only checks that it runs.
    pub fn signal(&mut self, ibsim: &mut Ibsim, host: &str, signal: i32) -> anyhow::Result<()> {
        let pid = *self.0.get(host).with_context(|| format!("{host} runs no OpenSM"))?;
        kill(pid, Signal::try_from(signal).ok())?;
        if signal == libc::SIGKILL {
            self.0.remove(host);
            // ibsim would keep the dead client's slot, and pass it the packets of its successor.
            let clients = ibsim.console("Attached")?;
            let mut entries = clients.lines().filter_map(|line| line.strip_prefix("Client ")?.split_once(": pid "));
            if let Some((slot, _)) = entries.find(|(_, rest)| rest.starts_with(&format!("{pid} "))) {
                ibsim.console(&format!("X {slot}"))?;
            }
        }
        Ok(())
    }
}
