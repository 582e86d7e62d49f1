//! `mcast-probe recv`.

use std::{process::ExitCode, time::Duration};

use crate::{
    cli::{common, recv::RecvArgs},
    report::{Role, summary},
    session::{self, interrupt::Interrupt, recv::Options, station::Station},
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

pub fn run(args: &RecvArgs) -> anyhow::Result<ExitCode> {
    let setup = common::setup(&args.group, &args.spread, &args.fabric, args.interval)?;
    let output = args.output.open()?;
    let options = Options {
        senders: (!args.keep).then_some(args.senders),
        timeout: args.timeout.or((!args.keep).then_some(DEFAULT_TIMEOUT)),
        quiet_time: args.quiet_time,
        queue_depth: args.queue_depth.map(|depth| depth as usize),
    };
    session::block_on(async {
        let interrupt = Interrupt::listen()?;
        let mut separator = "";
        let mut publish = |mut report| {
            output.publish_run(&mut report, |report| {
                std::mem::replace(&mut separator, "\n").to_owned() + &summary::full(report)
            })
        };
        match Station::open(setup) {
            Ok(station) => session::recv::serve(station, options, interrupt.clone(), &output, &mut publish).await?,
            Err(stop) => output.publish_failure(Role::Recv, stop)?,
        }
        Ok(output.exit_code(&interrupt, args.keep))
    })?
}
