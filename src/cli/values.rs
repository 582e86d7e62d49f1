//! Parsers of flag values. Each error says what would have been right.

use std::{
    net::{IpAddr, Ipv6Addr},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use nix::sched::CpuSet;

use crate::{
    model::{Gid, LossLimit, PortSpace, Ready, parse_list},
    protocol::{
        MAX_RANKS, MAX_SEQUENCE, MAX_WAIT,
        wire::{DATA_HEADER_BYTES, MAX_MESSAGE_BYTES},
    },
};

pub fn group(text: &str) -> Result<IpAddr> {
    let address: IpAddr = text.parse().ok().context("expected an IP multicast address, such as 239.255.77.77")?;
    ensure!(
        address.is_multicast() || address.is_unspecified(),
        "that is a unicast address. A group lies in 224.0.0.0/4 or ff00::/8; the local port is chosen with -b"
    );
    Ok(address)
}

pub fn mgid(text: &str) -> Result<Gid> {
    let mgid = text.parse().ok().filter(Ipv6Addr::is_multicast);
    mgid.map(Gid).context("an MGID is written like an IPv6 address and starts with ff, such as ff12:a01b:fe80::1")
}

pub fn port_space(text: &str) -> Result<PortSpace> {
    // The numbers are mckey's.
    match text {
        "udp" | "0x111" | "0x0111" | "273" => Ok(PortSpace::Udp),
        "ipoib" | "0x2" | "0x0002" | "2" => Ok(PortSpace::Ipoib),
        _ => bail!("expected udp or ipoib"),
    }
}

pub fn time_or_zero(text: &str) -> Result<Duration> {
    let time =
        humantime::parse_duration(text).ok().context("expected a time with its unit, such as 500ms, 30s or 2h")?;
    ensure!(time <= MAX_WAIT, "the longest time is a year");
    Ok(time)
}

pub fn time(text: &str) -> Result<Duration> {
    let time = time_or_zero(text)?;
    ensure!(time >= Duration::from_micros(1), "the shortest time is 1us");
    Ok(time)
}

pub fn interval(text: &str) -> Result<Duration> {
    let interval = time(text)?;
    ensure!(interval >= Duration::from_millis(100), "the shortest interval is 100ms");
    Ok(interval)
}

/// With an optional decimal k, M or G.
fn quantity(text: &str) -> Option<f64> {
    let scaled = |(suffix, scale): (&str, f64)| Some((text.strip_suffix(suffix)?, scale));
    let (number, scale) =
        [("k", 1e3), ("K", 1e3), ("M", 1e6), ("G", 1e9)].into_iter().find_map(scaled).unwrap_or((text, 1.0));
    Some(number.replace('_', "").parse::<f64>().ok()? * scale)
}

pub fn count(text: &str) -> Result<u64> {
    let is_count = |count: &f64| (count - count.round()).abs() < 1e-3 && (1.0..=MAX_SEQUENCE as f64).contains(count);
    let count =
        quantity(text).filter(is_count).context("expected a whole number from 1 to 2^48 - 1, such as 5000 or 10M")?;
    Ok(count.round() as u64)
}

pub fn rate(text: &str) -> Result<f64> {
    quantity(text)
        .filter(|rate| (0.01..=1e10).contains(rate))
        .context("expected messages a second, from 0.01 to 10G, such as 500 or 2.5M")
}

pub fn loss_limit(text: &str) -> Result<LossLimit> {
    let limit = match text.strip_suffix('%') {
        Some(percent) => {
            percent.trim().parse().ok().filter(|percent| (0.0..=100.0).contains(percent)).map(LossLimit::Percent)
        }
        None => text.parse().ok().map(LossLimit::Messages),
    };
    limit.context("expected a number of messages, or a percentage such as 0.1%")
}

pub fn ready(text: &str) -> Result<Ready> {
    Ok(match (text, text.strip_prefix("sleep:")) {
        ("handshake", _) => Ready::Handshake,
        ("sa", _) => Ready::Sa,
        ("none", _) => Ready::None,
        (_, Some(time)) => Ready::SleepUs(time_or_zero(time)?.as_micros() as u64),
        _ => bail!("expected handshake, sa, none or sleep:TIME"),
    })
}

/// The message sizes of a series, in the order given.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sizes(pub Vec<u32>);

/// A list of sizes, of `FIRST..LAST` ranges that double, and of `FIRST..LAST:STEP` ranges.
pub fn sizes(text: &str) -> Result<Sizes> {
    let bytes = |text: &str| {
        text.trim().parse::<u32>().ok().context("expected bytes, a list such as 64,1024, or a range such as 64..4096")
    };
    let mut sizes = Vec::new();
    for part in text.split(',') {
        let (range, step) = part.split_once(':').map_or((part, None), |(range, step)| (range, Some(step)));
        let (first, last) = range.split_once("..").unwrap_or((range, range));
        let (first, last, step) = (bytes(first)?, bytes(last)?, step.map(bytes).transpose()?);
        ensure!(
            first as usize >= DATA_HEADER_BYTES,
            "a message starts with a {DATA_HEADER_BYTES}-byte header, so use {DATA_HEADER_BYTES} or more"
        );
        ensure!(first <= last && step != Some(0), "a range goes upwards, in steps of 1 or more");
        let steps = std::iter::successors(Some(first), |&size| size.checked_add(step.unwrap_or(size)));
        sizes.extend(steps.take_while(|&size| size < last).take(MAX_MESSAGE_BYTES).chain([last]));
        ensure!(sizes.len() <= MAX_MESSAGE_BYTES, "a series has at most {MAX_MESSAGE_BYTES} sizes");
    }
    Ok(Sizes(sizes))
}

/// One for each data thread, in turn.
#[derive(Clone, Debug)]
pub struct Cpus(pub Vec<usize>);

pub fn cpus(text: &str) -> Result<Cpus> {
    parse_list(text, CpuSet::count()).map(Cpus).context("expected CPU numbers and ranges, such as 0-3,8")
}

#[derive(Clone, Debug)]
pub struct Ranks(pub Vec<usize>);

pub fn ranks(text: &str) -> Result<Ranks> {
    parse_list(text, MAX_RANKS.into()).map(Ranks).context("expected ranks and ranges of them, such as 0-3,8")
}

pub fn label(text: &str) -> Result<(String, String)> {
    let (key, value) = text.split_once('=').filter(|(key, _)| !key.is_empty()).context("expected KEY=VALUE")?;
    Ok((key.into(), value.into()))
}

pub fn host(text: &str) -> Result<String> {
    ensure!(!text.trim().is_empty(), "a host name is empty");
    Ok(text.trim().into())
}

pub fn byte(text: &str) -> Result<u8> {
    let byte = text.strip_prefix("0x").map_or_else(|| text.parse(), |digits| u8::from_str_radix(digits, 16));
    byte.ok().context("expected a number from 0 to 255, in decimal or after 0x")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_lists_and_ranges_that_end_on_their_last() {
        assert_eq!(sizes("100").unwrap().0, [100]);
        assert_eq!(sizes("64..1000, 32").unwrap().0, [64, 128, 256, 512, 1000, 32]);
        assert_eq!(sizes("100..300:100").unwrap().0, [100, 200, 300]);
        for wrong in ["31", "4K", "64..32", "64..128:0", "", "32..4000000000:1"] {
            assert!(sizes(wrong).is_err(), "{wrong}");
        }
    }

    #[test]
    fn numbers_take_decimal_suffixes_and_nothing_odd() {
        assert_eq!((count("1.1k").unwrap(), count("100M").unwrap(), rate("2.5M").unwrap()), (1100, 100_000_000, 2.5e6));
        assert!(["0", "1.5", "-1", "NaN", "inf", "1e30"].iter().all(|wrong| count(wrong).is_err()));
        assert!(["0", "NaN", "inf"].iter().all(|wrong| rate(wrong).is_err()));
        assert!(["5", "0s", "2years"].iter().all(|wrong| time(wrong).is_err()));
        assert!(["101%", "NaN%", "0.5"].iter().all(|wrong| loss_limit(wrong).is_err()));
    }
}
