//! The mckey mode beside the stock program, on Soft-RoCE.

use std::process::Command;

use crate::probe::{self, BINARY, Running, assert_has};

fn start(program: &[&str], host: u8, arguments: &str) -> Running {
    let mut command = Command::new(program[0]);
    probe::start(command.args(&program[1..]).args(["-b", &format!("10.77.0.{host}")]).args(arguments.split(' ')))
}

#[test]
#[ignore = "needs the guest"]
fn either_end_works_against_stock_mckey() {
    let (ours, stock) = (&[BINARY, "mckey"][..], &["mckey"][..]);
    let stock_receiver = start(stock, 2, "-m 239.1.2.3 -C 200");
    let our_receiver = start(ours, 3, "-m 239.1.2.4 -C 1");
    // On Linux 6.12 stock mckey leaves before its queue has drained, so only its first messages are sure to leave.
    let stock_sender = start(stock, 1, "-m 239.1.2.4 -s -C 1000");
    let our_sender = start(ours, 1, "-m 239.1.2.3 -s -C 200").finish();
    assert_eq!(our_sender.expect(0).stdout, stock_sender.finish().expect(0).stdout.replace("2.4", "2.3"));
    assert_has(&our_sender.stdout, "mckey: joined dgid: ::ffff:239.1.2.3 mlid 0x0 sl 0\n");
    assert_eq!(our_receiver.finish().expect(0).stdout, stock_receiver.finish().expect(0).stdout.replace("2.3", "2.4"));
}
