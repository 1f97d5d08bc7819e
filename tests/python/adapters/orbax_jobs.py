"""Programs for test_orbax.py. Most run once with Orbax's manager and once with ckptd's."""

import datetime
import inspect
import os
import random
import subprocess
from pathlib import Path

import ckptd.orbax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from comparing import canonical
from flax import linen
from flax.training.train_state import TrainState
from harness import wait_until
from jobs import (
    best_step,
    die,
    has_loaded_extra,
    line,
    move_to_a_clean_node,
    on_mirror,
    outage,
    said,
    steps,
)

args = ocp.args
HAS_POLICIES = hasattr(ocp.CheckpointManagerOptions, "preservation_policy")
HAS_STEP_METADATA = "step" in inspect.signature(ocp.CheckpointManager.metadata).parameters


def theirs(name, metadata=None, **options):
    options = ocp.CheckpointManagerOptions(**options)
    return ocp.CheckpointManager(os.path.abspath(name), options=options, metadata=metadata)


def ours(run, metadata=None, **options):
    options = ocp.CheckpointManagerOptions(**options)
    return ckptd.orbax.CheckpointManager(run, options=options, metadata=metadata)


def new_state():
    model = linen.Dense(2)
    params = model.init(jax.random.key(0), jnp.ones(3))
    return TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(0.1))


@jax.jit
def advance(state):
    batch = jax.random.normal(jax.random.key(state.step), (4, 3))
    grads = jax.grad(lambda params: jnp.square(state.apply_fn(params, batch)).mean())(state.params)
    return state.apply_gradients(grads=grads)


def train(manager, kill_at=None):
    with globals()[manager]("run", save_interval_steps=2, max_to_keep=2) as saver:
        state, latest = new_state(), saver.latest_step()
        if latest is not None:
            state = saver.restore(latest, args=args.StandardRestore(state))
        for step in range(int(state.step) + 1, 11):
            state = advance(state)
            saver.save(step, args=args.StandardSave(state))
            if step == kill_at:
                if manager == "theirs":
                    saver.wait_until_finished()
                die()
    return latest, [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(state)]


def loss(metrics):
    return metrics["eval"]["loss"]


OPTIONS = [
    {"save_interval_steps": 3, "save_on_steps": [4]},
    {"max_to_keep": 2, "keep_period": 3, "keep_time_interval": datetime.timedelta(hours=1)},
    {"max_to_keep": 2, "best_fn": loss, "best_mode": "min"},
    {
        "max_to_keep": 1,
        "best_fn": loss,
        "keep_period": 4,
        "keep_checkpoints_without_metrics": False,
    },
    {"should_save_fn": lambda step, _: step % 3 == 1, "enable_async_checkpointing": False},
    {
        "save_decision_policy": ocp.checkpoint_managers.FixedIntervalPolicy(2),
        "preservation_policy": ocp.checkpoint_managers.LatestN(2),
    }
    if HAS_POLICIES
    else {"max_to_keep": 1, "should_keep_fn": lambda step: step % 3 == 0},
]


def retention_log(make, name, options, seed):
    """Unlike Orbax, ckptd always keeps the newest step, so that is added to what Orbax keeps."""
    draw, log, saved = random.Random(seed), [], []
    for part in range(1, 5), range(5, 9):  # the second manager finds what the first left
        with make(name, **options) as manager:
            for step in part:
                metrics = {"eval": {"loss": draw.randrange(4)}} if draw.random() < 0.8 else None
                item, force = args.JsonSave({"step": step}), draw.random() < 0.2
                log.append(manager.should_save(step))
                if manager.save(step, args=item, metrics=metrics, force=force):
                    saved.append(step)
                kept = sorted({*manager.all_steps(), *(saved[-1:] if make is theirs else ())})
                log.append((kept, manager.best_step()))
                assert make is theirs or manager.latest_step() == max(saved, default=None)
    with make(name, **options) as manager:
        for step in manager.all_steps():
            assert manager.restore(step, args=args.JsonRestore()) == {"step": step}
        if make is ours and "best_fn" in options and manager.best_step():
            assert best_step(name) == manager.best_step()
    return log, saved, kept


def root_metadata_log(make, name):
    log = []
    for step, given in enumerate([None, {"model": "first"}, None, {"model": "second"}, None]):
        with make(name, given, max_to_keep=1) as manager:
            manager.save(step, args=args.JsonSave({}))
            root = manager.metadata()
            log.append(root.custom_metadata if HAS_STEP_METADATA else root)
    return log


def same_retention(seed):
    for number, options in enumerate(OPTIONS):
        log, saved, kept = retention_log(theirs, f"run{number}", options, seed + number)
        assert retention_log(ours, f"same{number}", options, seed + number) == (log, saved, kept), (
            options
        )
        assert steps(f"same{number}") == list(kept)
    assert not has_loaded_extra()


def bare_tree(metadata):
    return getattr(metadata, "tree", metadata)


def shapes(metadata):
    return jax.tree.map(lambda leaf: (leaf.shape, np.dtype(leaf.dtype).name), bare_tree(metadata))


def values_log(make, name):
    mesh = jax.sharding.Mesh(jax.devices(), "x")
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("x"))
    state = advance(new_state())
    extra = {"a": (np.arange(3), [jnp.ones(2, jnp.bfloat16), 7, 0.5]), "b": {1: 2}, "c": None}
    config = {"name": "é", "sizes": (1, 2), 3: None}
    saved = args.Composite(
        state=args.StandardSave(state),
        extra=args.StandardSave(extra),
        big=args.StandardSave({"x": jax.device_put(jnp.arange(8.0), sharding)}),
        key=args.PyTreeSave({"key": (jax.random.key if HAS_POLICIES else jax.random.PRNGKey)(3)}),
        config=args.JsonSave(config),
    )
    with make(name) as manager:
        with pytest.raises(FileNotFoundError):
            manager.restore(None)
        manager.save(
            1, args=saved, **{"custom_metadata": {"commit": "abc"}} if HAS_STEP_METADATA else {}
        )
        with pytest.raises(ValueError, match="already exists"):
            manager.save(1, args=saved, force=True)
    with make(name) as manager:
        typed = manager.restore(
            None,
            args=args.Composite(
                state=args.StandardRestore(jax.tree.map(ocp.utils.to_shape_dtype_struct, state)),
                extra=args.StandardRestore(extra),
                big=args.StandardRestore({"x": jax.ShapeDtypeStruct([8], "f4", sharding=sharding)}),
                key=args.PyTreeRestore(),
                config=args.JsonRestore(),
            ),
        )
        bare = manager.restore(1)  # older releases of Orbax know only the handlers that were used
        assert type(typed.state) is TrainState and typed.big["x"].sharding == sharding
        metadata = manager.item_metadata(1)
        like = jax.tree.map(
            lambda leaf: np.zeros(leaf.shape, leaf.dtype), bare_tree(metadata.state)
        )
        again = manager.restore(1, args=args.Composite(state=args.StandardRestore(like)))
        with pytest.raises(KeyError):
            manager.restore(1, args=args.Composite(absent=args.JsonRestore()))
        with pytest.raises(FileNotFoundError):
            manager.restore(2)
        log = {
            **{f"bare {item}": bare[item] for item in bare},
            **{f"typed {item}": typed[item] for item in typed},
            "again": again.state,
            "shapes": [shapes(metadata.state), shapes(metadata.extra), metadata.config],
            "custom": HAS_STEP_METADATA and manager.metadata(1).custom_metadata,
        }
        manager.delete(1)
        assert not manager.all_steps()
    return {key: comparable(value) for key, value in log.items()}


def restore_args_log(make, name):
    mesh = jax.sharding.Mesh(jax.devices(), "x")
    spec = jax.sharding.PartitionSpec("x")
    sharding = jax.sharding.NamedSharding(mesh, spec)
    params = {"w": jnp.arange(8.0), "b": [jnp.ones(2), np.arange(4, dtype=np.float32)]}
    state = {"params": params, "moments": {"w": jnp.zeros(8), "beta": 0.5}, "step": 3}
    halves = jax.tree.map(lambda x: jax.device_put(x.astype(jnp.bfloat16), sharding), params)
    target = state | {"params": halves}
    by_hand = {
        "params": {
            "w": ocp.ArrayRestoreArgs(mesh=mesh, mesh_axes=spec),
            "b": [ocp.RestoreArgs(np.ndarray, np.float16), ocp.ArrayRestoreArgs(sharding=sharding)],
        },
        "moments": {"w": ocp.RestoreArgs(np.ndarray), "beta": ocp.RestoreArgs()},
        "step": ocp.RestoreArgs(float if HAS_POLICIES else int),  # older releases ignore the type
    }
    constructed = ocp.checkpoint_utils.construct_restore_args
    asked = {
        "constructed": args.PyTreeRestore(target, constructed(target)),
        "by hand": args.PyTreeRestore(restore_args=by_hand),
    }
    if hasattr(args.PyTreeRestore, "partial_restore"):
        some = {"params": {"w": halves["w"], "added": jnp.ones(3)}, "moments": {"beta": 0.0}}
        asked["partial"] = args.PyTreeRestore(some, constructed(some), partial_restore=True)
        asked["placeholder"] = args.PyTreeRestore(state | {"step": ocp.PLACEHOLDER})
    with make(name) as manager:
        manager.save(1, args=args.PyTreeSave(state))
        manager.wait_until_finished()
        restored = {key: manager.restore(1, args=each) for key, each in asked.items()}
        with pytest.raises(ckptd.Mismatch if make is ours else (ValueError, KeyError)):
            manager.restore(1, args=args.PyTreeRestore({"absent": halves["w"]}))

    def described(leaf):
        shard = leaf.addressable_data(0).shape if isinstance(leaf, jax.Array) else None
        return type(leaf), str(getattr(leaf, "dtype", "")), shard, np.asarray(leaf).tolist()

    return jax.tree.map(described, restored)


def comparable(tree):
    """Orbax forgets that an array's type was weak."""
    leaves, structure = jax.tree.flatten(tree)
    strong = [jnp.asarray(x, x.dtype) if getattr(x, "weak_type", False) else x for x in leaves]
    return (
        jax.tree.leaves_with_path(jax.tree.map(str, tree)),
        canonical(strong),
        type(tree),
        (structure if isinstance(tree, dict) else None),
    )


def same_values():
    roots = root_metadata_log(ours, "roots")
    assert roots == root_metadata_log(theirs, "own-roots") and roots[-1] == {"model": "first"}
    own, made = values_log(theirs, "own"), values_log(ours, "run")
    assert made.keys() == own.keys()
    for key in own:
        assert made[key] == own[key], key
    own, made = restore_args_log(theirs, "own-args"), restore_args_log(ours, "args")
    for key in own:
        assert made[key] == own[key], (key, made[key], own[key])
    with ours("keys") as manager:
        keys = {"key": jax.random.split(jax.random.key(3))}
        manager.save(1, args=args.PyTreeSave(keys))
        how = {"key": ocp.ArrayRestoreArgs(sharding=keys["key"].sharding)}
        assert (manager.restore(1, args=args.PyTreeRestore(keys, how))["key"] == keys["key"]).all()


def tree(value):
    return args.StandardSave({"x": jnp.full(2, value)})


def beside_the_runs_policy():
    with ours(ckptd.Run("policy", keep_last=1), best_fn=loss, keep_period=3) as manager:
        for step in range(1, 6):
            manager.save(step, args=tree(1.0), metrics={"eval": {"loss": jnp.float32(step == 2)}})
    assert manager.all_steps() == steps("policy") == [2, 3, 5]
    assert ckptd.Run("policy").checkpoints()[0].metrics == {"eval.loss": 1.0}
    with ours("tagged", max_to_keep=1) as manager:
        manager.save(1, args=tree(1.0))
        subprocess.run(["ckpt", "tag", "tagged@1", "release"], check=True)
        for step in 2, 3:
            manager.save(step, args=tree(1.0))
    assert steps("tagged") == [1, 3]


def never_from_step_0():
    with ours("run", max_to_keep=1) as manager:
        for step, value in enumerate([1.0, 2.0, jnp.nan, jnp.nan]):
            manager.save(step, args=tree(value))
    with ours("run") as manager:
        assert manager.all_steps() == [1, 3]
        with pytest.raises(ckptd.Damaged, match="earlier step"):
            manager.restore(None)
        with pytest.raises(ckptd.Conflict, match="without having restored"):
            manager.save(1, args=tree(0.0))
        with pytest.warns(UserWarning, match="run@3 exists"):
            assert not manager.save(0, args=tree(0.0))
        with pytest.warns(UserWarning, match="NaN"):
            manager.restore(3)
        with pytest.raises(ckptd.Damaged, match="NaN"):
            manager.should_save(4)
        manager.delete(3)
        assert manager.restore(None)["x"].tolist() == [2.0, 2.0]
    with ours(mirrored := ckptd.Run("far", mirror=os.path.abspath("mirror"))) as manager:
        manager.save(1, args=tree(1.0))
    subprocess.run(["ckpt", "rm", "--run", "far", "--force"], check=True)
    with ours(mirrored, max_to_keep=1) as manager:
        assert manager.restore(manager.latest_step())["x"].tolist() == [1.0, 1.0]
        manager.save(2, args=tree(2.0))
    assert manager.all_steps() == [2]
    with theirs("old") as manager:
        manager.save(1, args=tree(1.0))
    with pytest.raises(ckptd.Invalid, match="Orbax's directory"):
        ours(os.path.abspath("old"))
    with pytest.raises(ckptd.Error, match="gone"):
        ours(ckptd.Run("run", socket="gone"))


def going_back():
    def state(lr):
        return {"x": jnp.ones(2), "lr": lr}

    def go(run, back, last, **options):
        with ours(run, **options) as manager:
            for step in back:
                manager.restore(step, args=args.StandardRestore(state(0.5)))
            for step in range(back[-1] + 1 if back else 1, last + 1):
                assert manager.save(step, args=args.StandardSave(state(0.25)))
            return manager.all_steps()

    go("run", [], 5)
    assert go("run", [1, 5], 6) == line("run") == [1, 2, 3, 4, 5, 6]
    with said() as lines:
        assert go("run", [2], 4, max_to_keep=1) == line("run") == [4]
    assert len(lines) == 1 and "run@2" in lines[0] and "default.lr: 0.5 -> 0.25" in lines[0]
    assert go("run", [4], 5, max_to_keep=1) == [5] and 6 in steps("run")
    assert go(ckptd.Run("run", restart=True), [], 2, max_to_keep=1) == line("run") == [2]
    assert 6 in steps("run")


def two_folders():
    with ours("checkpoints") as manager:
        manager.save(1, args=tree(1.0))
    os.mkdir("other")
    os.chdir("other")
    with ours("checkpoints", read_only=True) as manager:
        assert manager.restore(1)["x"].tolist() == [1.0, 1.0] and not manager.should_save(2)
    with ours("checkpoints", save_interval_steps=100) as manager, said() as lines:
        manager.restore(1)
        assert "another project" in lines[0]
        with pytest.raises(ckptd.Conflict, match="another project"):
            manager.save(2, args=tree(2.0))
    with ours(ckptd.Run("checkpoints", adopt=True)) as manager:
        assert manager.save(2, args=tree(2.0))


def deleted_for_good():
    run = ckptd.Run("run", mirror=os.path.abspath("mirror"))
    with ours(run, max_to_keep=5) as manager:
        for step in 1, 2, 3:
            manager.save(step, args=tree(float(step)))
            manager.wait_until_finished()
        manager.delete(3)
        assert manager.all_steps(read=True) == [1, 2]
    subprocess.run(["ckpt", "tag", "run@2", "orbax", "--remote", "mirror"], check=True)
    subprocess.run(["ckpt", "rm", "--run", "run", "--force"], check=True)
    with ours(run) as manager:
        assert manager.all_steps() == [1, 2]
        manager.delete(2)
        assert manager.all_steps() == manager.all_steps(read=True) == [1]
        with pytest.raises(FileNotFoundError):
            manager.delete(2)
        assert manager.save(2, args=tree(5.0))
        assert manager.restore(None)["x"].tolist() == [5.0, 5.0]


def across_nodes(run, expected):
    options = {"max_to_keep": 2, "best_fn": loss, "best_mode": "min", "keep_period": 4}
    losses = [9.0, 3.0, 2.0, 8.0, 7.0, 1.0, 6.0, 5.0]
    for part, kept in zip([range(4), range(4, 8)], expected, strict=True):
        with ours(run, **options) as manager:
            if part[0]:
                manager.restore(None)
            for step in part:
                manager.save(step, args=tree(1.0), metrics={"eval": {"loss": losses[step]}})
        assert on_mirror(run) == manager.all_steps() == kept
        move_to_a_clean_node(run)


def through_an_outage():
    run = ckptd.Run("outage", mirror="mirror")
    with ours(run, max_to_keep=2) as manager:
        for step in 1, 2:
            manager.save(step, args=tree(1.0))
    move_to_a_clean_node(run)
    manager = ours(run, max_to_keep=2)
    manager.restore(None)
    manager.save(3, args=tree(1.0))
    wait_until(lambda: on_mirror(run) == [2, 3], "a removal while training goes on")
    with outage(run):
        for step in 4, 5, 6:
            assert manager.save(step, args=tree(1.0))
        manager.delete(5)
        with pytest.raises(ckptd.Error, match="mirror"):
            manager.wait_until_finished()
    manager.save(7, args=tree(1.0))
    manager.close()
    assert on_mirror(run) == [6, 7]


def rolled_back_on_a_clean_node():
    run = ckptd.Run("back", mirror="mirror")
    with ours(run, max_to_keep=3) as manager:
        for step in 1, 2, 3:
            manager.save(step, args=tree(1.0))
    move_to_a_clean_node(run)
    with ours(run, max_to_keep=2) as manager:
        manager.restore(1)
        for step in 2, 3:
            manager.save(step, args=tree(2.0))
    assert manager.all_steps() == [2, 3] and on_mirror(run) == [2, 3, 2, 3]


def past_garbled_commits():
    commits = sorted(Path("mirror/plain/commits").iterdir())
    commits[0].write_bytes(b"garbled")
    with ours(ckptd.Run("plain", mirror="mirror")) as manager:
        assert manager.all_steps() == [2, 4, 5, 7]
    commits[-1].write_bytes(b"garbled")
    with pytest.raises(ckptd.Damaged, match="ckpt rm plain@id:8 --remote"):
        ours(ckptd.Run("plain", mirror="mirror"))


def mirrored():
    deleted_for_good()
    across_nodes(ckptd.Run("plain", mirror="mirror"), [[0, 1, 2, 3], [0, 2, 4, 5, 7]])
    ruled = ckptd.Run("ruled", mirror="mirror", keep_every=3)
    across_nodes(ruled, [[0, 1, 2, 3], [0, 2, 3, 4, 5, 6, 7]])
    through_an_outage()
    rolled_back_on_a_clean_node()
    past_garbled_commits()


def refusals():
    manager = ours("run")
    manager.save(0, args=args.StandardSave({"x": jnp.ones(2), "sizes": [1, 2]}))
    for name, call in {
        "step_prefix": lambda: ours("run", step_prefix="step"),
        "async_options": lambda: ours("run", async_options=ocp.AsyncOptions()),
        "item_handlers": lambda: ckptd.orbax.CheckpointManager("run", item_handlers={}),
        "ArraySave": lambda: manager.save(1, args=args.ArraySave(jnp.ones(2))),
        "save_args": lambda: manager.save(1, args=args.StandardSave({}, save_args={})),
        "items": lambda: manager.save(1, items={}),
        "strict": lambda: manager.restore(0, args=args.StandardRestore(strict=False)),
    }.items():
        with pytest.raises(ckptd.Unsupported, match=name):
            call()
    for like in {"x": jnp.ones(3), "sizes": [0, 0]}, {"x": jnp.ones(2), "sizes": [0]}:
        with pytest.raises(ckptd.Mismatch):
            manager.restore(0, args=args.StandardRestore(like))
    for name in "run/", "./run":
        with pytest.raises(ckptd.Invalid, match='another run than "run"'):
            ours(name)
    assert not ours("run", read_only=True).save(1, args=tree(1.0))
    assert steps("run") == [0]
