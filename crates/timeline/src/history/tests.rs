use sandkeep_tree::{Discard, PathSet, write_dir};
use sandkeep_types::RestoreId;

use super::*;
use crate::CallSpan;

pub(super) fn span(from: u64, to: u64) -> Span {
    Span { from: Version(from), to: Version(to) }
}

pub(super) fn run(from: u64, to: u64) -> Run {
    let id = RunId(from.to_be_bytes());
    Run {
        id,
        span: span(from, to),
        service: false,
        idle: false,
        turns: Vec::new(),
        calls: vec![],
        pieces: None,
    }
}

pub(super) fn restore(from: u64, action: Action) -> PastRestore {
    PastRestore { id: RestoreId(from.to_be_bytes()), action, span: span(from, from + 1) }
}

fn undo(at: u64, undone: Span) -> PastRestore {
    restore(
        at,
        Action::Undo {
            spans: vec![undone],
            edits: vec![],
            pieces: vec![],
            paths: PathSet::ALL,
            kept: Vec::new(),
            unfinished: Vec::new(),
            rewind: None,
        },
    )
}

pub(super) fn first(history: &History, selection: Selection, all: bool) -> UndoCandidate {
    history.candidates(selection, all).unwrap().next().unwrap()
}

fn reverted(history: &History, selection: Selection, all: bool) -> Vec<Span> {
    spans(&first(history, selection, all).reversals)
}

fn spans(stretches: &[Stretch]) -> Vec<Span> {
    stretches.iter().map(|stretch| stretch.span).collect()
}

/// A shell call, or with `paths` an edit.
pub(super) fn call(from: u64, to: impl Into<Option<u64>>, paths: &str) -> CallSpan {
    let named = paths.split(' ').map(|path| RelPath::new(path).unwrap());
    CallSpan {
        from: Version(from),
        to: to.into().map(Version),
        paths: (!paths.is_empty()).then(|| named.collect()),
    }
}

fn agent(to: u64, calls: &[CallSpan]) -> Vec<Run> {
    vec![Run { calls: calls.into(), ..run(1, to) }]
}

/// Such as `2-3 a`, for only `a`, or `2-3 * -a`, for all but it.
fn shown(stretches: &[Stretch]) -> Vec<String> {
    let one = |Stretch { span, scope }: &Stretch| {
        let only = scope.only.as_deref().map_or("*".into(), sandkeep_types::some_of);
        let except: String = scope.except.iter().map(|path| format!(" -{path}")).collect();
        format!("{}-{} {only}{except}", span.from.0, span.to.0)
    };
    stretches.iter().map(one).collect()
}

#[test]
fn undo_and_redo_work_as_a_stack() {
    let runs = vec![run(1, 2), run(3, 4)];
    let mut restores = vec![undo(5, span(3, 4))];
    let history = History::new(runs.clone(), &restores);
    assert_eq!(reverted(&history, Selection::Newest, false), [span(1, 2)]);

    restores.push(undo(7, span(1, 2)));
    restores.push(restore(9, Action::Redo { undo: restores[1].id }));
    let history = History::new(runs, &restores);
    assert_eq!(reverted(&history, Selection::Newest, false), [span(1, 2)]);
    assert_eq!(history.last_undo().unwrap().id, restores[0].id);
}

#[test]
fn a_restore_hides_later_runs_until_its_safety_snapshot_is_restored() {
    let runs = vec![run(1, 2), run(3, 4)];
    let mut restores = vec![restore(5, Action::Restore { version: Version(2) })];
    let history = History::new(runs.clone(), &restores);
    assert_eq!(reverted(&history, Selection::Newest, false), [span(1, 2)]);

    restores.push(restore(7, Action::Restore { version: Version(5) }));
    assert_eq!(reverted(&History::new(runs, &restores), Selection::Newest, false), [span(3, 4)]);
}

#[test]
fn an_undo_during_a_run_is_not_that_runs_doing() {
    let history = History::new(vec![run(1, 2), run(3, 6)], &[undo(4, span(1, 2))]);
    assert_eq!(reverted(&history, Selection::Newest, false), [span(5, 6), span(3, 4)]);
}

#[test]
fn what_goes_by_time_within_a_run_is_unattributed() {
    let history = History::new(vec![run(1, 3), run(2, 4), run(5, 6)], &[]);
    let all = first(&history, Selection::Since(Version(1)), true);
    assert_eq!(spans(&all.reversals), [span(5, 6), span(4, 5), span(1, 4)]);
    assert_eq!(spans(&all.unattributed), [span(5, 6), span(1, 4)]);
}

#[test]
fn what_no_step_claims_needs_all() {
    let history = History::new(vec![run(1, 2), run(3, 4)], &[]);
    let since = Selection::Since(Version(1));
    assert_eq!(spans(&first(&history, since, false).unclaimed), [span(2, 3)]);
    assert_eq!(reverted(&history, since, true), [span(3, 4), span(2, 3), span(1, 2)]);

    let history = History::new(vec![Run { service: true, ..run(1, 4) }, run(2, 3)], &[]);
    let step = first(&history, Selection::Newest, false);
    assert_eq!(spans(&step.reversals), [span(2, 3)]);
    assert_eq!(spans(&step.unclaimed), [span(3, 4)]);
    assert_eq!(reverted(&history, Selection::Newest, true), [span(3, 4), span(1, 2)]);
}

#[test]
fn one_call_is_undone_alone_and_the_rest_of_its_run_later() {
    let runs = agent(5, &[call(1, 2, ""), call(2, 3, "a"), call(3, 4, "")]);
    let middle = first(&History::new(runs.clone(), &[]), Selection::Step(Version(3)), false);
    assert_eq!(shown(&middle.reversals), ["2-3 a"]);
    assert_eq!(shown(&middle.unclaimed), ["2-3 * -a", "4-5 *"]);

    let action = Action::Undo {
        spans: middle.spans,
        edits: middle.edits,
        pieces: vec![],
        paths: PathSet::ALL,
        kept: Vec::new(),
        unfinished: Vec::new(),
        rewind: None,
    };
    let history = History::new(runs, &[restore(6, action)]);
    assert_eq!(shown(&first(&history, Selection::Newest, false).reversals), ["3-4 *", "1-2 *"]);
    let all = first(&history, Selection::Newest, true);
    assert_eq!(shown(&all.reversals), ["4-5 *", "3-4 *", "2-3 * -a", "1-2 *"]);
}

#[test]
fn an_edit_keeps_its_file_from_a_shell_call_beside_it() {
    let history = History::new(agent(5, &[call(1, 4, ""), call(2, 3, "a")]), &[]);
    let shell = first(&history, Selection::Step(Version(4)), false);
    assert_eq!(shown(&shell.reversals), ["3-4 *", "2-3 * -a", "1-2 *"]);
}

#[test]
fn a_call_with_no_closing_hook_ends_at_the_next_call_or_with_the_run() {
    let history = History::new(agent(4, &[call(1, None, ""), call(2, None, "")]), &[]);
    let steps = history.steps().into_iter().map(|step| step.stretch);
    assert_eq!(shown(&steps.collect::<Vec<_>>()), ["1-2 *", "2-4 *"]);
}

pub(super) fn states(history: &History) -> Vec<Undone> {
    history.steps().iter().map(|step| step.undone).collect()
}

#[test]
fn a_step_is_undone_wholly_or_in_part() {
    let paths = PathSet(vec![RelPath::new("a").unwrap()]);
    let some = restore(
        9,
        Action::Undo {
            spans: vec![span(3, 4)],
            edits: vec![],
            pieces: vec![],
            paths,
            kept: Vec::new(),
            unfinished: Vec::new(),
            rewind: None,
        },
    );
    let runs = vec![run(1, 2), run(3, 4), run(5, 6)];
    let history = History::new(runs, &[undo(7, span(1, 2)), some]);
    assert_eq!(states(&history), [Undone::Yes, Undone::Partly, Undone::No]);
    assert_eq!(shown(&first(&history, Selection::Step(Version(4)), false).reversals), ["3-4 * -a"]);

    // It went on after the undo.
    let history = History::new(vec![run(1, 5)], &[undo(2, span(1, u64::MAX))]);
    assert_eq!(states(&history), [Undone::Partly]);
    assert_eq!(reverted(&history, Selection::Newest, false), [span(3, 5)]);
}

#[test]
fn an_edit_that_was_undone_is_not_chosen_again() {
    let runs = agent(4, &[call(1, 2, "a"), call(2, 3, "b")]);
    let edits = first(&History::new(runs.clone(), &[]), Selection::Step(Version(2)), false).edits;
    assert_eq!(edits, [StepId { run: runs[0].id, call: Some(0) }]);
    let whole = Action::Undo {
        spans: vec![],
        edits,
        pieces: vec![],
        paths: PathSet::ALL,
        kept: Vec::new(),
        unfinished: Vec::new(),
        rewind: None,
    };
    let history = History::new(runs.clone(), &[restore(5, whole)]);
    let claimed = history.steps().into_iter().filter(|step| step.claimed);
    assert!(claimed.map(|step| step.undone).eq([Undone::Yes, Undone::No]));
    let rest = first(&history, Selection::Newest, false);
    assert_eq!(shown(&rest.reversals), ["2-3 b"]);
    assert_eq!(rest.edits, [StepId { run: runs[0].id, call: Some(1) }]);

    let reading = CallSpan { paths: Some(Vec::new()), ..call(1, 2, "") };
    let only_read =
        first(&History::new(agent(2, &[reading]), &[]), Selection::Step(Version(2)), false);
    assert_eq!((only_read.reversals, only_read.edits), (vec![], vec![]));
}

#[test]
fn each_selection_takes_its_own_steps() {
    let history = History::new(vec![run(1, 2), run(3, 4), run(5, 6)], &[]);
    for (selection, starts) in [
        (Selection::Run(run(3, 4).id), vec![3]),
        (Selection::Step(Version(2)), vec![1]),
        (Selection::Since(Version(2)), vec![3, 5]),
        (Selection::Since(Version(6)), vec![]),
        (Selection::Within(span(2, 5)), vec![3]),
        (Selection::Around(span(1, 6), span(3, 4)), vec![1, 5]),
    ] {
        let found = first(&history, selection, false);
        assert!(
            found.runs.into_iter().eq(starts.iter().map(|from| run(*from, 0).id)),
            "{selection:?}"
        );
        assert!(found.spans.into_iter().eq(starts.iter().map(|from| span(*from, from + 1))));
    }
    for absent in [Selection::Run(run(9, 9).id), Selection::Step(Version(3))] {
        assert!(history.candidates(absent, false).is_err());
    }
}

#[test]
fn the_newest_run_is_one_that_changed_something() {
    let idle = Run { idle: true, ..run(3, 4) };
    let service = Run { service: true, ..run(5, 6) };
    let history = History::new(vec![run(1, 2), idle.clone(), service.clone()], &[]);
    assert_eq!(reverted(&history, Selection::Newest, false), [span(1, 2)]);
    assert_eq!(history.last_run().map(|run| run.span), Some(idle.span));

    let history = History::new(vec![service.clone()], &[]);
    let nothing = first(&history, Selection::Newest, false);
    assert_eq!((nothing.reversals, spans(&nothing.unclaimed)), (vec![], vec![span(5, 6)]));
    assert_eq!(history.last_run().map(|run| run.span), Some(service.span));
    let history = History::new(vec![Run { idle: true, ..service }], &[]);
    assert_eq!(first(&history, Selection::Newest, false), UndoCandidate::default());
}

#[test]
fn only_the_gaps_after_a_step_are_named_beside_it() {
    let history = History::new(agent(6, &[call(2, 3, ""), call(4, 5, "")]), &[]);
    assert_eq!(spans(&first(&history, Selection::Step(Version(5)), false).unclaimed), [span(5, 6)]);
    assert!(history.steps().iter().map(|step| step.claimed).eq([false, true, false, true, false]));
}

#[test]
fn of_the_steps_that_end_together_the_one_that_took_time_and_is_claimed_is_meant() {
    let history = History::new(agent(2, &[call(1, 2, "a"), call(2, 2, "")]), &[]);
    assert_eq!(history.step_ending_at(Version(2)).unwrap().id.call, Some(0));
}

#[test]
fn a_merged_fork_is_undone_like_a_run_and_a_fork_begins_a_new_history() {
    let (fork, tree) = (SandboxId([1; 12]), write_dir(&Discard, 0o755, &[]).unwrap());
    let apply = restore(3, Action::Apply { fork, name: "fork".parse().unwrap(), tree });
    let history = History::new(vec![run(1, 2)], std::slice::from_ref(&apply));
    assert_eq!(reverted(&history, Selection::Newest, false), [span(3, 4)]);
    assert_eq!([fork, SandboxId([2; 12])].map(|one| history.last_applied(one)), [Some(tree), None]);
    assert!(history.last_undo().is_none());
    assert_eq!(first(&history, Selection::Newest, false).unattributed, []);
    assert_eq!(History::new(vec![], &[apply, undo(5, span(3, 4))]).last_applied(fork), None);

    let over = restore(
        3,
        Action::Fork {
            source: fork,
            version: Version(9),
            tree,
            git_directory: None,
            seen_at: None,
        },
    );
    assert_eq!(reverted(&History::new(vec![run(1, 2)], &[over]), Selection::Newest, false), []);
}

#[test]
fn a_restore_to_the_result_of_an_undo_leaves_that_undo_standing() {
    let back =
        |version| [undo(3, span(1, 2)), restore(5, Action::Restore { version: Version(version) })];
    assert_eq!(states(&History::new(vec![run(1, 2)], &back(4))), [Undone::Yes]);
    assert_eq!(states(&History::new(vec![run(1, 2)], &back(3))), [Undone::No]);
}

#[test]
fn a_scope_covers_what_is_beneath_its_paths_and_not_beneath_its_exceptions() {
    let path = |text: &str| RelPath::new(text).unwrap();
    let scope = Scope { only: Some(vec![path("a")]), except: vec![path("a/b")] };
    assert_eq!(["a/c", "a/b/c", "b"].map(|one| scope.covers(&path(one))), [true, false, false]);
}

#[test]
fn a_step_that_ends_where_a_selection_starts_is_not_in_it() {
    let history = History::new(agent(6, &[call(2, 3, ""), call(4, 5, "")]), &[]);
    let since = |version| first(&history, Selection::Since(Version(version)), false);
    assert_eq!(
        (since(3).spans, spans(&since(3).unclaimed)),
        (vec![span(4, 5)], vec![span(3, 4), span(5, 6)])
    );
    assert_eq!(spans(&since(4).unclaimed), [span(5, 6)]);
    assert_eq!(since(6), UndoCandidate::default());
}
