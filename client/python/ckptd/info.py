"""What is known about a checkpoint without reading it."""

import json
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Checkpoint:
    """One entry of `ckpt ls RUN`."""

    run: str
    id: int
    step: int
    time: float  # seconds since 1970
    host: str
    kind: str  # "tree", or "files" if it was put
    complete: bool
    healthy: bool
    damaged: bool
    thinned: bool
    nan_count: int
    logical_bytes: int
    metrics: dict[str, float]
    meta: dict[str, str]
    versions: dict[str, str]
    tags: list[str]
    uuid: str
    ranks: int
    parts: list[int]  # the ranks whose parts are here
    abandoned: bool  # a rollback or a restart has left it behind
    mirrored: bool | None  # whether the mirror has it; None if the run has no mirror
    parent: int | None  # the id of the checkpoint that it continues
    json: str = field(repr=False, compare=False)  # all of it and more, as `ckpt ls --json` has it

    def __str__(self) -> str:
        return f"{self.run}@{self.step}" if self.step >= 0 else f"id:{self.id} on the mirror"


def parse_checkpoint(text: bytes) -> Checkpoint:
    """Of a remote's garbled commit object only the id is known, and its step is -1."""
    given: dict[str, Any] = json.loads(text)
    return Checkpoint(
        run=given.get("run", ""),
        id=given["id"],
        step=given["step"],
        time=given.get("time", 0.0),
        host=given.get("host", ""),
        kind=given.get("kind", ""),
        complete=given["complete"],
        healthy=given["healthy"],
        damaged=bool(given.get("damaged")),
        thinned=bool(given.get("thinned")),
        nan_count=given.get("nan_count", 0),
        logical_bytes=given["logical_bytes"],
        metrics={name: float(value) for name, value in given.get("metrics", {}).items()},
        meta=given.get("meta", {}),
        versions=given.get("versions", {}),
        tags=given.get("tags", []),
        uuid=given.get("uuid", ""),
        ranks=given.get("ranks", 0),
        parts=given.get("parts", []),
        abandoned=bool(given.get("abandoned")),
        mirrored=given.get("mirrored"),
        parent=given.get("lineage", {}).get("parent"),
        json=text.decode(),
    )
