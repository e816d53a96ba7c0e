//! From a file's bytes to a layer.

use std::path::Path;

use sandkeep_policy::{Format, Layer, LayerName, LayerOrigin, PathPattern};
use sandkeep_types::{Error, Result, printable};

use crate::node::{Fault, Node, Parsed, Warnings};
use crate::{builtin, compile, openshell, preset, yaml};

/// A caller need read no more than one byte past this.
pub const MAX_FILE_BYTES: usize = 256 * 1024;
/// At the top of a workspace.
pub const PROJECT_FILE: &str = "sandkeep.yaml";

#[derive(Clone, Debug)]
pub struct Loaded {
    pub layer: Layer,
    /// What was skipped or works differently here, each with its file and line.
    pub warnings: Vec<String>,
    /// The programs that its rules are kept to. Warn if there are some and none exists here.
    pub binaries: Vec<PathPattern>,
}

/// Reads a preset, a whole OpenShell policy or srt's settings. The last two are named after `file`.
pub fn load(file: impl AsRef<Path>, bytes: &[u8]) -> Result<Loaded> {
    let file = file.as_ref();
    load_as(file, bytes, |format, root| {
        let (name, line, cure) = if format == Format::Preset {
            let node = preset::name(root)?;
            (node.parse()?, node.line, "change its `preset.name`")
        } else {
            let stem = file.file_stem().unwrap_or_default().to_string_lossy();
            (LayerName::derive(&stem), 1, "rename the file")
        };
        if builtin::is_taken(&name) {
            return Err(Fault::refused(line, format!("`{name}` is the name of a built-in preset"))
                .hint(format!("{cure}, for example to `my-{name}`")));
        }
        Ok(name)
    })
}

/// Reads a workspace's `sandkeep.yaml` or a file of the ceiling. It needs no `preset` header, may
/// be empty, and is always called by its file's whole name, so that it cannot pose as another.
pub fn load_unnamed(file: impl AsRef<Path>, bytes: &[u8]) -> Result<Loaded> {
    let name = file.as_ref().file_name().unwrap_or_default().to_string_lossy();
    load_as(file.as_ref(), bytes, |_, _| Ok(LayerName::derive(&name)))
}

/// Whether `--from-dir` reads an entry of this name: `.yaml` or `.yml` in any case, and no dotfile.
pub fn is_preset_file(file: impl AsRef<Path>) -> bool {
    let name = file.as_ref().file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    !name.starts_with('.') && (name.ends_with(".yaml") || name.ends_with(".yml"))
}

/// Loads every file or none, in the order of their paths. Two may not have one name.
pub fn load_all(files: &[(impl AsRef<Path>, impl AsRef<[u8]>)]) -> Result<Vec<Loaded>> {
    let mut files: Vec<_> = files.iter().map(|(a, b)| (a.as_ref(), b.as_ref())).collect();
    files.sort_by_key(|(file, _)| *file);
    let mut all: Vec<Loaded> = Vec::new();
    for (file, bytes) in &files {
        let loaded = load(file, bytes)?;
        let name = &loaded.layer.name;
        if let Some(first) = all.iter().position(|other| other.layer.name == *name) {
            let (first, second) = (shown(files[first].0), shown(file));
            return Err(Error::conflict(format!("{first} and {second} are both called `{name}`"))
                .hint("give one of them another `preset.name`"));
        }
        all.push(loaded);
        compile::check_size(all.iter().map(|loaded| &loaded.layer))?;
    }
    Ok(all)
}

fn shown(file: &Path) -> String {
    printable(file.as_os_str().as_encoded_bytes())
}

fn load_as(
    file: &Path,
    bytes: &[u8],
    name: impl FnOnce(Format, &Node) -> Parsed<LayerName>,
) -> Result<Loaded> {
    let shown = shown(file);
    if bytes.len() > MAX_FILE_BYTES {
        let limit = MAX_FILE_BYTES / 1024;
        return Err(Error::refused(format!(
            "{shown} is past the limit of {limit} KiB for a preset"
        ))
        .hint("split it, or use wildcards to shorten it"));
    }
    let parse = || {
        let content = text(bytes)?;
        let root = yaml::parse(content)?;
        let format = detect(file, &root);
        let mut warnings = Warnings::default();
        let rules = compile::read(format, &root, &mut warnings)?;
        let name = name(format, &root)?;
        Ok(Loaded {
            layer: Layer { name, origin: LayerOrigin::Custom, format, content: content.to_owned() },
            warnings: warnings.in_file(&shown),
            binaries: rules.binaries().into_iter().cloned().collect(),
        })
    };
    parse().map_err(|fault: Fault| fault.in_file(&shown))
}

/// A NUL is refused because YAML readers take it for the end, and would drop the rules after it.
fn text(bytes: &[u8]) -> Parsed<&str> {
    let valid = bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
    let valid = valid.split('\0').next().unwrap_or_default();
    if valid.len() == bytes.len() {
        return Ok(valid);
    }
    let line = 1 + valid.matches('\n').count();
    Err(Fault::new(line, "this is not UTF-8 text").hint("save the file as UTF-8"))
}

fn detect(file: &Path, root: &Node) -> Format {
    let has = |key: &str| root.find(key).is_some();
    let is_camel_case = |section: &Node| {
        let mut keys = section.entries().unwrap_or_default().iter().flat_map(|(key, _)| key.text());
        keys.any(|key| key.contains(char::is_uppercase))
    };
    let sections = ["network", "filesystem"].into_iter().filter_map(|key| root.find(key));
    let is_json = file.extension().is_some_and(|end| end.eq_ignore_ascii_case("json"));
    if has("preset") {
        Format::Preset
    } else if openshell::KEYS.iter().any(|key| !preset::KEYS.contains(key) && has(key)) {
        Format::Openshell
    } else if !has("network_policies")
        && !root.is_null()
        && (is_json || sections.into_iter().any(is_camel_case))
    {
        Format::Srt
    } else {
        Format::Preset
    }
}
