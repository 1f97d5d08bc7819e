"""What saving often costs a training loop. The loop runs on the processors, so a peer's work in
the background slows it too; beside a GPU, that work would have idle cores."""

import os
from collections import defaultdict

import make_series
import torch
from measure import timed
from peers import RIVALS, Ckptd
from workloads import check_exact, choose_model_size, flatten, state_bytes

STEPS_PER_SAVE, SAVES = 4, 4


def slowdown(bench):
    choose_model_size(bench)
    tokens, model = make_series.read_tokens(), make_series.GPT()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)

    def train():
        for _ in make_series.train(model, optimizer, tokens, STEPS_PER_SAVE):
            pass

    def loop(peer, steps):
        """Each save overlaps the training after it, and is durable before the next."""
        for step in steps:
            if peer:
                peer.save(step, state)
            train()
            if peer:
                peer.wait()

    train()
    state = flatten({"model": model.state_dict(), "optimizer": optimizer.state_dict()["state"]})
    peers = [kind(bench) for kind in [Ckptd, *RIVALS]]
    for peer in peers:
        peer.save(0, state)
        peer.wait()

    rows, last = defaultdict(list), 0
    for _ in range(bench.repeats(3)):
        steps = range(last + 1, last + 1 + SAVES)
        for peer in [None, *peers]:
            os.sync()
            rows[peer.name if peer else "no saves"].append(timed(loop, peer, steps)[0])
            for step in steps if peer else []:
                peer.drop(step - 1)
        last = steps[-1]

    saved = {key: tensor.clone() for key, tensor in state.items()}
    for peer in peers:
        peer.save(last + 1, state)
        for tensor in state.values():
            tensor.zero_()
        peer.wait()
        peer.close()
        check_exact(peer.load(last + 1), saved, peer.name)
        torch._foreach_copy_(list(state.values()), list(saved.values()))

    title = (
        f"{STEPS_PER_SAVE * SAVES} steps with {SAVES} saves of {state_bytes(state) / 1e6:.0f} MB"
    )
    bench.table(title, "s", rows, chart=True)
