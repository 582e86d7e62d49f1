//! `mcast-probe mckey`. Standard output holds mckey's lines only; all else goes to standard error.

use std::{
    cell::OnceCell,
    io::{self, ErrorKind, Write},
    process::ExitCode,
};

use crate::{
    diagnosis::{Code, Finding},
    model::printable,
    session::{
        self, Stop,
        mckey::{Console, Options},
    },
};

const MESSAGES_MISSING: i32 = 1;
/// What mckey returns for the errors that it does not hide. The shell sees 255.
const FAILED: i32 = -1;

#[derive(Default)]
struct Streams {
    write_error: OnceCell<io::Error>,
}

impl Streams {
    fn note(&self, text: &str) {
        // After a hang-up there is nowhere to write.
        let _ = writeln!(io::stderr(), "mckey: {text}");
    }
}

impl Console for Streams {
    fn line(&self, text: &str) {
        // A reader that has found its line and gone, such as `grep -m1`, must not end the test.
        if let Some(error) =
            writeln!(io::stdout(), "{text}").err().filter(|error| error.kind() != ErrorKind::BrokenPipe)
        {
            let _ = self.write_error.set(error);
        }
    }

    fn finding(&self, finding: &Finding) {
        self.note(&printable(&format!("{}. {}", finding.message, finding.advice)));
    }
}

pub fn run(options: &Options, operands: &[String]) -> anyhow::Result<ExitCode> {
    let streams = Streams::default();
    if !operands.is_empty() {
        streams.note(&format!("ignoring {}, which belongs to no flag", printable(&operands.join(" "))));
    }
    streams.line(if options.send { "mckey: starting client" } else { "mckey: starting server" });
    streams.line("mckey: joining");
    let (outcome, signal) = session::block_on(async {
        let mut interrupt = super::signals::listen()?;
        io::Result::Ok((session::mckey::run(options, &mut interrupt, &streams).await, interrupt.signal()))
    })??;
    let status = match outcome {
        Ok(()) => 0,
        Err(stop) if stop.is_interrupt() => signal.map_or(FAILED, |signal| 128 + signal),
        Err(Stop::Found(finding)) => {
            streams.finding(&finding);
            if finding.code == Code::MessagesLost { MESSAGES_MISSING } else { FAILED }
        }
        Err(Stop::Usage(message)) => {
            streams.note(&message);
            FAILED
        }
    };
    streams.line("test complete");
    streams.line(&format!("return status {status}"));
    if let Some(error) = streams.write_error.get() {
        streams.note(&format!("cannot write to standard output: {error}"));
        return Ok(ExitCode::from(FAILED as u8));
    }
    Ok(ExitCode::from(status as u8))
}
