//! Records and messages as bytes: a length of four bytes, then MessagePack.

use std::io::{self, Read, Write};

use serde::Serialize;
use serde::de::DeserializeOwned;

const MAX_FRAME: u32 = 16 << 20;

pub fn write_frame(to: &mut impl Write, value: &impl Serialize) -> io::Result<()> {
    let mut frame = vec![0; 4];
    rmp_serde::encode::write(&mut frame, value).map_err(io::Error::other)?;
    let length = u32::try_from(frame.len() - 4).ok().filter(|length| *length <= MAX_FRAME);
    frame[..4].copy_from_slice(&length.ok_or(io::ErrorKind::InvalidInput)?.to_le_bytes());
    to.write_all(&frame)
}

/// `None` at the end, and also where a crash has left half a frame or zeros.
pub fn read_frame<T: DeserializeOwned>(from: &mut impl Read) -> io::Result<Option<T>> {
    let mut read = || {
        let mut length = [0; 4];
        from.read_exact(&mut length)?;
        let mut body = match u32::from_le_bytes(length) {
            0 => return Ok(None),
            length @ ..=MAX_FRAME => vec![0; length as usize],
            _ => return Err(io::Error::from(io::ErrorKind::InvalidData)),
        };
        from.read_exact(&mut body)?;
        rmp_serde::from_slice(&body).map_err(|why| io::Error::new(io::ErrorKind::InvalidData, why))
    };
    match read() {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(None),
        read => read,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{JournalRecord, StintId};

    #[test]
    fn a_journal_that_was_cut_anywhere_gives_its_whole_records() {
        let records = [1, 2].map(|id| JournalRecord::Shared { stint: StintId(id) });
        let mut bytes = Vec::new();
        records.iter().for_each(|record| write_frame(&mut bytes, record).unwrap());
        for length in 0..=bytes.len() {
            let mut rest = &bytes[..length];
            let read: Vec<JournalRecord> =
                std::iter::from_fn(|| read_frame(&mut rest).unwrap()).collect();
            assert_eq!(read, records[..length / (bytes.len() / 2)]);
        }
    }
}
