//! `${…}`, as the reference implementation reads it.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};

use sandkeep_types::{HostPath, Result};
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::json::{MAX_FILE, Node, quoted};
use crate::{Text, TextPiece};

/// Variables can name long values many times over.
const MAX_EXPANDED: usize = 4 * MAX_FILE;

/// Where a file is read, and what it may learn of that machine.
#[derive(Clone, Copy)]
pub struct HostFacts<'a> {
    /// With no links in it.
    pub workspace: &'a HostPath,
    pub file: &'a HostPath,
    pub variable: &'a dyn Fn(&str) -> Option<String>,
    /// A path with its links followed, if it exists.
    pub real_path: &'a dyn Fn(&Path) -> Option<PathBuf>,
}

pub struct Variables<'a> {
    pub host: HostFacts<'a>,
    /// `${containerWorkspaceFolder}`, once it is known.
    pub folder: Option<String>,
    /// The host's variables whose values have been taken.
    pub taken: RefCell<BTreeSet<String>>,
    id: String,
    expanded: Cell<usize>,
}

impl<'a> Variables<'a> {
    pub fn new(host: HostFacts<'a>, folder: Option<String>) -> Self {
        Self { host, folder, taken: RefCell::default(), id: id(host), expanded: Cell::new(0) }
    }

    /// Environment variables are left for each run to fill in.
    pub fn text(&self, at: &Node, mut rest: &str) -> Result<Text> {
        let (mut pieces, mut plain) = (Vec::new(), String::new());
        while let Some((before, after)) = rest.split_once("${") {
            let Some(end) = after.find(['}', '\n']) else { break };
            let whole = &rest[before.len()..before.len() + 2 + end + 1];
            plain.push_str(before);
            rest = &after[end + 1..];
            let piece = if whole.ends_with('}') { self.piece(at, &after[..end])? } else { None };
            match piece {
                None => plain.push_str(whole),
                Some(TextPiece::Plain(value)) => plain.push_str(self.counted(at, &value)?),
                Some(piece) => pieces.extend([TextPiece::Plain(std::mem::take(&mut plain)), piece]),
            }
        }
        pieces.push(TextPiece::Plain(plain + rest));
        pieces.retain(|piece| !matches!(piece, TextPiece::Plain(text) if text.is_empty()));
        Ok(Text(pieces))
    }

    /// For what is needed before there is a container.
    pub fn fixed(&self, at: &Node, written: &str) -> Result<String> {
        let mut filled = String::new();
        for piece in self.text(at, written)?.0 {
            match piece {
                TextPiece::Plain(text) => filled.push_str(&text),
                TextPiece::Local(name, default) => {
                    let value = (self.host.variable)(&name).unwrap_or(default);
                    filled.push_str(self.counted(at, &value)?);
                    self.taken.borrow_mut().insert(name);
                }
                TextPiece::Container(name, _) => {
                    let name = quoted(&name);
                    return Err(at
                        .fault(format!("the container's variable {name} has no value yet"))
                        .hint("`${containerEnv:…}` works in environment values and commands"));
                }
            }
        }
        Ok(filled)
    }

    pub fn string(&self, at: &Node) -> Result<String> {
        self.fixed(at, at.string()?)
    }

    /// An empty string is as good as none.
    pub fn string_at(&self, object: &Node, key: &str) -> Result<Option<String>> {
        let value = object.get(key).map(|one| self.string(one)).transpose()?;
        Ok(value.filter(|value| !value.is_empty()))
    }

    pub fn strings(&self, list: &[Node]) -> Result<Vec<String>> {
        list.iter().map(|one| self.string(one)).collect()
    }

    fn counted<'v>(&self, at: &Node, value: &'v str) -> Result<&'v str> {
        self.expanded.set(self.expanded.get() + value.len());
        if self.expanded.get() > MAX_EXPANDED {
            return Err(at.refuse(format!("variables expand to over {} KiB", MAX_EXPANDED >> 10)));
        }
        Ok(value)
    }

    /// `None` for one that stays as it is written.
    fn piece(&self, at: &Node, inside: &str) -> Result<Option<TextPiece>> {
        // A default ends at the next colon, as in the reference implementation.
        let mut parts = inside.split(':');
        let kind = parts.next().unwrap_or_default();
        let mut variable = || match parts.next() {
            Some(name) => Ok((name.to_owned(), parts.next().unwrap_or_default().to_owned())),
            None => Err(at
                .fault(format!("`${{{kind}}}` names no variable"))
                .hint(format!("write `${{{kind}:NAME}}`"))),
        };
        let workspace = self.host.workspace;
        let value = match kind {
            "env" | "localEnv" => return variable().map(|(n, d)| Some(TextPiece::Local(n, d))),
            "containerEnv" => return variable().map(|(n, d)| Some(TextPiece::Container(n, d))),
            "localWorkspaceFolder" => Some(workspace.to_string_lossy().into_owned()),
            "localWorkspaceFolderBasename" => Some(base_name(workspace)),
            "containerWorkspaceFolder" => self.folder.clone(),
            "containerWorkspaceFolderBasename" => self.folder.as_ref().map(base_name),
            "devcontainerId" => Some(self.id.clone()),
            _ => None,
        };
        Ok(value.map(TextPiece::Plain))
    }
}

/// The SHA-256 of the labels that other tools find the container by, as 52 digits of base 32.
fn id(HostFacts { workspace, file, .. }: HostFacts) -> String {
    let labels = json!({
        "devcontainer.config_file": file.to_string_lossy(),
        "devcontainer.local_folder": workspace.to_string_lossy(),
    });
    let hash = Sha256::digest(labels.to_string());
    let bits = hash.iter().flat_map(|byte| (0..8).rev().map(move |at| u32::from(byte >> at & 1)));
    let bits: Vec<_> = [0; 4].into_iter().chain(bits).collect();
    let digits = bits.chunks(5).map(|five| five.iter().fold(0, |sum, bit| sum << 1 | bit));
    digits.filter_map(|digit| char::from_digit(digit, 32)).collect()
}

pub fn base_name(path: impl AsRef<Path>) -> String {
    path.as_ref().file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// Without `.` and `..`, by its spelling alone.
pub fn absolute(at: &Node, path: impl AsRef<Path>) -> Result<HostPath> {
    let mut normal = PathBuf::new();
    for part in path.as_ref().components() {
        match part {
            Component::ParentDir => drop(normal.pop()),
            part => normal.push(part),
        }
    }
    HostPath::new(normal).map_err(|_| {
        at.fault(format!("{} is not an absolute path", quoted(&path.as_ref().to_string_lossy())))
    })
}
