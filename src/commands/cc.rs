//! `mcast-probe cc`: everything that `ibccquery` does. It only ever reads.

mod json;
mod log;
mod text;

use std::{
    io::{self, Write},
    process::ExitCode,
};

use anyhow::{Context, anyhow, bail, ensure};

use crate::{
    cli::{
        cc::CcArgs,
        keys::{Config, Format, TypedKey, c_number, small_number},
    },
    diagnosis::sa::SaError,
    fabric::{
        Keys,
        congestion::query::{Access, Dump, Node, QueryError, Target},
    },
    mad::{
        Client, MadError, Patience,
        congestion::Attribute,
        smp::FIRST_MULTICAST_LID,
        umad::{self, UmadPort},
    },
    model::{Guid, Lid, SecretKey, congestion::Outcome, printable},
};

/// `ibccquery`'s exit status for every failure but a wrong flag.
const FAILURE: u8 = 255;
const TRIES: u32 = 3;
const DEFAULT_TIMEOUT_MS: u32 = 1000;

type Answer = (Attribute, Result<Dump, QueryError>);

pub fn run(args: &CcArgs) -> anyhow::Result<ExitCode> {
    let mut config = Config::system()?;
    for path in &args.config {
        config.read(path, Format::Ibdiag)?;
    }
    if let Some(path) = &args.key_file {
        config.read(path, Format::KeyFile)?;
    }
    Ok(query(args, config).map_or_else(
        |error| {
            eprintln!("mcast-probe cc: {}", printable(&format!("{error:#}")));
            ExitCode::from(FAILURE)
        },
        |()| ExitCode::SUCCESS,
    ))
}

fn query(args: &CcArgs, config: Config) -> anyhow::Result<()> {
    let operation = operation(&args.operation)?;
    // As in ibccquery, port 0 means every port.
    let port = number::<u8>(&args.switch_port, "the switch port", "0 to 255")?.filter(|&port| port != 0);
    let mut node = find(args, config)?;
    let answers = match operation {
        Some(attribute) => vec![(attribute, node.dump(attribute, port))],
        None => everything(&mut node, port)?,
    };
    let output = match (&answers[..], args.json) {
        (_, true) => format!("{:#}\n", json::document(node.lid(), &answers)),
        ([(_, answer)], false) => answer.as_ref().map(|dump| text::as_ibccquery(dump, port)).unwrap_or_default(),
        (_, false) => text::all(node.lid(), &answers, port),
    };
    match io::stdout().write_all(output.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => bail!("cannot write the output: {error}"),
        _ => verdict(node.lid(), &answers),
    }
}

/// `None` for all of them.
fn operation(name: &str) -> anyhow::Result<Option<Attribute>> {
    let is_named = |attribute: &Attribute| {
        let (full, alias) = attribute.name_and_alias();
        name.eq_ignore_ascii_case(full) || name.eq_ignore_ascii_case(alias)
    };
    let attribute = Attribute::ALL.into_iter().find(is_named);
    ensure!(attribute.is_some() || name.eq_ignore_ascii_case("all"), "there is no operation '{name}'; -h lists them");
    Ok(attribute)
}

/// A node that ignores CongestionInfo is asked nothing more: the key may be wrong, and each try may raise a trap.
fn everything(node: &mut Node, port: Option<u8>) -> anyhow::Result<Vec<Answer>> {
    let is_switch = node.info().with_context(|| format!("LID {}", node.lid()))?.is_switch;
    let info = node.dump(Attribute::CongestionInfo, None);
    let silent = info.as_ref().is_err_and(|error| error.outcome() == Outcome::TimedOut);
    let mut info = Some(info);
    let answer = |attribute| match info.take_if(|_| attribute == Attribute::CongestionInfo) {
        Some(info) => (attribute, info),
        None if silent => (attribute, Err(MadError::TimedOut.into())),
        None => (attribute, node.dump(attribute, port)),
    };
    Ok(Attribute::ALL.into_iter().filter(|attribute| attribute.applies_to(is_switch)).map(answer).collect())
}

/// An attribute that a node does not support is a failure only when it supports none of those asked for.
fn verdict(lid: Lid, answers: &[Answer]) -> anyhow::Result<()> {
    let any_read = answers.iter().any(|(_, answer)| answer.is_ok());
    for (attribute, answer) in answers {
        let Err(error) = answer else { continue };
        let hint = match error.outcome() {
            Outcome::Unsupported if any_read => continue,
            Outcome::TimedOut => "; no node has that LID, it has no congestion control, or it needs its CC_Key (-c)",
            _ => "",
        };
        bail!("{} from LID {lid}: {error}{hint}", attribute.name());
    }
    Ok(())
}

fn find(args: &CcArgs, config: Config) -> anyhow::Result<Node> {
    let target = if args.by_guid {
        let guid = c_number(&args.target).filter(|&guid| guid != 0);
        Target::Guid(Guid(guid.with_context(|| format!("'{}' is not a GUID", args.target))?))
    } else {
        Target::Lid(lid(&args.target)?)
    };
    let timeout_ms = number::<u32>(&args.timeout, "the timeout", "1 to 2147483647 ms")?;
    ensure!(timeout_ms.is_none_or(|ms| (1..=i32::MAX as u32).contains(&ms)), "the timeout must be 1 to 2147483647 ms");
    let timeout_ms = timeout_ms.or(config.timeout_ms.filter(|&ms| ms != 0)).unwrap_or(DEFAULT_TIMEOUT_MS);
    let access = Access {
        keys: Keys {
            m: key(args.m_key, "M_Key")?.unwrap_or(config.keys.m),
            cc: key(args.cckey, "CC_Key")?.unwrap_or(config.keys.cc),
            sa: SecretKey::default(),
        },
        patience: Patience::new(TRIES, timeout_ms.into()),
        sm_lid: args.sm_lid.as_deref().map(lid).transpose()?,
        pkey_index: number(&args.pkey_index, "the P_Key index", "0 to 65535")?,
    };
    let port = number(&args.port, "the local port", "0 to 255")?.or(config.port).unwrap_or(0);
    let client = connect(args, args.device.as_deref().or(config.device.as_deref()), port)?;
    let node = Node::find(client, target, access).with_context(|| format!("cannot resolve {}", args.target))?;
    if args.verbose > 0 {
        eprintln!("target: LID {}", node.lid());
    }
    Ok(node)
}

fn connect(args: &CcArgs, device: Option<&str>, port: u8) -> anyhow::Result<Client> {
    let state = umad::describe(device, port).ok().filter(|state| state.infiniband).with_context(|| {
        let port = if port == 0 { String::new() } else { format!(" {port}") };
        let device = device.map_or("this host".into(), |name| format!("device '{name}'"));
        format!("{device} has no InfiniBand port{port}; `mcast-probe doctor` lists the ports")
    })?;
    if args.verbose > 0 {
        eprintln!("local port: {}:{}, LID {}", printable(&state.device), state.number, state.lid);
    }
    let port = UmadPort::open(&state.device, state.number).map_err(|error| {
        let reason = format!("cannot open the umad device of {}:{}: {error}", state.device, state.number);
        anyhow!("{reason}. {}", SaError::from_io(error).finding().advice)
    })?;
    Ok(Client::new(log::Logged { port, everything: args.debug > 0, failures: args.errors }))
}

fn number<T: TryFrom<u64>>(text: &Option<String>, name: &str, range: &str) -> anyhow::Result<Option<T>> {
    text.as_deref().map(|text| small_number(text).with_context(|| format!("{name} must be {range}"))).transpose()
}

fn lid(text: &str) -> anyhow::Result<Lid> {
    let lid = small_number(text).filter(|lid| (1..FIRST_MULTICAST_LID).contains(lid));
    lid.map(Lid).with_context(|| format!("'{text}' is not a LID from 1 to 49151; a GUID needs -G"))
}

/// Anything but a number asks for the key on the terminal, which keeps it out of `ps` and the shell's history.
fn key(typed: Option<TypedKey>, name: &str) -> anyhow::Result<Option<SecretKey>> {
    let Some(TypedKey(None)) = typed else { return Ok(typed.and_then(|typed| typed.0)) };
    let answer = rpassword::prompt_password(format!("{name}: "))
        .with_context(|| format!("the {name} is not a number, and cannot be asked for without a terminal"))?;
    TypedKey::parse(&answer)?.key(&format!("the {name}")).map(Some)
}
