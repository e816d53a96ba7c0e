//! The harmless keys cover what git itself writes, and none that makes it run a program.

use sandkeep_git::GitConfig;

use crate::Scratch;

fn risky(text: &[u8]) -> Vec<String> {
    let config = GitConfig::parse(text).unwrap();
    let risky = config.entries().iter().filter(|entry| !entry.is_harmless());
    risky.map(|entry| String::from_utf8(entry.name()).unwrap()).collect()
}

#[test]
fn all_that_everyday_commands_write_is_harmless() {
    let Some(scratch) = Scratch::new() else { return };
    let files = scratch.sh(
        "exec 3>&1 >&2; git init -q -b main origin; git -C origin commit -q --allow-empty -m a
        git -C origin config uploadpack.allowFilter true; git init -q --object-format=sha256 new
        git clone -q --mirror origin mirror; git init -q --bare --shared bare
        git clone -q --filter=blob:none --no-tags --sparse file://$PWD/origin partial
        git clone -q origin clone; cd clone; git checkout -qb topic; git push -qu ../bare topic
        git remote add web https://host.test/a.git; git remote add ssh git@host.test:a/b.git
        git -c protocol.file.allow=always submodule -q add ../origin lib/part; git worktree add -q ../w
        cd ..; rm -rf origin; find . -name config -o -name config.worktree >&3",
    );
    let files = String::from_utf8(files).unwrap();
    assert!(files.lines().count() >= 7, "{files}");
    for file in files.lines() {
        assert_eq!(risky(&scratch.read(file)), [""; 0], "{file}");
    }
}

#[test]
fn each_setting_with_which_git_runs_a_program_is_risky() {
    let Some(scratch) = Scratch::new() else { return };
    scratch.sh(
        r#"mkdir bin; printf '#!/bin/sh\ntouch ~/ran; exit 1\n' > bin/mark; chmod +x bin/mark
        cp bin/mark bin/pre-commit; cp bin/mark bin/git-remote-mark
        printf '[core]\nfsmonitor = mark\n' > included; git init -q -b main repository; cd repository
        echo '* diff=x filter=x' > .gitattributes; echo 1 > file; git add .; git commit -qm a
        git remote add origin .; echo 22 > file; cp .git/config ../clean"#,
    );
    for (key, value, command) in [
        ("core.fsmonitor", "mark", "status"),
        ("core.hookspath", "../bin", "commit -am b"),
        ("core.editor", "mark", "commit -a"),
        ("alias.x", "!mark", "x"),
        ("include.path", "~/included", "status"),
        ("includeif.onbranch:main.path", "~/included", "status"),
        ("diff.external", "mark", "diff"),
        ("diff.x.textconv", "mark", "diff"),
        ("filter.x.clean", "mark", "diff"),
        ("gpg.program", "mark", "commit -S -am b"),
        ("remote.origin.uploadpack", "mark", "fetch"),
        ("remote.origin.receivepack", "mark", "push origin main"),
        ("remote.origin.vcs", "mark", "fetch"),
        ("remote.origin.url", "mark::x", "fetch"),
        ("remote.origin.pushurl", "mark://x", "push origin main"),
        ("branch.main.remote", "mark::x", "fetch"),
        ("remote.pushdefault", "mark::x", "-c push.default=current push"),
        ("url.mark::x.insteadof", ".", "fetch"),
    ] {
        scratch.sh(&format!(
            "cd repository; cp ../clean .git/config; git config '{key}' '{value}'
            PATH=~/bin:$PATH git {command} || true; rm ~/ran"
        ));
        assert_eq!(risky(&scratch.read("repository/.git/config")), [key]);
    }
}

#[test]
fn no_key_that_git_documents_as_a_program_or_a_file_is_harmless() {
    let Some(scratch) = Scratch::new() else { return };
    let names = String::from_utf8(scratch.sh("git help --config")).unwrap().to_lowercase();
    let endings = "askpass cmd command dir driver editor external file helper hook pager path \
                   program proxy template textconv tool viewer";
    let is_suspect = |name: &&str| {
        let key = name.rsplit('.').next().unwrap();
        // These only say whether to show something.
        let is_look = ["advice.", "color."].iter().any(|section| name.starts_with(section));
        let is_switch = *name == "core.quotepath";
        endings.split(' ').any(|ending| key.ends_with(ending)) && !is_look && !is_switch
    };
    let suspects: Vec<_> =
        names.lines().filter(|line| !line.contains(' ')).filter(is_suspect).collect();
    assert!(suspects.len() > 40, "{suspects:?}");
    for name in suspects {
        let name = name.replace(['<', '>', '*'], "x");
        let (header, key) = name.rsplit_once('.').unwrap();
        assert_eq!(risky(format!("[{header}]\n{key} = x").as_bytes()), [name]);
    }
}

#[test]
fn a_value_that_could_be_taken_for_an_option_or_leave_the_repository_is_risky() {
    for text in [
        "[remote \"a\"]url = ssh://-oProxyCommand=x/a",
        "[remote \"a\"]url = user@-host.test:a",
        "[remote \"a\"]url = https://a.test/%0Ahost=b.test",
        "[remote \"a\"]fetch = --upload-pack=x",
        "[remote \"ext::x\"]prune",
        "[submodule \"a\"]update = !x",
        "[submodule \"../a\"]active",
    ] {
        assert_eq!(risky(text.as_bytes()).len(), 1, "{text}");
    }
}
