//! The `filesystem.Filesystem` service, but for watching.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use axum::Json;
use axum::extract::State;
use serde::{Deserialize, Serialize};

use crate::Shared;
use crate::connect::{Code, Empty, Fault, Outcome, blocking};
use crate::entries::{Accounts, Entry};
use crate::steps::{Action, Step};

const MAX_LISTED: usize = 100_000;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct At {
    path: String,
    depth: u32,
}

#[derive(Deserialize)]
pub struct Move {
    source: String,
    destination: String,
}

#[derive(Serialize)]
pub struct Found {
    entry: Entry,
}

#[derive(Serialize)]
pub struct Listing {
    entries: Vec<Entry>,
}

fn found(path: &Path) -> Outcome<Json<Found>> {
    Accounts::read().entry(path).map(|entry| Json(Found { entry }))
}

pub fn require_directory(path: &Path) -> Outcome<()> {
    match path.metadata().map_err(|cause| Fault::io("find", path, cause))?.is_dir() {
        true => Ok(()),
        false => Err(Fault::new(
            Code::InvalidArgument,
            format!("path is not a directory: {}", path.display()),
        )),
    }
}

pub fn make_parents(path: &Path) -> Outcome<()> {
    let missing = path.parent().filter(|parent| !parent.is_dir());
    missing.map_or(Ok(()), |parent| {
        fs::create_dir_all(parent).map_err(|cause| Fault::io("create", parent, cause))
    })
}

pub async fn stat(State(envd): Shared, Json(at): Json<At>) -> Outcome<Json<Found>> {
    found(&envd.path(&at.path))
}

/// Sorted by name, each directory before what it holds. No link is entered but `path` itself.
pub async fn list(State(envd): Shared, Json(at): Json<At>) -> Outcome<Json<Listing>> {
    blocking(move || {
        let (top, accounts, mut entries) = (envd.path(&at.path), Accounts::read(), Vec::new());
        require_directory(&top)?;
        let within = |directory: &Path, depth: u32| {
            let mut names = Vec::from_iter(
                fs::read_dir(directory)?.flatten().map(|entry| (entry.path(), depth)),
            );
            names.sort_by(|a, b| b.cmp(a));
            std::io::Result::Ok(names)
        };
        let mut pending = within(&top, 1).map_err(|cause| Fault::io("list", &top, cause))?;
        while let Some((path, depth)) = pending.pop() {
            entries.extend(accounts.entry(&path));
            if depth < at.depth && !path.is_symlink() {
                pending.extend(within(&path, depth + 1).unwrap_or_default());
            }
            if entries.len() > MAX_LISTED {
                return Err(Fault::new(
                    Code::InvalidArgument,
                    format!("that has more than {MAX_LISTED} entries; list less deep"),
                ));
            }
        }
        Ok(Json(Listing { entries }))
    })
    .await
}

pub async fn make_directory(State(envd): Shared, Json(at): Json<At>) -> Outcome<Json<Found>> {
    let path = envd.path(&at.path);
    if path.exists() {
        require_directory(&path)?;
        return Err(Fault::new(Code::AlreadyExists, format!("{} exists already", path.display())));
    }
    let make =
        async { fs::create_dir_all(&path).map_err(|cause| Fault::io("create", &path, cause)) };
    Step::around(Action::Change { tool: "mkdir", paths: &[&path] }, make).await?;
    found(&path)
}

pub async fn rename(State(envd): Shared, Json(request): Json<Move>) -> Outcome<Json<Found>> {
    let [from, to] = [request.source, request.destination].map(|path| envd.path(&path));
    from.symlink_metadata().map_err(|cause| Fault::io("move", &from, cause))?;
    let rename = async {
        make_parents(&to)
            .and_then(|()| fs::rename(&from, &to).map_err(|cause| Fault::io("move", &from, cause)))
    };
    Step::around(Action::Change { tool: "move", paths: &[&from, &to] }, rename).await?;
    found(&to)
}

/// What is not there is no error.
pub async fn remove(State(envd): Shared, Json(at): Json<At>) -> Outcome<Json<Empty>> {
    let (path, doomed) = (envd.path(&at.path), envd.path(&at.path));
    let remove = blocking(move || {
        let removed = doomed.symlink_metadata().and_then(|it| {
            if it.is_dir() { fs::remove_dir_all(&doomed) } else { fs::remove_file(&doomed) }
        });
        match removed {
            Err(cause) if cause.kind() != ErrorKind::NotFound => {
                Err(Fault::io("remove", &doomed, cause))
            }
            _ => Ok(Json(Empty {})),
        }
    });
    Step::around(Action::Change { tool: "remove", paths: &[&path] }, remove).await
}
