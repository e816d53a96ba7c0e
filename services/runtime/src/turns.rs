//! A turn for each prompt, and what a rewind must know of it.
//!
//! A prompt is a file in the sandbox's private directory, beside the home that runs see.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use sandkeep_agents::Prompt;
use sandkeep_protocol::review::{DiffFolded, FoldedPage};
use sandkeep_protocol::snapshot::RecordSnapshot;
use sandkeep_protocol::turns::{
    BeginTurn, ChooseConversation, ConversationChosen, FindConversation, FindPutBack, FindRewind,
    FirstPrompt, ListTurns, RewindPoint, Turn, TurnStarted,
};
use sandkeep_protocol::{capped, decode, encode};
use sandkeep_rpc::Link;
use sandkeep_service::make_private_dir;
use sandkeep_timeline::{Action, git_dir_of};
use sandkeep_tree::PathSet;
use sandkeep_types::{ConversationId, Error, IoContext, RelPath, Result, RunId, SandboxId};

use crate::Runtime;
use crate::journals::Frozen;
use crate::locked_sandbox::LockedSandbox;
use crate::timeline::{RestoreRecord, Timeline};
use crate::turn_records::{TurnRecord, no_turns};

impl Runtime {
    fn prompts_of(&self, sandbox: SandboxId) -> PathBuf {
        self.private_dir_of(sandbox).join("prompts")
    }

    pub fn read_prompt(&self, sandbox: SandboxId, turn: u32) -> Option<Prompt> {
        decode(&fs::read(self.prompts_of(sandbox).join(turn.to_string())).ok()?).ok()
    }

    pub async fn begin_turn(self: Arc<Self>, link: Link, call: BeginTurn) -> Result<Vec<RelPath>> {
        let BeginTurn { sandbox, run, agent, prompt } = call;
        let locked = self.enter(&link, sandbox).await?;
        let next = |all: &Timeline| {
            all.run(run)
                .filter(|run| run.finished.is_none())
                .map(|_| all.turns.all.len() as u32 + 1)
        };
        let turn = locked
            .timeline(next)
            .await?
            .ok_or_else(|| Error::not_found(format!("the run {run} is over")))?;
        let conversation = prompt.position.conversation.clone();
        // An agent that one of the run's calls has started gets its prompt from the model.
        let is_nested = |all: &Timeline| {
            all.run(run).is_some_and(|run| {
                run.pieces.is_some()
                    && run.calls.last().is_some_and(|call| call.closing.is_none())
                    && all
                        .conversation_of(run)
                        .is_some_and(|own| Some(own) != conversation.as_ref())
            })
        };
        if locked.timeline(is_nested).await? {
            return Ok(Vec::new());
        }
        let put_back = locked.put_back(run, conversation.as_ref()).await?;
        let path = self.prompts_of(sandbox).join(turn.to_string());
        make_private_dir(&self.prompts_of(sandbox))?;
        fs::write(&path, encode(&prompt)?).cannot(|| format!("write {}", path.display()))?;

        let mut frozen = locked.freeze(run, true).await?;
        let present = locked.scan(false).await?;
        let writes = locked.fold(frozen.as_ref(), &present, false).await?;
        let or_newest = writes.as_ref().is_none_or(|writes| writes.pieces.is_empty());
        let record =
            RecordSnapshot { or_newest, ..locked.checkpoint_of(&present, run, writes.as_ref()) };
        let version = link.call(record).await?.version;
        locked.append(&TurnStarted { run, turn, agent, conversation, version, writes }).await?;
        frozen.iter_mut().for_each(Frozen::commit);
        Ok(put_back)
    }

    pub async fn find_put_back(
        self: Arc<Self>,
        link: Link,
        call: FindPutBack,
    ) -> Result<Vec<RelPath>> {
        let has_any = |all: &Timeline| {
            all.last_heard(call.run, None).is_some_and(|at| all.restores_since(at).next().is_some())
        };
        // Every call asks, and nearly always there is none.
        if !self.timelines.read(&link, call.sandbox, has_any).await? {
            return Ok(Vec::new());
        }
        self.hold(&link, call.sandbox).await?.put_back(call.run, None).await
    }

    pub async fn list_turns(self: Arc<Self>, link: Link, call: ListTurns) -> Result<Vec<Turn>> {
        let page = |all: &Timeline| {
            let rewound = all.turns.rewound();
            let item = |it: &TurnRecord| Turn {
                turn: it.number,
                run: it.run,
                started_at: it.time,
                first_line: None,
                rewound: rewound.contains(&it.number),
            };
            Vec::from_iter(
                all.turns
                    .all
                    .iter()
                    .skip(call.after as usize)
                    .take(ListTurns::PAGE as usize)
                    .map(item),
            )
        };
        let turns = self.timelines.read(&link, call.sandbox, page).await?.into_iter();
        Ok(turns
            .map(|turn| Turn {
                first_line: self.read_prompt(call.sandbox, turn.turn).map(|it| it.first_line()),
                ..turn
            })
            .collect())
    }

    pub async fn find_rewind(self: Arc<Self>, link: Link, call: FindRewind) -> Result<RewindPoint> {
        let find = |all: &Timeline| -> Result<_> {
            let rewound = all.turns.rewound();
            let turn = match call.turn {
                Some(number) if rewound.contains(&number) => {
                    return Err(Error::refused(format!("turn {number} has been rewound already"))
                        .hint("`sandkeep redo` reverses the last rewind"));
                }
                Some(number) => all.turns.get(number)?,
                None => all
                    .turns
                    .all
                    .iter()
                    .rfind(|it| !rewound.contains(&it.number))
                    .ok_or_else(no_turns)?,
            };
            let mut dropped = all.turns.from(turn);
            dropped.retain(|it| !rewound.contains(&it.number));
            let live = all
                .open
                .iter()
                .filter(|open| open.is_alive())
                .filter_map(|open| all.run(open.started.run));
            let unprompted = live
                .clone()
                .filter(|run| run.turns.is_empty())
                .map(|run| (run.id, run.command.clone()));
            Ok(RewindPoint {
                turn: turn.number,
                agent: turn.agent.clone(),
                cwd: turn.cwd.clone(),
                text: String::new(),
                position: Default::default(),
                current: turn.agent.as_ref().and_then(|agent| all.turns.current(agent)),
                live: live
                    .map(|run| run.id)
                    .filter(|run| dropped.iter().any(|it| it.run == *run))
                    .collect(),
                unprompted: unprompted.collect(),
                dropped: dropped.iter().map(|it| it.number).collect(),
            })
        };
        let point = self.look(&link, call.sandbox).await?.timeline(find).await??;
        let Prompt { text, position } =
            self.read_prompt(call.sandbox, point.turn).unwrap_or_default();
        Ok(RewindPoint { text, position, ..point })
    }

    pub async fn first_prompt(
        self: Arc<Self>,
        link: Link,
        call: FirstPrompt,
    ) -> Result<Option<String>> {
        let first = |all: &Timeline| all.run(call.run)?.turns.first().copied();
        let turn = self.timelines.read(&link, call.sandbox, first).await?;
        Ok(turn.and_then(|turn| self.read_prompt(call.sandbox, turn)).map(|prompt| prompt.text))
    }

    pub async fn choose_conversation(
        self: Arc<Self>,
        link: Link,
        call: ChooseConversation,
    ) -> Result<()> {
        self.hold(&link, call.sandbox).await?.append(&call.chosen).await.map(drop)
    }

    pub async fn find_conversation(
        self: Arc<Self>,
        link: Link,
        call: FindConversation,
    ) -> Result<Option<ConversationChosen>> {
        // It first finishes a restore that was cut short.
        let locked = self.look(&link, call.sandbox).await?;
        let chosen = locked.timeline(|all| all.turns.chosen.get(&call.agent).cloned()).await?;
        Ok(chosen.map(|conversation| ConversationChosen { agent: call.agent, conversation }))
    }
}

impl LockedSandbox<'_> {
    /// The files that an undo, redo or restore has changed since the agent last began a turn or a call.
    async fn put_back(
        &self,
        run: RunId,
        conversation: Option<&ConversationId>,
    ) -> Result<Vec<RelPath>> {
        let spans = |all: &Timeline| {
            let conversation = conversation.or_else(|| all.conversation_of(all.run(run)?));
            let is_untold = |RestoreRecord { restore, .. }: &&RestoreRecord| {
                matches!(
                    restore.action,
                    Action::Undo { .. } | Action::Redo { .. } | Action::Restore { .. }
                ) && !all.turns.agrees_with(conversation, restore)
            };
            let since =
                all.last_heard(run, conversation).into_iter().flat_map(|at| all.restores_since(at));
            Vec::from_iter(since.filter(is_untold).map(|one| one.restore.span))
        };
        let mut paths = BTreeSet::new();
        for trees in self.trees(&self.timeline(spans).await?, None).await?.into_iter().flatten() {
            let (scope, rules) = (Default::default(), trees[0]);
            let diff = DiffFolded {
                trees,
                paths: PathSet::ALL,
                after: None,
                contents: false,
                scope,
                rules,
                limit: None,
            };
            // The model can do without the note if the store is damaged.
            let Ok(FoldedPage { page, ignored, .. }) = self.link.call(diff).await else { continue };
            paths.extend(
                page.changes
                    .into_iter()
                    .map(|change| git_dir_of(&change.path).unwrap_or(change.path)),
            );
            paths.extend(ignored.into_iter().map(|group| group.path));
        }
        Ok(capped(paths))
    }
}
