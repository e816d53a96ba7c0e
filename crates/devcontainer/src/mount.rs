//! Mounts, in the spellings of `--mount`, `--volume` and `--tmpfs`, and as objects.

use sandkeep_types::{Digest, HostPath, RelPath, Result};

use crate::json::{Node, Value, quoted};
use crate::variables::{Variables, absolute};
use crate::{ContainerMount, MountSource};

#[derive(Default)]
struct Written {
    kind: Option<String>,
    source: String,
    target: String,
    read_only: bool,
}

/// A string as for `--mount`, or an object.
pub fn parse(at: &Node, variables: &Variables) -> Result<ContainerMount> {
    match &at.value {
        Value::String(text) => of_fields(at, text, variables),
        Value::Object(entries) => {
            let mut written = Written::default();
            for (key, value) in entries.iter().filter(|(_, value)| !value.is_null()) {
                written.set(value, key, variables.fixed(value, value.scalar()?)?)?;
            }
            written.finish(at, variables)
        }
        _ => Err(at.expected("a string or an object")),
    }
}

/// `type=bind,source=/a,target=/b`. Variables come after the split, so a value may hold a comma.
pub fn of_fields(at: &Node, text: &str, variables: &Variables) -> Result<ContainerMount> {
    let (mut written, mut in_quotes) = (Written::default(), false);
    let fields = text.split(|c| {
        in_quotes ^= c == '"';
        c == ',' && !in_quotes
    });
    for field in fields.map(str::trim).filter(|field| !field.is_empty()) {
        let field = field.strip_prefix('"').and_then(|f| f.strip_suffix('"')).unwrap_or(field);
        let (key, value) = field.split_once('=').unwrap_or((field, "true"));
        written.set(at, key, variables.fixed(at, value)?)?;
    }
    written.finish(at, variables)
}

/// `[SOURCE:]TARGET[:OPTIONS]`.
pub fn of_volume(at: &Node, text: &str, variables: &Variables) -> Result<ContainerMount> {
    let (source, rest) = text.split_once(':').unwrap_or(("", text));
    let kind = if source.starts_with(['/', '.']) { "bind" } else { "volume" };
    let source = match source.starts_with('.') {
        true => variables.host.workspace.join(source).to_string_lossy().into_owned(),
        false => source.to_owned(),
    };
    of_target(at, rest, Written { kind: Some(kind.into()), source, ..Written::default() })?
        .finish(at, variables)
}

/// `TARGET[:OPTIONS]`.
pub fn of_tmpfs(at: &Node, text: &str, variables: &Variables) -> Result<ContainerMount> {
    of_target(at, text, Written { kind: Some("tmpfs".into()), ..Written::default() })?
        .finish(at, variables)
}

fn of_target(at: &Node, text: &str, mut written: Written) -> Result<Written> {
    let (target, options) = text.split_once(':').unwrap_or((text, ""));
    written.target = target.to_owned();
    for option in options.split(',') {
        match option {
            // The last three matter only on macOS.
            "" | "rw" | "cached" | "delegated" | "consistent" => {}
            option => written.set(at, option, "true".into())?,
        }
    }
    Ok(written)
}

/// A volume with no name. It keeps its content when a rebuild moves it in the list.
pub fn anonymous(target: &HostPath) -> MountSource {
    MountSource::Volume(format!("at-{:.16}", Digest::of(target.as_bytes())))
}

impl Written {
    fn set(&mut self, at: &Node, key: &str, value: String) -> Result<()> {
        match (key.to_ascii_lowercase().as_str(), value.as_str()) {
            ("type", _) => self.kind = Some(value),
            ("source" | "src", _) => self.source = value,
            ("target" | "destination" | "dst", _) => self.target = value,
            ("readonly" | "ro", "true" | "1") => self.read_only = true,
            ("readonly" | "ro", "false" | "0") => self.read_only = false,
            ("readonly" | "ro", _) => return Err(at.fault("`readonly` is true or false")),
            ("consistency", _) => {}
            _ => {
                return Err(at
                    .refuse(format!("the mount option {} is not supported", quoted(key)))
                    .hint("a mount has a type, a source and a target, and may be `readonly`"));
            }
        }
        Ok(())
    }

    fn finish(self, at: &Node, variables: &Variables) -> Result<ContainerMount> {
        if self.target.is_empty() {
            return Err(at.fault("the mount has no `target`"));
        }
        let target = absolute(at, &self.target)?;
        if target.parent().is_none() {
            return Err(at.fault("nothing can be mounted at /"));
        }
        let source = match (self.kind.as_deref().unwrap_or("volume"), self.source.as_str()) {
            ("volume", "") => anonymous(&target),
            ("volume", name) if is_volume_name(name) => MountSource::Volume(self.source),
            ("volume", name) => {
                return Err(at.fault(format!("{} cannot name a volume", quoted(name))).hint(
                    "use letters, digits and `_.-`; for a path of the host, add `type=bind`",
                ));
            }
            ("bind", "") => return Err(at.fault("the mount's `source` is missing or empty")),
            ("bind", path) => bound(absolute(at, path)?, variables)?,
            ("tmpfs", "") => MountSource::Tmpfs,
            ("tmpfs", _) => return Err(at.fault("a tmpfs has no `source`")),
            (kind, _) => {
                return Err(at
                    .refuse(format!("the mount type {} is not supported", quoted(kind)))
                    .hint("use bind, volume or tmpfs"));
            }
        };
        Ok(ContainerMount { target, source, read_only: self.read_only })
    }
}

/// A link in the workspace can lead anywhere, and the user must be shown where.
fn bound(path: HostPath, Variables { host, .. }: &Variables) -> Result<MountSource> {
    let real = (host.real_path)(&path).map_or(Ok(path.clone()), HostPath::new)?;
    Ok(match RelPath::within(&real, host.workspace) {
        Some(within) => MountSource::Workspace(within),
        None if path.starts_with(host.workspace) => MountSource::Host(real),
        None => MountSource::Host(path),
    })
}

fn is_volume_name(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.len() <= 200
        && name.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '_' | '.' | '-'))
}
