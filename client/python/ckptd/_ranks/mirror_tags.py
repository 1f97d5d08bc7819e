"""Carries changes of tags to the mirror. They have a thread of their own, so that neither the
trainer waits for the remote, nor a tag for a long push."""

import contextlib
import ctypes
import threading
from collections.abc import Iterator

from .._native.client import timeout_field
from .._native.library import RemoteOptions, c_path, c_text, call, library
from .._native.site import Site
from ..errors import Conflict, Damaged, Error, NotFound
from .group import Deadline
from .worker import Worker

Key = tuple[int, str, str]  # id, UUID if it is known, tag


class MirrorTags:
    def __init__(self, site: Site, address: str) -> None:
        self.worker = Worker(self._submit)
        self._site, self._address = site, address
        self._lock = threading.Lock()  # guards the next two
        self._unsent: dict[Key, bool] = {}  # whether the tag is to be there
        self._pushes: dict[object, tuple[int, dict[Key, bool]]] = {}  # and changes made meanwhile
        self._withheld: dict[int, str] = {}  # by id
        self._sending = threading.Lock()

    def change(self, key: Key, present: bool) -> None:
        """The store has it already."""
        with self._lock:
            self._unsent[key] = present
            for id, changes in self._pushes.values():
                if id == key[0]:
                    changes[key] = present
        self._submit()

    def withhold(self, id: int, tag: str) -> None:
        """The store's copy is about to get it. If a later push takes it along, it is taken off."""
        self._withheld[id] = tag

    @contextlib.contextmanager
    def pushing(self, id: int) -> Iterator[None]:
        """A push commits the tags that it began with, so later changes must be made again."""
        token = object()
        with self._lock:
            self._pushes[token] = id, {}
        try:
            yield
            if tag := self._withheld.get(id):
                self.change((id, "", tag), False)
        finally:
            with self._lock:
                self._unsent |= self._pushes.pop(token)[1]
            self._submit()

    def wait(self, deadline: Deadline) -> None:
        """Raises if a change has failed again. The next call tries once more."""
        self._submit()
        self.worker.wait(deadline, f'the tags of run "{self._site.name}" are in {self._address}')

    def _submit(self) -> None:
        if self._unsent:
            self.worker.submit(lambda: self.send(Deadline(None)))

    def send(self, deadline: Deadline) -> None:
        """On the calling thread."""
        with self._sending:
            with self._lock:
                changes, self._unsent = self._unsent, {}
            try:
                for key, present in list(changes.items()):
                    # With no sound copy there, the push that makes one brings the tags.
                    with contextlib.suppress(NotFound, Conflict, Damaged):
                        self.send_one(key, present, deadline)
                    del changes[key]
                self.worker.failure = None
            finally:
                with self._lock:
                    self._unsent = changes | self._unsent

    def send_one(self, key: Key, present: bool, deadline: Deadline) -> None:
        id, uuid, tag = key
        options = RemoteOptions(timeout_ms=timeout_field(deadline.left), uuid=uuid.encode() or None)
        place = c_path(self._address), self._site.c_name, f"id:{id}".encode()
        function = library().remote_tag if present else library().remote_untag
        try:
            call(function, *place, c_text(tag, "a tag"), ctypes.byref(options))
        except Error as error:
            what = f'the tag "{tag}" of {self._site.name}@id:{id}'
            raise type(error)(f"{what} was not changed in {self._address}: {error}") from None
