"""torch.distributed.checkpoint in one process."""

import ckptd
import pytest
import torch
import torch.distributed.checkpoint as dcp

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def test_dcp_in_one_process_neither_pickles_nor_unpickles(store, monkeypatch):
    for name in "save", "load":
        monkeypatch.delattr(torch, name)
    state = {"model": torch.nn.Linear(3, 2), "notes": {"epoch": 2, "seen": {1, 2}}}
    found = {"model": torch.nn.Linear(3, 2).double(), "notes": {"epoch": 0, "seen": set()}}
    model = found["model"]  # torch 2.5 replaces it in the dict with its state
    with ckptd.Run("r") as run:
        dcp.save(state, storage_writer=run.writer(1))
        dcp.async_save(state, storage_writer=run.writer(2)).result()
        dcp.load(found, storage_reader=run.reader())
        assert run.reader(1).read_metadata().state_dict_metadata["model.weight"].size == (2, 3)
    assert run.restored.step == 2 and found["notes"] == state["notes"]
    assert torch.equal(model.weight, state["model"].weight.double())
    assert store.ckpt("cat", "r@1", "notes.epoch").stdout.strip() == "2"


@pytest.mark.parametrize("which", ["healthy", "best"])
def test_the_dcp_reader_lets_only_a_fresh_run_pass_for_one(store, which):
    def looks_fresh():
        with pytest.raises(dcp.CheckpointException) as caught:
            dcp.load({"w": torch.zeros(1)}, storage_reader=run.reader(which))
        return isinstance(caught.value.failures[0][0], ckptd.NotFound)

    with ckptd.Run("r") as run:
        assert looks_fresh()
        run.save(900, {"w": torch.full((1,), torch.nan)})
        run.wait()
        assert not looks_fresh()
