//! What the Debian package holds, and that its binary works away from the checkout.

use std::{fs, process::Command};

use crate::{
    hosts::*,
    ib::*,
    probe::{self, BINARY, assert_has},
};

const COMMANDS: [&str; 9] = ["recv", "send", "settle", "mesh", "doctor", "cc", "compare", "report", "mckey"];

#[test]
fn the_package_declares_its_libraries_and_runs_the_main_job() {
    in_lab(Lab::small(), || {
        let folder = tempfile::tempdir().unwrap();
        let mut package = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/package"));
        let deb = stdout_of(package.arg(folder.path()).env("BINARY", BINARY)).trim().to_owned();
        let depends = stdout_of(Command::new("dpkg-deb").args(["--field", &deb, "Depends"]));
        ["libibverbs1", "librdmacm1", "libibumad3", "ibverbs-providers"]
            .iter()
            .for_each(|name| assert_has(&depends, name));
        stdout_of(Command::new("dpkg-deb").args(["--extract", &deb]).arg(folder.path()));
        let path = |name: &str| folder.path().join(name);

        let completions = fs::read_to_string(path("usr/share/bash-completion/completions/mcast-probe")).unwrap();
        assert_has(&completions, "--find-rate");
        for command in COMMANDS {
            let page = path(&format!("usr/share/man/man1/mcast-probe-{command}.1.gz"));
            assert_has(&stdout_of(Command::new("man").arg("-l").arg(page)), "Examples:");
        }
        let installed = path("usr/bin/mcast-probe");
        let unit = fs::read_to_string(path("lib/systemd/system/mcast-probe-recv.service")).unwrap();
        fs::write(path("moved.service"), unit.replace("/usr/bin/mcast-probe", installed.to_str().unwrap())).unwrap();
        let verified =
            probe::run(Command::new("systemd-analyze").args(["verify", "--man=no"]).arg(path("moved.service")));
        assert!(!verified.expect(0).stderr.contains("moved.service"), "{}", verified.stderr);

        let _receiver = probe::start(on(RECEIVER, &installed).arg("recv").current_dir("/"));
        assert_has(
            &stdout_of(on(SENDER, &installed).arg("send").current_dir("/")),
            "PASS: 1 receiver got 1,000 messages",
        );
    });
}

#[test]
fn every_example_in_the_help_is_accepted() {
    use clap::Parser;
    for command in COMMANDS {
        let help = stdout_of(Command::new(BINARY).args([command, "--help"]).env("COLUMNS", "400"));
        let examples =
            help.split_once("Examples:\n").unwrap().1.lines().filter_map(|line| line.split_once("mcast-probe "));
        let examples = Vec::from_iter(examples.map(|(_, rest)| rest.split("  ").next().unwrap()));
        assert!(examples.len() >= 2, "{help}");
        for example in examples {
            let words = ["mcast-probe"].into_iter().chain(example.split(' '));
            assert!(mcast_probe::cli::Cli::try_parse_from(words).is_ok(), "{example}");
        }
    }
}
