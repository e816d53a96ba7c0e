"""The server inside a sandbox, asked in its own protocol for what the SDKs never send."""

import base64
import json
import struct

import pytest
from conftest import keys_of, wait_until
from sandkeep import Sandkeep


def frame(message):
    body = message if isinstance(message, bytes) else json.dumps(message).encode()
    return struct.pack(">BI", 0, len(body)) + body


class Envd:
    def __init__(self, user, sandbox):
        self.http, self.keys = user.http, keys_of(sandbox)

    def send(self, method, path, headers=None, **parts):
        headers = {**self.keys, **(headers or {})}
        return self.http.request(method, path, headers=headers, **parts)

    def files(self, method, **fields):
        return self.send("POST", f"/filesystem.Filesystem/{method}", json=fields)

    def process(self, method, **fields):
        return self.send("POST", f"/process.Process/{method}", json=fields)

    def stream(self, method, *messages):
        """All that it answers. The last message is the stream's end."""
        body = b"".join(map(frame, messages))
        rest = self.send("POST", f"/process.Process/{method}", content=body).content
        answers = []
        while rest:
            end = 5 + int.from_bytes(rest[1:5], "big")
            answers.append(json.loads(rest[5:end]))
            rest = rest[end:]
        return answers

    def start(self, tag, script, **options):
        """Leaves it running."""
        process = {"cmd": "sh", "args": ["-c", script]}
        body = frame({"process": process, "tag": tag, **options})
        with self.http.stream(
            "POST", "/process.Process/Start", headers=self.keys, content=body
        ) as answer:
            assert b'"pid"' in next(answer.iter_raw())
        return {"tag": tag}


@pytest.fixture
def envd(user, sandbox):
    return Envd(user, sandbox)


def refuses(answer, status, words):
    assert answer.status_code == status, answer.text
    assert words in answer.json()["message"]


def typed(text):
    return {"stdin": base64.b64encode(text.encode()).decode()}


def test_a_directory_is_made_with_its_parents_as_one_step(sandbox, envd):
    assert sandbox.files.make_dir("a/b")
    assert sandbox.files.get_info("a/b").type.value == "dir"
    assert Sandkeep(sandbox).log()[0]["tool"] == "mkdir"
    Sandkeep(sandbox).undo()
    assert not sandbox.files.exists("a")

    sandbox.commands.run("touch file; ln -s nowhere dangling")
    refuses(envd.files("MakeDir", path="file"), 400, "not a directory")
    refuses(envd.files("ListDir", path="file"), 400, "not a directory")
    refuses(envd.files("MakeDir", path="dangling"), 409, "cannot create")


def test_a_removal_fails_only_if_something_stays(sandbox, envd):
    sandbox.commands.run("mkdir closed; touch closed/file; chmod 500 closed")
    refuses(envd.files("Remove", path="closed/file"), 403, "cannot remove")
    assert sandbox.files.exists("closed/file")
    sandbox.commands.run("chmod 700 closed")
    for _ in range(2):
        assert envd.files("Remove", path="closed/file").status_code == 200
        assert not sandbox.files.exists("closed/file")


def test_only_a_regular_file_with_a_name_goes_in_or_out(sandbox, envd):
    sandbox.commands.run("mkdir directory; mkfifo fifo")
    for method, path, words in [
        ("GET", "/files", "names no file"),
        ("POST", "/files", "names no file"),
        ("GET", "/files?path=directory", "it is a directory"),
        ("GET", "/files?path=fifo", "not a regular file"),
    ]:
        refuses(envd.send(method, path), 400, words)
    packed = envd.send("POST", "/files?path=new", {"content-encoding": "br"})
    refuses(packed, 400, "gzip")
    assert not sandbox.files.exists("new")

    parts = [("note", ("other", b"no")), ("file", ("new", b"text"))]
    written = envd.send("POST", "/files", files=parts).json()
    assert [one["name"] for one in written] == ["new"]
    assert envd.send("GET", "/files?path=new").text == "text"
    refuses(envd.files("Truncate", path="new"), 501, "no such method")


def test_an_upload_replaces_all_of_a_files_metadata(sandbox):
    sandbox.files.write("file", "one", metadata={"kind": "note", "old": "yes"})
    sandbox.files.write("file", "two", metadata={"kind": "letter"})
    assert sandbox.files.get_info("file").metadata == {"kind": "letter"}


def test_a_command_that_cannot_start_says_why(sandbox, envd):
    for message, words in [
        (b"{", "cannot read the request"),
        ({"process": {"cmd": "true", "cwd": "absent"}}, "absent' does not exist"),
        ({"process": {"cmd": "no-such-program"}}, "cannot start no-such-program"),
    ]:
        [end] = envd.stream("Start", message)
        assert end["error"]["code"] == "invalid_argument"
        assert words in end["error"]["message"]
    assert Sandkeep(sandbox).log()[0]["failed"]


def test_a_program_is_logged_as_a_shell_would_take_it(sandbox, envd):
    process = {"cmd": "touch", "args": ["plain", "it's two"]}
    *_, ended, _ = envd.stream("Start", {"process": process})
    assert ended["event"]["end"]["exitCode"] == 0
    assert sandbox.files.exists("it's two")
    assert "touch plain 'it'\\''s two'" in Sandkeep(sandbox).log()[0].values()


def test_a_process_is_found_by_its_tag_and_can_be_asked_to_end(sandbox, envd):
    script = "trap 'echo asked >ended; exit' TERM; sleep 600 & touch ready; wait"
    server = envd.start("server", script)
    wait_until(lambda: sandbox.files.exists("ready"))
    end = {"signal": "SIGNAL_SIGTERM"}
    refuses(envd.process("SendSignal", process={"tag": "x"}, **end), 404, "not found")
    assert envd.process("SendSignal", process=server, **end).status_code == 200
    wait_until(lambda: not sandbox.commands.list())
    assert sandbox.files.read("ended") == "asked\n"


def test_input_needs_a_process_that_takes_it(sandbox, envd):
    deaf = envd.start("deaf", "sleep 600", stdin=False)
    refused = envd.process("SendInput", process=deaf, input=typed("x"))
    refuses(refused, 400, "stdin is closed")
    terminal = envd.start("terminal", "sleep 600", pty={})
    refuses(envd.process("CloseStdin", process=terminal), 400, "Ctrl-D")

    cat = envd.start("cat", "cat >heard")
    [end] = envd.stream("StreamInput", {"data": {"input": typed("early")}})
    assert "must first name a process" in end["error"]["message"]
    assert envd.stream(
        "StreamInput",
        {"start": {"process": cat}},
        {"keepalive": {}},
        {"data": {"input": typed("in time")}},
    ) == [{}, {}]
    assert envd.process("CloseStdin", process=cat).status_code == 200
    wait_until(lambda: len(sandbox.commands.list()) == 2)
    assert sandbox.files.read("heard") == "in time"


def test_a_watcher_that_is_removed_is_gone_and_makes_room_for_another(envd):
    watchers = [envd.files("CreateWatcher", path=".").json() for _ in range(16)]
    refuses(envd.files("CreateWatcher", path="."), 429, "16 watchers")
    assert envd.files("GetWatcherEvents", **watchers[0]).json() == {"events": []}
    assert envd.files("RemoveWatcher", **watchers[0]).status_code == 200
    for method in ["GetWatcherEvents", "RemoveWatcher"]:
        refuses(envd.files(method, **watchers[0]), 404, "watcher was not found")
    wait_until(lambda: envd.files("CreateWatcher", path=".").is_success)


def test_a_watcher_passes_over_a_directory_that_it_may_not_read(sandbox):
    sandbox.commands.run("mkdir -p /tmp/top/open; mkdir -m 0 /tmp/top/closed")
    watcher = sandbox.files.watch_dir("/tmp/top", recursive=True)
    sandbox.commands.run("touch /tmp/top/open/file")
    assert wait_until(watcher.get_new_events)[0].name == "open/file"
    sandbox.commands.run("rmdir /tmp/top/closed")


def test_a_watcher_that_is_not_asked_in_time_says_that_events_were_lost(sandbox, envd):
    sandbox.commands.run("mkdir /tmp/busy")
    watcher = envd.files("CreateWatcher", path="/tmp/busy").json()
    # The first flood fills the server's queue and the second the kernel's, which
    # would merge the events of a single file.
    flood = """exec 3>/tmp/busy/a 4>/tmp/busy/b
        most=$(cat /proc/sys/fs/inotify/max_queued_events)
        for _ in $(seq $((most / 2 + 9000))); do echo >&3; echo >&4; done"""
    for _ in range(2):
        sandbox.commands.run(flood)
    wait_until(
        lambda: "events were lost" in envd.files("GetWatcherEvents", **watcher).text
    )
