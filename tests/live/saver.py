"""Saves without a pause until the file `enough` exists, and says what it has been promised."""

import itertools
import os

import ckptd
import numpy as np

run = ckptd.Run("run", keep_last=2)
state = {"w": np.random.default_rng().integers(2**62, size=4 << 20), "step": 0}
for step in itertools.count(run.resume(state)):
    state["w"] += 1
    state["step"] = step
    run.save(step, state)
    print("saved", step, flush=True)
    if step % 4 == 0:
        run.wait()
        print("waited", step, flush=True)
    if os.path.exists("enough"):
        break
run.wait()
assert (run.load()["w"] == state["w"]).all()
