//! `mcast-probe manuals`, for packagers.

use std::{fs, path::Path, process::ExitCode};

use anyhow::Context;
use clap::CommandFactory;
use clap_complete::Shell;

use super::Cli;

const COMPLETIONS: [(Shell, &str, &str); 3] = [
    (Shell::Bash, "bash-completion/completions", "mcast-probe"),
    (Shell::Zsh, "zsh/vendor-completions", "_mcast-probe"),
    (Shell::Fish, "fish/vendor_completions.d", "mcast-probe.fish"),
];

pub fn run(share: &Path) -> anyhow::Result<ExitCode> {
    let folder = |name| fs::create_dir_all(share.join(name)).map(|()| share.join(name));
    let write = || {
        clap_mangen::generate_to(Cli::command(), folder("man/man1")?)?;
        COMPLETIONS.into_iter().try_for_each(|(shell, place, name)| {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "mcast-probe", &mut script);
            fs::write(folder(place)?.join(name), script)
        })
    };
    write().with_context(|| format!("cannot write under {}", share.display()))?;
    Ok(ExitCode::SUCCESS)
}
