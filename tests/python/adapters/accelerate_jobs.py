"""Accelerate programs on one process, for test_accelerate.py."""

import os
import shutil
from pathlib import Path

import accelerate
import ckptd.accelerate
import pytest
import safetensors.torch
import torch
from jobs import bits, die, move_to_a_clean_node, on_mirror, steps


class Progress:
    step = 0

    def state_dict(self):
        return {"step": self.step, "seen": {Path("data")}}

    def load_state_dict(self, state):
        self.step = state["step"]


def prepare(run=None, **project):
    configuration = accelerate.utils.ProjectConfiguration(**project)
    accelerator = accelerate.Accelerator(cpu=True, project_config=configuration)
    accelerate.utils.set_seed(0)
    models = [torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout()) for _ in "ab"]
    optimizers = [torch.optim.AdamW(each.parameters()) for each in models]
    scheduler = torch.optim.lr_scheduler.StepLR(optimizers[0], 2)
    accelerator.prepare(*models, *optimizers, scheduler)
    accelerator.register_for_checkpointing(Progress())
    if run:
        ckptd.accelerate.attach(accelerator, run)
    return accelerator


def train(accelerator, until, name="out/step_{}".format):
    (progress,), models = accelerator._custom_objects, accelerator._models
    while progress.step < until:
        accelerator.backward(models[1](models[0](torch.randn(2, 4))).sum())
        for optimizer in accelerator._optimizers:
            optimizer.step()
            optimizer.zero_grad()
        accelerator._schedulers[0].step()
        progress.step += 1
        if name:
            accelerator.save_state(name(progress.step))
    return list(map(bits, models))


def until_killed():
    train(prepare("run"), 3)
    die()


def resumed(source, run=None, **project):
    (accelerator := prepare(run, **project)).load_state(source)
    return accelerator._custom_objects[0].step, train(accelerator, 6, None)


def resuming():
    unbroken = train(prepare(), 6, "own/step_{}".format)
    assert os.listdir("out/step_3") == ["in-ckptd.txt"]
    for source, step in (None, 3), ("out/step_2", 2), ("moved/step_2", 2), ("run@1", 1):
        assert resumed(source, "run") == (step, unbroken)
    assert resumed("own/step_4", "run") == (4, unbroken)
    assert resumed("run@2", "fork") == (2, unbroken)
    (accelerator := prepare("fork")).load_state("run@2")
    train(accelerator, 4, "fork/step_{}".format)
    assert resumed("run@2", "fork") == (4, unbroken) and steps("fork") == [3, 4]
    ckptd.Run("run").get("got")
    assert sorted(os.listdir("got")) == sorted(os.listdir("own/step_3"))
    assert resumed("got") == (3, unbroken)
    assert not list(Path().rglob("_ckptd-*"))

    for run, source in ("run", "out/step_9"), ("run", "run@9"), ("misspelt", None):
        with pytest.raises(ckptd.NotFound):
            resumed(source, run)
    with pytest.raises(ckptd.Conflict):
        train(prepare("run"), 1)  # which has forgotten to load
    with pytest.raises(ckptd.Invalid, match="already attached"):
        ckptd.accelerate.attach(prepare("run"), "other")
    ckptd.Run("foreign").save(1, {"a": 1}).wait()
    with pytest.raises(ckptd.Mismatch, match="not Accelerate's"):
        resumed(None, "foreign")


def retention():
    project = {"project_dir": "project", "automatic_checkpoint_naming": True, "total_limit": 2}
    train(prepare(**project), 2, lambda step: "ignored")
    run = ckptd.Run("limited", mirror="mirror")
    (accelerator := prepare(run, **project)).load_state()  # Accelerate's own newest folder
    train(accelerator, 5, lambda step: "ignored")
    accelerator.end_training()
    assert steps("limited") == on_mirror(run) == [3, 4]
    assert sorted(os.listdir("project/checkpoints")) == [f"checkpoint_{n}" for n in (0, 1, 3, 4)]
    run.close()
    move_to_a_clean_node(run)
    shutil.rmtree("project")
    (accelerator := prepare(run, **project)).load_state()
    train(accelerator, 6, lambda step: "ignored")
    accelerator.end_training()
    assert on_mirror(run) == [4, 5]

    names = ["step_10", "best", "epoch_0", "best", "step_20"]
    train(accelerator := prepare("named"), 5, lambda step: names[step - 1])
    accelerator.end_training()
    assert steps("named") == [10, 12, 13, 20]
    assert resumed("best", "named")[0] == 4


def hooks():
    def save(models, weights, folder):
        os.mkdir(f"{folder}/second")
        safetensors.torch.save_file(weights.pop(), f"{folder}/second/own.safetensors")

    def load(models, folder):
        models.pop().load_state_dict(
            safetensors.torch.load_file(f"{folder}/second/own.safetensors")
        )

    (accelerator := prepare("hooks")).register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)
    saved = train(accelerator, 2)
    train(accelerator, 3, None)
    accelerator.load_state()
    assert list(map(bits, accelerator._models)) == saved
    accelerator._models[0][0].weight.data.fill_(torch.nan)
    accelerator.save_state("diverged")
    with pytest.raises(ckptd.Damaged, match="healthy"):
        accelerator.load_state()
    accelerator.load_state("healthy")
    assert list(map(bits, accelerator._models)) == saved
