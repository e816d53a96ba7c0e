//! Typed reads of a parsed document, whose faults name the line and the nearest right word.

use std::collections::HashSet;
use std::fmt::Display;
use std::str::FromStr;

use sandkeep_types::{Error, Result, did_you_mean, printable};

pub(crate) type Parsed<T> = Result<T, Fault>;

/// An error that does not yet know its file.
#[derive(Debug)]
pub(crate) struct Fault {
    line: usize,
    error: Error,
}

impl Fault {
    pub(crate) fn new(line: usize, message: impl Into<String>) -> Self {
        Self { line, error: Error::failed(message) }
    }

    pub(crate) fn refused(line: usize, message: impl Into<String>) -> Self {
        Self { line, error: Error::refused(message) }
    }

    pub(crate) fn hint(self, hint: impl Into<String>) -> Self {
        Self { error: self.error.hint(hint), ..self }
    }

    pub(crate) fn in_file(self, file: impl Display) -> Error {
        let mut error = self.error.context(format_args!("{file}:{}", self.line));
        error.message = printable(&error.message);
        error
    }
}

/// What a file has that is skipped or works differently here.
#[derive(Default)]
pub(crate) struct Warnings(Vec<(usize, String)>);

impl Warnings {
    pub(crate) fn add(&mut self, node: &Node, text: impl Into<String>) {
        self.0.push((node.line, text.into()));
    }

    /// Each warning once, at the first line that earned it.
    pub(crate) fn in_file(mut self, file: &str) -> Vec<String> {
        self.0.sort();
        let mut seen = HashSet::new();
        let firsts = self.0.iter().filter(|(_, text)| seen.insert(text));
        firsts.map(|(line, text)| printable(format!("{file}:{line}: {text}"))).collect()
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Node {
    pub line: usize,
    pub value: Value,
}

/// A scalar stays text until its key says what it is, so `no` is never mistaken for a boolean.
#[derive(Clone, Debug)]
pub(crate) enum Value {
    Null,
    Text(String),
    List(Vec<Node>),
    Map(Vec<(Node, Node)>),
}

impl Node {
    pub(crate) fn fault(&self, message: impl Into<String>) -> Fault {
        Fault::new(self.line, message)
    }

    /// Puts this node's line on the result of parsing its text.
    pub(crate) fn locate<T>(&self, result: Result<T>) -> Parsed<T> {
        result.map_err(|Error { message, hint, .. }| Fault {
            line: self.line,
            error: Error { hint, ..Error::failed(message) },
        })
    }

    fn expected(&self, wanted: &str) -> Fault {
        let found = match &self.value {
            Value::Null => "nothing".to_owned(),
            Value::Text(text) => format!("{:?}", text.chars().take(60).collect::<String>()),
            Value::List(_) => "a list".to_owned(),
            Value::Map(_) => "keys with values".to_owned(),
        };
        self.fault(format!("expected {wanted}, but found {found}"))
    }

    pub(crate) fn is_null(&self) -> bool {
        matches!(self.value, Value::Null)
    }

    /// Whether it is `word`, in any letter case.
    pub(crate) fn is(&self, word: &str) -> bool {
        matches!(&self.value, Value::Text(text) if text.eq_ignore_ascii_case(word))
    }

    /// The value of `key`, before the other keys are checked.
    pub(crate) fn find(&self, key: &str) -> Option<&Node> {
        Fields { node: self, entries: self.entries().ok()? }.get(key)
    }

    pub(crate) fn text(&self) -> Parsed<&str> {
        match &self.value {
            Value::Text(text) => Ok(text),
            Value::Null => Err(self
                .expected("a value")
                .hint("give one, or take the line out; `~` alone needs quotes")),
            _ => Err(self.expected("a single value").hint("quote one that starts with `{` or `[`")),
        }
    }

    pub(crate) fn parse<T: FromStr<Err = Error>>(&self) -> Parsed<T> {
        self.locate(self.text()?.parse())
    }

    /// Nothing, as a list whose items are all commented out has, is an empty list.
    pub(crate) fn items(&self) -> Parsed<&[Node]> {
        match &self.value {
            Value::List(items) => Ok(items),
            Value::Null => Ok(&[]),
            _ => Err(self.expected("a list").hint("put it in brackets, as in [a, b]")),
        }
    }

    pub(crate) fn entries(&self) -> Parsed<&[(Node, Node)]> {
        match &self.value {
            Value::Map(entries) => Ok(entries),
            Value::Null => Ok(&[]),
            _ => Err(self.expected("keys with values")),
        }
    }

    /// The mapping, if it has no key but these.
    pub(crate) fn fields(&self, keys: &'static [&'static str]) -> Parsed<Fields<'_>> {
        let entries = self.entries()?;
        for (key, _) in entries {
            let word = key.text()?;
            if !keys.contains(&word) {
                return Err(key.unknown("key", word, keys));
            }
        }
        Ok(Fields { node: self, entries })
    }

    pub(crate) fn unknown(&self, what: &str, word: &str, known: &[&str]) -> Fault {
        let guess = did_you_mean(word, known);
        self.fault(format!("unknown {what} {word:?}{guess}"))
            .hint(format!("what may stand here: {}", known.join(", ")))
    }
}

/// A mapping whose keys have been checked.
#[derive(Clone, Copy)]
pub(crate) struct Fields<'a> {
    pub node: &'a Node,
    entries: &'a [(Node, Node)],
}

impl<'a> Fields<'a> {
    fn entry(self, key: &str) -> Option<&'a (Node, Node)> {
        self.entries.iter().find(|(name, _)| matches!(&name.value, Value::Text(x) if x == key))
    }

    pub(crate) fn get(self, key: &str) -> Option<&'a Node> {
        self.entry(key).map(|(_, value)| value)
    }

    /// The key itself, whose line a nested value does not share.
    pub(crate) fn key(self, key: &str) -> Option<&'a Node> {
        self.entry(key).map(|(name, _)| name)
    }

    pub(crate) fn section(self, key: &str, keys: &'static [&'static str]) -> Parsed<Option<Self>> {
        self.get(key).map(|node| node.fields(keys)).transpose()
    }

    /// What the word under `key` stands for.
    pub(crate) fn choice<T: Copy>(self, key: &str, choices: &[(&str, T)]) -> Parsed<Option<T>> {
        let Some(node) = self.get(key) else { return Ok(None) };
        if let Some((_, meaning)) = choices.iter().find(|(word, _)| node.is(word)) {
            return Ok(Some(*meaning));
        }
        let words: Vec<_> = choices.iter().map(|(word, _)| *word).collect();
        Err(node.unknown(&format!("`{key}`"), node.text()?, &words))
    }

    pub(crate) fn flag(self, key: &str) -> Parsed<Option<bool>> {
        self.choice(key, &[("true", true), ("false", false)])
    }

    /// For a list whose absence means something else than its emptiness.
    pub(crate) fn optional_list<T>(
        self,
        key: &str,
        read: impl FnMut(&'a Node) -> Parsed<T>,
    ) -> Parsed<Option<Vec<T>>> {
        self.get(key).map(|_| self.list(key, read)).transpose()
    }

    /// Each item of the list under `key`, read by `read`.
    pub(crate) fn list<T>(
        self,
        key: &str,
        read: impl FnMut(&'a Node) -> Parsed<T>,
    ) -> Parsed<Vec<T>> {
        self.get(key).map_or(Ok(&[][..]), Node::items)?.iter().map(read).collect()
    }

    pub(crate) fn require(self, key: &str) -> Parsed<&'a Node> {
        self.get(key).ok_or_else(|| self.node.fault(format!("the key `{key}` is missing")))
    }
}
