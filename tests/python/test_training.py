"""Whatever stops a trainer or its daemon, the run ends on the bits of an unbroken one."""

import contextlib
import io
import os
import random
import runpy
import signal

import ckptd
import numpy as np
import pytest
import torch
from comparing import canonical
from harness import ROOT, Store
from processes import fresh
from torch import nn

STEPS = 20


def train(name, stop_after=None, how=None):
    """Gives its first step and its last state."""
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    data = torch.randn(64, 8)
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=STEPS + 1)
    own = {
        "torch": torch.Generator(),
        "numpy": np.random.default_rng(0),
        "python": random.Random(0),
    }
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "rng": ckptd.RNG()}
    state |= {"generators": own, "ballast": np.zeros(1 << 21 if how == "daemon" else 0)}
    run = ckptd.Run(name, keep_last=2)
    first = run.resume(state, skip="ballast")
    for step in range(first, STEPS):
        batch = data[torch.randperm(64, generator=own["torch"])[:16]]
        noise = random.gauss(0, 1) + np.random.randn() + own["numpy"].random()
        noise += own["python"].random()
        loss = (model(batch) - noise).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        if step == stop_after:
            stop(run, step, state, how)
        if step % 4 == 0:
            run.save(step, state, metrics={"loss": loss})
    return first, canonical([model.state_dict(), optimizer.state_dict(), scheduler.state_dict()])


def stop(run, step, state, how):
    if how == "daemon":
        daemon = Store(os.environ["CKPT_STORE"]).pid
        run.wait()
        state["ballast"][:] = np.random.default_rng(1).random(state["ballast"].size)
        save = run.save(step, state)
        os.kill(daemon, signal.SIGKILL)
        save.wait()
    else:
        run.save(step, state)
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("how", ["trainer", "daemon"])
def test_thirteen_steps_a_kill_and_seven_equal_twenty(store, how):
    _, unbroken = fresh(train, "unbroken")
    fresh(train, "killed", 12, how, status=-signal.SIGKILL)
    assert fresh(train, "killed") == (13, unbroken)


def run_example(name, steps, preempt=False):
    class Output(io.StringIO):
        def write(self, text):
            if preempt and text.startswith("step 9:"):
                os.kill(os.getpid(), signal.SIGTERM)
            return super().write(text)

    example = runpy.run_path(str(ROOT / "client" / "python" / "examples" / f"train_{name}.py"))
    with contextlib.redirect_stdout(Output()) as output:
        example["main"](steps)
    return output.getvalue().splitlines()


@pytest.mark.parametrize("name", ["torch", "jax"])
def test_the_examples_save_on_sigterm_and_resume_exactly(store, name):
    unbroken = fresh(run_example, name, 30)
    store.ckpt("rm", "--run", f"example-{name}")
    assert fresh(run_example, name, 30, True)[-1].startswith("step 10:")
    assert fresh(run_example, name, 30) == ["starting at step 11", *unbroken[-2:]]


def test_preemption_chains_to_and_restores_the_earlier_handler():
    heard = []
    before = signal.signal(signal.SIGUSR1, handler := lambda *_: heard.append(True))
    with ckptd.Preemption(signal.SIGUSR1) as preemption:
        assert not preemption
        signal.raise_signal(signal.SIGUSR1)
        assert preemption and heard
    assert signal.signal(signal.SIGUSR1, before) is handler
