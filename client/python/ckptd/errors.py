"""What the package raises and warns."""

from collections.abc import Mapping, Sequence


class Error(Exception):
    """The base of every failure."""


class NotFound(Error):
    """No such run, checkpoint or key."""


class Unsupported(Error):
    """A value that cannot be saved or restored."""


class StoreFull(Error):
    """The disk, the store's size or the user's quota is used up."""


class Damaged(Error):
    """Stored data is damaged, or the checkpoint to resume from has diverged."""


class Busy(Error):
    """Another process writes the run, or the checkpoint is in use."""


class Timeout(Error, TimeoutError):
    """The time given ran out."""


class Invalid(Error, ValueError):
    """A bad argument."""


class Denied(Error):
    """The daemon, or a remote, does not allow this user to do that."""


class Conflict(Error):
    """The run has another history or belongs to another project, or a file is in the way."""


class PartMissing(Error):
    """A rank's part of a checkpoint is lost, or is on a node where it cannot be reached."""


class Unreachable(Error):
    """A remote does not answer, keeps failing, or does not exist."""


class _Differences(Exception):
    """How a checkpoint differs from the caller's state, as dotted keys."""

    def __init__(
        self,
        message: str,
        missing: Sequence[str] = (),
        unused: Sequence[str] = (),
        changed: Sequence[str] = (),
        rename: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.missing = list(missing)  # in the state, not in the checkpoint
        self.unused = list(unused)  # in the checkpoint, not in the state
        self.changed = list(changed)  # of another shape, dtype or kind
        self.rename = dict(rename or {})  # a `rename=` that would help


class Mismatch(_Differences, Error):
    """The checkpoint does not fit the state, which was left untouched."""


class Skipped(_Differences, UserWarning):
    """What a load with `strict=False` passed over."""
