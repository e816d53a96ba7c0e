//! Taking the files and a real agent's conversation back to before a prompt.

use sandkeep_testkit::{MockModel, Provider, Turn};
use sandkeep_tests::{Signal, World, cases, column, json, wait_until};

use super::{Cli, model_and_clis, others, submit};

cases![
    claude_is_rewound: AS_ROOT_TOO,
    codex_is_rewound: EMBEDDED_ONLY,
    gemini_is_rewound: EMBEDDED_ONLY,
    opencode_is_rewound: EMBEDDED_ONLY,
    claude_is_rewound_across_a_compaction: EMBEDDED_ONLY,
    the_ui_rewinds_a_live_agent_which_starts_again_in_its_terminal: EMBEDDED_ONLY,
    a_rewind_that_cannot_finish_changes_neither_files_nor_conversation: EMBEDDED_ONLY,
    codex_restarts_without_its_first_prompt_and_its_title_is_no_turn: EMBEDDED_ONLY,
];

const PROMPTS: [&str; 3] = ["plant apples", "bake bread", "grate cheese"];

struct Sitting {
    model: MockModel,
    provider: Provider,
    /// Before a prompt: the command for the first, and the agent's own way to continue.
    commands: [&'static str; 2],
    shell: Box<dyn Fn(&str) -> Turn>,
}

impl Sitting {
    fn of(w: &mut World, cli: Cli) -> Option<Self> {
        let commands = match cli {
            Cli::Claude => ["claude -p", "claude -c -p"],
            Cli::Codex => ["codex exec", "codex exec resume --last"],
            Cli::Gemini => {
                ["gemini -m gemini-2.5-flash -p", "gemini -m gemini-2.5-flash --resume latest -p"]
            }
        };
        let (model, shell) = (model_and_clis(w)?, Box::new(move |line: &str| cli.shell(line)));
        w.host("git init -q");
        Some(Self { model, provider: cli.provider(), commands, shell })
    }

    /// The model edits the files for the prompt `number`, after `earlier` calls that it can still see.
    fn script(&self, number: usize, earlier: usize) {
        let edit = format!("sed -i '{}s/.*/agent/' lines; echo made > made-{number}", 10 * number);
        self.model.script(self.provider, vec![(self.shell)(&edit); earlier + 1]);
    }

    #[track_caller]
    fn say(&self, w: &World, flags: &str, continues: bool, prompt: &str) {
        w.sandkeep(&format!(
            "{flags} run -- {} '{prompt}' </dev/null",
            self.commands[usize::from(continues)]
        ))
        .exits(0);
    }

    fn give_three_prompts(&self, w: &World) {
        w.host("seq 40 > lines");
        for (earlier, prompt) in PROMPTS.into_iter().enumerate() {
            self.script(earlier + 1, earlier);
            self.say(w, "", earlier > 0, prompt);
        }
        w.host("sed -i 25s/.*/mine/ lines; echo mine > by-hand");
    }

    /// The last request of the conversation itself.
    fn last_request(&self) -> String {
        self.model
            .asked(self.provider)
            .iter()
            .rfind(|it| !it.is_an_aside())
            .unwrap()
            .body
            .to_string()
    }

    /// Which of the prompts the model gets when the agent continues.
    #[track_caller]
    fn remembers(&self, w: &World, flags: &str) -> [bool; 3] {
        self.model.script(self.provider, Vec::new());
        self.say(w, flags, true, "what now");
        PROMPTS.map(|prompt| self.last_request().contains(prompt))
    }
}

#[track_caller]
fn has_the_first_turn_and_the_edit_by_hand(w: &World, directory: &str) {
    w.host(&format!("cd {directory}; seq 40 | sed '10s/.*/agent/; 25s/.*/mine/' | cmp - lines"));
    assert_eq!(w.host(&format!("ls {directory}")), "by-hand\nlines\nmade-1");
}

fn is_rewound(w: &World, sitting: &Sitting) {
    sitting.give_three_prompts(w);
    let whole = w.host("cat lines; ls");
    let log = w.sandkeep("log").ok();
    let headings = Vec::from_iter(log.lines().filter(|line| line.starts_with("turn ")));
    assert!(headings.len() == 3 && headings[1].contains(PROMPTS[1]), "{log}");

    let fork = w.json("rewind 2 --fork other");
    assert_eq!(w.host("cat lines; ls"), whole);
    has_the_first_turn_and_the_edit_by_hand(w, fork["workspace"].as_str().unwrap());
    assert_eq!(sitting.remembers(w, "-n other"), [true, false, false]);

    w.sandkeep("rewind 2").exits(0).says(PROMPTS[1]).says("goes on from there");
    has_the_first_turn_and_the_edit_by_hand(w, ".");
    assert_eq!(sitting.remembers(w, ""), [true, false, false]);
    assert!(!sitting.last_request().contains("were put back"));

    w.sandkeep("redo").exits(0);
    assert_eq!(w.host("cat lines; ls"), whole);
    assert_eq!(sitting.remembers(w, ""), [true; 3]);

    w.sandkeep("undo --turn").refuses(1, "changed no file").says("undo --turn 3");
    w.sandkeep("undo --turn 3").exits(0).says("turn 3");
    assert_eq!(sitting.remembers(w, ""), [true; 3]);
    assert!(sitting.last_request().contains("as you last left them: lines, made-3."));
    w.sandkeep("rewind").exits(0).says("which changed no file");
    assert_eq!(sitting.remembers(w, ""), [true; 3]);
    assert_eq!(sitting.last_request().matches("as you last left them: lines, made-3.").count(), 1);
}

fn claude_is_rewound(w: &mut World) {
    let Some(sitting) = Sitting::of(w, Cli::Claude) else { return };
    is_rewound(w, &sitting);
    let safety = w.json("rewind 1")["safety"].clone();
    w.host(&format!("sandkeep snapshot restore v{safety}"));
    assert_eq!(sitting.remembers(w, ""), [true; 3]);
    w.sandkeep("rewind 1").exits(0);
    assert_eq!((sitting.remembers(w, ""), &*w.host("ls")), ([false; 3], "by-hand\nlines"));
}

fn codex_is_rewound(w: &mut World) {
    let Some(sitting) = Sitting::of(w, Cli::Codex) else { return };
    is_rewound(w, &sitting);
}

fn gemini_is_rewound(w: &mut World) {
    let Some(sitting) = Sitting::of(w, Cli::Gemini) else { return };
    is_rewound(w, &sitting);
}

fn opencode_is_rewound(w: &mut World) {
    let Some(model) = others::start(w) else { return };
    others::give_to_opencode(w, &model);
    let shell = Box::new(|line: &str| {
        Turn::call("bash", json!({ "command": line, "description": "A step" }))
    });
    is_rewound(
        w,
        &Sitting {
            model,
            provider: Provider::Chat,
            commands: ["opencode run", "opencode run --continue"],
            shell,
        },
    );
}

fn claude_is_rewound_across_a_compaction(w: &mut World) {
    let Some(sitting) = Sitting::of(w, Cli::Claude) else { return };
    w.host("seq 40 > lines");
    for number in 1..=2 {
        sitting.script(number, number - 1);
        sitting.say(w, "", number > 1, PROMPTS[number - 1]);
    }
    sitting
        .model
        .script(Provider::Anthropic, vec![Turn::Say("<summary>In short.</summary>".into())]);
    sitting.say(w, "", true, "/compact");
    sitting.script(3, 0);
    sitting.say(w, "", true, PROMPTS[2]);
    assert!(
        sitting.last_request().contains("In short.")
            && !sitting.last_request().contains(PROMPTS[0])
    );
    w.host("test -e made-3; sed -i 25s/.*/mine/ lines; echo mine > by-hand");

    w.sandkeep("rewind").exits(0).says(PROMPTS[2]);
    assert!(!sitting.remembers(w, "")[2] && sitting.last_request().contains("In short."));
    w.sandkeep("rewind 2").exits(0);
    has_the_first_turn_and_the_edit_by_hand(w, ".");
    assert_eq!(sitting.remembers(w, ""), [true, false, false]);
    assert!(!sitting.last_request().contains("In short."));
}

fn the_ui_rewinds_a_live_agent_which_starts_again_in_its_terminal(w: &mut World) {
    let Some(sitting) = Sitting::of(w, Cli::Claude) else { return };
    w.set("LANG", "C.UTF-8");
    w.host("seq 40 > lines");
    let Some(terminal) = w.terminal() else { return };
    terminal.resize(100, 60);
    terminal.enter("sandkeep run -- claude; echo ended=$?");
    terminal.wait_for("bypass permissions on");
    let answers = || terminal.screen().matches(MockModel::LAST_WORDS).count();
    for (earlier, prompt) in PROMPTS.into_iter().enumerate() {
        sitting.script(earlier + 1, earlier);
        submit(&terminal, prompt, || answers() > earlier);
    }
    w.host("sed -i 25s/.*/mine/ lines; echo mine > by-hand");
    let whole = w.host("cat lines; ls");
    w.sandkeep("rewind 2").refuses(1, "--restart");

    terminal.open_window("sandkeep ui");
    terminal.wait_for("turn 3: grate cheese");
    terminal.press("j");
    terminal.wait_for("A made-2");
    terminal.press("w");
    terminal.wait_for("y do it");
    terminal.press("y");
    terminal.wait_for("Rewound turn 2 and 1 later turn");
    has_the_first_turn_and_the_edit_by_hand(w, ".");

    terminal.switch_window();
    wait_until("the agent is back", || w.json("ps").as_array().is_some_and(|runs| runs.len() == 1));
    terminal.wait_for("bypass permissions on");
    w.sandkeep("rewind").refuses(1, "--restart");
    sitting.model.script(Provider::Anthropic, Vec::new());
    submit(&terminal, "what now", || {
        sitting.model.asked(Provider::Anthropic).iter().any(|it| !it.is_an_aside())
    });
    assert_eq!(PROMPTS.map(|prompt| sitting.last_request().contains(prompt)), [true, false, false]);
    submit(&terminal, "/exit", || terminal.screen().contains("ended=0"));

    terminal.switch_window();
    terminal.press("r");
    terminal.wait_for("y do it");
    terminal.press("y");
    terminal.wait_for("Redo: changed");
    assert_eq!((w.host("cat lines; ls"), sitting.remembers(w, "")), (whole, [true; 3]));
}

fn a_rewind_that_cannot_finish_changes_neither_files_nor_conversation(w: &mut World) {
    let Some(sitting) = Sitting::of(w, Cli::Claude) else { return };
    sitting.give_three_prompts(w);
    let whole = w.tree(".");
    let transcript = w.host("find $TOP -path '*/.claude/projects/*.jsonl'");
    w.host(&format!("cp {transcript} ../whole"));
    for (damage, cause) in [
        ("head -c 200 ../whole >", "no longer has that prompt"),
        (r#"sed 's/"version":"2/"version":"9/' ../whole >"#, "does not know"),
        ("truncate -s 2G", "larger than 1 GiB"),
        ("rm", "cannot read its transcript"),
    ] {
        w.host(&format!("{damage} {transcript}"));
        w.sandkeep("rewind 2").refuses(1, cause).says("undo --turn 2");
        w.sandkeep("rewind 2 --fork other").refuses(1, cause);
        w.assert_tree(".", &whole);
    }
    assert_eq!(column(&w.json("list"), "name"), json!(["project"]));
    w.host(&format!("cp ../whole {transcript}"));

    // Each point at which something is stored, in this command and in the daemon.
    w.set("SANDKEEP_FAULTS", "$TOP/home/faults");
    w.restart_services(Signal::TERM);
    w.host("echo 0 none > ../faults; sandkeep rewind 2; cp ../faults ../points; rm ../faults; sandkeep redo");
    let points = w.read("../points");
    let (whole, mut seen) = (w.host("cat lines; ls"), std::collections::HashSet::new());
    let Some(forked) = points.lines().position(|point| point == "rewind.forked") else {
        return assert!(
            std::env::var_os("SANDKEEP_TEST_BINARIES").is_some(),
            "only a release build has no such points"
        );
    };
    let last = points.lines().count() - 1;
    for at in [forked, (forked + last) / 2, last] {
        let _ = w.try_host(&format!("echo {at} kill > ../faults; sandkeep rewind 2"));
        w.host("rm ../faults");
        w.restart_services(Signal::KILL);
        let remembered = sitting.remembers(w, "");
        if remembered != [true; 3] {
            assert_eq!(remembered, [true, false, false]);
            has_the_first_turn_and_the_edit_by_hand(w, ".");
            w.sandkeep("redo").exits(0);
        }
        assert_eq!(w.host("cat lines; ls"), whole, "after a kill at point {at}");
        seen.insert(remembered);
    }
    assert_eq!(seen.len(), 2, "{points}");
}

fn codex_restarts_without_its_first_prompt_and_its_title_is_no_turn(w: &mut World) {
    let Some(sitting) = Sitting::of(w, Cli::Codex) else { return };
    w.set("LANG", "C.UTF-8");
    w.host("seq 40 > lines");
    let Some(terminal) = w.terminal() else { return };
    terminal.resize(100, 60);
    sitting.script(1, 0);
    terminal.enter(&format!("sandkeep run -- codex '{}'", PROMPTS[0]));
    let answers = || terminal.screen().matches(MockModel::LAST_WORDS).count();
    terminal.wait_for(MockModel::LAST_WORDS);
    for turn in [2, 3] {
        sitting.script(2, 1);
        submit(&terminal, PROMPTS[turn - 1], || w.exists("made-2") && answers() > 1);
        assert_eq!(w.json("rewind --restart")["turns"], json!([turn]));
        wait_until("it is back", || w.json("ps")[0].is_object());
        wait_until("it shows the fork", || answers() == 1);
        terminal.wait_for("Ask Codex to do anything");
        assert!(
            !w.json("ps")[0]["command"].to_string().contains(PROMPTS[0]) && !w.exists("made-2")
        );
    }
}
