"""E2B's Python SDK, and what the package `sandkeep` adds to it."""

import asyncio
import http.server
import io
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from conftest import URL, operator, wait_until
from e2b import (
    AsyncSandbox,
    CommandExitException,
    FileNotFoundException,
    PtySize,
    Sandbox,
    SandboxException,
    SandboxQuery,
    TimeoutException,
)
from sandkeep import AsyncSandkeep, Sandkeep, SandkeepError, types


def test_a_command_has_its_streams_status_variables_and_directory(user):
    sandbox = user.sandbox(envs={"ALL": "a-secret-value"})
    ran = sandbox.commands.run(
        "echo $ALL $ONE $PWD $HOME; echo é >&2", envs={"ONE": "1"}, cwd="/tmp"
    )
    assert (ran.stdout, ran.stderr) == ("a-secret-value 1 /tmp /home/user\n", "é\n")
    assert len(sandbox.commands.run("head -c 3000000 /dev/zero").stdout) == 3_000_000
    with pytest.raises(CommandExitException) as failed:
        sandbox.commands.run("exit 7")
    assert failed.value.exit_code == 7
    with pytest.raises(TimeoutException):
        sandbox.commands.run("sleep 600", timeout=0.3)
    wait_until(lambda: not sandbox.commands.list())
    events = operator("events", "--all", "--json")
    assert "a-secret-value" not in events and user.token not in events


def test_a_background_command_takes_input_and_outlives_its_stream(user, sandbox):
    cat = sandbox.commands.run("cat", background=True, stdin=True)
    cat.disconnect()
    again = Sandbox.connect(sandbox.sandbox_id, api_key=user.token)
    assert [one.pid for one in again.commands.list()] == [cat.pid]
    watching = again.commands.connect(cat.pid)
    again.commands.send_stdin(cat.pid, "one ")
    again.commands.stream_input(cat.pid, ["two ", "three"])
    again.commands.close_stdin(cat.pid)
    assert watching.wait().stdout == "one two three"

    sleeper = sandbox.commands.run("sleep 600", background=True)
    assert sleeper.kill()
    with pytest.raises(CommandExitException):
        sleeper.wait()
    assert not sandbox.commands.kill(sleeper.pid)
    # What a command leaves behind does not keep its caller waiting.
    assert sandbox.commands.run("sleep 600 & echo left").stdout == "left\n"


def test_a_terminal_has_its_size(sandbox):
    terminal, shown = sandbox.pty.create(PtySize(rows=20, cols=70)), []
    sandbox.pty.resize(terminal.pid, PtySize(rows=33, cols=99))
    sandbox.pty.send_stdin(terminal.pid, b"stty size </dev/tty; exit\n")
    terminal.wait(on_pty=shown.append)
    assert b"33 99" in b"".join(shown)


def test_files_go_in_and_out_and_are_watched(sandbox):
    files, large = sandbox.files, bytes(range(256)) * 20_000
    watcher = files.watch_dir(".", recursive=True)
    files.write("a/b/small", "text", metadata={"kind": "note"})
    files.write("a/streamed", io.BytesIO(large))
    files.write("a/packed", large, gzip=True)
    files.write_files([{"path": "a/one", "data": large}, {"path": "a/two", "data": ""}])
    assert all(
        files.read(f"a/{name}", format="bytes") == large
        for name in ["streamed", "packed", "one"]
    )
    assert files.rename("a/two", "c/two").path == "/home/user/c/two"
    assert [one.name for one in files.list("a", depth=2)] == [
        "b",
        "small",
        "one",
        "packed",
        "streamed",
    ]
    small = files.get_info("/workspace/a/b/small")
    assert (small.size, small.owner, small.permissions, small.metadata) == (
        4,
        "user",
        "-rw-r--r--",
        {"kind": "note"},
    )
    assert not files.make_dir("a")
    assert httpx.get(sandbox.download_url("a/b/small"), verify=False).text == "text"
    files.remove("a")
    with pytest.raises(FileNotFoundException):
        files.read("a/one")
    seen = set()
    wait_until(
        lambda: (
            seen.update((one.name, one.type.value) for one in watcher.get_new_events())
            or ("a", "remove") in seen
        )
    )
    assert ("a/b/small", "create") in seen


def test_sandboxes_are_listed_and_end_when_their_time_is_up(user):
    made = [user.sandbox(metadata={"job": "a b&c", "n": str(n)}) for n in range(3)]
    pages = Sandbox.list(
        SandboxQuery(metadata={"job": "a b&c"}), limit=2, api_key=user.token
    )
    assert [one.metadata["n"] for one in pages.next_items() + pages.next_items()] == [
        "2",
        "1",
        "0",
    ]
    assert not pages.has_next
    made[0].commands.run("sleep 600", background=True)
    made[0].set_timeout(0)
    assert made[1].kill() and not made[1].kill()
    assert [one.is_running() for one in made] == [False, False, True]
    wait_until(
        lambda: (
            sum(
                one["owner"] == user.name
                for one in json.loads(operator("list", "--all", "--json"))
            )
            == 1
        )
    )
    twice = [
        user.http.post("/v2/sandboxes", headers={"idempotency-key": "k"}).json()[
            "sandboxID"
        ]
        for _ in range(2)
    ]
    assert twice[0] == twice[1]


def test_a_pause_keeps_files_and_ends_no_process_unasked(user, sandbox):
    sandbox.commands.run("echo kept | tee file /tmp/file; sleep 600 >/dev/null 2>&1 &")
    with pytest.raises(SandboxException, match="not its memory"):
        sandbox.pause()
    assert sandbox.pause(mode="filesystem") and not sandbox.is_running()
    assert sandbox.connect().commands.run("cat file /tmp/file").stdout == "kept\nkept\n"

    resuming = user.sandbox(lifecycle={"on_timeout": "pause", "auto_resume": True})
    resuming.set_timeout(0)
    assert resuming.get_info().state.value == "paused"
    assert resuming.commands.run("echo back").stdout == "back\n"


def test_snapshots_forks_and_templates_are_copies(user, tmp_path):
    source = user.sandbox(envs={"KEPT": "yes"})
    source.files.write("file", "first")
    source.commands.run(
        "mkdir target; echo Signature: 8a477f597d28d172789f06886806bc55 >target/CACHEDIR.TAG"
    )
    source.commands.run("echo built >target/app")
    source.commands.run("rm -r target")
    Sandkeep(source).undo()
    snapshot = source.create_snapshot("named")
    source.files.write("file", "second")
    [fork] = source.fork()
    assert (
        fork.commands.run("echo $KEPT; cat target/app file; rm file").stdout
        == "yes\nbuilt\nsecond"
    )
    assert source.files.read("file") == "second"
    source.kill()
    assert [
        user.sandbox(name).files.read("file")
        for name in [snapshot.snapshot_id, "named"]
    ] == ["first", "first"]
    assert Sandbox.delete_snapshot(snapshot.snapshot_id, api_key=user.token)
    with pytest.raises(SandboxException, match="not found"):
        user.sandbox(snapshot.snapshot_id)

    (tmp_path / "file").write_text("offered")
    operator("create", "offered", "--from", str(tmp_path), "--label", "template=true")
    operator("create", "private", "--from", str(tmp_path))
    assert user.sandbox("offered").files.read("file") == "offered"
    with pytest.raises(SandboxException, match="no template or snapshot"):
        user.sandbox("private")


def test_a_port_has_an_origin_of_its_own(user, sandbox):
    def visit(host, path="/page", **headers):
        return httpx.get(URL + path, headers={"host": host, **headers}, verify=False)

    closed = user.sandbox(network={"allow_public_traffic": False})
    public = user.sandbox(network={"allow_public_traffic": True})
    assert visit(sandbox.get_host(8000)).status_code == 502
    for one in [sandbox, closed, public]:
        one.commands.run(
            "echo hello >page; exec python3 -m http.server -b 127.0.0.1",
            background=True,
        )
    for one, headers in [
        (sandbox, {}),
        (public, {}),
        (closed, {"e2b-traffic-access-token": closed.traffic_access_token}),
    ]:
        wait_until(
            lambda one=one, headers=headers: (
                visit(one.get_host(8000), **headers).text == "hello\n"
            )
        )
    assert visit(closed.get_host(8000)).status_code == 403
    assert visit(f"8000-{sandbox.sandbox_id}.localhost").status_code == 403
    assert (
        visit(f"8000-{closed.sandbox_id}.{sandbox.sandbox_domain}").status_code == 502
    )
    assert "File not found" in visit(sandbox.get_host(8000), "/openapi.json").text
    page = httpx.get(sandbox.download_url("page"), verify=False)
    assert page.headers["content-security-policy"].startswith("sandbox")


def test_network_rules_change_while_it_runs(user):
    """The node's own loopback is the only server here, and no user's rule may open that."""
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(418)

    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    place = f"localhost:{server.server_port}"
    fetch = f"curl -s --noproxy '' http://{place}/ || true"
    sandbox = user.sandbox(network={"allow_out": [place]})
    sandbox.commands.run(fetch)
    assert not asked
    denial = wait_until(
        lambda: [
            one for one in Sandkeep(sandbox).events() if one["type"] == "egress.denied"
        ]
    )
    assert "keeps from its users" in denial[0]["data"]["denial"]["reason"]
    operator("run", "--allow", place, "--", "sh", "-c", fetch)
    assert asked == ["/"]
    sandbox.update_network({"allow_out": ["a.test"], "deny_out": ["0.0.0.0/0"]})
    allowed = [
        rule["what"]
        for rule in Sandkeep(sandbox).policy()["rules"]
        if rule["section"] == "network"
    ]
    assert allowed and all("a.test" in what for what in allowed)


def test_each_command_and_write_is_a_step_that_can_be_undone(sandbox):
    history = Sandkeep(sandbox)
    sandbox.files.write("file", "one\n")
    sandbox.commands.run("echo two >>file; touch .envrc")
    sandbox.commands.run("cat file")
    steps = [step for step in history.log() if step["tool"]]
    assert [(step["tool"], len(step["files"])) for step in steps] == [
        ("write", 1),
        ("command", 2),
        ("command", 0),
    ]
    assert " one\n+two\n" in history.diff()["patch"]
    assert len(history.undo(dry_run=True)["files"]) == 2 and sandbox.files.exists(
        ".envrc"
    )
    history.undo()
    assert sandbox.files.read("file") == "one\n"
    history.redo()
    assert sandbox.files.read("file") == "one\ntwo\n"
    history.undo(since=steps[0]["before"])
    assert not sandbox.files.list(".")
    with pytest.raises(SandkeepError, match="no step has changes"):
        history.undo()
    sandbox.commands.run("git init -q")
    sandbox.commands.run("echo true >.git/hooks/pre-commit")
    assert history.diff()["git_files"] == [
        {"path": ".git/hooks/pre-commit", "status": "added"}
    ]


def test_a_rule_denies_or_holds_a_command(user, sandbox):
    history = Sandkeep(sandbox)
    sandbox.commands.run("touch file")
    rules = (
        "preset: {name: careful}\ntools: {deny: [{command: rm}], ask: [{command: mv}]}"
    )
    assert (
        "careful" in history.edit_policy(documents=[rules], presets=["pypi"])["layers"]
    )
    with pytest.raises(SandboxException, match="careful"):
        sandbox.commands.run("true && rm file")
    with ThreadPoolExecutor() as threads:
        moving = threads.submit(sandbox.commands.run, "mv file moved")
        history.answer(wait_until(history.approvals)[0]["id"], allow=True)
        moving.result()
    history.edit_policy(remove=["careful"])
    sandbox.commands.run("rm moved")

    sandbox.kill()
    events = list(history.events())
    assert {"tool.denied", "sandbox.destroyed"} <= {one["type"] for one in events}
    assert {one["caller"] for one in events} == {user.name}
    assert list(history.events(since=events[-3]["seq"])) == events[-2:]


def test_the_async_sdk_and_a_stream_of_events(user):
    async def work():
        sandbox = await AsyncSandbox.create(api_key=user.token)
        history, changed = AsyncSandkeep(sandbox), asyncio.Queue()
        since = [one async for one in history.events()][-1]["seq"]
        following = asyncio.ensure_future(anext(history.events(since, follow=True)))
        await sandbox.files.watch_dir(".", on_event=changed.put_nowait)
        await sandbox.commands.run("echo text >file")
        assert (await changed.get()).name == "file"
        assert (await following)["seq"] > since
        assert (await history.undo())["files"] == [
            {"path": "file", "status": "deleted"}
        ]
        assert await sandbox.kill()

    asyncio.run(asyncio.wait_for(work(), 60))


def test_what_is_not_built_says_so(user, sandbox):
    for attempt, words in [
        (sandbox.get_metrics, "no metrics"),
        (
            lambda: user.sandbox(network={"mask_request_host": "a.test"}),
            "maskRequestHost",
        ),
        (lambda: sandbox.commands.run("true", user="postgres"), "no user postgres"),
    ]:
        with pytest.raises(SandboxException, match=words):
            attempt()


def test_the_packages_types_are_those_of_the_document(user):
    schemas = user.http.get("/openapi.json").json()["components"]["schemas"]
    for name in [
        "Approval",
        "Diff",
        "FileChange",
        "Policy",
        "Reverted",
        "Rule",
        "Step",
    ]:
        assert (
            getattr(types, name).__annotations__.keys()
            == schemas[name]["properties"].keys()
        )
