"""Lightning programs for test_lightning.py."""

import enum
import importlib
import multiprocessing
import os
import pickle
import shutil
import threading
from pathlib import Path

import ckptd.lightning
import pytest
import torch
from jobs import (
    another_project,
    best_step,
    bits,
    die,
    has_loaded_extra,
    line,
    move_to_a_clean_node,
    on_mirror,
    said,
    steps,
)
from torch.utils.data import DataLoader

pl = importlib.import_module(os.environ.get("LIGHTNING_PACKAGE", "lightning.pytorch"))

SCORES = [5.0, 2.0, 1.0, 4.0, 3.0, 1.5]  # by epoch, each of 4 steps


class Model(pl.LightningModule):
    def __init__(self, width=8, lr=0.05, layers=(1, 2)):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.net = torch.nn.Sequential(
            torch.nn.Linear(4, width), torch.nn.BatchNorm1d(width), torch.nn.Linear(width, 1)
        )

    def training_step(self, batch):
        return (self.net(batch) - batch[:, :1]).square().mean()

    def validation_step(self, batch):
        self.log("score", SCORES[self.current_epoch % len(SCORES)])

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.lr)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)]


class Script(pl.Callback):
    """Counts the steps of all processes, and brings about a job's mishaps."""

    def __init__(self, kill_at=None, nan_at=None, raise_at=None):
        self.kill_at, self.nan_at, self.raise_at = kill_at, nan_at, raise_at
        self.count, self.first_step = 0, None

    def on_train_batch_start(self, trainer, model, *_):
        if self.first_step is None:
            self.first_step = trainer.global_step
        if trainer.global_step == self.kill_at:
            die()
        if trainer.global_step == self.raise_at:
            raise InterruptedError
        if trainer.global_step == self.nan_at:
            model.net[0].weight.data.fill_(torch.nan)
        self.count += 1

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def data():
    return DataLoader(torch.randn(16, 4, generator=torch.Generator().manual_seed(1)), 4)


def make_trainer(*callbacks, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    return pl.Trainer(callbacks=list(callbacks), **(quiet | {"max_epochs": 6} | options))


def fit(run=None, ckpt_path=None, kill_at=None, nan_at=None, keep=None, trainer=None, **options):
    """With Lightning's own files if there is no `run`."""
    if keep is None:
        keep = {"monitor": "score", "save_top_k": 2, "save_last": True, "dirpath": "files"}
    script, checkpoint, model = (
        Script(kill_at, nan_at),
        pl.callbacks.ModelCheckpoint(**keep),
        Model(),
    )
    trainer = make_trainer(script, checkpoint, **(trainer or {}), **options)
    if run:
        ckptd.lightning.attach(trainer, run)
    try:
        trainer.fit(model, data(), data(), ckpt_path=ckpt_path)
    except ckptd.Error as error:
        return error
    return {
        "weights": bits(model),
        "first_step": script.first_step,
        "count": script.count,
        "top": {os.path.basename(path): float(v) for path, v in checkpoint.best_k_models.items()},
        "best": os.path.basename(checkpoint.best_model_path),
    }


def load_best(run, file):
    own = Model.load_from_checkpoint(file)
    ours = ckptd.lightning.load_from_checkpoint(Model, run, "best")
    assert bits(ours) == bits(own) and ours.hparams == own.hparams
    assert ckptd.lightning.load_from_checkpoint(Model, run, lr=3).hparams.lr == 3
    trainer, model = make_trainer(), Model()
    ckptd.lightning.attach(trainer, run)
    trainer.validate(model, data(), ckpt_path="best")
    assert bits(model) == bits(own)


def one_trainer_many_calls():
    best = pl.callbacks.ModelCheckpoint(monitor="score", save_weights_only=True)
    often = pl.callbacks.ModelCheckpoint(every_n_train_steps=5)
    trainer, model = make_trainer(best, often, max_epochs=3), Model()
    ckptd.lightning.attach(trainer, "run")
    with pytest.raises(ckptd.NotFound, match="no checkpoint"):
        trainer.validate(model, data(), ckpt_path="last")
    pl.tuner.Tuner(trainer).lr_find(model, data(), num_training=3, update_attr=False)
    assert steps("run") == []
    trainer.fit(model, data(), data())
    assert steps("run") == [10, 12]
    trainer.fit_loop.max_epochs = 4
    trainer.fit(model, data(), data())
    assert steps("run") == [12, 15]
    trainer.validate(dataloaders=data(), ckpt_path=best.best_model_path)
    assert bits(model) == bits(ckptd.lightning.load_from_checkpoint(Model, "run", 12))
    trainer.save_checkpoint("export.ckpt")
    assert torch.load("export.ckpt")["global_step"] == 16


def best_of_two_callbacks():
    best = pl.callbacks.ModelCheckpoint(monitor="score")
    often = pl.callbacks.ModelCheckpoint(every_n_train_steps=2)
    ckptd.lightning.attach(trainer := make_trainer(best, often, max_epochs=4), "run")
    trainer.fit(Model(), data(), data())
    load = ckptd.lightning.load_from_checkpoint
    assert bits(load(Model, "run", "best")) == bits(load(Model, "run", 12))
    assert best_step("run") == 12
    with pytest.raises(ckptd.Unsupported, match="map_location"):
        load(Model, "run", map_location="meta")
    first_step("alike", {"monitor": "score"}, {}, max_epochs=1)  # both choose one name
    assert [each.tags for each in ckptd.Run("alike").checkpoints()] == [["lightning"]] * 2


def first_step_after_validating(filename):
    script = Script()
    trainer = make_trainer(script, pl.callbacks.ModelCheckpoint("files", filename), max_epochs=3)
    ckptd.lightning.attach(trainer, "run")
    trainer.validate(model := Model(), data())
    trainer.fit(model, data(), ckpt_path="last")
    return script.first_step


def first_step(run, *keeps, model=None, raise_at=None, ckpt_path=None, max_epochs=3):
    """With a ModelCheckpoint for each of `keeps`."""
    script = Script(raise_at=raise_at)
    callbacks = (pl.callbacks.ModelCheckpoint(**keep) for keep in keeps)
    trainer = make_trainer(script, *callbacks, max_epochs=max_epochs)
    if run:
        ckptd.lightning.attach(trainer, run)
    trainer.fit(model or Model(), data(), data(), ckpt_path=ckpt_path)
    return script.first_step


def earlier_versions():
    first_step(None, {"every_n_train_steps": 3}, {"save_weights_only": True}, max_epochs=2)
    os.mkdir("lightning_logs/version_1")
    with said() as lines:
        assert first_step("run", max_epochs=2, ckpt_path="last") == 6
    assert len(lines) == 1 and "version_0/checkpoints/epoch=1-step=6.ckpt" in lines[0]
    assert first_step("unasked", max_epochs=1) == 0
    for ckpt_path in "last", "best":
        with pytest.raises(ckptd.NotFound, match=ckpt_path):
            first_step("apart", {"dirpath": "apart"}, ckpt_path=ckpt_path)


def moving_with_the_best():
    fit(max_epochs=3)
    assert fit("run", "last")["top"] == fit(ckpt_path="last")["top"]
    with pytest.raises(ckptd.NotFound, match="files/epoch=2-step=12.ckpt"):
        ckptd.lightning.load_from_checkpoint(Model, "run", "best")


def going_back():
    keep = {"monitor": "score", "save_top_k": 2}, {}
    first_step("run", *keep, max_epochs=6)
    with said() as lines:
        assert first_step("run", *keep, model=Model(lr=0.5), ckpt_path="best", max_epochs=4) == 12
    assert len(lines) == 1 and "run@12" in lines[0] and "lr: 0.5 -> 0.05" in lines[0]
    assert first_step("run", *keep, max_epochs=5) == 16
    assert line("run")[-1] == 20 and 24 in steps("run") and best_step("run") == 12
    with another_project():
        with pytest.raises(ckptd.Conflict, match="another project"):
            first_step("run", *keep, max_epochs=5)
        ckptd.lightning.attach(trainer := make_trainer(), "run")
        trainer.validate(Model(), data(), ckpt_path="best")
    assert first_step(ckptd.Run("run", restart=True), *keep, max_epochs=1) == 0
    assert first_step("run", *keep, max_epochs=2) == 4
    assert 24 in steps("run") and best_step("run") == 8
    assert not has_loaded_extra()


def across_nodes():
    for name, policy, kept in ("plain", {}, [12, 24]), ("ruled", {"keep_every": 16}, [12, 16, 24]):
        run = ckptd.Run(name, mirror="mirror", **policy)
        fit(run, max_epochs=3)
        assert on_mirror(run) == [8, 12]
        run.close()
        move_to_a_clean_node(run)
        keep = {"monitor": "score", "save_top_k": 2, "save_last": True}
        assert first_step(run, keep, *[{}] * len(policy), max_epochs=6) == 12
        assert sorted(set(on_mirror(run))) == kept


def after_a_lost_removal():
    """The node is lost when its newest checkpoint has reached the mirror, but no removal has."""
    run = ckptd.Run("lost", mirror="mirror")
    first_step(run, {}, max_epochs=1)
    shutil.copytree("mirror/lost", "early")
    first_step(run, {}, max_epochs=3)
    run.close()
    move_to_a_clean_node(run)
    for folder in "commits", "parts":
        shutil.copytree(f"early/{folder}", f"mirror/lost/{folder}", dirs_exist_ok=True)
    for mark in Path("mirror/lost").rglob("*removed*"):
        shutil.rmtree(mark) if mark.is_dir() else mark.unlink()
    assert on_mirror(run) == [4, 12]
    first_step(run, {}, max_epochs=4)
    assert on_mirror(run) == [16]


def mirrored():
    across_nodes()
    after_a_lost_removal()


class Mode(enum.Enum):
    FAST = 1


class WithObjects(Model):
    def __init__(self, loss, losses, mode):
        super().__init__()
        self.save_hyperparameters(logger=False)


def objects_as_hyperparameters():
    loss, load = torch.nn.MSELoss(), ckptd.lightning.load_from_checkpoint
    given = {"loss": loss, "losses": {"first": [loss]}, "mode": Mode.FAST}
    first_step("run", model=WithObjects(**given), max_epochs=1)
    for name in given:
        with pytest.raises(ckptd.Mismatch, match=f"{name}= .*(MSELoss|Mode)"):
            load(WithObjects, "run", **{key: given[key] for key in given if key != name})
    assert load(WithObjects, "run", **given).hparams.loss is loss


def weights_only():
    keep = {"dirpath": "files", "monitor": "score", "save_weights_only": True}
    first_step("run", keep, max_epochs=1)
    first_step(None, keep, max_epochs=1)
    file = "files/epoch=0-step=4.ckpt"
    for run, ckpt_path in ("run", None), ("run", "best"), ("empty", "last"), ("empty", file):
        with pytest.raises(ckptd.Mismatch, match=r"4.* no optimizer.*save_weights_only"):
            first_step(run, keep, ckpt_path=ckpt_path)


def saved_on_exceptions():
    class Regrouped(Model):
        def configure_optimizers(self):
            return torch.optim.Adam(self.net[0].parameters())

    keep = {"dirpath": "files", "monitor": "score", "save_last": True, "save_on_exception": True}
    for run in "run", None:
        for raise_at, ckpt_path in (6, None), (10, "last"):
            with pytest.raises(InterruptedError):
                first_step(run, keep, raise_at=raise_at, ckpt_path=ckpt_path)
        assert first_step(run, keep, ckpt_path="last", max_epochs=5) == 10
    own = {torch.load(f"files/{name}")["global_step"] for name in os.listdir("files")}
    own.add(20)  # the last, which Lightning 2.6 skips since it is not the best
    assert steps("run") == sorted(own) and {6, 10} < own
    with pytest.raises(ValueError, match="parameter group"):
        first_step("run", keep, model=Regrouped(), max_epochs=6)
    assert steps("run") == sorted(own)


def fit_with_a_finder(run, max_epochs):
    script, model = Script(), Model()
    finder = pl.callbacks.LearningRateFinder(num_training_steps=3, update_attr=False)
    ckptd.lightning.attach(trainer := make_trainer(script, finder, max_epochs=max_epochs), run)
    trainer.fit(model, data())
    return script.first_step, bits(model)


def forked_ranks():
    multiprocessing.current_process().daemon = False
    trainer = make_trainer(max_epochs=2, devices=2, strategy="ddp_fork")
    ckptd.lightning.attach(trainer, "run")
    pickle.loads(pickle.dumps(trainer))  # as ddp_spawn does
    trainer.fit(model := Model(), data())
    assert bits(model) == bits(ckptd.lightning.load_from_checkpoint(Model, "run"))


def refusals():
    class Uploading(pl.callbacks.ModelCheckpoint):
        def _save_checkpoint(self, trainer, filepath):
            raise AssertionError

    class OwnFiles(pl.strategies.SingleDeviceStrategy):
        def save_checkpoint(self, *arguments):
            raise AssertionError

    for name, trainer in {
        "OwnFiles": make_trainer(strategy=OwnFiles()),
        "AsyncCheckpointIO": make_trainer(plugins=[pl.plugins.AsyncCheckpointIO()]),
        "OnExceptionCheckpoint": make_trainer(pl.callbacks.OnExceptionCheckpoint(".")),
        "Uploading": make_trainer(Uploading()),
    }.items():
        with pytest.raises(ckptd.Unsupported, match=name):
            ckptd.lightning.attach(trainer, "run")
    ckptd.lightning.attach(trainer := make_trainer(), "run")
    with pytest.raises(ckptd.Invalid, match="already attached"):
        ckptd.lightning.attach(trainer, "other")
    (source := pl.LightningDataModule()).hparams.lock = threading.Lock()
    source.train_dataloader = source.val_dataloader = data
    with pytest.raises(ckptd.Unsupported, match="datamodule_hyper_parameters.lock"):
        trainer.fit(Model(), source)
    assert trainer.global_step == 0
