"""What a mirror adds to the stall. The two runs take turns, so that noise falls on both."""

import gc
from collections import defaultdict

import ckptd
from measure import timed
from workloads import change, check_exact, pretrain_state, state_bytes


def stall(bench):
    state, rows = pretrain_state(bench), defaultdict(list)
    mirror = bench.daemon.path.with_name("mirror")
    runs = {"no mirror": "", "mirror": mirror}
    runs = {name: ckptd.Run(name, mirror=place, keep_last=1) for name, place in runs.items()}
    for run in runs.values():
        run.warm(state)

    # The second save of a turn falls while the first is being pushed.
    for step in range(0, 2 * bench.repeats(7), 2):
        for name, run in runs.items():
            for offset, moment in enumerate(["at rest", "straight after a durable save"]):
                change(state.values())
                gc.collect()
                rows[f"{name}, {moment}"].append(timed(run.save, step + offset, state)[0])
                run.checkpoints()  # waits for the disk, and not for the mirror
            run.wait()
            bench.daemon.ckpt("gc")

    for run in runs.values():
        run.close()
    bench.daemon.ckpt("rm", "--run", "mirror")
    check_exact(runs["mirror"].load(), state, "the mirror")
    medians = bench.table(f"Trainer blocked, {state_bytes(state) / 1e6:.0f} MB", "s", rows)
    for moment in "at rest", "straight after a durable save":
        ratio = medians[f"mirror, {moment}"] / medians[f"no mirror, {moment}"]
        bench.target(f"stall with a mirror over that without, {moment}", ratio, at_most=1.1)
