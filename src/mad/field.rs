//! Big-endian bit fields. Bit 0 is the top bit of the first byte, as in the specification's tables.

use crate::model::{Gid, Lid};

/// The `width` bits (64 at most) from bit `offset`. Callers check a reply's length before they decode it.
pub fn bits(data: &[u8], offset: usize, width: usize) -> u64 {
    (offset..offset + width).fold(0, |value, bit| value << 1 | u64::from(data[bit / 8] >> (7 - bit % 8) & 1))
}

/// The `N` bytes from byte `at`.
pub fn array<const N: usize>(data: &[u8], at: usize) -> [u8; N] {
    std::array::from_fn(|index| data[at + index])
}

pub fn u16_at(data: &[u8], at: usize) -> u16 {
    u16::from_be_bytes(array(data, at))
}

pub fn u32_at(data: &[u8], at: usize) -> u32 {
    u32::from_be_bytes(array(data, at))
}

pub fn u64_at(data: &[u8], at: usize) -> u64 {
    u64::from_be_bytes(array(data, at))
}

pub fn lid_at(data: &[u8], at: usize) -> Lid {
    Lid(u16_at(data, at))
}

pub fn gid_at(data: &[u8], at: usize) -> Gid {
    array(data, at).into()
}

pub fn put(data: &mut [u8], at: usize, bytes: &[u8]) {
    data[at..at + bytes.len()].copy_from_slice(bytes);
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

#[cfg(test)]
mod tests {
    use super::bits;

    #[test]
    fn reads_fields_across_byte_borders() {
        let data = [0b1010_0000, 0x12, 0x34, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff];
        assert_eq!(bits(&data, 0, 1), 1);
        assert_eq!(bits(&data, 1, 3), 0b010);
        assert_eq!(bits(&data, 12, 8), 0x23);
        assert_eq!(bits(&data, 8, 64), 0x1234_ffff_ffff_ffff);
    }
}
