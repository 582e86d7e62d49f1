//! Finds saved reports and reads them, in whatever layout another tool has left them.

use std::{
    collections::HashSet,
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde_json::{Value, value::RawValue};

use crate::{
    model::printable,
    report::{Report, Role, SCHEMA_VERSION},
};

const MAX_FILE_BYTES: u64 = 256 << 20;
const EXTENSIONS: [&str; 3] = ["json", "jsonl", "ndjson"];
const STANDARD_INPUT: &str = "-";
/// serde quotes the value that it refuses, however long.
const MAX_CAUSE_CHARACTERS: usize = 200;
const HOW_TO_SAVE: &str = "save one with --output FILE or --json";

pub fn name(path: &Path) -> String {
    if path == Path::new(STANDARD_INPUT) { "standard input".into() } else { printable(&path.to_string_lossy()) }
}

/// The files among `paths`, and the JSON files in and below its folders, each once.
pub fn find(paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let (mut files, mut seen) = (Vec::new(), HashSet::new());
    for path in paths {
        let before = files.len();
        if path.is_dir() {
            walk(path, &mut files, &mut HashSet::new())?;
            ensure!(files.len() > before, "{}: this folder holds no .json, .jsonl or .ndjson file", name(path));
        } else {
            files.push(path.clone());
        }
    }
    files.retain(|file| seen.insert(fs::canonicalize(file).unwrap_or(file.clone())));
    Ok(files)
}

fn walk(folder: &Path, files: &mut Vec<PathBuf>, visited: &mut HashSet<PathBuf>) -> Result<()> {
    let unreadable = || format!("cannot read {}", name(folder));
    if !visited.insert(fs::canonicalize(folder).with_context(unreadable)?) {
        return Ok(());
    }
    let entries = fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut entries: Vec<PathBuf> = entries.with_context(unreadable)?;
    entries.retain(|path| path.file_name().is_some_and(|name| !name.as_encoded_bytes().starts_with(b".")));
    entries.sort();
    for path in entries {
        if path.is_dir() {
            walk(&path, files, visited)?;
        } else if path.extension().is_some_and(|found| EXTENSIONS.iter().any(|known| found.eq_ignore_ascii_case(known)))
        {
            files.push(path);
        }
    }
    Ok(())
}

/// Hands over each report as it is read, so that the caller need not keep it.
pub fn each_report(path: &Path, mut take: impl FnMut(Report)) -> Result<()> {
    let bytes = load(path).with_context(|| format!("cannot read {}", name(path)))?;
    let (text, _, damaged) = encoding_rs::UTF_8.decode(&bytes);
    let parsed = parse(&text, &mut take).and_then(|count| {
        ensure!(!damaged, "it is not valid UTF-8; save it again in that encoding");
        ensure!(count > 0, "it holds no report; {HOW_TO_SAVE}");
        Ok(())
    });
    parsed.with_context(|| name(path))
}

fn load(path: &Path) -> Result<Vec<u8>> {
    let too_large =
        || format!("it is larger than {} MiB; JSON Lines can be divided with split -C", MAX_FILE_BYTES >> 20);
    let mut bytes = Vec::new();
    if path == Path::new(STANDARD_INPUT) {
        io::stdin().take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    } else {
        let file = File::open(path)?;
        let length = file.metadata()?.len();
        ensure!(length <= MAX_FILE_BYTES, too_large());
        bytes.reserve(length as usize);
        file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    }
    ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, too_large());
    Ok(bytes)
}

/// Reports follow one another, alone or in arrays. Returns how many there were.
fn parse(text: &str, take: &mut impl FnMut(Report)) -> Result<usize> {
    let mut count = 0;
    for value in serde_json::Deserializer::from_str(text).into_iter::<&RawValue>() {
        let value = value.map_err(|error| not_json(text, &error))?;
        let is_array = value.get().starts_with('[');
        for item in if is_array { serde_json::from_str(value.get())? } else { vec![value] } {
            let line = || 1 + text[..item.get().as_ptr().addr() - text.as_ptr().addr()].matches('\n').count();
            if let Some(report) = report(item.get(), line)? {
                take(report);
                count += 1;
            }
        }
    }
    Ok(count)
}

fn not_json(text: &str, error: &serde_json::Error) -> anyhow::Error {
    if !text.trim_start().starts_with(['{', '[']) {
        anyhow!("it is not JSON, so not a report of mcast-probe; {HOW_TO_SAVE}")
    } else if error.is_eof() {
        anyhow!("it is truncated: it ends at line {}, in the middle of a report", error.line())
    } else {
        anyhow!("it is damaged or truncated, and no longer JSON: {error}")
    }
}

/// What every version of the report begins with.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Heading {
    schema_version: Value,
    role: Value,
}

/// `None` for a line of `--interval`. `line` is where the value starts.
fn report(json: &str, line: impl Fn() -> usize) -> Result<Option<Report>> {
    let error = match serde_json::from_str::<Report>(json) {
        Ok(report) if report.schema_version == SCHEMA_VERSION => return Ok(Some(report)),
        outcome => outcome.err(),
    };
    let heading: Heading = serde_json::from_str(json).unwrap_or_default();
    match (heading.schema_version.as_u64(), error) {
        _ if heading.role == "interval" => Ok(None),
        (Some(version), _) if version > SCHEMA_VERSION.into() && heading.role.is_string() => bail!(
            "line {} is a report of schema version {version}, and this release reads up to {SCHEMA_VERSION}; \
             use a newer mcast-probe",
            line()
        ),
        (Some(_), Some(error)) if Role::deserialize(&heading.role).is_ok() => {
            let cause = error.to_string();
            let cause = cause.rsplit_once(" at line ").map_or(&*cause, |(cause, _)| cause);
            let cause: String = cause.chars().take(MAX_CAUSE_CHARACTERS).collect();
            bail!("the report is damaged at line {}: {}", line() + error.line().saturating_sub(1), printable(&cause))
        }
        _ => bail!("line {} is JSON, but not a report of mcast-probe's send, recv, settle or mesh", line()),
    }
}
