//! The files in a lab's folder.

use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;

/// The environment variable that names the folder.
pub const LAB_VARIABLE: &str = "SIMHCA_LAB";

#[derive(Clone)]
pub struct Lab(pub PathBuf);

impl Lab {
    pub fn from_environment() -> Option<Self> {
        std::env::var_os(LAB_VARIABLE).map(|folder| Self(folder.into()))
    }

    pub fn socket(&self) -> PathBuf {
        self.0.join("fabric.sock")
    }

    pub fn subnet(&self) -> PathBuf {
        self.0.join("subnet")
    }

    pub fn journal(&self) -> PathBuf {
        self.0.join("journal")
    }

    pub fn partitions(&self) -> PathBuf {
        self.0.join("partitions.conf")
    }

    /// The options that every OpenSM of this lab starts with.
    pub fn sm_options(&self) -> PathBuf {
        self.0.join("opensm.conf")
    }

    pub fn sm_log(&self, host: &str) -> PathBuf {
        self.0.join(format!("opensm-{host}.log"))
    }

    /// The whole of an SA reply that ibsim is about to cut.
    pub fn long_reply(&self, transaction: u32) -> PathBuf {
        self.0.join(format!("reply-{transaction}"))
    }

    /// The queues of one process. The fabric removes the folder when that process ends.
    pub fn client(&self, client: u32) -> PathBuf {
        self.0.join(format!("client-{client}"))
    }

    /// Stands for /sys/class/infiniband/DEVICE on that host.
    pub fn sysfs(&self, host: &str) -> PathBuf {
        self.0.join(format!("sys/{host}/class/infiniband/{}", crate::sysfs::DEVICE))
    }

    /// The prefix of ibsim's abstract sockets, unique to this lab.
    pub fn ibsim_name(&self) -> String {
        self.0.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }
}

/// Timed lines for benchmarks, appended by several processes.
pub struct Journal(File);

impl Journal {
    pub fn open(lab: &Lab) -> io::Result<Self> {
        File::options().append(true).create(true).open(lab.journal()).map(Self)
    }

    pub fn note(&self, entry: std::fmt::Arguments) {
        let line = format!("{} {entry}\n", crate::monotonic_ns());
        (&self.0).write_all(line.as_bytes()).expect("the lab's folder takes the journal");
    }
}
