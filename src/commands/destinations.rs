//! Where `report` and `compare` write, and in which formats.

use std::{
    fmt::Display,
    fs,
    io::{self, Write},
    path::PathBuf,
};

use anyhow::{Context, ensure};

use super::report_file::{Earlier, ReportFile};
use crate::analysis::read;

pub struct Destinations<Format>(Vec<(Format, ReportFile)>);

impl<Format: Copy> Destinations<Format> {
    /// Checks every file before any is written.
    pub fn prepare(outputs: &[(PathBuf, Format)], inputs: &[PathBuf]) -> anyhow::Result<Self> {
        let prepare = |(path, format): &(PathBuf, Format)| {
            let is_input = fs::canonicalize(path).is_ok_and(|target| {
                target.is_file()
                    && inputs.iter().any(|input| fs::canonicalize(input).is_ok_and(|input| input == target))
            });
            ensure!(!is_input, "{} is among the files to read, so it is not overwritten", read::name(path));
            Ok((*format, ReportFile::prepare(path, Earlier::Replace)?))
        };
        outputs.iter().map(prepare).collect::<anyhow::Result<_>>().map(Self)
    }

    pub fn write(self, render: impl Fn(Format) -> String) -> anyhow::Result<()> {
        self.0
            .into_iter()
            .try_for_each(|(format, mut file)| file.write(&render(format)).and_then(|()| file.finish().map(drop)))
    }
}

/// A reader that has seen enough, such as `head`, is no error.
pub fn print(text: &str) -> anyhow::Result<()> {
    let mut out = io::stdout().lock();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to standard output"),
    }
}

/// A line on standard error. If that is closed, there is nowhere to say so.
pub fn tell(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}
