//! The layout of the crate, checked against the paths that each file of `src` names.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

/// From the lowest. A folder may use itself and lower floors, and no other folder on its own floor.
const FLOORS: &[&[&str]] = &[
    &["model"],
    &["measure", "rdma", "mad"],
    &["protocol"],
    &["report", "datapath"],
    &["diagnosis", "analysis"],
    &["fabric"],
    &["session"],
    &["commands"],
    &["cli"],
    &["main", "lib"],
];
/// These decide and describe, so they may not use the folders that reach the adapter or the fabric.
const WITHOUT_DEVICES: [&str; 6] = ["model", "measure", "protocol", "report", "diagnosis", "analysis"];
const DEVICES: [&str; 4] = ["rdma", "mad", "datapath", "fabric"];
/// Each crate, with those that share its prefix, and the lowest folder that may use it.
const CONFINED: [(&str, &str); 2] = [("clap", "cli"), ("tokio", "session")];

/// Such as `["report", "formats", "junit"]`.
type Module = Vec<String>;

struct Source {
    /// From the crate's root, where they lead into the crate.
    own_paths: Vec<Module>,
    /// The first word of every other path.
    roots: BTreeSet<String>,
}

fn is_word(token: &str) -> bool {
    token.starts_with(|first: char| first.is_alphabetic() || first == '_')
}

/// Words, `::` and single characters, without the lines that are comments.
fn tokens(text: &str) -> Vec<String> {
    let code = Vec::from_iter(text.lines().filter(|line| !line.trim_start().starts_with("//"))).join("\n");
    let mut spaced = String::new();
    for character in code.replace("::", "→").chars() {
        match character {
            _ if character.is_alphanumeric() || character == '_' => spaced.push(character),
            _ => spaced.extend([' ', character, ' ']),
        }
    }
    spaced.split_whitespace().map(|token| token.replace('→', "::")).collect()
}

/// Reads one path or tree of paths from the front of `tokens`, and adds each of its leaves.
fn read_tree(tokens: &mut &[String], mut path: Module, leaves: &mut Vec<Module>) {
    loop {
        match *tokens {
            [word, rest @ ..] if is_word(word) => {
                path.push(word.clone());
                *tokens = rest;
            }
            [open, ..] if open == "{" => {
                while tokens[0] != "}" {
                    *tokens = &tokens[1..];
                    if tokens[0] != "}" {
                        read_tree(tokens, path.clone(), leaves);
                        *tokens = &tokens[tokens.iter().position(|token| token == "," || token == "}").unwrap()..];
                    }
                }
                *tokens = &tokens[1..];
                return;
            }
            _ => break,
        }
        match *tokens {
            [colons, rest @ ..] if colons == "::" => *tokens = rest,
            _ => break,
        }
    }
    leaves.push(path);
}

fn parse(module: &Module, text: &str) -> Source {
    // Tests come last in a file. They may reach anywhere, as to the simulation for a made-up port.
    let all = tokens(text.split("#[cfg(test)]\nmod tests {").next().unwrap());
    let (mut rest, mut paths) = (&all[..], Vec::new());
    while rest.len() > 1 {
        if is_word(&rest[0]) && rest[1] == "::" {
            read_tree(&mut rest, Vec::new(), &mut paths);
        } else {
            rest = &rest[1..];
        }
    }
    let is_child = |name: &String| all.windows(2).any(|pair| pair[0] == "mod" && pair[1] == *name);
    let mut source = Source { own_paths: Vec::new(), roots: BTreeSet::new() };
    for path in paths {
        let ups = path.iter().take_while(|word| *word == "super").count();
        match &*path[0] {
            "crate" | "mcast_probe" => source.own_paths.push(path[1..].to_vec()),
            "super" => source.own_paths.push([&module[..module.len() - ups], &path[ups..]].concat()),
            _ if is_child(&path[0]) => source.own_paths.push([&module[..], &path].concat()),
            root => drop(source.roots.insert(root.into())),
        }
    }
    source
}

fn read_folder(folder: &Path, parent: &Module, sources: &mut BTreeMap<Module, Source>) {
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let name = path.file_stem().unwrap().to_str().unwrap();
        let module = Vec::from_iter(parent.iter().cloned().chain((name != "mod").then(|| name.into())));
        if path.is_dir() {
            read_folder(&path, &module, sources);
        } else if path.extension().is_some_and(|extension| extension == "rs") && name != "tests" {
            sources.insert(module.clone(), parse(&module, &fs::read_to_string(&path).unwrap()));
        }
    }
}

fn sources() -> BTreeMap<Module, Source> {
    let mut sources = BTreeMap::new();
    read_folder(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &Vec::new(), &mut sources);
    sources
}

/// The file that defines what `path` names, through any module that passes it on from a child.
fn file_of(sources: &BTreeMap<Module, Source>, path: &[String]) -> Option<Module> {
    let length = (1..=path.len()).rev().find(|&length| sources.contains_key(&path[..length]))?;
    let (module, item) = (&path[..length], path.get(length));
    let is_from_child = |other: &&Module| other.len() > length + 1 && other.starts_with(module) && other.last() == item;
    let passed_on = sources[module].own_paths.iter().find(is_from_child).filter(|other| *other != path);
    passed_on.map_or(Some(module.to_vec()), |other| file_of(sources, other))
}

/// The files that lead back to themselves, each with those of its imports that do.
fn circles(sources: &BTreeMap<Module, Source>) -> Vec<String> {
    let imports = |module: &Module| -> BTreeSet<Module> {
        let files = sources[module].own_paths.iter().filter_map(|path| file_of(sources, path));
        files.filter(|other| !other.starts_with(module) && !module.starts_with(other)).collect()
    };
    let graph = BTreeMap::from_iter(sources.keys().map(|module| (module, imports(module))));
    let leads_to = |from: &Module, to: &Module| {
        let (mut seen, mut next) = (BTreeSet::new(), vec![from]);
        while let Some(module) = next.pop() {
            next.extend(graph[module].iter().filter(|&other| seen.insert(other)));
        }
        seen.contains(to)
    };
    let edges = graph.iter().flat_map(|(&from, imports)| imports.iter().map(move |to| (from, to)));
    edges.filter(|(from, to)| leads_to(to, from)).map(|(from, to)| edge(from, &to.join("::"))).collect()
}

fn edge(from: &Module, to: &str) -> String {
    format!("{} uses {to}", from.join("::"))
}

fn floor(folder: &str) -> usize {
    FLOORS.iter().position(|floor| floor.contains(&folder)).unwrap_or_else(|| panic!("give {folder} a floor"))
}

fn upward_imports(sources: &BTreeMap<Module, Source>) -> Vec<String> {
    let is_allowed = |from: &str, to: &str| {
        from == to || floor(to) < floor(from) && !(WITHOUT_DEVICES.contains(&from) && DEVICES.contains(&to))
    };
    let edges = sources.iter().flat_map(|(module, source)| {
        let folders = BTreeSet::from_iter(source.own_paths.iter().map(|path| &path[0]));
        folders.into_iter().filter(|to| !is_allowed(&module[0], to)).map(|to| edge(module, to))
    });
    edges.collect()
}

fn strayed_crates(sources: &BTreeMap<Module, Source>) -> Vec<String> {
    let edges = sources.iter().flat_map(|(module, source)| {
        let is_used = |name: &str| source.roots.iter().any(|root| root.starts_with(name));
        let strayed = CONFINED.iter().filter(move |(name, lowest)| is_used(name) && floor(&module[0]) < floor(lowest));
        strayed.map(|(name, _)| edge(module, name))
    });
    edges.collect()
}

#[track_caller]
fn assert_none(faults: Vec<String>) {
    assert!(faults.is_empty(), "\n{}", faults.join("\n"));
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    assert_none(circles(&sources()));
}

#[test]
fn imports_lead_only_to_lower_floors() {
    assert_none(upward_imports(&sources()));
}

#[test]
fn clap_and_tokio_stay_on_their_floors() {
    assert_none(strayed_crates(&sources()));
}

#[test]
fn each_check_catches_its_fault() {
    let files = [
        ("report", "mod a; mod b; pub use b::Thing;"),
        ("report a", "use super::{Report, Thing as Other}; #[derive(clap::ValueEnum)] enum E {}"),
        ("report b", "use crate::{model::{self, Port}, mad::*}; fn f() { crate::report::a::g(crate::cli::X) }"),
        ("report c", "// crate::cli and tokio::spawn\nuse super::a;"),
    ];
    let sources = BTreeMap::from_iter(files.map(|(name, text)| {
        let module = Vec::from_iter(name.split(' ').map(String::from));
        (module.clone(), parse(&module, text))
    }));
    assert_eq!(circles(&sources), ["report::a uses report::b", "report::b uses report::a"]);
    assert_eq!(upward_imports(&sources), ["report::b uses cli", "report::b uses mad"]);
    assert_eq!(strayed_crates(&sources), ["report::a uses clap"]);
}
