"""Save and resume training through ckptd. No framework is imported until its objects are met."""

from ._tree.classes import Record, register
from .errors import (
    Busy,
    Conflict,
    Damaged,
    Denied,
    Error,
    Invalid,
    Mismatch,
    NotFound,
    PartMissing,
    Skipped,
    StoreFull,
    Timeout,
    Unreachable,
    Unsupported,
)
from .info import Checkpoint
from .inspection import diff, doctor, du, runs
from .preemption import Preemption
from .rng import RNG
from .run import Run, Save
from .source import Source
from .source import open as open  # not in __all__, where it would hide the built-in

__version__ = "0.2.0"

__all__ = [
    "RNG",
    "Busy",
    "Checkpoint",
    "Conflict",
    "Damaged",
    "Denied",
    "Error",
    "Invalid",
    "Mismatch",
    "NotFound",
    "PartMissing",
    "Preemption",
    "Record",
    "Run",
    "Save",
    "Skipped",
    "Source",
    "StoreFull",
    "Timeout",
    "Unreachable",
    "Unsupported",
    "diff",
    "doctor",
    "du",
    "register",
    "runs",
]
