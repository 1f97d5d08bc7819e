"""The inspecting commands on what the installed PyTorch, and the libraries on it, write today."""

import subprocess
import sys

import ckptd
import pytest
import torch
import torch.distributed.checkpoint as dcp
from inspection import assert_partly_read, differences, findings, only, raw, tensors
from safetensors.torch import load_file, save_file

DTYPES = [
    "float64",
    "float32",
    "float16",
    "bfloat16",
    "float8_e4m3fn",
    "float8_e5m2",
    "int64",
    "int8",
    "uint8",
    "bool",
]


def elements(tensor):
    return tensor.detach().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


def assert_matches(store, path, expected):
    store.ckpt("put", "run", path)
    for src in (path, "run"):
        shown = tensors(store, src)
        for key, tensor in expected.items():
            assert f"torch.{shown[key]['dtype']}" == str(tensor.dtype)
            assert shown[key]["shape"] == list(tensor.shape)
            assert raw(store, src, key) == elements(tensor).numpy().tobytes(), key


WRITERS = {
    "zip": torch.save,
    "legacy": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "safetensors": lambda state, path: save_file(
        {k: t.contiguous() for k, t in state.items()}, path
    ),
    "dcp": lambda state, path: dcp.save(state, checkpoint_id=path),
}


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("writer", WRITERS)
def test_fresh_file_matches_and_exports(store, tmp_path, seed, writer):
    torch.manual_seed(seed)
    state = {name: (torch.rand(7, 5) * 9).to(getattr(torch, name)) for name in DTYPES}
    state |= {"large": torch.randn(700, 500).T, "scalar": torch.tensor(3.0)}
    WRITERS[writer](state, tmp_path / "saved")
    assert_matches(store, tmp_path / "saved", state)
    assert findings(store, "run") == []

    store.ckpt("export", "run", tmp_path / "out.safetensors")
    exported = load_file(tmp_path / "out.safetensors")
    assert exported.keys() == state.keys()
    for key, tensor in state.items():
        assert (exported[key].dtype, exported[key].shape) == (tensor.dtype, tensor.shape)
        assert torch.equal(elements(exported[key]), elements(tensor))


def test_whole_module_that_names_functions_is_sound(store, tmp_path):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32)
    torch.save(layer, tmp_path / "layer.pt")
    assert_matches(store, tmp_path / "layer.pt", layer.state_dict())
    assert findings(store, "run") == []


@pytest.mark.parametrize("name", ["SGD", "AdamW", "RMSprop", "Adagrad", "Adafactor", "NAdam"])
def test_trained_state_of_each_optimizer_is_sound(store, tmp_path, name):
    model = torch.nn.LSTM(64, 64)
    optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.1)
    model(torch.randn(3, 64))[0].sum().backward()
    optimizer.step()
    torch.save(
        {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "a.pt"
    )
    assert findings(store, tmp_path / "a.pt") == []


def test_huge_broadcast_is_examined_and_refused_quickly(store, tmp_path):
    torch.save({"x": torch.ones(2).expand(2**22, 2**22, 2)}, tmp_path / "a.pt")
    assert findings(store, tmp_path / "a.pt") == []
    assert "limit" in store.ckpt("cat", tmp_path / "a.pt", "x", "--stats", status=2).stderr
    assert "limit" in store.ckpt("export", tmp_path / "a.pt", tmp_path / "out", status=2).stderr
    assert store.ckpt("cat", tmp_path / "a.pt", "x", "--slice=-1,5").stdout == "[1.0, 1.0]\n"


def test_rename_reaches_the_metadata_of_a_state_dict(store, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    wrapper = torch.nn.ModuleDict({"module": model})
    torch.save({"model": wrapper.state_dict()}, tmp_path / "a.pt")
    for rename in ("module=", "model.module=model"):
        store.ckpt("edit", tmp_path / "a.pt", "--into=out", "--rename", rename)
        loaded = ckptd.Run("out").load()["model"]
        assert list(loaded) == list(model.state_dict())
        assert loaded._metadata == model.state_dict()._metadata


TRAINING = """
import torch
torch.manual_seed(0)
model = torch.nn.Linear(4, 3)
optimizer = torch.optim.Adam(model.parameters(), lr=0.1)

def train():
    optimizer.zero_grad()
    model(torch.arange(4.0)).square().sum().backward()
    optimizer.step()
"""

RESUMING = """
import ckptd, sys
assert ckptd.Run("mended").resume({"model": model, "optimizer": optimizer}) == 4
train()
torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, sys.argv[1])
"""


def test_optimizer_without_step_is_mended_and_resumes(store, tmp_path):
    job = {}
    exec(TRAINING, job)
    model, optimizer = job["model"], job["optimizer"]
    for _ in range(3):
        job["train"]()
    old = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(old, tmp_path / "whole.pt")
    old["optimizer"]["state"] = {
        index: {name: field for name, field in entry.items() if name != "step"}
        for index, entry in old["optimizer"]["state"].items()
    }
    torch.save(old, tmp_path / "step_3.pt")
    store.ckpt("put", "old", tmp_path / "step_3.pt")

    missing = ["optimizer.state.0.step", "optimizer.state.1.step"]
    assert differences(store, tmp_path / "whole.pt", "old") == only(removed=missing)
    store.ckpt("edit", "old", "--into", "mended", "--set", "optimizer.state.*.step=3")

    script = f"import sys; sys.path[:] = {sys.path}\n{TRAINING}{RESUMING}"
    subprocess.run([sys.executable, "-c", script, tmp_path / "resumed.pt"], check=True)
    job["train"]()
    torch.save(
        {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "4.pt"
    )
    store.ckpt("diff", tmp_path / "4.pt", tmp_path / "resumed.pt")


def test_diff_of_stored_trees_names_both_versions(store):
    ckptd.Run("new").save(3, {"w": torch.ones(2)}).wait()
    versions = store.json("diff", "new", "new")["versions"]
    assert versions["before"]["torch"] == versions["after"]["torch"] == torch.__version__


def test_fresh_trainer_and_lightning_checkpoints_match_and_are_sound(store, tmp_path):
    import lightning
    import transformers

    config = transformers.GPT2Config(vocab_size=33, n_embd=16, n_layer=2, n_head=2, n_positions=8)
    model = transformers.GPT2LMHeadModel(config)
    rows = [{"input_ids": x, "labels": x} for x in torch.randint(33, (16, 8))]
    args = transformers.TrainingArguments(
        str(tmp_path), max_steps=2, save_steps=1, use_cpu=True, report_to="none"
    )
    transformers.Trainer(model, args, train_dataset=rows).train()
    folder = tmp_path / "checkpoint-2"
    assert_matches(store, folder, load_file(folder / "model.safetensors"))
    assert findings(store, folder) == []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = model

        def training_step(self, batch):
            return self.net(**batch).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    module, trainer = Module(), lightning.Trainer(max_steps=2, barebones=True, accelerator="cpu")
    trainer.fit(module, torch.utils.data.DataLoader(rows, batch_size=8))
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    assert_matches(store, tmp_path / "last.ckpt", module.state_dict(prefix="state_dict."))
    assert findings(store, tmp_path / "last.ckpt") == []


def test_conjugated_and_negated_views_read_as_their_values(store, tmp_path):
    z = torch.complex(torch.arange(1.0, 7.0), torch.arange(7.0, 13.0)).view(2, 3)
    views = {"z": z, "conj": z.conj(), "neg": torch._neg_view(z)}
    views |= {"imag": z.clone().conj().imag.T, "both": torch._neg_view(z.conj())}
    values = {key: view.resolve_conj().resolve_neg() for key, view in views.items()}
    torch.save(views, tmp_path / "views.pt")
    torch.save(values, tmp_path / "values.pt")
    assert_matches(store, tmp_path / "views.pt", values)
    row = elements(values["conj"][1]).numpy().tobytes()
    assert raw(store, "run", "conj", "--slice", "1") == row
    store.ckpt("diff", tmp_path / "views.pt", tmp_path / "values.pt")

    store.ckpt("edit", "run", "--into", "copy")
    store.ckpt("export", "copy", tmp_path / "out.safetensors")
    run = ckptd.Run("copy")
    for loaded in (load_file(tmp_path / "out.safetensors"), run.load(), run.load(arrays="numpy")):
        for key, value in values.items():
            assert torch.equal(torch.as_tensor(loaded[key]), value), key


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_conjugated_and_negated_views_keep_their_signs_in_dcp(store, tmp_path):
    z = torch.complex(torch.ones(3), torch.arange(1.0, 4.0))
    views = {"conj": z.conj(), "neg": torch._neg_view(z)}
    WRITERS["dcp"](views, tmp_path / "saved")
    assert_matches(store, tmp_path / "saved", {"conj": z.conj_physical(), "neg": -z})


def test_a_hundred_thousand_tiny_tensors_open(store, tmp_path):
    """As views they take the fewest bytes of file for each."""
    torch.save(list(torch.zeros(100_000, dtype=torch.uint8)), tmp_path / "many.pt")
    assert "100000 tensors" in store.ckpt("show", tmp_path / "many.pt").stdout


def test_tensor_that_is_only_an_attribute_or_a_key_is_reported(store, tmp_path):
    weight, path = torch.nn.Parameter(torch.ones(2)), tmp_path / "a.pt"
    weight.is_shared_by = "head"
    torch.save({"weight": weight, "state": {weight: 1}}, path)
    assert findings(store, path) == []
    torch.save({"weight": weight, "state": {torch.zeros(2): 1}}, path)
    assert_partly_read(store, path, "key of a dict")
    weight.main_grad = torch.zeros(2)
    for zipped in (True, False):
        torch.save({"weight": weight}, path, _use_new_zipfile_serialization=zipped)
        assert_partly_read(store, path, "attributes of a tensor")


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_constants_and_code_of_torchscript_are_read(store, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.ReLU()).eval()
    traced = torch.jit.trace(model, torch.ones(3))
    torch.jit.save(traced, tmp_path / "traced.pt")
    torch.jit.save(torch.jit.freeze(traced), tmp_path / "frozen.pt", {"note": "frozen"})
    for path in (tmp_path / "traced.pt", tmp_path / "frozen.pt"):
        assert findings(store, path) == []
        held = [raw(store, path, key) for key in tensors(store, path)]
        assert all(elements(each).numpy().tobytes() in held for each in model.parameters())
    assert "extra/note" in differences(store, tmp_path / "traced.pt", path)["added"]


class SlicePlanner(dcp.DefaultSavePlanner):
    """Plans the save of one rank's slices, without the processes that a DTensor needs."""

    def __init__(self, starts):
        super().__init__()
        self.starts = starts

    def create_local_plan(self):
        plan = super().create_local_plan()
        for item in plan.items:
            item.tensor_data.chunk.offsets = torch.Size(self.starts[item.index.fqn])
        return plan


@pytest.mark.skipif(not hasattr(dcp, "HuggingFaceStorageWriter"), reason="new in torch 2.8")
def test_slices_from_the_hugging_face_writer_of_dcp_are_joined(store, tmp_path):
    whole = {"rows": torch.randn(5, 4), "columns": torch.randn(2, 6)}
    folder = tmp_path / "sharded"
    writer = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)
    writer.set_up_storage_writer(True)
    planners = []
    for rank in range(3):
        slices = {name: whole[name].chunk(3, dim)[rank].clone() for dim, name in enumerate(whole)}
        planners.append(SlicePlanner({"rows": (2 * rank, 0), "columns": (0, 2 * rank)}))
        planners[rank].set_up_planner(slices)
    plans = [writer.prepare_local_plan(planner.create_local_plan()) for planner in planners]
    for plan, planner in zip(writer.prepare_global_plan(plans), planners, strict=True):
        writer.write_data(plan, planner).wait()

    assert findings(store, folder) == []
    store.ckpt("put", "run", folder)
    for src in (folder, "run"):
        store.ckpt("export", src, tmp_path / "out.safetensors", "--force")
        torch.testing.assert_close(load_file(tmp_path / "out.safetensors"), whole, rtol=0, atol=0)

    first, second, _ = sorted(folder.iterdir())
    for alone in (first, second.rename(tmp_path / "renamed.safetensors")):
        assert_partly_read(store, alone, "one rank's slices", kind="missing-file")
    assert_partly_read(store, folder, "hold only", kind="missing-file")
