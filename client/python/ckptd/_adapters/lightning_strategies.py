"""What a checkpoint holds under each of Lightning's strategies, and how it gets back in.

A strategy's own `save_checkpoint` and `load_checkpoint` know only files, and the sharded ones also
load the model and the optimizers themselves. Each class here takes the place of that pair."""

import contextlib
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, cast

import torch

from .._native.library import PER_RANK_TYPE
from .._native.versions import require_supported
from .._tree.classes import Record
from .._tree.read import Reader, resolve
from .._tree.stored import Stored
from ..errors import Mismatch, Unsupported
from ..info import Checkpoint
from ..run import Run
from . import deepspeed_engine
from .base import by_id, replaced
from .files import RECIPE, as_torch_file
from .parts import read_together
from .peers import Peers

_VERSION = "pytorch-lightning_version"
_DEEPSPEED_TAG = "checkpoint"


def overrides(value: object, base: type, *methods: str) -> bool:
    return any(getattr(type(value), name) is not getattr(base, name) for name in methods)


def state_for(trainer: Any, lightning: ModuleType) -> "Replicated":
    strategies = lightning.strategies
    for base, kind in (
        (strategies.Strategy, Replicated),
        (strategies.FSDPStrategy, _Fsdp),
        (strategies.ModelParallelStrategy, _ModelParallel),
        (strategies.DeepSpeedStrategy, _DeepSpeed),
    ):
        if not overrides(trainer.strategy, base, "save_checkpoint", "load_checkpoint"):
            return kind(trainer)
    raise Unsupported(
        f"ckptd.lightning cannot serve {type(trainer.strategy).__name__}: it writes its own files; "
        "store those with Run.put"
    )


def read_whole(run: Run, checkpoint: Checkpoint) -> dict[str, Any]:
    """The checkpoint as one dict, with shards joined. Not collective."""
    state = run.load(by_id(checkpoint))
    _check_kind(checkpoint, state if isinstance(state, dict) else ())
    state.pop(RECIPE, None)
    return dict(_first_ranks(state) if checkpoint.ranks > 1 else state)


def _first_ranks(value: Any) -> Any:
    if isinstance(value, Record) and value.type_name == PER_RANK_TYPE:
        return next(iter(value.values()))
    if isinstance(value, dict | list):
        for key, each in list(value.items() if isinstance(value, dict) else enumerate(value)):
            value[key] = _first_ranks(each)
    return value


def _check_kind(checkpoint: Checkpoint, keys: Any) -> None:
    if any(str(key).startswith(f"{_DEEPSPEED_TAG}/") for key in keys):
        raise Mismatch(
            f"{checkpoint} was saved by DeepSpeedStrategy. To use it without that, convert the "
            "folder of `ckpt get` with Lightning's convert_zero_checkpoint_to_fp32_state_dict"
        )
    if _VERSION not in keys:
        raise Mismatch(f"{checkpoint} is not a Lightning checkpoint; use another run's name")


class Replicated:
    """Every rank has the whole state, so only the first saves and reads."""

    is_sharded = False

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def prepare(self) -> None:
        """Is called before each fit, validate, test or predict may load a checkpoint."""

    def dump(self, weights_only: bool, peers: Peers) -> dict[str, Any]:
        """Lightning's checkpoint dict. Collective."""
        return dict(self._trainer._checkpoint_connector.dump_checkpoint(weights_only))

    def tree(self, file_name: str, state: dict[str, Any]) -> dict[str, Any]:
        """What this rank saves of that dict."""
        return as_torch_file(file_name, state) if self._trainer.is_global_zero else state

    def read(self, run: Run, checkpoint: Checkpoint) -> dict[str, Any]:
        """Does what the strategy's `load_checkpoint` would, and gives the same dict."""
        return read_whole(run, checkpoint)


class _Sharded(Replicated):
    """Each rank saves its shards where they lie, even if the strategy would have gathered them."""

    is_sharded = True

    def _gathers(self) -> bool:
        """Whether the strategy is set to give rank 0 the whole weights."""
        raise NotImplementedError

    def _weights(self) -> dict[str, Any]:
        raise NotImplementedError

    def _load_weights(self) -> tuple[dict[str, Any], Callable[[dict[str, Any], bool], object]]:
        """The model's sharded state dict, and a function that loads one such, strictly or not."""
        raise NotImplementedError

    def _is_customized(self) -> bool:
        """Whether the user's code makes the weights, or may look at them and expect them whole."""

        def defines(value: object, method: str) -> bool:
            owner = next(each for each in type(value).__mro__ if method in vars(each))
            return owner.__name__ not in ("CheckpointHooks", "Callback", *_STRATEGIES)

        trainer = self._trainer
        hooked = trainer.lightning_module, *trainer.callbacks
        return defines(trainer.strategy, "lightning_module_state_dict") or (
            self._gathers() and any(defines(each, "on_save_checkpoint") for each in hooked)
        )

    def dump(self, weights_only: bool, peers: Peers) -> dict[str, Any]:
        from .._arrays.torch_shards import Pieces
        from .fsdp_state import optimizer_state

        strategy, is_customized = self._trainer.strategy, self._is_customized()
        of_optimizer = functools.partial(optimizer_state, strategy.model, peers=peers)
        methods: dict[str, Any] = {"optimizer_state": of_optimizer}
        methods |= {} if is_customized else {"lightning_module_state_dict": self._weights}
        with replaced(strategy, **methods):
            state = super().dump(weights_only, peers)
        if is_customized and self._gathers():
            # A rank reads back only the keys that it saved, so the others list rank 0's weights.
            outline = peers.from_first(
                lambda: {
                    key: Pieces(tuple(each.shape), each.dtype, [])
                    if torch.is_tensor(each)
                    else each
                    for key, each in state["state_dict"].items()
                }
            )
            state["state_dict"] = state["state_dict"] if peers.is_first else outline
        return state

    def read(self, run: Run, checkpoint: Checkpoint) -> dict[str, Any]:
        from .fsdp_state import Loading

        trainer = self._trainer
        optimizers = trainer.optimizers if trainer.state.fn == "fit" else []
        own, load_weights = self._load_weights()

        def plan(root: Stored, reader: Reader) -> Callable[[], Any]:
            nodes = {node.name: node for node in root.children if node.name != RECIPE}
            _check_kind(checkpoint, nodes)
            loading = Loading(reader, checkpoint)
            weights = loading.weights(nodes.pop("state_dict"), own)
            saved = nodes.pop("optimizer_states").children if "optimizer_states" in nodes else ()
            if optimizers and len(saved) != len(optimizers):
                raise Mismatch(
                    f"{checkpoint} has the state of {len(saved)} optimizers, and the model has "
                    f"{len(optimizers)}"
                )
            states = [
                loading.optimizer(node, trainer.strategy.model, optimizer)
                for node, optimizer in zip(saved, optimizers, strict=False)
            ]
            rest = {key: reader.value(node) for key, node in nodes.items()}
            return lambda: (
                weights(),
                [state() for state in states],
                {key: resolve(value) for key, value in rest.items()},
            )

        weights, states, rest = read_together(run, checkpoint, plan)
        load_weights(weights, trainer.lightning_module.strict_loading)
        for optimizer, state in zip(optimizers, states, strict=True):
            optimizer.load_state_dict(state)
        return dict(rest)


_STRATEGIES = "FSDPStrategy", "ModelParallelStrategy"


class _ModelParallel(_Sharded):
    def _gathers(self) -> bool:
        return not self._trainer.strategy._save_distributed_checkpoint

    def _weights(self) -> dict[str, Any]:
        from torch.distributed.checkpoint.state_dict import get_model_state_dict

        return get_model_state_dict(self._trainer.strategy.model)

    def _load_weights(self) -> tuple[dict[str, Any], Callable[[dict[str, Any], bool], object]]:
        from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

        def load(state: dict[str, Any], strict: bool) -> None:
            options = StateDictOptions(strict=strict)
            set_model_state_dict(self._trainer.strategy.model, state, options=options)

        return self._weights(), load


class _Fsdp(_Sharded):
    def __init__(self, trainer: Any) -> None:
        from .fsdp_state import check_torch

        super().__init__(trainer)
        check_torch()

    def _gathers(self) -> bool:
        return bool(self._trainer.strategy._state_dict_type == "full")

    def _in_shards(self) -> contextlib.AbstractContextManager[Any]:
        from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType

        model = self._trainer.strategy.model
        return FullyShardedDataParallel.state_dict_type(model, StateDictType.SHARDED_STATE_DICT)

    def _resharded(self) -> dict[str, Any]:
        with self._in_shards():
            return cast(dict[str, Any], self._trainer.strategy.model.state_dict())

    def _weights(self) -> dict[str, Any]:
        from .fsdp_state import flat_weights

        return flat_weights(self._trainer.strategy.model) or self._resharded()

    def _load_weights(self) -> tuple[dict[str, Any], Callable[[dict[str, Any], bool], object]]:
        from .fsdp_state import flat_weights, load_flat_weights

        def load(state: dict[str, Any], strict: bool) -> None:
            with self._in_shards():
                model.load_state_dict(state, strict)

        # This also makes FSDP drop gathered weights, which it would use in the place of new ones.
        model, resharded = self._trainer.strategy.model, self._resharded()
        flat = flat_weights(model)
        return (flat, functools.partial(load_flat_weights, model)) if flat else (resharded, load)


class _DeepSpeed(Replicated):
    """The checkpoint is the engine's folder, with Lightning's state as the client state."""

    is_sharded = True

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        require_supported("deepspeed")
        self._loads_full_weights = trainer.strategy.load_full_weights

    def prepare(self) -> None:
        deepspeed_engine.check(self._trainer.strategy.deepspeed_engine)
        self._trainer.strategy.load_full_weights = self._loads_full_weights

    def tree(self, file_name: str, state: dict[str, Any]) -> dict[str, Any]:
        strategy = self._trainer.strategy
        rest = {k: v for k, v in state.items() if k not in ("state_dict", "optimizer_states")}
        frozen = getattr(strategy, "exclude_frozen_parameters", False)
        engine = strategy.deepspeed_engine
        return deepspeed_engine.capture(engine, _DEEPSPEED_TAG, rest, frozen).tree

    def read(self, run: Run, checkpoint: Checkpoint) -> dict[str, Any]:
        trainer = self._trainer
        trainer.strategy.load_full_weights = False  # that setting is about single files
        return deepspeed_engine.load(
            trainer.strategy.deepspeed_engine,
            run,
            checkpoint,
            _DEEPSPEED_TAG,
            load_optimizer_states=trainer.state.fn == "fit",
            load_lr_scheduler_states=False,
            load_module_strict=trainer.lightning_module.strict_loading,
        )
