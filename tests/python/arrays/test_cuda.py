"""CUDA tensors go straight into and out of the window, in the order of their stream."""

import ckptd
import pytest
import torch
from comparing import assert_same
from processes import python
from torch import nn

pytestmark = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs an NVIDIA GPU")


def layouts(scale, device):
    def grid():
        return torch.arange(24.0, device=device).reshape(1, 2, 3, 4) * scale

    tied = grid()
    return {
        "plain": tied,
        "tied": tied,
        "transposed": grid().transpose(1, 3),
        "sliced": grid()[..., 1::2],
        "channels_last": grid().contiguous(memory_format=torch.channels_last),
        "conjugate": torch.complex(grid(), grid()).conj(),
        "bf16": grid().bfloat16(),
        "scalar": grid().sum(),
        "empty": grid()[:0],
        "host": grid().cpu(),
        "large": torch.arange(10_000_001, device=device) * scale,
    }


@pytest.mark.parametrize("staging_bytes", [None, 16 << 20])
def test_every_layout_round_trips(store, staging_bytes):
    run = ckptd.Run("r", staging_bytes=staging_bytes)
    run.warm(layouts(1, "cuda"))
    run.save(0, layouts(1, "cuda"))
    on_host = run.load()
    assert_same(on_host, layouts(1, "cpu"))
    assert all(tensor.is_cpu for tensor in on_host.values())

    state = layouts(0, "cuda")
    places = [(tensor.device, tensor.data_ptr()) for tensor in state.values()]
    loaded = run.load(like=state)
    assert_same(loaded, layouts(1, "cpu"))
    assert loaded["large"].is_cuda and loaded["tied"] is loaded["plain"]
    run.resume(state)
    assert_same(state, layouts(1, "cpu"))
    assert [(tensor.device, tensor.data_ptr()) for tensor in state.values()] == places


def test_copies_wait_for_the_current_stream(store):
    run = ckptd.Run("r")
    with torch.cuda.stream(torch.cuda.Stream()):
        weight = torch.zeros(1 << 24, device="cuda")
        run.warm(weight)
        torch.cuda._sleep(500_000_000)
        weight += 1
        run.save(0, weight)
        torch.cuda._sleep(500_000_000)
        weight += 1
        run.resume(weight)
        assert weight.unique().tolist() == [1]
    assert run.load().unique().tolist() == [1]


def training(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(2048, 2048), nn.Dropout(), nn.Linear(2048, 1)).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    return {"model": model, "optimizer": optimizer, "rng": ckptd.RNG()}


def train(model, optimizer, rng):
    optimizer.zero_grad()
    model(torch.randn(8, 2048, device="cuda")).square().mean().backward()
    optimizer.step()


def test_training_resumes_exactly_with_no_second_copy_on_the_device(store):
    run, unbroken = ckptd.Run("r"), training(0)
    train(**unbroken)
    run.save(0, unbroken)
    train(**unbroken)

    resumed = training(1)
    torch.cuda.reset_peak_memory_stats()
    run.resume(resumed)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 1 << 20
    train(**resumed)
    assert_same(resumed["model"].state_dict(), unbroken["model"].state_dict())


def test_loading_starts_no_gpu_yet_its_generator_is_restored(store):
    torch.manual_seed(5)
    ckptd.Run("r").save(0, {"w": torch.rand(3, device="cuda"), "rng": ckptd.RNG()}).wait()
    out, _ = python(
        """
        import torch
        torch.manual_seed(6)
        run, state = ckptd.Run("r"), {"w": torch.zeros(3), "rng": ckptd.RNG()}
        assert run.load()["w"].is_cpu
        run.resume(state)
        ckptd.Run("other").save(0, state)
        assert not torch.cuda.is_initialized()
        print(torch.rand(3, device="cuda").tolist())
        """
    )
    assert out == f"{torch.rand(3, device='cuda').tolist()}\n"


def test_sharded_state_resumes_through_an_nccl_group(store, tmp_path):
    python(
        f"""
        import torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
        from torch.distributed.fsdp import fully_shard

        def trained(seed):
            torch.manual_seed(seed)
            model = fully_shard(torch.nn.Linear(512, 300).cuda())
            optimizer = torch.optim.AdamW(model.parameters())
            model(torch.randn(4, 512, device="cuda")).sum().backward()
            optimizer.step()
            return dict(model=model, optimizer=optimizer, plain=torch.rand(9, device="cuda"))

        def values(state):
            weight = state["model"].weight
            moment = state["optimizer"].state[weight]["exp_avg"]
            return [weight.full_tensor().tolist(), moment.full_tensor().tolist()]

        dist.init_process_group("nccl", "file://{tmp_path}/meeting", rank=0, world_size=1)
        run, saved, resumed = ckptd.Run("r", group=dist.group.WORLD), trained(0), trained(1)
        run.save(3, saved).wait()
        assert run.resume(resumed) == 4
        assert values(resumed) == values(saved) and resumed["plain"].equal(saved["plain"])

        other = trained(2)["model"]
        dcp.save(saved["model"].state_dict(), storage_writer=run.writer(5))
        dcp.load(other.state_dict(), storage_reader=run.reader())
        assert other.weight.full_tensor().equal(saved["model"].weight.full_tensor())
        dist.destroy_process_group()
        """
    )


def test_an_overlapped_copy_follows_the_step_and_precedes_the_next(store):
    weight = nn.Parameter(torch.zeros(64 << 20, device="cuda"))
    weight.grad, optimizer = -torch.ones_like(weight), torch.optim.SGD([weight], lr=1)
    with ckptd.Run("r", overlap=True) as run:
        for step in 1, 2, 3:
            torch.cuda._sleep(100_000_000)
            optimizer.step()
            run.save(step, {"weight": weight, "optimizer": optimizer})
        optimizer.step()
        assert all((run.load(step)["weight"] == step).all() for step in (1, 2, 3))
