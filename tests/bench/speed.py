"""How long saves and loads take. Peers take turns at each step, so that noise falls on all."""

import gc
import os
from collections import defaultdict

from measure import cache, evict, keep_heap, release_heap, timed
from peers import LOADERS, RIVALS, Ckptd, Limit, Safetensors, TorchSave
from workloads import change, check_exact, pretrain_state, state_bytes, tiny_state


def race(bench, peers, state):
    """Gives samples by measure and by peer."""
    samples = defaultdict(lambda: defaultdict(list))
    last = bench.repeats(5)
    for step in range(last + 1):
        change(state.values())
        for peer in peers:
            if peer.only_loads:
                if step == last:
                    peer.save(step, state)
                continue
            gc.collect()
            os.sync()
            cpu = bench.daemon.cpu_seconds()
            stall, _ = timed(peer.save, step, state)
            rest, _ = timed(peer.wait)
            cpu = bench.daemon.cpu_seconds() - cpu
            samples["stall" if step else "first stall"][peer.name].append(stall)
            samples["durable" if step else "first durable"][peer.name].append(stall + rest)
            if step:
                samples["cpu"][peer.name].append(cpu / state_bytes(state) * 1e9)
                peer.drop(step - 1)
    for peer in peers:
        peer.close()
    for _ in range(bench.repeats(3)):
        for peer in peers:
            evict(peer.folder)
            release_heap()
            seconds, loaded = timed(peer.load, last)
            samples["load"][peer.name].append(seconds)
            check_exact(loaded, state, peer.name)
            del loaded
    return samples


def compare(bench, what, medians, kinds, at_most):
    """Sets ckptd's median against the best of some peers."""
    best = min((kind.name for kind in kinds), key=medians.get)
    bench.target(f"{what} over that of {best}", medians["ckptd"] / medians[best], at_most=at_most)


def whole(bench):
    state = pretrain_state(bench)
    size = f"{state_bytes(state) / 1e6:.0f} MB"
    samples = race(bench, [kind(bench) for kind in [Ckptd, *RIVALS, *LOADERS, Limit]], state)

    warmed = Ckptd(bench, "warmed")
    warmed.run.warm(state)
    change(state.values())
    seconds, _ = timed(warmed.save, 0, state)
    samples["first stall"]["ckptd, after warm()"] = [seconds]
    samples["first durable"]["ckptd, after warm()"] = [seconds + timed(warmed.close)[0]]

    stall = bench.table(f"Trainer blocked, {size}", "s", samples["stall"], chart=True)
    durable = bench.table(f"Until durable, {size}", "s", samples["durable"], chart=True)
    load = bench.table(f"Load with a cold cache, {size}", "s", samples["load"], chart=True)
    cpu = bench.table("Processor time of a save", "s per GB", samples["cpu"], chart=True)
    bench.table("First save, trainer blocked", "s", samples["first stall"])
    bench.table("First save, until durable", "s", samples["first durable"])

    compare(bench, "stall", stall, RIVALS, 1)
    compare(bench, "stall", stall, [Limit], 1.15)
    compare(bench, "time until durable", durable, RIVALS, 1)
    compare(bench, "time until durable", durable, [Limit], 1.1)
    compare(bench, "processor time", cpu, [TorchSave], 1.5)
    compare(bench, "load", load, RIVALS + LOADERS, 1)


def reload(bench):
    """A process that has loaded before: the files are cached, and malloc has freed memory."""
    state, rows = pretrain_state(bench), defaultdict(list)
    keep_heap()
    peers = [Ckptd(bench), TorchSave(bench)]
    for peer in peers:
        peer.save(0, state)
        peer.wait()
        peer.close()
        cache(peer.folder)
    for _ in range(bench.repeats(7) + 1):
        for peer in peers:
            seconds, loaded = timed(peer.load, 0)
            rows[peer.name].append(seconds)
            check_exact(loaded, state, peer.name)
            del loaded
    load = bench.table("Load with a warm cache", "s", {name: s[1:] for name, s in rows.items()})
    compare(bench, "load", load, [TorchSave], 1)


def overflow(bench):
    state = pretrain_state(bench)
    cramped = Ckptd(bench, "cramped", staging_bytes=max(state_bytes(state) // 8, 16 << 20))
    cramped.name = "ckptd, an eighth staged"
    samples = race(bench, [cramped, Limit(bench)], state)
    bench.table("Trainer blocked", "s", samples["stall"])
    ours, limit = bench.table("Until durable", "s", samples["durable"]).values()
    bench.target(f"time until durable over that of {Limit.name}", ours / limit, at_most=1.1)


def frozen(bench):
    state = pretrain_state(bench)
    trained, room = [], state_bytes(state) // 10
    for tensor in state.values():
        if tensor.nbytes <= room:
            trained.append(tensor)
            room -= tensor.nbytes

    peer, rows = Ckptd(bench), defaultdict(list)
    peer.save(0, state)
    step = 0
    for _ in range(bench.repeats(5)):
        for name, changing in {"all changed": state.values(), "90% frozen": trained}.items():
            step += 1
            peer.wait()
            change(changing)
            rows[name].append(timed(peer.save, step, state)[0] + timed(peer.wait)[0])
            peer.drop(step - 1)
            check_exact(peer.load(step), state, peer.name)
    durable = bench.table("Until durable", "s", rows)
    bench.target("frozen over full", durable["90% frozen"] / durable["all changed"], at_most=0.5)


def tiny(bench):
    state = tiny_state(1000 if bench.quick else 100_000)
    samples = race(bench, [kind(bench) for kind in [Ckptd, TorchSave, Safetensors]], state)
    for measure, title in [("stall", "stall"), ("durable", "time until durable"), ("load", "load")]:
        medians = bench.table(f"{len(state):,} tensors: {title}", "s", samples[measure])
        compare(bench, title, medians, [TorchSave], 1)


def tenfold(bench, what, small, large):
    runs = {"once": small, "ten times": large}
    samples = {name: race(bench, [Ckptd(bench, f"{what} {name}")], s) for name, s in runs.items()}
    title = f"{state_bytes(small) / 1e6:.1f} MB in {len(small):,} tensors"
    for measure in ["stall", "durable", "load"]:
        rows = {f"{name} the {what}": samples[name][measure]["ckptd"] for name in runs}
        once, ten_times = bench.table(f"{title}: {measure}", "s", rows).values()
        bench.target(f"{measure}, at ten times the {what}", ten_times / once, at_most=11)


def scale(bench):
    small = pretrain_state(bench, checkpoints=1)
    large = {key: tensor.new_empty(10, *tensor.shape) for key, tensor in small.items()}
    for index in range(10):
        change(small.values())
        for key, tensor in small.items():
            large[key][index] = tensor
    tenfold(bench, "bytes", small, large)
    count = 100 if bench.quick else 10_000
    tenfold(bench, "tensors", tiny_state(count), tiny_state(10 * count))
