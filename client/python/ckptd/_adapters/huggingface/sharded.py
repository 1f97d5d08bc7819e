"""Has FSDP2 and DeepSpeed, under Accelerate or the Trainer, save each rank's shards from memory and
read them straight back. Their own functions would gather the state on the first rank, or need a
shared folder. The files keep their names and formats."""

import contextlib
import dataclasses
import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ..._tree.read import Reader
from ..._tree.stored import Stored
from ...errors import Mismatch
from ...info import Checkpoint
from .. import deepspeed_engine
from ..base import check_seams, replaced
from ..capture import Capture
from ..fork import run_named
from ..parts import read_together
from .folder_run import FolderRun

_MODEL, _OPTIMIZER = "pytorch_model_fsdp", "optimizer"
_FSDP_SEAMS = {
    "save_fsdp_model": ["fsdp_plugin", "accelerator", "model", "output_dir", "model_index"],
    "load_fsdp_model": ["fsdp_plugin", "accelerator", "model", "input_dir", "model_index"],
    "save_fsdp_optimizer": ["fsdp_plugin", "accelerator", "optimizer", "model", "output_dir"],
    "load_fsdp_optimizer": ["fsdp_plugin", "accelerator", "optimizer", "model", "input_dir"],
}


def folder_run(run: Any, tag: str, accelerator: Any) -> FolderRun:
    """Raises Unsupported if the installed Accelerate does not fit."""
    kind, engine = accelerator.distributed_type.value, None
    if kind == "DEEPSPEED":
        engine = "deepspeed"
    elif kind == "FSDP" and getattr(accelerator.state.fsdp_plugin, "fsdp_version", 1) == 2:
        engine = "fsdp2"
        private = {
            "_prepare_sd_options": ["fsdp_plugin"],
            "_get_model_state_dict": ["model", "adapter_only", "sd_options"],
            "_set_model_state_dict": ["model", "state_dict", "adapter_only", "sd_options"],
        }
        check_seams(_fsdp_utils(), "accelerate", _FSDP_SEAMS | private)
    return FolderRun(run, tag, kind in ("FSDP", "DEEPSPEED", "MEGATRON_LM"), engine)


def _fsdp_utils() -> Any:
    return importlib.import_module("accelerate.utils.fsdp_utils")


def _holding(folders: FolderRun, path: Any) -> Capture | None:
    """The save that is under way, if it is to `path` and may point at the live tensors."""
    capture = folders.capture
    return capture if capture and Path(path) == capture.folder and capture.may_hold() else None


def fsdp_seams(folders: FolderRun, module: Any) -> contextlib.AbstractContextManager[None]:
    """`module` has imported Accelerate's four functions by name."""
    if folders.engine != "fsdp2":
        return contextlib.nullcontext()
    fsdp = _Fsdp(folders, {name: getattr(module, name) for name in _FSDP_SEAMS})
    return replaced(module, **{name: getattr(fsdp, name) for name in _FSDP_SEAMS})


@contextlib.contextmanager
def without_gathering() -> Iterator[None]:
    """Within it, torch's and PEFT's functions for a model's state dict give and take shards."""
    module = importlib.import_module("torch.distributed.checkpoint.state_dict")

    def sharded(function: Any, *args: Any, options: Any, **kwargs: Any) -> Any:
        off = dict.fromkeys(["full_state_dict", "cpu_offload", "broadcast_from_rank0"], False)
        return function(*args, options=dataclasses.replace(options, **off), **kwargs)

    names = "get_model_state_dict", "set_model_state_dict"
    with contextlib.ExitStack() as stack:
        functions = {name: functools.partial(sharded, getattr(module, name)) for name in names}
        stack.enter_context(replaced(module, **functions))
        if peft := sys.modules.get("peft.utils.save_and_load"):
            stack.enter_context(replaced(peft, _gather_state_dict_for_save=dict))
        yield


class _Fsdp:
    def __init__(self, folders: FolderRun, own: dict[str, Callable[..., Any]]) -> None:
        self._folders, self._own = folders, own
        self._state = importlib.import_module("..fsdp_state", __package__)

    def save_fsdp_model(self, plugin: Any, *args: Any, **kwargs: Any) -> None:
        _, model, folder, *index = args
        if not (capture := _holding(self._folders, folder)):
            return self._own["save_fsdp_model"](plugin, *args, **kwargs)  # type: ignore[no-any-return]
        _add(capture, plugin, _MODEL, sum(index), "model", _weights(plugin, model, kwargs))

    def save_fsdp_optimizer(self, plugin: Any, *args: Any, **kwargs: Any) -> None:
        _, optimizer, model, folder, *index = args
        if not (capture := _holding(self._folders, folder)):
            return self._own["save_fsdp_optimizer"](plugin, *args, **kwargs)  # type: ignore[no-any-return]
        state = self._state.optimizer_state(model, _unwrapped(optimizer))
        _add(capture, plugin, _OPTIMIZER, sum(index), "optimizer", state)

    def load_fsdp_model(self, plugin: Any, *args: Any, **kwargs: Any) -> Any:
        _, model, folder, *index = args
        if not (checkpoint := self._folders.direct.get(Path(folder))):
            return self._own["load_fsdp_model"](plugin, *args, **kwargs)
        own = _weights(plugin, model, kwargs)

        def plan(loading: Any, stored: Stored) -> Any:
            if differing := sorted(own.keys() ^ {each.name for each in stored.children}):
                raise Mismatch(f'of {checkpoint} and the model, only one has "{differing[0]}"')
            return loading.weights(stored, own)

        state, utils = self._read(checkpoint, _MODEL, sum(index), plan), _fsdp_utils()
        with without_gathering():
            options = kwargs.get("adapter_only", False), utils._prepare_sd_options(plugin)
            return utils._set_model_state_dict(model, state, *options)

    def load_fsdp_optimizer(self, plugin: Any, *args: Any, **kwargs: Any) -> None:
        _, wrapped, model, folder, *index = args
        if not (checkpoint := self._folders.direct.get(Path(folder))):
            return self._own["load_fsdp_optimizer"](plugin, *args, **kwargs)  # type: ignore[no-any-return]
        optimizer = _unwrapped(wrapped)

        def plan(loading: Any, stored: Stored) -> Any:
            return loading.optimizer(stored, model, optimizer)

        optimizer.load_state_dict(self._read(checkpoint, _OPTIMIZER, sum(index), plan))

    def _read(self, checkpoint: Checkpoint, stem: str, index: int, plan: Any) -> Any:
        def plan_file(root: Stored, reader: Reader) -> Any:
            full, folder = _names(stem, index)
            if not (stored := root.child(full) or root.child(folder + _DCP_FILE)):
                raise Mismatch(f"{checkpoint} has neither {full} nor {folder}", [full])
            return plan(self._state.Loading(reader, checkpoint), stored)

        with self._folders.together():
            return read_together(
                run_named(self._folders.run, checkpoint.run), checkpoint, plan_file
            )


_DCP_FILE = "__0_0.distcp"


def _names(stem: str, index: int) -> tuple[str, str]:
    """Accelerate's file for a FULL_STATE_DICT, and its folder for a SHARDED_STATE_DICT."""
    return f"{stem}_{index}.bin" if index else f"{stem}.bin", f"{stem}_{index}/"


def _unwrapped(optimizer: Any) -> Any:
    while type(optimizer).__name__ == "AcceleratedOptimizer":
        optimizer = optimizer.optimizer
    return optimizer


def _weights(plugin: Any, model: Any, options: dict[str, Any]) -> dict[str, Any]:
    utils = _fsdp_utils()
    with without_gathering():
        arguments = options.get("adapter_only", False), utils._prepare_sd_options(plugin)
        state: dict[str, Any] = utils._get_model_state_dict(model, *arguments)
    return state


def _add(capture: Capture, plugin: Any, stem: str, index: int, key: str, state: Any) -> None:
    full, folder = _names(stem, index)
    if plugin.state_dict_type.name == "FULL_STATE_DICT":
        capture.files.add_torch(full, state, whole=True)
        capture.sharded.add(full)
    else:
        from .dcp_files import add_dcp

        add_dcp(capture.files, folder, _DCP_FILE, key, state)
        capture.sharded.add(folder)


def deepspeed_seams(folders: FolderRun, engine: Any) -> contextlib.AbstractContextManager[None]:
    if folders.engine != "deepspeed":
        return contextlib.nullcontext()
    deepspeed_engine.check(engine)
    own_save, own_load = engine.save_checkpoint, engine.load_checkpoint

    @functools.wraps(own_save)  # the Trainer looks at its signature
    def save(folder: Any, tag: Any = None, **options: Any) -> Any:
        if not (capture := _holding(folders, folder)):
            return own_save(folder, tag, **options)
        tag = tag or f"global_step{engine.global_steps}"
        options.pop("save_latest", None)
        capture.files.update(deepspeed_engine.capture(engine, tag, **options))
        capture.sharded.add(f"{tag}/")
        return True

    def load(folder: Any, tag: Any = None, **options: Any) -> Any:
        if not (checkpoint := folders.direct.get(Path(folder))):
            return own_load(folder, tag, **options)
        tag = tag or Path(folder, "latest").read_text()
        with folders.together():
            run = run_named(folders.run, checkpoint.run)
            return folder, deepspeed_engine.load(engine, run, checkpoint, tag, **options)

    return replaced(engine, save_checkpoint=save, load_checkpoint=load)
