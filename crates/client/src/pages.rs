//! Answers that take several messages.

use sandkeep_protocol::review::{DiffFolded, Ignored};
use sandkeep_protocol::runtime::{self, Log, Sandbox, Step};
use sandkeep_protocol::snapshot::{self, Change, DiffTrees, Read, Side, Snapshot};
use sandkeep_protocol::{Call, Dir, PathSet, Scope};
use sandkeep_types::{Error, RelPath, Result, SandboxId, Version};

use crate::Client;

/// What differs between two trees, fetched a page at a time.
pub struct Changes<'a> {
    client: &'a Client,
    request: Option<DiffTrees>,
    scope: Scope,
    page: std::vec::IntoIter<Change>,
    rules: Option<Dir>,
    /// What has been folded so far.
    pub ignored: Vec<Ignored>,
    limit: Option<u64>,
    /// How many were past the limit.
    pub unlisted: u64,
}

impl Changes<'_> {
    /// Only a step's own.
    #[must_use]
    pub fn within(self, scope: Scope) -> Self {
        Self { scope, ..self }
    }

    /// What git ignores in the tree `rules` is left out, and counted in `ignored`.
    #[must_use]
    pub fn folding(self, rules: Option<Dir>) -> Self {
        Self { rules, ..self }
    }

    /// When folding, the changes after about so many may be only counted.
    #[must_use]
    pub fn limited(self, limit: Option<u64>) -> Self {
        Self { limit, ..self }
    }

    /// Only those that come after `path`, where an earlier listing stopped.
    #[must_use]
    pub fn after(self, path: Option<RelPath>) -> Self {
        Self { request: self.request.map(|request| DiffTrees { after: path, ..request }), ..self }
    }

    pub async fn next(&mut self) -> Result<Option<Change>> {
        loop {
            match self.next_of_all().await? {
                Some(change) if !self.scope.covers(&change.path) => {}
                next => return Ok(next),
            }
        }
    }

    async fn next_of_all(&mut self) -> Result<Option<Change>> {
        if let Some(request) = self.request.take_if(|_| self.page.len() == 0) {
            let page = match (self.rules, request.clone()) {
                (None, request) => self.client.call(request).await?,
                (Some(rules), DiffTrees { trees, paths, after, contents }) => {
                    let folded = self
                        .client
                        .call(DiffFolded {
                            trees,
                            paths,
                            after,
                            contents,
                            scope: self.scope.clone(),
                            rules,
                            limit: self.limit,
                        })
                        .await?;
                    self.ignored.extend(folded.ignored);
                    self.unlisted += folded.unlisted;
                    folded.page
                }
            };
            let after = page.changes.last().map(|change| change.path.clone());
            self.request = page.more.then_some(DiffTrees { after, ..request });
            self.page = page.changes.into_iter();
        }
        Ok(self.page.next())
    }
}

impl Client {
    /// With `contents`, [`Client::content`] needs no further request for a small file.
    pub fn changes(&self, trees: [Dir; 2], paths: PathSet, contents: bool) -> Changes<'_> {
        let request =
            (trees[0] != trees[1]).then_some(DiffTrees { trees, paths, after: None, contents });
        Changes {
            client: self,
            request,
            scope: Scope::default(),
            page: Default::default(),
            rules: None,
            ignored: Vec::new(),
            limit: None,
            unlisted: 0,
        }
    }

    /// A file's bytes or a link's target, whole and in memory.
    pub async fn content(&self, side: &Side) -> Result<Vec<u8>> {
        let (None, Some(digest)) = (&side.content, side.digest) else {
            return Ok(side.content.clone().unwrap_or_default().into_vec());
        };
        let (mut content, mut part, size) = (Vec::new(), 0, side.size);
        while (content.len() as u64) < size {
            content.extend(self.call(Read { digest, size, part }).await?);
            part += 1;
            if part > size {
                return Err(Error::damaged(format!("the content {digest} ends too soon")));
            }
        }
        Ok(content)
    }

    /// On every node, destroyed ones too.
    pub async fn sandboxes(&self) -> Result<Vec<Sandbox>> {
        self.on_any_node()
            .await
            .all(|so_far: &[Sandbox]| runtime::ListSandboxes {
                after: so_far.last().map(|one| one.id),
            })
            .await
    }

    /// Oldest first.
    pub async fn snapshots(&self, sandbox: SandboxId) -> Result<Vec<Snapshot>> {
        let after = |so_far: &[Snapshot]| so_far.last().map_or(Version(0), |one| one.version);
        self.all(|so_far| snapshot::ListSnapshots { sandbox, after: after(so_far) }).await
    }

    /// Oldest first. `run` is a prefix of a run's id.
    pub async fn steps(&self, sandbox: SandboxId, run: Option<String>) -> Result<Vec<Step>> {
        self.all(|so_far| Log {
            sandbox,
            run: run.clone(),
            newest: None,
            skip: so_far.len() as u64,
        })
        .await
    }

    async fn all<T, C: Call<Reply = Vec<T>>>(&self, next: impl Fn(&[T]) -> C) -> Result<Vec<T>> {
        let mut all = Vec::new();
        loop {
            match self.call(next(&all)).await? {
                page if page.is_empty() => return Ok(all),
                page => all.extend(page),
            }
        }
    }
}
