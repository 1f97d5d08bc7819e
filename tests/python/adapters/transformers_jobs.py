"""Hugging Face Trainer programs for test_transformers.py."""

import concurrent.futures
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import ckptd.transformers
import peft
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
from harness import wait_until
from jobs import (
    another_project,
    bits,
    die,
    exported,
    line,
    move_to_a_clean_node,
    on_mirror,
    rot,
    said,
    steps,
)

SCORES = {2: 3.0, 4: 1.0, 6: 4.0, 8: 2.0, 10: 5.0}  # by step; an epoch has 5 on one rank

BEST = {
    "eval_strategy": "steps",
    "eval_steps": 2,
    "load_best_model_at_end": True,
    "metric_for_best_model": "score",
    "greater_is_better": False,
}


class Script(transformers.TrainerCallback):
    """Brings about a job's mishaps, each in the middle of a step."""

    def __init__(self, kill_at=None, nan_at=None, term_at=None):
        self.kill_at, self.nan_at, self.term_at = kill_at, nan_at, term_at
        self.first_step = self.trainer = None

    def on_train_begin(self, args, state, control, **_):
        self.first_step = state.global_step

    def on_step_begin(self, args, state, control, model, **_):
        if state.global_step == self.kill_at:
            die()
        if state.global_step == self.nan_at:
            next(model.parameters()).data.fill_(torch.nan)
        if state.global_step == self.term_at and args.process_index == args.world_size - 1:
            callbacks = self.trainer.callback_handler.callbacks
            manager = next(each.jit_manager for each in callbacks if hasattr(each, "jit_manager"))
            manager.kill_wait = 0
            os.kill(os.getpid(), signal.SIGTERM)
            wait_until(lambda: manager.is_checkpoint_requested, "the request to save")


def make_trainer(
    script, lora=False, out="out", cls=transformers.Trainer, tokenizer=None, **options
):
    transformers.set_seed(0)
    config = transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1, n_positions=8)
    model = transformers.GPT2LMHeadModel(config)  # its dropout needs the generators restored
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM"))
    data = [{"input_ids": row, "labels": row} for row in torch.randint(16, (10, 6)).tolist()]
    defaults = {"max_steps": 10, "save_steps": 2, "logging_steps": 2, "learning_rate": 0.01}
    defaults |= {"per_device_train_batch_size": 2, "use_cpu": True, "disable_tqdm": True}
    defaults |= {"report_to": []}
    script.trainer = cls(
        model,
        transformers.TrainingArguments(os.path.abspath(out), **(defaults | options)),
        train_dataset=data,
        eval_dataset=data[:2],
        compute_metrics=lambda _: {"score": SCORES[script.trainer.state.global_step]},
        callbacks=[script],
        processing_class=tokenizer,
    )
    return script.trainer


def train(
    run=None,
    resume=None,
    kill_at=None,
    nan_at=None,
    term_at=None,
    best=False,
    on_save=None,
    events=(),
    **options,
):
    """With the Trainer's own folders if there is no `run`."""
    script = Script(kill_at, nan_at, term_at)
    if on_save:
        script.on_save = lambda args, state, *_, **__: on_save(state.global_step)
    vars(script).update(events)
    trainer = make_trainer(script, **(BEST if best else {}), **options)
    if run:
        ckptd.transformers.attach(trainer, run)
    try:
        trainer.train(resume_from_checkpoint=resume)
    except ckptd.Error as error:
        return error
    return {"weights": bits(trainer.model), "steps": (script.first_step, trainer.state.global_step)}


def without_an_optimizer():
    train("run", save_only_model=True, max_steps=2)
    for resume in None, True, "healthy":
        error = train("run", resume)
        assert isinstance(error, ckptd.Mismatch) and '"run@2"' in str(error)
    with pytest.warns(UserWarning, match="save_only_model"):
        assert train("run", "run@2", max_steps=4)["steps"] == (2, 4)


def folders_by_name():
    train("run", max_steps=4)
    error = train("run", "anywhere/checkpoint-4")
    assert isinstance(error, ckptd.NotFound) and "anywhere/checkpoint-4 does not" in str(error)
    ckptd.Run("run").remove(4, force=True)
    assert train("run", "out/checkpoint-4", max_steps=5)["steps"] == (4, 5)
    assert train("run", "out/checkpoint-2", max_steps=3)["steps"] == (2, 3)


def moving_with_the_best():
    own = train(best=True, max_steps=6)
    os.mkdir("new")
    for name, folder, resume in ("named", "new", "../out/checkpoint-6"), ("found", "..", True):
        os.chdir(folder)
        train(ckptd.Run(name, keep_last=1), resume, best=True, max_steps=8)
        assert steps(name) == [4, 8]
        shutil.rmtree("out")
        assert train(name, best=True) == own | {"steps": (8, 10)}
    ckptd.Run("found").remove(4, force=True)
    train("another", max_steps=4)
    error = train("found", best=True)
    assert isinstance(error, ckptd.NotFound) and "needs step 4" in str(error)


def folders():
    folders_by_name()
    shutil.rmtree("out")
    moving_with_the_best()


def contents(pattern):
    return sorted(path.read_bytes() for path in Path("out").glob(pattern))


def beside_another_experiment():
    train(max_steps=6, learning_rate=0.5)
    theirs = contents("*/model.safetensors")
    assert isinstance(train("run", "best"), ckptd.NotFound)
    with pytest.warns(UserWarning, match="resume_from_checkpoint=True"):
        assert train("run", best=True, max_steps=4, save_total_limit=1)["steps"] == (0, 4)
    assert set(theirs) < set(contents("**/model.safetensors"))
    assert train("run", True, max_steps=4)["steps"] == (4, 4)  # finished, and in mid-epoch
    with another_project():
        assert isinstance(train("run"), ckptd.Conflict)
    assert steps("run") == [4]


def added_files():
    def add(step):
        Path(f"out/checkpoint-{step}/ema").write_text(str(step))
        if step == 6:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        train("run", on_save=add)
    Path("out/checkpoint-4/notes").write_text("mine")
    assert train("run", on_save=add)["steps"] == (6, 10)
    for step in 2, 4, 6, 8, 10:
        ckptd.Run("run").get(f"got{step}", step)
        assert Path(f"got{step}/ema").read_text() == str(step)
    assert sorted(os.listdir("out")) == ["checkpoint-10", "checkpoint-4"]
    assert contents("*/notes") == [b"mine"]
    train(run := ckptd.Run("subclass"), cls=Adding, max_steps=4, out="subclass")
    run.get("got", 2)
    assert os.path.exists("got/added0") and os.listdir("subclass") == ["checkpoint-4"]


def killed_while_writing_a_folder():
    with mock.patch("ckptd._adapters.huggingface.trainer_folders.Folders.install") as install:
        install.side_effect = lambda *args, **kwargs: die()
        train("run", max_steps=2)


def going_back():
    train()
    with said() as lines:
        train("moved", "out/checkpoint-2", max_steps=4, learning_rate=0.02)
    assert len(lines) == 1 and "out/checkpoint-2" in lines[0] and "lr: 0.02 -> 0.01" in lines[0]
    assert train("moved", True, max_steps=6)["steps"] == (4, 6)
    shutil.rmtree("out")
    train("run")
    with said() as lines:
        train("run", "run@2", max_steps=6, save_total_limit=1, weight_decay=0.5)
    assert len(lines) == 1 and "run@2" in lines[0] and "weight_decay: 0.5 -> 0.0" in lines[0]
    assert line("run") == [6] and 10 in steps("run")
    assert train("run", max_steps=7)["steps"] == (6, 7)
    assert train(ckptd.Run("run", restart=True), max_steps=2, save_total_limit=1)["steps"] == (0, 2)
    assert train("run", max_steps=4)["steps"] == (2, 4) and 10 in steps("run")


def mirrored():
    for name, policy, kept in ("plain", {}, [4, 10]), ("ruled", {"keep_every": 6}, [4, 6, 10]):
        run = ckptd.Run(name, mirror="mirror", **policy)
        train(run, best=True, max_steps=6, save_total_limit=2)
        assert on_mirror(run) == [4, 6]
        run.close()
        move_to_a_clean_node(run)
        shutil.rmtree("out")
        assert train(run, best=True, save_total_limit=2)["steps"] == (6, 10)
        assert on_mirror(run) == kept
        shutil.rmtree("out")


def past_rot(run):
    train(run, best=True, max_steps=8)
    run.close()
    move_to_a_clean_node(run)
    shutil.rmtree("out")
    for index in 1, 3:
        rot(Path(run.mirror), index)
    assert '"healthy"' in str(train(run, best=True))
    with pytest.warns(RuntimeWarning, match="Trying another copy"):
        assert "needs step 4" in str(train(run, "healthy", best=True))
        assert train(run, "healthy", max_steps=7)["steps"] == (6, 7)


def make_tokenizer(**options):
    words = tokenizers.models.WordLevel({str(number): number for number in range(16)}, "0")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", **options
    )


def with_trl(run=None, kill_at=None):
    import datasets
    import trl

    plain = make_trainer(script := Script(kill_at))
    options = {"max_steps": 6, "save_steps": 2, "per_device_train_batch_size": 2, "bf16": False}
    trainer = trl.SFTTrainer(
        plain.model,
        trl.SFTConfig("out", use_cpu=True, disable_tqdm=True, report_to=[], **options),
        train_dataset=datasets.Dataset.from_list(plain.train_dataset),
        processing_class=make_tokenizer(eos_token="1"),
        peft_config=peft.LoraConfig(r=2, task_type="CAUSAL_LM"),
        callbacks=[script],
    )
    if run:
        ckptd.transformers.attach(trainer, run)
    trainer.train()
    return script.first_step, bits(trainer.model)


def resuming_with_trl():
    assert not list(Path("out").glob("checkpoint-*"))
    first, weights = with_trl("run")
    assert first == 4 and os.path.exists("out/checkpoint-6/adapter_model.safetensors")
    assert with_trl() == (0, weights)


class Averaging(transformers.Trainer):
    """Saves other weights than it trains, as code for a moving average does."""

    def _save(self, *args, **kwargs):
        weight = self.model.transformer.ln_f.bias.data
        trained = weight.clone()
        weight.fill_(7)
        super()._save(*args, **kwargs)
        weight.copy_(trained)


class Adding(transformers.Trainer):
    def _save_checkpoint(self, model, trial):
        super()._save_checkpoint(model, trial)
        folder = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
        (folder / f"added{self.args.process_index}").touch()


def no_lock_in():
    def unwritten(step):
        assert "checkpoint" not in " ".join(listing("out")).replace("_ckptd-saving-checkpoint", "")
        if step == 4:
            tokenizer.add_tokens("new")

    listing = os.listdir  # which is called from here on without the adapter's knowing
    for lora in False, True:
        own = train(out=f"own-{lora}", lora=lora, best=True, tokenizer=make_tokenizer())
        run, tokenizer = ckptd.Run(f"run-{lora}"), make_tokenizer()
        with mock.patch("safetensors.torch.serialize_file", side_effect=AssertionError):
            ours = train(run, lora=lora, best=True, tokenizer=tokenizer, on_save=unwritten)
        assert ours == own and {each.kind for each in run.checkpoints()} == {"tree"}
        run.get(got := Path(f"got-{lora}"), 4)
        theirs = Path(f"own-{lora}/checkpoint-4")
        assert sorted(os.listdir(got)) == sorted(os.listdir(theirs))
        for file in theirs.iterdir():
            if file.suffix == ".safetensors":
                pair = map(safetensors.torch.load_file, (file, got / file.name))
                torch.testing.assert_close(*pair, rtol=0, atol=0)
            elif file.name == "optimizer.pt":
                pair = (torch.load(f, weights_only=True)["state"] for f in (file, got / file.name))
                torch.testing.assert_close(*pair, rtol=0, atol=0)
            elif file.name in ("config.json", "tokenizer.json"):
                assert file.read_bytes() == (got / file.name).read_bytes()
        subprocess.run(["ckpt", "diff", f"{run.name}@4", got], check=True)
        assert ckptd.diff(f"own-{lora}/checkpoint-10", f"{run.name}@4").changed
        cat = "ckpt", "cat", f"{run.name}@4", "global_step", "--file", "trainer_state.json"
        assert subprocess.check_output(cat) == b"4\n"
        weights, names = exported(f"{run.name}@4")
        assert (weights, names) == exported(theirs) and "tokenizer.json" in names
        assert ("adapter_config.json" if lora else "config.json") in names
        assert '"new"' in Path("out/checkpoint-10/tokenizer.json").read_text()
        assert train(resume=str(got), lora=lora, best=True) == own | {"steps": (4, 10)}
        shutil.rmtree("out")
    model = transformers.GPT2LMHeadModel.from_pretrained("got-False")
    assert bits(model) == train(resume="own-False/checkpoint-4", best=True)["weights"]

    train("averaged", cls=Averaging, max_steps=2, out="averaged")
    model = transformers.GPT2LMHeadModel.from_pretrained("averaged/checkpoint-2")
    assert model.transformer.ln_f.bias.tolist() == [7] * 8


def pushing():
    """The Hub is a stand-in that looks at each folder when the upload is waited for, or polled."""
    uploads = []

    class Upload(concurrent.futures.Future):
        def __init__(self, folder_path, path_in_repo=None, **_):
            super().__init__()
            self.folder, self.name, self.polls = Path(folder_path), path_in_repo, 3

        def done(self):
            self.polls -= 1
            if self.polls == 0:
                assert (self.folder / "model.safetensors").stat().st_size
                uploads.append(self.name)
            return self.polls <= 0

    def upload(*args, **options):
        return Upload(**options)

    with (
        mock.patch.object(transformers.Trainer, "init_hf_repo", lambda self, *args, **kwargs: None),
        mock.patch.object(transformers.Trainer, "hub_model_id", "user/model", create=True),
        mock.patch.object(transformers.Trainer, "push_in_progress", None, create=True),
        mock.patch("huggingface_hub.HfApi.upload_folder", upload),
        mock.patch("transformers.trainer.upload_folder", upload, create=True),
        mock.patch.object(Upload, "result", Upload.done),
        mock.patch("concurrent.futures.wait", lambda jobs: [j.done() for j in jobs for _ in "123"]),
    ):
        hub = {"push_to_hub": True, "hub_strategy": "all_checkpoints"}
        train("always", out="always", hub_always_push=True, **hub)
        assert sorted(filter(None, uploads)) == sorted(f"checkpoint-{n}" for n in range(2, 11, 2))
        uploads.clear()
        train("pushed", out="pushed", **hub)
        assert uploads.count("checkpoint-10") == 1
        assert [each.name for each in Path("pushed").glob("checkpoint-*")] == ["checkpoint-10"]


def readers():
    def by_its_path(args, state, *_, **__):
        path = f"{args.output_dir}/checkpoint-{state.global_step}/model.safetensors"
        with safetensors.safe_open(path, "pt"):
            seen.append(state.global_step)

    def by_listing(args, state, *_, **__):
        newest = transformers.trainer_utils.get_last_checkpoint(args.output_dir)
        seen.append(int(newest.rpartition("-")[2]))

    def on_a_thread(args, state, *_, **__):
        path = f"thread/checkpoint-{state.global_step}/config.json"
        with concurrent.futures.ThreadPoolExecutor() as pool:
            seen.append(pool.submit(lambda: os.path.exists(path) and state.global_step).result())

    def in_a_process(args, state, *_, **__):
        path = f"process/checkpoint-{state.global_step - state.global_step % 2}"
        seen.append(subprocess.Popen(["test", "-d", path]).wait())

    for name, event, reader, expected in (
        ("thread", "on_save", on_a_thread, [2, 4, 6, 8, 10]),
        ("process", "on_epoch_end", in_a_process, [0, 0]),
        ("path", "on_save", by_its_path, [2, 4, 6, 8, 10]),
        ("listing", "on_epoch_end", by_listing, [4, 10]),
        ("end", "on_train_end", by_its_path, [10]),
    ):
        seen = []
        train(name, events={event: reader}, out=name)
        assert seen == expected and steps(name) == [2, 4, 6, 8, 10]
    pushing()

    # With no mirror, an output_dir on another filesystem is what outlives the node.
    def wait_and_fail(args, state, *_, **__):
        if state.global_step == 7:
            wait_until(lambda: exists(f"{out}/checkpoint-6/.ckptd-run", os.F_OK), "the folder")
            raise InterruptedError

    exists = os.access
    with tempfile.TemporaryDirectory(dir="/dev/shm") as out:
        with pytest.raises(InterruptedError):
            train(run := ckptd.Run("moving"), out=out, events={"on_step_end": wait_and_fail})
        run.close()
        move_to_a_clean_node(run)
        assert train("moving", out=out)["steps"] == (6, 10)


def refusals():
    with mock.patch.object(transformers.Trainer, "_save_checkpoint", lambda self, other: None):
        match = f"transformers {transformers.__version__}, which has no _save_checkpoint"
        with pytest.raises(ckptd.Unsupported, match=match):
            ckptd.transformers.attach(make_trainer(Script()), "run")
    ckptd.transformers.attach(trainer := make_trainer(Script()), "run")
    with pytest.raises(ckptd.Unsupported, match="hyperparameter_search"):
        trainer.train(trial={"seed": 1})
    with pytest.raises(ckptd.Invalid, match="already attached"):
        ckptd.transformers.attach(trainer, "other")
