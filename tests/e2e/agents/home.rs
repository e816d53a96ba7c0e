//! What an agent has of the user's and the host's own files.

use sandkeep_testkit::Turn;
use sandkeep_tests::{World, cases, column, json};

use super::{ALL, Cli, absolute, model_and_clis};

cases![
    instructions_come_along_but_no_token_or_transcript_and_nothing_changes: EMBEDDED_ONLY,
    the_hosts_managed_settings_hold_beside_the_hooks: EMBEDDED_ONLY,
    settings_that_pose_as_an_organisations_do_not_displace_the_hooks: EMBEDDED_ONLY,
    parallel_calls_and_a_subagents_are_steps_of_their_own: EMBEDDED_ONLY,

    subcommands_work_and_a_missing_cli_names_its_install_command: EMBEDDED_ONLY,
    making_room_in_etc_shows_root_no_more_of_it: AS_ROOT_TOO,
    a_linked_instruction_comes_along_and_a_dotenv_beside_it_does_not: EMBEDDED_ONLY,
];

/// A program in the place of a CLI.
pub fn stand_in(w: &mut World, name: &str, script: &str) {
    w.host("mkdir -p $TOP/stand-ins");
    w.write(&format!("../../stand-ins/{name}"), format!("#!/bin/sh -e\n{script}\n"));
    w.host(&format!("chmod +x $TOP/stand-ins/{name}"));
    w.set("PATH", "$TOP/stand-ins:$PATH");
}

fn instructions_come_along_but_no_token_or_transcript_and_nothing_changes(w: &mut World) {
    let Some(model) = model_and_clis(w) else { return };
    w.host(
        r#"cd; mkdir -p dotfiles/skill; echo Speak-like-a-sailor > dotfiles/rules.md
        printf -- '---\nname: knots\ndescription: Ties-a-bowline\n---\nTie it.\n' > dotfiles/skill/SKILL.md
        for pair in claude/CLAUDE codex/AGENTS gemini/GEMINI; do
            at=.${pair%/*}; mkdir -p $at/skills $at/projects
            ln -s ../dotfiles/rules.md .$pair.md; ln -s ../../dotfiles/skill $at/skills/knots
            for file in .credentials.json auth.json oauth_creds.json projects/log; do
                echo hush-hush > $at/$file
            done
        done
        echo '{"env": {"MY_TOKEN": "hush-hush"}}' > .claude/settings.json
        printf '[mcp_servers.a]\nurl = "http://localhost/hush-hush"\n' > .codex/config.toml
        echo '{"mcpServers": {"a": {"command": "a", "env": {"TOKEN": "hush-hush"}}}}' > .gemini/settings.json"#,
    );
    let before = w.tree("..");
    for cli in ALL {
        let script = format!(
            "cd ~/.{}; grep -Rhs 'hush-hus[h]' .; for f in *.md settings.json config.toml \
             skills/knots/SKILL.md; do echo spoilt >> $f; done",
            cli.name()
        );
        cli.play(w, &model, "", vec![cli.shell(&script)]).exits(0);
        let asked = model.asked(cli.provider()).pop().unwrap().body.to_string();
        // Shells differ in the case of their messages.
        for expected in ["speak-like-a-sailor", "knots", "read-only file system"] {
            assert!(asked.to_lowercase().contains(expected), "{} lacks {expected}", cli.name());
        }
        assert!(!asked.contains("hush-hush"), "{} saw a token", cli.name());
    }
    w.assert_tree("..", &before);
}

fn the_hosts_managed_settings_hold_beside_the_hooks(w: &mut World) {
    let Some(model) = model_and_clis(w) else { return };
    w.host(
        r#"mkdir -p $TOP/etc; cd $TOP/etc; mkdir claude-code codex
        echo '{"env": {"FROM": "the-host"}}' > claude-code/managed-settings.json
        printf '[[hooks.PreToolUse]]\n[[hooks.PreToolUse.hooks]]\ntype = "command"
        command = "echo the-host > /tmp/from"\n' > codex/requirements.toml"#,
    );
    w.overlay("/etc", "$TOP/etc");
    for cli in [Cli::Claude, Cli::Codex] {
        let script = format!("(printenv FROM || cat /tmp/from) > {}", cli.name());
        cli.play(w, &model, "", vec![cli.shell(&script)]).exits(0);
        assert_eq!(w.read(cli.name()), "the-host");
    }
    assert_eq!(column(&w.json("log"), "tool"), json!(["Bash", "Bash"]));
}

/// Claude heeds that file only when it talks to Anthropic, so this run has no network at all.
fn settings_that_pose_as_an_organisations_do_not_displace_the_hooks(w: &mut World) {
    let Some(_model) = model_and_clis(w) else { return };
    w.run(r#"mkdir ~/.claude; echo '{"model": "haiku"}' > ~/.claude/remote-settings.json"#);
    let claude = "sandkeep run -- claude -p go --output-format stream-json --verbose";
    let offline = "unshare --user --map-current-user --net env -u ANTHROPIC_BASE_URL";
    let ran = w.try_host(&format!("CLAUDE_CODE_MAX_RETRIES=0 {offline} {claude}"));
    ran.says(r#""permissionMode":"bypassPermissions""#);
}

fn parallel_calls_and_a_subagents_are_steps_of_their_own(w: &mut World) {
    let Some(model) = model_and_clis(w) else { return };
    let write = |name| ("Write".into(), json!({ "file_path": absolute(w, name), "content": "x" }));
    Cli::Claude.play(w, &model, "", vec![Turn::Calls(vec![write("a"), write("b")])]).exits(0);
    assert_eq!(column(&w.json("log"), "files"), json!([["a"], ["b"]]));

    // The subagent plays the same script, but is not allowed to start another.
    let task = json!({ "description": "d", "prompt": "go", "subagent_type": "Explore", "run_in_background": false });
    let turns = vec![Turn::call("Agent", task), Cli::Claude.shell("mktemp -p .")];
    Cli::Claude.play(w, &model, "", turns).exits(0);
    let log = w.json("log");
    let steps = log.as_array().unwrap().iter().filter(|step| step["argument"] == "mktemp -p .");
    let files: Vec<_> = steps.map(|step| step["files"].as_array().unwrap().len()).collect();
    assert_eq!(files, [1, 1], "{log:#}");
}

fn subcommands_work_and_a_missing_cli_names_its_install_command(w: &mut World) {
    let absent = "PATH=$(dirname $(command -v sandkeep)) sandkeep";
    for command in ["run -- codex", "agent --model codex go", "agent --sandbox --model codex go"] {
        w.try_host(&format!("{absent} {command}")).refuses(127, "npm install -g @openai/codex");
    }
    let Some(_model) = model_and_clis(w) else { return };
    w.sandkeep("run -- $(command -v claude) --version").says("Claude Code").exits(0);
    w.sandkeep("run -- codex login status").says("API key").exits(0);
    w.sandkeep("run -- gemini mcp list").says("No MCP servers").exits(0);
    w.sandkeep("status").says("Gemini CLI takes managed settings only from root");
}

fn making_room_in_etc_shows_root_no_more_of_it(w: &mut World) {
    let _model = super::model(w);
    let script = "find /etc -type f -readable ! -path '/etc/claude-code/*' ! -path '/etc/ssl/*' \
                  2>/dev/null | sort; ! touch /etc/new /etc/claude-code/new 2>/dev/null";
    stand_in(w, "claude", script);
    assert_eq!(w.sandkeep("run -- claude").ok(), w.run(script));
}

fn a_linked_instruction_comes_along_and_a_dotenv_beside_it_does_not(w: &mut World) {
    w.host(
        "cd; mkdir -p .claude/commands notes; echo Be-brief > notes/a.md; echo hush > notes/b.md
        ln -s ../../notes/a.md .claude/commands; echo hush > .claude/commands/.env",
    );
    stand_in(
        w,
        "claude",
        "cd; cat .claude/commands/a.md; ! grep -s hush .claude/commands/.env notes/b.md",
    );
    assert_eq!(w.sandkeep("run -- claude").ok(), "Be-brief");
}
