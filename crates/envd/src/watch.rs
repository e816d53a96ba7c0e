//! Watching a directory: as a stream, or by asking for what has happened.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::mem::MaybeUninit;

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use parking_lot::Mutex;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use sandkeep_types::RunId;
use serde::{Deserialize, Serialize};
use tokio::net::unix::pipe::Receiver;
use tokio::sync::mpsc;

use crate::connect::{Code, Empty, Fault, Outcome, only_message, respond};
use crate::entries::{Accounts, Entry};
use crate::files::require_directory;
use crate::{Envd, Shared};

/// The kernel's limit is for all sandboxes of a node together.
const MAX_WATCHERS: usize = 16;
const BACKLOG: usize = 16_384;

#[derive(Default)]
pub struct Watchers {
    /// Those whose events are asked for, by their ids.
    polled: Mutex<HashMap<String, mpsc::Receiver<Outcome<Told>>>>,
    /// Each watcher of either kind has a clone.
    count: Arc<()>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Wanted {
    path: String,
    recursive: bool,
    include_entry: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Named {
    watcher_id: String,
}

#[derive(Serialize)]
pub struct Events {
    events: Vec<Event>,
}

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
enum Told {
    Start {},
    Filesystem(Box<Event>),
    Keepalive {},
}

#[derive(Clone, Serialize)]
struct Event {
    /// Relative to the directory that is watched.
    name: String,
    #[serde(rename = "type")]
    kind: &'static str,
    entry: Option<Entry>,
}

const CREATE: &str = "EVENT_TYPE_CREATE";
const KINDS: [(ReadFlags, &str); 5] = [
    (ReadFlags::CREATE.union(ReadFlags::MOVED_TO), CREATE),
    (ReadFlags::MODIFY, "EVENT_TYPE_WRITE"),
    (ReadFlags::ATTRIB, "EVENT_TYPE_CHMOD"),
    (ReadFlags::DELETE, "EVENT_TYPE_REMOVE"),
    (ReadFlags::MOVED_FROM, "EVENT_TYPE_RENAME"),
];

struct Watcher {
    inotify: Receiver,
    top: PathBuf,
    wanted: Wanted,
    directories: HashMap<i32, PathBuf>,
    _counted: Arc<()>,
}

impl Watchers {
    pub fn is_empty(&self) -> bool {
        self.polled.lock().is_empty()
    }
}

impl Watcher {
    fn start(envd: &Envd, wanted: Wanted) -> Outcome<Self> {
        let top = envd.path(&wanted.path);
        require_directory(&top)?;
        let counted = Arc::clone(&envd.watchers.count);
        if Arc::strong_count(&counted) > MAX_WATCHERS + 1 {
            return Err(Fault::new(
                Code::ResourceExhausted,
                format!("a sandbox can have {MAX_WATCHERS} watchers; stop one"),
            ));
        }
        let made = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)
            .map_err(Into::into)
            .and_then(Receiver::from_owned_fd_unchecked);
        let inotify = made.map_err(|cause| Fault::io("watch", &top, cause))?;
        let mut watcher = Self {
            inotify,
            top: top.clone(),
            wanted,
            directories: HashMap::new(),
            _counted: counted,
        };
        watcher.add(top).map(|_| watcher)
    }

    /// Returns what is in the directories already, if the watch is recursive.
    fn add(&mut self, top: PathBuf) -> Outcome<Vec<PathBuf>> {
        let flags = WatchFlags::CREATE
            | WatchFlags::MODIFY
            | WatchFlags::ATTRIB
            | WatchFlags::DELETE
            | WatchFlags::MOVE
            | WatchFlags::ONLYDIR;
        let (mut pending, mut found) = (vec![top], Vec::new());
        while let Some(directory) = pending.pop() {
            match inotify::add_watch(&self.inotify, &directory, flags) {
                Ok(watch) => drop(self.directories.insert(watch, directory.clone())),
                Err(cause @ rustix::io::Errno::NOSPC) => {
                    return Err(Fault::io("watch", &directory, cause));
                }
                Err(_) => continue,
            }
            for entry in directory
                .read_dir()
                .into_iter()
                .flatten()
                .flatten()
                .take_while(|_| self.wanted.recursive)
            {
                pending.extend(entry.file_type().is_ok_and(|it| it.is_dir()).then(|| entry.path()));
                found.push(entry.path());
            }
        }
        Ok(found)
    }

    fn event(&self, path: &Path, kind: &'static str) -> Told {
        let entry = self.wanted.include_entry.then(|| Accounts::read().entry(path).ok()).flatten();
        let name = path.strip_prefix(&self.top).unwrap_or(path).to_string_lossy().into();
        Told::Filesystem(Box::new(Event { name, kind, entry }))
    }

    async fn next(&mut self) -> Outcome<Vec<Told>> {
        self.inotify.readable().await.map_err(|cause| Fault::io("watch", &self.top, cause))?;
        let (mut buffer, mut seen) = ([MaybeUninit::uninit(); 4096], Vec::new());
        let mut reader = inotify::Reader::new(&self.inotify, &mut buffer);
        // It ends when no event is left.
        let _: std::io::Result<()> = self.inotify.try_io(|| {
            loop {
                let event = reader.next()?;
                let name =
                    event.file_name().map(|name| OsStr::from_bytes(name.to_bytes()).to_owned());
                seen.push((event.wd(), event.events(), name));
            }
        });
        let mut told = Vec::new();
        for (watch, flags, name) in seen {
            if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
                return Err(Fault::new(
                    Code::FailedPrecondition,
                    "events were lost, since too many waited; watch again",
                ));
            }
            let Some(path) = self
                .directories
                .get(&watch)
                .zip(name)
                .map(|(directory, name)| directory.join(name))
            else {
                continue;
            };
            for (_, kind) in KINDS.into_iter().filter(|(meant, _)| flags.intersects(*meant)) {
                told.push(self.event(&path, kind));
                if kind == CREATE && self.wanted.recursive && flags.contains(ReadFlags::ISDIR) {
                    let within = self.add(path.clone())?;
                    told.extend(within.iter().map(|path| self.event(path, CREATE)));
                }
            }
        }
        Ok(told)
    }

    /// Goes on until nobody listens.
    async fn report(mut self, to: mpsc::Sender<Outcome<Told>>) {
        loop {
            let told = tokio::select! { told = self.next() => told, () = to.closed() => return };
            for message in
                told.map_or_else(|fault| vec![Err(fault)], |all| all.into_iter().map(Ok).collect())
            {
                let is_last = message.is_err();
                if to.send(message).await.is_err() || is_last {
                    return;
                }
            }
        }
    }
}

pub async fn stream(State(envd): Shared, body: Body) -> Response {
    let (watcher, (to, events)) = (
        only_message(body).await.and_then(|wanted| Watcher::start(&envd, wanted)),
        mpsc::channel(16),
    );
    let _ = to.try_send(watcher.as_ref().map(|_| Told::Start {}).map_err(Clone::clone));
    if let Ok(watcher) = watcher {
        tokio::spawn(watcher.report(to));
    }
    respond(events, Told::Keepalive {})
}

pub async fn create(State(envd): Shared, Json(wanted): Json<Wanted>) -> Outcome<Json<Named>> {
    let watcher_id =
        RunId::random().map_err(|error| Fault::new(Code::Internal, error))?.to_string();
    let (to, events) = mpsc::channel(BACKLOG);
    tokio::spawn(Watcher::start(&envd, wanted)?.report(to));
    envd.watchers.polled.lock().insert(watcher_id.clone(), events);
    Ok(Json(Named { watcher_id }))
}

fn no_watcher() -> Fault {
    Fault::new(Code::NotFound, "that watcher was not found")
}

pub async fn events(State(envd): Shared, Json(named): Json<Named>) -> Outcome<Json<Events>> {
    let (mut watchers, mut events) = (envd.watchers.polled.lock(), Vec::new());
    let waiting = watchers.get_mut(&named.watcher_id).ok_or_else(no_watcher)?;
    while let Ok(told) = waiting.try_recv() {
        if let Told::Filesystem(event) = told? {
            events.push(*event);
        }
    }
    Ok(Json(Events { events }))
}

pub async fn remove(State(envd): Shared, Json(named): Json<Named>) -> Outcome<Json<Empty>> {
    envd.watchers
        .polled
        .lock()
        .remove(&named.watcher_id)
        .map(|_| Json(Empty {}))
        .ok_or_else(no_watcher)
}
