//! The InfiniBand lab itself, tested with stock programs.

#[path = "simhca/checks/mod.rs"]
mod checks;
#[path = "support/ib.rs"]
mod ib;

use ib::*;
use nix::sys::signal::{Signal, kill};
use std::io::{BufRead, BufReader, Lines};
use std::process::{Child, ChildStdout, Command, Stdio};

const LAB: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/labs/ib");

/// Stock mckey without its pause, printing each line at once.
fn mckey(options: &[&str], host: &str, arguments: &str) -> Command {
    let mut command = on_with(&[options, &["--no-sleep"]].concat(), host, "stdbuf");
    command.args(["-oL", "mckey"]).args(arguments.split(' '));
    command
}

/// Both outputs of a program, whatever its status.
fn text_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}

fn run(host: &str, line: &str) -> String {
    let (program, arguments) = line.split_once(' ').unwrap();
    text_of(on(host, program).args(arguments.split(' ')))
}

#[track_caller]
fn assert_has(text: &str, wanted: &str) {
    assert!(text.contains(wanted), "no {wanted:?} in:\n{text}");
}

/// A program that runs beside the test, and is killed when this is dropped.
struct Background {
    child: Child,
    lines: Lines<BufReader<ChildStdout>>,
}

impl Background {
    fn start(command: &mut Command, first_sign: &str) -> Self {
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        let mut started = Self { lines: BufReader::new(child.stdout.take().unwrap()).lines(), child };
        started.wait_for(first_sign);
        started
    }

    /// An mckey that has joined and waits for ten messages. It spins, so it runs at a low priority.
    fn receiver(host: &str, arguments: &str) -> Self {
        let inner = mckey(&[], host, arguments);
        Self::start(Command::new("nice").arg("-n19").arg(inner.get_program()).args(inner.get_args()), "receiving data")
    }

    fn signal(&self, signal: Signal) {
        kill(nix::unistd::Pid::from_raw(self.child.id() as i32), signal).unwrap();
    }

    fn wait_for(&mut self, wanted: &str) -> String {
        self.lines
            .by_ref()
            .map(Result::unwrap)
            .find(|line| line.contains(wanted))
            .unwrap_or_else(|| panic!("no {wanted:?}"))
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}

fn members(mlid: &str) -> usize {
    run("h0-3", &format!("saquery --smkey 1 MCMR --mlid {mlid}")).matches("PortGid").count()
}

/// A stopped member of 239.1.2.3 with no receive left, so that its port's drops count arrivals.
fn silent_member(host: &str) -> Background {
    let member = Background::receiver(host, "-m 239.1.2.3 -C 1");
    member.signal(Signal::SIGSTOP);
    assert_has(&text_of(&mut mckey(&[], host, "-m 239.1.2.3 -s -C 1")), "transfers complete");
    member
}

/// Sends from h0-1, and returns how many packets reached the silent member on h1-2.
fn arrivals(count: u64) -> u64 {
    let before = out_of_buffer("h1-2");
    assert_has(&text_of(&mut mckey(&[], "h0-1", &format!("-m 239.1.2.3 -s -C {count}"))), "transfers complete");
    out_of_buffer("h1-2") - before
}

#[test]
fn stock_mckey_delivers_across_the_spine() {
    in_lab(Lab::small(), || {
        let mut receiver = Background::start(on("h1-2", "stdbuf").args(["-oL", "mckey", "-m", "239.1.2.3"]), "joined");
        assert_has(&run("h0-1", "mckey -m 239.1.2.3 -s"), "joined dgid: ff12:4001:ffff::f01:203 mlid 0xc001 sl 0");
        receiver.wait_for("return status 0");
    });
}

#[test]
fn each_kind_of_address_maps_to_the_kernels_mgid() {
    let partitions = "Default=0x7fff,ipoib: ALL=full; Blue=0x1,ipoib: ALL=full;";
    in_lab(Lab::small().partitions(partitions), || {
        for (options, arguments, mgid) in [
            (&[][..], "-m 239.1.2.3 -p 2", "ff12:401b:ffff::f01:203"),
            (&[], "-m ff05::1:3 -o", "ff12:6001:ffff::1:3"),
            (&[], "-M ff12:1234::5 -b 10.1.1.2 -l", "ff12:1234::5"),
            (&[], "-m 0.0.0.0", "ff12:a01b:fe80:"),
            (&["--pkey=0x8001"], "-m 239.1.2.3", "ff12:4001:8001::f01:203"),
        ] {
            assert_has(
                &text_of(&mut mckey(options, "h1-2", &format!("{arguments} -s"))),
                &format!("joined dgid: {mgid}"),
            );
        }
    });
}

#[test]
fn joins_fail_with_the_kernels_errors() {
    in_lab(Lab::small().narrow("h1-3").mlids(32), || {
        let join = |options: &[&str], host, arguments| text_of(&mut mckey(options, host, arguments));
        assert_has(&join(&[], "h1-1", "-m 239.1.2.3 -b 10.1.1.2"), "No such device");
        assert_has(&join(&["--no-ipoib"], "h1-1", "-m 239.1.2.3"), "ADDR_ERROR, error: -19");
        assert_has(&join(&["--no-sm-address"], "h1-1", "-m 239.1.2.3"), "MULTICAST_ERROR, error: -11");
        assert_eq!(labctl(&["storm", "1", "--groups", "40"]), "31 joins accepted");
        assert_has(&join(&[], "h1-1", "-m 239.200.0.0 -s"), "transfers complete");
        assert_has(&join(&[], "h1-3", "-m 239.200.0.0 -s"), "MULTICAST_ERROR, error: -22");
        assert_has(&join(&[], "h1-1", "-m 239.1.2.3 -s"), "MULTICAST_ERROR, error: -22");
        stop_sm("h0-0");
        assert_has(&join(&[], "h1-1", "-m 239.200.0.0 -s"), "MULTICAST_ERROR, error: -110");
    });
    in_lab(Lab::small().partitions("Default=0x7fff: ALL=full;"), || {
        assert_has(&text_of(&mut mckey(&[], "h1-1", "-m 239.1.2.3")), "Cannot assign requested address");
    });
}

#[test]
fn a_ports_programs_share_one_membership_until_the_last_is_killed() {
    in_lab(Lab::small(), || {
        let [first, second] = [(); 2].map(|()| Background::receiver("h1-2", "-m 239.1.2.3"));
        assert_eq!(members("0xc001"), 1);
        drop(first);
        assert_eq!(members("0xc001"), 1);
        drop(second);
        eventually("the membership is gone", || members("0xc001") == 0);
    });
}

#[test]
fn packets_follow_the_switches_tables_and_the_faults() {
    in_lab(Lab::small(), || {
        // The SA accepts the joins, but one leaf loses every write to its multicast table.
        console("Error \"leaf1\" 100 27");
        let _members = ["h1-2", "h0-1"].map(silent_member);
        let switches = || labctl(&["tree", "0xc001"]).lines().count();
        eventually("the other switches are programmed", || switches() == 2);
        assert_eq!((members("0xc001"), arrivals(100)), (2, 0));
        console("Error \"leaf1\" 0 27");
        sweep();
        eventually("the tree is whole", || switches() == 3);
        assert_eq!(arrivals(100), 100);

        labctl(&["loss", "h1-2", "10", "--seed", "7"]);
        let survivors = arrivals(10_000);
        assert!((8800..9200).contains(&survivors), "{survivors}");
        labctl(&["loss", "h1-2", "10", "--seed", "7"]);
        assert_eq!(arrivals(10_000), survivors);
        labctl(&["loss", "h1-2", "0"]);
        labctl(&["cap", "h1-2", "1"]);
        assert!((64..250).contains(&arrivals(1000)));
        labctl(&["cap", "h1-2", "0"]);
        labctl(&["cut", "h0-1", "out"]);
        assert_eq!(arrivals(100), 0);
        labctl(&["cut", "h0-1", "none"]);
        assert_eq!(arrivals(100), 100);

        // With the SM frozen, nothing routes around the break.
        stop_sm("h0-0");
        let tree = labctl(&["tree", "0xc001"]);
        let spine = tree.lines().last().unwrap().split_once(' ').unwrap().0;
        console(&format!("Unlink \"{spine}\"[2]"));
        assert_eq!(arrivals(100), 0);
    });
}

#[test]
fn the_mirror_agrees_with_dump_fts_and_long_tables_arrive_whole() {
    in_lab(Lab::new(18, 18, 3), || {
        assert_eq!(labctl(&["storm", "100"]), "100 joins accepted");
        assert_eq!(members("0xc001"), 100);
        sweep();
        let (mut switch, mut dumped) = ("", Vec::new());
        let dump = run("h5-5", "dump_fts -M");
        for line in dump.lines() {
            if let Some((_, name)) = line.strip_suffix("):").and_then(|title| title.rsplit_once('(')) {
                switch = name;
            } else if let Some(marks) = line.strip_prefix("0xc001      ") {
                let ports: Vec<_> = marks.match_indices('x').map(|(column, _)| (column / 2).to_string()).collect();
                dumped.push(format!("{switch} {}", ports.join(",")));
            }
        }
        let tree = labctl(&["tree", "0xc001"]);
        let mut mirrored: Vec<_> = tree.lines().collect();
        mirrored.sort_unstable();
        dumped.sort_unstable();
        assert_eq!((mirrored.len(), &mirrored), (19, &dumped.iter().map(String::as_str).collect()));
    });
}

#[test]
fn storms_of_leaves_neither_hang_the_sa_nor_lose_a_request() {
    // Far more than fit in the socket from ibsim to OpenSM.
    const GROUPS: usize = 1000;
    in_lab(Lab::small(), || {
        let groups = || run("h0-3", "saquery -g").matches("MGID").count();
        let member = |host| {
            let mut command = on(host, "sh");
            let line = format!("exec \"$0\" recv --keep --groups {GROUPS} 2>&1");
            Background::start(command.args(["-c", &line, env!("CARGO_BIN_EXE_mcast-probe")]), "has joined")
        };
        for _ in 0..10 {
            let members = ["h0-1", "h1-2"].map(member);
            assert_eq!(groups(), 1 + GROUPS);
            drop(members);
            eventually("only the broadcast group is left", || groups() == 1);
        }
    });
}

#[test]
fn a_held_sweep_keeps_the_switches_from_a_join_that_the_sa_accepts() {
    in_lab(Lab::small(), || {
        let _members = in_held_sweep(|| {
            let joined = ["h1-2", "h0-1"].map(silent_member);
            assert_eq!((members("0xc001"), arrivals(100)), (2, 0));
            joined
        });
        eventually("the tree is whole", || arrivals(1) == 1);
    });
}

#[test]
fn the_sa_sees_the_true_requester_among_many_hosts() {
    // 0x100003 is the port of h0-1.
    let partitions = "Default=0x7fff,ipoib: ALL=full; Blue=0x1,ipoib: 0x100003=full;";
    in_lab(Lab::new(8, 8, 2).partitions(partitions), || {
        let hosts = (1..64).map(|index| format!("h{}-{}", index / 8, index % 8));
        let ask = |host: String| (on(&host, "saquery").arg("-g").stdout(Stdio::piped()).spawn().unwrap(), host);
        for (query, host) in hosts.map(ask).collect::<Vec<_>>() {
            let groups = String::from_utf8(query.wait_with_output().unwrap().stdout).unwrap();
            assert_has(&groups, "ff12:401b:ffff::ffff:ffff");
            assert_eq!(groups.contains("ff12:401b:8001::ffff:ffff"), host == "h0-1", "{host}: {groups}");
        }
    });
}

#[test]
fn a_flap_a_restart_and_a_failover_each_reset_the_membership() {
    in_lab(Lab::small(), || {
        let disturbances: [fn(); 3] = [
            || {
                unlink("h1-2");
                assert_has(&run("h1-2", "ibstat sim0"), "State: Down");
                relink("h1-2");
            },
            || {
                kill_sm("h0-0");
                start_sm("h0-0");
            },
            || {
                start_sm("h1-0");
                kill_sm("h0-0");
            },
        ];
        for disturb in disturbances {
            let mut receiver = Background::receiver("h1-2", "-m 239.1.2.3");
            disturb();
            assert_has(&receiver.wait_for("event"), "MULTICAST_ERROR, status: -102");
            sweep();
            eventually("joins work again", || {
                text_of(&mut mckey(&[], "h1-2", "-m 239.9.9.9 -s")).contains("transfers complete")
            });
        }
        assert_has(&run("h1-2", "ibstat sim0"), &format!("SM lid: {}", lid("h1-0")));
    });
}

#[test]
fn a_standby_takes_over_from_a_master_that_leaves_its_polls_unread() {
    in_lab(Lab::small(), || {
        start_sm("h1-0");
        stop_sm("h0-0");
        let log = || std::fs::read_to_string(lab_file("opensm-h1-0.log")).unwrap();
        eventually("the standby gives up on the master", || {
            log().rsplit("STANDBY").next().unwrap().contains("DISCOVERING")
        });
        kill_sm("h0-0");
        eventually("the standby has swept", || log().contains("SUBNET UP"));
    });
}

#[test]
fn management_tools_get_true_answers_or_none() {
    in_lab(Lab::small(), || {
        console("PerformanceSet \"h1-2\"[1] PortCounters.PortXmitDiscards=42");
        assert_has(&run("h0-1", &format!("perfquery {} 1", lid("h1-2"))), "PortXmitDiscards:................42");
        assert_has(&run("h0-1", "smpquery -D nodedesc 0,1,5"), "spine0");
        assert_has(&run("h0-1", &format!("ibtracert -m 0xc000 {} {}", lid("h0-1"), lid("h1-2"))), "leaf1");
        assert_has(&run("h0-1", "ibccquery CI 1"), "query failed");
        let on_limited = |option, program| on_with(&[option], "h0-1", program);
        assert_has(&text_of(on_limited("--no-umad", "saquery").arg("-g")), "Permission denied");
        assert_has(&text_of(on_limited("--no-smp", "smpquery").args(["nodedesc", "1"])), "Failed to open");
        assert_has(&text_of(on_limited("--no-smp", "saquery").arg("-g")), "ff12:401b:ffff::ffff:ffff");
    });
    in_lab(Lab::small().congestion_control(7), || {
        assert_has(&run("h0-1", "ibccquery -c 7 CI 1"), "ControlTableCap:.................2");
        assert_has(&run("h0-1", "ibccquery -c 7 CT 1"), "CCT_Multiplier:..................1016");
        assert_has(&run("h0-1", "ibccquery -c 7 SS 2"), "Marking_Rate:....................10");
        let unviolated = || run("h0-1", "ibccquery -c 7 CK 1").contains("CC_KeyViolations:................0");
        assert!(unviolated());
        assert_has(&run("h0-1", "ibccquery -c 8 -t 10 CI 1"), "query failed");
        assert!(!unviolated());
    });
}

#[test]
fn registration_stops_at_the_memlock_limit() {
    in_lab(Lab::new(1, 2, 0), || {
        let mut limited = on_with(&["--limit-memlock", "--no-sleep"], "h0-1", "prlimit");
        assert_has(
            &text_of(limited.args(["--memlock=1024", "stdbuf", "-oL", "mckey", "-m", "239.1.2.3", "-s"])),
            "failed to reg MR",
        );
    });
}

#[test]
fn perftest_sends_and_receives() {
    in_lab(Lab::small(), || {
        for options in ["-s 64", "-s 2048 -l 8", "-s 64 --use_old_post_send -e"] {
            let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
            // Every message finds a receive, however the two are scheduled.
            let line = format!("ib_send_bw -c UD -F -n 4096 -r 4096 -p {port} {options}");
            let mut server =
                on("h1-2", "sh").args(["-c", &format!("exec {line}")]).stdout(Stdio::null()).spawn().unwrap();
            eventually("the client has run", || run("h0-1", &format!("{line} 127.0.0.1")).contains("MsgRate"));
            assert!(server.wait().unwrap().success(), "{options}");
        }
        assert_eq!(out_of_buffer("h1-2"), 0);
    });
}

#[test]
fn stock_senders_run_on_the_discarding_adapter() {
    in_lab(Lab::small(), || {
        let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let flags = format!("-c UD -F -s 64 -p {port}");
        let mut server = on("h1-2", "ib_send_bw").args(flags.split(' ')).args(["-n", "100"]).spawn().unwrap();
        let mut client = on_with(&["--discard=after:100"], "h0-1", "ib_send_bw");
        client.args(flags.split(' ')).args(["-n", "100000", "127.0.0.1"]);
        let mut text = String::new();
        eventually("the client has run", || {
            text = text_of(&mut client);
            text.contains("MsgRate")
        });
        // perftest makes these calls on a ConnectX-5, and the classic ones on an adapter that it does not know.
        assert_has(&text, "ibv_wr* API     : ON");
        assert!(server.wait().unwrap().success());

        let _members = ["h1-2", "h0-1"].map(silent_member);
        eventually("the tree is whole", || arrivals(1) == 1);
        let before = out_of_buffer("h1-2");
        assert_has(&text_of(&mut mckey(&["--discard=all"], "h0-1", "-m 239.1.2.3 -s -C 1000")), "return status 0");
        assert_eq!(out_of_buffer("h1-2"), before);
    });
}

#[test]
fn an_interrupted_lab_passes_on_the_status_and_leaves_nothing() {
    let script = "trap 'exit 7' TERM; sleep 600 & echo ready; echo paths $SIMHCA_LAB /proc/$OPENSM_PID /proc/$!; wait";
    let mut lab = Background::start(Command::new(LAB).args(["1", "2", "0", "bash", "-c", script]), "ready");
    let paths = lab.wait_for("paths");
    let present = || paths.split(' ').skip(1).filter(|path| std::path::Path::new(path).exists()).count();
    assert_eq!(present(), 3);
    lab.signal(Signal::SIGTERM);
    assert_eq!((lab.child.wait().unwrap().code(), present()), (Some(7), 0));
}
