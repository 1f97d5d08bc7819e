"""What a mirror adds to the stall. Two runs take turns for two minutes, so that noise falls on
both. Only the first save of a turn changes the whole state, which leaves time for more saves."""

import gc
import itertools
import random
import time
from collections import defaultdict
from statistics import median, quantiles

import ckptd
from measure import check, timed
from workloads import change, check_exact, pretrain_state, state_bytes

SECONDS = 120
SAVES_IN_A_TURN = 8
PLAIN, RESTING, PUSHING = "no mirror", "mirror, at rest", "mirror, while it pushes"


def turn(run, state, steps, rows):
    """With a mirror, the first save starts a push, and the others meet it at random points."""
    change(state.values())
    saved = run.save(next(steps), state)
    for step in itertools.islice(steps, SAVES_IN_A_TURN):
        run.checkpoints()  # waits for the disk, and not for the mirror
        change(itertools.islice(state.values(), 1))
        gc.collect()
        time.sleep(random.uniform(0.02, 0.1))
        row = PLAIN if not run.mirror else RESTING if saved.done() else PUSHING
        seconds, saved = timed(run.save, step, state)
        rows[row].append(seconds)
    run.wait()


def interval(samples, baseline):
    """Of 95%, for the ratio of the medians, by resampling."""

    def draw(values):
        return median(random.choices(values, k=len(values)))

    cuts = quantiles([draw(samples) / draw(baseline) for _ in range(2000)], n=40)
    return f"{cuts[0]:.2f} to {cuts[-1]:.2f}"


def stall(bench):
    state, steps = pretrain_state(bench), itertools.count()
    places = {"plain": "", "mirrored": bench.daemon.path.with_name("mirror")}
    places["mirrored"].mkdir()
    runs = [ckptd.Run(name, mirror=place, keep_last=1) for name, place in places.items()]
    for run in runs:
        run.warm(state)
        run.save(next(steps), state).wait()

    rows, turns = defaultdict(list, {PLAIN: []}), bench.repeats(1000)
    end = time.monotonic() + (float("inf") if bench.options.repeats else SECONDS)
    while turns and time.monotonic() < end:
        turns -= 1
        for run in runs:
            turn(run, state, steps, rows)
    check(bench.quick or PUSHING in rows, "no save met a push")

    for run in runs:
        run.close()
    bench.daemon.ckpt("rm", "--run", "mirrored")
    check_exact(runs[1].load(), state, "the mirror")
    medians = bench.table(f"Trainer blocked, {state_bytes(state) / 1e6:.0f} MB", "s", rows)
    for row in [row for row in rows if row != PLAIN]:
        counts = f"{len(rows[row])} saves against {len(rows[PLAIN])}"
        print(f"  {row}: {counts}; the ratio is {interval(rows[row], rows[PLAIN])}, at 95%")
        ratio = medians[row] / medians[PLAIN]
        bench.target(f"stall over that with no mirror: {row}", ratio, at_most=1.1)
