"""What clients do while the power fails, and what each answer promises."""

import dataclasses
import errno
import os
import shutil
import subprocess
import uuid
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from harness import Store
from history import bfloat16, drift
from promises import UNREADABLE, Checkpoint, files_on, part_of
from series import noise
from wire import Refused, Wire

RUN = "run"


class Step(NamedTuple):
    """`act` takes a store with a `wire`, may be tried again, and gives the checkpoint it made."""

    name: str
    act: Callable
    changes: dict = {}
    side_effects: dict = {}  # a fault may keep these from happening, and fail nothing
    again: "Step | None" = None  # if a second try is not the same as the first


class Scenario(NamedTuple):
    setup: list  # the power stays on for these
    steps: list  # after a start
    cuts_start: bool = False  # most starts are alike


def at(step, kind="checkpoint"):
    return kind, RUN, step


def request(op, changes=None, side_effects=None, **fields):
    def act(store):
        try:
            reply = store.wire.call(op, **fields)
        except Refused as refusal:
            if op.startswith(("remove", "rename")) and refusal.code == errno.ESRCH:
                return  # to a second try, this says that it is gone
            raise
        for report in [reply, *reply.get("runs", [])]:
            if "warning" in report:
                raise Refused({"code": errno.EIO, "message": report["warning"]})

    return Step(op, act, changes or {}, side_effects or {})


def uuid_of(step):
    return str(uuid.UUID(int=step))


def send(wire, step, part, **fields):
    checkpoint = {"run": RUN, "step": step, "uuid": uuid_of(step)} | fields
    reply = wire.call("save", part.layout, checkpoint=checkpoint)
    if not reply.get("durable"):
        wire.attach(reply)
        wire.call("data", part.stream, filled=len(part.stream), last=True)
    return wire.call("wait")["checkpoint"]


def save(step, tensors, result=None, side_effects=None, **fields):
    part = part_of(tensors)
    changes = {("run", RUN): True, at(step): result or whole(tensors)}
    if "policy" in fields:
        changes["policy", RUN] = fields["policy"]
    act = lambda store: send(store.wire, step, part, **fields)  # noqa: E731
    return Step("save", act, changes, side_effects or {})


def whole(tensors, **fields):
    return Checkpoint({0: part_of(tensors)}, **fields)


def remove(step):
    return request("remove", {at(step): None}, run=RUN, which=str(step), force=True)


def tensor(seed, size=4096):
    return np.frombuffer(noise(seed, size), "i4")


def state(step, size=4096):
    """Its first tensor never changes, and is most of it."""
    return {"base": tensor("base", 3 * size), "head": tensor(step, size)}


def history(count, size=1024):
    """By step: weights that drift, and their roundings."""
    masters = zip(range(1, count + 1), drift(0, size), strict=False)
    return {step: {"master": master, "copy": bfloat16(master)} for step, master in masters}


def saves(states):
    return [save(step, tensors) for step, tensors in states.items()]


START = Step("start", lambda store: store.start())
STOP = Step("stop", lambda store: store.stop())
GC = request("gc")
COMPACT = request("compact")


def first_save():
    return Scenario([], [save(1, state(1)), STOP], cuts_start=True)


def save_with_retention():
    policy = {"keep_last": 1}
    second = save(2, state(2), side_effects={at(1): None}, policy=policy)
    return Scenario([START, save(1, state(1))], [second, STOP])


def save_of_several_packs():
    tensors = {name: tensor(name, 600_000) for name in "abc"}
    return Scenario([START], [save(1, tensors)])


def save_of_several_parts():
    """Step 1 has both its ranks here. Step 2 has its other rank on another node."""
    first, second, third = (part_of(state(n)) for n in (1, 2, 3))
    done = {at(2): Checkpoint({0: third})}
    steps = [
        save(1, state(2), Checkpoint({1: second}, False), rank=1, ranks=2),
        save(1, state(1), Checkpoint({0: first, 1: second}), rank=0, ranks=2),
        GC,  # which moves SQLite's log into its main file
        save(2, state(3), Checkpoint({0: third}, False), rank=0, ranks=2),
        Step("complete", lambda store: complete(store.wire, 2), done),
    ]
    return Scenario([START], steps, cuts_start=True)


def complete(wire, step):
    [given] = [item["id"] for item in wire.call("list", run=RUN)["items"] if item["step"] == step]
    return wire.call("complete", run=RUN, id=given, uuid=uuid_of(step))["checkpoint"]


def delete():
    """The newest goes first, so only the run's file remembers its id."""
    gone = {("run", RUN): None, at(1): None, at(2): None}
    setup = [START, *saves({n: state(n) for n in (1, 2, 3)})]
    return Scenario(setup, [remove(3), request("remove_run", gone, run=RUN), STOP])


def tag_and_policy():
    policy = {"keep_last": 5}
    tagged = {at(1): whole(state(1), tags=("best-yet",))}
    steps = [
        request("tag", tagged, run=RUN, which="1", tag="best-yet"),
        request("policy", {("policy", RUN): policy}, run=RUN, policy=policy),
        request("policy", {("policy", RUN): None}, run=RUN, policy=None),
    ]
    return Scenario([START, save(1, state(1))], steps)


def fork_and_rename():
    """The fork must keep its chunks once its source is gone."""
    forked = {("run", "fork"): True, ("checkpoint", "fork", 1): whole(state(1))}
    renamed = dict.fromkeys(forked) | {("run", "new"): True}
    renamed["checkpoint", "new", 1] = whole(state(1))
    steps = [
        request("copy", forked, run=RUN, which="1", to="fork", uuid=uuid_of(99)),
        remove(1),
        request("rename", renamed, run="fork", to="new"),
    ]
    return Scenario([START, save(1, state(1))], steps)


def thin():
    policy = {"thin": [{"glob": "head", "keep": 1}]}
    thinned = {at(1): whole({"base": state(1)["base"]})}
    setup = [START, *saves({n: state(n) for n in (1, 2)})]
    return Scenario(setup, [request("prune", thinned, run=RUN, policy=policy), STOP])


def collect_garbage():
    """Too little of the first pack is dead for the daemon to rewrite it unasked."""
    setup = [START, *saves({n: state(n) for n in (1, 2, 3)}), remove(1)]
    return Scenario(setup, [GC, remove(2), GC])


def compact():
    return Scenario([START, *saves(history(4))], [COMPACT])


def delete_a_base():
    return Scenario([START, *saves(history(4)), COMPACT], [remove(2), GC])


def delete_the_newest():
    """Deltas are made whole again, and then a save meets a chunk that is a delta."""
    states = history(4)
    return Scenario([START, *saves(states), COMPACT], [remove(4), GC, save(5, states[1])])


def pull():
    def push_elsewhere(store):
        for leftover in ("source", "remote"):
            shutil.rmtree(store.scratch / leftover, ignore_errors=True)
        source = Store(store.scratch / "source")
        source.start(stderr=subprocess.DEVNULL)
        with Wire(source) as wire:
            send(wire, 7, part_of(state(7)), id=40)
        source.ckpt("push", RUN, store.scratch / "remote")
        source.close()

    def act(store):
        done = store.ckpt("pull", RUN, store.scratch / "remote", "--no-start", status=None)
        if done.returncode != 0:
            code = errno.EROFS if "read-only" in done.stderr else errno.EIO
            raise Refused({"code": code, "message": done.stderr})
        return {"run": RUN, "step": 7, "id": 40}

    setup = [START, save(1, state(1)), Step("push", push_elsewhere)]
    return Scenario(setup, [Step("pull", act, {at(7): whole(state(7))})])


def mark_and_heal_damage():
    def rot(store):
        """As a disk does it, which leaves the file's time alone."""
        [pack] = files_on(store, "packs")
        data, time = pack.read_bytes(), pack.stat().st_mtime_ns
        head = state(1)["head"].tobytes()
        assert head in data
        pack.write_bytes(data.replace(head, head[::-1]))
        os.utime(pack, ns=(time, time))

    setup = [START, save(1, state(1)), Step("rot", rot, {at(1): Checkpoint({0: UNREADABLE})})]
    healing = save(2, state(1))
    healed = healing.changes | {at(1): whole(state(1)), at(1, "damaged"): None}
    verify = request("verify", side_effects={at(1, "damaged"): True})
    return Scenario(setup, [verify, healing._replace(changes=healed), GC])


def rebuild_the_index():
    def lose_index(store):
        (store.path / "index.db").unlink()

    setup = [START, *saves(history(4)), COMPACT, remove(2), STOP, Step("lose", lose_index)]
    return Scenario(setup, [GC, STOP], cuts_start=True)


SCENARIOS = {
    make.__name__: make
    for make in (
        first_save,
        save_with_retention,
        save_of_several_packs,
        save_of_several_parts,
        delete,
        tag_and_policy,
        fork_and_rename,
        thin,
        collect_garbage,
        compact,
        delete_a_base,
        delete_the_newest,
        pull,
        mark_and_heal_damage,
        rebuild_the_index,
    )
}


def perform(store, step, promises):
    """Gives what is promised once the step has been acknowledged, apart from its side effects."""
    packs = files_on(store, "packs") if step is GC else []
    made = step.act(store)
    ids = promises.ids | ({(made["run"], made["step"]): made["id"]} if made else {})
    freed = promises.freed | {pack.name for pack in packs if not pack.exists()}
    promises = promises.allowing(step.side_effects).holding(step.changes)
    return dataclasses.replace(promises, ids=ids, freed=freed, served=True)
