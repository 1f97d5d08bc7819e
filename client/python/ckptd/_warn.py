"""Warnings that point at the caller's own line, however deep in the package they arise."""

import inspect
import logging
import warnings

# What must be heard goes here, since it reaches stderr even where warnings are turned off.
log = logging.getLogger("ckptd")


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    frame, level = inspect.currentframe(), 1
    while frame and str(frame.f_globals.get("__package__")).partition(".")[0] == __package__:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
