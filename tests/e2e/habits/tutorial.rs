//! `docs/tutorial.md`, typed in as it stands.
//!
//! In its `console` blocks a command follows `$ `, and must succeed unless its comment is `# fails`.
//! The lines after it must be in its output, in that order; `…` stands for any text.

use std::fs;

use sandkeep_tests::{World, cases, repository};

use crate::agents::{Cli, model_and_clis};

cases![every_command_of_the_tutorial_does_what_it_says: EMBEDDED_ONLY];

/// What the scripted model does for each prompt.
const ANSWERS: [(&str, &str); 2] =
    [("Sort list.txt", "sort -o list.txt list.txt"), ("Delete what", "rm notes.txt")];

/// Each command, with the lines that are shown after it.
fn transcript(page: &str) -> Vec<(&str, Vec<&str>)> {
    let mut commands: Vec<(_, Vec<_>)> = Vec::new();
    let blocks = page.split("```console\n").skip(1).filter_map(|rest| rest.split("```").next());
    for line in blocks.flat_map(str::lines) {
        match line.strip_prefix("$ ") {
            Some(command) => commands.push((command, Vec::new())),
            None => commands.last_mut().unwrap().1.push(line),
        }
    }
    commands
}

fn every_command_of_the_tutorial_does_what_it_says(w: &mut World) {
    let page = fs::read_to_string(repository().join("docs/tutorial.md")).unwrap();
    let commands = transcript(&page);
    assert!(commands.len() > 15);
    let (model, mut script) = (model_and_clis(w), Vec::new());
    w.host("echo $HOME > $TOP/cwd");
    for (command, shown) in commands {
        if let Some((_, edit)) = ANSWERS.iter().find(|(prompt, _)| command.contains(prompt)) {
            let Some(model) = &model else { return };
            script.push(Cli::Claude.shell(edit));
            model.script(Cli::Claude.provider(), script.clone());
        }
        let ran = w.try_host(&format!(
            "exec 2>&1 </dev/null; cd $(cat $TOP/cwd)\n{command}\npwd > $TOP/cwd"
        ));
        assert_eq!(ran.code != 0, command.ends_with("# fails"), "{ran}");
        let mut rest = &*ran.stdout;
        for part in shown.iter().flat_map(|line| line.split('…')) {
            assert!(rest.contains(part), "expected {part:?} from {ran}");
            rest = rest.split_once(part).unwrap().1;
        }
    }
}
