//! How `on` sets up one program's adapter.

use serde::{Deserialize, Serialize};
use std::str::FromStr;

const VARIABLE: &str = "SIMHCA_ADAPTER";
/// Gives `--late-sends` to every program of this name, whatever starts it.
const LATE_PROGRAM: &str = "SIMHCA_LATE_SENDS";

#[derive(Clone, clap::Args, Serialize, Deserialize)]
pub struct Settings {
    /// The partition of the IPoIB interface, which becomes a child such as ib0.8001
    #[arg(long, default_value = "0xffff", value_parser = parse_pkey)]
    pub pkey: u16,
    /// Show no RDMA device
    #[arg(long)]
    pub no_device: bool,
    /// Show no IPoIB interface
    #[arg(long)]
    pub no_ipoib: bool,
    /// Refuse to open umad, as for an ordinary user
    #[arg(long)]
    pub no_umad: bool,
    /// Refuse SMP agents, as on a virtual function
    #[arg(long)]
    pub no_smp: bool,
    /// Fail joins with -EAGAIN, as the kernel does while it has no address for the SM
    #[arg(long)]
    pub no_sm_address: bool,
    /// Apply RLIMIT_MEMLOCK to root too
    #[arg(long)]
    pub limit_memlock: bool,
    /// Make sleep(3), the C function, return at once
    #[arg(long)]
    pub no_sleep: bool,
    /// Carry sends out after their post, and abort a program that takes away what they still need
    #[arg(long)]
    pub late_sends: bool,
    /// Note each post in the journal, with its QP and that QP's count of sends
    #[arg(long)]
    pub note_posts: bool,
    /// Refuse to deregister memory
    #[arg(long)]
    pub fail_dereg: bool,
    /// Complete sends without delivering them: all, chained or after:N
    #[arg(long)]
    pub discard: Option<Discard>,
    /// Spend this much longer on each send, as a slower driver would
    #[arg(long, value_name = "NS")]
    pub send_cost: Option<f64>,
    /// Put a QP into the error state after this many sends, as a device fault does
    #[arg(long, value_name = "N")]
    pub fail_after: Option<u64>,
    /// The host, such as h1-2
    pub host: String,
}

/// Which sends are written to the work queue and then thrown away.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Discard {
    /// Those after a QP's first N.
    After(u64),
    /// Those posted in a list of two or more.
    Chained,
}

impl FromStr for Discard {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "all" => Some(Self::After(0)),
            "chained" => Some(Self::Chained),
            _ => text.strip_prefix("after:").and_then(|count| count.parse().ok()).map(Self::After),
        }
        .ok_or("expected all, chained or after:N")
    }
}

pub fn parse_hex(text: &str) -> Result<u64, std::num::ParseIntError> {
    u64::from_str_radix(text.trim_start_matches("0x"), 16)
}

/// IPoIB always sets the full-member bit.
fn parse_pkey(text: &str) -> anyhow::Result<u16> {
    Ok(u16::try_from(parse_hex(text)?)? | crate::subnet::FULL_MEMBER)
}

impl Settings {
    /// The environment variable and value that carry these settings.
    pub fn export(&self) -> (&'static str, String) {
        (VARIABLE, serde_json::to_string(self).expect("plain data"))
    }

    pub fn from_environment() -> Option<Self> {
        let mut settings: Self = serde_json::from_str(&std::env::var(VARIABLE).ok()?).ok()?;
        let is_running = |name| std::env::current_exe().is_ok_and(|program| program.ends_with(name));
        settings.late_sends |= std::env::var_os(LATE_PROGRAM).is_some_and(is_running);
        Some(settings)
    }

    pub fn interface(&self) -> String {
        if self.pkey == 0xffff { "ib0".to_owned() } else { format!("ib0.{:04x}", self.pkey) }
    }
}
