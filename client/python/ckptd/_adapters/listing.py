"""Lists a run's checkpoints for an adapter, which needs the list at every save.

The training loop must not wait for the mirror. So the mirror is looked at only on request, and
libckpt merges that look with what the store has now. A run without a mirror takes the plain
listing, which does not load libckpt-extra.
"""

import contextlib
import json
from typing import NamedTuple

from .._native.library import LOOK_MIRROR, LOOK_STORE, LOOK_TO_RESUME, ChooseOptions
from .._ranks.group import Deadline
from ..errors import NotFound
from ..info import Checkpoint, parse_checkpoint
from ..run import Run


class _Snapshot(NamedTuple):
    look: str  # at the store and the mirror, as ckpt_look gives it
    mirror_only: list[Checkpoint]


class Listing:
    """Each list has only complete checkpoints, oldest first, and is made once the saves that are
    under way have ended."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._snapshot = _Snapshot("{}", [])  # replaced as a whole, since two threads use it

    @property
    def mirror_only(self) -> list[Checkpoint]:
        """The checkpoints that the store lacked at the last `refresh`, or that had a tag only on
        the mirror. Changing one of them takes a request to the mirror."""
        return self._snapshot.mirror_only

    def refresh(self, to_train: bool = False) -> list[Checkpoint]:
        """What the store and the mirror have now. It raises if the mirror is down, since the
        store alone may be behind, and a job would then start from too early a step."""
        if self._run.mirror:
            look = self._look(LOOK_STORE | LOOK_MIRROR | LOOK_TO_RESUME * to_train)
            listed = self._merge(look)
            tags = {each.uuid: set(each.tags) for each in self.in_store()}
            differing = [each for each in listed if tags.get(each.uuid) != set(each.tags)]
            self._snapshot = _Snapshot(look, _complete(differing))
        else:
            listed = self._run._site.listed_by(self._run._connected())
        if listed and not _complete(listed):
            name = self._run.name
            raise NotFound(f'run "{name}" has only unfinished checkpoints; `ckpt ls` shows them')
        return _complete(listed)

    def together(self, to_train: bool = False) -> list[Checkpoint]:
        """As `refresh`, but collective over the run's group, and of all the ranks' stores. The
        remains of a job that died in its first save count as nothing."""
        if not self._run._group:
            return self.refresh(to_train)
        with self._run._finder.search(self._run._group, None) as search:
            try:  # this also sends the mirror the last parts of a checkpoint, and so completes it
                search.choose(lambda: "latest", None)
            except NotFound:
                if not search.fresh and not _complete(search.checkpoints):
                    raise

            def look_at_mirror() -> None:
                if self._run.mirror and self._run._seat.rank == 0:
                    with contextlib.suppress(NotFound):
                        self.refresh()

            search.gather(look_at_mirror)
            return _complete(search.checkpoints)

    def in_store(self) -> list[Checkpoint]:
        if self._run.mirror:
            return _complete(self._merge(self._look(LOOK_STORE)))
        return _complete(self._run._site.listed_by(self._run._connected()))

    def known(self) -> list[Checkpoint]:
        """What the store has now, and what only the mirror had at the last `refresh`."""
        if not self._run.mirror:
            return self.in_store()
        snapshot, look = self._snapshot, self._look(LOOK_STORE)
        # The snapshot also has checkpoints that were in the store, and have been removed since.
        present = {each.uuid for each in (*self._merge(look), *snapshot.mirror_only)}
        merged = _complete(self._merge(snapshot.look, look))
        return [each for each in merged if each.uuid in present]

    def _look(self, places: int) -> str:
        return self._run._site.look(self._run._connected(), places, Deadline(None))

    def _merge(self, *looks: str) -> list[Checkpoint]:
        """libckpt takes the mirror from the first look, and this client's store from the last."""
        options = ChooseOptions(rank=len(looks) - 1)
        answer = self._run._site.choose(self._run._connected(), list(looks), options)
        return [parse_checkpoint(json.dumps(each).encode()) for each in answer["checkpoints"]]


def _complete(listed: list[Checkpoint]) -> list[Checkpoint]:
    return [each for each in listed if each.complete]
