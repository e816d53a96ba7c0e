//! The escape sequences that matter when a program's output outlives the terminal that it was for.

use std::collections::BTreeMap;

use anstyle_parse::{DefaultCharAccumulator, Params, Parser, Perform};

const ESCAPE: u8 = 0x1b;
/// The private modes that are followed: the cursor and its keys, wrapping, the mouse, focus, the
/// other screen, bracketed paste and reports of the colour scheme.
const FOLLOWED: [u16; 14] =
    [1, 7, 25, 47, 1000, 1002, 1003, 1004, 1006, 1015, 1047, 1049, 2004, 2031];
const ON_BY_DEFAULT: [u16; 2] = [7, 25];

/// A sequence that a terminal answers, or that acts beyond its screen.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Query {
    CursorPosition,
    DeviceAttributes,
    Other,
}

/// What a program's output has switched on in its terminal.
#[derive(Default)]
pub struct Modes {
    parser: Parser<DefaultCharAccumulator>,
    seen: Seen,
}

#[derive(Default)]
struct Seen {
    private: BTreeMap<u16, bool>,
    /// The stack of flags of kitty's keyboard protocol.
    keyboard: Vec<u16>,
    /// The level of xterm's `modifyOtherKeys`.
    other_keys: u16,
    query: Option<Query>,
}

impl Perform for Seen {
    fn csi_dispatch(&mut self, params: &Params, marks: &[u8], _: bool, action: u8) {
        let numbers: Vec<_> = params.iter().filter_map(|parts| parts.first().copied()).collect();
        match (marks, &*numbers, action) {
            (b"?", _, b'h' | b'l') => {
                let followed = numbers.iter().filter(|mode| FOLLOWED.contains(mode));
                self.private.extend(followed.map(|mode| (*mode, action == b'h')));
            }
            (b">", [flags, ..], b'u') if self.keyboard.len() < 16 => self.keyboard.push(*flags),
            (b"<", [count, ..], b'u') => {
                self.keyboard
                    .truncate(self.keyboard.len().saturating_sub(usize::from(*count).max(1)));
            }
            (b">", [4, level @ ..], b'm') => self.other_keys = level.first().copied().unwrap_or(0),
            (b"", [6], b'n') => self.query = Some(Query::CursorPosition),
            (b"", _, b'c') => self.query = Some(Query::DeviceAttributes),
            (_, _, b'c' | b'n')
            | (b"?", _, b'u')
            | (b">", _, b'q')
            | ([.., b'$'], _, b'p')
            | (b"", [11..=21, ..], b't') => {
                self.query = Some(Query::Other);
            }
            _ => {}
        }
    }

    fn osc_dispatch(&mut self, params: &[&[u8]], _: bool) {
        // Beside questions: the clipboard, and notifications.
        if matches!(params, [b"52" | b"9" | b"99" | b"777", ..] | [.., b"?"]) {
            self.query = Some(Query::Other);
        }
    }

    fn unhook(&mut self) {
        self.query = Some(Query::Other);
    }
}

impl Modes {
    /// Takes note of the next `output`. Returns a plain terminal's answers to those of its questions
    /// that programs wait for.
    pub fn follow(&mut self, output: &[u8]) -> Vec<u8> {
        let mut answers = Vec::new();
        for byte in output {
            self.parser.advance(&mut self.seen, *byte);
            match self.seen.query.take() {
                Some(Query::CursorPosition) => answers.extend(b"\x1b[1;1R"),
                Some(Query::DeviceAttributes) => answers.extend(b"\x1b[?62c"),
                _ => {}
            }
        }
        answers
    }

    /// What brings a fresh terminal into these modes.
    pub fn entering(&self) -> String {
        let mut text = self.switched(|is_on| is_on);
        text.extend(self.seen.keyboard.iter().map(|flags| format!("\x1b[>{flags}u")));
        text.extend(
            (self.seen.other_keys > 0).then(|| format!("\x1b[>4;{}m", self.seen.other_keys)),
        );
        text
    }

    /// What makes the terminal fit for a shell again.
    pub fn leaving(&self) -> String {
        let mut text = "\x1b[<u".repeat(self.seen.keyboard.len());
        text.extend((self.seen.other_keys > 0).then_some("\x1b[>4m"));
        text + &self.switched(|is_on| !is_on) + "\x1b[m"
    }

    fn switched(&self, wanted: impl Fn(bool) -> bool) -> String {
        let unusual = self
            .seen
            .private
            .iter()
            .filter(|(mode, is_on)| **is_on != ON_BY_DEFAULT.contains(mode));
        unusual
            .map(|(mode, is_on)| format!("\x1b[?{mode}{}", if wanted(*is_on) { 'h' } else { 'l' }))
            .collect()
    }
}

/// Old `output`, without the questions whose answers would now be taken for typing.
pub fn without_queries(output: &[u8]) -> Vec<u8> {
    let (mut modes, mut kept) = (Modes::default(), Vec::with_capacity(output.len()));
    for byte in output {
        modes.parser.advance(&mut modes.seen, *byte);
        let is_query = modes.seen.query.take().is_some();
        if is_query {
            kept.truncate(kept.iter().rposition(|byte| *byte == ESCAPE).unwrap_or(0));
        }
        // A string ends where the next sequence begins.
        kept.extend((!is_query || *byte == ESCAPE).then_some(byte));
    }
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    fn escaped(text: &str) -> String {
        text.replace('^', "\x1b")
    }

    #[test]
    fn modes_are_followed_across_reads_and_can_be_entered_and_left() {
        let mut modes = Modes::default();
        let answers = ["^[?1049;20", "04h^[?25l^[?1000h^[?1000l^[6", "n^[>1u^[>5u^[<u^[>4;2m^[c"]
            .map(|part| modes.follow(escaped(part).as_bytes()));
        assert_eq!(answers.concat(), escaped("^[1;1R^[?62c").as_bytes());
        assert_eq!(modes.entering(), escaped("^[?25l^[?1049h^[?2004h^[>1u^[>4;2m"));
        assert_eq!(modes.leaving(), escaped("^[<u^[>4m^[?25h^[?1049l^[?2004l^[m"));
    }

    #[test]
    fn old_output_keeps_its_looks_and_loses_its_questions() {
        let old =
            escaped("é^[1m^[6n^[>0q^[?u^[?2026$p^]11;?\x07^]52;c;eA==^\\^]0;title\x07^P+q54^\\b");
        assert_eq!(
            without_queries(old.as_bytes()),
            escaped("é^[1m^\\^]0;title\x07^\\b").as_bytes()
        );
    }
}
