//! YAML, and so JSON, as a tree whose nodes know their line, within the limits for a file.

use std::collections::{HashMap, HashSet};

use granit_parser::{ErrorKind, Event, Parser, ScalarStyle, ScanError};
use sandkeep_types::hidden_cause;

use crate::node::{Fault, Node, Parsed, Value};

const MAX_DEPTH: usize = 64;
/// What aliases may copy in all, in bytes.
const MAX_COPIED: usize = 1024 * 1024;
/// What a node weighs beside its text.
const NODE_WEIGHT: usize = 16;

const JSON_HINT: &str = "JSON has no comments, and needs a comma between items";

/// A node with what a copy of it costs.
#[derive(Clone)]
struct Built {
    node: Node,
    weight: usize,
    height: usize,
}

struct Open {
    is_map: bool,
    line: usize,
    anchor: usize,
    items: Vec<Node>,
    weight: usize,
    height: usize,
}

pub(crate) fn parse(text: &str) -> Parsed<Node> {
    let text = text.strip_prefix('\u{feff}').unwrap_or(text);
    let mut open: Vec<Open> = Vec::new();
    let mut anchors: HashMap<usize, Built> = HashMap::new();
    let mut copied = 0;
    let mut root: Option<Node> = None;
    for event in Parser::new_from_str(text) {
        let (event, span) = event.map_err(|cause| malformed(text, &cause))?;
        let line = span.start.line();
        if event.tag().is_some_and(|tag| !tag.is_yaml_core_schema()) {
            return Err(Fault::new(line, "a value starts with `!`, which YAML takes for a tag")
                .hint("put it in quotes"));
        }
        let anchor = event.anchor_id().unwrap_or(0);
        let is_map = matches!(event, Event::MappingStart { .. });
        let (built, anchor) = match event {
            Event::Scalar { value, style, .. } => {
                let is_plain = matches!(style, ScalarStyle::Plain { .. });
                // YAML would join such a comment and the item after it into one harmless path.
                if is_plain && (value.starts_with("//") || value.starts_with("/*")) && is_json(text)
                {
                    return Err(Fault::new(line, "a comment starts here").hint(JSON_HINT));
                }
                let is_null = is_plain && matches!(&*value, "" | "~" | "null" | "Null" | "NULL");
                let weight = NODE_WEIGHT + value.len();
                let value = if is_null { Value::Null } else { Value::Text(value.into_owned()) };
                (Built { node: Node { line, value }, weight, height: 0 }, anchor)
            }
            Event::Alias { anchor_id, .. } => {
                let built = anchors.get(&anchor_id);
                let built = built.ok_or_else(|| Fault::new(line, "an alias refers to itself"))?;
                charge(&mut copied, built)?;
                (built.clone(), 0)
            }
            Event::SequenceStart { .. } | Event::MappingStart { .. } => {
                check_depth(open.len() + 1, line)?;
                let items = Vec::new();
                open.push(Open { is_map, line, anchor, items, weight: NODE_WEIGHT, height: 1 });
                continue;
            }
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => {
                let Some(Open { is_map, line, anchor, items, weight, height }) = open.pop() else {
                    continue;
                };
                let value = if is_map { mapping(items)? } else { Value::List(items) };
                (Built { node: Node { line, value }, weight, height }, anchor)
            }
            _ => continue,
        };
        check_depth(open.len() + built.height, line)?;
        if anchor != 0 {
            charge(&mut copied, &built)?;
            anchors.insert(anchor, built.clone());
        }
        match open.last_mut() {
            Some(parent) => {
                parent.weight += built.weight;
                parent.height = parent.height.max(built.height + 1);
                parent.items.push(built.node);
            }
            None if built.node.is_null() => {}
            None if root.is_none() => root = Some(built.node),
            None => {
                return Err(Fault::new(built.node.line, "a second document starts here")
                    .hint("put each one in a file of its own"));
            }
        }
    }
    Ok(root.unwrap_or(Node { line: 1, value: Value::Null }))
}

fn is_json(text: &str) -> bool {
    text.trim_start().starts_with('{')
}

fn malformed(text: &str, cause: &ScanError) -> Fault {
    let line = cause.marker().line();
    match cause.kind() {
        // The parser looks ahead, so it can meet its own, higher limit before we meet ours.
        ErrorKind::RecursionLimitExceeded => too_deep(line),
        _ if is_json(text) => Fault::new(line, cause.info()).hint(JSON_HINT),
        _ => Fault::new(line, cause.info()).hint(hidden_cause(text.as_bytes()).unwrap_or(
            "indent with spaces, and quote a value that starts with `*`, `{` or `[`".into(),
        )),
    }
}

fn too_deep(line: usize) -> Fault {
    Fault::refused(line, format!("nesting is past the limit of {MAX_DEPTH}"))
}

fn check_depth(depth: usize, line: usize) -> Parsed<()> {
    if depth > MAX_DEPTH { Err(too_deep(line)) } else { Ok(()) }
}

fn charge(copied: &mut usize, built: &Built) -> Parsed<()> {
    *copied += built.weight;
    if *copied > MAX_COPIED {
        let limit = MAX_COPIED / 1024;
        let message = format!("aliases expand past the limit of {limit} KiB");
        return Err(Fault::refused(built.node.line, message));
    }
    Ok(())
}

/// Pairs keys with values, and fills in what `<<` merges.
fn mapping(items: Vec<Node>) -> Parsed<Value> {
    let mut entries = Vec::with_capacity(items.len() / 2);
    let mut merged = Vec::new();
    let mut items = items.into_iter();
    while let (Some(key), Some(value)) = (items.next(), items.next()) {
        match (key.text()?, value.value) {
            ("<<", Value::List(sources)) => merged.extend(sources),
            ("<<", source) => merged.push(Node { value: source, ..value }),
            (_, other) => entries.push((key, Node { value: other, ..value })),
        }
    }
    let mut seen = HashSet::with_capacity(entries.len());
    for (key, _) in &entries {
        if !seen.insert(key.text()?) {
            return Err(key
                .fault(format!("the key {:?} is given twice", key.text()?))
                .hint("join the two, since one would hide the other"));
        }
    }
    let mut inherited = Vec::new();
    for source in &merged {
        for entry in source.entries()? {
            if seen.insert(entry.0.text()?) {
                inherited.push(entry.clone());
            }
        }
    }
    entries.extend(inherited);
    Ok(Value::Map(entries))
}
