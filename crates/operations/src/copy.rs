//! Copying files between the caller's machine and a workspace, on any node.
//!
//! What is copied in counts as the user's own edit: no step has it, and it is never held.

mod source;

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, PipeWriter};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use sandkeep_client::Client;
use sandkeep_protocol::runtime::Sandbox;
use sandkeep_types::{Error, HostPath, IoContext, RelPath, Result, count, printable, some_of};

use crate::archive::{self, Location, Target};
use crate::paths::{cwd, resolve};
use crate::remote::{self, Relay};
use crate::worker::Work;
use crate::{Observer, Session, snapshots};

pub(crate) use self::source::Source;
pub use crate::archive::Copied;

/// The caller's side of a copy.
pub enum Own {
    Path(PathBuf),
    /// A tar archive on stdin or stdout.
    Archive,
}

/// The name that `path` gets in a directory. `None` if it ends in `.`, for only what it holds.
fn name_of(typed: &Path, location: &Location) -> Option<OsString> {
    let text = typed.as_os_str().as_bytes();
    let is_contents =
        matches!(text.rsplit(|byte| *byte == b'/').find(|it| !it.is_empty()), None | Some(b"."));
    let name = typed.file_name().unwrap_or(OsStr::from_bytes(location.path.name()));
    (!is_contents && !name.is_empty()).then(|| name.into())
}

/// A run may have made a link in the caller's project too. So links are followed only up to the workspace
/// of one of `own`, a git checkout, or the workspace that the current directory would have.
fn own_location(path: &Path, own: &[Sandbox]) -> Result<Location> {
    let whole = std::path::absolute(path).cannot(|| format!("use {}", path.display()))?;
    let here = Client::default_workspace(&cwd()?)?.path;
    let in_project = |ancestor: &Path| {
        let real = resolve(ancestor);
        let checkout = Client::default_workspace(ancestor).ok().map(|it| it.path);
        let checkout = checkout.filter(|top| *top == here || top.join(".git").exists());
        let top = checkout.or_else(|| Some(holder(own, &real)?.workspace.clone()))?;
        let inner = RelPath::within(&real, &top)?;
        let path =
            inner.resolve(whole.strip_prefix(ancestor).ok()?.as_os_str().as_bytes(), &top)?;
        (!path.is_root()).then_some(Location { top, path })
    };
    let outermost_first = Vec::from_iter(whole.ancestors()).into_iter().rev();
    outermost_first.filter_map(in_project).next().map_or_else(|| anywhere(&resolve(&whole)), Ok)
}

fn anywhere(real: &Path) -> Result<Location> {
    let top = HostPath::new("/")?;
    Ok(Location { path: RelPath::within(real, &top).unwrap_or_default(), top })
}

fn in_workspace(sandbox: &Sandbox, typed: &Path) -> Result<Location> {
    let typed = crate::paths::on_node(sandbox, typed);
    let (top, text) = (sandbox.workspace.clone(), typed.as_os_str().as_bytes());
    let path = RelPath::root().resolve(text, &top).ok_or_else(|| {
        Error::usage(format!("{} is outside the workspace of {}", printable(text), sandbox.name))
            .hint(format!("give a path within {top}, or one relative to it"))
    })?;
    Ok(Location { top, path })
}

/// A checkpoint first keeps what this overwrites.
pub async fn upload(
    session: Session<'_>,
    from: Own,
    sandbox: &Sandbox,
    to: &Path,
) -> Result<Copied> {
    let (is_directory, place) = (ends_in_slash(to), in_workspace(sandbox, to)?);
    let Own::Path(typed) = from else {
        let target = Target { place, name: None, keeps_times: false };
        let copy = receive(session, archive::standard(io::stdin())?, target);
        return after_checkpoints(session, &[sandbox], copy).await;
    };
    let from = own_location(&typed, &own_sandboxes(session.client).await?)?;
    let name = name_of(&typed, &from);
    check_apart(session, &from, &place)?;
    let target = Target { place, name: name.clone().filter(|_| !is_directory), keeps_times: false };
    let pack = move |to| archive::pack(&from, name.as_deref(), &mut |_| true, to);
    after_checkpoints(session, &[sandbox], send(session, pack, target)).await
}

fn ends_in_slash(path: &Path) -> bool {
    path.as_os_str().as_bytes().ends_with(b"/")
}

fn check_apart(session: Session<'_>, from: &Location, to: &Location) -> Result<()> {
    let is_within = to.path.under(&to.top).starts_with(from.path.under(&from.top));
    match is_within && !session.client.is_remote() {
        true => Err(Error::refused(format!("cannot copy {} into itself", from.shown()))),
        false => Ok(()),
    }
}

async fn after_checkpoints(
    session: Session<'_>,
    sandboxes: &[&Sandbox],
    copy: impl Future<Output = Result<Copied>>,
) -> Result<Copied> {
    let mut taken = Vec::new();
    for sandbox in sandboxes {
        let session = Session { client: &session.client.on_node(&sandbox.node), ..session };
        let version = snapshots::checkpoint(session, sandbox, None).await?.version;
        taken.push(format!("the snapshot {version} of {}", sandbox.name));
    }
    let copied = copy.await?;
    if copied.replaced > 0 && !taken.is_empty() {
        let files = count(copied.replaced, "file");
        session
            .observer
            .note(&format!("replaced {files}; {} is from before that", some_of(&taken)));
    }
    Ok(copied)
}

async fn send(
    session: Session<'_>,
    pack: impl FnOnce(PipeWriter) -> Result<Copied> + Send + 'static,
    target: Target,
) -> Result<Copied> {
    let (reader, writer) = io::pipe().cannot(|| "create a pipe")?;
    both(tokio::join!(in_thread(move || pack(writer)), receive(session, reader, target)))
}

/// Unpacks on the session's node.
async fn receive(
    session: Session<'_>,
    archive: impl Into<std::os::fd::OwnedFd>,
    target: Target,
) -> Result<Copied> {
    let archive = File::from(archive.into());
    if !session.client.is_remote() {
        return in_thread(move || archive::unpack(archive, &target, None)).await;
    }
    let input: Box<dyn tokio::io::AsyncRead + Unpin> = Box::new(tokio::fs::File::from_std(archive));
    remote::perform(session, Work::Unpack(target), Relay { input, ..Relay::quiet() }).await
}

/// If `to` is in a sandbox of this machine, a checkpoint first keeps what this overwrites.
pub async fn download(
    session: Session<'_>,
    sandbox: &Sandbox,
    from: &Path,
    to: Own,
) -> Result<Copied> {
    let location = in_workspace(sandbox, from)?;
    let name = name_of(from, &location);
    let Own::Path(to) = to else {
        return fetch(session, location, name, archive::standard(io::stdout())?).await;
    };
    let own = own_sandboxes(session.client).await?;
    let place = own_location(&to, &own)?;
    check_apart(session, &location, &place)?;
    let mut landing = place.path.under(&place.top);
    landing.extend(name.as_ref().filter(|_| landing.is_dir()));
    let beneath =
        own.iter().filter(|it| it.workspace.starts_with(&landing) && *it.workspace != landing);
    let touched = Vec::from_iter(holder(&own, &landing).into_iter().chain(beneath));
    let target =
        Target { place, name: name.clone().filter(|_| !ends_in_slash(&to)), keeps_times: false };
    let copy = async {
        let (reader, writer) = io::pipe().cannot(|| "create a pipe")?;
        let unpacking = in_thread(move || archive::unpack(reader, &target, None));
        both(tokio::join!(fetch(session, location, name, writer), unpacking))
    };
    after_checkpoints(session, &touched, copy).await
}

/// Those on this machine.
async fn own_sandboxes(client: &Client) -> Result<Vec<Sandbox>> {
    let (mut all, here) = (client.sandboxes().await?, &client.environment().node);
    all.retain(|it| {
        !it.destroyed && (!client.is_clustered() || it.node == *here) && it.workspace.is_dir()
    });
    Ok(all)
}

/// The innermost one that has `path`.
fn holder<'a>(sandboxes: &'a [Sandbox], path: &Path) -> Option<&'a Sandbox> {
    let holders = sandboxes.iter().filter(|it| path.starts_with(&it.workspace));
    holders.max_by_key(|it| it.workspace.as_bytes().len())
}

/// Packs on the session's node.
async fn fetch(
    session: Session<'_>,
    from: Location,
    name: Option<OsString>,
    archive: impl Into<std::os::fd::OwnedFd>,
) -> Result<Copied> {
    let archive = File::from(archive.into());
    if !session.client.is_remote() {
        return in_thread(move || archive::pack(&from, name.as_deref(), &mut |_| true, archive))
            .await;
    }
    let output = Box::new(tokio::fs::File::from_std(archive));
    remote::perform(session, Work::Pack { from, name }, Relay { output, ..Relay::quiet() }).await
}

async fn in_thread(work: impl FnOnce() -> Result<Copied> + Send + 'static) -> Result<Copied> {
    tokio::task::spawn_blocking(work).await.cannot(|| "copy")?
}

/// When one side fails, the other sees only that its pipe has closed.
fn both((packed, unpacked): (Result<Copied>, Result<Copied>)) -> Result<Copied> {
    let closed = io::Error::from(rustix::io::Errno::PIPE).to_string();
    match (packed, unpacked) {
        (Err(error), Err(cause)) if error.message.ends_with(&closed) => Err(cause),
        (packed, unpacked) => {
            packed.and_then(|packed| unpacked.map(|it| Copied { replaced: it.replaced, ..packed }))
        }
    }
}

impl Copied {
    pub fn tell_of_skipped(&self, observer: &dyn Observer) {
        if !self.skipped.is_empty() {
            observer.note(&format!(
                "left out what is no file, directory or link: {}",
                some_of(&self.skipped)
            ));
        }
    }
}
