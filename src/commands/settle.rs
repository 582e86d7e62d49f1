//! `mcast-probe settle`.

use std::process::ExitCode;

use anyhow::{Context, ensure};

use crate::{
    cli::{
        common::{self, FabricArgs, SpreadArgs},
        settle::SettleArgs,
    },
    fabric::congestion::Scope,
    model::{Gates, GroupName, Parameters},
    report::{Role, micros, summary},
    session::{self, interrupt::Interrupt, send, settle::Options, station::Station},
};

pub fn run(args: &SettleArgs) -> anyhow::Result<ExitCode> {
    let fabric = FabricArgs { snapshot: Scope::None, keys: args.keys.clone(), ..FabricArgs::default() };
    let setup = common::setup(&args.group, &SpreadArgs::default(), &fabric, None)?;
    let first = GroupName::Address(args.first_group);
    let groups: Option<Vec<_>> = (0..args.group_count).map(|step| first.offset(step)).collect();
    let groups = groups.filter(|_| !first.is_wildcard());
    let groups =
        groups.with_context(|| format!("there are no {} consecutive groups from {first}", args.group_count))?;
    ensure!(
        !groups.contains(&setup.groups[0]),
        "the trials' range holds {}, where the peers meet; move it with --first-group",
        setup.groups[0]
    );
    let options = Options {
        trials: args.trials,
        order: args.order,
        gap: args.gap,
        trial_timeout: args.trial_timeout,
        groups,
        send_only: args.send_only,
        watch_switches: !args.no_switches,
    };
    let parameters = Parameters { count: Some(0), send_only: args.send_only, ..Parameters::default() };
    let gates = Gates { max_ready_us: args.max_ready.map(micros), ..Gates::default() };
    let meeting = send::Options { settling: true, ..args.peers.options(parameters, gates)? };
    let output = args.output.open()?;
    session::block_on(async {
        let interrupt = Interrupt::listen()?;
        match Station::open(setup) {
            Ok(station) => {
                let mut report = session::settle::run(station, &meeting, &options, interrupt.clone(), &output).await?;
                output.publish_run(&mut report, summary::full)?;
            }
            Err(stop) => output.publish_failure(Role::Settle, stop)?,
        }
        Ok(output.exit_code(&interrupt, false))
    })?
}
