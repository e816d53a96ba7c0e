//! Finding layers to add: in preset files, and from a project's lock files.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use sandkeep_client::Client;
use sandkeep_policy::{Layer, LayerName, Roots};
use sandkeep_policy_formats::{Loaded, builtin, rules};
use sandkeep_protocol::policy::{Get, user_wide};
use sandkeep_protocol::runtime::Sandbox;
use sandkeep_supervisor::{read_preset, read_presets};
use sandkeep_types::{Error, HostPath, RelPath, Result, printable, some_of};
use serde::Serialize;

use crate::paths::cwd;
use crate::{Session, on_node};

/// Each preset, and the files that call for it. Some tools have only a manifest.
const SIGNS: [(&str, &str); 6] = [
    ("cargo", "Cargo.lock"),
    ("go", "go.sum"),
    ("maven", "gradle.lockfile build.gradle build.gradle.kts pom.xml"),
    ("npm", "package-lock.json npm-shrinkwrap.json yarn.lock pnpm-lock.yaml bun.lock bun.lockb"),
    ("pypi", "uv.lock poetry.lock pdm.lock pylock.toml Pipfile.lock requirements.txt"),
    ("rubygems", "Gemfile.lock"),
];
/// What lies in these is other people's.
const FOREIGN: [&str; 5] = ["node_modules", "target", "third_party", "vendor", "venv"];
/// Enough for a monorepo's `packages/NAME`.
const DEPTH: usize = 2;

/// By the name of the preset that they call for.
pub(crate) type LockFiles = BTreeMap<String, Vec<RelPath>>;

/// The result of `init`.
#[derive(Serialize)]
pub struct Proposals {
    pub workspace: HostPath,
    pub presets: Vec<Proposal>,
    pub changed: bool,
}

#[derive(Serialize)]
pub struct Proposal {
    pub name: LayerName,
    pub files: Vec<RelPath>,
    pub in_policy: bool,
    #[serde(skip)]
    pub layer: Layer,
}

/// Without a sandbox, it is for the one that this directory would get.
pub async fn propose(session: Session<'_>, sandbox: Option<Sandbox>) -> Result<Proposals> {
    let (workspace, sandbox) = match sandbox {
        Some(sandbox) => (sandbox.workspace, sandbox.id),
        // A new sandbox starts with the user-wide layers.
        None => (Client::default_workspace(&cwd()?)?.path, user_wide().id),
    };
    let layers = session.client.call(Get { sandbox }).await?.layers;
    let proposal = |(preset, mut files): (String, Vec<_>)| {
        let layer = builtin(&preset)?;
        files.sort();
        Ok(Proposal {
            in_policy: layers.iter().any(|one| one.name == layer.name),
            name: layer.name.clone(),
            layer,
            files,
        })
    };
    let presets = on_node::lock_files(session, workspace.clone()).await?.into_iter().map(proposal);
    Ok(Proposals { presets: presets.collect::<Result<_>>()?, workspace, changed: false })
}

pub(crate) async fn lock_files(_: Session<'_>, workspace: HostPath) -> Result<LockFiles> {
    let mut found = LockFiles::new();
    search(&workspace, &workspace, DEPTH, &mut found);
    Ok(found)
}

/// Reads only names, and enters no link.
fn search(top: &Path, at: &Path, depth: usize, found: &mut LockFiles) {
    for entry in at.read_dir().into_iter().flatten().flatten() {
        let name = entry.file_name();
        let name = &*name.to_string_lossy();
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            if depth > 0 && !name.starts_with('.') && !FOREIGN.contains(&name) {
                search(top, &entry.path(), depth - 1, found);
            }
        } else if let Some((preset, _)) =
            SIGNS.iter().find(|(_, files)| files.split(' ').any(|file| file == name))
        {
            found
                .entry(preset.to_string())
                .or_default()
                .extend(RelPath::within(&entry.path(), top));
        }
    }
}

pub fn description(layer: &Layer) -> String {
    printable(rules(layer).map(|rules| rules.description).unwrap_or_default())
}

pub(crate) async fn read_here(session: Session<'_>, path: PathBuf) -> Result<Layer> {
    read_preset(&path).inspect(|loaded| warn_about(session, loaded)).map(|loaded| loaded.layer)
}

/// Every preset in `directory`, and then each of `files`.
pub fn read(
    session: Session<'_>,
    directory: Option<&Path>,
    files: &[PathBuf],
) -> Result<Vec<Layer>> {
    let mut loaded = directory.map(read_presets).transpose()?.unwrap_or_default();
    for path in files {
        let one = read_preset(path)?;
        if loaded.iter().any(|other| other.layer.name == one.layer.name) {
            return Err(Error::conflict(format!("two files are called `{}`", one.layer.name))
                .hint("give one of them another `preset.name`"));
        }
        loaded.push(one);
    }
    loaded.iter().for_each(|one| warn_about(session, one));
    Ok(loaded.into_iter().map(|loaded| loaded.layer).collect())
}

pub(crate) fn warn_about(Session { client, observer, .. }: Session<'_>, loaded: &Loaded) {
    loaded.warnings.iter().for_each(|warning| observer.note(warning));
    let roots = Roots { workspace: Path::new("/"), home: Path::new("/") };
    if !client.is_remote()
        && !loaded.binaries.is_empty()
        && !loaded.binaries.iter().any(|one| one.base(roots).exists())
    {
        let (name, programs) = (&loaded.layer.name, some_of(&loaded.binaries));
        observer.note(&format!(
            "{name} allows only programs that this machine does not have: {programs}"
        ));
    }
}
