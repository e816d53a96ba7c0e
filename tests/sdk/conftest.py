"""The gateway that these tests use is started by tests/e2e/gateway.rs, which also sets E2B's variables."""

import os
import subprocess
import time
import uuid

import httpx
import pytest
from e2b import Sandbox

URL = os.environ["E2B_API_URL"]
assert URL == os.environ["E2B_SANDBOX_URL"] and URL.startswith("http://127.0.0.1:")


def operator(*arguments):
    return subprocess.check_output(["sandkeep", *arguments], text=True).strip()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


class User:
    def __init__(self, *options, name=None):
        self.name = name or f"u{uuid.uuid4().hex[:8]}"
        self.token = operator("token", "create", self.name, *options)
        self.http = httpx.Client(
            base_url=URL, headers={"x-api-key": self.token}, timeout=60, verify=False
        )

    def sandbox(self, *template, **options):
        return Sandbox.create(*template, api_key=self.token, **options)


def keys_of(sandbox):
    return {
        "e2b-sandbox-id": sandbox.sandbox_id,
        "x-access-token": sandbox._envd_access_token,
    }


@pytest.fixture
def user():
    return User()


@pytest.fixture
def sandbox(user):
    made = user.sandbox()
    yield made
    made.kill()
