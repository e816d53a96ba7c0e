//! JSON with comments, as a tree whose values know their line and key.

use std::fmt::Display;

use jsonc_parser::common::Ranged;
use jsonc_parser::{CollectOptions, ParseOptions, ast, parse_to_ast};
use sandkeep_types::{Error, Result, printable};

pub const MAX_FILE: usize = 256 << 10;
const MAX_NESTING: usize = 64;

/// What editors accept in such a file, and no more: other tools must read it as we do.
const DIALECT: ParseOptions = ParseOptions {
    allow_comments: true,
    allow_trailing_commas: true,
    allow_loose_object_property_names: false,
    allow_missing_commas: false,
    allow_single_quoted_strings: false,
    allow_hexadecimal_numbers: false,
    allow_unary_plus_numbers: false,
    allow_bare_decimal_point_numbers: false,
    allow_non_finite_numbers: false,
    allow_extended_string_escapes: false,
};

#[derive(Debug)]
pub struct Node {
    line: usize,
    /// For an element of a list, the list's key. Cut short and escaped.
    key: String,
    pub value: Value,
}

#[derive(Debug)]
pub enum Value {
    Null,
    Bool(bool),
    Number(String),
    String(String),
    List(Vec<Node>),
    Object(Vec<(String, Node)>),
}

impl Node {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        if bytes.len() > MAX_FILE {
            return Err(Error::refused(format!("it is larger than {} KiB", MAX_FILE >> 10)));
        }
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let breaks: Vec<_> = (0..bytes.len()).filter(|at| bytes[*at] == b'\n').collect();
        let text = str::from_utf8(bytes).map_err(|cause| {
            Error::failed(format!("line {}: it is not UTF-8", line(&breaks, cause.valid_up_to())))
                .hint("save it as UTF-8")
        })?;
        let parsed = parse_to_ast(text, &CollectOptions::default(), &DIALECT).map_err(|cause| {
            let why = printable(cause.kind().to_string());
            Error::failed(format!("line {}: {why}", cause.line_display()))
        })?;
        let top = parsed.value.ok_or_else(|| Error::failed("line 1: it is empty"))?;
        Self::of(top, "", &breaks, 1)
    }

    fn of(value: ast::Value, key: &str, breaks: &[usize], depth: usize) -> Result<Self> {
        let line = line(breaks, value.start());
        if depth > MAX_NESTING && matches!(value, ast::Value::Array(_) | ast::Value::Object(_)) {
            return Err(Error::refused(format!(
                "line {line}: it nests deeper than {MAX_NESTING} levels"
            )));
        }
        let value = match value {
            ast::Value::NullKeyword(_) => Value::Null,
            ast::Value::BooleanLit(one) => Value::Bool(one.value),
            ast::Value::NumberLit(one) => Value::Number(one.value.to_owned()),
            ast::Value::StringLit(one) if one.value.contains('\0') => {
                return Err(Error::failed(format!("line {line}: a string holds a NUL")));
            }
            ast::Value::StringLit(one) => Value::String(one.value.into_owned()),
            ast::Value::Array(list) => {
                let all = list.elements.into_iter();
                Value::List(
                    all.map(|one| Self::of(one, key, breaks, depth + 1)).collect::<Result<_>>()?,
                )
            }
            ast::Value::Object(object) => {
                let entry = |one: ast::ObjectProp| {
                    let name = one.name.into_string();
                    let key = format!("{:.60}", printable(&name));
                    Ok((name, Self::of(one.value, &key, breaks, depth + 1)?))
                };
                let all = object.properties.into_iter().map(entry).collect::<Result<_>>()?;
                Value::Object(last_of_each(all, |(name, _)| name.clone()))
            }
        };
        Ok(Self { line, key: key.to_owned(), value })
    }

    /// `what`, after the place that it is about.
    pub fn note(&self, what: impl Display) -> String {
        match self.key.as_str() {
            "" => format!("line {}: {what}", self.line),
            key => format!("line {}: `{key}`: {what}", self.line),
        }
    }

    pub fn fault(&self, what: impl Display) -> Error {
        Error::failed(self.note(what))
    }

    pub fn refuse(&self, what: impl Display) -> Error {
        Error::refused(self.note(what))
    }

    pub fn expected(&self, what: &str) -> Error {
        let found = match self.value {
            Value::Null => "null",
            Value::Bool(_) => "true or false",
            Value::Number(_) => "a number",
            Value::String(_) => "a string",
            Value::List(_) => "a list",
            Value::Object(_) => "an object",
        };
        self.fault(format!("expected {what}, found {found}"))
    }

    pub fn is_null(&self) -> bool {
        matches!(self.value, Value::Null)
    }

    /// A null is as good as no entry.
    pub fn get(&self, key: &str) -> Option<&Self> {
        let Value::Object(entries) = &self.value else { return None };
        entries.iter().find(|(name, one)| name == key && !one.is_null()).map(|(_, one)| one)
    }

    pub fn string(&self) -> Result<&str> {
        match &self.value {
            Value::String(text) => Ok(text),
            _ => Err(self.expected("a string")),
        }
    }

    /// People leave the quotes off `1` and `true`, and other tools let them.
    pub fn scalar(&self) -> Result<&str> {
        match &self.value {
            Value::Number(text) => Ok(text),
            Value::Bool(value) => Ok(if *value { "true" } else { "false" }),
            _ => self.string(),
        }
    }

    pub fn entries(&self) -> Result<&[(String, Self)]> {
        match &self.value {
            Value::Object(entries) => Ok(entries),
            _ => Err(self.expected("an object")),
        }
    }

    /// The elements of a list, or else this one value.
    pub fn one_or_many(&self) -> &[Self] {
        match &self.value {
            Value::List(all) => all,
            _ => std::slice::from_ref(self),
        }
    }

    pub fn flag_at(&self, key: &str) -> Result<Option<bool>> {
        let read = |one: &Self| match one.value {
            Value::Bool(value) => Ok(value),
            _ => Err(one.expected("true or false")),
        };
        self.get(key).map(read).transpose()
    }

    pub fn list_at(&self, key: &str) -> Result<&[Self]> {
        self.get(key).map_or(Ok(&[]), |one| match &one.value {
            Value::List(all) => Ok(all),
            _ => Err(one.expected("a list")),
        })
    }

    pub fn entries_at(&self, key: &str) -> Result<&[(String, Self)]> {
        self.get(key).map_or(Ok(&[]), Self::entries)
    }
}

fn line(breaks: &[usize], offset: usize) -> usize {
    breaks.partition_point(|at| *at < offset) + 1
}

/// Of the items that share a key, the last.
pub fn last_of_each<T, K: Ord>(mut all: Vec<T>, key: impl Fn(&T) -> K) -> Vec<T> {
    let mut seen = std::collections::BTreeSet::new();
    all.reverse();
    all.retain(|one| seen.insert(key(one)));
    all.reverse();
    all
}

/// The user's text, within a message.
pub fn quoted(text: &str) -> String {
    format!("`{:.200}`", printable(text))
}
