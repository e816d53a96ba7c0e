//! A person who works in the project while a real agent does.

use sandkeep_testkit::{MockModel, Provider, Turn};
use sandkeep_tests::{Signal, World, cases, column, json, wait_until};

use super::{Cli, absolute, model_and_clis, submit};
use crate::cluster::Up;

cases![
    after_an_interrupted_call_and_edits_by_hand_undo_takes_only_claudes_work: EMBEDDED_ONLY,
    a_background_job_stays_with_the_call_that_started_it: EMBEDDED_ONLY,
    claude_is_started_detached_and_finished_from_another_terminal,
    so_it_is_on_another_node_with_the_callers_key: EMBEDDED_ONLY,
];

fn after_an_interrupted_call_and_edits_by_hand_undo_takes_only_claudes_work(w: &mut World) {
    let Some(model) = model_and_clis(w) else { return };
    w.set("LANG", "C.UTF-8");
    w.host("seq 40 > lines; touch old");
    let Some(terminal) = w.terminal() else { return };
    let turns =
        ["sed -i '2s/.*/agent/' lines; touch begun; sleep 600", "sed -i '38s/.*/agent/' lines"];
    let mut turns = Vec::from(turns.map(|command| Cli::Claude.shell(command)));
    turns.push(Cli::Claude.write(&absolute(w, "written"), "text"));
    model.script(Provider::Anthropic, turns);
    terminal.enter("sandkeep run -- claude; echo ended=$?");
    terminal.wait_for("bypass permissions on");
    submit(&terminal, "proceed", || w.exists("begun"));
    terminal.press("Escape");
    terminal.wait_for("Interrupted");
    wait_until("the step has ended", || !w.json("log")[0]["version"].is_null());

    w.host("sed -i 20s/.*/mine/ lines; echo mine > new; rm old");
    submit(&terminal, "continue", || terminal.screen().contains(MockModel::LAST_WORDS));
    submit(&terminal, "/exit", || terminal.screen().contains("ended=0"));
    assert_eq!(
        column(&w.json("log"), "files"),
        json!([["begun", "lines"], ["lines"], ["written"]])
    );
    w.host("sandkeep undo; seq 40 | sed 20s/.*/mine/ | cmp - lines");
    assert_eq!(w.host("ls -A"), "lines\nnew");
}

fn a_background_job_stays_with_the_call_that_started_it(w: &mut World) {
    let Some(model) = model_and_clis(w) else { return };
    let job = "until test -e second; do sleep 0.02; done; touch by-job";
    let turns = vec![
        Turn::call("Bash", json!({ "command": job, "run_in_background": true })),
        Cli::Claude.shell("touch second; until test -e by-job; do sleep 0.02; done"),
    ];
    Cli::Claude.play(w, &model, "", turns).exits(0);
    assert_eq!(column(&w.json("log"), "files"), json!([["by-job"], ["second"]]));
}

fn claude_is_started_detached_and_finished_from_another_terminal(w: &mut World) {
    let Some(model) = model_and_clis(w) else { return };
    w.set("LANG", "C.UTF-8");
    detach_and_attach(w, &model, "", |w| w.restart_services(Signal::TERM));
}

fn so_it_is_on_another_node_with_the_callers_key(w: &mut World) {
    let Some(model) = model_and_clis(w) else { return };
    let callers = ["ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL"]
        .map(|name| (name, w.host(&format!("echo ${name}"))));
    callers.iter().for_each(|(name, _)| w.set(name, ""));
    let Some(cluster) = Up::new(w, "--nodes 2") else { return };
    callers.iter().for_each(|(name, value)| cluster.0.set(name, value));
    cluster.0.set("LANG", "C.UTF-8");
    cluster.0.host("sandkeep create there --node node2 --workspace $PWD");
    detach_and_attach(cluster.0, &model, "-n there", |w| {
        w.host("xtask cluster kill runtime2; ANTHROPIC_API_KEY= ANTHROPIC_BASE_URL= xtask cluster start runtime2");
    });
}

fn detach_and_attach(
    w: &mut World,
    model: &MockModel,
    flags: &str,
    restart: impl FnOnce(&mut World),
) {
    let Some(first) = w.terminal() else { return };
    model.script(Provider::Anthropic, vec![Cli::Claude.shell("echo agent > made")]);
    first.enter(&format!("sandkeep {flags} run --detach -- claude; echo started=$?"));
    first.wait_for("started=0");
    drop(first);
    restart(w);

    let Some(terminal) = w.terminal() else { return };
    terminal.enter(&format!("sandkeep {flags} attach; echo ended=$?"));
    terminal.wait_for("bypass permissions on");
    submit(&terminal, "proceed", || terminal.screen().contains(MockModel::LAST_WORDS));
    terminal.press("'C-\\'");
    terminal.wait_for("ended=0");
    terminal.enter(&format!("clear; sandkeep {flags} attach; echo exited=$?"));
    terminal.wait_for(MockModel::LAST_WORDS);
    submit(&terminal, "/exit", || terminal.screen().contains("exited=0"));
    assert_eq!(w.host(&format!("cat made; sandkeep {flags} undo >&2; ls -A")), "agent");
}
