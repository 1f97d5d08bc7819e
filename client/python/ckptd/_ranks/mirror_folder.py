"""A mirror's folder that does not exist. That is how a first run begins, and also how a mistyped
name or a share that is not mounted looks, so it is an error wherever something tells them apart,
and is otherwise said aloud: by logging, which reaches stderr even where warnings are turned off."""

import contextlib
import difflib
import logging
import os

from .._native.lineage import is_requeued
from ..errors import Unreachable

log = logging.getLogger("ckptd")


def missing_folder(address: str) -> str | None:
    folder = address.removeprefix("file://").rstrip("/")
    return folder if os.path.isabs(folder) and not os.path.lexists(folder) else None


def meet_missing(folder: str, run: str, training: bool) -> None:
    """A trainer makes the folder at once, so that its next start finds it even if it saves none."""
    hint = _hint(folder)
    if not training:
        log.warning("ckptd: the mirror %s does not exist.%s", folder, hint)
        return
    if is_requeued():
        raise Unreachable(
            f"the mirror {folder} does not exist, though Slurm has requeued this job; mount its "
            f"share, or make the folder if nothing was saved there.{hint}"
        )
    log.warning(
        'ckptd: the mirror %s does not exist, and is made now. If run "%s" should already be '
        "there, stop the job: the path is mistyped, or its share is not mounted.%s",
        *(folder, run, hint),
    )
    with contextlib.suppress(OSError):  # the first push says why
        os.mkdir(folder, 0o700)


def _hint(folder: str) -> str:
    parent, name = os.path.split(folder)
    with contextlib.suppress(OSError):
        for close in difflib.get_close_matches(name, os.listdir(parent), 1, 0.75):
            return f" Did you mean {os.path.join(parent, close)}?"
    return ""
