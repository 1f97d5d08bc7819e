"""Where the daemon's source asks for a sync, and which of those places a traced sync came from."""

import functools
import re
import subprocess

from harness import BUILD, ROOT

LAYERS = ("fs_sync", "store_sync")
SYNC_CALL = re.compile(rf"\b(?:{'|'.join(LAYERS)})\(")
FUNCTION = re.compile(r"^\w[^\n(;=]*?(\w+)\([^;{]*\)\n\{\n(.*?)^\}", re.M | re.S)


@functools.cache
def bodies():
    """Each function's name and text."""
    sources = sorted((ROOT / "daemon").rglob("*.c"))
    return [found for source in sources for found in FUNCTION.findall(source.read_text())]


@functools.cache
def syncing_functions():
    """A name for each call."""
    calls = [name for name, body in bodies() for _ in SYNC_CALL.findall(body)]
    return sorted(name for name in calls if name not in LAYERS)


@functools.cache
def functions_at(address):
    """The innermost first, of those that are inlined there."""
    command = ["addr2line", "--functions", "--inlines", "--exe", BUILD / "ckptd", hex(address - 1)]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    return [name.split(".")[0] for name in lines[::2]]


@functools.cache
def origin(callers):
    """The function that asked for a sync, and the return address in it."""
    frames = ((name, address) for address in callers for name in functions_at(address))
    name, address = next(frame for frame in frames if frame[0] not in LAYERS)
    if name not in syncing_functions():
        # A function that ends in its sync has left no frame.
        text = "".join(body for caller, body in bodies() if caller == name)
        [name] = {callee for callee in syncing_functions() if f"{callee}(" in text}
    return name, address


def site_of(sync, later):
    """As "FUNCTION: WHAT". A draft goes by the shelf that a later event puts it on."""
    path = sync.path
    if "/drafts/" in path:
        targets = (event.target for event in later if event.kind == "rename" and event.path == path)
        path = next(targets, path).rsplit("/", 1)[0]
    what = path.rsplit("/", 1)[-1]
    return f"{'SQLite' if sync.by_sqlite else origin(sync.callers)[0]}: {what}"
