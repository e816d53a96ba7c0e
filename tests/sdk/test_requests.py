"""The gateway's answers to requests that are unusual or wrong."""

import socket
from contextlib import ExitStack
from datetime import datetime, timedelta, timezone
from urllib.parse import urlsplit

import httpx
import pytest
from conftest import URL, User, keys_of, operator, wait_until
from sandkeep import Sandkeep
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

ECHO_AFTER_UPGRADE = r"""
import socket
server = socket.create_server(("127.0.0.1", 8000))
open("listening", "w").close()
visitor, _ = server.accept()
lines = visitor.makefile("rb")
while lines.readline().strip():
    pass
visitor.sendall(b"HTTP/1.1 101 OK\r\nconnection: upgrade\r\nupgrade: echo\r\n\r\n")
for line in lines:
    visitor.sendall(line.upper())
"""


def refuses(answer, status, words):
    assert answer.status_code == status, answer.text
    assert words in answer.json()["message"]


def test_a_wrong_route_or_method_is_answered_in_json(user):
    refuses(user.http.put("/health"), 405, "does not take this method")
    assert user.http.get("/nowhere").json()["code"] == 404
    assert user.http.get("/health").status_code == 204


def test_a_field_that_is_not_supported_may_only_ask_for_nothing(user):
    for value in [True, ["a"], {"a": 1}]:
        refused = user.http.post("/v2/sandboxes", json={"volumeMounts": value})
        refuses(refused, 400, "does not support `volumeMounts`")
    nothing = {"a": None, "b": False, "volumeMounts": [], "mcp": {}}
    assert user.http.post("/v2/sandboxes", json=nothing).status_code == 201


def test_labels_and_limits_must_leave_room(user):
    for body, words in [
        ({"metadata": {"a": "x" * (17 << 10)}}, "16 KiB together"),
        ({"cpuCount": 0}, "a limit of 0"),
    ]:
        refuses(user.http.post("/v2/sandboxes", json=body), 400, words)
    assert user.http.get("/v2/sandboxes").json() == []
    fitting = {"metadata": {"a": "x" * (15 << 10)}, "cpuCount": 1}
    assert user.http.post("/v2/sandboxes", json=fitting).status_code == 201


def test_a_paused_sandbox_must_be_resumed_first(user, sandbox):
    def post(route):
        path = f"/sandboxes/{sandbox.sandbox_id}/{route}"
        return user.http.post(path, json={"timeout": 600})

    assert post("pause").status_code == 204
    for route in ["pause", "timeout"]:
        refuses(post(route), 409, "`connect` resumes it")
    assert post("connect").status_code == 201
    assert post("timeout").status_code == 204


def test_a_snapshot_does_not_claim_to_hold_running_processes(user, sandbox):
    path = f"/sandboxes/{sandbox.sandbox_id}/snapshots"
    sleeper = sandbox.commands.run("exec sleep 600", background=True)
    refuses(user.http.post(path, json={"memory": True}), 400, "not its memory")
    sleeper.kill()
    wait_until(lambda: user.http.post(path, json={"memory": True}).is_success)


def test_each_fork_ends_as_its_source_would_or_has_its_own_error(user):
    operator("quota", user.name, "--sandboxes", "2")
    source = user.sandbox(lifecycle={"on_timeout": "pause"})
    path = f"/sandboxes/{source.sandbox_id}/fork"
    for count in [0, 21]:
        refuses(user.http.post(path, json={"count": count}), 400, "from 1 to 20")
    made, refused = user.http.post(path, json={"count": 2}).json()
    assert made["sandbox"]["lifecycle"]["onTimeout"] == "pause"
    assert "quota for sandboxes" in refused["error"]["message"]


def test_sandboxes_are_listed_from_a_time_in_any_zone(user, sandbox):
    def listed(after):
        return user.http.get("/v2/sandboxes", params={"startedAfter": after})

    for zone in [-8, 9]:
        now = datetime.now(timezone(timedelta(hours=zone)))
        [one] = listed((now - timedelta(hours=1)).isoformat()).json()
        assert one["sandboxID"] == sandbox.sandbox_id
        assert listed((now + timedelta(hours=1)).isoformat()).json() == []
    refuses(listed("yesterday"), 400, "startedAfter is not a time")


def test_a_signed_url_expires(sandbox):
    def fetch(seconds):
        url = sandbox.download_url("file", use_signature_expiration=seconds)
        return httpx.get(url, verify=False)

    sandbox.files.write("file", "text")
    assert fetch(600).text == "text"
    refuses(fetch(-600), 401, "expired")


def test_a_closed_port_takes_its_token_only_in_a_header(user):
    closed = user.sandbox(network={"allow_public_traffic": False})
    closed.commands.run(
        "echo hello >page; exec python3 -m http.server -b 127.0.0.1", background=True
    )

    def visit(headers):
        return httpx.get(f"{URL}/page", headers=headers, verify=False)

    port = {"e2b-sandbox-id": closed.sandbox_id, "e2b-sandbox-port": "8000"}
    wait_until(lambda: visit({**port, **keys_of(closed)}).text == "hello\n")
    refuses(visit(port), 401, "missing or wrong")
    token, (name, domain) = (
        closed.traffic_access_token,
        closed.get_host(8000).split(".", 1),
    )
    refuses(visit({"host": f"{name}.{token}.{domain}"}), 403, "in the header")
    assert visit({**port, "e2b-traffic-access-token": token}).text == "hello\n"
    closed.kill()


def test_an_upgraded_connection_lasts_until_its_token_is_revoked(user, sandbox):
    second = User(name=user.name)
    made = second.http.post(f"/sandboxes/{sandbox.sandbox_id}/connect").json()
    sandbox.files.write("echo.py", ECHO_AFTER_UPGRADE)
    sandbox.commands.run("python3 echo.py", background=True)
    wait_until(lambda: sandbox.files.exists("listening"))
    host = f"8000-{sandbox.sandbox_id}.{made['domain']}"
    head = f"GET / HTTP/1.1\r\nhost: {host}\r\nconnection: upgrade\r\nupgrade: echo\r\n\r\n"
    with socket.create_connection(("127.0.0.1", urlsplit(URL).port), 60) as visitor:
        visitor.sendall(head.encode())
        lines = visitor.makefile("rb")
        assert b" 101 " in lines.readline()
        while lines.readline().strip():
            pass
        for word in [b"one\n", b"two\n"]:
            visitor.sendall(word)
            assert lines.readline() == word.upper()
        operator("token", "revoke", second.token)
        assert lines.read() == b""


def test_a_user_can_connect_only_so_many_commands(user):
    def channel(who):
        headers = {"x-api-key": who.token}
        return connect(f"ws{URL[4:]}/sandkeep/v1/bus", additional_headers=headers)

    with ExitStack() as held:
        for _ in range(64):
            held.enter_context(channel(user))
        with pytest.raises(InvalidStatus) as refused:
            held.enter_context(channel(user))
        assert refused.value.response.status_code == 429
        assert b"64 commands connected" in refused.value.response.body
        assert b"Greeting" in held.enter_context(channel(User())).recv()


def test_a_diff_names_the_files_that_its_patch_leaves_out(sandbox):
    sandbox.commands.run(r"echo plain >text; printf 'caf\351\n' >latin")
    diff = Sandkeep(sandbox).diff()
    assert [one["path"] for one in diff["files"]] == ["latin", "text"]
    assert diff["omitted"] == ["latin"] and "+plain" in diff["patch"]
