"""The listing and the retention of an Orbax manager in a job of several processes.

Orbax lets one process list steps or wait by itself, as when it is on its way out with an exception.
So only `survey` is collective here. The processes complete each save on a background thread."""

import contextlib
import json
import time
from collections.abc import Collection

from .._ranks.group import Deadline
from ..errors import NotFound, PartMissing
from ..info import Checkpoint
from ..run import Run, Save
from .keeper import Keeper
from .listing import Listing

# How long a node whose parts are on the mirror waits for those of the other nodes.
_PATIENCE_S = 1800
_PAUSE_MAX_S = 5.0


class SharedListing(Listing):
    """What this process sees, corrected by what all of them saw at the last `survey`."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.has_remains = False  # there are checkpoints somewhere, if only unfinished ones
        self.elsewhere: list[Checkpoint] = []  # only other nodes' stores have them
        self._lost: set[str] = set()  # UUIDs: a part went with its node before it was copied

    def survey(self) -> None:
        """Collective. Judges the stores and the mirror as `Run.resume` does."""
        with self._run._finder.search(self._run._seat, None) as search:
            try:
                search.choose(lambda: "latest", None)
            except PartMissing:
                if not self._run._site.lineage.restarting:
                    raise
            except NotFound:
                pass
        self.has_remains, self.elsewhere = bool(search.checkpoints), []
        entries = [(each, json.loads(each.json)) for each in search.checkpoints if each.complete]
        uncopied = [(each, entry["lacking"]) for each, entry in entries if not entry.get("remote")]
        self._lost = {each.uuid for each, lacking in uncopied if lacking}
        seen = self._lost | {each.uuid for each in self.refresh()}
        self.elsewhere = [each for each, _ in uncopied if each.uuid not in seen]

    def forget(self, step: int) -> None:
        self.elsewhere = [each for each in self.elsewhere if each.step != step]

    def refresh(self, to_train: bool = False) -> list[Checkpoint]:
        with contextlib.suppress(NotFound):  # only all the stores together tell what is unfinished
            super().refresh(to_train)
        return self.known()

    def known(self) -> list[Checkpoint]:
        own = [each for each in super().known() if each.uuid not in self._lost]
        uuids = {each.uuid for each in own}
        others = [each for each in self.elsewhere if each.uuid not in uuids]
        return sorted(own + others, key=lambda each: each.id) if others else own


class SharedKeeper(Keeper):
    """Every process carries out the verdict, so that each then lists the same steps."""

    listing: SharedListing

    def __init__(self, run: Run, tag: str) -> None:
        super().__init__(run, tag)
        self.listing = SharedListing(run)

    @property
    def _tidies(self) -> bool:
        return True

    def start(self, saved: int | Save, keep: Collection[int], drop: Collection[int]) -> None:
        self.listing.elsewhere = []
        super().start(saved, keep, drop)

    def wait(self) -> None:
        group, self.run._group = self.run._group, None  # so that the run waits for this node alone
        try:
            super().wait()
        finally:
            self.run._group = group
        deadline, pause = Deadline(_PATIENCE_S), 0.05
        while self.run._client:
            try:
                return self.run._client.wait_for_mirror(None, whole=True)
            except PartMissing:
                if not deadline.left:
                    raise
            time.sleep(pause)
            pause = min(2 * pause, _PAUSE_MAX_S)
