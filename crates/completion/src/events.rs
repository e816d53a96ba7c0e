//! The data of server-sent events, from chunks that are cut anywhere.

use sandkeep_types::{Error, Result};

const MAX_EVENT: usize = 32 << 20;

#[derive(Default)]
pub struct Events {
    line: Vec<u8>,
    data: Vec<u8>,
}

impl Events {
    /// Those that `chunk` completes.
    pub fn feed(&mut self, chunk: &[u8]) -> Result<Vec<Vec<u8>>> {
        let mut whole = Vec::new();
        for piece in chunk.split_inclusive(|byte| *byte == b'\n') {
            self.line.extend(piece);
            if self.line.len() + self.data.len() > MAX_EVENT {
                let limit = MAX_EVENT >> 20;
                return Err(Error::refused(format!("the provider sent an event over {limit} MiB")));
            }
            if piece.ends_with(b"\n") {
                match std::mem::take(&mut self.line).as_slice() {
                    b"\n" | b"\r\n" => whole.push(std::mem::take(&mut self.data)),
                    line => self.data.extend(line.strip_prefix(b"data:").unwrap_or_default()),
                }
            }
        }
        Ok(whole)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_are_the_same_wherever_the_stream_is_cut() {
        let stream = b"event: a\ndata: 1\n\n: comment\r\ndata:2\r\ndata: 3\r\n\r\ndata: cut";
        for size in 1..stream.len() {
            let mut events = Events::default();
            let all: Vec<_> = stream.chunks(size).flat_map(|x| events.feed(x).unwrap()).collect();
            assert_eq!(all, [&b" 1\n"[..], b"2\r\n 3\r\n"]);
        }
    }
}
