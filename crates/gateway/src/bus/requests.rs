//! The requests that a user may make of the services, and what is checked in each.
//!
//! Each is decoded, checked and encoded again with the user as its caller. One that is not listed here is refused.

use std::collections::HashSet;

use parking_lot::Mutex;
use sandkeep_bus::{Bytes, ProgressSink, Subject};
use sandkeep_operations::signals::Interrupts;
use sandkeep_operations::{hosted, runs};
use sandkeep_protocol::event::About;
use sandkeep_protocol::policy::user_wide;
use sandkeep_protocol::snapshot::DiffPage;
use sandkeep_protocol::streams::{Notice, Peer};
use sandkeep_protocol::users::account;
use sandkeep_protocol::{
    Call, Cause, Dir, Traced, container, decode, encode, guard, node, policy, review, runs as run,
    runtime, snapshot, streams, turns,
};
use sandkeep_types::{Digest, Error, Result, RunId, SandboxId};

use crate::user::User;

/// When a connection has been shown more files than this, it must list them again to read one.
const MAX_SHOWN: usize = 200_000;

/// One connection of a user's.
pub struct Channel {
    pub user: User,
    /// The store is shared, so a digest opens something only once an answer about their own has had it.
    trees: Mutex<HashSet<Digest>>,
    files: Mutex<HashSet<Digest>>,
    runs: Mutex<HashSet<RunId>>,
}

fn not_offered(what: &str) -> Error {
    Error::refused(format!("a gateway's user cannot {what}"))
}

fn not_shown() -> Error {
    Error::not_found("that is in none of your snapshots")
        .hint("if the connection was lost meanwhile, try again")
}

impl Channel {
    pub fn new(user: User) -> Self {
        Self { user, trees: Mutex::default(), files: Mutex::default(), runs: Mutex::default() }
    }

    async fn own(&self, sandbox: SandboxId) -> Result<About> {
        Ok(hosted::find_by_id(&self.user.client, sandbox).await?.about())
    }

    /// The layers that new sandboxes start with are each user's own.
    async fn own_or_defaults(&self, sandbox: SandboxId) -> Result<About> {
        if sandbox == user_wide().id {
            Ok(account(&self.user.token.user))
        } else {
            self.own(sandbox).await
        }
    }

    async fn own_run(&self, id: RunId) -> Result<()> {
        if !self.runs.lock().contains(&id) {
            runs::named(&self.user.client, &id.to_string()).await?;
            self.runs.lock().insert(id);
        }
        Ok(())
    }

    fn show(&self, trees: impl IntoIterator<Item = Dir>) {
        self.trees.lock().extend(trees.into_iter().map(|tree| tree.listing));
    }

    fn show_files(&self, page: &DiffPage) {
        let mut files = self.files.lock();
        if files.len() > MAX_SHOWN {
            files.clear();
        }
        files.extend(
            page.changes
                .iter()
                .flat_map(|one| one.old.iter().chain(&one.new))
                .filter_map(|side| side.digest),
        );
    }

    fn were_shown<'a>(&self, trees: impl IntoIterator<Item = &'a Dir>) -> Result<()> {
        let shown = self.trees.lock();
        trees
            .into_iter()
            .all(|tree| shown.contains(&tree.listing))
            .then_some(())
            .ok_or_else(not_shown)
    }

    pub async fn pass_on(
        &self,
        subject: &Subject,
        payload: &[u8],
        progress: ProgressSink,
    ) -> Result<Bytes> {
        let words = Vec::from_iter(subject.as_str().split('.'));
        let ["sandkeep", "v1", "rpc", service, .., operation] = words[..] else {
            return Err(not_offered("make that request"));
        };
        let (user, link) = (&self.user, self.user.client.link());
        let trace = decode::<Cause>(payload).ok().and_then(|cause| cause.trace);
        let cause = &Cause { trace, caller: Some(user.token.user.clone()) };

        /// `reads` or `writes`, the types, what is checked in the request, and what is done with the reply.
        macro_rules! allow {
            ($access:ident [$($type:ty),*] |$call:ident| $check:block $(|$reply:ident| $after:block)?) => {
                allow!(@each $access [$($type),*] $call $check [$($reply $after)?])
            };
            (@each $access:ident [$($type:ty),*] $call:ident $check:block $rest:tt) => {
                $(if operation == <$type>::NAME && service == <$type>::SERVICE.to_string() {
                    return allow!(@one $access $type, $call $check $rest);
                })*
            };
            (@one $access:ident $type:ty, $call:ident $check:block [$($reply:ident $after:block)?]) => {
                Box::pin(async {
                    let is_write = stringify!($access) == "writes";
                    let _turn = if is_write { Some((user.require_write()?, user.turn().await)) } else { None };
                    let $call = &mut decode::<$type>(payload)?;
                    $check
                    let request = encode(&Traced { request: &*$call, cause })?;
                    let bytes = link.bus().request(subject, request.into(), Some(progress)).await?;
                    $(let mut result = decode::<Result<<$type as Call>::Reply>>(&bytes)?;
                    if let Ok($reply) = &mut result $after
                    let bytes = Bytes::from(encode(&result)?);)?
                    Ok(bytes)
                })
                .await
            };
        }

        // The services keep these to the caller's own.
        allow!(reads [runtime::Named, runtime::ListSandboxes, run::FindRuns, guard::Approvals, streams::ReadStream, streams::WriteStream] |call| {});
        allow!(writes [node::MakeWorkspaceDir, guard::Settle] |call| {});
        // It must not wait for its turn behind the very requests that it keeps the directory for.
        allow!(
            reads[node::RenewWorkspaceDir] | call | {
                user.require_write()?;
            }
        );
        // With mounts, the answer would tell which paths the node has.
        allow!(
            reads[node::AskForRoom] | call | {
                call.demand.container.iter_mut().for_each(|container| container.mounts.clear());
            }
        );
        allow!(
            reads[node::Health] | call | {} | status | {
                status.roots.clear();
            }
        );
        allow!(
            writes[runtime::Create] | call | {
                if call.container.is_some() {
                    return Err(not_offered("define a container"));
                }
            }
        );

        allow!(reads [container::Describe, turns::ListTurns, turns::FindRewind, turns::FirstPrompt, run::AwaitRun, run::ReadOutput, policy::GetTrust] |call| { self.own(call.sandbox).await?; });
        allow!(
            reads[runtime::Kin]
                | call
                | {
                    self.own(call.sandbox).await?;
                }
                | kin
                | {
                    kin.enclosing.clear();
                }
        );
        allow!(
            reads[runtime::Log]
                | call
                | {
                    self.own(call.sandbox).await?;
                }
                | steps
                | {
                    self.show(
                        steps
                            .iter()
                            .flat_map(|step| step.trees.into_iter().flatten().chain(step.rules)),
                    );
                }
        );
        allow!(
            reads[runtime::Compare]
                | call
                | {
                    self.own(call.sandbox).await?;
                }
                | compared
                | {
                    self.show(
                        compared.iter().flat_map(|it| it.trees.into_iter().chain([it.rules])),
                    );
                }
        );
        allow!(
            reads[snapshot::ListSnapshots]
                | call
                | {
                    self.own(call.sandbox).await?;
                }
                | all
                | {
                    self.show(all.iter().map(|one| one.tree));
                }
        );
        allow!(
            reads[snapshot::Find]
                | call
                | {
                    self.own(call.sandbox).await?;
                }
                | manifest
                | {
                    self.show([manifest.snapshot.tree]);
                }
        );
        allow!(
            reads[snapshot::CompareRepositories] | call | {
                self.were_shown(&call.trees)?;
            }
        );
        allow!(
            reads[review::ReviewTrees] | call | {
                self.were_shown(call.trees.iter().chain([&call.rules]))?;
            }
        );
        allow!(
            reads[snapshot::DiffTrees]
                | call
                | {
                    self.were_shown(&call.trees)?;
                }
                | page
                | {
                    self.show_files(page);
                }
        );
        allow!(
            reads[review::DiffFolded]
                | call
                | {
                    self.were_shown(call.trees.iter().chain([&call.rules]))?;
                }
                | folded
                | {
                    self.show_files(&folded.page);
                }
        );
        allow!(
            reads[snapshot::Read] | call | {
                self.files.lock().get(&call.digest).ok_or_else(not_shown)?;
            }
        );

        allow!(writes [runtime::Destroy, runtime::Enforce, runtime::DeleteSnapshot, node::PushSnapshot, run::StopRun] |call| { self.own(call.sandbox).await?; });
        allow!(writes [runtime::TakeSnapshot, runtime::TakeCheckpoint] |call| {
            self.own(call.sandbox).await?;
            call.roots.clear();
        });
        allow!(writes [runtime::Undo, runtime::Redo, runtime::RestoreSnapshot, runtime::Accept] |call| { self.own(call.sandbox).await?; } |restored| { self.show(restored.trees); });
        allow!(
            writes[runtime::Apply]
                | call
                | {
                    self.own(call.fork).await?;
                }
                | restored
                | {
                    self.show(restored.trees);
                }
        );
        allow!(
            writes[runtime::Fork]
                | call
                | {
                    self.own(call.sandbox).await?;
                    if call.workspace.is_some() {
                        return Err(not_offered("name a directory of the node's")
                            .hint("leave out --workspace"));
                    }
                    (call.tree, call.trusted, call.roots) = (None, None, Vec::new());
                }
                | restored
                | {
                    self.show(restored.trees);
                }
        );

        allow!(
            reads[policy::Get] | call | {
                call.sandbox = self.own_or_defaults(call.sandbox).await?.id;
            }
        );
        allow!(
            writes[policy::ChangeLayers] | call | {
                call.sandbox = self.own_or_defaults(call.sandbox.id).await?;
            }
        );

        allow!(
            reads[run::ListPorts] | call | {
                self.own_run(call.run).await?;
            }
        );
        allow!(reads [run::AttachRun, run::SendKeys, run::Resize, runtime::PublishPort] |call| {
            user.require_write()?;
            self.own_run(call.run).await?;
        });
        allow!(
            reads[streams::OpenStream] | call | {
                match &mut call.peer {
                    Peer::Worker { reads_only, .. } => *reads_only = user.token.read_only,
                    Peer::Port { run, .. } => user.require_write().and(self.own_run(*run).await)?,
                    Peer::Hosted { .. } => return Err(not_offered("open that stream")),
                }
            }
        );
        // A supervisor that is stopped would not watch its run's limits.
        allow!(
            reads[streams::NotifyStream]
                | call
                | {
                    if matches!(call.notice, Notice::Signal(number) if Interrupts::ALL.iter().all(|it| it.as_raw() != number))
                    {
                        return Err(not_offered("send that signal"));
                    }
                }
        );

        Err(match operation {
            runtime::Locate::NAME => Error::usage("through a gateway, a command must name its sandbox")
                .hint("`-n NAME` picks one of `sandkeep list`, and `sandkeep create NAME --from .` makes one"),
            _ => not_offered("do that").hint("it is for the node's operator, or would use the node's own files"),
        })
    }
}
