//! The syntax of a config file. Where git's documentation and its behaviour differ, this follows
//! the behaviour: a key that git sees and we do not is a key that goes unjudged.

use std::ops::Range;

use sandkeep_types::{Error, Result};

use crate::Entry;

/// Every entry repeats its header, so a small file could otherwise ask for gigabytes.
const MAX_NAME_BYTES: usize = 16 << 20;

type Parsed<T> = Result<T, &'static str>;

#[derive(Default)]
struct Header {
    section: String,
    subsection: Option<Vec<u8>>,
}

/// Where an entry and its section's header stand in the text. An entry ends after its newline.
pub(crate) struct Place {
    pub header: Range<usize>,
    pub entry: Range<usize>,
}

struct Reader<'a> {
    rest: &'a [u8],
    /// The line of the byte that was read last.
    line: usize,
    after_newline: bool,
}

pub(crate) fn entries(text: &[u8]) -> Result<Vec<(Entry, Place)>> {
    let rest = text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(text);
    let mut reader = Reader { rest, line: 1, after_newline: false };
    reader.file(text.len()).map_err(|fault| {
        Error::usage(format!("line {} is not valid git config: {fault}", reader.line))
    })
}

/// Git's own idea of white space, which leaves out form feed and vertical tab.
fn is_space(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t' | b'\r' | b'\n')
}

fn is_name_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'-'
}

impl Reader<'_> {
    /// The next byte. CRLF reads as a newline, and so does the end of the file.
    fn next(&mut self) -> u8 {
        let (byte, rest) = match self.rest {
            [] => return b'\n',
            [b'\r', b'\n', rest @ ..] => (b'\n', rest),
            [byte, rest @ ..] => (*byte, rest),
        };
        self.rest = rest;
        self.line += usize::from(self.after_newline);
        self.after_newline = byte == b'\n';
        byte
    }

    fn skip_line(&mut self) {
        while self.next() != b'\n' {}
    }

    fn file(&mut self, length: usize) -> Parsed<Vec<(Entry, Place)>> {
        let mut entries = Vec::new();
        let (mut header, mut header_place) = (Header::default(), 0..0);
        let mut name_bytes = 0;
        while !self.rest.is_empty() {
            let start = length - self.rest.len();
            match self.next() {
                b'#' | b';' => self.skip_line(),
                b'[' => (header, header_place) = (self.header()?, start..length - self.rest.len()),
                byte if is_space(byte) => {}
                byte if byte.is_ascii_alphabetic() => {
                    let (key, value) = self.assignment(byte)?;
                    let (section, subsection) = (header.section.clone(), header.subsection.clone());
                    name_bytes += section.len() + subsection.as_ref().map_or(0, Vec::len);
                    name_bytes += key.len();
                    if name_bytes > MAX_NAME_BYTES {
                        return Err("the names of the entries add up to more than 16 MiB");
                    }
                    let place = Place {
                        header: header_place.clone(),
                        entry: start..length - self.rest.len(),
                    };
                    entries.push((Entry { section, subsection, key, value }, place));
                }
                _ => return Err("a key must start with a letter"),
            }
        }
        Ok(entries)
    }

    fn header(&mut self) -> Parsed<Header> {
        let mut name = Vec::new();
        loop {
            match self.next() {
                b']' if name.is_empty() => return Err("the section has no name"),
                b']' => break,
                b'\n' => return Err("the section header has no closing `]`"),
                byte if is_space(byte) => {
                    name.push(b'.');
                    self.subsection(&mut name)?;
                    break;
                }
                byte if is_name_byte(byte) || byte == b'.' => name.push(byte.to_ascii_lowercase()),
                _ => return Err("a section's name takes only letters, digits, `-` and `.`"),
            }
        }
        // Git keeps one dotted name, so `[a.b "c"]` is the same section as `[a "b.c"]`.
        let mut parts = name.splitn(2, |byte| *byte == b'.');
        let section = String::from_utf8_lossy(parts.next().unwrap_or_default()).into_owned();
        Ok(Header { section, subsection: parts.next().map(<[u8]>::to_vec) })
    }

    fn subsection(&mut self, name: &mut Vec<u8>) -> Parsed<()> {
        let mut byte = self.next();
        while is_space(byte) && byte != b'\n' {
            byte = self.next();
        }
        if byte != b'"' {
            return Err("a subsection's name must be in double quotes");
        }
        loop {
            let byte = match self.next() {
                b'"' => break,
                b'\\' => self.next(),
                byte => byte,
            };
            match byte {
                b'\n' => return Err("the subsection's name has no closing quote"),
                // Git cuts the whole name there: `[core "pager\0"] x` sets `core.pager`.
                0 => return Err("the subsection's name holds a NUL byte"),
                _ => name.push(byte),
            }
        }
        if self.next() == b']' { Ok(()) } else { Err("`]` must follow the subsection's name") }
    }

    fn assignment(&mut self, first: u8) -> Parsed<(String, Option<Vec<u8>>)> {
        let mut key = String::new();
        let mut byte = first;
        while is_name_byte(byte) {
            key.push(char::from(byte.to_ascii_lowercase()));
            byte = self.next();
        }
        while matches!(byte, b' ' | b'\t') {
            byte = self.next();
        }
        match byte {
            b'\n' => Ok((key, None)),
            b'=' => Ok((key, Some(self.value()?))),
            _ => Err("a key takes only letters, digits and `-`, and then `=`"),
        }
    }

    fn value(&mut self) -> Parsed<Vec<u8>> {
        let mut value = Vec::new();
        // The length without the unquoted white space at the end.
        let mut kept = 0;
        let mut quoted = false;
        loop {
            match self.next() {
                b'\n' if quoted => return Err("the value has no closing quote"),
                b'\n' => break,
                b'#' | b';' if !quoted => {
                    self.skip_line();
                    break;
                }
                byte if is_space(byte) && !quoted => {
                    if !value.is_empty() {
                        value.push(byte);
                    }
                    continue;
                }
                b'"' => quoted = !quoted,
                b'\\' => match self.next() {
                    b'\n' => {}
                    b'n' => value.push(b'\n'),
                    b't' => value.push(b'\t'),
                    b'b' => value.push(8),
                    byte @ (b'\\' | b'"') => value.push(byte),
                    _ => return Err("the value has an unknown escape; write `\\\\` for `\\`"),
                },
                byte => value.push(byte),
            }
            kept = value.len();
        }
        // Git reads the value as a C string.
        value.truncate(value.iter().position(|byte| *byte == 0).unwrap_or(kept));
        Ok(value)
    }
}
