"""An FSDP job on four ranks is killed, loses its stores, and goes on with two from its mirror."""

import os
import shutil
import signal

import ckptd
import pytest
import torch
from ckptd._native.client import late_copies
from ranks import Launch
from torch.distributed._composable.fsdp import fully_shard  # where torch 2.5 has it too
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType


def network(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(10, 13), torch.nn.Tanh(), torch.nn.Linear(13, 3))


def fsdp_state(job, size, seed):
    model = network(seed)
    for module in model[0], model[2], model:
        fully_shard(module, mesh=job.mesh(size))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01 * seed)
    return {"model": model, "optimizer": optimizer, "rng": ckptd.RNG()}


def train(state):
    if torch.__version__ >= "2.6":
        state["model"](torch.randn(4, 10)).square().mean().backward()
    else:  # FSDP2's forward pass needs CUDA there
        for parameter in state["model"].parameters():
            parameter.grad = parameter.detach().sin()
    state["optimizer"].step()
    state["optimizer"].zero_grad()


def gathered(state):
    moments = state["optimizer"].state_dict()["state"]
    tensors = state["model"].state_dict() | {
        f"{index}.{name}": value for index in moments for name, value in moments[index].items()
    }
    return {k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in tensors.items()}


def train_until_killed(job):
    state = fsdp_state(job, 4, 1)
    mirrors = os.environ["MIRRORS"].split()
    runs = [job.run(f"r{n}", 4, 2, mirror=mirror, keep_last=2) for n, mirror in enumerate(mirrors)]
    for step in range(4):
        train(state)
        for run in runs:
            run.save(step, state)
    for run in runs:
        run.wait()
    expected = gathered(state)
    if job.rank == 0:
        torch.save(expected, job.folder.parent / "expected.pt")
    train(state)
    job.meet(4)
    os.kill(os.getpid(), signal.SIGKILL)


def resume_from(job, number):
    state = fsdp_state(job, 2, 2)
    run = job.run(f"r{number}", 2, mirror=os.environ["MIRRORS"].split()[number])
    with pytest.warns(ckptd.Skipped, match="random generators saved with a world size of 4"):
        assert run.resume(state) == 4
    expected = torch.load(job.folder.parent / "expected.pt")
    assert len(expected) == 16
    torch.testing.assert_close(gathered(state), expected, rtol=0, atol=0)
    assert state["optimizer"].param_groups[0]["lr"] == 0.01
    train(state)
    saved = run.save(4, state)
    run.wait()
    assert saved.id == 5


def resume_from_s3(job):
    resume_from(job, 0)


def resume_from_a_folder(job):
    resume_from(job, 1)


def save_with_the_first_fsdp(job):
    def wrapped(seed):
        model = FullyShardedDataParallel(network(seed), device_id=torch.device("cpu"))
        FullyShardedDataParallel.set_state_dict_type(model, StateDictType.SHARDED_STATE_DICT)
        return model

    run, restored = job.run("r", 2, 2), wrapped(2)
    run.save(0, {"model": wrapped(1)})
    run.resume({"model": restored})
    expected = network(1).state_dict()
    torch.testing.assert_close(run.load()["model"], expected, rtol=0, atol=0)
    inputs = torch.ones(2, 10)
    assert torch.equal(restored(inputs), network(1)(inputs))


def overlap_with_fsdp2(job):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(10, 4096), torch.nn.Linear(4096, 64))
    for module in *model, model:
        fully_shard(module, mesh=job.mesh(2))
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    run, expected = job.run("r", 2, 2, overlap=True), []
    for step in range(3):
        train(state)
        expected.append(gathered(state))
        run.save(step, state)
        assert late_copies
    train(state)
    for step, each in enumerate(expected):
        run.resume(state, step)
        torch.testing.assert_close(gathered(state), each, rtol=0, atol=0)

    run.save(3, state)
    with torch.no_grad():
        model[1].weight.mul_(2)
    with pytest.raises(ckptd.Error, match="changed while it was being copied"):
        run.wait()


@pytest.fixture(scope="module")
def requeued(tmp_path_factory, seaweed):
    folder = tmp_path_factory.mktemp("requeue")
    with pytest.MonkeyPatch.context() as patch:
        env = seaweed.environment() | {"MIRRORS": f"{seaweed.use(patch)} {folder / 'mirror'}"}
    first = Launch(folder, 4, [train_until_killed], env)
    assert first.status and (folder / "expected.pt").exists(), first.report
    shutil.rmtree(folder / "train_until_killed")
    plays = [resume_from_s3, resume_from_a_folder, save_with_the_first_fsdp, overlap_with_fsdp2]
    return Launch(folder, 2, plays, env)


@pytest.mark.parametrize("resume", [resume_from_s3, resume_from_a_folder])
def test_fsdp_on_four_ranks_resumes_on_two_clean_nodes(requeued, resume):
    requeued.check(resume)


def test_a_sharded_state_dict_of_the_first_fsdp_keeps_its_places(requeued):
    requeued.check(save_with_the_first_fsdp)


def test_an_overlapped_save_of_fsdp2_is_one_step(requeued):
    requeued.check(overlap_with_fsdp2)
