"""The JSON of Sandkeep's own routes. A gateway's /openapi.json says what each field means."""

from typing import Any, Literal, TypedDict


class FileChange(TypedDict):
    path: str
    status: Literal["added", "modified", "deleted"]


class Step(TypedDict):
    before: int
    version: int | None
    tool: str | None
    argument: str
    started_at: str
    failed: bool
    undone: bool
    files: list[FileChange]
    unlisted: int
    denied: list[str]


class Diff(TypedDict):
    files: list[FileChange]
    git_files: list[FileChange]
    patch: str
    omitted: list[str]
    truncated: bool


class Reverted(TypedDict):
    files: list[FileChange]
    safety: int | None


class Rule(TypedDict):
    section: str
    effect: str
    what: str
    layer: str


class Policy(TypedDict):
    digest: str
    layers: list[str]
    rules: list[Rule]


class Approval(TypedDict):
    id: str
    sandbox_id: str
    tool: str
    argument: str
    rule: str
    expires_at: str


class Event(TypedDict):
    seq: int
    time: str
    type: str
    sandbox_id: str
    caller: str | None
    data: dict[str, Any]
