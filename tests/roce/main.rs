//! The release binary on the kernel's Soft-RoCE.
//!
//! The tests marked `ignore` need the guest's devices. `on_linux_6_1` and `on_linux_6_12` boot a guest and run all of
//! them in it; GUEST_TESTS=NAME runs only those whose names contain NAME.

mod counting;
mod doctor;
mod failures;
mod guest;
mod mckey;
mod mesh;
mod outages;
#[path = "../support/probe.rs"]
mod probe;
mod readiness;
mod shaping;

use std::{
    env, fs,
    process::Command,
    sync::{Mutex, PoisonError},
};

use mcast_probe::report::Report;
use probe::{assert_has, delivery_to};
use tempfile::TempDir;

/// Runs each script in a guest, and returns the output and the scripts' folder.
fn in_guests(kernel: &str, scripts: &[&str]) -> (String, TempDir) {
    // One guest at a time, so that a slow machine does not stretch its timeouts.
    static ONE_LAB: Mutex<()> = Mutex::new(());
    let _turn = ONE_LAB.lock().unwrap_or_else(PoisonError::into_inner);
    let folder = tempfile::tempdir().unwrap();
    let mut lab = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/lab"));
    lab.arg("roce").env("KERNEL", kernel);
    for (number, script) in scripts.iter().enumerate() {
        let path = folder.path().join(format!("guest{number}.sh"));
        fs::write(&path, script).unwrap();
        lab.arg(path);
    }
    let output = lab.output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    println!("{text}");
    assert!(output.status.success(), "the guest failed: {}", output.status);
    (text, folder)
}

fn run_guest_tests(kernel: &str) {
    let (this, filter) = (env::current_exe().unwrap(), env::var("GUEST_TESTS").unwrap_or_default());
    let listed = probe::run(Command::new(&this).args(["--ignored", "--list"]).args(filter.split_whitespace())).stdout;
    let count = listed.lines().filter(|line| line.ends_with(": test")).count();
    let script = format!("echo Linux $(uname -r); '{}' --ignored --test-threads 1 {filter}", this.display());
    let (output, _) = in_guests(kernel, &[&script]);
    assert!(count > 0);
    assert_has(&output, &format!("Linux {kernel}."));
    assert_has(&output, &format!("ok. {count} passed"));
}

#[test]
fn on_linux_6_1() {
    run_guest_tests("6.1");
}

#[test]
fn on_linux_6_12() {
    run_guest_tests("6.12");
}

#[test]
fn between_two_guests_with_their_own_kernels_and_clocks() {
    // The receiver's wall clock is years off, and its monotonic clock a day.
    let receiver =
        "date -s 2001-01-01; unshare --time --monotonic 86400 on 4 mcast-probe recv --timeout 2min --output recv.json";
    let sender = "on 1 mcast-probe send -b h1 --expect h4 --rate 2000 --timeout 2min --output send.json";
    let (_, folder) = in_guests("6.1", &[sender, receiver]);
    let read = |name| serde_json::from_slice::<Report>(&fs::read(folder.path().join(name)).unwrap()).unwrap();
    let (sent, received) = (read("send.json"), read("recv.json"));
    let kernel = |report: &Report| report.environment.clone().unwrap().kernel.unwrap();
    assert!(kernel(&sent).starts_with("6.1.") && kernel(&received).starts_with("6.12."));
    assert_eq!(sent.deliveries, received.deliveries);
    let delivery = delivery_to(&sent, "h4");
    assert_eq!((delivery.received, delivery.lost), (1000, Some(0)));
    assert!(delivery.join_to_ready_us.unwrap() <= sent.readiness.unwrap().waited_us.unwrap());
}
