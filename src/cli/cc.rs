//! `mcast-probe cc`, with the flags of `ibccquery`.
//!
//! Values stay text here, since `ibccquery` exits with 255 for a bad value and with 2 only for a bad flag.

use std::path::PathBuf;

use clap::ArgAction;

use super::keys::TypedKey;

const OPERATIONS: &str = "\
Operations, by name or alias, in any case:
  ClassPortInfo (CP)
  CongestionInfo (CI)
  CongestionKeyInfo (CK)
  CongestionLog (CL)                  reading it may clear it
  SwitchCongestionSetting (SS)
  SwitchPortCongestionSetting (SP)    takes a port; all ports without one
  CACongestionSetting (CS)
  CongestionControlTable (CT)
  Timestamp (TI)
  all                                 each one that applies to the node, the log included

Examples:
  mcast-probe cc CongestionInfo 3
  mcast-probe cc SP 3 1
  mcast-probe cc --json all 3";

#[derive(Debug, clap::Args)]
#[command(version, after_help = OPERATIONS, args_override_self = true, infer_long_args = true)]
pub struct CcArgs {
    #[arg(value_name = "OP")]
    pub operation: String,
    #[arg(value_name = "LID|GUID")]
    pub target: String,
    /// The switch port, for SwitchPortCongestionSetting
    #[arg(value_name = "PORT")]
    pub switch_port: Option<String>,

    /// The CC_Key; asked for on the terminal if it is not a number
    #[arg(short = 'c', long, value_name = "KEY", value_parser = TypedKey::parse, allow_hyphen_values = true)]
    pub cckey: Option<TypedKey>,
    /// The M_Key; asked for on the terminal if it is not a number
    #[arg(short = 'y', long = "m_key", value_name = "KEY", value_parser = TypedKey::parse, allow_hyphen_values = true)]
    pub m_key: Option<TypedKey>,
    /// A file of m_key= and cc_key= lines
    #[arg(long, value_name = "FILE")]
    pub key_file: Option<PathBuf>,
    /// Read this file after /etc/infiniband-diags/ibdiag.conf
    #[arg(short = 'z', long, value_name = "FILE")]
    pub config: Vec<PathBuf>,
    /// The local device [default: the first with an active port]
    #[arg(short = 'C', long = "Ca", value_name = "DEVICE")]
    pub device: Option<String>,
    /// The local port [default: the first that is active]
    #[arg(short = 'P', long = "Port", value_name = "PORT")]
    pub port: Option<String>,
    /// The target is a LID (the default)
    #[arg(short = 'L', long = "Lid", overrides_with = "by_guid")]
    pub by_lid: bool,
    /// The target is a port GUID, which the SA resolves
    #[arg(short = 'G', long = "Guid", overrides_with = "by_lid")]
    pub by_guid: bool,
    /// The LID of the SA to ask [default: the port's subnet manager]
    #[arg(short = 's', long = "sm_port", value_name = "LID")]
    pub sm_lid: Option<String>,
    /// The index in the port's P_Key table to send with [default: the default partition's]
    #[arg(short = 'Y', long = "pkey-idx", value_name = "INDEX")]
    pub pkey_index: Option<String>,
    /// Milliseconds to wait for each of three tries [default: 1000]
    #[arg(short = 't', long, value_name = "MS", allow_hyphen_values = true)]
    pub timeout: Option<String>,
    /// Print typed JSON in place of text
    #[arg(long)]
    pub json: bool,
    /// Show each failed request on standard error
    #[arg(short = 'e', long)]
    pub errors: bool,
    /// Show the local port and the target on standard error
    #[arg(short = 'v', long, action = ArgAction::Count)]
    pub verbose: u8,
    /// Show each request and reply on standard error, without their keys
    #[arg(short = 'd', long, action = ArgAction::Count)]
    pub debug: u8,
}
