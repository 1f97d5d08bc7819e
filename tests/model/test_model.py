"""The model can fail: each history here is refused for its one wrong turn, and passes without."""

import errno
import json

import pytest
from model import BUSY, NOT_FOUND, STALE, Model

KEEP_ONE = {"keep-last": "1"}


def done(kind, **fields):
    return {"kind": kind, "run": "run", "rc": 0} | fields


def save(step, **fields):
    return done("save", step=step, id=step, loss=step, nan=False, policy={}) | fields


def sighting(step, **fields):
    """A history begins with its saves, so a step is the number of its operation."""
    same = {"ticket": step, "id": step, "step": step}
    return same | {"healthy": True, "thinned": False, "tags": []} | fields


def shows(*steps, **fields):
    return done("list", seen=[sighting(step, **fields) for step in steps])


def opens(step, which="latest"):
    return done("open", which=which, target=step, seen=[sighting(step)])


def remove(step, **fields):
    return done("remove", target=step, force=False) | fields


TWO = [save(1), save(2)]
PRUNE, TAG = done("prune", policy=KEEP_ONE), done("tag", target=1, tag="keep")
KILL = done("kill daemon", run=None)
STALE_READ = done("read", target=2, follows=3, rc=STALE)

# What the model says, a history, an ending that is right and one that is wrong.
HISTORIES = {
    "lost": ("entitled", TWO, shows(1, 2), shows(2)),
    "lost with a daemon": ("entitled", [*TWO, KILL], shows(1, 2), shows(1)),
    "lost to a refusal": ("entitled", [*TWO, remove(1, rc=BUSY)], shows(1, 2), shows(2)),
    "newest pruned": ("entitled", [*TWO, PRUNE], shows(2), shows()),
    "tagged pruned": ("entitled", [*TWO, TAG, PRUNE], shows(1, 2, tags=["keep"]), shows(2)),
    "pruned while read": ("entitled", [*TWO, opens(1, "id:1"), PRUNE], shows(1, 2), shows(2)),
    "healthy pruned": (
        "entitled",
        [save(1), save(2, nan=True), PRUNE],
        opens(1, "healthy"),
        done("open", which="healthy", rc=NOT_FOUND),
    ),
    "best pruned": (
        "entitled",
        [save(1, policy={"keep-best": "loss"}), save(2), PRUNE],
        shows(1, 2),
        shows(2),
    ),
    "furthest pruned": (
        "entitled",
        [save(1), save(2) | {"step": 0}, PRUNE],
        done("list", seen=[sighting(1), sighting(2) | {"step": 0}]),
        done("list", seen=[sighting(2) | {"step": 0}]),
    ),
    "thinned": ("entitled", [*TWO, PRUNE], shows(2), shows(2, thinned=True)),
    "old latest": ("entitled", TWO, opens(2), opens(1)),
    "back": ("came back", [*TWO, remove(1)], shows(2), shows(1, 2)),
    "tag lost": ("lost the tag", [save(1), TAG], shows(1, tags=["keep"]), shows(1)),
    "id again": ("has id", [save(1)], save(2), save(2, id=1)),
    "other bits": ("other bits", TWO, done("read", exact=True), done("read", exact=False)),
    "stale": ("from its reader", [*TWO, opens(2)], done("read"), STALE_READ),
    "error": ("without a cause", [*TWO, KILL], done("gc"), done("gc", rc=-errno.EIO)),
}


def check(journal, history):
    with open(journal, "w") as lines:
        for op, fields in enumerate(history, 1):
            print(json.dumps({"op": op, "event": "begin", "actor": 1, **fields}), file=lines)
            print(json.dumps({"op": op, "event": "end"}), file=lines)
    Model(journal).check()


@pytest.mark.parametrize("name", HISTORIES)
def test_a_wrong_history_is_refused(tmp_path, name):
    words, history, right, wrong = HISTORIES[name]
    check(tmp_path / "journal", [*history, right])
    with pytest.raises(AssertionError, match=words):
        check(tmp_path / "journal", [*history, wrong])
