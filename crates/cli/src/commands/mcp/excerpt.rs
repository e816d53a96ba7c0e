//! The start and the end of a text that may be too long for a model to read.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::{fmt, io};

const HEAD: usize = 8 << 10;
/// The larger part, since a command says last what went wrong, and a log ends with the newest.
const TAIL: usize = 24 << 10;
pub const LIMIT: usize = HEAD + TAIL;

#[derive(Default)]
pub struct Excerpt {
    head: Vec<u8>,
    tail: VecDeque<u8>,
    cut: u64,
}

impl Excerpt {
    pub fn push(&mut self, bytes: &[u8]) {
        let (head, rest) = bytes.split_at(bytes.len().min(HEAD - self.head.len()));
        self.head.extend(head);
        self.tail.extend(rest);
        let excess = self.tail.len().saturating_sub(TAIL);
        self.tail.drain(..excess);
        self.cut += excess as u64;
    }

    pub fn is_empty(&self) -> bool {
        self.head.is_empty()
    }
}

/// For a writer that is given away.
#[derive(Clone, Default)]
pub struct SharedExcerpt(Rc<RefCell<Excerpt>>);

impl SharedExcerpt {
    pub fn text(&self) -> String {
        self.0.borrow().to_string()
    }
}

impl io::Write for SharedExcerpt {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.borrow_mut().push(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl fmt::Display for Excerpt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut bytes = self.head.clone();
        if self.cut > 0 {
            bytes.extend(format!("\n[sandkeep: {} bytes are left out here]\n", self.cut).bytes());
        }
        bytes.extend(&self.tail);
        f.write_str(&String::from_utf8_lossy(&bytes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(text: &str) -> String {
        let mut excerpt = Excerpt::default();
        text.as_bytes().chunks(1000).for_each(|chunk| excerpt.push(chunk));
        excerpt.to_string()
    }

    #[test]
    fn a_text_within_the_limit_is_whole_even_where_a_character_spans_both_parts() {
        let text = format!("a{}z", "é".repeat(LIMIT / 2 - 1));
        assert_eq!(of(&text), text);
    }

    #[test]
    fn a_longer_one_keeps_both_ends_and_says_how_much_it_lacks() {
        let (head, tail) = ("a".repeat(HEAD), "z".repeat(TAIL));
        let expected = format!("{head}\n[sandkeep: 6 bytes are left out here]\n{tail}");
        assert_eq!(of(&format!("{head}middle{tail}")), expected);
    }
}
