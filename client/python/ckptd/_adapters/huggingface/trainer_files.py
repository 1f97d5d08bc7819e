"""Spares the Trainer's saver the steps that would cost more than the copy itself."""

import contextlib
import importlib
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from ..._arrays.torch_shards import is_sharded
from ..base import replaced
from ..capture import Capture
from ..files import File, Files, fits_safetensors
from .folder_run import FolderRun
from .sharded import without_gathering


def is_overridden(trainer: Any, *methods: str, by_others_than: tuple[str, ...]) -> bool:
    classes = map(vars, type(trainer).__mro__)
    modules = (each[name].__module__ for each in classes for name in methods if name in each)
    return any(module.partition(".")[0] not in by_others_than for module in modules)


class Shortcuts:
    def __init__(self, trainer: Any, stored: FolderRun) -> None:
        self._trainer, self._stored = trainer, stored
        self._tokenizer: tuple[object, dict[str, File]] = None, {}

    @contextlib.contextmanager
    def taken(self, capture: Capture) -> Iterator[None]:
        trainer = self._trainer
        with contextlib.ExitStack() as stack:
            if (processor := trainer.processing_class) is not None:
                save = self._save_tokenizer(capture, processor, processor.save_pretrained)
                stack.enter_context(replaced(processor, save_pretrained=save))
            if self._stored.engine:
                save = self._save_model(capture, trainer.save_model)
                stack.enter_context(replaced(trainer, save_model=save))
            yield

    def _save_tokenizer(self, capture: Capture, processor: Any, own: Any) -> Callable[..., None]:
        """Writing a large vocabulary takes longer than copying a model, so its files are kept
        until something that training can change has changed."""

        def save(folder: Any, **options: Any) -> None:
            # A processor copies its attributes as it saves, and this function must not be one.
            del vars(processor)["save_pretrained"]
            if options or Path(folder) != capture.folder or not capture.may_hold():
                return own(folder, **options)  # type: ignore[no-any-return]
            tokenizer = getattr(processor, "tokenizer", processor)
            names = "special_tokens_map", "chat_template", "padding_side", "model_max_length"
            facts = [getattr(tokenizer, name, None) for name in names]
            added: dict[str, int] = getattr(tokenizer, "get_added_vocab", dict)()
            if self._tokenizer[0] != (key := (id(processor), repr(facts), added)):
                with tempfile.TemporaryDirectory() as scratch:
                    own(scratch)
                    files = Files()
                    for path in filter(Path.is_file, Path(scratch).rglob("*")):
                        files.add_bytes(str(path.relative_to(scratch)), path.read_bytes())
                self._tokenizer = key, files
            capture.files.update(self._tokenizer[1])

        return save

    def _save_model(self, capture: Capture, own: Any) -> Callable[..., None]:
        """Under FSDP2 the Trainer gathers the weights for `from_pretrained`, and under DeepSpeed it
        clones them. They are in the checkpoint already, so here they just get a second name."""

        def save(folder: Any, _internal_call: bool = False) -> None:
            trainer = self._trainer
            model = trainer.accelerator.unwrap_model(trainer.model)
            model = getattr(model, "_orig_mod", model)
            state = self._live_weights(model) if capture.may_hold() else None
            if state is None:
                return own(folder, _internal_call=_internal_call)  # type: ignore[no-any-return]
            is_peft = hasattr(model, "peft_config")
            if trainer.args.should_save:  # for the configuration and the tokenizer
                trainer._save(folder, state_dict=_without_shards(state) if is_peft else {})
            for name, tensors in (_adapters if is_peft else _untied)(model, state).items():
                capture.files.add_safetensors(name, tensors, {"format": "pt"})
                capture.sharded.add("".join(name.partition("/")[:2]))

        return save

    def _live_weights(self, model: Any) -> dict[str, Any] | None:
        """None where the Trainer must do as it does by itself."""
        trainer, state = self._trainer, None
        is_special = getattr(model, "_hf_peft_config_loaded", False) or (
            getattr(model, "hf_quantizer", None) and not hasattr(model, "peft_config")
        )
        if is_special or is_overridden(
            trainer, "save_model", "_save", by_others_than=("transformers",)
        ):
            return None
        if self._stored.engine == "deepspeed":
            config = trainer.accelerator.deepspeed_config
            if config["zero_optimization"]["stage"] < 3 and not config.get("tensor_parallel"):
                state = model.state_dict()
        elif trainer.accelerator.state.fsdp_plugin.state_dict_type.name == "FULL_STATE_DICT":
            module = importlib.import_module("torch.distributed.checkpoint.state_dict")
            state = module.get_model_state_dict(model)
        return state if state and fits_safetensors(state) else None


def _without_shards(state: dict[str, Any]) -> dict[str, Any]:
    """Has zeros in place of the sharded tensors, which one rank cannot gather by itself."""
    return {
        key: torch.zeros((), dtype=each.dtype).expand(each.shape)
        if is_sharded(type(each))
        else each
        for key, each in state.items()
    }


def _adapters(model: Any, state: dict[str, Any]) -> dict[str, dict[str, Any]]:
    select = importlib.import_module("peft").get_peft_model_state_dict
    with without_gathering():
        return {
            f"{name}/adapter_model.safetensors".removeprefix("default/"): select(model, state, name)
            for name in model.peft_config
        }


def _untied(model: Any, state: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Leaves out what `save_pretrained` does: a tied weight's other names, and the ignored keys."""
    patterns = list(getattr(model, "_tied_weights_keys", None) or ())
    names: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), []).append(name)
    left_out = set(getattr(model, "_keys_to_ignore_on_save", None) or ())
    for tied in (each for each in names.values() if len(each) > 1):
        declared = [name for name in tied if any(re.search(each, name) for each in patterns)]
        left_out.update(declared[: len(tied) - 1])
    return {"model.safetensors": {key: state[key] for key in state if key not in left_out}}
