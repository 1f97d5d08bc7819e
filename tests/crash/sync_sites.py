"""Where a program's source asks for a sync, and which of those places a traced sync came from."""

import functools
import re
import subprocess
from typing import NamedTuple

from harness import BUILD, ROOT

FUNCTION = re.compile(r"^\w[^\n(;=]*?(\w+)\([^;{]*\)\n\{\n(.*?)^\}", re.M | re.S)
CLIENT_DRAFT = re.compile(r".*\.tmp|#\d+|\.ckpt-partial-.*")


class Program(NamedTuple):
    name: str
    folder: str
    layers: tuple  # the functions that only pass a sync on


DAEMON = Program("ckptd", "daemon", ("fs_sync", "store_sync"))
REMOTE_LAYERS = ("folder_sync", "folder_settle", "remote_settle", "attempt_settle")
CLIENT = Program("ckpt", "client", ("fsync", *REMOTE_LAYERS, "entries_sync", "folder_sync_parent"))


@functools.cache
def bodies(program):
    """Each function's name and text."""
    sources = sorted((ROOT / program.folder).rglob("*.c"))
    return [found for source in sources for found in FUNCTION.findall(source.read_text())]


@functools.cache
def syncing_functions(program):
    """A name for each call."""
    call = re.compile(rf"\b(?:{'|'.join(program.layers)})\(")
    calls = [name for name, body in bodies(program) for _ in call.findall(body)]
    return sorted(name for name in calls if name not in program.layers)


@functools.cache
def functions_at(program, address):
    """The innermost first, of those that are inlined there."""
    command = ["addr2line", "--functions", "--inlines", "--exe", BUILD / program.name]
    lines = subprocess.check_output([*command, hex(address - 1)], text=True).splitlines()
    return [name.split(".")[0] for name in lines[::2]]


@functools.cache
def origin(program, callers):
    """The function that asked for a sync, and the return address in it."""
    frames = ((name, address) for address in callers for name in functions_at(program, address))
    name, address = next(frame for frame in frames if frame[0] not in program.layers)
    if name not in syncing_functions(program):
        # A function that ends in its sync has left no frame.
        text = "".join(body for caller, body in bodies(program) if caller == name)
        [name] = {callee for callee in syncing_functions(program) if f"{callee}(" in text}
    return name, address


def site_of(program, sync, later):
    """As "FUNCTION: WHAT". A draft goes by the folder that it ends up in."""
    path = sync.path
    if "/drafts/" in path:
        targets = (event.target for event in later if event.kind == "rename" and event.path == path)
        path = next(targets, path).rsplit("/", 1)[0]
    folder, _, what = path.rpartition("/")
    if CLIENT_DRAFT.fullmatch(what):
        what = f"a file in {folder.rpartition('/')[2]}"
    return f"{'SQLite' if sync.by_sqlite else origin(program, sync.callers)[0]}: {what}"
