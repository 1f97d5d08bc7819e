"""libckpt as ckpt.h declares it. The library is loaded at its first use."""

import ctypes
import errno
import functools
import os
import signal
import struct
from ctypes import (
    POINTER,
    c_bool,
    c_char_p,
    c_double,
    c_int,
    c_int64,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
)
from pathlib import Path
from typing import Any

from .. import errors

# enum ckpt_kind
NONE, BOOL, INT, BIGINT, FLOAT, COMPLEX, STRING, BYTES = range(8)
TENSOR, LIST, TUPLE, SET, DICT, OBJECT, CODE, CYCLE = range(8, 16)

# enum ckpt_event
RESUMED, LOADED, FOUND_NOTHING, FOUND_ELSEWHERE = range(4)

LOOK_STORE, LOOK_MIRROR, LOOK_TO_RESUME = 1, 2, 4

NEXT_STEP = -1
TREE_DEPTH_MAX = 256
PER_RANK_NOTE, PER_RANK_TYPE = "per_rank", "ckptd.PerRank"
SONAME = "libckpt.so.0"

# These two cross once for every tensor, and `struct` is several times faster than a Structure.
TENSOR_STRUCT = struct.Struct("NPIIPPPPP?P")
RANGE_STRUCT = struct.Struct("PQ?0P")
NODE_INFO_STRUCT = struct.Struct("NiPPPPPNqddPNPIIPqQ")


class Sized(ctypes.Structure):
    """A struct that starts with its own size."""

    def __init__(self, **fields: Any) -> None:
        super().__init__(size=ctypes.sizeof(self), **fields)


class ClientOptions(Sized):
    _fields_ = [
        ("size", c_size_t),
        ("socket", c_char_p),
        ("store", c_char_p),
        ("daemon_program", c_char_p),
        ("staging_bytes", c_uint64),
        ("copy_threads", c_uint32),
        ("inline_frames", c_bool),
        ("timeout_ms", c_int64),
        ("mirror", c_char_p),
    ]


class Metric(ctypes.Structure):
    _fields_ = [("name", c_char_p), ("value", c_double)]


class Pair(ctypes.Structure):
    _fields_ = [("name", c_char_p), ("value", c_char_p)]


COPIED = ctypes.CFUNCTYPE(c_int64, c_void_p)


class Overlap(ctypes.Structure):
    _fields_ = [
        ("ranges", c_void_p),
        ("range_count", c_size_t),
        ("copied", COPIED),
        ("context", c_void_p),
    ]


class SaveOptions(Sized):
    _fields_ = [
        ("size", c_size_t),
        ("metrics", POINTER(Metric)),
        ("metric_count", c_size_t),
        ("meta", POINTER(Pair)),
        ("meta_count", c_size_t),
        ("versions", POINTER(Pair)),
        ("version_count", c_size_t),
        ("tags", POINTER(c_char_p)),
        ("tag_count", c_size_t),
        ("policy", POINTER(Pair)),
        ("policy_count", c_size_t),
        ("timeout_ms", c_int64),
        ("after_id", c_int64),
        ("rank", c_uint32),
        ("ranks", c_uint32),
        ("id", c_int64),
        ("uuid", c_char_p),
        ("writer", c_char_p),
        ("restart", c_bool),
        ("adopt", c_bool),
        ("lineage", c_void_p),
        ("stores", c_uint64),
        ("overlap", POINTER(Overlap)),
    ]


class LineageOptions(Sized):
    _fields_ = [
        ("size", c_size_t),
        ("script", c_char_p),
        ("program", c_char_p),
        ("by_folder", c_bool),
    ]


class Proposal(Sized):
    _fields_ = [
        ("size", c_size_t),
        ("id", c_int64),
        ("daemon", c_uint64),
        ("uuid", ctypes.c_char * 40),
        ("writer", ctypes.c_char * 40),
        ("store", c_uint64),
    ]


class MirrorOptions(Sized):
    _fields_ = [("size", c_size_t), ("id", c_int64), ("whole", c_bool), ("only_changes", c_bool)]


class ChooseOptions(Sized):
    _fields_ = [
        ("size", c_size_t),
        ("which", c_char_p),
        ("keep_best", c_char_p),
        ("resuming", c_bool),
        ("rank", c_uint32),
        ("stores", c_uint64),
        ("spoilt", POINTER(c_char_p)),
        ("spoilt_count", c_size_t),
    ]


class OpenOptions(Sized):
    _fields_ = [
        ("size", c_size_t),
        ("unthinned", c_bool),
        ("timeout_ms", c_int64),
        ("remote", c_char_p),
        ("remote_only", c_bool),
        ("partial", c_bool),
        ("rank", c_uint32),
        ("ranks", c_uint32),
        ("keep_best", c_char_p),
    ]


class GetOptions(Sized):
    _fields_ = [
        ("size", c_size_t),
        ("only", POINTER(c_char_p)),
        ("only_count", c_size_t),
        ("overwrite", c_bool),
    ]


class Info(ctypes.Structure):
    _fields_ = [
        ("id", c_int64),
        ("step", c_int64),
        ("time", c_double),
        ("complete", c_bool),
        ("healthy", c_bool),
        ("thinned", c_bool),
        ("logical_bytes", c_uint64),
        ("metrics", c_void_p),
        ("metric_count", c_size_t),
        ("tags", c_void_p),
        ("tag_count", c_size_t),
        ("json", c_char_p),
    ]


_P, _TEXT = c_void_p, c_char_p

# The result, then the arguments. These never wait, so they keep the GIL: giving it up for every
# node would cost more than the call, and far more beside a busy thread.
_QUICK: dict[str, tuple[Any, ...]] = {
    "last_error": (_TEXT,),
    "set_interrupt": (c_bool, _P),
    "check_policy": (c_int, _P, c_size_t),
    "client_check_policy": (c_int, _P),
    "lineage_new": (c_int, _TEXT, _P, _P),
    "lineage_free": (None, _P),
    "lineage_note": (c_int, _P, c_int, _TEXT),
    "saved_by_this_job": (c_bool, _TEXT),
    "mirror_notice": (c_int, _P),
    "state_new": (_P,),
    "state_free": (None, _P),
    "new_node": (_P, _P, c_int, _TEXT),
    "new_int": (_P, _P, c_int, _TEXT, c_int64),
    "new_float": (_P, _P, c_int, _TEXT, c_double, c_double),
    "new_text": (_P, _P, c_int, _TEXT, _TEXT, c_size_t),
    "new_tensor": (_P, _P, _TEXT, _TEXT),
    "new_tie": (_P, _P, _TEXT, _P),
    "add_shard": (None, _P, _P, _TEXT),
    "omit": (None, _P, _P),
    "attach": (None, _P, _P, _P, _P),
    "attach_note": (None, _P, _P, _TEXT, _P),
    "state_set_root": (None, _P, _P),
    "save_id": (c_int64, _P),
    "save_has_nan": (c_bool, _P),
    "list_count": (c_size_t, _P),
    "list_get": (POINTER(Info), _P, c_size_t),
    "list_close": (None, _P),
    "checkpoint_info": (POINTER(Info), _P),
    "describe": (None, _P, _P, _P),
    "check_pattern": (c_int, _TEXT),
    "match_key": (c_int, _P, c_size_t, _TEXT, _P),
    "rename_key": (c_int, _P, c_size_t, _TEXT, _P, _P, _P, c_size_t),
}
_BLOCKING: dict[str, tuple[Any, ...]] = {
    "client_open": (c_int, _P, _P),
    "client_close": (None, _P),
    "client_settle": (c_int, _P, c_int64),
    "mirror_wait": (c_int, _P, _P, c_int64),
    "save_start": (c_int, _P, _TEXT, c_int64, _P, _P, _P),
    "save_wait": (c_int, _P, c_int64),
    "save_free": (None, _P),
    "lineage_check": (c_int, _P, _P),
    "warm": (c_int, _P, _P),
    "warm_ahead": (None, _P, c_uint64),
    "client_finish": (None, _P),
    "put": (c_int, _P, _TEXT, c_int64, _TEXT, _P, _P),
    "propose": (c_int, _P, _TEXT, c_int64, _P),
    "complete": (c_int, _P, _TEXT, c_int64, _TEXT, c_bool, c_int64),
    "digest": (c_int, _P, _P, _P, c_size_t, _P),
    "list_open": (c_int, _P, _TEXT, _P),
    "tag": (c_int, _P, _TEXT, _TEXT, _TEXT),
    "untag": (c_int, _P, _TEXT, _TEXT, _TEXT),
    "annotate": (c_int, _P, _TEXT, _TEXT, POINTER(SaveOptions)),
    "remove": (c_int, _P, _TEXT, _TEXT, c_bool),
    "open": (c_int, _P, _TEXT, _TEXT, _P, _P),
    "close": (None, _P),
    "find": (c_int, _P, _TEXT, _P),
    "read_many": (c_int, _P, _P, _P, c_size_t),
    "check_many": (c_int, _P, _P, _P, c_size_t),
    "get": (c_int, _P, _TEXT, _P),
    "follow_open": (c_int, _P, _TEXT, _P),
    "follow_next": (c_int, _P, c_int64, _P),
    "follow_close": (None, _P),
    "push_parts": (c_int, _P, _TEXT, _TEXT, _TEXT, _P),
    "open_source": (c_int, _P, _TEXT, _P),
    "keys": (c_int, _P, _P),
    "lookup": (c_int, _P, _TEXT, _P, _P),
    "inspect": (c_int, _P, _TEXT, _P, c_size_t, _P),
    "look": (c_int, _P, _TEXT, c_uint32, c_int64, _P),
    "choose": (c_int, _P, _TEXT, _P, c_size_t, _P, _P),
}

_ERRORS: dict[int, type[errors.Error]] = {
    errno.ESRCH: errors.NotFound,
    errno.EINVAL: errors.Invalid,
    errno.ENOTSUP: errors.Unsupported,
    errno.ENOSPC: errors.StoreFull,
    errno.EDQUOT: errors.StoreFull,
    errno.EBADMSG: errors.Damaged,
    errno.EBUSY: errors.Busy,
    errno.ETIMEDOUT: errors.Timeout,
    errno.EPERM: errors.Denied,
    errno.EEXIST: errors.Conflict,
    errno.ENODATA: errors.PartMissing,
    errno.ENXIO: errors.Unreachable,
    errno.EHOSTUNREACH: errors.Unreachable,
}


# Advice that libckpt words for the command line.
_FLAGS = {
    "overwrite it with --force": "overwrite it with overwrite=True",
    "choose with --file": "put a file's name and a dot before it",
    "or use --force": "or use force=True",
}


class _Functions:
    """The library's functions, without their `ckpt_` prefix."""

    def __init__(self, path: str) -> None:
        for loader, table in (ctypes.PyDLL, _QUICK), (ctypes.CDLL, _BLOCKING):
            loaded = loader(path)
            for name, (result, *arguments) in table.items():
                function = getattr(loaded, f"ckpt_{name}")
                function.restype, function.argtypes = result, arguments
                setattr(self, name, function)


@functools.cache
def library() -> Any:
    bundled = Path(__file__).with_name(SONAME)
    path = str(bundled) if bundled.exists() else os.environ.get("CKPT_LIBRARY") or SONAME
    try:
        return _Functions(path)
    except (OSError, AttributeError) as cause:
        raise errors.Error(
            f"cannot load libckpt: {cause}; install the package with pip, "
            "or set CKPT_LIBRARY to the path of libckpt.so"
        ) from None


def check(status: int) -> None:
    """Raises for a status that this thread has just been given."""
    if status < 0:
        message = library().last_error().decode(errors="replace")
        for flag, argument in _FLAGS.items():
            message = message.replace(flag, argument)
        raise _ERRORS.get(-status, errors.Error)(message)


# No Python code runs in this callback, so no signal handler does while libckpt holds a lock.
_CTRL_C_PRESSED = ctypes.CFUNCTYPE(c_bool)(ctypes.pythonapi.PyOS_InterruptOccurred)


def call(function: Any, *arguments: object) -> None:
    """Calls a function that may wait. Ctrl-C ends it, unless the program handles that itself."""
    if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        return check(function(*arguments))
    set_interrupt = library().set_interrupt
    try:
        set_interrupt(_CTRL_C_PRESSED)
        status = function(*arguments)
    finally:
        if set_interrupt(None):
            raise KeyboardInterrupt
    check(status)


def take_text(pointer: c_void_p) -> str:
    """Of memory that libckpt has handed over."""
    text = ctypes.string_at(pointer).decode()
    ctypes.CDLL(None).free(pointer)
    return text


def c_text(text: str, what: str) -> bytes:
    """C would silently cut the text at a NUL."""
    if not isinstance(text, str) or "\0" in text:
        raise errors.Invalid(f"{what} must be a string without NUL, not {text!r}")
    return text.encode(errors="surrogatepass")


def c_path(path: str | os.PathLike[str]) -> bytes:
    encoded = os.fsencode(path)
    if b"\0" in encoded:
        raise errors.Invalid(f"the path {path!r} contains NUL")
    return encoded


def c_array(element: Any, values: list[Any]) -> Any:
    return (element * len(values))(*values)
