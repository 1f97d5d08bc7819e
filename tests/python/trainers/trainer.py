"""Obeys test_mirror_everywhere.py, which describes the commands, through the Python package."""

import os
import signal
import sys

import ckptd


def new_run(store, mirror, *rules):
    os.environ.update(CKPT_STORE=store, CKPT_MIRROR=mirror)
    pairs = zip(rules[::2], rules[1::2], strict=True)
    policy = {name.replace("-", "_"): int(text) if text.isdigit() else text for name, text in pairs}
    return ckptd.Run("run", **policy)


for line in sys.stdin:
    command, *words = line.rstrip("\n").split("\t")
    state = {"step": 0}
    try:
        if command == "open":
            run = new_run(*words)
        elif command == "resume":
            run.resume(state)
        elif command in ("save", "save_and_die"):
            step = int(words[0])
            run.save(step, {"step": step}, metrics={"loss": step})
            if command == "save_and_die":
                os.kill(os.getpid(), signal.SIGKILL)
        else:
            getattr(run, command)(*words)
        print("ok", state["step"], flush=True)
    except ckptd.Error as error:
        print("error", error, flush=True)
