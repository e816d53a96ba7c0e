//! What a supervisor tells the user, when its run has ended.

use std::io::{IsTerminal, stdin};

use sandkeep_agents::Invocation;
use sandkeep_operations::launch::{Purpose, RunRequest};
use sandkeep_protocol::runtime::Finished;
use sandkeep_supervisor::Report;
use sandkeep_types::{count, some_of};

use super::changes;
use super::policy::denials;
use crate::context::Addressee;
use crate::output::{explain, quoted, say};

pub fn tell(RunRequest { job, purpose, is_named }: &RunRequest, report: &Report) {
    let (sandbox, purpose) = (&job.sandbox, *purpose);
    let context = &Addressee { name: is_named.then(|| sandbox.name.clone()), node: None };
    report.end.explanation().iter().for_each(explain);
    let Ok(Finished {
        event,
        moved_aside,
        denied,
        denied_tools,
        not_covered,
        superseded,
        review,
        turns,
    }) = &report.finished
    else {
        return say(format!(
            "the command ended with status {}. {} has the workspace from before it; what it \
             wrote to protected paths is still in place",
            report.end.exit_code(),
            report.started.version
        ));
    };
    if let [first, rest @ ..] = &*event.set_aside {
        let path = if rest.is_empty() { quoted(first) } else { "PATH".into() };
        say(format!(
            "set aside {}, which your own tools would run; {} brings it in",
            some_of(&event.set_aside),
            context.suggest(format!("accept {path}"))
        ));
    }
    for (path, run) in superseded {
        let accept = context.suggest(format!("accept --run {run} {}", quoted(path)));
        say(format!("an earlier run's {path} was waiting too; {accept} takes that one"));
    }
    moved_aside.iter().for_each(|path| say(format!("renamed what a run may not create to {path}")));
    if !not_covered.is_empty() {
        say(format!(
            "no snapshot could hold {}, so an undo leaves that as it is; {} says why",
            some_of(not_covered),
            context.suggest("status")
        ));
    }
    if event.damaged {
        say(format!(
            "the checkpoint from before this run is damaged, so it cannot be undone; {} says more",
            context.suggest("snapshot verify")
        ));
    }
    if !job.set_up && !event.damaged {
        changes::concerns(review).for_each(|line| say(format!("worth a look, {line}")));
    }
    let own = event.files.saturating_sub(review.ignored_files);
    let places = Vec::from_iter(
        review
            .ignored
            .iter()
            .map(|it| format!("{}{}", it.path, if it.is_directory { "/" } else { "" })),
    );
    let ignored = (review.ignored_files > 0)
        .then(|| format!("{} ({})", count(review.ignored_files, "ignored file"), some_of(&places)));
    let files = (own > 0).then(|| count(own, "file")).into_iter().chain(ignored);
    let repository = (event.git_files > 0).then(|| "the git repository".to_owned());
    let places = event.container.iter().map(changes::place);
    let changed: Vec<_> = files.chain(repository).chain(places).collect();
    let changed = match changed.split_last() {
        Some((last, rest @ [_, ..])) => Some(format!("{} and {last}", rest.join(", "))),
        only => only.map(|(only, _)| only.clone()),
    };
    let see = context.suggest(if event.files == 0 { "log" } else { "diff" });
    match (changed, (purpose == Purpose::NewFork).then_some(&sandbox.name)) {
        (None, None) => {}
        _ if job.set_up || event.damaged => {}
        (None, Some(fork)) => say(format!("the fork {fork} is in {}", sandbox.workspace)),
        (Some(changed), Some(fork)) => say(format!(
            "changed {changed} in the fork {fork}; {} to see, `sandkeep apply {fork}` to merge",
            if event.files == 0 { see } else { format!("`sandkeep diff {fork}`") }
        )),
        (Some(changed), None) if purpose == Purpose::PlanStep => say(format!("changed {changed}")),
        (Some(changed), None) if job.service && event.attributed => say(format!(
            "changed {changed}; {} to see, {} to revert",
            context.suggest("log"),
            context.suggest(format!("undo --run {}", event.run))
        )),
        (Some(changed), None) if job.service => {
            say(format!("{changed} changed meanwhile; {} to see", context.suggest("log")));
        }
        (Some(changed), None) if *turns > 1 => say(format!(
            "changed {changed}; {see} to see, {} to revert all {turns} prompts, {} only the last",
            context.suggest("undo"),
            context.suggest("undo --turn")
        )),
        (Some(changed), None) => {
            say(format!("changed {changed}; {see} to see, {} to revert", context.suggest("undo")));
        }
    }
    // The command that the agent has just suggested would not find its conversation outside.
    if let Some(Invocation { agent, .. }) =
        job.agent().filter(|_| stdin().is_terminal() && report.end.exit_code() == 0)
        && let Some(resume) = &agent.resume
    {
        let (command, agent) =
            (context.suggest(format!("run -- {} {resume}", agent.program())), &agent.name);
        say(format!(
            "{agent} keeps its conversations in this sandbox; {command} resumes the newest"
        ));
    }
    denials::tell(context, denied, denied_tools);
}
