//! The management keys, from flags and files. No message repeats a key, since a mistyped one is nearly the real one.

use std::{
    convert::Infallible,
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

use anyhow::{Context, bail, ensure};

use crate::{fabric::Keys, model::SecretKey};

/// The configuration that the InfiniBand diagnostic tools share.
const IBDIAG_CONF: &str = "/etc/infiniband-diags/ibdiag.conf";
const LONGEST_FILE: u64 = 64 << 10;
const HEADING: &str = "InfiniBand management keys";
const NUMBER: &str = "a 64-bit number: decimal, hexadecimal after 0x, or octal after 0";

/// A key as it was typed; `None` if it was no number. clap would print a value that failed to parse, so none does.
#[derive(Clone, Copy, Debug)]
pub struct TypedKey(pub Option<SecretKey>);

impl TypedKey {
    pub fn parse(text: &str) -> Result<Self, Infallible> {
        Ok(Self(c_number(text).map(SecretKey::new)))
    }

    pub fn key(self, flag: &str) -> anyhow::Result<SecretKey> {
        self.0.with_context(|| format!("{flag} must be {NUMBER}"))
    }
}

/// A number as C's `strtoull` reads it in base 0, which is how the diagnostic tools and OpenSM read theirs.
pub fn c_number(text: &str) -> Option<u64> {
    let (digits, radix) = match text.trim().as_bytes() {
        [b'0', b'x' | b'X', ..] => (&text.trim()[2..], 16),
        [b'0', ..] => (text.trim(), 8),
        _ => (text.trim(), 10),
    };
    u64::from_str_radix(digits, radix).ok()
}

#[derive(Clone, Debug, Default, clap::Args)]
pub struct KeyArgs {
    /// The SA's key, to list all of the group's members
    #[arg(long, help_heading = HEADING, value_name = "KEY", value_parser = TypedKey::parse, allow_hyphen_values = true)]
    sa_key: Option<TypedKey>,
    /// The M_Key, to read the switches' tables
    #[arg(long, help_heading = HEADING, alias = "m_key", value_name = "KEY", value_parser = TypedKey::parse, allow_hyphen_values = true)]
    m_key: Option<TypedKey>,
    /// The CC_Key, to read congestion control settings
    #[arg(long, help_heading = HEADING, value_name = "KEY", value_parser = TypedKey::parse, allow_hyphen_values = true)]
    cckey: Option<TypedKey>,
    /// A file of sa_key=, m_key= and cc_key= lines, which keeps keys out of `ps` [default: those in ibdiag.conf]
    #[arg(long, help_heading = HEADING, value_name = "FILE")]
    key_file: Option<PathBuf>,
}

impl KeyArgs {
    /// Each key comes from its flag, else from the key file, else from ibdiag.conf.
    pub fn load(&self) -> anyhow::Result<Keys> {
        self.load_over(Config::system()?)
    }

    fn load_over(&self, mut config: Config) -> anyhow::Result<Keys> {
        if let Some(path) = &self.key_file {
            config.read(path, FileKind::KeyFile)?;
        }
        let choose = |typed: Option<TypedKey>, flag, fallback| typed.map_or(Ok(fallback), |typed| typed.key(flag));
        Ok(Keys {
            sa: choose(self.sa_key, "--sa-key", config.keys.sa)?,
            m: choose(self.m_key, "--m-key", config.keys.m)?,
            cc: choose(self.cckey, "--cckey", config.keys.cc)?,
        })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FileKind {
    /// Shared with other programs, so lines that are not ours are passed over.
    Ibdiag,
    /// Keys alone, so any other line is a mistake.
    KeyFile,
}

/// What `name=value` files have set.
#[derive(Debug, Default)]
pub struct Config {
    pub keys: Keys,
    pub device: Option<String>,
    pub port: Option<u8>,
    pub timeout_ms: Option<u32>,
}

impl Config {
    /// ibdiag.conf. It may be absent, and since it holds keys it is often for root alone.
    pub fn system() -> anyhow::Result<Self> {
        let mut config = Self::default();
        if File::open(IBDIAG_CONF).is_ok() {
            config.read(Path::new(IBDIAG_CONF), FileKind::Ibdiag)?;
        }
        Ok(config)
    }

    pub fn read(&mut self, path: &Path, format: FileKind) -> anyhow::Result<()> {
        let mut bytes = Vec::new();
        let read = |file: File| -> io::Result<_> { file.take(LONGEST_FILE + 1).read_to_end(&mut bytes) };
        // A key given in place of its file's name must not be printed either.
        let name = match path.to_str().and_then(c_number) {
            Some(_) => "the file".into(),
            None => crate::model::printable(&path.to_string_lossy()),
        };
        let length = File::open(path).and_then(read).with_context(|| format!("cannot read {name}"))?;
        ensure!(length as u64 <= LONGEST_FILE, "{name} is longer than {} KiB", LONGEST_FILE >> 10);
        let text = String::from_utf8_lossy(&bytes);
        for (index, line) in text.trim_start_matches('\u{feff}').lines().enumerate() {
            let line = line.split('#').next().unwrap_or_default().trim();
            if !line.is_empty() {
                self.set(line, format).with_context(|| format!("{name}, line {}", index + 1))?;
            }
        }
        Ok(())
    }

    fn set(&mut self, line: &str, format: FileKind) -> anyhow::Result<()> {
        let (name, value) = line.split_once('=').map_or(("", ""), |(name, value)| (name.trim(), value.trim()));
        let key = || TypedKey(c_number(value).map(SecretKey::new)).key(name);
        match name {
            "sa_key" => self.keys.sa = key()?,
            "m_key" => self.keys.m = key()?,
            "cc_key" => self.keys.cc = key()?,
            _ if format == FileKind::KeyFile => bail!("expected sa_key=KEY, m_key=KEY or cc_key=KEY"),
            "CA" => self.device = Some(value.into()),
            "Port" => self.port = Some(small_number(value).context("Port must be a number from 0 to 255")?),
            "timeout" => self.timeout_ms = Some(small_number(value).context("timeout must be in milliseconds")?),
            _ => {}
        }
        Ok(())
    }
}

pub fn small_number<T: TryFrom<u64>>(text: &str) -> Option<T> {
    c_number(text)?.try_into().ok()
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use clap::Parser;

    use super::*;

    #[derive(Debug, Parser)]
    struct Line {
        #[command(flatten)]
        keys: KeyArgs,
    }

    fn load(file: &str, flags: &[&str]) -> Result<[u64; 3], String> {
        let mut saved = tempfile::NamedTempFile::new().unwrap();
        saved.write_all(file.as_bytes()).unwrap();
        let line = Line::parse_from([&["test", "--key-file", saved.path().to_str().unwrap()], flags].concat());
        let nine = SecretKey::new(9);
        let system = Config { keys: Keys { sa: nine, m: nine, cc: nine }, ..Config::default() };
        let keys = line.keys.load_over(system).map_err(|error| format!("{error:#} {line:?}"))?;
        Ok([keys.sa, keys.m, keys.cc].map(SecretKey::expose))
    }

    #[test]
    fn flags_beat_the_file_which_beats_the_system() {
        assert_eq!(load("sa_key=1\nm_key=2\n", &["--sa-key", "0X10"]), Ok([16, 2, 9]));
    }

    #[test]
    fn reads_a_file_as_an_editor_saves_it() {
        let file = "\u{feff}sa_key = 0xffffffffffffffff\r\n\r\n# old\r\nm_key=010 # octal\r\ncc_key=0";
        assert_eq!(load(file, &[]), Ok([u64::MAX, 8, 0]));
    }

    #[test]
    fn no_error_repeats_a_key() {
        for (file, flags, names) in [
            ("", &["--cckey", "0xfeedfaceZ"][..], "--cckey must be"),
            ("", &["--m-key", "-0xfeedface"], "--m-key must be"),
            ("\nsa_key=0xfeedfaceZ", &[], "line 2: sa_key must be"),
            ("0xfeedface", &[], "line 1: expected"),
            ("0xfeedface=sa_key", &[], "line 1: expected"),
        ] {
            let error = load(file, flags).unwrap_err();
            assert!(error.contains(names) && !error.contains("feedface"), "{error}");
        }
        let misplaced = Line::parse_from(["test", "--key-file", "0xfeedface"]).keys.load_over(Config::default());
        assert_eq!(misplaced.unwrap_err().to_string(), "cannot read the file");
    }

    #[test]
    fn refuses_an_endless_file() {
        let error = Config::default().read(Path::new("/dev/zero"), FileKind::KeyFile).unwrap_err();
        assert_eq!(error.to_string(), "/dev/zero is longer than 64 KiB");
    }
}
