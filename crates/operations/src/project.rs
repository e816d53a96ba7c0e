//! A project's `sandkeep.yaml`: what to propose for it, and writing it.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use rustix::fs::OFlags;
use sandkeep_client::Client;

use sandkeep_policy::{Destination, Layer, LayerName, Policy, Requester, Url};
use sandkeep_policy_formats::{PROJECT_FILE, ProjectGrants, builtin, compile, rules};
use sandkeep_protocol::policy::{Get, user_wide};
use sandkeep_protocol::runtime::{Enforced, Sandbox};
use sandkeep_supervisor::{Sources, read_limited};
use sandkeep_types::{Error, HostPath, IoContext, RelPath, Result};
use serde::{Deserialize, Serialize};

use crate::paths::cwd;
use crate::trust::{TrustResult, Wish, review_project};
use crate::{Session, on_node};

/// Each preset, and the files that call for it.
const SIGNS: [(&str, &str); 6] = [
    ("cargo", "Cargo.lock Cargo.toml"),
    ("go", "go.sum go.mod"),
    ("maven", "gradle.lockfile build.gradle build.gradle.kts pom.xml"),
    (
        "npm",
        "package-lock.json npm-shrinkwrap.json yarn.lock pnpm-lock.yaml bun.lock bun.lockb package.json",
    ),
    (
        "pypi",
        "uv.lock poetry.lock pdm.lock pylock.toml Pipfile.lock requirements.txt pyproject.toml setup.py Pipfile",
    ),
    ("rubygems", "Gemfile.lock Gemfile"),
];
/// A project's own registries are named in these.
const REGISTRY_FILES: [&str; 7] = [
    ".npmrc",
    ".yarnrc.yml",
    ".cargo/config.toml",
    "pyproject.toml",
    "uv.toml",
    "requirements.txt",
    "Pipfile",
];
const MAX_REGISTRIES: usize = 10;
/// What lies in these is other people's.
const FOREIGN: [&str; 5] = ["node_modules", "target", "third_party", "vendor", "venv"];
/// Enough for a monorepo's `packages/NAME`.
const DEPTH: usize = 2;

/// What the workspace shows that it needs.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Needs {
    /// By the name of the preset that they call for.
    files: BTreeMap<String, Vec<RelPath>>,
    keys: ProjectGrants,
    #[serde(default)]
    registries: Vec<Destination>,
    /// What is granted already.
    granted: ProjectGrants,
}

/// The result of `init`.
#[derive(Serialize)]
pub struct Proposals {
    pub workspace: HostPath,
    pub presets: Vec<Proposal>,
    /// The hosts of remotes that are reached over SSH, and are not granted yet.
    pub ssh: Vec<Destination>,
    /// Git signs its commits, and that is not granted yet.
    pub sign: bool,
    /// Those that the project names, and that neither the policy nor a preset allows.
    pub registries: Vec<Destination>,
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
    let workspace = match &sandbox {
        Some(sandbox) => sandbox.workspace.clone(),
        None => Client::default_workspace(&cwd()?)?.path,
    };
    // A new sandbox starts with the user-wide layers.
    let layers = session
        .client
        .call(Get { sandbox: sandbox.as_ref().map_or(user_wide().id, |it| it.id) })
        .await?
        .layers;
    let Needs { files, keys, registries, granted } =
        on_node::project_needs(session, workspace.clone(), sandbox).await?;
    let proposal = |(preset, mut files): (String, Vec<_>)| {
        let layer = builtin(&preset)?;
        files.sort();
        let in_policy = layers.iter().any(|one| one.name == layer.name)
            || granted.presets.contains(&layer.name);
        Ok(Proposal { in_policy, name: layer.name.clone(), layer, files })
    };
    let ssh = keys.ssh.into_iter().filter(|to| !granted.ssh.contains(to)).collect();
    let presets: Vec<_> = files.into_iter().map(proposal).collect::<Result<_>>()?;
    let policy = compile(&Vec::from_iter(
        presets
            .iter()
            .filter(|it| !layers.contains(&it.layer))
            .map(|it| it.layer.clone())
            .chain(layers.clone()),
    ))?;
    Ok(Proposals {
        registries: registries.into_iter().filter(|to| !allows(&policy, to)).collect(),
        presets,
        ssh,
        sign: keys.sign && !granted.sign,
        workspace,
        changed: false,
    })
}

pub(crate) async fn needs(
    session: Session<'_>,
    workspace: HostPath,
    sandbox: Option<Sandbox>,
) -> Result<Needs> {
    let mut needs = Needs::default();
    search(&workspace, &workspace, DEPTH, &mut needs.files);
    for name in REGISTRY_FILES {
        let text = read_limited(&workspace.join(name), OFlags::NOFOLLOW | OFlags::NONBLOCK)
            .unwrap_or_default();
        for to in registries_in(&String::from_utf8_lossy(&text)) {
            if !needs.registries.contains(&to) && needs.registries.len() < MAX_REGISTRIES {
                needs.registries.push(to);
            }
        }
    }
    let others = session.client.sandboxes().await?.into_iter().map(|it| it.workspace);
    let programs = sandkeep_keys::Programs::outside(
        others.chain([workspace.clone()]).map(|it| it.to_path_buf()).collect(),
    );
    (needs.keys.ssh, needs.keys.sign) = sandkeep_keys::needs(&programs, &workspace).await;
    if let Some(sandbox) = sandbox {
        let sources = Sources::of(session.client, &sandbox).await?;
        let policy = sources.compile()?;
        needs.registries.retain(|to| !allows(&policy, to));
        let keys = policy.keys();
        let named = sources
            .project
            .filter(|it| it.trusted)
            .map(|it| rules(&it.loaded.layer))
            .transpose()?;
        needs.granted = ProjectGrants {
            presets: named.map(|it| it.presets).unwrap_or_default(),
            ssh: keys.ssh,
            sign: keys.sign,
        };
    }
    Ok(needs)
}

/// Adds to the workspace's `sandkeep.yaml`, and trusts that. Returns the live runs that it concerns.
pub(crate) async fn grant(
    session: Session<'_>,
    sandbox: Sandbox,
    grants: ProjectGrants,
) -> Result<Vec<Enforced>> {
    let (path, project) = (
        sandbox.workspace.join(PROJECT_FILE),
        Sources::of(session.client, &sandbox).await?.project,
    );
    if path.is_symlink() {
        return Err(Error::refused(format!(
            "{PROJECT_FILE} is a link, and writing it would change another file"
        ))
        .hint("replace it with a file, or edit it yourself"));
    }
    if project.is_some() {
        let request = review_project(session, Some(sandbox.clone())).await?;
        let is_harmless = request.was_trusted
            || matches!(&request.wish, Wish::Project { grants, .. } if grants.is_empty());
        if !is_harmless || project.as_ref().is_some_and(|it| it.digest != request.digest) {
            return Err(Error::refused(format!(
                "{PROJECT_FILE} has grants that you have not trusted"
            ))
            .hint("read them with `sandkeep trust`, and then run this again"));
        }
    }
    let text = grants.added_to(project.as_ref().map(|it| &*it.loaded.layer.content))?;
    let mut options = fs::OpenOptions::new();
    options
        .write(true)
        .create(true)
        .truncate(true)
        .custom_flags(OFlags::NOFOLLOW.bits().cast_signed());
    options
        .open(&path)
        .and_then(|mut file| file.write_all(text.as_bytes()))
        .cannot(|| format!("write {}", path.display()))?;
    let request = review_project(session, Some(sandbox)).await?;
    if request.digest != sandkeep_types::Digest::of(text.as_bytes()) {
        return Err(Error::conflict(format!("{PROJECT_FILE} changed as it was written"))
            .hint("read it with `sandkeep trust`"));
    }
    TrustResult::default().grant(session.client, request).await
}

/// Reads only names, and enters no link.
fn search(top: &Path, at: &Path, depth: usize, found: &mut BTreeMap<String, Vec<RelPath>>) {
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

fn allows(policy: &Policy, to: &Destination) -> bool {
    to.host
        .exact()
        .zip(to.port)
        .is_some_and(|(host, port)| policy.connect(host, port, &Requester::Any).is_ok())
}

/// The hosts of the URLs whose key or section speaks of a registry.
fn registries_in(text: &str) -> Vec<Destination> {
    let speaks_of_one = |words: &str| {
        ["registr", "index", "source]"].iter().any(|it| words.to_lowercase().contains(it))
    };
    let (mut section, mut found) = ("", Vec::new());
    for line in text.lines().map(str::trim).filter(|line| !line.starts_with(['#', ';'])) {
        section = if line.starts_with('[') { line } else { section };
        let Some(at) = line.find("https://").or(line.find("http://")) else { continue };
        let url = line[at..].split(['"', '\'', ' ']).next().and_then(|url| url.parse::<Url>().ok());
        let url = url.filter(|_| speaks_of_one(&line[..at]) || speaks_of_one(section));
        found.extend(url.map(|url| Destination { host: url.host.into(), port: Some(url.port) }));
    }
    found
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_urls_that_are_called_registries_are_taken_for_them() {
        let text = "@a:registry=http://127.0.0.1:4873/\r\n; registry=https://old.test\n[project.urls]\nhome = 'https://home.test'\n\
            [[tool.uv.index]]\nurl = \"https://wheels.test/simple\"\n";
        let found = super::registries_in(text).iter().map(ToString::to_string).collect::<Vec<_>>();
        assert_eq!(found, ["127.0.0.1:4873", "wheels.test:443"]);
    }
}
