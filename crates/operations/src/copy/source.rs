//! Filling a new workspace from the caller's directory or a git URL.

use std::ffi::OsStr;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};

use sandkeep_protocol::policy::user_wide;
use sandkeep_supervisor::Sources;
use sandkeep_types::{Error, HostPath, IoContext, RelPath, Result, printable, some_of};
use tempfile::TempDir;
use tokio::process::Command;

use super::{check_apart, holder, own_location, own_sandboxes, send};
use crate::Session;
use crate::archive::{self, Location, Target};
use crate::signals::Interrupts;

pub struct Source {
    directory: PathBuf,
    clone: Option<TempDir>,
}

/// A writer that fails once `is_cancelled` is set.
struct Cancellable<W> {
    to: W,
    is_cancelled: Arc<AtomicBool>,
}

impl<W: Write> Write for Cancellable<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self.is_cancelled.load(Ordering::Relaxed) {
            true => Err(io::Error::other("interrupted")),
            false => self.to.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.to.flush()
    }
}

async fn git(command: &mut Command, verb: &str) -> Result<()> {
    match command.stdout(io::stderr()).kill_on_drop(true).status().await.cannot(|| "start git")? {
        end if end.success() => Ok(()),
        end => {
            Err(Error::failed(format!("`git {verb}` failed ({end})")).hint("its output is above"))
        }
    }
}

/// `None` unless it is an HTTP URL with a user or a token in it.
fn without_login(url: &OsStr) -> Option<String> {
    let (scheme, rest) = url.to_str()?.split_once("://")?;
    let at = rest.split('/').next()?.rfind('@')?;
    scheme.to_lowercase().starts_with("http").then(|| format!("{scheme}://{}", &rest[at + 1..]))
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
            return Ok(Self { directory: path.into(), clone: None });
        } else if !source.as_bytes().contains(&b':') {
            return Err(Error::not_found(format!("{shown} is not a directory or a git URL"))
                .hint("give a directory of this machine, or what `git clone` takes"));
        }
        let clone =
            TempDir::with_prefix("sandkeep-clone-").cannot(|| "make a directory for the clone")?;
        let arguments = ["clone", "--quiet", "--origin=origin", "--"];
        git(Command::new("git").args(arguments).arg(source).arg(clone.path()), "clone").await?;
        if let Some(url) = without_login(source) {
            let mut command = Command::new("git");
            command.args(["config", "--file"]).arg(clone.path().join(".git/config"));
            git(command.args(["remote.origin.url", &url]), "config").await?;
        }
        Ok(Self { directory: clone.path().into(), clone: Some(clone) })
    }

    /// What a run may not read in the directory is left out, since no deny follows it to the copy.
    pub async fn copy_into(
        &self,
        session: Session<'_>,
        workspace: &HostPath,
        interrupts: &mut Interrupts,
    ) -> Result<()> {
        let own = own_sandboxes(session.client).await?;
        let from = own_location(&self.directory, &own)?;
        let place = Location { top: workspace.clone(), path: RelPath::root() };
        check_apart(session, &from, &place)?;
        let directory = HostPath::new(from.path.under(&from.top))?;
        let client = session.client;
        let sources = match holder(&own, &directory) {
            Some(own) => Some(Sources::of(&client.on_node(&own.node), own).await?),
            None if self.clone.is_some() => None,
            None => Some(Sources::own(client, user_wide().id, directory.clone()).await?),
        };
        let is_denied = sources.map(|it| it.denies_reading()).transpose()?;
        let ((left_out, denied), is_cancelled) = (mpsc::channel(), Arc::<AtomicBool>::default());
        let mut is_wanted = move |path: &RelPath| {
            let whole = path.under(&directory);
            let is_out = is_denied.as_ref().is_some_and(|is_denied| is_denied(&whole));
            if is_out && whole.symlink_metadata().is_ok() {
                let _ = left_out.send(path.clone());
            }
            !is_out
        };
        let pack = {
            let is_cancelled = Arc::clone(&is_cancelled);
            move |to| archive::pack(&from, None, &mut is_wanted, Cancellable { to, is_cancelled })
        };
        let mut copy = pin!(send(session, pack, Target { place, name: None, keeps_times: true }));
        let copied = tokio::select! {
            copied = &mut copy => copied?,
            _ = interrupts.next() => {
                // The caller removes the workspace, so nothing may be writing to it any more.
                is_cancelled.store(true, Ordering::Relaxed);
                return copy.await.and(Err(Error::failed("interrupted")));
            }
        };
        copied.tell_of_skipped(session.observer);
        if let denied @ [_, ..] = &*Vec::from_iter(denied.try_iter()) {
            let note = format!("left out what the policy lets no run read: {}", some_of(denied));
            session.observer.note(&note);
        }
        Ok(())
    }
}
