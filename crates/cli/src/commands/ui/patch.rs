//! The difference between two trees, of which only as much is loaded as is being looked at.

use sandkeep_client::Client;
use sandkeep_operations::changes::{Changed, Fate, FileDiff};
use sandkeep_protocol::review::Ignored;
use sandkeep_protocol::snapshot::Change;
use sandkeep_protocol::{Dir, PathSet, Scope, git_dir_of};
use sandkeep_types::{RelPath, Result, count};
use tokio::sync::watch;

use super::Source;
use super::list::List;
use super::state::News;
use super::text::{Line, PLAIN, line};
use crate::commands::changes::{ignored_label, mark};
use crate::commands::diff::lines;
use crate::output::{BOLD, DIM, RED, YELLOW};

const FILES_AT_ONCE: usize = 1000;
/// So many files and lines are kept loaded beyond those in view.
const AHEAD: usize = 200;
const MAX_BYTES: u64 = 8 << 20;
const MAX_LINES: usize = 20_000;
const MAX_COLUMNS: usize = 2000;

#[derive(Clone, PartialEq)]
pub struct Sides {
    pub trees: [Dir; 2],
    pub scope: Scope,
    /// What git ignores in this tree is folded.
    pub rules: Option<Dir>,
}

/// A file, a whole git directory, or what git ignores in one directory.
#[derive(Clone)]
pub struct File {
    pub path: RelPath,
    pub fate: Fate,
    /// Absent for a git directory.
    pub change: Option<Change>,
    /// What stands for it, if it is ignored.
    pub folded: Option<String>,
}

#[derive(Clone, PartialEq)]
pub enum Part {
    Files { after: Option<RelPath> },
    Text(File),
}

#[derive(Clone, PartialEq)]
pub struct Want(pub Sides, pub Part);

pub enum Loaded {
    /// With the path to go on after, if there are more.
    Files(Vec<File>, Option<RelPath>),
    Text(Vec<Line>),
}

#[derive(Default)]
pub struct Patch {
    /// Absent where there is nothing to compare.
    pub sides: Option<Sides>,
    pub files: List<File>,
    /// The request for the rest of them.
    unlisted: Option<Part>,
    /// Of the files from the one under the cursor to the one before `next`.
    pub lines: Vec<Line>,
    next: usize,
}

impl PartialEq for File {
    fn eq(&self, other: &Self) -> bool {
        self.path == other.path
    }
}

impl File {
    pub fn label(&self) -> Line {
        let ((style, mark), slash) =
            (mark(self.fate), if self.change.is_none() { "/" } else { "" });
        match &self.folded {
            Some(label) => line(DIM, format!("{mark} {label}")),
            None => line(style, format!("{mark} {}{slash}", self.path)),
        }
    }
}

impl Patch {
    pub fn new(sides: Option<Sides>) -> Self {
        let differs = sides.as_ref().is_some_and(|Sides { trees: [old, new], .. }| old != new);
        Self { sides, unlisted: differs.then_some(Part::Files { after: None }), ..Self::default() }
    }

    pub fn is_listed(&self) -> bool {
        self.unlisted.is_none()
    }

    /// Whether `lines` goes to the end of the last file.
    pub fn is_whole(&self) -> bool {
        self.is_listed() && self.next >= self.files.items.len()
    }

    /// Such as `3` or `1000+`.
    pub fn file_count(&self) -> String {
        format!("{}{}", self.files.items.len(), if self.is_listed() { "" } else { "+" })
    }

    /// The text starts at the file under the cursor, or else at the first.
    pub fn move_cursor(&mut self, change: impl FnOnce(&mut List<File>)) {
        let first = self.files.cursor.unwrap_or(0);
        change(&mut self.files);
        if self.files.cursor.unwrap_or(0) != first {
            (self.lines, self.next) = (Vec::new(), self.files.cursor.unwrap_or(0));
        }
    }

    /// What to load next, for a view that reaches down to the line `bottom`.
    pub fn want(&self, bottom: usize) -> Option<Want> {
        let file = self.files.items.get(self.next).filter(|_| self.lines.len() < bottom + AHEAD);
        let is_near_end = self.next + AHEAD >= self.files.items.len();
        let part = file.cloned().map(Part::Text).or(self.unlisted.clone().filter(|_| is_near_end));
        Some(Want(self.sides.clone()?, part?))
    }

    /// It takes only the part that comes next.
    pub fn take(&mut self, Want(sides, part): Want, loaded: Result<Loaded>) {
        let is_next = match &part {
            Part::Text(file) => self.files.items.get(self.next) == Some(file),
            Part::Files { .. } => self.unlisted.as_ref() == Some(&part),
        };
        if !is_next || self.sides.as_ref() != Some(&sides) {
            return;
        }
        match part {
            Part::Text(_) => self.next += 1,
            Part::Files { .. } => self.unlisted = None,
        }
        match loaded {
            Ok(Loaded::Text(lines)) => self.lines.extend(lines),
            Ok(Loaded::Files(files, more)) => {
                self.files.items.extend(files);
                self.unlisted = more.map(|last| Part::Files { after: Some(last) });
            }
            Err(error) => self.lines.push(line(RED, format!("cannot be read: {error}"))),
        }
    }
}

/// Loads what is wanted, and drops it half done when something else is.
pub async fn serve(source: &Source, mut wants: watch::Receiver<Option<Want>>) -> Result<()> {
    loop {
        let want = wants.borrow_and_update().clone();
        let load = async {
            if let Some(want) = want {
                let loaded = match &want {
                    Want(sides, Part::Files { after }) => {
                        files(&source.context.client, sides, after.clone()).await
                    }
                    Want(_, Part::Text(file)) => text(&source.context.client, file).await,
                };
                source.tell(News::Loaded(Box::new(want), loaded)).await;
            }
            std::future::pending().await
        };
        if tokio::select! { changed = wants.changed() => changed, never = load => never }.is_err() {
            return Ok(());
        }
    }
}

async fn files(client: &Client, sides: &Sides, mut after: Option<RelPath>) -> Result<Loaded> {
    let all = client.changes(sides.trees, PathSet::ALL, false).folding(sides.rules);
    let (mut changes, mut files) = (all.within(sides.scope.clone()).after(after.clone()), vec![]);
    while let Some(change) = changes.next().await? {
        let (Changed { path, status: fate }, is_full) =
            (Changed::from(&change), files.len() >= FILES_AT_ONCE);
        match (git_dir_of(&path), files.last_mut()) {
            (Some(git), Some(File { path: last, fate: all, .. })) if git == *last => {
                *all = all.and(fate);
            }
            _ if is_full => {
                // The next part counts those that lie further on.
                let is_passed = |it: &&Ignored| {
                    after.as_ref().is_some_and(|last| it.path.names().lt(last.names()))
                };
                files.extend(changes.ignored.iter().filter(is_passed).map(folded));
                return Ok(Loaded::Files(files, after));
            }
            (Some(path), _) => files.push(File { path, fate, change: None, folded: None }),
            (None, _) => {
                files.push(File { path: path.clone(), fate, change: Some(change), folded: None })
            }
        }
        after = Some(path);
    }
    files.extend(changes.ignored.iter().map(folded));
    Ok(Loaded::Files(files, None))
}

fn folded(group: &Ignored) -> File {
    let (fate, label) = ignored_label(group);
    File { path: group.path.clone(), fate, change: None, folded: Some(label) }
}

async fn text(client: &Client, file: &File) -> Result<Loaded> {
    let body = match &file.change {
        None if file.folded.is_some() => {
            vec![line(YELLOW, "git ignores this; `sandkeep diff --ignored` shows it")]
        }
        None => vec![line(YELLOW, "git's own files are not shown")],
        Some(change) => match FileDiff::read(client, change, MAX_BYTES).await?.patch() {
            None => vec![line(YELLOW, format!("not shown: it is over {} MiB", MAX_BYTES >> 20))],
            Some(patch) => body(&patch),
        },
    };
    let heading = line(BOLD, file.label().text());
    Ok(Loaded::Text([heading].into_iter().chain(body).chain([line(PLAIN, "")]).collect()))
}

/// Without the lines that only name the file, which would fill a small screen.
pub fn body(patch: &[u8]) -> Vec<Line> {
    let is_name = |text: &str| {
        ["diff ", "index ", "--- ", "+++ "].iter().any(|start| text.starts_with(start))
            || text.ends_with("file mode 100644")
    };
    let mut all = lines(patch).filter(|(style, text)| *style != BOLD || !is_name(text));
    let shown = all.by_ref().take(MAX_LINES).map(|(style, text)| {
        match text.char_indices().nth(MAX_COLUMNS) {
            Some((end, _)) => {
                line(style, format!("{} [and {} more bytes]", &text[..end], text.len() - end))
            }
            None => line(style, text),
        }
    });
    let mut shown: Vec<_> = shown.collect();
    if let more @ 1.. = all.count() {
        shown.push(line(YELLOW, format!("cut: `sandkeep diff` has {}", count(more, "more line"))));
    }
    shown
}
