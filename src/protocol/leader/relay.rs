//! Carries questions and credits between a source that is held up and its receivers. Only the leader can reach all of
//! them, and knows which have gone.

use super::roster::Roster;
use crate::{
    model::Peer,
    protocol::{
        action::{Action, Outbox},
        message::{Credit, MeshPlace, Message},
        wire::RunId,
    },
};

pub fn hear(run: RunId, roster: &Roster, from: Peer, message: &Message, out: &mut Outbox) {
    match message {
        Message::HeldUp(ask, receivers) => {
            out.extend(receivers.iter().map(
                |&id| match roster.by_credit_id(id).filter(|member| member.is_waited_for()) {
                    Some(member) => Action::Unicast(member.address, run, Message::Ask(*ask)),
                    None => Action::Unicast(from, run, Message::Credit(Credit::unlimited(ask.source, id))),
                },
            ))
        }
        Message::CreditToRelay(credit) => {
            let rank = roster.by_credit_id(MeshPlace::rank_of(credit.source).into()).map(|member| member.address);
            let source = if credit.source == run.nonce { Some(Peer::OWN) } else { rank };
            out.extend(source.map(|source| Action::Unicast(source, run, Message::Credit(*credit))));
        }
        _ => {}
    }
}
