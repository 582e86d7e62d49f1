//! `mcast-probe cc`: everything that `ibccquery` does. It only ever reads.

mod json;
mod log;
mod text;

use std::io::{self, Write};

use anyhow::{Context, anyhow, bail};

use crate::commands::destinations::tell;
use crate::{
    diagnosis::sa::SaError,
    fabric::congestion::query::{Access, CcNode, Dump, QueryError, Target},
    mad::{
        Client, MadError,
        congestion::Attribute,
        umad::{self, UmadPort},
    },
    model::{Lid, congestion::ReadStatus, printable},
};

type Answer = (Attribute, Result<Dump, QueryError>);

pub struct Query {
    /// `None` for all of them.
    pub attribute: Option<Attribute>,
    /// `None` for every port.
    pub switch_port: Option<u8>,
    pub target: Target,
    pub access: Access,
    pub device: Option<String>,
    /// 0 for the first that is active.
    pub local_port: u8,
    pub json: bool,
    pub verbose: bool,
    pub show_exchanges: bool,
    pub show_failures: bool,
}

/// `typed_target` names the target in messages.
pub fn run(query: Query, typed_target: &str) -> anyhow::Result<()> {
    let (client, port) = (connect(&query)?, query.switch_port);
    let mut node =
        CcNode::find(client, query.target, query.access).with_context(|| format!("cannot resolve {typed_target}"))?;
    if query.verbose {
        tell(format!("target: LID {}", node.lid()));
    }
    let answers = match query.attribute {
        Some(attribute) => vec![(attribute, node.dump(attribute, port))],
        None => everything(&mut node, port)?,
    };
    let output = match (&answers[..], query.json) {
        (_, true) => format!("{:#}\n", json::document(node.lid(), &answers)),
        ([(_, answer)], false) => answer.as_ref().map(|dump| text::as_ibccquery(dump, port)).unwrap_or_default(),
        (_, false) => text::all(node.lid(), &answers, port),
    };
    match io::stdout().write_all(output.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => bail!("cannot write the output: {error}"),
        _ => verdict(node.lid(), &answers),
    }
}

/// A node that ignores CongestionInfo is asked nothing more: the key may be wrong, and each try may raise a trap.
fn everything(node: &mut CcNode, port: Option<u8>) -> anyhow::Result<Vec<Answer>> {
    let is_switch = node.info().with_context(|| format!("LID {}", node.lid()))?.is_switch;
    let info = node.dump(Attribute::CongestionInfo, None);
    let silent = info.as_ref().is_err_and(|error| error.outcome() == ReadStatus::TimedOut);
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
            ReadStatus::Unsupported if any_read => continue,
            ReadStatus::TimedOut => "; no node has that LID, it has no congestion control, or it needs its CC_Key (-c)",
            _ => "",
        };
        bail!("{} from LID {lid}: {error}{hint}", attribute.name());
    }
    Ok(())
}

fn connect(query: &Query) -> anyhow::Result<Client> {
    let (device, port) = (query.device.as_deref(), query.local_port);
    let state = umad::describe(device, port).ok().filter(|state| state.infiniband).with_context(|| {
        let port = if port == 0 { String::new() } else { format!(" {port}") };
        let device = device.map_or("this host".into(), |name| format!("device '{name}'"));
        format!("{device} has no InfiniBand port{port}; `mcast-probe doctor` lists the ports")
    })?;
    if query.verbose {
        tell(format!("local port: {}:{}, LID {}", printable(&state.device), state.number, state.lid));
    }
    let port = UmadPort::open(&state.device, state.number).map_err(|error| {
        let reason = format!("cannot open the umad device of {}:{}: {error}", state.device, state.number);
        anyhow!("{reason}. {}", SaError::from_io(error).finding().advice)
    })?;
    Ok(Client::new(log::Logged { port, everything: query.show_exchanges, failures: query.show_failures }))
}
