//! `cp` and `create --from`. On NATS the sandbox is on another node.

use rustix::process::Signal;
use sandkeep_tests::{Process, Setup, World, cases, column, json, text, wait_until};

use crate::cluster::start_node;
use crate::projects::noise;

cases![
    a_tree_goes_in_and_comes_out_whole,
    a_target_is_a_directory_to_go_into_or_a_new_name,
    an_upload_is_the_users_own_and_loses_nothing,
    no_link_in_a_workspace_is_followed,
    an_archive_stays_within_its_place,
    a_copy_replaces_no_repository_and_widens_no_access,
    commits_come_back_by_git,
    a_sandbox_is_made_from_a_directory_or_a_url,
    a_new_workspace_gets_no_denied_file_and_no_token,
    an_interrupted_create_leaves_nothing,
];

struct Made {
    workspace: String,
    /// The flag that picks its node.
    at: &'static str,
    _node: Option<[Process; 2]>,
}

fn create(w: &World) -> Made {
    let node = (w.setup == Setup::Nats).then(|| start_node(w, "other", ""));
    let at = if node.is_some() { "--node other" } else { "" };
    let made = w.json(&format!("create box {at} --from ."));
    Made { workspace: text(&made["workspace"]).into(), at, _node: node }
}

fn fill(w: &World) {
    w.host(&noise("large", 3000));
    w.host("long=$(printf %0200d 7); mkdir -p tree/empty tree/$long/$long; mv large tree/$long/$long; cd tree
        echo text > \"$(printf 'odd \\377\\nname')\"; : > script; chmod 755 script; ln -s /absent/$long link");
}

fn a_tree_goes_in_and_comes_out_whole(w: &mut World) {
    let made = create(w);
    fill(w);
    assert_eq!(w.json("cp tree box:")["files"], 4);
    w.assert_tree(&format!("{}/tree", made.workspace), &w.tree("tree"));
    w.host("sandkeep cp box:tree back; sandkeep cp box:tree - | tar xC ..");
    for copy in ["back", "../tree"] {
        w.assert_tree(copy, &w.tree("tree"));
    }
    w.host("mkfifo tree/fifo");
    w.sandkeep("cp tree box:").exits(0).says("left out").says("tree/fifo");
}

fn a_target_is_a_directory_to_go_into_or_a_new_name(w: &mut World) {
    let made = create(w);
    w.host("mkdir dir; touch dir/inner file ./a:b; ln -s $PWD/file ../own-link
        for pair in 'file box:renamed' 'file box:new/' 'dir box:new' 'dir box:copy' 'dir/. box:flat' './a:b box:' '../own-link box:' 'file box:deep/er/'; do sandkeep cp $pair; done");
    let listing = w.host(&format!("cd {}; find * -type f | sort | xargs", made.workspace));
    assert_eq!(
        listing,
        "a:b copy/inner deep/er/file flat/inner new/dir/inner new/file own-link renamed"
    );
    w.sandkeep("cp file dir").refuses(2, "exactly one side");
    w.sandkeep("cp box:a box:b").refuses(2, "exactly one side");
    w.sandkeep("cp file box:../out").refuses(2, "outside the workspace");
    w.sandkeep("cp absent box:").exits(1).says("No such file");
    w.sandkeep("cp box:absent .").exits(1).says("No such file");
    w.sandkeep("cp file box:no/such/place").exits(1).says("No such file");
    w.sandkeep("cp dir box:renamed").refuses(1, "not a directory");
}

fn an_upload_is_the_users_own_and_loses_nothing(w: &mut World) {
    let made = create(w);
    w.write(&format!("{}/kept", made.workspace), "unsaved");
    w.host("echo mine | tee kept > .envrc; sandkeep cp kept box:");
    let run = w.start_run("-n box", "touch theirs", "true");
    w.host("sandkeep cp .envrc box:");
    assert!(!run.finish().exits(0).stderr.contains("set aside"));
    assert_eq!(w.json("-n box undo")["files"], json!(["theirs"]));
    assert_eq!(w.host(&format!("cd {}; cat .envrc kept", made.workspace)), "mine\nmine");
    w.host("sandkeep -n box snapshot restore v1");
    assert_eq!(w.read(&format!("{}/kept", made.workspace)), "unsaved");
}

fn no_link_in_a_workspace_is_followed(w: &mut World) {
    let _made = create(w);
    w.host("mkdir ../outside; echo sentinel > ../outside/file; echo new > file");
    let before = w.tree("../outside");
    w.try_run("-n box --env TOP", "ln -s $TOP/home/outside dir; ln -s $TOP/home/outside/file file")
        .exits(0);
    w.sandkeep("cp box:file got").refuses(1, "is a link");
    w.sandkeep("cp box:dir/file got").refuses(1, "is a link");
    w.sandkeep("cp file box:dir/file").refuses(1, "is a link");
    w.sandkeep("cp file box:dir/").refuses(1, "is a link");
    assert!(!w.exists("got"));
    w.sandkeep("cp file box:").refuses(1, "is a link");
    w.host("sandkeep cp file box:new; sandkeep cp box: all");
    assert_eq!(w.host("cat all/new; test -L all/dir"), "new");
    // Now the caller's project has the run's links too.
    for pair in [
        "box:new all/file",
        "box:new all/dir/",
        "box:new all/dir/file",
        "all/file box:got",
        "all/dir/file box:got",
    ] {
        w.sandkeep(&format!("cp {pair}")).refuses(1, "is a link");
    }
    w.host("sandkeep snapshot create");
    w.try_host("cd $TOP/state; sandkeep cp box:new $TOP/home/project/all/dir/")
        .refuses(1, "is a link");
    w.assert_tree("../outside", &before);
}

fn an_archive_stays_within_its_place(w: &mut World) {
    let made = create(w);
    w.host("mkdir ../outside d; echo text | tee file d/file ../outside/file; ln file second; ln -s $TOP/home/outside link");
    let before = w.tree("../outside");
    let send = |tar: &str| w.try_host(&format!("tar c {tar} | sandkeep cp - box:in"));
    assert_eq!(send("./file second d").ok(), "Copied 3 files, 10 B");
    send("-P --transform 's,^,../,' file").refuses(1, "outside the place");
    send("-P $TOP/home/outside/file").refuses(1, "outside the place");
    send("--transform 's,^d/,link/,' link d/file").refuses(1, "is a link");
    send("-P --transform 's,^file$,../../outside/file,RS' file second")
        .refuses(1, "outside the place");
    send("-z file").refuses(1, "not compressed");
    w.host(&noise("file", 3000));
    for cut in ["file | head -c 100000", "d/file | head -c 1024", "file | head -c 0"] {
        send(cut).refuses(1, "cannot read the archive: it ended early");
    }
    w.assert_tree("../outside", &before);
    assert_eq!(
        w.host(&format!("cd {}; ls -A . in | xargs; cat in/file", made.workspace)),
        ".: in in: d file link second\ntext"
    );
}

fn a_copy_replaces_no_repository_and_widens_no_access(w: &mut World) {
    let _made = create(w);
    w.host(
        "git init -q; echo mine > file; chmod 600 file; mkfifo ../fifo; sandkeep snapshot create",
    );
    w.try_run("-n box", "git init -q; echo theirs > file").exits(0);
    for pair in ["box:. .", "box:.git/. .git"] {
        w.sandkeep(&format!("cp {pair}")).refuses(1, "two repositories");
    }
    assert_eq!(w.host("cat file; echo unsaved > file"), "mine");
    w.sandkeep("cp box:file ../fifo").refuses(1, "FIFO");
    w.sandkeep("cp box:file .").exits(0).says("replaced 1 file; the snapshot v4");
    assert_eq!(w.host("cat file; stat -c %a file"), "theirs\n600");
    assert_eq!(w.host("sandkeep snapshot restore v4 >&2; cat file"), "unsaved");
    w.try_run("-n box", "mkdir project; echo theirs > project/file").exits(0);
    w.sandkeep("cp box:project ..").exits(0).says("of project is from before");
}

fn commits_come_back_by_git(w: &mut World) {
    let Made { at, _node, .. } = create(w);
    w.host(&format!(
        "git init -qb main; git commit -q --allow-empty -m first; sandkeep create api {at} --from ."
    ));
    w.try_run("-n api", "git commit -q --allow-empty -m second").exits(0);
    w.host("git pull -q --upload-pack='sandkeep -n api run -- git upload-pack' . main");
    assert_eq!(w.host("git log --format=%s | xargs"), "second first");
}

fn a_new_workspace_gets_no_denied_file_and_no_token(w: &mut World) {
    let Made { at, _node, .. } = create(w);
    w.host("git init -q; git commit -q --allow-empty -m first; mkdir real; ln -s real linked; touch key real/key; touch -d 2001-02-03 plain");
    let files = |name: &str, from: &str| {
        w.sandkeep(&format!("create {name} {at} --from {from}")).exits(0);
        w.try_run(&format!("-n {name}"), "find * -type f | sort | xargs").ok()
    };
    assert_eq!(files("all", "."), "key plain real/key");
    w.write(
        "../plan.yaml",
        "{name: a, resources: {r: {type: fs-directory, path: .}}, steps: [{on: r, run: 'true'}]}",
    );
    assert!(text(&w.json("-n all plan explain ../plan.yaml")["paths"]["r"]).ends_with("/all"));
    assert_eq!(w.try_run("-n all", "date -r plain +%Y").ok(), "2001");
    w.write("../deny.yaml", "preset: {name: deny}\nfilesystem: {deny_read: [key, linked/key]}");
    w.host("sandkeep policy add --from-file ../deny.yaml");
    assert_eq!(files("some", "."), "plain");

    let url = "https://user:the-token@git.test/repo";
    w.host(&format!("git config --global url.file://$PWD.insteadOf {url}; sandkeep create clone {at} --from {url}"));
    let origin = w.try_run("-n clone", "git config remote.origin.url; ! grep -r the-token .");
    assert_eq!(origin.ok(), "https://git.test/repo");
}

fn an_interrupted_create_leaves_nothing(w: &mut World) {
    let Made { at, workspace, _node } = create(w);
    w.host("truncate -s 8G large");
    let mut creating = w.spawn(&format!("exec sandkeep create cut {at} --from ."));
    wait_until("the copy has begun", || w.exists(&format!("{workspace}/../cut")));
    creating.signal(Signal::TERM);
    creating.finish().exits(1).says("interrupted");
    assert_eq!(w.host(&format!("rm large; ls {workspace}/..")), "box");
}

fn a_sandbox_is_made_from_a_directory_or_a_url(w: &mut World) {
    let Made { at, workspace, _node } = create(w);
    fill(w);
    w.host("git init -q; git add -A; git commit -qm first; touch untracked");
    let copy = w.json(&format!("create copy {at} --from ."));
    assert_eq!(w.tree(&format!("{}/tree", text(&copy["workspace"]))), w.tree("tree"));
    assert_eq!(w.try_run("-n copy", "git status --short").ok(), "?? untracked");
    w.json(&format!("create clone {at} --from file://$PWD"));
    assert_eq!(w.try_run("-n clone", "git log --format=%s; git status --short").ok(), "first");

    w.host("git worktree add -q ../linked");
    for (source, cause) in [
        ("absent", "not a directory"),
        ("file:///absent", "git clone"),
        ("../linked", "linked worktree"),
    ] {
        w.sandkeep(&format!("create failed {at} --from {source}")).refuses(1, cause);
    }
    w.host("mkdir ../closed; touch ../closed/a; chmod 0 ../closed/a");
    w.sandkeep(&format!("create failed {at} --from ../closed")).exits(1).says("Permission denied");
    w.sandkeep(&format!("create copy {at} --from .")).refuses(1, "already");
    assert_eq!(column(&w.json("list"), "name"), json!(["box", "clone", "copy"]));
    assert_eq!(w.host(&format!("ls {workspace}/.. | xargs")), "box clone copy");
}
