"""What a new user does, on a system that has only Python. check_packages.py runs it there.

Usage: first_day.py WHEEL S3_ADDRESS
"""

import json
import os
import signal
import subprocess
import sys

TRAINER = """
import os, random, signal, sys, ckptd
weights = lambda step: random.Random(step).randbytes(3 << 20)
run = ckptd.Run("first", keep_last=2, mirror=os.environ.get("MIRROR"))
state = {"weights": b""}
start = run.resume(state)
assert start == int(sys.argv[1]) and (start == 0 or state["weights"] == weights(start - 1))
for step in range(start, start + 3):
    run.save(step, {"weights": weights(step)})
if start == 0:
    os.kill(os.getpid(), signal.SIGKILL)
run.wait()
"""


def run(*command, status=0, **env):
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=os.environ | env)
    assert done.returncode == status, (command, done.returncode, done.stdout)
    return done.stdout


wheel, remote = sys.argv[1:]
os.chdir(os.environ["HOME"])
run(sys.executable, "-m", "venv", "venv")
run("venv/bin/python", "-m", "pip", "install", "--no-index", wheel)
with open("train.py", "w") as file:
    file.write(TRAINER)

run("venv/bin/python", "train.py", "0", status=-signal.SIGKILL)
run("venv/bin/python", "train.py", "3")
run("venv/bin/ckpt", "push", "first", f"{remote}/pushed")
run("venv/bin/ckpt", "pull", "first", f"{remote}/pushed", CKPT_STORE="second")
assert "5" in run("venv/bin/ckpt", "sql", "SELECT max(step) FROM checkpoints", CKPT_STORE="second")

# The mirror's copying is done by another process, and a clean node resumes from the copy.
run("venv/bin/python", "train.py", "6", MIRROR=f"{remote}/mirror")
run("venv/bin/python", "train.py", "9", MIRROR=f"{remote}/mirror", CKPT_STORE="third")

# Without standard input, the pipe to a new daemon has the very number that the daemon expects.
run("venv/bin/ckpt", "stop")
listing = subprocess.check_output(
    ["venv/bin/ckpt", "ls", "first", "--json"], preexec_fn=lambda: os.close(0)
)
assert json.loads(listing)[-1]["step"] == 8
assert run("venv/bin/ckptd", "--version").split() == ["ckptd", wheel.split("-")[1]]
print("done as", os.getuid(), "on", os.confstr("CS_GNU_LIBC_VERSION"))
