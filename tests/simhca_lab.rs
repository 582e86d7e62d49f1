//! The InfiniBand lab itself, tested with stock programs.

#[path = "support/ib.rs"]
mod ib;

use ib::*;

#[test]
fn stock_mckey_delivers_across_the_spine() {
    in_lab(Lab::small(), || {
        let mut receiver = on("h1-2", "mckey").args(["-m", "239.1.2.3"]).spawn().unwrap();
        eventually("the receiver has joined", || !joined_mlids("h1-2").is_empty());
        let sent = stdout_of(on("h0-1", "mckey").args(["-m", "239.1.2.3", "-s"]));
        assert!(sent.contains("joined dgid: ff12:4001:ffff::f01:203 mlid 0xc001 sl 0"), "{sent}");
        assert!(receiver.wait().unwrap().success());
    });
}
