//! Peers finding each other, and the sender waiting for proof.

use std::{thread, time::Duration};

use serde_json::Value;

use crate::{
    guest::{eventually, late_joins, recv, send, sh, start_send},
    probe::{delivery_to, finding},
};

#[test]
#[ignore = "runs in the guest"]
fn a_default_run_has_the_documented_fields_and_every_ports_counters() {
    let receivers = [recv(2, ""), recv(3, "")];
    let finished = start_send("-r 2").finish();
    let sent = finished.report(0);
    for (receiver, host) in receivers.into_iter().zip(["h2", "h3"]) {
        let own = receiver.finish().report(0);
        assert_eq!((&own.deliveries[0], own.run_id), (delivery_to(&sent, host), sent.run_id.clone()));
        assert!(sent.congestion.contains(&own.congestion[0]));
    }

    let json: Value = serde_json::from_str(&finished.stdout).unwrap();
    let expected = serde_json::json!({
        "/schema_version": 1, "/role": "send", "/verdict": "pass", "/missing_receivers": [],
        "/port/host": "h1", "/port/device": "rxe1", "/port/port": 1, "/port/link_layer": "ethernet",
        "/port/interface": "h1", "/port/address": "10.77.0.1", "/port/gid": "::ffff:10.77.0.1", "/port/lid": null,
        "/group/address": "239.255.77.77", "/group/mgid": "::ffff:239.255.77.77", "/group/mlid": null,
        "/group/mtu_bytes": 1024, "/readiness/sa/status": "not_applicable", "/readiness/sa/visible_us": null,
        "/sent/messages": 1000, "/sent/bytes": 100_000, "/deliveries/1/sender/host": "h1",
        "/deliveries/1/expected": 1000, "/deliveries/1/received": 1000, "/deliveries/1/lost": 0,
        "/deliveries/1/lost_at_start": 0, "/deliveries/1/lost_at_end": 0, "/deliveries/1/lost_ranges": [],
        "/deliveries/1/duplicated": 0, "/deliveries/1/corrupted": 0, "/congestion/2/status": "read",
    });
    for (pointer, value) in expected.as_object().unwrap() {
        assert_eq!(json.pointer(pointer), Some(value), "{pointer}");
    }
    for entry in json["congestion"].as_array().unwrap() {
        let counter = &entry["counters"][if entry["port"]["host"] == "h1" { "sent_pkts" } else { "rcvd_pkts" }];
        let [before, after, delta] = ["before", "after", "delta"].map(|name| counter[name].as_u64().unwrap());
        assert!(delta == after - before && delta >= 1000, "{entry}");
        assert!(entry["counters"].get("np_cnp_sent").is_none(), "Soft-RoCE has no such counter");
    }
}

#[test]
#[ignore = "runs in the guest"]
fn a_late_switch_costs_time_and_no_messages() {
    let _late = late_joins(2, "1500ms");
    let sender = start_send("-m 239.1.0.1 --share-group");
    eventually("the sender has joined", || sh("ip maddress show dev h1").contains("239.1.0.1"));
    let receiver = recv(2, "-m 239.1.0.1");
    let delivery = sender.finish().report(0).deliveries.remove(0);
    let (ready_us, min_us) = (delivery.join_to_ready_us.unwrap(), delivery.join_to_ready_min_us.unwrap());
    assert!(ready_us > 1_300_000 && min_us < 2_000_000 && min_us < ready_us, "{min_us} to {ready_us}");
    assert_eq!(receiver.finish().report(0).deliveries[0].received, 1000);

    let _early = recv(2, "-m 239.1.0.2");
    thread::sleep(Duration::from_millis(700));
    assert!(send("-m 239.1.0.2 --share-group", 0).deliveries[0].join_to_ready_min_us.unwrap() < 1_200_000);
}

#[test]
#[ignore = "runs in the guest"]
fn without_waiting_the_first_messages_are_lost_and_counted() {
    let _late = late_joins(2, "1500ms");
    let sender = crate::guest::blasting(start_send("-m 239.1.0.3 --ready none --count 350 --rate 100"));
    let receiver = recv(2, "-m 239.1.0.3");
    let (sent, own) = (sender.finish().report(1), receiver.finish().report(1));
    let delivery = delivery_to(&sent, "h2");
    let lost = delivery.lost.unwrap();
    assert!(lost >= 150 && delivery.received + lost == 350);
    assert_eq!(
        (delivery.lost_at_start, &delivery.lost_ranges, &own.deliveries[0]),
        (lost, &vec![[0, lost - 1]], delivery)
    );
}

#[test]
#[ignore = "runs in the guest"]
fn a_send_only_sender_with_several_qps_reaches_each_qp() {
    let receiver = recv(2, "--qps 2 --groups 2");
    let sent = send("--send-only --qps 3 --groups 2 --count 50", 0);
    let mut pairs: Vec<_> =
        sent.deliveries.iter().map(|row| (row.sender_qp, row.receiver_qp, row.group_index, row.received)).collect();
    pairs.sort_unstable();
    assert_eq!(pairs, (0..12).map(|index| (index / 4, index / 2 % 2, index % 2, 50)).collect::<Vec<_>>());
    assert_eq!((sent.sent.unwrap().messages, receiver.finish().report(0).deliveries), (300, sent.deliveries));
}

#[test]
#[ignore = "runs in the guest"]
fn sessions_in_one_group_do_not_mix() {
    let receivers = [recv(2, "--session a"), recv(3, "--session b")];
    let senders = [start_send("--session a --count 300 --rate 500"), start_send("--session b --count 200 --rate 500")];
    for ((sender, receiver), expected) in senders.into_iter().zip(receivers).zip([("h2", 300), ("h3", 200)]) {
        let sent = sender.finish().report(0);
        let rows: Vec<_> = sent.deliveries.iter().map(|row| (&*row.receiver.host, row.received)).collect();
        assert_eq!((rows, sent.deliveries[0].foreign), (vec![expected], 0));
        receiver.finish().report(0);
    }
}

#[test]
#[ignore = "runs in the guest"]
fn only_the_expected_hosts_count() {
    let _receivers = [recv(1, "--keep"), recv(2, "--keep"), recv(3, "--keep")];
    let sent = send("--expect h3 --count 200 --rate 400", 0);
    assert!(finding(&sent, "unexpected_receiver").message.starts_with("h2"));
    assert!(finding(&sent, "local_receiver").message.starts_with("h1"));
    assert_eq!(send("--expect h1,10.77.0.2 --allow-local --count 10", 0).missing_receivers, [""; 0]);

    let sent = send("--expect h2,h9 --allow-missing --timeout 2s --count 10", 1);
    assert_eq!((delivery_to(&sent, "h2").received, &sent.missing_receivers), (10, &vec!["h9".to_owned()]));
}

#[test]
#[ignore = "runs in the guest"]
fn settle_times_a_slow_snooping_switch() {
    let (_late, receiver) = (late_joins(2, "600ms"), recv(2, "-m 239.1.0.4"));
    let report =
        crate::probe::run(&mut crate::guest::on(1, "settle -m 239.1.0.4 --trials 2 --gap 0s --order receiver-last"))
            .report(0);
    finding(&report, "trace_not_applicable");
    let settle = report.settle.unwrap();
    assert!(settle.trials.iter().all(|trial| trial.first_delivery_us > Some(400_000) && trial.programmed_us.is_none()));
    assert_eq!((settle.sleeps[3].sleep_us, settle.sleeps[3].lossy_trials, settle.lossy_after_sa), (100_000, 2, None));
    finding(&receiver.finish().report(0), "trials_served");
}
