//! Which arguments take the name of something, and the names that there are.

use std::ffi::OsString;
use std::time::Duration;

use clap::{Arg, Command, CommandFactory, ValueHint};
use clap_complete::{ArgValueCandidates, CompletionCandidate};
use sandkeep_operations::block_on;
use sandkeep_policy::Layer;
use sandkeep_policy_formats::{builtins, rules};
use sandkeep_protocol::policy::Get;
use sandkeep_protocol::runtime::Kin;
use sandkeep_protocol::snapshot::Snapshot;
use sandkeep_types::{Result, printable};

use crate::context::Context;
use crate::output::{age, quoted, word};
use crate::{Cli, Global, definition};

/// The shell is frozen meanwhile.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
enum Names {
    Agents,
    Presets,
    Sandboxes,
    /// The agents that have one.
    Logins,
    Forks,
    Snapshots,
    Runs,
    Layers,
}

impl Names {
    /// For the argument with the id `argument`, of the subcommand called `command`.
    fn taken_by(command: &str, argument: &str) -> &'static [Self] {
        match (command, argument) {
            ("login", "agent") => &[Self::Logins],
            (_, "agent" | "agents") => &[Self::Agents],
            (_, "preset") | ("add", "presets") => &[Self::Presets],
            (_, "name") | ("destroy", "sandboxes") => &[Self::Sandboxes],
            ("apply", "fork") => &[Self::Forks],
            (_, "snapshot" | "step") | ("undo", "since") => &[Self::Snapshots],
            ("diff", "from" | "to") => &[Self::Snapshots, Self::Forks],
            (_, "run" | "runs") => &[Self::Runs],
            ("remove", "presets") => &[Self::Layers],
            (_, "layer") => &[Self::Layers, Self::Presets],
            _ => &[],
        }
    }

    /// It makes no sandbox.
    async fn list(self, global: Global) -> Result<Vec<CompletionCandidate>> {
        let connect = || Context::connect(global.clone());
        let snapshots = async || -> Result<_> {
            let mut context = connect().await?;
            let sandbox = context.existing().await?.id;
            let mut all = context.client.on_any_node().await.snapshots(sandbox).await?;
            all.reverse();
            Ok(all)
        };
        Ok(match self {
            Self::Agents | Self::Logins => sandkeep_supervisor::known_agents()?
                .iter()
                .filter(|agent| matches!(self, Self::Agents) || agent.login.is_some())
                .map(|agent| agent.name.as_str().into())
                .collect(),
            Self::Presets => builtins().iter().map(of_layer).collect(),
            Self::Sandboxes => {
                let all = connect().await?.client.sandboxes().await?.into_iter();
                let live = all.filter(|one| !one.destroyed);
                live.map(|one| candidate(one.name, one.workspace)).collect()
            }
            Self::Forks => {
                let mut context = connect().await?;
                let (own, mut forks) = (context.existing().await?.workspace, Vec::new());
                for one in context.client.sandboxes().await? {
                    let kin = context.client.call(Kin { sandbox: one.id });
                    if !one.destroyed && kin.await?.origins.contains(&own) {
                        forks.push(candidate(one.name, "a fork"));
                    }
                }
                forks
            }
            Self::Snapshots => snapshots().await?.iter().flat_map(of_snapshot).collect(),
            Self::Runs => {
                let all = snapshots().await?.into_iter();
                all.filter_map(|one| Some(candidate(one.run?, age(one.created_at)))).collect()
            }
            Self::Layers => {
                let mut context = connect().await?;
                let sandbox = context.existing().await?.id;
                context.client.call(Get { sandbox }).await?.layers.iter().map(of_layer).collect()
            }
        })
    }

    /// A Tab is no place for an error: the command itself will give it.
    fn list_or_nothing(self, global: &Global) -> Vec<CompletionCandidate> {
        let list = async { tokio::time::timeout(PATIENCE, self.list(global.clone())).await };
        let mut all = block_on(async { list.await.unwrap_or(Ok(Vec::new())) }).unwrap_or_default();
        // Bash puts a candidate on the line unquoted, and a label can be any text.
        all.retain(|one| one.get_value().to_str().is_some_and(|text| quoted(text) == text));
        all
    }
}

/// Of several with one name, the first is offered.
fn candidate(name: impl ToString, about: impl ToString) -> CompletionCandidate {
    let (name, about) = (name.to_string(), printable(about.to_string()));
    CompletionCandidate::new(&name).id(Some(name)).help(Some(about.into()))
}

fn of_layer(layer: &Layer) -> CompletionCandidate {
    candidate(&layer.name, rules(layer).map(|rules| rules.description).unwrap_or_default())
}

fn of_snapshot(snapshot: &Snapshot) -> impl Iterator<Item = CompletionCandidate> + use<> {
    let about = format!("{}, {}", word(&snapshot.kind), age(snapshot.created_at));
    let label = snapshot.label.as_ref().map(|label| candidate(label, snapshot.version));
    label.into_iter().chain([candidate(snapshot.version, about)])
}

/// The command line's definition, with names for the `words` that have been typed.
pub fn attach(words: &[OsString]) -> Command {
    let before = words.split_last().map_or(words, |(_, before)| before);
    let typed = Cli::command().ignore_errors(true).try_get_matches_from(before).unwrap_or_default();
    let global = Global {
        name: typed.try_get_one("name").ok().flatten().cloned(),
        node: typed.try_get_one("node").ok().flatten().cloned(),
        json: false,
    };
    attach_to(definition(), &global, before.iter().any(|word| word == "--"))
}

fn attach_to(command: Command, global: &Global, is_past_dashes: bool) -> Command {
    let name = command.get_name().to_owned();
    let complete = |argument: Arg| match Names::taken_by(&name, argument.get_id().as_str()) {
        _ if is_past_dashes && argument.is_positional() => argument.value_hint(ValueHint::AnyPath),
        [] => argument,
        kinds => {
            let global = global.clone();
            argument.add(ArgValueCandidates::new(move || {
                kinds.iter().flat_map(|kind| kind.list_or_nothing(&global)).collect::<Vec<_>>()
            }))
        }
    };
    command.mut_args(complete).mut_subcommands(|one| attach_to(one, global, is_past_dashes))
}
