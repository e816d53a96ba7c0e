//! The tasks in `tests/projects` that need no server, inside a run and outside.

use std::fs;

use super::lab::{Lab, check};
use super::peers::{find, test_programs};
use super::sample::{Pair, Side, turns};
use crate::{Result, repository};

/// In the order of their rows.
const PROJECTS: [&str; 7] = ["python", "node", "rust", "go", "java", "c", "deb"];

pub fn tasks(lab: &mut Lab, rounds: u32) -> Result<Vec<Pair>> {
    lab.raise_loopback()?;
    let tools = format!("{}/tools", test_programs());
    if !fs::exists(format!("{tools}/installed"))? {
        return Err("the projects' tools are missing: run .ci/install-tools".into());
    }
    PROJECTS.into_iter().map(|name| task(lab, rounds, name, &tools)).collect()
}

/// Each sample has a new project, home and store.
fn task(lab: &Lab, rounds: u32, name: &str, tools: &str) -> Result<Pair> {
    let script = fs::read_to_string(repository().join(format!("tests/projects/{name}.sh")))?;
    let [prepare, task] = ["prepare", "task"].map(|function| format!("{script}\n{function}"));
    let node = find("node").ok_or("node is not on PATH")?;
    let node = node.parent().unwrap_or(&node).display();
    let (mut pair, mut first) = (Pair::default(), None);
    for side in turns(rounds) {
        let project = lab.directory()?;
        let workdir = lab.workdir(project.path())?;
        let home = workdir.home.clone();
        fs::write(home.join(".gitconfig"), "[user]\nname = Tester\nemail = tester@home.test\n")?;
        let path = format!(
            "{}/.cargo/bin:{tools}/rust/bin:{node}:/usr/bin:/bin:{tools}/bin",
            home.display()
        );
        let workdir = workdir.with("PATH", path).with("TOOLS", tools);
        workdir.run(&["sh", "-ec", &prepare])?;
        let prefix = match side {
            Side::Ours => {
                workdir.run(&["sandkeep", "snapshot", "create"])?;
                vec!["sandkeep", "run", "--env", "TOOLS", "--read", tools, "--"]
            }
            Side::Theirs => Vec::new(),
        };
        lab.settle()?;
        let ran = workdir.run(&[&prefix[..], &["sh", "-ec", &task]].concat())?;
        pair.push(side, ran.seconds);
        check(*first.get_or_insert(ran.stdout.clone()) == ran.stdout, "both sides print the same")?;
    }
    Ok(pair)
}
