//! `mcast-probe cc` against the real `ibccquery`, both fed the same random replies by `tests/umadscript`.

use std::{
    env, fs,
    io::Write,
    path::Path,
    process::{Command, Stdio},
};

use mcast_probe::{
    fabric::{Keys, membership::Sa},
    model::{Gid, LinkLayer, LocalPort, PKey, Port},
};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

const PROBE: &str = env!("CARGO_BIN_EXE_mcast-probe");
const OPERATIONS: [&str; 9] = ["CP", "CI", "CK", "CL", "SS", "SP", "CS", "CT", "TI"];
/// Every pairing of the script's 8 port counts and 7 table limits.
const SEEDS: u32 = 56;

#[derive(Debug, PartialEq)]
struct Run {
    status: i32,
    stdout: String,
    /// The port that was opened, then each request with its address.
    requests: Vec<String>,
}

/// `script` is such as "SEED=3 NODE=adapter". Also returns standard error.
fn scripted(script: &str, command: &mut Command) -> (Run, String) {
    let log = NamedTempFile::new().unwrap();
    let library = env::current_exe().unwrap().with_file_name("libumadscript.so");
    assert!(library.exists(), "{} was not built", library.display());
    for (name, value) in script.split_whitespace().map(|setting| setting.split_once('=').unwrap()) {
        command.env(format!("SCRIPT_{name}"), value);
    }
    let output = command.env("SCRIPT_LOG", log.path()).env("LD_PRELOAD", library).output().expect("it is installed");
    let requests = fs::read_to_string(log).unwrap().lines().map(String::from).collect();
    let run =
        Run { status: output.status.code().unwrap(), stdout: String::from_utf8(output.stdout).unwrap(), requests };
    (run, String::from_utf8(output.stderr).unwrap())
}

fn ours(script: &str, args: &str) -> (Run, String) {
    // In a session of its own it has no terminal to ask for a key on.
    scripted(script, Command::new("setsid").args(["-w", PROBE, "cc"]).args(args.split_whitespace()))
}

fn theirs(script: &str, args: &str) -> Run {
    scripted(script, Command::new("/usr/sbin/ibccquery").args(args.split_whitespace())).0
}

fn assert_same(script: &str, args: &str) {
    let (expected, (found, errors)) = (theirs(script, args), ours(script, args));
    assert!(expected.status == 0 && expected.stdout.starts_with("# "), "{script}: ibccquery {args}: {expected:?}");
    assert_eq!(found.requests, expected.requests, "{script}: cc {args}: {errors}");
    assert_eq!((found.status, found.stdout), (0, expected.stdout), "{script}: cc {args}: {errors}");
}

fn json_of(script: &str, args: &str) -> (i32, Value) {
    let (run, _) = ours(script, &format!("--json {args}"));
    (run.status, serde_json::from_str::<Value>(&run.stdout).unwrap()["attributes"].take())
}

fn file_of(text: &str) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(text.as_bytes()).unwrap();
    file
}

#[test]
fn every_operation_prints_and_sends_what_ibccquery_does() {
    for seed in 0..SEEDS {
        for operation in OPERATIONS {
            assert_same(&format!("SEED={seed}"), &format!("-c {} {operation} {}", seed * 0x0101_0101, seed + 1));
        }
        assert_same(&format!("SEED={seed} NODE=adapter"), "CL 3");
    }
}

#[test]
fn one_switch_port_in_any_block() {
    for port in ["0", "1", "47", "48", "49", "0x60", "254"] {
        assert_same("SEED=7", &format!("SP 3 {port}"));
    }
}

#[test]
fn takes_ibccquerys_flags_and_names() {
    let config = file_of("# site defaults\nCA=mlx5_3\nPort=2\nm_key=0x77\nsa_key=5\nMLX_EPI=false\n");
    let config = config.path().display();
    for args in [
        "classportinfo 3",
        "CONGESTIONINFO 0x10",
        "CongestionKeyInfo 010",
        "congestionlog 49151",
        "SwitchCongestionSetting 3",
        "SwitchPortCongestionSetting 3",
        "CACongestionSetting 3",
        "CongestionControlTable 3",
        "timestamp 3 1",
        "ti 3 -c 0xffffffffffffffff",
        "-c5 -c 6 -e -v -t 50 ci 3",
        "-y 0x1234 -C mlx5_1 -P 2 SP 3",
        "--cckey=7 --m_key 8 --Ca mlx5_1 --Port 2 --timeout 50 --errors --verbose --Lid SP 3",
        "--cc 7 --time 50 CI 3",
        "-G CI 0x0002c90300a1b2c3",
        "--Guid --sm_port 9 CT 0x0002c90300a1b2c3",
        "-G -L CI 3",
        "-L -G -s 4 CI 3",
        &format!("-z {config} SP 3"),
        &format!("--config {config} -P 1 -y 3 SP 3"),
    ] {
        assert_same("SEED=5", args);
    }
}

#[test]
fn follows_redirects_as_ibccquery_does() {
    OPERATIONS.iter().for_each(|operation| assert_same("SEED=5 FAULT=redirect", &format!("{operation} 3")));
}

#[test]
fn fails_with_ibccquerys_status_and_names_the_cause() {
    for (script, args, cause) in [
        ("", "CI", "required arguments"),
        ("", "-D CI 3", "unexpected argument"),
        ("", "XX 3", "no operation 'XX'"),
        ("", "CI 0", "not a LID"),
        ("", "CI 0xc000", "not a LID"),
        ("", "-G CI 0", "not a GUID"),
        ("", "-t 0 CI 3", "the timeout must be"),
        ("", "-s 0 CI 3", "not a LID"),
        ("", "SP 3 37", "only 36 ports"),
        ("NODE=adapter", "SP 3", "not a switch"),
        ("FAULT=log-type", "CL 3", "type is 3"),
        ("FAULT=silent", "CI 3", "no reply"),
        ("FAULT=unsupported", "CI 3", "attribute not supported"),
        ("FAULT=no-access", "CI 3", "udev rule"),
    ] {
        let (expected, (found, errors)) = (theirs(script, args), ours(script, args));
        assert_eq!((found.status, found.stdout.as_str()), (expected.status, ""), "{args}");
        assert!(found.status != 0 && errors.contains(cause), "{args}: {errors}");
        assert!(found.requests.iter().skip(1).eq(expected.requests.iter().skip(1)), "{args}: the requests differ");
    }
}

#[test]
fn refuses_what_ibccquery_would_misread() {
    for (script, args, status, cause) in [
        ("FAULT=truncated", "CT 3", 255, "cut short"),
        ("FAULT=no-port", "CI 3", 255, "this host has no InfiniBand port"),
        ("", "CI 3x", 255, "not a LID"),
        ("", "SP 3 -- -1", 255, "the switch port must be"),
        ("", "-c 0xfeedfaceZ CI 3", 255, "the CC_Key is not a number"),
        ("", "-z /nonexistent CI 3", 2, "cannot read /nonexistent"),
    ] {
        let (run, errors) = ours(script, args);
        assert_eq!((run.status, run.stdout.as_str()), (status, ""), "{args}");
        assert!(errors.contains(cause) && !errors.contains("feedface"), "{args}: {errors}");
    }
}

#[test]
fn asks_for_a_key_on_the_terminal() {
    let typed = file_of("0x1234\n");
    let mut terminal = Command::new("script");
    terminal.args(["-qec", &format!("'{PROBE}' cc -y ask SP 3 1"), "/dev/null"]);
    let (run, _) = scripted("", terminal.stdin(Stdio::from(typed.reopen().unwrap())));
    assert!(run.stdout.contains("M_Key: "), "{run:?}");
    assert_eq!(run.requests, theirs("", "-y 0x1234 SP 3 1").requests);
}

#[test]
fn reads_switch_ports_where_smps_are_forbidden() {
    assert_eq!(ours("SEED=3 FAULT=no-smp", "SP 3").0.stdout, theirs("SEED=3", "SP 3").stdout);
}

/// The numbers that ibccquery prints for a field, in order.
fn printed(text: &str, name: &str) -> Vec<u64> {
    let values = text.lines().filter_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim_matches('.')));
    values
        .map(|value| value.strip_prefix("0x").map_or(value.parse(), |hex| u64::from_str_radix(hex, 16)).unwrap())
        .collect()
}

#[test]
fn json_holds_the_same_values_typed() {
    for (operation, attribute, list, name, key) in [
        ("SP", "SwitchPortCongestionSetting", "ports", "Port", "port"),
        ("SP", "SwitchPortCongestionSetting", "ports", "Threshold", "threshold"),
        ("CT", "CongestionControlTable", "entries", "CCT_Multiplier", "multiplier"),
        ("CS", "CACongestionSetting", "service_levels", "CCTI_Timer", "ccti_timer"),
        ("CL", "CongestionLog", "entries", "DLID", "dlid"),
    ] {
        let args = format!("{operation} 3");
        let entries = json_of("SEED=5", &args).1[attribute][list].take();
        let values: Vec<_> = entries.as_array().unwrap().iter().map(|entry| entry[key].as_u64().unwrap()).collect();
        assert!(!values.is_empty());
        assert_eq!(values, printed(&theirs("SEED=5", &args).stdout, name), "{name}");
    }

    let text = theirs("SEED=5", "SS 3").stdout;
    let mask = text.lines().find_map(|line| line.strip_prefix("Victim_Mask:")).unwrap().trim_matches('.');
    let digits: Vec<_> = mask.chars().rev().map(|digit| digit.to_digit(16).unwrap()).collect();
    let ports: Vec<_> = (0..256).filter(|port| digits[port / 4] >> (port % 4) & 1 == 1).collect();
    assert_eq!(json_of("SEED=5", "SS 3").1["SwitchCongestionSetting"]["victim_mask"], json!(ports));
}

#[test]
fn all_gives_each_attribute_of_the_node_its_own_outcome() {
    for (node, own) in [
        ("switch", ["SwitchCongestionSetting", "SwitchPortCongestionSetting"]),
        ("adapter", ["CACongestionSetting", "CongestionControlTable"]),
    ] {
        let (status, attributes) = json_of(&format!("NODE={node} FAULT=no-timestamp"), "all 3");
        assert_eq!((status, attributes.as_object().unwrap().len()), (0, 7));
        assert_eq!(own.map(|name| attributes[name]["status"].as_str()), [Some("read"); 2]);
        assert_eq!(attributes["Timestamp"]["status"], "unsupported");
    }
    assert_eq!(json_of("FAULT=unsupported", "all 3").0, 255);

    let (run, _) = ours("FAULT=silent", "all 3");
    assert_eq!((run.status, run.stdout.matches("timed out").count()), (255, 7));
    assert_eq!(run.requests.len(), 1 + 1 + 3, "the port, NodeInfo, and the tries of one attribute");
}

#[test]
fn only_congestion_key_info_by_name_shows_a_key() {
    let key = printed(&theirs("", "CK 3").stdout, "CC_Key")[0];
    let key_file = file_of(&format!("cc_key={key}\nm_key={key}\n"));
    for args in ["all", "--json all", "--json CK", "-ddd -vv -e SP"] {
        let (run, errors) = ours("", &format!("--key-file {} {args} 3", key_file.path().display()));
        assert!(run.requests.last().unwrap().contains(&format!("{key:016x}")), "{args}");
        let shown = run.stdout + &errors;
        assert!(!shown.contains(&format!("{key:x}")) && !shown.contains(&key.to_string()), "{args}");
    }
}

/// The test runs itself again with the script preloaded, since ENOSPC comes from libibumad's own interface.
#[test]
fn a_reply_longer_than_the_buffer_is_read_whole() {
    if env::var_os("SCRIPT_SEED").is_none() {
        let mut itself = Command::new(env::current_exe().unwrap());
        let (run, _) = scripted("SEED=3000", itself.args(["--exact", "a_reply_longer_than_the_buffer_is_read_whole"]));
        assert_eq!((run.status, run.requests.len()), (0, 2), "{}", run.stdout);
        return;
    }
    let port = Port {
        host: "a".into(),
        device: "script0".into(),
        port: 1,
        link_layer: LinkLayer::Infiniband,
        interface: "ib0".into(),
        address: [10, 0, 0, 1].into(),
        gid: Gid::from([0; 16]),
        lid: None,
    };
    let local = LocalPort {
        port,
        sysfs: Path::new("/nonexistent").into(),
        active: true,
        mtu_bytes: 2048,
        rate_bits_per_s: None,
        pkey: PKey(0xffff),
        sm_lid: None,
        grh_required: false,
    };
    let members = Sa::open(&local, &Keys::default()).unwrap().members(Gid::from([0xff; 16])).unwrap();
    assert_eq!(Vec::from_iter(members.iter().map(|port| port.guid().0)), Vec::from_iter(1..=3000));
}
