//! Peers that never met, that disagree, or that went away.

use std::time::Duration;

use super::{Code, Finding};
use crate::{
    model::{LinkLayer, Port, Standing},
    protocol::wire::VERSION,
    report::{
        Report,
        units::{duration, names, plural},
    },
};

const ASK_SENDER: &str = "The sender's report has the details.";
const NO_TOTAL: &str = "Its process was killed, or a link went down. Its total never came, so the loss is unknown.";

/// Advice for two peers that never met.
pub(super) fn settings_to_compare(report: &Report) -> String {
    let (Some(port), Some(group)) = (&report.port, &report.group) else { return String::new() };
    let link = match port.link_layer {
        LinkLayer::Infiniband => format!("P_Key {}, Q_Key {}", group.pkey, group.qkey),
        LinkLayer::Ethernet => format!("RoCE {} and the VLAN", if group.mgid.octets()[0] == 0 { "v2" } else { "v1" }),
    };
    let session = report.session.as_ref().map_or("no --session".into(), |name| format!("--session {name}"));
    let (mgid, space) = (group.mgid, group.port_space);
    format!("Both ends must agree on what this end has: MGID {mgid}, port space {space}, {link}, {session}.")
}

/// `unheard` has an entry for each wanted receiver that did not answer, with its name if `--expect` gave one.
pub fn receivers_not_heard(report: &Report, heard: &[&Port], unheard: &[Option<&str>], waited: Duration) -> Finding {
    let (wanted, waited) = (plural((heard.len() + unheard.len()) as u64, "receiver"), duration(waited));
    let mut message = match heard.len() {
        0 => format!("no receiver answered in {waited}"),
        count => format!("only {count} of {wanted} answered in {waited}: {}", names(heard)),
    };
    message += &listed("; not heard: ", unheard);
    let advice = "Start `mcast-probe recv` on each other host, or raise --timeout.";
    Code::ReceiversNotHeard.finding(message, format!("{advice} {}", settings_to_compare(report)))
}

/// The same for a run that went on without them.
pub fn receivers_missing(report: &Report, unheard: &[Option<&str>]) -> Finding {
    let message = plural(unheard.len() as u64, "wanted receiver") + " never became ready" + &listed(": ", unheard);
    Code::ReceiversMissing.finding(message, settings_to_compare(report))
}

fn listed(prefix: &str, hosts: &[Option<&str>]) -> String {
    let named = names(hosts.iter().flatten());
    if named.is_empty() { named } else { format!("{prefix}{named}") }
}

pub fn proof_not_confirmed(unconfirmed: &[&Port], size_bytes: u32) -> Finding {
    let probe = format!("a probe of {size_bytes} bytes from every QP to every group");
    let advice = "If a smaller --size works, a port on the way has a smaller MTU. Otherwise unicast from here to there \
        is blocked.";
    Code::ProofNotConfirmed.finding(format!("{} answered, but never confirmed {probe}", names(unconfirmed)), advice)
}

pub fn too_few_groups(receiver: &Port, joined: u16, used: u16) -> Finding {
    let message = format!("{receiver} has joined {}, and this run uses {used}", plural(joined.into(), "group"));
    Code::TooFewGroups.finding(message, "Give recv the same --groups.")
}

pub fn version_mismatch(version: u8) -> Finding {
    let message = format!("a peer speaks version {version} of the wire format, and this program version {VERSION}");
    Code::VersionMismatch.finding(message, "Install the same release of mcast-probe on every host.")
}

/// Why a receiver does not count towards the verdict, unless it does.
pub fn not_gated(receiver: &Port, standing: Standing) -> Option<Finding> {
    let left_out = |reason| format!("{receiver} {reason}, so it does not count towards the verdict");
    Some(match standing {
        Standing::Gated => return None,
        Standing::Late => Code::LateReceiver
            .finding(left_out("was heard after the blast had begun"), "Wait for it with --receivers or --expect."),
        Standing::Unexpected => Code::UnexpectedReceiver
            .finding(left_out("is not named by --expect"), "Name it, or give each test its own --session."),
        Standing::Local => Code::LocalReceiver.finding(
            format!(
                "{receiver} is on the sender's own port, which proves nothing about the fabric, so it does not count"
            ),
            "Run recv on another host or port, or count it with --allow-local.",
        ),
    })
}

fn without_account(receiver: &Port, what: &str, received: u64) -> String {
    format!("{receiver} {what}; it had last reported {}", plural(received, "message"))
}

pub fn receiver_silent(receiver: &Port, silence: Duration, received: u64) -> Finding {
    let message = without_account(receiver, &format!("was silent for {}", duration(silence)), received);
    let advice = "Its process was killed, or its link went down. Read its own report. A --duration run waits for \
        --max-outage.";
    Code::ReceiverSilent.finding(message, advice)
}

pub fn receiver_left(receiver: &Port, received: u64) -> Finding {
    let advice = "It was stopped or met an error. Read its own report.";
    Code::ReceiverLeft.finding(without_account(receiver, "left the run", received), advice)
}

pub fn account_missing(receiver: &Port, received: u64) -> Finding {
    let advice = "Its own report has the counts. If this recurs, check that packets of 1 KiB pass from there to here.";
    Code::AccountMissing.finding(without_account(receiver, "did not give its account in time", received), advice)
}

pub fn sender_not_heard(report: &Report, waited: Duration) -> Finding {
    let advice =
        format!("Start `mcast-probe send` on another host, or raise --timeout. {}", settings_to_compare(report));
    Code::SenderNotHeard.finding(format!("no sender came in {}", duration(waited)), advice)
}

pub fn sender_unanswered() -> Finding {
    let advice = "If it was still running, unicast from here to it is blocked. If not, have it wait for this host with \
        --receivers.";
    Code::SenderUnanswered.finding("a sender was heard on the group, but it never answered", advice)
}

pub fn other_session() -> Finding {
    let advice = "Give both ends the same --session, if it is meant for this receiver.";
    Code::OtherSession.finding("a sender with another --session was heard in the group", advice)
}

pub fn sender_not_ready(sender: &Port) -> Finding {
    Code::SenderNotReady.finding(format!("{sender} gave up waiting for the receivers that it wants"), ASK_SENDER)
}

pub fn not_wanted_by(sender: &Port) -> Finding {
    let message = format!("{sender} made a run whose --expect names only other hosts");
    Code::UnexpectedReceiver
        .finding(message, "If it was meant for this receiver, name it by its host name or RDMA address.")
}

pub fn sender_interrupted(sender: &Port) -> Finding {
    Code::SenderStopped.finding(format!("{sender} was stopped by a signal"), ASK_SENDER)
}

pub fn sender_failed(sender: &Port) -> Finding {
    Code::SenderStopped.finding(format!("{sender} was stopped by an error"), ASK_SENDER)
}

pub fn sender_silent(sender: &Port, silence: Duration, received: u64) -> Finding {
    let message = format!("{sender} was silent for {}, after {}", duration(silence), plural(received, "message"));
    Code::SenderSilent.finding(message, NO_TOTAL)
}

pub fn sender_ended_without_us(sender: &Port, received: u64) -> Finding {
    let message = format!("{sender} ended the run without this receiver, after {}", plural(received, "message"));
    Code::SenderSilent.finding(message, NO_TOTAL)
}

pub fn next_run_never_began() -> Finding {
    Code::SenderSilent.finding("the sender had announced another run, which never began", ASK_SENDER)
}
