//! The SA's answers that ibsim cannot produce.

use std::path::Path;

use super::*;
use crate::{
    fabric::test_port,
    mad::{
        field::{put, u64_at},
        script::{self, BROADCAST_RECORD, SentMads, captured, gid, reply},
    },
};

const KEY: u64 = 0xfeed;

fn mgid() -> Gid {
    gid("ff12:401b:ffff::ffff:ffff")
}

fn sa_with(key: u64, answer: impl FnMut(&Mad) -> Vec<Vec<u8>> + Send + 'static) -> (Sa, SentMads) {
    let (client, sent) = script::client(answer);
    let local = LocalPort { grh_required: true, ..test_port(LinkLayer::Infiniband, Path::new("")) };
    (Sa::over(client, &local, &Keys { sa: SecretKey::new(key), ..Keys::default() }).unwrap(), sent)
}

/// A reassembled table with a record for each GUID; 0 is a port that the SA hides.
fn table(request: &Mad, guids: impl IntoIterator<Item = u64>) -> Vec<u8> {
    let mut message = reply(request, MadStatus::OK, 44, &[0, 7])[..sa::DATA].to_vec();
    for guid in guids {
        let mut record = captured(56, BROADCAST_RECORD);
        put(&mut record, 24, &guid.to_be_bytes());
        message.extend(record);
    }
    message
}

fn key_of(request: &Mad) -> u64 {
    u64_at(request.bytes(), 36)
}

fn keys_sent(sent: &SentMads) -> Vec<u64> {
    sent.lock().unwrap().iter().map(|(_, request)| key_of(request)).collect()
}

#[test]
fn confirms_a_member_without_the_key_at_the_address_that_hardware_needs() {
    let (mut sa, sent) = sa_with(KEY, |request| vec![table(request, [0])]);
    assert_eq!(sa.member(mgid(), gid("fe80::5")).unwrap().map(|group| group.mlid), Some(Lid(0xc000)));
    let (to, request) = sent.lock().unwrap()[0].clone();
    assert_eq!((to.lid, to.sl, to.pkey_index, to.gid), (Lid(1), 3, 1, Some(gid("fe80::200:0:0:2"))));
    assert_eq!((key_of(&request), u64_at(request.bytes(), 48)), (0, 0b11));
}

#[test]
fn no_record_means_no_member() {
    let (mut sa, _) = sa_with(0, |request| vec![reply(request, MadStatus::SA_NO_RECORDS, 56, &[])]);
    assert_eq!(sa.member(mgid(), gid("fe80::5")).unwrap(), None);
}

#[test]
fn a_record_of_another_group_or_port_confirms_nothing() {
    let (mut sa, _) = sa_with(0, |request| vec![table(request, [6])]);
    assert!(matches!(sa.member(mgid(), gid("fe80::5")), Err(SaError::Malformed(_))));
    assert!(matches!(sa.member(gid("ff12::1"), gid("fe80::6")), Err(SaError::Malformed(_))));
}

#[test]
fn a_busy_sa_is_asked_again() {
    let mut statuses = [MadStatus::BUSY, MadStatus::OK].into_iter();
    let (mut sa, _) = sa_with(0, move |request| {
        vec![reply(request, statuses.next().unwrap_or(MadStatus::BUSY), 56, &captured(56, BROADCAST_RECORD))]
    });
    let patient = Patience::new(2, 1000);
    assert!(sa.ask(&mc_member_record::by_group(Method::Get, mgid()), patient, |_| Ok(())).is_ok());
    let error = sa.group(mgid()).unwrap_err();
    assert_eq!((error.finding().code.entry().name, error.is_transient()), ("sa_busy", true));
}

#[test]
fn describes_a_group_whose_sa_trusts_everyone() {
    let (mut sa, _) = sa_with(0, |request| match request.bytes()[3] {
        0x01 => vec![reply(request, MadStatus::SA_TOO_MANY_RECORDS, 56, &[])],
        _ => vec![table(request, 1..=9)],
    });
    assert_eq!(sa.group(mgid()).unwrap().map(|group| group.mtu_bytes), Some(2048));
}

#[test]
fn lists_a_table_of_any_length() {
    for count in [0, 1, 3, 4, 5000] {
        let (mut sa, _) = sa_with(KEY, move |request| vec![table(request, (1..=count).rev())]);
        let guids: Vec<_> = sa.members(mgid()).unwrap().into_iter().map(|port| port.guid().0).collect();
        assert_eq!(guids, Vec::from_iter(1..=count));
    }
}

#[test]
fn a_cut_table_is_an_error_and_padding_is_not() {
    let in_one_packet = |count| {
        let (mut sa, _) = sa_with(KEY, move |request| {
            let mut message = table(request, 1..=count);
            message.resize(Mad::LEN, 0);
            vec![message]
        });
        sa.members(mgid()).map(|ports| ports.len()).map_err(|error| error.finding().code.entry().name)
    };
    assert_eq!([1, 3, 4].map(in_one_packet), [Ok(1), Ok(3), Err("sa_reply_truncated")]);
}

#[test]
fn tells_a_wrong_key_from_a_silent_sa_and_from_a_lost_packet() {
    let (mut sa, sent) = sa_with(KEY, |request| Vec::from_iter((key_of(request) == 0).then(|| table(request, [0]))));
    assert!(matches!(sa.members(mgid()), Err(SaError::WrongKey)));
    assert!(matches!(sa.members(mgid()), Err(SaError::WrongKey)));
    assert_eq!(keys_sent(&sent), [KEY, 0, KEY]);

    let (mut sa, _) = sa_with(KEY, |_| Vec::new());
    assert!(matches!(sa.members(mgid()), Err(SaError::Silent(Lid(1)))));

    let mut requests = 0..;
    let (mut sa, _) =
        sa_with(KEY, move |request| Vec::from_iter((requests.next() > Some(0)).then(|| table(request, [5]))));
    assert_eq!(sa.members(mgid()).unwrap().len(), 1);
}

#[test]
fn a_hidden_port_is_not_listed_as_a_member() {
    let (mut sa, _) = sa_with(0, |request| vec![table(request, [0])]);
    assert!(matches!(sa.members(mgid()), Err(SaError::KeyNeeded)));
}

#[test]
fn a_trial_group_is_deleted_even_if_its_reply_was_lost() {
    let (mut sa, sent) = sa_with(0, |_| Vec::new());
    assert!(sa.try_creating_a_group(PKey(0xffff)).is_err());
    let sent = sent.lock().unwrap();
    let (first, last) = (sent[0].1.bytes(), sent[sent.len() - 1].1.bytes());
    assert_eq!((first[3], last[3], &first[56..88]), (0x02, 0x15, &last[56..88]));
}

#[test]
fn finds_another_ports_leaf_switch_with_one_query() {
    let (mut sa, sent) = sa_with(0, |request| match request.bytes()[sa::DATA..][..2] {
        [0, 9] => vec![reply(request, MadStatus::OK, sa::DATA, &[0, 9, 1, 3, 0, 4])],
        _ => vec![reply(request, MadStatus::SA_NO_RECORDS, sa::DATA, &[])],
    });
    assert_eq!([9, 10].map(|port| sa.leaf_switch(Lid(port)).unwrap()), [Some(Lid(4)), None]);
    assert_eq!(sent.lock().unwrap().len(), 2);
}
