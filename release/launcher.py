#!python
"""Installed as both `ckpt` and `ckptd`. The real programs lie in the package, where they find the
wheel's libraries by a relative path that no installer's layout can change."""

import os
import signal
import sys
from importlib.util import find_spec

package = find_spec("ckptd")
if not package or not package.origin:
    sys.exit(f"{sys.argv[0]}: {sys.executable} cannot find the package ckptd; install it again")
program = os.path.join(os.path.dirname(package.origin), "_native", "PROGRAM")

# Python ignores these two, and the program would inherit that.
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
os.execv(program, sys.argv)
