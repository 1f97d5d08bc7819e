"""Trains a small PyTorch model. Stop it in any way and start it again: it ends on the same bits.

Usage: python train_torch.py [STEPS]
"""

import sys

import ckptd
import torch
from torch import nn

SAVE_EVERY = 10


def main(steps: int) -> None:
    torch.manual_seed(0)
    inputs = torch.randn(512, 16)
    targets = inputs.sin().sum(dim=1, keepdim=True)

    model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=25, gamma=0.5)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "rng": ckptd.RNG()}

    run = ckptd.Run("example-torch", keep_last=3, keep_best="loss")
    preemption = ckptd.Preemption()
    first = run.resume(state)
    print(f"starting at step {first}", flush=True)

    for step in range(first, steps):
        batch = torch.randperm(len(inputs))[:32]
        loss = nn.functional.mse_loss(model(inputs[batch]), targets[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()

        stopping = preemption.requested or step == steps - 1
        if stopping or (step + 1) % SAVE_EVERY == 0:
            run.save(step, state, metrics={"loss": loss})
            print(f"step {step}: loss {loss.item()}", flush=True)
        if stopping:
            break
    run.wait()


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 100)
