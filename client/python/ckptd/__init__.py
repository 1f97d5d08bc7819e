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
from .preemption import Preemption
from .rng import RNG
from .run import Run, Save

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
    "StoreFull",
    "Timeout",
    "Unreachable",
    "Unsupported",
    "register",
]
