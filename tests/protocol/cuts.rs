//! Every stage has a deadline: whatever stops arriving, and whenever, every process ends with a verdict.

use mcast_probe::{
    model::{JoinOrder, Ready},
    protocol::{
        follower::Exit,
        message::Message,
        wire::{Control, Packet},
    },
    report::Verdict,
};

use crate::world::{CALM, Command, Cut, Kind, Scenario};

macro_rules! control {
    ($($message:ident),*) => {
        [$(|packet, _| matches!(packet, Packet::Control(Control { message: Message::$message { .. }, .. }))),*]
    };
}

const MESSAGES: [Kind; 15] = control![
    Probe,
    Cue,
    Status,
    Reply,
    Pull,
    Part,
    End,
    Bye,
    Order,
    TrialProbe,
    TrialState,
    Ask,
    HeldUp,
    Credit,
    CreditToRelay
];
const PATHS: [Kind; 4] =
    [|packet, _| matches!(packet, Packet::Data(_)), |_, on_group| on_group, |_, on_group| !on_group, |_, _| true];

fn cut_everywhere(command: Command) {
    let calm = Scenario { command, ..CALM };
    let (stages, mut failures) = (calm.play(1).stages.len(), 0);
    assert!(stages >= 6, "only {stages} stages");
    for (stage, (index, &kind)) in
        (0..stages).flat_map(|stage| MESSAGES.iter().chain(&PATHS).enumerate().map(move |kind| (stage, kind)))
    {
        for (host, inbound) in [(0, true), (0, false), (1, true), (1, false)] {
            let world = Scenario { cut: Some(Cut { stage, host, inbound, kind }), ..calm }.play(1);
            let case =
                format!("kind {index}, host {host}, inbound {inbound}, from stage {stage} of {:?}", world.stages);
            for (number, process) in world.hosts.iter().enumerate() {
                let has_verdict = process.report.is_some() || matches!(world.exit(number), Some(Exit::Told(_)));
                assert!(process.ended_at.is_some() && has_verdict, "h{number} has no verdict: {case}");
            }
            let passed = world.report(0).verdict == Verdict::Pass;
            let all_came = (1..calm.hosts).all(|to| world.delivered(0, to).len() as u64 == calm.count);
            assert!(!passed || all_came || matches!(command, Command::Settle(_)), "a false pass: {case}");
            failures += usize::from(!passed);
        }
    }
    assert!(failures > stages, "only {failures} cuts did any harm");
}

#[test]
fn send() {
    cut_everywhere(Command::Send { wanted: 2, ready: Ready::Handshake });
}

#[test]
fn send_without_proof() {
    cut_everywhere(Command::Send { wanted: 2, ready: Ready::None });
}

#[test]
fn settle() {
    cut_everywhere(Command::Settle(JoinOrder::Traffic));
}

#[test]
fn mesh_in_turn() {
    cut_everywhere(Command::Mesh { all_at_once: false });
}

#[test]
fn mesh_all_at_once() {
    cut_everywhere(Command::Mesh { all_at_once: true });
}
