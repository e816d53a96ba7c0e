//! Copying files between the caller's machine and a workspace, on any node.
//!
//! What is copied in counts as the user's own edit: no step has it, and it is never held.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use sandkeep_protocol::runtime::Sandbox;
use sandkeep_types::{Error, HostPath, IoContext, RelPath, Result, printable, some_of};
use tempfile::TempDir;
use tokio::process::Command;

use crate::archive::{self, Location};
use crate::remote::{self, Relay};
use crate::worker::Work;
use crate::{Observer, Session, snapshots};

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

/// The caller's own links are followed, as `cp` does.
fn own_location(path: &Path) -> Result<Location> {
    let real = crate::paths::resolve(
        &std::path::absolute(path).cannot(|| format!("use {}", path.display()))?,
    );
    let name = real.file_name().unwrap_or_default().as_bytes();
    Ok(Location { path: RelPath::new(name)?, top: HostPath::new(real.parent().unwrap_or(&real))? })
}

fn in_workspace(sandbox: &Sandbox, typed: &Path) -> Result<Location> {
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
    let (is_directory, to) =
        (to.as_os_str().as_bytes().ends_with(b"/"), in_workspace(sandbox, to)?);
    let from = match from {
        Own::Path(path) => Some(own_location(&path).map(|from| (name_of(&path, &from), from))?),
        Own::Archive => None,
    };
    snapshots::checkpoint(session, sandbox, None).await?;
    let Some((name, from)) = from else {
        return receive(session, archive::standard(io::stdin())?, to, None).await;
    };
    send(session, from, name, to, is_directory).await
}

/// With `into`, `to` is a directory even if it does not exist yet.
async fn send(
    session: Session<'_>,
    from: Location,
    name: Option<OsString>,
    to: Location,
    into: bool,
) -> Result<Copied> {
    let source = from.path.under(&from.top);
    if !session.client.is_remote() && to.path.under(&to.top).starts_with(&source) {
        return Err(Error::refused(format!("cannot copy {} into itself", source.display())));
    }
    let (reader, writer) = io::pipe().cannot(|| "create a pipe")?;
    let top = name.clone().filter(|_| !into);
    let packing = in_thread(move || archive::pack(&from, name.as_deref(), writer));
    both(tokio::join!(packing, receive(session, reader, to, top)))
}

/// Unpacks on the session's node.
async fn receive(
    session: Session<'_>,
    archive: impl Into<std::os::fd::OwnedFd>,
    to: Location,
    name: Option<OsString>,
) -> Result<Copied> {
    let archive = File::from(archive.into());
    if !session.client.is_remote() {
        return in_thread(move || archive::unpack(archive, &to, name.as_deref())).await;
    }
    let input: Box<dyn tokio::io::AsyncRead + Unpin> = Box::new(tokio::fs::File::from_std(archive));
    remote::perform(session, Work::Unpack { to, name }, Relay { input, ..Relay::quiet() }).await
}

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
    let top = name.clone().filter(|_| !to.as_os_str().as_bytes().ends_with(b"/"));
    let (to, (reader, writer)) = (own_location(&to)?, io::pipe().cannot(|| "create a pipe")?);
    if !session.client.is_remote()
        && to.path.under(&to.top).starts_with(location.path.under(&location.top))
    {
        return Err(Error::refused(format!("cannot copy {} into itself", from.display())));
    }
    let unpacking = in_thread(move || archive::unpack(reader, &to, top.as_deref()));
    both(tokio::join!(fetch(session, location, name, writer), unpacking))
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
        return in_thread(move || archive::pack(&from, name.as_deref(), archive)).await;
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
        (packed, unpacked) => packed.and_then(|packed| unpacked.map(|_| packed)),
    }
}

/// What fills a new workspace.
pub(crate) struct Source {
    directory: PathBuf,
    _clone: Option<TempDir>,
}

impl Source {
    /// A URL is cloned on this machine, so that it is the caller's credentials that git uses.
    pub async fn fetch(source: &OsStr) -> Result<Self> {
        let (path, shown) = (Path::new(source), printable(source.as_bytes()));
        if path.join(".git").is_file() {
            return Err(Error::refused(format!(
                "{shown} is a linked worktree or a submodule, and a copy would share its repository"
            ))
            .hint("clone it with `--from file://PATH`, or use `sandkeep run --fork NAME` there"));
        } else if path.is_dir() {
            return Ok(Self { directory: path.into(), _clone: None });
        } else if !source.as_bytes().contains(&b':') {
            return Err(Error::not_found(format!("{shown} is not a directory or a git URL"))
                .hint("give a directory of this machine, or what `git clone` takes"));
        }
        let clone =
            TempDir::with_prefix("sandkeep-clone-").cannot(|| "make a directory for the clone")?;
        let mut git = Command::new("git");
        git.args(["clone", "--quiet", "--"])
            .arg(source)
            .arg(clone.path())
            .stdout(io::stderr())
            .kill_on_drop(true);
        match git.status().await.cannot(|| "start git")? {
            end if end.success() => {
                Ok(Self { directory: clone.path().into(), _clone: Some(clone) })
            }
            end => {
                Err(Error::failed(format!("`git clone` failed ({end})"))
                    .hint("its output is above"))
            }
        }
    }

    pub async fn copy_into(&self, session: Session<'_>, workspace: &HostPath) -> Result<()> {
        let to = Location { top: workspace.clone(), path: RelPath::root() };
        let copied = send(session, own_location(&self.directory)?, None, to, true).await?;
        copied.tell_of_skipped(session.observer);
        Ok(())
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
