//! The bytes of data and control packets. Integers are little-endian.
//!
//! Every version keeps the first six bytes, the place of a control packet's reply QPN, and the version notice, so
//! that peers of different versions can name each other.

use std::num::NonZeroU16;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::{MAX_SEQUENCE, message::Message};
use crate::model::Qpn;

/// Of the control packets.
pub const VERSION: u8 = 2;
const DATA_VERSION: u8 = 1;
pub const DATA_HEADER_BYTES: usize = 32;
/// The largest MTU that InfiniBand and RoCE define.
pub const MAX_MESSAGE_BYTES: usize = 4096;
/// Control packets stay within the smallest MTU in common use, RoCE's over 1500-byte Ethernet.
pub const CONTROL_BYTES: usize = 1024;

const MAGIC: [u8; 4] = *b"MCPR";
const KIND_DATA: u8 = 0;
const KIND_CONTROL: u8 = 1;
const KIND_VERSION_NOTICE: u8 = 2;
const CONTROL_HEADER_BYTES: usize = 20;

/// Starts on a cache line, as a received message does, so that no load of a comparison spans two lines.
#[repr(align(64))]
struct Aligned([u8; MAX_MESSAGE_BYTES]);

/// What follows every header. No stretch of it repeats, so shifted or swapped bytes show.
pub static PATTERN: &[u8; MAX_MESSAGE_BYTES] = &ALIGNED_PATTERN.0;

static ALIGNED_PATTERN: Aligned = {
    let mut pattern = [0; MAX_MESSAGE_BYTES];
    let (mut state, mut index) = (1u32, 0);
    while index < MAX_MESSAGE_BYTES {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        pattern[index] = (state >> 24) as u8;
        index += 1;
    }
    Aligned(pattern)
};

/// A hash of the `--session` name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Session(u32);

impl Session {
    pub fn named(name: &str) -> Self {
        Self(xxh3_64(name.as_bytes()) as u32)
    }

    pub fn hash(self) -> u32 {
        self.0
    }
}

/// Tells one run from every other in the group. Data carries it too, since data may be all that a receiver hears.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RunId {
    pub session: Session,
    pub nonce: u32,
}

impl std::fmt::Display for RunId {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{:08x}{:08x}", self.session.0, self.nonce)
    }
}

/// Writes and recognises the headers of one stream.
///
/// Bytes 0 to 15 name the stream, 16 to 23 hold the sequence number under a 16-bit echo tag, and 24 to 31 are a
/// check over both and the message's length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    prefix: [u8; 16],
    key: u64,
}

impl Stamp {
    pub fn new(run: RunId, stream: u16, size_bytes: usize) -> Self {
        let mut prefix = [0; 16];
        prefix[..6].copy_from_slice(&preamble(KIND_DATA));
        prefix[6..8].copy_from_slice(&stream.to_le_bytes());
        prefix[8..12].copy_from_slice(&run.session.0.to_le_bytes());
        prefix[12..].copy_from_slice(&run.nonce.to_le_bytes());
        Self { prefix, key: xxh3_64_with_seed(&prefix, size_bytes as u64) }
    }

    /// A whole message with sequence number 0.
    pub fn message(&self, size_bytes: usize) -> Vec<u8> {
        let mut message = PATTERN[..size_bytes].to_vec();
        message[..DATA_HEADER_BYTES].copy_from_slice(&self.header(0));
        message
    }

    /// `word` is a sequence number, or what [`echo_word`] made of one.
    #[inline]
    pub fn header(&self, word: u64) -> [u8; DATA_HEADER_BYTES] {
        let mut header = [0; DATA_HEADER_BYTES];
        header[..16].copy_from_slice(&self.prefix);
        header[Number::PLACE].copy_from_slice(&self.number(word).bytes());
        header
    }

    #[inline]
    pub fn number(&self, word: u64) -> Number {
        Number([word, word.wrapping_mul(Number::CHECK_STEP).wrapping_add(self.key)])
    }

    /// Word by word: building the header to compare it whole would stall on its own stores.
    #[inline]
    pub fn is_header(&self, header: &[u8; DATA_HEADER_BYTES], number: Number) -> bool {
        let word = |offset| field(header, offset).map(u64::from_le_bytes);
        header.starts_with(&self.prefix) && word(16) == Some(number.0[0]) && word(24) == Some(number.0[1])
    }
}

/// The half of a header that changes: the word and its check. The next one is two additions away.
#[derive(Clone, Copy)]
pub struct Number([u64; 2]);

impl Number {
    pub const PLACE: std::ops::Range<usize> = 16..DATA_HEADER_BYTES;
    /// Odd, so that different words have different checks.
    const CHECK_STEP: u64 = 0x9e37_79b9_7f4a_7c15;

    pub fn word(self) -> u64 {
        self.0[0]
    }

    #[inline]
    pub fn next(self) -> Self {
        Self([self.0[0].wrapping_add(1), self.0[1].wrapping_add(Self::CHECK_STEP)])
    }

    #[inline]
    pub fn bytes(self) -> [u8; 16] {
        zerocopy::transmute!(self.0.map(u64::to_le))
    }
}

pub fn echo_word(sequence: u64, tag: NonZeroU16) -> u64 {
    sequence | u64::from(tag.get()) << 48
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Data {
    pub run: RunId,
    pub stream: u16,
    pub sequence: u64,
    pub echo: Option<NonZeroU16>,
    pub header_intact: bool,
    pub payload_intact: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Control {
    pub run: RunId,
    /// The control QP that takes answers.
    pub reply_to: Qpn,
    pub message: Message,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Packet {
    Data(Data),
    Control(Control),
    /// From another version of this program; `reply_to` is set when it can be told of ours.
    OtherVersion {
        version: u8,
        reply_to: Option<Qpn>,
    },
    Foreign,
}

fn version_of(kind: u8) -> u8 {
    if kind == KIND_DATA { DATA_VERSION } else { VERSION }
}

fn preamble(kind: u8) -> [u8; 6] {
    [MAGIC[0], MAGIC[1], MAGIC[2], MAGIC[3], version_of(kind), kind]
}

pub fn version_notice() -> [u8; 6] {
    preamble(KIND_VERSION_NOTICE)
}

impl Control {
    /// Replaces the contents of `packet`, padding it to at least `min_bytes`.
    ///
    /// The header is the preamble, two spare bytes, the reply QPN and a checksum of the rest. The body is postcard.
    pub fn encode(&self, min_bytes: usize, packet: &mut Vec<u8>) {
        packet.clear();
        packet.extend(preamble(KIND_CONTROL));
        packet.extend([0; 2]);
        packet.extend(self.reply_to.0.to_le_bytes());
        packet.extend([0; 8]);
        postcard::to_io(&(self.run, &self.message), &mut *packet).expect("a Vec takes any message");
        packet.extend(PATTERN.get(packet.len()..min_bytes).unwrap_or_default());
        let checksum = xxh3_64_with_seed(&packet[CONTROL_HEADER_BYTES..], self.reply_to.0.into());
        packet[12..CONTROL_HEADER_BYTES].copy_from_slice(&checksum.to_le_bytes());
    }
}

pub fn decode(packet: &[u8]) -> Packet {
    try_decode(packet).unwrap_or(Packet::Foreign)
}

fn field<const N: usize>(packet: &[u8], offset: usize) -> Option<[u8; N]> {
    packet.get(offset..)?.first_chunk().copied()
}

fn try_decode(packet: &[u8]) -> Option<Packet> {
    let [version, kind] = field(packet.strip_prefix(&MAGIC)?, 0)?;
    let reply_to = field(packet, 8).filter(|_| kind == KIND_CONTROL).map(|bytes| Qpn(u32::from_le_bytes(bytes)));
    if version != version_of(kind) {
        return Some(Packet::OtherVersion { version, reply_to });
    }
    if kind == KIND_DATA {
        return decode_data(packet).map(Packet::Data);
    }
    let (reply_to, body) = (reply_to?, packet.get(CONTROL_HEADER_BYTES..)?);
    if field(packet, 12) != Some(xxh3_64_with_seed(body, reply_to.0.into()).to_le_bytes()) {
        return None;
    }
    let ((run, message), _padding) = postcard::take_from_bytes::<(RunId, Message)>(body).ok()?;
    message.is_within_limits().then_some(Packet::Control(Control { run, reply_to, message }))
}

fn decode_data(packet: &[u8]) -> Option<Data> {
    let (header, payload) = packet.split_first_chunk::<DATA_HEADER_BYTES>()?;
    let stream = u16::from_le_bytes(field(header, 6)?);
    let session = Session(u32::from_le_bytes(field(header, 8)?));
    let run = RunId { session, nonce: u32::from_le_bytes(field(header, 12)?) };
    let word = u64::from_le_bytes(field(header, 16)?);
    Some(Data {
        run,
        stream,
        sequence: word & MAX_SEQUENCE,
        echo: NonZeroU16::new((word >> 48) as u16),
        header_intact: *header == Stamp::new(run, stream, packet.len()).header(word),
        payload_intact: PATTERN.get(DATA_HEADER_BYTES..packet.len()) == Some(payload),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const RUN: RunId = RunId { session: Session(0x0403_0201), nonce: 0x0807_0605 };

    #[test]
    fn a_data_header_has_its_documented_layout() {
        let header = Stamp::new(RUN, 0x0a09, 100).header(echo_word(0x0b, NonZeroU16::MIN));
        assert_eq!(header[..24], *b"MCPR\x01\x00\x09\x0a\x01\x02\x03\x04\x05\x06\x07\x08\x0b\0\0\0\0\0\x01\0");
    }

    #[test]
    fn no_flipped_bit_or_cut_leaves_a_data_message_intact() {
        let message = Stamp::new(RUN, 3, 100).message(100);
        let intact = |bytes: &[u8]| {
            matches!(decode(bytes), Packet::Data(Data { header_intact: true, payload_intact: true, .. }))
        };
        assert!(intact(&message));
        for bit in 0..message.len() * 8 {
            let mut damaged = message.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert!(!intact(&damaged), "bit {bit}");
        }
        assert!((0..message.len()).all(|length| !intact(&message[..length])));
    }

    #[test]
    fn control_packets_are_padded_and_checked_to_the_end() {
        let control = Control { run: RUN, reply_to: Qpn(17), message: Message::Bye { member: 9 } };
        let mut packet = Vec::new();
        control.encode(4096, &mut packet);
        assert_eq!((packet.len(), decode(&packet)), (4096, Packet::Control(control)));
        packet[4095] ^= 1;
        assert_eq!(decode(&packet), Packet::Foreign);
    }

    #[test]
    fn another_version_is_named_and_can_be_answered() {
        let probe = b"MCPR\x07\x01\0\0\x11\0\0\0anything";
        assert_eq!(decode(probe), Packet::OtherVersion { version: 7, reply_to: Some(Qpn(17)) });
        assert_eq!(decode(b"MCPR\x07\x02"), Packet::OtherVersion { version: 7, reply_to: None });
    }
}
