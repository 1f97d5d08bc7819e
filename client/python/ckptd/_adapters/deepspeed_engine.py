"""Has a DeepSpeed engine save to memory and load from memory, by its own methods.

The engine passes the contents of each file through `engine.checkpoint_engine`, which is replaced
for the length of one call. It also looks for files by name, so it is given a scratch folder in
which the files are empty."""

import contextlib
import dataclasses
import functools
import importlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from typing import Any

from .._native.versions import require_supported
from .._ranks.group import ALONE, Deadline
from .._tree.classes import register
from .._tree.read import Reader, resolve
from .._tree.resize import with_first_ranks
from .._tree.stored import Opened, Stored
from ..errors import Invalid, Mismatch, Unsupported
from ..info import Checkpoint
from ..run import Run
from .base import by_id, check_seams, replaced
from .files import Files
from .parts import read_together

_SEAMS = {
    "save_checkpoint": (
        "save_dir",
        "tag",
        "client_state",
        "save_latest",
        "exclude_frozen_parameters",
    ),
    "load_checkpoint": ("load_dir", "tag"),
    "_get_ckpt_name": ("checkpoints_path", "tag"),
    "_get_zero_ckpt_name": ("checkpoints_path", "tag"),
    "_get_all_ckpt_names": ("checkpoints_path", "tag"),
}
_ATTRIBUTES = "checkpoint_engine", "save_non_zero_checkpoint", "save_zero_checkpoint"


def check(engine: Any) -> None:
    """Raises unless `capture` and `load` fit this engine. Call it before either."""
    if not any(base.__name__ == "DeepSpeedEngine" for base in type(engine).__mro__):
        raise Invalid(f"expected the engine of deepspeed.initialize, not {type(engine).__name__}")
    require_supported("deepspeed")
    deepspeed = importlib.import_module("deepspeed")
    check_seams(deepspeed.DeepSpeedEngine, "deepspeed", _SEAMS)
    if lacking := [name for name in _ATTRIBUTES if name not in vars(engine)]:
        raise Unsupported(
            f"ckptd does not fit deepspeed {deepspeed.__version__}, which has no {lacking[0]}"
        )
    offload = engine.zero_offload_optimizer()
    if offload and offload.device == "nvme":
        raise Unsupported(
            "an optimizer that DeepSpeed offloads to NVMe is not in memory; store the engine's own "
            "folders with Run.put"
        )
    _register_classes()


def _register_classes() -> None:
    """An optimizer's state holds instances of these classes, and expects them back."""

    def add(cls: Any) -> None:
        def rebuild(fields: dict[str, Any]) -> Any:
            made = cls.__new__(cls)
            vars(made).update(fields)
            return made

        register(cls, vars, rebuild)

    scalers = importlib.import_module("deepspeed.runtime.fp16.loss_scaler")
    add(scalers.LossScaler)
    add(scalers.DynamicLossScaler)
    register(importlib.import_module("deepspeed.runtime.zero.config").ZeroStageEnum)
    register(importlib.import_module("deepspeed.utils.tensor_fragment").fragment_address)


def capture(
    engine: Any, tag: str, client_state: Any = None, exclude_frozen_parameters: bool = False
) -> Files:
    """This rank's files, which point at the engine's own tensors. Collective."""
    # DeepSpeed leaves the weights that all ranks share to one of them. Here every rank offers
    # them, so that the ranks divide the copying and each node can resume from its own store.
    with _in_memory(engine, None) as files, replaced(engine, save_non_zero_checkpoint=True):
        type(engine).save_checkpoint(
            engine,
            str(files.root),
            _inside(tag),
            client_state=client_state or {},
            save_latest=False,
            exclude_frozen_parameters=exclude_frozen_parameters,
        )
        for script in files.root.glob("*.py"):
            files.saved.add_bytes(script.name, script.read_bytes())
    files.saved.add_bytes("latest", tag.encode())
    return files.saved


def load(engine: Any, run: Run, checkpoint: Checkpoint, tag: str, **options: Any) -> dict[str, Any]:
    """Restores the engine from the files below `tag`, and gives the client state. `options` are
    those of `load_checkpoint`. Collective over the run's group."""
    needs_partition = engine.zero_optimization_partition_weights() or (
        engine.save_zero_checkpoint and not options.get("load_module_only")
    )
    if needs_partition and checkpoint.ranks != engine.world_size:
        raise Mismatch(
            f"{checkpoint} was saved with a world size of {checkpoint.ranks}, and it is "
            f"{engine.world_size} now; DeepSpeed cannot partition ZeRO state anew as it loads. "
            f"Resume with a world size of {checkpoint.ranks}, or convert the folder of `ckpt get` "
            "with DeepSpeed's ds_to_universal and load that"
        )
    paths = [engine._get_ckpt_name("", tag)]
    paths += [engine._get_zero_ckpt_name("", tag)] if needs_partition else []
    wanted, own_names = {PurePath(path) for path in paths}, list[str]()

    def plan(root: Stored, reader: Reader) -> Callable[[], dict[str, Any]]:
        own_names[:] = [file.name for file in root.children if file.name.endswith(".pt")]
        files = (file for file in root.children if PurePath(file.name) in wanted)
        values = {file.name: reader.value(file) for file in files}
        return lambda: {name: resolve(value) for name, value in values.items()}

    trees = read_together(run, checkpoint, plan)
    names = set().union(*run._seat.gather("resume", lambda: own_names, Deadline(None)))

    with contextlib.ExitStack() as stack:

        @functools.cache
        def whole() -> tuple[Opened, Stored]:
            finder = dataclasses.replace(run._finder, seat=ALONE)
            opened = finder.open(stack, by_id(checkpoint), None, lambda opened: opened)
            return opened, with_first_ranks(opened.root())

        def read(name: str) -> Any:
            """Pipeline layers and experts have files of their own, which another rank may have
            saved."""
            if name in trees:
                return trees[name]
            opened, root = whole()
            if not (file := root.child(name)):
                raise Mismatch(f"the engine needs {name}, which {checkpoint} lacks", [name])
            value = (reader := Reader(opened)).value(file)
            reader.read()
            return resolve(value)

        files = stack.enter_context(_in_memory(engine, read))
        stack.enter_context(replaced(engine._config, load_universal_checkpoint=False))
        for name in names:
            (files.root / _inside(name)).parent.mkdir(parents=True, exist_ok=True)
            (files.root / name).touch()
        if not engine._get_all_ckpt_names(str(files.root), tag):
            raise Mismatch(f"{checkpoint} has no state of a DeepSpeed engine with this ZeRO stage")
        return dict(type(engine).load_checkpoint(engine, str(files.root), tag, **options)[1])


def _inside(name: str) -> str:
    if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
        raise Invalid(f"{name!r} names a place outside the checkpoint's folder")
    return name


class _CheckpointEngine:
    """Stands in for DeepSpeed's CheckpointEngine."""

    def __init__(self, root: Path, read: Any) -> None:
        self.root, self._read = root, read
        self.saved = Files()

    def save(self, state_dict: Any, path: str) -> None:
        self.saved.add_torch(str(Path(path).relative_to(self.root)), state_dict, whole=True)

    def load(self, path: str, map_location: object = None) -> Any:
        return self._read(str(Path(path).relative_to(self.root)))

    def is_data_parallel_writer(self, rank: int) -> bool:
        return rank == 0

    def _no(self, *args: object, **kwargs: object) -> bool:
        return False

    create = makedirs = commit = is_decoupled = _no
    preserves_storage_sharing = _no  # or DeepSpeed would clone the tensors first


@contextlib.contextmanager
def _in_memory(engine: Any, read: Callable[[str], Any] | None) -> Iterator[_CheckpointEngine]:
    with tempfile.TemporaryDirectory(prefix="ckptd-") as scratch:
        files = _CheckpointEngine(Path(scratch), read)
        with replaced(engine, checkpoint_engine=files):
            yield files
