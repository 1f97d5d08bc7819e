"""Stalls beside one memory copy: with overlap, and after a trainer is killed and restarted."""

import gc
import multiprocessing
import os
import signal
import time
from collections import defaultdict

import ckptd
import torch
from measure import check, timed
from peers import Limit
from workloads import change, check_exact, pretrain_state


def copy_seconds(copier, state):
    return timed(copier.save, 0, state)[0]


def overlap(bench):
    """The step has no gradients, so all its time is the wait. The host is idle before it."""
    state = {key: torch.nn.Parameter(tensor) for key, tensor in pretrain_state(bench).items()}
    optimizer, copier = torch.optim.SGD(state.values()), Limit(bench)
    tensors = {key: parameter.detach() for key, parameter in state.items()}
    runs = {f"overlap={on}": ckptd.Run(str(on), keep_last=1, overlap=on) for on in (False, True)}
    rows = defaultdict(list)
    for step in range(bench.repeats(7) + 1):
        change(tensors.values())
        rows["one copy"].append(copy_seconds(copier, tensors))
        for name, run in runs.items():
            optimizer.step()
            gc.collect()
            seconds = timed(run.save, step, tensors)[0]
            time.sleep(0.3)
            rows[name].append(seconds + timed(optimizer.step)[0])
            run.wait()
    check_exact(ckptd.Run("True").load(), tensors, "ckptd")
    rows = {name: samples[1:] for name, samples in rows.items()}
    blocked = bench.table("Blocked in save and the next step", "s", rows)
    bench.target(
        "with overlap, over a copy", blocked["overlap=True"] / blocked["one copy"], at_most=0.2
    )


def live_once(state, pipe):
    """Resumes into pages of its own, trains for a moment, saves three times and is killed."""
    torch.set_num_threads(1)
    state = {key: torch.ones_like(tensor) for key, tensor in state.items()}
    run = ckptd.Run("bench", keep_last=1)
    resume_s, first = timed(run.resume, state)
    time.sleep(2)
    stalls = []
    for step in range(first, first + 3):
        stalls.append(timed(run.save, step, state)[0])
        run.wait()
    pipe.send((resume_s, stalls[0], stalls[2]))
    os.kill(os.getpid(), signal.SIGKILL)


def restart(bench):
    state, copier, rows = pretrain_state(bench), Limit(bench), defaultdict(list)
    with ckptd.Run("bench", keep_last=1) as run:
        run.save(0, state)
    for repeat in range(bench.repeats(5) + 1):
        ours, theirs = multiprocessing.Pipe()
        trainer = multiprocessing.get_context("fork").Process(
            target=live_once, args=(state, theirs)
        )
        trainer.start()
        theirs.close()
        resume_s, first_s, later_s = ours.recv()
        trainer.join()
        check(trainer.exitcode == -signal.SIGKILL, "the trainer ended otherwise")
        copy_s = copy_seconds(copier, state)
        if repeat:
            for name, seconds in {
                "one copy": copy_s,
                "resume after a kill": resume_s,
                "the first save after it": first_s,
                "a later save": later_s,
            }.items():
                rows[name].append(seconds)
    check_exact(ckptd.Run("bench").load(), state, "ckptd")
    copy_s, resume_s, first_s, later_s = bench.table("Trainer blocked", "s", rows).values()
    bench.target("resume over a copy", resume_s / copy_s, at_most=3)
    bench.target("first save over a later one", first_s / later_s, at_most=1.5)
