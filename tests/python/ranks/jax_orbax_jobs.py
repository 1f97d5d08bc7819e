"""What the processes of test_jax_processes.py do with ckptd.orbax."""

import dataclasses
import json
import os
import subprocess

import ckptd.orbax
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax_states import (
    GRID,
    LAST_STEP,
    abstract,
    holds,
    new_data,
    new_model,
    shards,
    spread,
    stepper,
)

args = ocp.args
LOSSES = [5.0, 1.0, 4.0, 3.0, 6.0, 2.0, 7.0]


class DataHandler(ocp.CheckpointHandler):
    """Writes a file for each process, as the handler of Grain's iterators does."""

    def save(self, directory, args):
        (directory / f"{jax.process_index()}.json").write_text(json.dumps(args.item.state))

    def restore(self, directory, args):
        args.item.state = json.loads((directory / f"{jax.process_index()}.json").read_text())
        return args.item


@args.register_with_handler(DataHandler, for_save=True, for_restore=True)
@dataclasses.dataclass
class Data(args.CheckpointArgs):
    item: np.random.BitGenerator


def manager_of(name, mirror=None, **options):
    run = name if mirror is None else ckptd.Run(name, mirror=mirror and os.path.abspath(mirror))
    return ckptd.orbax.CheckpointManager(run, options=ocp.CheckpointManagerOptions(**options))


def train():
    """Gives its manager, and a generator of the steps that it has saved."""
    manager = manager_of("orbax", max_to_keep=2, best_fn=lambda each: each["loss"], best_mode="min")
    model, data, latest = new_model(), new_data(), manager.latest_step()
    if latest is not None:
        wanted = args.Composite(model=args.StandardRestore(model), data=Data(data.bit_generator))
        model = manager.restore(latest, args=wanted).model

    def steps(model, advance):
        for step in range(0 if latest is None else latest + 1, LAST_STEP + 1):
            model = advance(model, data)
            items = args.Composite(model=args.StandardSave(model), data=Data(data.bit_generator))
            loss = LOSSES[step] * (-1) ** jax.process_index()  # process 0's counts
            assert manager.save(step, args=items, metrics={"loss": loss})
            yield step, shards(model)

    return manager, steps(model, stepper(model))


def items(value):
    notes = args.JsonSave({"process": jax.process_index()})
    return args.Composite(state=args.StandardSave({"x": spread(GRID + value, "x")}), notes=notes)


def fill_the_mirror():
    with manager_of("far", "mirror", max_to_keep=2) as manager:
        for step in 1, 2, 3, 4:
            manager.save(step, args=items(step))
        manager.delete(4)
        assert manager.all_steps() == [3]
        manager.save(4, args=items(4))
        if jax.process_index() == 0:
            manager.wait_until_finished()
            listing = subprocess.check_output(["ckpt", "ls", "far", "--remote", "mirror", "--json"])
            assert json.loads(listing)[-1]["step"] == 4


def save_past_the_mirror():
    with manager_of("far", "") as manager:
        assert manager.restore(None, args=args.Composite(notes=None)).notes == {
            "process": jax.process_index()
        }
        manager.save(5, args=items(5))


def start_after_an_unfinished_first_save():
    with ckptd.Run("unfinished", group="jax") as run:
        run.save(0, {"x": spread(GRID, "x")})
    if jax.process_index() == 1:
        subprocess.run(["ckpt", "rm", "--run", "unfinished", "--force"], check=True)
    with ckptd.orbax.CheckpointManager(ckptd.Run("unfinished", group="jax")) as manager:
        assert manager.latest_step() is None and manager.save(0, args=items(0))
    assert manager.all_steps() == [0]


def go_on_without_a_node():
    """Step 5 had not reached the mirror when the node of its second part was lost."""
    with pytest.raises(ckptd.PartMissing, match="give the run a mirror"):
        manager_of("orbax")
    with pytest.warns() as heard, manager_of("far", "mirror", max_to_keep=2) as manager:
        assert manager.all_steps() == [3, 4]
        assert manager.item_metadata(4).state["x"].shape == GRID.shape
        like = args.StandardRestore({"x": abstract(GRID, "y", "x")})
        restored = manager.restore(4, args=args.Composite(state=like, notes=args.JsonRestore()))
        assert holds(restored.state["x"], GRID + 4) and restored.notes == {"process": 0}
        assert manager.save(5, args=items(50))
        assert holds(manager.restore(5, args=args.Composite(state=like)).state["x"], GRID + 50)
    said = "\n".join(str(each.message) for each in heard)
    assert "notes.process" in said and ("going back to far@4" in said or jax.process_index())
    assert manager.all_steps() == [4, 5], manager.all_steps()
