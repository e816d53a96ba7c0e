//! The one wildcard matcher, under paths, hosts, variables and command words.
//!
//! It compiles to a list of tokens, not a regular expression, because compiling is on the path of
//! every run. Matching tracks all positions at once, so no pattern or input can make it backtrack.

use std::fmt;
use std::str::{Chars, FromStr};

use sandkeep_types::{Error, Result};

const MAX_PATTERN: usize = 4096;

#[derive(Clone, Debug, PartialEq, Eq)]
enum Token {
    Char(char),
    /// `?`
    One,
    /// `[a-z]` or `[!a-z]`
    Class {
        negated: bool,
        ranges: Vec<(char, char)>,
    },
    /// `*`
    Star,
    /// `**`
    Deep,
    /// `**/` at the start of a part: any number of whole parts, or none.
    Parts,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Glob {
    /// What comes before the first wildcard. Most patterns are nothing else.
    head: String,
    tokens: Vec<Token>,
    /// What only `**` may match.
    separator: Option<char>,
}

/// How far a text got through a pattern.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reach {
    /// It matches, or one of its parents does.
    Covered,
    /// Something beneath it could match.
    Above,
    Apart,
}

impl Glob {
    pub(crate) fn new(text: &str, separator: Option<char>) -> Result<Self> {
        if text.len() > MAX_PATTERN {
            return Err(Error::usage(format!("a pattern is longer than {MAX_PATTERN} bytes")));
        }
        let bad = |why: &str| Error::usage(format!("{text:?} is not a valid pattern: {why}"));
        let mut glob = Self { head: String::new(), tokens: Vec::new(), separator };
        let mut chars = text.chars();
        let mut at_start = true;
        while let Some(c) = chars.next() {
            let token = match c {
                '\\' => Token::Char(chars.next().ok_or_else(|| bad("it ends in a backslash"))?),
                '?' => Token::One,
                '[' => class(&mut chars).ok_or_else(|| {
                    bad("a `[` starts no set of characters").hint("write `\\[` for a bracket")
                })?,
                '{' if chars.as_str().split_once('}').is_some_and(|(x, _)| x.contains(',')) => {
                    return Err(bad("`{a,b}` is not expanded")
                        .hint("write one pattern for each choice, or `\\{` for a brace"));
                }
                '*' if chars.as_str().starts_with('*') => {
                    let rest = chars.as_str().trim_start_matches('*');
                    let after = separator.and_then(|s| rest.strip_prefix(s)).filter(|_| at_start);
                    chars = after.unwrap_or(rest).chars();
                    if after.is_some() { Token::Parts } else { Token::Deep }
                }
                '*' => Token::Star,
                c => Token::Char(c),
            };
            at_start = token == Token::Parts || Some(c) == separator;
            match token {
                Token::Char(c) if glob.tokens.is_empty() => glob.head.push(c),
                token => glob.tokens.push(token),
            }
        }
        Ok(glob)
    }

    /// The one text that matches, if there is no wildcard.
    pub(crate) fn literal(&self) -> Option<&str> {
        self.tokens.is_empty().then_some(&self.head)
    }

    pub(crate) fn matches(&self, text: &[u8]) -> bool {
        let Some(rest) = text.strip_prefix(self.head.as_bytes()) else { return false };
        if self.tokens.is_empty() {
            return rest.is_empty();
        }
        let mut walk = Walk::new(self);
        String::from_utf8_lossy(rest).chars().all(|c| walk.step(c)) && walk.accepts()
    }

    /// For a path, given as its parts beneath the directory where the pattern starts.
    pub(crate) fn reach<'a>(&self, parts: impl Iterator<Item = &'a [u8]>) -> Reach {
        let mut head = self.head.chars();
        let mut walk = Walk::new(self);
        for part in parts {
            for c in String::from_utf8_lossy(part).chars().chain(['/']) {
                let alive = match head.next() {
                    Some(wanted) => wanted == c,
                    None if c == '/' && walk.accepts() => return Reach::Covered,
                    None => walk.step(c),
                };
                if !alive {
                    return Reach::Apart;
                }
            }
        }
        Reach::Above
    }
}

/// Reads the rest of `[…]`.
fn class(chars: &mut Chars<'_>) -> Option<Token> {
    let negated = chars.as_str().starts_with(['!', '^']);
    if negated {
        chars.next();
    }
    let mut ranges = Vec::new();
    loop {
        let low = match chars.next()? {
            ']' if !ranges.is_empty() => return Some(Token::Class { negated, ranges }),
            // `[[:alpha:]]` would otherwise be taken for a set of seven characters.
            '[' if chars.as_str().starts_with(':') => return None,
            '\\' => chars.next()?,
            c => c,
        };
        let is_range = chars.as_str().starts_with('-') && !chars.as_str().starts_with("-]");
        let high = if is_range { chars.nth(1).filter(|high| low <= *high)? } else { low };
        ranges.push((low, high));
    }
}

/// The tokens that the text so far may have led to, in rising order.
struct Walk<'a> {
    glob: &'a Glob,
    now: Vec<usize>,
    before: Vec<usize>,
}

impl<'a> Walk<'a> {
    fn new(glob: &'a Glob) -> Self {
        let mut walk = Self { glob, now: Vec::new(), before: Vec::new() };
        walk.enter(0, true);
        walk
    }

    fn enter(&mut self, mut at: usize, after_separator: bool) {
        // Positions arrive in order, so one that is not past the last is already there.
        while self.now.last().is_none_or(|last| *last < at) {
            self.now.push(at);
            match self.glob.tokens.get(at) {
                Some(Token::Star | Token::Deep) => at += 1,
                Some(Token::Parts) if after_separator => at += 1,
                _ => break,
            }
        }
    }

    fn step(&mut self, c: char) -> bool {
        let separates = Some(c) == self.glob.separator;
        std::mem::swap(&mut self.now, &mut self.before);
        self.now.clear();
        for index in 0..self.before.len() {
            let at = self.before[index];
            let next = match self.glob.tokens.get(at) {
                Some(Token::Char(wanted)) if *wanted == c => at + 1,
                Some(Token::Deep | Token::Parts) => at,
                _ if separates => continue,
                Some(Token::Star) => at,
                Some(Token::One) => at + 1,
                Some(Token::Class { negated, ranges })
                    if ranges.iter().any(|(low, high)| (*low..=*high).contains(&c)) != *negated =>
                {
                    at + 1
                }
                _ => continue,
            };
            self.enter(next, separates);
        }
        !self.now.is_empty()
    }

    fn accepts(&self) -> bool {
        self.now.last() == Some(&self.glob.tokens.len())
    }
}

/// The pattern that matches `text` and nothing else.
pub fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if matches!(c, '\\' | '*' | '?' | '[' | '{') {
            escaped.push('\\');
        }
        escaped.push(c);
    }
    escaped
}

/// A pattern for one word, such as a variable's name or an argument, where `*` matches anything.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WordPattern {
    text: String,
    glob: Glob,
}

impl WordPattern {
    pub fn matches(&self, word: impl AsRef<[u8]>) -> bool {
        self.glob.matches(word.as_ref())
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }
}

impl FromStr for WordPattern {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(Self { text: text.to_owned(), glob: Glob::new(text, None)? })
    }
}

impl fmt::Display for WordPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&sandkeep_types::printable(&self.text))
    }
}
