"""Log, diff, undo, policy, approvals and events for an E2B sandbox that Sandkeep serves."""

import json
from collections.abc import AsyncIterator, Iterator
from typing import Any, cast
from urllib.parse import quote

import httpx
from e2b import AsyncSandbox, Sandbox

from .types import Approval, Diff, Event, Policy, Reverted, Step

__all__ = ["AsyncSandkeep", "Sandkeep", "SandkeepError"]

# An undo of many files takes its time, and a stream has a sign of life every 20 seconds.
_TIMEOUT = httpx.Timeout(600, connect=10)


class SandkeepError(Exception):
    """The gateway has refused a request, or failed at it. `status` is the HTTP status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def _checked(response: httpx.Response) -> httpx.Response:
    if not response.is_error:
        return response
    # A proxy in front may answer with a page of its own.
    is_json = response.headers.get("content-type") == "application/json"
    raise SandkeepError(
        response.status_code, response.json()["message"] if is_json else response.text
    )


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


class _Routes:
    def __init__(self, sandbox: Sandbox | AsyncSandbox) -> None:
        config = sandbox.connection_config
        self._id = sandbox.sandbox_id
        self._url = f"{config.api_url.rstrip('/')}/sandkeep/v1"
        self._headers = {"authorization": f"Bearer {config.api_key}"}
        # Loading the root certificates takes longer than most requests.
        self._transport: dict[str, Any] = {"verify": httpx.create_ssl_context()}

    def _request(self, method: str, path: str, **parts: Any) -> httpx.Request:
        timeout = {"timeout": _TIMEOUT.as_dict()}
        return httpx.Request(
            method,
            f"{self._url}/{path}",
            headers=self._headers,
            extensions=timeout,
            **parts,
        )

    def _get(self, route: str, **query: Any) -> httpx.Request:
        return self._request(
            "GET", f"sandboxes/{self._id}/{route}", params=_given(query)
        )

    def _change(self, route: str, **body: Any) -> httpx.Request:
        method = "PATCH" if route == "policy" else "POST"
        return self._request(method, f"sandboxes/{self._id}/{route}", json=_given(body))

    def _answer(self, approval_id: str, allow: bool) -> httpx.Request:
        return self._request(
            "POST", f"approvals/{quote(approval_id, safe='')}", json={"allow": allow}
        )

    def _events(self, since: int, follow: bool) -> httpx.Request:
        return self._request(
            "GET",
            "events",
            params={"sandbox": self._id, "since": since, "follow": follow},
        )


class Sandkeep(_Routes):
    """Adds to an `e2b.Sandbox`. It uses the URL and the token that the sandbox was made with."""

    def _send(self, request: httpx.Request) -> Any:
        with httpx.Client(**self._transport) as client:
            return _checked(client.send(request)).json()

    def log(self, last: int | None = None) -> list[Step]:
        """The steps, oldest first: each command, and each change of a file."""
        return cast(list[Step], self._send(self._get("log", last=last)))

    def diff(self, step: int | None = None, since: int | None = None) -> Diff:
        """What the newest step changed; or the step with that `version`; or all since a step's `before`."""
        return cast(Diff, self._send(self._get("diff", step=step, since=since)))

    def undo(
        self,
        step: int | None = None,
        since: int | None = None,
        *,
        dry_run: bool = False,
        force: bool = False,
    ) -> Reverted:
        """Revert what `diff` shows for the same `step` or `since`."""
        request = self._change(
            "undo", step=step, since=since, dry_run=dry_run, force=force
        )
        return cast(Reverted, self._send(request))

    def redo(self, *, dry_run: bool = False, force: bool = False) -> Reverted:
        """Bring back what the last undo reverted."""
        return cast(
            Reverted, self._send(self._change("redo", dry_run=dry_run, force=force))
        )

    def policy(self) -> Policy:
        """The rules in force."""
        return cast(Policy, self._send(self._get("policy")))

    def edit_policy(
        self,
        *,
        presets: list[str] | None = None,
        allow: list[str] | None = None,
        documents: list[str] | None = None,
        remove: list[str] | None = None,
    ) -> Policy:
        """Add built-in presets, hosts and the texts of preset files, and remove layers by name."""
        request = self._change(
            "policy", presets=presets, allow=allow, documents=documents, remove=remove
        )
        return cast(Policy, self._send(request))

    def approvals(self) -> list[Approval]:
        """This sandbox's calls that wait for an answer."""
        waiting: list[Approval] = self._send(self._request("GET", "approvals"))
        return [one for one in waiting if one["sandbox_id"] == self._id]

    def answer(self, approval_id: str, *, allow: bool) -> Approval:
        """Allow or deny a call that waits."""
        return cast(Approval, self._send(self._answer(approval_id, allow)))

    def events(self, since: int = 0, *, follow: bool = False) -> Iterator[Event]:
        """This sandbox's events after the one whose `seq` is `since`. They outlast the sandbox."""
        with httpx.Client(**self._transport) as client:
            response = client.send(self._events(since, follow), stream=True)
            if response.is_error:
                response.read()
            for line in _checked(response).iter_lines():
                if line.startswith("data: "):
                    yield json.loads(line.removeprefix("data: "))


class AsyncSandkeep(_Routes):
    """The same, for `e2b.AsyncSandbox`."""

    async def _send(self, request: httpx.Request) -> Any:
        async with httpx.AsyncClient(**self._transport) as client:
            return _checked(await client.send(request)).json()

    async def log(self, last: int | None = None) -> list[Step]:
        """The steps, oldest first: each command, and each change of a file."""
        return cast(list[Step], await self._send(self._get("log", last=last)))

    async def diff(self, step: int | None = None, since: int | None = None) -> Diff:
        """What the newest step changed; or the step with that `version`; or all since a step's `before`."""
        return cast(Diff, await self._send(self._get("diff", step=step, since=since)))

    async def undo(
        self,
        step: int | None = None,
        since: int | None = None,
        *,
        dry_run: bool = False,
        force: bool = False,
    ) -> Reverted:
        """Revert what `diff` shows for the same `step` or `since`."""
        request = self._change(
            "undo", step=step, since=since, dry_run=dry_run, force=force
        )
        return cast(Reverted, await self._send(request))

    async def redo(self, *, dry_run: bool = False, force: bool = False) -> Reverted:
        """Bring back what the last undo reverted."""
        return cast(
            Reverted,
            await self._send(self._change("redo", dry_run=dry_run, force=force)),
        )

    async def policy(self) -> Policy:
        """The rules in force."""
        return cast(Policy, await self._send(self._get("policy")))

    async def edit_policy(
        self,
        *,
        presets: list[str] | None = None,
        allow: list[str] | None = None,
        documents: list[str] | None = None,
        remove: list[str] | None = None,
    ) -> Policy:
        """Add built-in presets, hosts and the texts of preset files, and remove layers by name."""
        request = self._change(
            "policy", presets=presets, allow=allow, documents=documents, remove=remove
        )
        return cast(Policy, await self._send(request))

    async def approvals(self) -> list[Approval]:
        """This sandbox's calls that wait for an answer."""
        waiting: list[Approval] = await self._send(self._request("GET", "approvals"))
        return [one for one in waiting if one["sandbox_id"] == self._id]

    async def answer(self, approval_id: str, *, allow: bool) -> Approval:
        """Allow or deny a call that waits."""
        return cast(Approval, await self._send(self._answer(approval_id, allow)))

    async def events(
        self, since: int = 0, *, follow: bool = False
    ) -> AsyncIterator[Event]:
        """This sandbox's events after the one whose `seq` is `since`. They outlast the sandbox."""
        async with httpx.AsyncClient(**self._transport) as client:
            response = await client.send(self._events(since, follow), stream=True)
            if response.is_error:
                await response.aread()
            async for line in _checked(response).aiter_lines():
                if line.startswith("data: "):
                    yield json.loads(line.removeprefix("data: "))
