//! Reading a large step, and taking back a long conversation.

use std::fs;

use super::lab::{Lab, check, plant, text};
use super::sample::Pair;
use crate::Result;

/// In Claude's place: 50 MB of conversation, and then a prompt that makes a file.
const AGENT: &str = r#"
transcript=$HOME/old.jsonl
yes '{"type":"assistant","sessionId":"old","text":"'"$(printf %2000s)"'"}' | head -n 24400 > "$transcript"
echo '{"type":"assistant","uuid":"last"}
{"type":"user","promptId":"second","parentUuid":"last"}' >> "$transcript"
echo '{"hook_event_name":"UserPromptSubmit","session_id":"old","prompt_id":"second","transcript_path":"'"$transcript"'"}' |
    "$0" guard hook --agent claude
touch made"#;

/// Sandkeep forks Claude's conversations itself, so the time includes the fork.
pub fn rewind(lab: &mut Lab, rounds: u32) -> Result<Vec<Pair>> {
    let tree = lab.directory()?;
    plant(tree.path(), 1000, 50)?;
    let (workdir, mut pair) = (lab.workdir(tree.path())?, Pair::default());
    let binary = workdir.binary()?;
    workdir.run(&["sandkeep", "run", "--read", binary, "--", "sh", "-ec", AGENT, binary])?;
    for _ in 0..rounds {
        lab.settle()?;
        pair.ours.push(workdir.run(&["sandkeep", "rewind", "1"])?.seconds);
        check(!tree.path().join("made").exists(), "the file is gone")?;
        let forks = workdir.run(&[
            "sandkeep",
            "run",
            "--",
            "sh",
            "-c",
            "find ~/*-*.jsonl -size +47M -print -delete",
        ])?;
        check(forks.stdout.lines().count() == 1, "the conversation is forked whole")?;
        workdir.run(&["sandkeep", "redo"])?;
    }
    Ok(vec![pair])
}

/// On a terminal, net of making that.
pub fn log(lab: &mut Lab, rounds: u32) -> Result<Vec<Pair>> {
    let packages = lab.directory()?;
    plant(packages.path(), 34_000, 3400)?;
    let source = text(packages.path())?;
    let measure = |(rules, expected): (&str, &str)| {
        let tree = lab.directory()?;
        let (workdir, mut pair) = (lab.workdir(tree.path())?, Pair::default());
        let program = workdir.binary()?;
        fs::write(tree.path().join(".gitignore"), rules)?;
        workdir.run(&[
            "sandkeep",
            "run",
            "--read",
            source,
            "--",
            "cp",
            "-r",
            source,
            "node_modules",
        ])?;
        lab.settle()?;
        for _ in 0..rounds {
            let [screen, bare] =
                [&format!("PAGER=cat NO_COLOR=1 exec {program} log"), "exec /bin/true"]
                    .map(|line| workdir.run(&["script", "-qec", line, "/dev/null"]));
            let screen = screen?;
            check(screen.stdout.contains(expected), "the screen counts the step's files")?;
            pair.ours.push(screen.seconds - bare?.seconds);
        }
        Ok(pair)
    };
    [("node_modules/", "(ignored: 34000 added)"), ("", "and 33980 more")]
        .into_iter()
        .map(measure)
        .collect()
}
