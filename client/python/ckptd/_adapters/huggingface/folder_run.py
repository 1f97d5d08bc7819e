"""A run whose checkpoints stand for a framework's folders: what the Trainer and Accelerate share.

The first rank makes every choice, and has every file that is not sharded. Unless the state is
sharded it is also the only rank that talks to a daemon. The ranks need no filesystem in common."""

import contextlib
import copy
import dataclasses
import json
import os
import shutil
import tempfile
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ..._native.library import GetOptions, OpenOptions, c_path, library
from ..._native.options import texts
from ..._ranks.group import ALONE, Deadline
from ..._tree.keys import literal
from ..._tree.stored import Opened
from ...errors import NotFound, PartMissing
from ...info import Checkpoint
from ...run import Run
from ..base import as_group, check_project, resuming
from ..capture import Capture
from ..files import RECIPES
from ..fork import run_named
from ..keeper import Keeper, Rule
from ..peers import Peers

_SHARDED = "sharded"  # in a checkpoint's metadata: {"by": the engine, "names": Capture.sharded}


def sharded_in(checkpoint: Checkpoint, engine: str | None) -> list[str]:
    """The files and folders of which each rank of this engine reads its own part from the run."""
    given = json.loads(checkpoint.meta.get(_SHARDED, "{}"))
    return list(given["names"]) if engine and given.get("by") == engine else []


class FolderRun:
    """Methods are collective unless they say that they are for the first rank."""

    def __init__(self, run: Run, tag: str, is_sharded: bool, engine: str | None) -> None:
        """`engine` is "fsdp2" or "deepspeed", if sharded.py serves this job."""
        self.run, self.engine, self.peers, self.keeper = run, engine, Peers(), Keeper(run, tag)
        self.group = self.peers.group if is_sharded else None
        self.capture: Capture | None = None  # of the save that is under way
        self.direct: dict[Path, Checkpoint] = {}  # the folders in which sharded files are empty
        self._tidy = threading.Event()  # set once the latest save is complete
        self._tidy.set()
        self._listed: list[Checkpoint] = []
        self._leaders: list[int] = []  # the first rank of each store but the first rank's
        self._aside: Peers | None = None
        self._server: threading.Thread | None = None
        self._fetching = threading.Lock()
        # The Trainer uploads to the Hub all in output_dir that does not start with an underscore.
        self._prefix = f"_ckptd-{zlib.crc32(run.name.encode()):08x}-"

    def sweep(self, room: Path) -> None:
        """Removes the scratch folders that a killed job of this run has left in `room`."""
        for path in room.glob(f"{self._prefix}*"):
            shutil.rmtree(path, ignore_errors=True)
        self.peers.remove_copy(room)
        self.peers.barrier()

    def of(self, name: str) -> "FolderRun":
        """For the first rank to `describe` and `fetch` the checkpoints of the run `name`."""
        other = copy.copy(self)
        other.run = run_named(self.run, name)
        return other

    def together(self) -> contextlib.AbstractContextManager[None]:
        return as_group(self.run, self.group)

    def look(self) -> None:
        """Lists the run, for `listed`. Raises Conflict if it is another project's."""
        if self.group:
            with self.together():
                self._listed = self.keeper.listing.together(to_train=True)

        def on_first() -> None:
            if not self.group:
                self._listed = self.keeper.listing.refresh(to_train=True)
            if self._listed:
                check_project(self.run, self._listed[-1])

        self.peers.from_first(on_first)

    def listed(self, anew: bool = False) -> list[Checkpoint]:
        """For the first rank. Of other nodes it knows only what `look` has found."""
        if anew:
            elsewhere = {each.id: each for each in self._listed if self._leaders}
            now = elsewhere | {each.id: each for each in self.keeper.listing.refresh()}
            self._listed = list(now.values())
        return self._listed

    def describe(self, which: str) -> Checkpoint:
        """For the first rank."""
        with self._open(which, OpenOptions(partial=True)) as opened:
            return opened.info

    @contextlib.contextmanager
    def resuming(self, source: Checkpoint | str | None, optimizers: list[Any]) -> Iterator[None]:
        """As base.resuming, on every rank."""
        if source and not self.peers.is_first:
            self.run._site.lineage.resumed(source if isinstance(source, Checkpoint) else None)
        with resuming(self.run, source if self.peers.is_first else None, optimizers):
            yield

    @contextlib.contextmanager
    def captured(self, name: str, write: Callable[[Path], object], room: Any) -> Iterator[Capture]:
        """Has `write` fill a scratch folder `name`, in `room` or else among the temporary files."""
        if room is not None:
            Path(room).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=self._prefix, dir=room) as scratch:
            (folder := Path(scratch, name).absolute()).mkdir()
            self.capture = capture = Capture(folder)
            try:
                capture.run(lambda: write(folder))
            finally:
                self.capture = None
            yield capture

    def save(self, step: int, capture: Capture, rule: Rule, **details: Any) -> int:
        """Gives the checkpoint's id after one copy. `details` are those of `Run.save`."""
        files, peers = capture.files, self.peers
        if peers.count > 1:
            has = peers.from_first(lambda: set(files))
            loose = [
                name for name in files if not peers.is_first and not self._stays(name, capture)
            ]
            given = {name: files.pop(name) for name in loose}
            for each in peers.to_first({name: given[name] for name in given.keys() - has}):
                files.update(each)
        if capture.sharded:
            sharded = json.dumps({"by": self.engine, "names": sorted(capture.sharded)})
            details["meta"] = {**details["meta"], _SHARDED: sharded}

        def store() -> int:
            self.run._seat.gather("save", self.keeper.report, Deadline(None))
            save = self.run.save(step, files.tree, **details)
            self._tidy = self.keeper.follow(save, rule)
            return save.id

        if not self.group:
            return peers.from_first(store)
        with self.together():
            return store()

    def _stays(self, name: str, capture: Capture) -> bool:
        """Whether a rank saves this file in its own part. A framework that sharded.py does not
        serve keeps each rank's large files in subfolders."""
        top, slash, _ = name.partition("/")
        is_part = top + slash in capture.sharded if capture.sharded else slash
        return bool(self.group and is_part)

    def put(self, store: Callable[[], int], rule: Rule) -> int:
        """The first rank calls `store`, which puts a real folder and gives the checkpoint's id."""

        def on_first() -> Checkpoint:
            self.keeper.settle()
            id = store()
            self._tidy = self.keeper.follow(id, rule)
            return self.describe(f"id:{id}")

        checkpoint = self.peers.from_first(on_first)
        if self.group and not self.peers.is_first:
            self.run._site.lineage.resumed(checkpoint)
        return checkpoint.id

    def wait(self) -> None:
        with self.together():
            self.keeper.wait()

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        """Within it, the first rank can `fetch` a checkpoint whose parts are on several nodes. A
        thread of each other rank waits to be asked for them."""
        if self.group and not self._aside:
            site = self.run._site
            daemons = self.peers.gather(site.propose(site.connect(), Deadline(None))["daemon"])
            self._leaders = sorted(set(map(daemons.index, daemons)) - {0})
            self._aside = Peers(aside=True) if self._leaders else None
        if not (aside := self._aside):
            yield
        elif aside.is_first:
            try:
                yield
            finally:
                with self._fetching, contextlib.suppress(RuntimeError):  # the others may be dead
                    aside.from_first(lambda: None)
        else:
            if self._server:  # of an earlier call that failed
                self._server.join()
            self._server = threading.Thread(target=self._serve, args=[aside], daemon=True)
            self._server.start()
            yield
            self._server.join()

    def _serve(self, aside: Peers) -> None:
        order: Any
        while order := aside.from_first(lambda: None):
            with contextlib.suppress(Exception):  # the first rank has been told, and reports it
                self._gather_parts(aside, *order)

    def _gather_parts(self, aside: Peers, name: str, which: str, remote: Path) -> None:
        """Each store's parts go to a folder that serves as a remote, and from there to the first
        rank's `remote`."""

        def push() -> None:
            if aside.rank in self._leaders:
                with contextlib.suppress(NotFound):
                    arguments = name.encode(), which.encode(), c_path(remote), None
                    self.run._site.connect().call(library().push_parts, *arguments)

        if not aside.is_first:
            remote = remote.with_name(f"{remote.name}-{aside.rank}")
            remote.mkdir(parents=True, exist_ok=True)
        try:
            (aside.group or ALONE).gather("get", push, Deadline(None))
            aside.collect(remote, self._leaders)
        finally:
            if not aside.is_first:
                shutil.rmtree(remote)

    @contextlib.contextmanager
    def fetch(self, id: int, room: Path, direct: Sequence[str] = ()) -> Iterator[Path]:
        """For the first rank, on any thread. Gives a checkpoint's folder, made under a scratch name
        in `room`. The files and folders that `direct` names are left empty."""
        self._tidy.wait()
        room.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=self._prefix, dir=room) as scratch:
            folder = Path(scratch, "checkpoint")
            with self._fetching:
                self._get_from_all(f"id:{id}", folder, direct)
            for name in direct:
                # A folder gets an empty file, since only files are copied to other ranks.
                stand_in = folder / (f"{name}in-the-run" if name.endswith("/") else name)
                stand_in.parent.mkdir(exist_ok=True)
                stand_in.touch()
            yield folder

    def _get_from_all(self, which: str, folder: Path, direct: Sequence[str]) -> None:
        try:
            self._get(which, OpenOptions(partial=bool(direct)), folder, direct)
        except PartMissing:
            if not self._aside:
                raise
            order = self.run.name, which, Path(f"{folder.parent}-parts")
            try:
                self._gather_parts(self._aside, *self._aside.from_first(lambda: order))
                self._get(which, OpenOptions(remote=c_path(order[-1])), folder, direct)
            finally:
                shutil.rmtree(order[-1], ignore_errors=True)

    def _get(self, which: str, options: OpenOptions, folder: Path, direct: Sequence[str]) -> None:
        with self._open(which, options) as opened:
            names = []
            if direct:
                if 0 not in opened.info.parts and options.partial:
                    return self._get(which, OpenOptions(), folder, direct)
                tops = {name.rstrip("/") for name in direct} | {RECIPES}
                files = (file.name for file in opened.root().children)
                names = [literal(name) for name in files if name.partition("/")[0] not in tops]
            only = texts(names, "a file's name")
            opened.write_files(c_path(folder), GetOptions(only=only, only_count=len(names)))

    def _open(self, which: str, options: OpenOptions) -> Opened:
        return dataclasses.replace(self.run._finder, seat=ALONE)._open(which, None, options)

    @contextlib.contextmanager
    def shared(self, path: str, checkpoint: Checkpoint, room: Path) -> Iterator[str]:
        """Gives every rank a path to the folder of `checkpoint`, which the first has at `path`."""
        own = self.peers.spread(self.peers.from_first(lambda: os.path.relpath(path, room)), room)
        if sharded_in(checkpoint, self.engine):
            self.direct[own] = checkpoint
        try:
            yield str(own)
        finally:
            self.direct.pop(own, None)
            self.peers.remove_copy(room)
