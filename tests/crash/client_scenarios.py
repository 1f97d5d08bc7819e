"""What ckpt writes by itself while the power fails, and what each exit status of 0 promises.

A later step of a scenario is right whether or not the one before it got to its end. Each step
of the source's run has its number for an id.
"""

import tempfile
from pathlib import Path

from client_machine import LAST_STEP, NEWEST, NOT_FOUND, REMOTE
from promises import Checkpoint, part_of
from scenarios import RUN, Scenario, Step, at, send, state
from series import noise, weights

RANKS = {1: 1, 2: 1, 3: 2, 4: 1, 5: 1, LAST_STEP: 1}
SHARING = (4, 5)  # these are large enough for the second to build on the first

# True is a folder. `deep` holds no file, so that no file's sync covers it.
FILES = {
    "deep": True,
    "deep/down": True,
    "deep/down/model.safetensors": weights(w=noise("w", 4096)),
    "empty": b"",
    "hollow": True,
    "hollow/inside": True,
    "notes": noise("notes", 2000),
}


def checkpoint(step, **fields):
    size = 32768 if step in SHARING else 4096
    parts = {rank: part_of(state(f"{step}.{rank}", size)) for rank in range(RANKS[step])}
    return Checkpoint(parts, **fields)


def write_files(folder, files):
    folder.mkdir(exist_ok=True)
    for name, data in files.items():
        (folder / name).mkdir() if data is True else (folder / name).write_bytes(data)


def fill(source):
    for step, ranks in RANKS.items():
        for rank, part in checkpoint(step).parts.items():
            send(source.wire, step, part, id=step, rank=rank, ranks=ranks)
    with tempfile.TemporaryDirectory() as folder:
        write_files(Path(folder), FILES)
        source.ckpt("put", "files", folder)


def command(*args, changes, side_effects=None, **options):
    act = lambda machine: machine.ckpt(*args, **options)  # noqa: E731
    return Step(args[0], act, changes, side_effects or {})


def push(step, *options, is_newest=True):
    changes = {at(step): checkpoint(step), ("parts", step): True}
    changes |= {NEWEST: step} if is_newest else {}
    return command("push", f"{RUN}@{step}", REMOTE, *options, changes=changes)


def prune(keep, changes, side_effects):
    args = "prune", RUN, "--keep-last", keep, "--remote", REMOTE
    return command(*args, changes=changes, side_effects=side_effects)


def first_push(source):
    return Scenario([], [push(1)])


def upload(source):
    """Of a node that leaves the commit to another."""
    step = command("push", f"{RUN}@1", REMOTE, "--no-commit", changes={("parts", 1): True})
    return Scenario([], [step])


def push_and_prune(source):
    perhaps = {at(2): None, ("parts", 1): None, ("parts", 2): None}
    return Scenario([push(1), push(2)], [push(3), prune(1, {at(1): None}, perhaps)])


def replace_the_only_one(source):
    """Step 1 may go only once step 2 can no longer be lost."""
    return Scenario([push(1)], [push(2), prune(1, {}, {at(1): None, ("parts", 1): None})])


def build_on_a_base_and_prune(source):
    """The part of step 4 outlives its commit."""
    return Scenario([push(4)], [push(5), prune(1, {}, {at(4): None})])


def mend_and_prune(source):
    """The part that was replaced may go only once the commit that names it cannot come back."""
    return Scenario([push(1), push(2)], [push(1, "--force", is_newest=False), prune(2, {}, {})])


def tag_and_remove(source):
    """A second `rm` may find nothing to remove, and then promises nothing."""
    tagged = {at(1): checkpoint(1, tags=("paper",))}
    tag = command("tag", f"{RUN}@1", "paper", "--remote", REMOTE, changes=tagged)
    args, gone = (
        ("rm", f"{RUN}@2", "--remote", REMOTE),
        {at(2): None, ("parts", 2): None, NEWEST: 1},
    )
    again = command(*args, changes={}, side_effects=gone, answers=(0, NOT_FOUND))
    return Scenario([push(1), push(2)], [tag, command(*args, changes=gone)._replace(again=again)])


def below(folder, files):
    folders = [Path(folder), *Path(folder).parents[:-1]]
    facts = {("file", str(path)): True for path in folders}
    return facts | {("file", f"{folder}/{name}"): data for name, data in files.items()}


def writing(*args, changes):
    """The first try may have left some whole files."""
    again = command(*args, "--force", changes=changes)
    return command(*args, changes=changes)._replace(again=again)


def get(source):
    return Scenario([], [writing("get", "files", "new/out", changes=below("new/out", FILES))])


def get_over_other_files(source):
    old = {"notes": b"earlier notes", "empty": b"not yet", "other": b"stays"}
    setup = Step("write", lambda machine: write_files(machine.root / "out", old), below("out", old))
    step = command("get", "files", "out", "--force", changes=below("out", FILES))
    return Scenario([setup], [step])


def export(source):
    with tempfile.TemporaryDirectory() as folder:
        source.ckpt("export", "files", f"{folder}/all.safetensors")
        files = {"all.safetensors": Path(folder, "all.safetensors").read_bytes()}
    step = writing("export", "files", "out/all.safetensors", changes=below("out", files))
    return Scenario([], [step])


def export_over_other_shards(source):
    """A loader might take an earlier export's weights, if they came back."""
    with tempfile.TemporaryDirectory() as folder:
        floats = weights(w=bytes(64)).replace(b"I32", b"F32")
        write_files(Path(folder), {"model.safetensors": floats})
        source.ckpt("put", "model", folder)
        source.ckpt("export", "model", f"{folder}/", "--force")
        new = {"model.safetensors": Path(folder, "model.safetensors").read_bytes()}
    old = {"model.safetensors.index.json": b"{}"}
    setup = Step("write", lambda machine: write_files(machine.root / "out", old), below("out", old))
    changes = below("out", new | dict.fromkeys(old))
    return Scenario([setup], [command("export", "model", "out/", "--force", changes=changes)])


CLIENT_SCENARIOS = {
    make.__name__: make
    for make in (
        first_push,
        upload,
        push_and_prune,
        replace_the_only_one,
        build_on_a_base_and_prune,
        mend_and_prune,
        tag_and_remove,
        get,
        get_over_other_files,
        export,
        export_over_other_shards,
    )
}
