//! The escape sequences that matter when a program's output outlives the terminal that it was for.

use std::collections::BTreeMap;

use anstyle_parse::{DefaultCharAccumulator, Params, Parser, Perform};

/// The private modes that are followed: the cursor and its keys, wrapping, the mouse, focus, the
/// other screen, bracketed paste and reports of the colour scheme.
const FOLLOWED: [u16; 14] =
    [1, 7, 25, 47, 1000, 1002, 1003, 1004, 1006, 1015, 1047, 1049, 2004, 2031];
const ON_BY_DEFAULT: [u16; 2] = [7, 25];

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
    answers: Vec<u8>,
    /// While it is wanted, what was parsed and only draws.
    drawn: Option<Vec<u8>>,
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
            (b"", [6], b'n') => self.answers.extend(b"\x1b[1;1R"),
            (b"", _, b'c') => self.answers.extend(b"\x1b[?62c"),
            _ => {}
        }
        let only_draws = match marks {
            b"" => b"@ABCDEFGHJKLMPSTXZ`abdefghlmrsu".contains(&action),
            _ => matches!(
                (marks, action),
                (b"?", b'h' | b'l') | (b" ", b'q') | (b">", b'm' | b'u') | (b"<", b'u')
            ),
        };
        if only_draws && self.drawn.is_some() {
            let text = |parts: &[u16]| Vec::from_iter(parts.iter().map(u16::to_string)).join(":");
            let numbers = Vec::from_iter(params.iter().map(text)).join(";");
            let numbers = if numbers == "0" { b"" } else { numbers.as_bytes() };
            let [first, second] = if marks == b" " { [numbers, marks] } else { [marks, numbers] };
            self.draw(&[b"\x1b[", first, second, &[action]]);
        }
    }

    fn esc_dispatch(&mut self, marks: &[u8], _: bool, action: u8) {
        if matches!(
            (marks, action),
            (b"", b'7' | b'8' | b'=' | b'>' | b'D' | b'E' | b'M') | (b"(", b'0' | b'B')
        ) {
            self.draw(&[b"\x1b", marks, &[action]]);
        }
    }

    fn print(&mut self, character: char) {
        if !character.is_control() {
            self.draw(&[character.encode_utf8(&mut [0; 4]).as_bytes()]);
        }
    }

    fn execute(&mut self, byte: u8) {
        if b"\x08\t\n\r".contains(&byte) {
            self.draw(&[&[byte]]);
        }
    }
}

impl Seen {
    fn draw(&mut self, parts: &[&[u8]]) {
        self.drawn.iter_mut().for_each(|drawn| drawn.extend(parts.iter().copied().flatten()));
    }
}

impl Modes {
    /// Takes note of the next `output`. Returns a plain terminal's answers to those of its questions
    /// that programs wait for.
    pub fn follow(&mut self, output: &[u8]) -> Vec<u8> {
        output.iter().for_each(|byte| self.parser.advance(&mut self.seen, *byte));
        std::mem::take(&mut self.seen.answers)
    }

    /// Takes note of the next `output`, and returns only its text and the sequences that draw. Those are
    /// written anew, so that a terminal finds no question in them whose answer would pass for typing.
    pub fn follow_and_filter(&mut self, output: &[u8]) -> Vec<u8> {
        self.seen.drawn = Some(Vec::new());
        self.follow(output);
        self.seen.drawn.take().unwrap_or_default()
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
        let old = [
            "é^[1;38:5:9m^[6n^[>0q^[?u^[?2026$p^]11;?\x07^]52;c;eA==^\\^P+q54^\\^[2 q^[H^Z",
            "^[6^[6nn^]5^[c2;\x07^[6",
            "n\r\n",
        ];
        let mut modes = Modes::default();
        let shown = old.map(|part| modes.follow_and_filter(escaped(part).as_bytes()));
        assert_eq!(
            String::from_utf8(shown.concat()).unwrap(),
            escaped("é^[1;38:5:9m^[2 q^[Hn2;\r\n")
        );
    }
}
