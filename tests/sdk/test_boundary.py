"""What one user can do to another, and to the node."""

import json
import os
import selectors
import socket
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import msgpack
import pytest
from conftest import URL, User, keys_of, operator, wait_until
from cryptography.hazmat.primitives.asymmetric.x25519 import (
    X25519PrivateKey,
    X25519PublicKey,
)
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from e2b import Sandbox, SandboxException
from sandkeep import Sandkeep
from websockets.sync.client import connect

E2B_ROUTES = [
    "GET /sandboxes/{id}",
    "POST /sandboxes/{id}/connect",
    "POST /v2/sandboxes/{id}/connect",
    "POST /sandboxes/{id}/timeout",
    "POST /sandboxes/{id}/fork",
    "PUT /sandboxes/{id}/network",
    "POST /sandboxes/{id}/snapshots",
    "POST /sandboxes/{id}/pause",
    "DELETE /sandboxes/{id}",
]
LISTS = [
    "/sandboxes",
    "/v2/sandboxes",
    "/snapshots",
    "/sandkeep/v1/approvals",
    "/sandkeep/v1/events",
]
ENVD_METHODS = {
    "process.Process": "Start Connect List Update SendInput StreamInput SendSignal CloseStdin",
    "filesystem.Filesystem": "Stat ListDir MakeDir Move Remove WatchDir CreateWatcher GetWatcherEvents RemoveWatcher",
}
ENVD_ROUTES = ["GET /health", "GET /files?path=file", "POST /files?path=file"] + [
    f"POST /{service}/{method}"
    for service, methods in ENVD_METHODS.items()
    for method in methods.split()
]


def routes_with_an_id(user):
    """Every one of Sandkeep's own comes from the document, so that none can be forgotten."""
    paths = user.http.get("/openapi.json").json()["paths"]
    assert {path for path in paths if "/sandboxes/" not in path} == {
        *LISTS[3:],
        "/sandkeep/v1/approvals/{id}",
    }
    own = [
        f"{method.upper()} {path}"
        for path in paths
        for method in paths[path]
        if "/sandboxes/" in path
    ]
    return sorted(own, key=lambda route: "redo" in route) + E2B_ROUTES


def send(user, route, id="", **options):
    return user.http.request(*route.format(id=id).split(), **options)


def test_no_route_reaches_anything_of_another_users(user, sandbox):
    other, id = User(), sandbox.sandbox_id
    theirs = other.sandbox()
    sandbox.files.write("file", "private")
    snapshot, history = sandbox.create_snapshot("saved").snapshot_id, Sandkeep(sandbox)
    history.edit_policy(
        documents=["preset: {name: asks}\ntools: {ask: [{command: date}]}"]
    )
    name = user.http.get(f"/sandboxes/{id}").json()["sandkeepName"]

    with ThreadPoolExecutor() as threads:
        held = threads.submit(sandbox.commands.run, "date")
        approval = wait_until(history.approvals)[0]["id"]
        for path in LISTS:
            assert (
                id in user.http.get(path).text and id not in other.http.get(path).text
            ), path
        assert other.http.post(f"/sandkeep/v1/approvals/{approval}").status_code == 404
        history.answer(approval, allow=True)
        held.result()
    assert other.http.get(f"/sandkeep/v1/events?sandbox={id}").text == ""
    assert other.http.get(f"/snapshots?sandboxID={id}").json() == []
    for template in [snapshot, "saved", id, name]:
        assert (
            other.http.post("/v2/sandboxes", json={"templateID": template}).status_code
            == 404
        )
        assert other.http.delete(f"/templates/{template}").status_code == 404
    for route in ENVD_ROUTES:
        assert (
            send(
                other, route, headers={**keys_of(theirs), "e2b-sandbox-id": id}
            ).status_code
            == 502
        ), route
        for key in [
            other.token,
            theirs.traffic_access_token[:24] + sandbox._envd_access_token[24:],
        ]:
            assert send(
                other, route, headers={"e2b-sandbox-id": id, "x-access-token": key}
            ).status_code in (401, 502)
    assert other.http.get(theirs.download_url("file")).status_code == 404
    assert (
        other.http.get(
            sandbox.download_url("absent").replace("absent", "file")
        ).status_code
        == 401
    )

    unknown = "0" * 23 + "1"
    for route in routes_with_an_id(user):
        for target in [id, name]:
            refused = send(other, route, target)
            assert refused.status_code == 404, route
            assert (
                refused.text.replace(target, unknown)
                == send(other, route, unknown).text
            )
        assert send(user, route, id, headers={"x-api-key": ""}).status_code == 401
        assert send(user, route, id).is_success, route


def test_a_read_only_token_sees_and_changes_nothing(user, sandbox):
    reader = User("--read-only", name=user.name)
    sandbox.files.write("file", "text")
    seen = Sandbox.connect(sandbox.sandbox_id, timeout=3000, api_key=reader.token)
    assert (
        seen.files.read("file") == "text"
        and seen.get_info().end_at == sandbox.get_info().end_at
    )
    for route in [*routes_with_an_id(user), "POST /v2/sandboxes"]:
        is_allowed = route.startswith("GET") or route.endswith("connect")
        assert send(reader, route, sandbox.sandbox_id).status_code == (
            200 if is_allowed else 403
        ), route
    for attempt in [
        lambda: seen.commands.run("true"),
        lambda: seen.files.write("file", ""),
        lambda: seen.files.remove("file"),
    ]:
        with pytest.raises(SandboxException, match="read-only"):
            attempt()
    assert reader.http.post(seen.upload_url("file"), content=b"").status_code == 403
    sandbox = user.sandbox()
    sandbox.create_snapshot("connect")
    assert [
        one.http.delete("/templates/connect").status_code for one in [reader, user]
    ] == [403, 204]


def test_a_token_that_is_revoked_or_has_expired_opens_nothing(user, sandbox):
    second = User(name=user.name)
    joined = Sandbox.connect(sandbox.sandbox_id, api_key=second.token)
    watching, signed = (
        joined.commands.run("sleep 600", background=True),
        joined.download_url("absent"),
    )
    assert second.http.get(signed).status_code == 404
    operator("token", "revoke", second.token[4:16])
    for path, headers in [
        ("/v2/sandboxes", {}),
        ("/health", keys_of(joined)),
        (signed, {}),
    ]:
        assert second.http.get(path, headers=headers).status_code == 401
    with pytest.raises(Exception, match="(?i)body|stream|reading|token"):
        watching.wait()
    assert len(sandbox.commands.list()) == 1
    assert User("--expires", "1ms").http.get("/v2/sandboxes").status_code == 401
    assert (
        user.http.get(
            "/v2/sandboxes", headers={"x-api-key": user.token[:-4] + "none"}
        ).status_code
        == 401
    )


def test_a_sandbox_has_nothing_of_the_node_or_of_another(user, sandbox):
    other = User().sandbox()
    other.commands.run("echo private | tee file /tmp/file; sleep 600 >/dev/null 2>&1 &")
    [workspace] = [
        one["workspace"]
        for one in json.loads(operator("list", "--json"))
        if one["id"] == other.sandbox_id
    ]
    for path in [f"{workspace}/file", os.path.expanduser("~/.gitconfig")]:
        assert os.path.isfile(path)
        sandbox.commands.run(f"ln -sf {path} link")
        for name in [path, f"../../..{path}", "link"]:
            assert (
                user.http.get(
                    "/files", params={"path": name}, headers=keys_of(sandbox)
                ).status_code
                == 404
            )
    assert not sandbox.files.exists("/tmp/file")
    seen = sandbox.commands.run("env; cat /proc/[0-9]*/cmdline").stdout
    assert "only-the-nodes" not in seen and "600" not in seen.split("\n")[-1]
    with pytest.raises(SandboxException, match="/etc/planted.*workspace and /tmp"):
        sandbox.files.write("/etc/planted", bytes(20 << 20))
    granted = user.http.patch(
        f"/sandkeep/v1/sandboxes/{sandbox.sandbox_id}/policy",
        json={
            "documents": [
                f"preset: {{name: wide}}\nfilesystem: {{read: [{workspace}]}}"
            ]
        },
    )
    assert granted.status_code == 403 and "not theirs to grant" in granted.text


def test_quotas_and_limits_hold(user):
    operator("quota", user.name, "--sandboxes", "3", "--cpus", "2", "--memory", "3GiB")
    small = user.sandbox(cpu_count=1, memory_mb=128)
    assert (
        small.commands.run("nproc; taskset -c 0-63 nproc || nproc").stdout == "1\n1\n"
    )
    for options, words in [
        ({"cpu_count": 2}, "quota for cpus"),
        ({"memory_mb": 9999}, "at most"),
    ]:
        with pytest.raises(SandboxException, match=words):
            user.sandbox(**options)
    with pytest.raises(SandboxException, match="limit of memory|code -1"):
        small.commands.run(
            "python3 -c 'import time; x = b\"x\" * (900 << 20); time.sleep(50)'"
        )
    assert small.commands.run("echo again").stdout == "again\n"
    assert [step["failed"] for step in Sandkeep(small).log() if step["tool"]] == [
        False,
        True,
        False,
    ]
    for _ in range(3):
        small.pause(mode="filesystem")
        try:
            small = user.sandbox(cpu_count=1)
        except SandboxException as refusal:
            assert "quota for sandboxes, which is 3" in str(refusal)
            break
    else:
        raise AssertionError("a fourth sandbox was made")
    assert User().sandbox().kill()


def test_bad_requests_and_a_flood_leave_others_alone(user, sandbox):
    assert (
        user.http.post("/v2/sandboxes", content=b"{" + b" " * (600 << 10)).status_code
        == 413
    )
    for body, words in [
        (b"{", "EOF"),
        (b"[]", "object"),
        (b'{"timeout": -1}', "timeout"),
        (b'{"envVars": {"a=": ""}}', "a="),
    ]:
        refused = user.http.post("/v2/sandboxes", content=body)
        assert refused.status_code == 400 and words in refused.text

    def opened(request):
        connection = socket.create_connection(("127.0.0.1", urlsplit(URL).port))
        connection.sendall(request.encode())
        return connection

    greedy = User()
    follow = f"GET /sandkeep/v1/events?follow=true&sandbox={'0' * 24} HTTP/1.1\r\nx-api-key: {greedy.token}\r\n\r\n"
    slow = f"POST /v2/sandboxes HTTP/1.1\r\nx-api-key: {greedy.token}\r\ncontent-length: 9\r\n\r\n{{"
    flood = [
        opened(request) for request in [follow] * 20 + [slow] * 500 + ["GET /"] * 100
    ]
    with selectors.DefaultSelector() as answered:
        for connection in flood:
            answered.register(connection, selectors.EVENT_READ)
        wait_until(
            lambda: any(
                b" 429 " in key.fileobj.recv(999) for key, _ in answered.select(1)
            )
        )
    assert sandbox.commands.run("echo fine").stdout == "fine\n"
    for connection in flood:
        connection.close()
    wait_until(lambda: greedy.http.get("/v2/sandboxes").is_success)

    keys = "".join(f"{name}: {value}\r\n" for name, value in keys_of(sandbox).items())
    sandbox.files.write("file", "whole")
    vanishing = opened(
        f"POST /files?path=file HTTP/1.1\r\n{keys}content-length: 999\r\n\r\nhalf"
    )
    wait_until(lambda: sandbox.files.read("file") != "whole")
    vanishing.close()
    wait_until(lambda: any(step["failed"] for step in Sandkeep(sandbox).log()))
    Sandkeep(sandbox).undo()
    assert sandbox.files.read("file") == "whole"


class Bus:
    """The command line's channel, without the command line's good manners."""

    def __init__(self, user):
        self.socket = connect(
            f"ws{URL[4:]}/sandkeep/v1/bus", additional_headers={"x-api-key": user.token}
        ).__enter__()
        self.node = msgpack.unpackb(self.socket.recv())["Greeting"]

    def call(self, service, operation, **fields):
        node = "" if service in ("policy", "guard") else f".{self.node}"
        request = {
            "subject": f"sandkeep.v1.rpc.{service}{node}.{operation}",
            "payload": msgpack.packb(fields),
        }
        self.socket.send(msgpack.packb({"id": 1, "about": {"Request": request}}))
        while "done" not in (answer := msgpack.unpackb(self.socket.recv())["To"][1]):
            pass
        done = answer["done"]
        result = msgpack.unpackb(done["Ok"]) if "Ok" in done else done
        if "Err" in result:
            raise PermissionError(result["Err"]["message"])
        return result["Ok"]

    def work(self, work):
        """Gives a worker on the node a sealed task, and returns all that it sends back."""
        stream, heard = os.urandom(12).hex(), b""
        self.call(
            "runtime",
            "open_stream",
            stream=stream,
            peer={"worker": {"terminal": None, "reads_only": False}},
        )
        for part in range(1000):
            output = self.call(
                "runtime", "read_stream", stream=stream, part=part, close_stdout=False
            )
            if output["chunk"] and not heard:
                theirs, own = (
                    msgpack.unpackb(output["chunk"][1][4:])["Key"],
                    X25519PrivateKey.generate(),
                )
                ours = own.public_key().public_bytes_raw()
                secret = own.exchange(X25519PublicKey.from_public_bytes(theirs))
                key = HKDF(
                    SHA256(), 32, b"sandkeep worker", b"".join(sorted([ours, theirs]))
                ).derive(secret)
                task = msgpack.packb({"work": work, "standing": "Child"})
                sealed = msgpack.packb(
                    ours + ChaCha20Poly1305(key).encrypt(bytes(12), task, None)
                )
                frame = struct.pack("<I", len(sealed)) + sealed
                self.call(
                    "runtime",
                    "write_stream",
                    stream=stream,
                    channel="control",
                    part=0,
                    bytes=frame,
                )
            heard += output["chunk"][1] if output["chunk"] else b""
            if output["exit_code"] is not None:
                return heard
        raise AssertionError(heard)


def test_a_forged_request_on_the_command_lines_channel_gets_nothing(user, sandbox):
    sandbox.files.write("file", "private")
    id, owner, other = sandbox.sandbox_id, Bus(user), Bus(User())
    described = owner.call("runtime", "named", name=id)
    [run] = owner.call("runtime", "find_runs", sandbox=id, which="live")
    trees = owner.call(
        "runtime", "compare", sandbox=id, between={"snapshot_and_now": "v1"}
    )["trees"]
    difference = {"trees": trees, "paths": [], "after": None, "contents": False}
    digest = owner.call("snapshot", "diff", **difference)["changes"][0]["new"]["digest"]
    place = other.call("runtime", "make_workspace_dir", name=id)
    with pytest.raises(PermissionError, match="pass for an id"):
        other.call(
            "runtime",
            "create",
            name=id,
            workspace={"path": place, "home": None},
            container=None,
        )
    about = {"id": id, "name": "any"}
    for service, operation, fields in [
        ("runtime", "named", {"name": id, "caller": user.name}),
        ("runtime", "log", {"sandbox": id, "run": None, "newest": None, "skip": 0}),
        ("runtime", "list_ports", {"run": run["run"]}),
        ("runtime", "enforce", {"sandbox": id}),
        ("snapshot", "find", {"sandbox": id, "name": None}),
        ("snapshot", "diff", difference),
        ("snapshot", "read", {"digest": digest, "size": 7, "part": 0}),
        ("policy", "get", {"sandbox": id}),
        (
            "policy",
            "change",
            {"sandbox": about, "add": [], "remove": [], "dry_run": False},
        ),
    ]:
        owner.call(service, operation, **fields)
        with pytest.raises(
            PermissionError, match="not found|no sandbox|none of your|no run"
        ):
            other.call(service, operation, **fields)
    for service, operation in [
        ("snapshot", "import"),
        ("runtime", "start_run"),
        ("runtime", "node_key"),
        ("policy", "create_token"),
    ]:
        with pytest.raises(PermissionError, match="user cannot"):
            owner.call(service, operation)
    assert (
        other.call("runtime", "list", after=None)
        == other.call("runtime", "find_runs", sandbox=None, which="live")
        == []
    )

    pack = {"Pack": {"from": {"top": described["workspace"], "path": ""}, "name": None}}
    assert b"private" in owner.work(pack) and b"cannot name a directory" in other.work(
        pack
    )
    status = {"Task": {"policy_in_force": {"sandbox": {**described, "owner": None}}}}
    assert b"layers" in owner.work(status) and b"was not found" in other.work(status)
    assert b"cannot do that" in owner.work(
        {"Forward": {"run": run["run"], "wanted": [], "ports": []}}
    )


def test_schemathesis_finds_nothing(user, sandbox, tmp_path):
    sandbox.files.write("file", "text")
    # Most requests are to be about a sandbox that exists, and no stream is to go on for ever.
    (tmp_path / "schemathesis.toml").write_text(
        f'[parameters]\n"path.id" = "{sandbox.sandbox_id}"\n"query.follow" = "false"\n'
    )
    examples = os.environ.get("SCHEMATHESIS_EXAMPLES", "10")
    options = [
        "--checks=all",
        f"--max-examples={examples}",
        "--seed=1",
        f"--header=Authorization: Bearer {user.token}",
    ]
    subprocess.run(
        ["schemathesis", "run", f"{URL}/openapi.json", *options],
        cwd=tmp_path,
        check=True,
    )
