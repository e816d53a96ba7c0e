//! Tab, in the real shells.

use sandkeep_tests::{Terminal, World, cases, json, quote, text};

cases![
    bash_completes_commands_and_names: EMBEDDED_ONLY,
    zsh_completes_commands_and_names: EMBEDDED_ONLY,
    zsh_completes_at_the_first_tab_from_a_file_in_fpath: EMBEDDED_ONLY,
    fish_completes_commands_and_names: EMBEDDED_ONLY,
    each_argument_gets_its_kind_of_name,
    a_tab_makes_no_sandbox_and_shows_no_error: EMBEDDED_ONLY,
    the_variable_alone_cannot_silence_a_hook: EMBEDDED_ONLY,
];

fn agent_files(w: &World) {
    w.host(
        "sandkeep snapshot create --label before-upgrade; sandkeep policy add rubygems
        mkdir ../other; sandkeep create faraway --workspace ../other; touch some-file
        sandkeep -n faraway snapshot create --label elsewhere",
    );
}

/// Types what stands before the `|`, and a Tab.
fn tab(terminal: &Terminal, line: &str) {
    let (typed, _) = line.split_once('|').unwrap();
    terminal.press(&format!("-l -- {}", quote(typed)));
    terminal.press("Tab");
    // A shell may also show a guess, which only a real completion keeps when more is typed.
    terminal.wait_for(&line.replace('|', ""));
    terminal.press("-l MORE");
    terminal.wait_for(&format!("{} MORE", line.replace('|', "")));
    terminal.press("C-u");
}

/// `start` ends by printing `is-ready`.
fn completes_in(w: &World, shell: &str, start: &[&str]) {
    let Some(terminal) = w.has(shell).then(|| w.terminal()).flatten() else { return };
    agent_files(w);
    start.iter().for_each(|line| terminal.enter(line));
    terminal.wait_for("is-ready");
    for line in [
        "sandkeep snap|shot",
        "sandkeep undo --dry|-run",
        "sandkeep -n fara|way",
        "sandkeep snapshot restore bef|ore-upgrade",
        "sandkeep -n faraway diff els|ewhere",
        "sandkeep policy add hugg|ingface",
        "sandkeep diff -- some|-file",
    ] {
        tab(&terminal, line);
    }
}

fn bash_completes_commands_and_names(w: &mut World) {
    completes_in(w, "bash", &["source <(sandkeep completions bash); echo is-''ready"]);
}

fn zsh_with(w: &World, set_up: &str) {
    let rc = format!("bindkey -e; autoload compinit; {set_up}; PS1='is-ready> '");
    w.write("../.zshrc", rc);
    completes_in(w, "zsh", &["exec zsh --no-globalrcs"]);
}

fn zsh_completes_commands_and_names(w: &mut World) {
    zsh_with(w, "compinit -uD; source <(sandkeep completions zsh)");
}

fn zsh_completes_at_the_first_tab_from_a_file_in_fpath(w: &mut World) {
    w.host("mkdir ../functions; sandkeep completions zsh > ../functions/_sandkeep");
    zsh_with(w, "fpath+=~/functions; compinit -uD");
}

fn fish_completes_commands_and_names(w: &mut World) {
    // Without that directory, fish starts a long job that reads every man page.
    w.host(
        "mkdir -p ~/.config/fish/completions ~/.local/share/fish/generated_completions
        mkdir -p ~/.cache/fish/generated_completions
        sandkeep completions fish > ~/.config/fish/completions/sandkeep.fish
        echo 'function fish_prompt; echo \"is-ready> \"; end' > ~/.config/fish/config.fish",
    );
    completes_in(w, "fish", &["exec fish"]);
}

/// What fish offers at the end of `line`, less the options.
fn offers(w: &World, line: &str) -> String {
    let script = format!("sandkeep completions fish | source; complete -C {}", quote(line));
    let ran = w.try_host(&format!("fish --no-config -c {}", quote(&script)));
    assert_eq!(ran.exits(0).stderr, "");
    let names = ran.stdout.lines().filter_map(|line| line.split('\t').next());
    names.filter(|name| !name.starts_with('-')).collect::<Vec<_>>().join(" ")
}

fn each_argument_gets_its_kind_of_name(w: &mut World) {
    if !w.has("fish") {
        return;
    }
    agent_files(w);
    w.host("sandkeep snapshot create --label 'not; a word'");
    w.host("mkdir ../gone; sandkeep create fallen --workspace ../gone; sandkeep destroy fallen");
    let run = w.json("-n faraway run -- touch new")["run"].clone();
    w.host("sandkeep snapshot restore --to twin");
    let snapshots = "v2 before-upgrade v1";
    for (lines, expected) in [
        ("-n fa,destroy fa,log --name fa", "faraway"),
        ("snapshot show ,snapshot delete ,snapshot restore ,snapshot push ", snapshots),
        ("diff --step ,undo ,undo --since ", snapshots),
        ("diff ,diff v1 ", "v2 before-upgrade v1 twin"),
        ("apply ", "twin"),
        ("snapshot show -n faraway e,--name=faraway diff e", "elsewhere"),
        ("-n faraway undo --run ,-n faraway log --run ", text(&run)),
        ("policy add gith,run --preset gith,policy show gith", "github github-write"),
        ("policy remove r,policy show r", "rubygems"),
        ("login c", "claude codex"),
        ("guard hook --agent c,run --agent c,agents c", "claude codex copilot"),
        ("run -- cat so,undo -- ", "some-file"),
        ("policy remove n,create fa,run --fork fa", ""),
    ] {
        for line in lines.split(',') {
            assert_eq!(offers(w, &format!("sandkeep {line}")), expected, "{line}");
        }
    }
}

fn a_tab_makes_no_sandbox_and_shows_no_error(w: &mut World) {
    if !w.has("fish") {
        return;
    }
    assert_eq!(offers(w, "sandkeep policy add np"), "npm");
    assert_eq!(w.daemon(), None);
    for line in ["diff ", "policy remove ", "-n absent diff ", "-n '?' diff ", "--bad diff v"] {
        assert_eq!(offers(w, &format!("sandkeep {line}")), "", "{line}");
    }
    assert_eq!(w.json("list"), json!([]));
    w.sandkeep("completions csh").exits(2).says("bash, zsh, fish");
}

fn the_variable_alone_cannot_silence_a_hook(w: &mut World) {
    w.set("SANDKEEP_COMPLETE", "bash");
    w.try_host("echo nonsense | sandkeep guard hook --agent claude --unknown").exits(2);
    assert_eq!(w.run("echo ran"), "ran");
}
