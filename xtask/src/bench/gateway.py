"""Does what each line on stdin names through E2B's SDK, and prints how many seconds that took."""

import socket
import sys
import time
from urllib.parse import urlsplit

from e2b import CommandHandle, Sandbox

live = Sandbox.create(timeout=3600)
streams: list[object] = []


def command(sandbox: Sandbox = live) -> None:
    assert sandbox.commands.run("echo ran").stdout == "ran\n"


def cycle() -> None:
    sandbox = Sandbox.create()
    command(sandbox)
    assert sandbox.kill()


def fill() -> None:
    """Half of the streams are commands in ten sandboxes, and half follow the events."""
    made = [Sandbox.create(timeout=3600) for _ in range(1010)]
    config = live.connection_config
    for sandbox in made[:10] * 10:
        handle: CommandHandle[str] = sandbox.commands.run(
            "sleep 3600", background=True, timeout=0
        )
        events = socket.create_connection(("127.0.0.1", urlsplit(config.api_url).port))
        query = f"follow=true&sandbox={sandbox.sandbox_id}"
        events.sendall(
            f"GET /sandkeep/v1/events?{query} HTTP/1.1\r\nx-api-key: {config.api_key}\r\n\r\n".encode()
        )
        assert events.recv(99).startswith(b"HTTP/1.1 200")
        streams.extend([handle, events])
    assert sum(len(sandbox.commands.list()) for sandbox in made[:10]) == 100


def empty() -> None:
    pages = Sandbox.list()
    while pages.has_next:
        for listed in pages.next_items():
            assert Sandbox.kill(listed.sandbox_id)


for line in sys.stdin:
    began = time.perf_counter()
    {"command": lambda: command(), "cycle": cycle, "fill": fill, "empty": empty}[
        line.strip()
    ]()
    print(time.perf_counter() - began, flush=True)
