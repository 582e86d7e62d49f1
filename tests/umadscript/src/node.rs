//! The replies: random wherever a program need not understand them to go on.

use fastrand::Rng;

use crate::setting;

const REDIRECTED_LID: u16 = 900;
/// Around the borders of the blocks of 48 ports and of 64 table entries.
const PORT_COUNTS: [u8; 8] = [36, 47, 48, 49, 64, 96, 128, 254];
const TABLE_LIMITS: [u16; 7] = [0, 1, 63, 64, 127, 128, 700];

/// `None` is silence.
pub fn answer(lid: u16, request: &[u8]) -> Option<Vec<u8>> {
    let seed: usize = setting("SEED").parse().unwrap_or(0);
    let (is_switch, fault) = (setting("NODE") != "adapter", setting("FAULT"));
    let (class, attribute, block) = (request[1], request[17], request[23]);
    let mut random = Rng::with_seed((seed as u64) << 16 | u64::from(attribute) << 8 | u64::from(block));
    let mut reply = request.to_vec();
    reply[3] |= 0x80;
    // The kernel puts its agent's number in the upper half of the transaction ID.
    random.fill(&mut reply[8..12]);
    random.fill(&mut reply[32..]);
    let ports = PORT_COUNTS[seed % PORT_COUNTS.len()];
    match (class, attribute) {
        // NodeInfo, and the SA's NodeRecord.
        (0x01, 0x11) => reply[66..68].copy_from_slice(&[1 + u8::from(is_switch), ports]),
        (0x03, 0x11) => reply[62..64].copy_from_slice(&[1 + u8::from(is_switch), ports]),
        // PathRecord
        (0x03, 0x35) => reply[96..98].copy_from_slice(&random.u16(1..0xc000).to_be_bytes()),
        // MCMemberRecord: a table of SEED members, as the kernel reassembles it.
        (0x03, 0x38) => {
            reply.truncate(56);
            reply[44..46].copy_from_slice(&[0, 7]);
            for guid in 1..=seed as u128 {
                reply.extend([&request[56..72], &guid.to_be_bytes(), &[4; 24]].concat());
            }
        }
        // CongestionLog, with some entries empty.
        (0x21, 0x13) => {
            reply[32] = if is_switch { 1 } else { 2 };
            let (start, size) = if is_switch { (72, 12) } else { (44, 16) };
            reply[start..].chunks_mut(size).filter(|_| random.bool()).for_each(|entry| entry.fill(0));
        }
        (0x21, 0x17) => reply[64..66].copy_from_slice(&TABLE_LIMITS[seed % TABLE_LIMITS.len()].to_be_bytes()),
        _ => {}
    }
    match fault.as_str() {
        _ if class != 0x21 => {}
        "silent" => return None,
        "unsupported" => reply[5] = 0x0c,
        "no-timestamp" if attribute == 0x18 => reply[5] = 0x0c,
        "log-type" => reply[32] = 3,
        "truncated" => reply.truncate(100),
        "redirect" if lid != REDIRECTED_LID => {
            reply[5] = 0x02;
            reply[92..96].copy_from_slice(&[REDIRECTED_LID.to_be_bytes(), [0xff; 2]].concat());
            // libibmad forgets a redirect's QP after one request, so only QP 1 can be compared.
            reply[97..100].copy_from_slice(&[0, 0, 1]);
        }
        _ => {}
    }
    Some(reply)
}
