//! All that a policy is made of: the sandbox's layers, and the files that this machine adds.

use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;
use sandkeep_client::{Client, home};
use sandkeep_hostview::through_links;
use sandkeep_policy::{Anchor, IpRange, Layer, PathPattern, Policy, Roots};
use sandkeep_policy_formats::{
    Loaded, MAX_FILE_BYTES, MAX_LAYERS_BYTES, PROJECT_FILE, Stack, compile_stack, inherited,
    is_preset_file, load, load_all, load_unnamed,
};
use sandkeep_protocol::policy::{Get, GetTrust, Revision};
use sandkeep_protocol::runtime::{Kin, Relatives, Sandbox};
use sandkeep_types::{Digest, Error, HostPath, IoContext, Result, SandboxId, printable};

const CEILING: &str = "/etc/sandkeep/policy.d";

#[derive(Clone, Debug)]
pub struct Sources {
    pub revision: Revision,
    pub project: Option<Project>,
    pub ceiling: Vec<Layer>,
    /// Denies on files, from the sandboxes that hold this one or that it is a copy of.
    pub inherited: Option<Layer>,
    /// The caller's, for one run.
    pub this_run: Vec<Layer>,
    pub workspace: HostPath,
    pub home: Option<HostPath>,
    /// As in [`Stack`].
    pub hosted: Option<Vec<IpRange>>,
}

/// A workspace's `sandkeep.yaml`.
#[derive(Clone, Debug)]
pub struct Project {
    pub loaded: Loaded,
    /// Of its bytes.
    pub digest: Digest,
    pub trusted: bool,
}

impl Sources {
    pub fn stack(&self) -> Stack {
        let project = |trusted| self.project.as_ref().filter(|file| file.trusted == trusted);
        let [trusted, untrusted] =
            [true, false].map(|t| project(t).map(|p| p.loaded.layer.clone()));
        let applied =
            self.revision.layers.iter().chain(&self.inherited).chain(&self.this_run).cloned();
        Stack {
            layers: applied.chain(trusted).collect(),
            untrusted,
            ceiling: self.ceiling.clone(),
            home: self.home.clone(),
            workspace: Some(self.workspace.clone()),
            hosted: self.hosted.clone(),
        }
    }

    /// The guard reads the sandbox's own layers from the log.
    pub fn stack_for_guard(&self) -> Stack {
        let mut stack = self.stack();
        stack.layers.drain(..self.revision.layers.len());
        stack.home = stack.home.and_then(|home| HostPath::new(home.canonicalize().ok()?).ok());
        stack
    }

    pub fn compile(&self) -> Result<Policy> {
        compile_stack(&self.stack())
    }

    /// Whether a rule denies reading a path, which has no link in it.
    pub fn denies_reading(&self) -> Result<impl Fn(&Path) -> bool + use<>> {
        let (workspace, denies) =
            (self.workspace.clone(), self.compile()?.filesystem().deny_read.clone());
        let home = self.home.as_ref().and_then(|home| home.canonicalize().ok());
        let home = home.unwrap_or("/nonexistent".into());
        let linked = through_links(&denies, Roots { workspace: &workspace, home: &home });
        Ok(move |path: &Path| {
            let roots = Roots { workspace: &workspace, home: &home };
            denies.iter().any(|deny| deny.matches(path, roots))
                || linked.iter().any(|end| path.starts_with(end))
        })
    }

    pub async fn of(client: &Client, sandbox: &Sandbox) -> Result<Self> {
        let own =
            Self::read(client, sandbox.id, sandbox.workspace.clone(), sandbox.owner.is_some());
        let (mut sources, kin) = tokio::try_join!(own, client.call(Kin { sandbox: sandbox.id }))?;
        if !kin.enclosing.is_empty() || !kin.origins.is_empty() {
            sources.inherited = Self::inherit(client, &sources, kin).await?;
        }
        Ok(sources)
    }

    /// A run can make a directory a checkout, and so a sandbox of its own; and a copy has its files
    /// at other paths. Neither may shed a deny.
    async fn inherit(client: &Client, own: &Self, kin: Relatives) -> Result<Option<Layer>> {
        let (mut read, mut write) = (Vec::new(), Vec::new());
        let home = own.home.as_ref().and_then(|home| home.canonicalize().ok());
        let home = home.as_deref().unwrap_or(Path::new("/nonexistent"));
        for outer in kin.enclosing {
            let policy = Self::own(client, outer.id, outer.workspace.clone()).await?.compile()?;
            let (rules, roots) = (policy.filesystem(), Roots { workspace: &outer.workspace, home });
            for (ours, theirs) in [(&mut read, &rules.deny_read), (&mut write, &rules.deny_write)] {
                let reaching =
                    theirs.iter().filter(|deny| deny.could_match_beneath(&own.workspace, roots));
                ours.extend(reaching.map(|deny| deny.pinned(roots)).collect::<Result<Vec<_>>>()?);
            }
        }
        let policy = own.compile()?;
        for workspace in &kin.origins {
            let (rules, roots) = (policy.filesystem(), Roots { workspace, home });
            for (ours, theirs) in [(&mut read, &rules.deny_read), (&mut write, &rules.deny_write)] {
                let outside = theirs.iter().filter(|deny| deny.anchor() != Anchor::Workspace);
                ours.extend(outside.filter_map(|deny| deny.within_workspace(roots)));
                // A copied link may still lead into the original, and not to the copy of its target.
                let copy = Roots { workspace: &own.workspace, home };
                for end in [roots, copy].into_iter().flat_map(|at| through_links(theirs, at)) {
                    let within = end.strip_prefix(workspace).ok();
                    let within = within.filter(|path| !path.as_os_str().is_empty());
                    ours.extend(within.map(PathPattern::literal).transpose()?);
                }
            }
        }
        (read.len() + write.len() > 0).then(|| inherited(&read, &write)).transpose()
    }

    /// Without what it inherits.
    pub async fn own(client: &Client, sandbox: SandboxId, workspace: HostPath) -> Result<Sources> {
        Self::read(client, sandbox, workspace, false).await
    }

    async fn read(
        client: &Client,
        sandbox: SandboxId,
        workspace: HostPath,
        is_hosted: bool,
    ) -> Result<Sources> {
        let mut sources = Sources {
            revision: client.call(Get { sandbox }).await?,
            project: read_project(&workspace, is_hosted)?,
            ceiling: read_ceiling()?,
            inherited: None,
            this_run: Vec::new(),
            home: if is_hosted { Some(workspace.clone()) } else { home() },
            hosted: is_hosted.then(|| client.config()).transpose()?.map(|it| it.hosted.networks),
            workspace,
        };
        if sources.project.is_some() {
            let trusted = sources.trusted_digests(client, sandbox).await?;
            sources
                .project
                .iter_mut()
                .for_each(|file| file.trusted = trusted.contains(&file.digest));
        }
        Ok(sources)
    }

    /// A worktree shares its repository's trust.
    async fn trusted_digests(&self, client: &Client, sandbox: SandboxId) -> Result<Vec<Digest>> {
        let mut all = Vec::from_iter(client.call(GetTrust { sandbox }).await?);
        if self.hosted.is_none()
            && let Some(main) = main_checkout(client, &self.workspace).await?
        {
            all.extend(client.call(GetTrust { sandbox: main.id }).await?);
        }
        Ok(all)
    }

    /// Takes in changes of layers and trust. A live run can write the workspace, so another
    /// `sandkeep.yaml` counts only once the user has trusted it.
    pub async fn refresh(&mut self, client: &Client, sandbox: SandboxId) -> Result<()> {
        let (revision, trusted) =
            tokio::try_join!(client.call(Get { sandbox }), self.trusted_digests(client, sandbox))?;
        self.revision = revision;
        let on_disk = trusted
            .first()
            .and_then(|_| read_project(&self.workspace, self.hosted.is_some()).ok().flatten());
        self.project = on_disk.filter(|new| trusted.contains(&new.digest)).or(self.project.take());
        if let Some(project) = &mut self.project {
            project.trusted = trusted.contains(&project.digest);
        }
        Ok(())
    }
}

/// The sandbox of the repository's main checkout, if `workspace` is a linked worktree.
pub async fn main_checkout(client: &Client, workspace: &HostPath) -> Result<Option<Sandbox>> {
    let Some(path) = sandkeep_hostview::main_checkout(workspace) else { return Ok(None) };
    Ok(client.find_sandbox(&HostPath::new(&path)?).await?.filter(|it| *it.workspace == *path))
}

/// A preset, an OpenShell policy or srt's settings.
pub fn read_preset(path: &Path) -> Result<Loaded> {
    load(path, &read_limited(path, OFlags::empty()).cannot(|| format!("read {}", shown(path)))?)
}

/// Every preset in a directory, or an error.
pub fn read_presets(dir: &Path) -> Result<Vec<Loaded>> {
    let files = read_all(dir, list(dir).cannot(|| format!("list {}", shown(dir)))?)?;
    if files.is_empty() {
        return Err(Error::not_found(format!("{} has no .yaml or .yml file", shown(dir))));
    }
    load_all(&files)
}

/// A hosted sandbox's link could lead to any file of the node's, which an error would quote.
fn read_project(workspace: &Path, is_hosted: bool) -> Result<Option<Project>> {
    let path = workspace.join(PROJECT_FILE);
    // A FIFO of that name must not keep every command waiting.
    let bytes = match read_limited(
        &path,
        if is_hosted { OFlags::NONBLOCK | OFlags::NOFOLLOW } else { OFlags::NONBLOCK },
    ) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(None),
        read => read.cannot(|| format!("read {}", shown(&path)))?,
    };
    let loaded = load_unnamed(&path, &bytes)?;
    Ok(Some(Project { loaded, digest: Digest::of(&bytes), trusted: false }))
}

/// A ceiling that cannot be read stops everything, since it may forbid anything.
pub fn read_ceiling() -> Result<Vec<Layer>> {
    let paths = match list(CEILING.as_ref()) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        listed => listed.cannot(|| format!("list {CEILING}"))?,
    };
    let files = read_all(CEILING.as_ref(), paths)?.into_iter();
    files.map(|(path, bytes)| Ok(load_unnamed(path, &bytes)?.layer)).collect()
}

pub(crate) fn list(dir: &Path) -> std::io::Result<Vec<PathBuf>> {
    let paths = fs::read_dir(dir)?.map(|entry| Ok(entry?.path()));
    let mut paths = paths.collect::<std::io::Result<Vec<_>>>()?;
    paths.retain(|path| is_preset_file(path) && !path.is_dir());
    paths.sort();
    Ok(paths)
}

fn read_all(dir: &Path, paths: Vec<PathBuf>) -> Result<Vec<(PathBuf, Vec<u8>)>> {
    let (mut files, mut size) = (Vec::new(), 0);
    for path in paths {
        let bytes =
            read_limited(&path, OFlags::NONBLOCK).cannot(|| format!("read {}", shown(&path)))?;
        size += bytes.len();
        if size > MAX_LAYERS_BYTES {
            let (dir, limit) = (shown(dir), MAX_LAYERS_BYTES >> 10);
            return Err(Error::refused(format!(
                "the presets in {dir} pass the limit of {limit} KiB"
            )));
        }
        files.push((path, bytes));
    }
    Ok(files)
}

pub fn read_limited(path: &Path, flags: OFlags) -> std::io::Result<Vec<u8>> {
    let file = File::options().read(true).custom_flags(flags.bits().cast_signed()).open(path)?;
    let mut bytes = Vec::new();
    file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn shown(path: &Path) -> String {
    printable(path.as_os_str().as_encoded_bytes())
}
