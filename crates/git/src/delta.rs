//! The deltas of a pack, and git's encodings of numbers.

use crate::object::MAX_OBJECT;

/// The object that `delta` makes of `base`.
pub(crate) fn apply(base: &[u8], mut delta: &[u8]) -> Option<Vec<u8>> {
    let (base_size, result_size) = (size(&mut delta)?, size(&mut delta)?);
    if base_size != base.len() || result_size > MAX_OBJECT {
        return None;
    }
    let mut result = Vec::with_capacity(result_size);
    while let Some(&order) = delta.split_off_first() {
        // Each set bit of a copy announces one byte of its start or its length.
        let mut field = |bits: std::ops::Range<u8>| {
            bits.enumerate().filter(|(_, bit)| order >> bit & 1 == 1).try_fold(0, |sum, (n, _)| {
                Some(sum | usize::from(*delta.split_off_first()?) << (8 * n))
            })
        };
        let part = match order {
            0 => return None,
            1..0x80 => delta.split_off(..usize::from(order))?,
            _ => {
                let (start, length) = (field(0..4)?, field(4..7)?);
                base.get(start..)?.get(..if length == 0 { 0x10000 } else { length })?
            }
        };
        (result.len() + part.len() <= result_size).then(|| result.extend(part))?;
    }
    (result.len() == result_size).then_some(result)
}

/// Seven bits to a byte, the lowest first.
fn size(bytes: &mut &[u8]) -> Option<usize> {
    let mut number = 0;
    for shift in [0, 7, 14, 21] {
        let byte = *bytes.split_off_first()?;
        number |= usize::from(byte & 0x7f) << shift;
        if byte & 0x80 == 0 {
            return Some(number);
        }
    }
    None
}

/// Git's offset encoding, in which each further byte also adds one.
pub(crate) fn offset(bytes: &mut &[u8]) -> Option<usize> {
    let mut number = 0_usize;
    loop {
        let byte = *bytes.split_off_first()?;
        number |= usize::from(byte & 0x7f);
        if byte & 0x80 == 0 {
            return Some(number);
        }
        number = number.checked_add(1)?.checked_mul(0x80)?;
    }
}
