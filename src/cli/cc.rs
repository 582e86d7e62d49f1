//! `mcast-probe cc`, with the flags of `ibccquery`.
//!
//! Values stay text here, since `ibccquery` exits with 255 for a bad value and with 2 only for a bad flag.

use std::{path::PathBuf, process::ExitCode};

use anyhow::{Context, ensure};
use clap::ArgAction;

use super::keys::{Config, FileKind, TypedKey, c_number, small_number};
use crate::commands::destinations::tell;
use crate::{
    commands::cc::{self, Query},
    fabric::{
        Keys,
        congestion::query::{Access, Target},
    },
    mad::{Patience, congestion::Attribute, smp::FIRST_MULTICAST_LID},
    model::{Guid, Lid, SecretKey, printable},
};

/// `ibccquery`'s exit status for every failure but a wrong flag.
const FAILURE: u8 = 255;
const TRIES: u32 = 3;
const DEFAULT_TIMEOUT_MS: u32 = 1000;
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

impl CcArgs {
    pub fn run(&self) -> anyhow::Result<ExitCode> {
        let mut config = Config::system()?;
        self.config.iter().try_for_each(|path| config.read(path, FileKind::Ibdiag))?;
        self.key_file.iter().try_for_each(|path| config.read(path, FileKind::KeyFile))?;
        let Err(error) = self.query(config).and_then(|query| cc::run(query, &self.target)) else {
            return Ok(ExitCode::SUCCESS);
        };
        tell(format!("mcast-probe cc: {}", printable(&format!("{error:#}"))));
        Ok(ExitCode::from(FAILURE))
    }

    fn query(&self, config: Config) -> anyhow::Result<Query> {
        let attribute = operation(&self.operation)?;
        // As in ibccquery, port 0 means every port.
        let switch_port = number::<u8>(&self.switch_port, "the switch port", "0 to 255")?.filter(|&port| port != 0);
        let target = if self.by_guid {
            let guid = c_number(&self.target).filter(|&guid| guid != 0);
            Target::Guid(Guid(guid.with_context(|| format!("'{}' is not a GUID", self.target))?))
        } else {
            Target::Lid(lid(&self.target)?)
        };
        let timeout_ms = number::<u32>(&self.timeout, "the timeout", "1 to 2147483647 ms")?;
        ensure!(
            timeout_ms.is_none_or(|ms| (1..=i32::MAX as u32).contains(&ms)),
            "the timeout must be 1 to 2147483647 ms"
        );
        let timeout_ms = timeout_ms.or(config.timeout_ms.filter(|&ms| ms != 0)).unwrap_or(DEFAULT_TIMEOUT_MS);
        let access = Access {
            keys: Keys {
                m: key(self.m_key, "M_Key")?.unwrap_or(config.keys.m),
                cc: key(self.cckey, "CC_Key")?.unwrap_or(config.keys.cc),
                sa: SecretKey::default(),
            },
            patience: Patience::new(TRIES, timeout_ms.into()),
            sm_lid: self.sm_lid.as_deref().map(lid).transpose()?,
            pkey_index: number(&self.pkey_index, "the P_Key index", "0 to 65535")?,
        };
        let local_port = number(&self.port, "the local port", "0 to 255")?.or(config.port).unwrap_or(0);
        let (device, json, verbose) = (self.device.clone().or(config.device), self.json, self.verbose > 0);
        let (show_exchanges, show_failures) = (self.debug > 0, self.errors);
        Ok(Query {
            attribute,
            switch_port,
            target,
            access,
            device,
            local_port,
            json,
            verbose,
            show_exchanges,
            show_failures,
        })
    }
}

/// `None` for all of them.
fn operation(name: &str) -> anyhow::Result<Option<Attribute>> {
    let is_named = |attribute: &Attribute| {
        let (full, alias) = attribute.name_and_alias();
        name.eq_ignore_ascii_case(full) || name.eq_ignore_ascii_case(alias)
    };
    let attribute = Attribute::ALL.into_iter().find(is_named);
    ensure!(attribute.is_some() || name.eq_ignore_ascii_case("all"), "there is no operation '{name}'; -h lists them");
    Ok(attribute)
}

fn number<T: TryFrom<u64>>(text: &Option<String>, name: &str, range: &str) -> anyhow::Result<Option<T>> {
    text.as_deref().map(|text| small_number(text).with_context(|| format!("{name} must be {range}"))).transpose()
}

fn lid(text: &str) -> anyhow::Result<Lid> {
    let lid = small_number(text).filter(|lid| (1..FIRST_MULTICAST_LID).contains(lid));
    lid.map(Lid).with_context(|| format!("'{text}' is not a LID from 1 to 49151; a GUID needs -G"))
}

/// Anything but a number asks for the key on the terminal, which keeps it out of `ps` and the shell's history.
fn key(typed: Option<TypedKey>, name: &str) -> anyhow::Result<Option<SecretKey>> {
    let Some(TypedKey(None)) = typed else { return Ok(typed.and_then(|typed| typed.0)) };
    let answer = rpassword::prompt_password(format!("{name}: "))
        .with_context(|| format!("the {name} is not a number, and cannot be asked for without a terminal"))?;
    TypedKey::parse(&answer)?.key(&format!("the {name}")).map(Some)
}
