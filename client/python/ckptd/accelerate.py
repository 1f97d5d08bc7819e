"""Makes an Accelerator's `save_state` and `load_state` use a run.

Accelerate's own saver runs, but what it would write stays in memory, and the run takes that in one
copy. The folder that the program names is made with just a note in it, so a script that lists its
folders to find the newest still does. Accelerate's own loader reads a scratch copy.
"""

import contextlib
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from ._native.versions import import_supported

import_supported("torch", "accelerate")

import accelerate.accelerator
from accelerate import Accelerator

from ._adapters.base import (
    advising,
    as_run,
    check_seams,
    on_line,
    read_healthy,
    replaced,
    to_resume,
)
from ._adapters.fork import has_started, other_run
from ._adapters.huggingface import sharded
from ._adapters.huggingface.folder_run import sharded_in
from ._adapters.keeper import latest_of_each
from .errors import Invalid, Mismatch, NotFound, Unsupported
from .info import Checkpoint
from .run import Run

__all__ = ["attach"]

_TAG = "accelerate"
_NOTE = "in-ckptd.txt"
_FIRST_FILE = "random_states_0.pkl"  # every folder of Accelerate's has it
_WAY_OUT = 'To go back to the newest sound checkpoint, call load_state("healthy").'


def attach(accelerator: Accelerator, run: str | Run) -> Run:
    """Makes `accelerator` save to `run` and load from it. Gives the Run."""
    if not isinstance(accelerator, Accelerator):
        raise Invalid(f"expected an accelerate.Accelerator, not {type(accelerator).__qualname__}")
    if "save_state" in vars(accelerator):
        raise Invalid("this Accelerator is already attached to a run")
    seams = {"save_state": ["output_dir"], "load_state": ["input_dir"], "end_training": []}
    check_seams(Accelerator, "accelerate", seams)
    return _Attachment(accelerator, as_run(run)).run


def _number_in(name: str) -> int:
    found = re.search(r"([0-9]{1,15})$", name)
    return int(found[1]) if found else -1


class _Attachment:
    def __init__(self, accelerator: Any, run: Run) -> None:
        self.run = run
        self._accelerator = accelerator
        self._stored = sharded.folder_run(run, _TAG, accelerator)
        self._peers = self._stored.peers
        if self._peers.count != accelerator.num_processes:
            raise Unsupported(
                f"ckptd.accelerate cannot serve {accelerator.distributed_type}: its ranks are not "
                "torch.distributed's"
            )
        self._step = -1  # of the checkpoint that was last saved or loaded
        self._has_swept = False
        self._own = {
            n: getattr(accelerator, n) for n in ("save_state", "load_state", "end_training")
        }
        vars(accelerator).update({name: getattr(self, name) for name in self._own})

    @property
    def _automatic(self) -> Path | None:
        """Where Accelerate numbers its folders, if it does."""
        project = self._accelerator.project_configuration
        return (
            Path(project.project_dir, "checkpoints")
            if project.automatic_checkpoint_naming
            else None
        )

    @contextlib.contextmanager
    def _patched(self) -> Iterator[None]:
        accelerator, stored = self._accelerator, self._stored
        with contextlib.ExitStack() as stack:
            project = accelerator.project_configuration
            stack.enter_context(replaced(project, automatic_checkpoint_naming=False))
            stack.enter_context(sharded.fsdp_seams(stored, accelerate.accelerator))
            for model in accelerator._models:
                stack.enter_context(sharded.deepspeed_seams(stored, model))
            yield

    def save_state(self, output_dir: Any = None, *args: Any, **kwargs: Any) -> Path:
        accelerator, stored, automatic = self._accelerator, self._stored, self._automatic
        if automatic:
            output_dir = automatic / f"checkpoint_{accelerator.save_iteration}"
        elif output_dir is None:
            raise Invalid(
                "save_state needs a folder's name, unless automatic_checkpoint_naming is on"
            )
        folder = Path(os.path.abspath(output_dir))
        if not self._has_swept:  # only now, since a job that just loads may have a live neighbour
            self._has_swept = True
            for place in folder.parent, Path(accelerator.project_dir or os.curdir):
                stored.sweep(place)
        # Steps must rise, whereas a script may mix names such as step_500, epoch_3 and best.
        step = self._peers.from_first(lambda: max(_number_in(folder.name), self._step + 1))
        limit = accelerator.project_configuration.total_limit if automatic else None

        def write(scratch: Path) -> None:
            with self._patched():
                self._own["save_state"](str(scratch), *args, **kwargs)

        def rule(listed: list[Checkpoint]) -> tuple[Collection[int], Collection[int]]:
            line = on_line(listed)
            ids = latest_of_each(line, "folder")
            kept = ids[-max(1, limit) :] if limit is not None else ids
            return kept if limit is not None else (), {each.id for each in line} - set(kept)

        # What the user's hooks save is really written, and needs a disk with room for it.
        room = folder.parent if accelerator._save_model_state_pre_hook else None
        with stored.captured(folder.name, write, room) as held:
            tags = [] if limit is None else [_TAG]
            stored.save(step, held, rule, meta={"folder": folder}, tags=tags)
        self._step = step
        folder.mkdir(parents=True, exist_ok=True)
        if self._peers.is_first:
            command = f"ckpt get {self.run.name}@{step} FOLDER"
            (folder / _NOTE).write_text(f"This checkpoint is in ckptd. For its files: {command}\n")
            if automatic and limit is not None:
                _remove_notes(automatic, max(1, limit))
        return Path(output_dir)

    def load_state(self, input_dir: Any = None, *args: Any, **kwargs: Any) -> None:
        accelerator, stored = self._accelerator, self._stored
        asked = "latest" if input_dir is None else os.path.expanduser(input_dir)
        near = Path(asked).parent if os.path.isdir(asked) else accelerator.project_dir
        room = Path(near or os.curdir)
        with contextlib.ExitStack() as stack:
            with stored.serving():
                stored.look()
                folder, checkpoint = self._peers.from_first(lambda: self._fetch(asked, room, stack))
            if checkpoint:
                folder = stack.enter_context(stored.shared(folder, checkpoint, room))
            with self._patched(), stored.resuming(checkpoint or folder, accelerator._optimizers):
                self._own["load_state"](folder, *args, **kwargs)
            self._peers.barrier()  # before the scratch copies go
        name = Path(checkpoint.meta.get("folder", "") if checkpoint else folder).name
        self._step = checkpoint.step if checkpoint else _number_in(name)
        self.run.restored = checkpoint
        if self._automatic:
            accelerator.project_configuration.iteration = _number_in(name) + 1

    def _fetch(
        self, asked: str, room: Path, stack: contextlib.ExitStack
    ) -> tuple[str, Checkpoint | None]:
        """On the first rank. Gives the folder to load, and its checkpoint if it is the run's."""
        stored, listed, name = self._stored, self._stored.listed(), self.run.name

        def get(checkpoint: Checkpoint) -> str:
            direct = sharded_in(checkpoint, stored.engine)
            folder = stack.enter_context(
                stored.of(checkpoint.run).fetch(checkpoint.id, room, direct)
            )
            if not (folder / _FIRST_FILE).exists():
                raise Mismatch(f"{checkpoint} is not Accelerate's; use another run's name")
            return str(folder)

        if Path(asked, _FIRST_FILE).exists() and not Path(asked, _NOTE).exists():
            return asked, None
        if other := other_run(self.run, asked):
            if not has_started(self.run, *other, listed):
                checkpoint = stored.of(other[0]).describe(other[1])
                return get(checkpoint), checkpoint
            asked = "latest"
        which = asked.removeprefix(f"{name}@")
        if which in ("latest", "healthy") and not os.path.isdir(asked):
            restarts = self.run._finder.restarts(None)
            if restarts or not listed:
                return self._folder_for_fresh_run(restarts), None
            if which == "healthy":
                checkpoint, folder = read_healthy(lambda: stored.listed(anew=True), get)
                return folder, checkpoint
            checkpoint = to_resume(listed, False, _WAY_OUT)
        else:
            checkpoint = stored.describe(which) if which != asked else self._saved_as(asked, listed)
        with advising(_WAY_OUT):
            return get(checkpoint), checkpoint

    def _folder_for_fresh_run(self, restarts: bool) -> str:
        """The newest folder that Accelerate numbered before the job had a run."""
        found = self._automatic.glob(f"*/{_FIRST_FILE}") if self._automatic and not restarts else ()
        if folders := [path.parent for path in found if not path.with_name(_NOTE).exists()]:
            return str(max(folders, key=lambda folder: _number_in(folder.name)))
        self.run._finder.start_fresh()
        fault = "begins again, as restart=True asks" if restarts else "has no checkpoint"
        raise NotFound(f'there is nothing to load: run "{self.run.name}" {fault}')

    def _saved_as(self, asked: str, listed: list[Checkpoint]) -> Checkpoint:
        """The folder's last name is enough, if it tells, since the job may have moved."""
        path, paths = os.path.abspath(asked), {each.meta.get("folder", "") for each in listed}
        alike = [each for each in paths if Path(each).name == Path(path).name]
        if path not in paths and len(alike) != 1:
            raise NotFound(
                f'{asked} holds no checkpoint, and run "{self.run.name}" has none that was saved '
                f'there; pass "{self.run.name}@STEP", or nothing for the newest'
            )
        found = [e for e in listed if e.meta.get("folder") == (path if path in paths else alike[0])]
        return (on_line(found) or found)[-1]

    def end_training(self, *args: Any, **kwargs: Any) -> None:
        """Accelerate destroys the process group here, so the ranks first finish together."""
        self._stored.wait()
        self._own["end_training"](*args, **kwargs)


def _remove_notes(root: Path, limit: int) -> None:
    """Of all but the newest folders. A folder goes too, unless somebody has added to it."""
    for note in sorted(root.glob(f"*/{_NOTE}"), key=lambda n: _number_in(n.parent.name))[:-limit]:
        note.unlink()
        with contextlib.suppress(OSError):
            note.parent.rmdir()
