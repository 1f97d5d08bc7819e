"""What a power cut may leave of a folder, given the calls that changed it.

The model grants only what POSIX does. A sync of a file covers its bytes and size, and not its name.
A sync of a folder covers its own names. Until then each sector of a write, each change of size and
each name may be kept or lost by itself. A rename replaces its target in one step. The writes
before a sync that failed stay in doubt, whatever a later sync says; a folder's names do not.
"""

import dataclasses
import os
import random
from pathlib import Path, PurePosixPath
from typing import NamedTuple

SECTOR, PAGE = 512, 4096
INDEX_PAGES = range(1, 32)  # of a small store


class Event(NamedTuple):
    kind: str
    path: str = ""
    target: str = ""
    time: int = 0
    offset: int = 0
    size: int = 0
    data: bytes = b""
    error: int = 0
    by_sqlite: bool = False
    callers: tuple = ()

    def __str__(self):
        outcome = f" ({os.strerror(self.error)})" if self.error else ""
        return f"{self.kind} {self.path} {self.target}".strip() + outcome


class Entry(NamedTuple):
    """A file or folder of an image, which is a dict of these by path, folders first."""

    data: bytes | None  # None for a folder
    time: int


BLANK = {".": Entry(None, 0)}


@dataclasses.dataclass(frozen=True)
class File:
    data: bytes
    time: int
    changes: tuple = ()  # since then: (event, "pending" | "synced" | "doubtful")

    def after_sync(self, failed):
        outcome = "doubtful" if failed else "synced"
        changes = tuple((e, outcome if state == "pending" else state) for e, state in self.changes)
        file = File(self.data, self.time, changes)
        sound = all(state == "synced" for _, state in changes)
        return File(*file.left_by(KEEP_ALL, "")) if sound else file

    def left_by(self, cut, path):
        if not self.changes:
            return Entry(self.data, self.time)
        data, time = bytearray(self.data), self.time
        fate = cut.of_file(path)
        for event, state in self.changes:
            end = event.offset + event.size
            for start, stop in [(event.offset, end)] if state == "synced" else fate(event):
                time = event.time
                data.extend(bytes(max(0, stop - len(data))))
                if event.kind == "resize":
                    del data[end:]
                else:
                    data[start:stop] = event.data[start - event.offset : stop - event.offset]
        return Entry(bytes(data), time)


@dataclasses.dataclass(frozen=True)
class Folder:
    names: dict  # to inode numbers
    time: int
    changes: tuple = ()  # since then: (name, inode number or None, time)

    def left_by(self, cut, path):
        names, time = dict(self.names), self.time
        for name, inode, when in self.changes:
            if cut.keeps_name(f"{path}/{name}", inode is None):
                names[name], time = inode, when
        return Folder({name: inode for name, inode in names.items() if inode is not None}, time)


def is_index(path):
    return PurePosixPath(path).name.startswith("index.db")


class Cut:
    """Keeps or loses each unsynced change whole, by its path and whether it removes a name."""

    def __init__(self, name, keeps_name):
        self.name, self.keeps_name = name, keeps_name

    def of_file(self, path):
        keeps = self.keeps_name(path, False)
        return lambda event: [(event.offset, event.offset + event.size)] * keeps


class RandomCut:
    """Loses, tears and reorders."""

    def __init__(self, seed):
        self.name, self.chance = f"random {seed}", random.Random(seed)

    def keeps_name(self, path, removal):
        return self.chance.random() < 0.5

    def of_file(self, path):
        share = self.chance.choice([0, 0.5, 0.9, 1])

        def fate(event):
            start, end = event.offset, event.offset + event.size
            if self.chance.random() < share:
                return [(start, end)]
            if event.kind == "resize" or self.chance.random() < 0.5:
                return []
            edges = [start, *range(start - start % SECTOR + SECTOR, end, SECTOR), end]
            sectors = zip(edges, edges[1:], strict=False)
            # The empty piece at the end grows the file, which then has zeros for what is lost.
            return [(end, end), *(sector for sector in sectors if self.chance.random() < 0.5)]

        return fate


class EmptyCut(Cut):
    """Files have their new sizes, and zeros for their new bytes."""

    def of_file(self, path):
        return lambda event: [(event.offset + event.size,) * 2]


class FrontCut:
    """Files have been written back only as far as some page."""

    def __init__(self, pages):
        self.name, self.end = f"only the first {pages} pages of a file are kept", pages * PAGE

    def keeps_name(self, path, removal):
        return True

    def of_file(self, path):
        return lambda event: (
            [(event.offset, event.offset + event.size)]
            * (event.kind == "resize" or event.offset < self.end)
        )


def overtaking_cut(event):
    """If anything had to be durable before this change and is not, this cut shows it."""
    paths = event.path, event.target
    return Cut("only the last call's file and names are kept", lambda path, removal: path in paths)


def seeded_cuts(chance):
    randoms = [RandomCut(chance.getrandbits(32)) for _ in range(2)]
    return [*randoms, FrontCut(chance.choice(INDEX_PAGES))]


KEEP_ALL = Cut("all is kept", lambda path, removal: True)
LOSE_ALL = Cut("all is lost", lambda path, removal: False)
LOSE_LOG = Cut("only SQLite's log is lost", lambda path, removal: not path.endswith("-wal"))
ONLY_REMOVALS = Cut("only removals are kept", lambda path, removal: removal)
KEEP_INDEX = Cut("index.db stays", lambda path, removal: not (removal and path.endswith(".db")))
FIXED_CUTS = [
    LOSE_ALL,
    KEEP_ALL,
    Cut("the index is ahead", lambda path, removal: is_index(path)),
    Cut("the index is behind", lambda path, removal: not is_index(path)),
    LOSE_LOG,
    ONLY_REMOVALS,
    KEEP_INDEX,
    EmptyCut("only names and sizes are kept", lambda path, removal: True),
]


class Disk:
    """Inode 0 is the root. Nodes never change, so a copy is cheap."""

    def __init__(self, image):
        self.nodes, self.inodes = [], {}
        for path, (data, time) in image.items():
            self.inodes[path] = len(self.nodes)
            self.nodes.append(Folder({}, time) if data is None else File(data, time))
            if path != ".":
                folder, name = path.rsplit("/", 1)
                self.nodes[self.inodes[folder]].names[name] = self.inodes[path]

    def copy(self):
        twin = Disk({})
        twin.nodes, twin.inodes = list(self.nodes), dict(self.inodes)
        return twin

    def _add_change(self, path, change):
        node = self.nodes[self.inodes[path]]
        self.nodes[self.inodes[path]] = dataclasses.replace(node, changes=(*node.changes, change))

    def _set_name(self, path, inode, time):
        folder, name = path.rsplit("/", 1)
        self._add_change(folder, (name, inode, time))
        if inode is None:
            del self.inodes[path]
        else:
            self.inodes[path] = inode

    def apply(self, event):
        kind, path, time = event.kind, event.path, event.time
        if kind == "sync":
            node = self.nodes[self.inodes[path]]
            if isinstance(node, File):
                self.nodes[self.inodes[path]] = node.after_sync(event.error)
            elif not event.error:
                self.nodes[self.inodes[path]] = node.left_by(KEEP_ALL, path)
        elif event.data or (kind == "resize" and not event.error):
            self._add_change(path, (event, "pending"))
        elif kind in ("reply", "write") or event.error:
            pass
        elif kind == "nameless":
            self.inodes[path] = len(self.nodes)
            self.nodes.append(File(b"", time))
        elif kind == "link":
            self._set_name(event.target, self.inodes[path], time)
        elif kind in ("create", "mkdir"):
            self.nodes.append(File(b"", time) if kind == "create" else Folder({}, time))
            self._set_name(path, len(self.nodes) - 1, time)
        else:
            if kind == "rename":
                self._set_name(event.target, self.inodes[path], time)
            self._set_name(path, None, time)

    def left_by(self, cut, path=".", inode=0):
        node = self.nodes[inode].left_by(cut, path)
        if isinstance(node, Entry):
            return {path: node}
        image = {path: Entry(None, node.time)}
        for name, child in sorted(node.names.items()):
            image |= self.left_by(cut, f"{path}/{name}", child)
        return image


def write_image(image, root):
    for path, entry in image.items():
        if entry.data is None:
            os.mkdir(os.path.normpath(f"{root}/{path}"))
        else:
            with open(f"{root}/{path}", "wb", buffering=0) as file:
                file.write(entry.data)
    for path, entry in image.items():
        os.utime(f"{root}/{path}", ns=(entry.time, entry.time))


def read_image(root):
    image = {".": Entry(None, os.stat(root).st_mtime_ns)}
    for path in sorted(Path(root).rglob("*")):
        if not path.is_symlink() and not path.is_socket():
            data = None if path.is_dir() else path.read_bytes()
            image[f"./{path.relative_to(root)}"] = Entry(data, path.stat().st_mtime_ns)
    return image
