//! `on HOST PROGRAM...`: becomes the program, with that host's adapter preloaded.

use crate::control::Controller;
use anyhow::Context;
use simhca::message::Request;
use simhca::settings::Settings;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    settings: Settings,
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
    command: Vec<OsString>,
}

pub fn run(Options { settings, command }: &Options) -> anyhow::Result<u8> {
    let controller = Controller::from_environment()?;
    let topology = controller.subnet.topology();
    let host = topology.host(&settings.host)?;
    let link = controller.open(host)?;
    if !settings.no_ipoib {
        link.ask(&Request::StartIpoib { pkey: settings.pkey })?;
    }
    let mut preload = std::env::var_os("LD_PRELOAD").unwrap_or_default();
    preload.push(" ");
    preload.push(crate::artefact("libsimhca_adapter.so")?);
    let error = Command::new(&command[0])
        .args(&command[1..])
        .envs([settings.export(), ("SIMHCA_ADDRESS", topology.address(host).to_string())])
        .env("LD_PRELOAD", preload)
        .exec();
    Err(error).with_context(|| format!("cannot run {}", command[0].display()))
}
