"""Random histories of one run, lived through a real daemon; family_tree.py judges each move.

Unlike in test_concurrency.py, one thing happens at a time, so the seed fixes the whole history and
the oracle knows exactly what must be there. CKPT_MODEL_HISTORIES makes the test longer.
"""

import collections
import contextlib
import itertools
import os
import random
import time

import ckptd
import numpy as np
import pytest
from family_tree import FamilyTree, Node, last

pytestmark = pytest.mark.unsanitized("loads libckpt into Python")

HISTORIES = int(os.environ.get("CKPT_MODEL_HISTORIES", 8))

# Trainers save at multiples of this, which leaves the steps between for imports.
STRIDE = 100


def state_of(ticket=0, weight=0.0):
    return {"ticket": np.array([ticket]), "weight": np.full(2, weight)}


def random_policy(chance):
    rules = {"keep_last": chance.randint(1, 4), "keep_best": "loss", "keep_every": 3 * STRIDE}
    odds = {"keep_last": 0.8, "keep_best": 0.5, "keep_every": 0.25}
    return {name: value for name, value in rules.items() if chance.random() < odds[name]}


class History:
    def __init__(self, store, folder, name, chance, policy):
        self.store, self.folder, self.name, self.chance = store, folder, name, chance
        self.tree = FamilyTree(policy)
        self.tickets = itertools.count(1)
        self.counts = collections.Counter()
        self.reader = ckptd.Run(name)
        self.trainer = None
        self.parent = None  # what the trainer last resumed or saved
        self.ids = {}  # by node

    def close(self):
        self.end_trainer()
        self.reader.close()

    def end_trainer(self):
        if self.trainer:
            self.trainer.close()
        self.trainer = None

    def start_trainer(self, **options):
        self.end_trainer()
        self.trainer = ckptd.Run(self.name, **self.tree.policy, **options)

    def draw(self, step):
        """A new checkpoint and its state. One in five has diverged."""
        weight = self.chance.choice([np.nan, np.inf, -np.inf] + [0.5] * 12)
        ticket, tagged = next(self.tickets), self.chance.random() < 0.04
        node = Node(ticket, step, self.chance.random(), bool(np.isfinite(weight)), tagged)
        return node, state_of(ticket, weight)

    def save(self, step):
        node, state = self.draw(step)
        metrics = {"loss": node.loss, "ticket": node.ticket}
        self.trainer.save(step, state, metrics=metrics, tags=["kept"] * node.tagged).wait()
        self.tree.add(node, self.parent)
        self.tree.prune()
        self.parent = node

    def put(self, step, age_s):
        self.end_trainer()
        node, state = self.draw(step)
        path = self.folder / "state.npz"
        np.savez(path, **state)
        os.utime(path, (time.time() - age_s,) * 2)
        options = [f"--metric=loss={node.loss}", f"--metric=ticket={node.ticket}"]
        options += ["--tag=kept"] * node.tagged
        self.store.ckpt("put", self.name, path, "--step", step, *options)
        return node

    def go_on_from(self, node, which):
        """Half the time, the trainer that is running goes back without ending."""
        if not self.trainer or self.chance.random() < 0.5:
            self.start_trainer()
        state = state_of()
        assert self.trainer.resume(state, which) == node.step + 1
        assert state["ticket"][0] == node.ticket, f"{which} resumed another than {node}"
        self.parent = node
        self.train()

    # The moves follow. One that does not apply at the moment gives False.

    def train(self):
        if not self.trainer:
            return self.resume()
        self.save((self.parent.step // STRIDE + self.chance.randint(1, 2)) * STRIDE)

    def resume(self):
        if not self.tree.newest.sound:
            with pytest.raises(ckptd.Damaged):
                self.reader.resume(state_of())
        if not self.tree.healthy:
            return self.restart()
        self.go_on_from(self.tree.healthy, "latest" if self.tree.newest.sound else "healthy")

    def roll_back(self):
        node = self.tree.of_step(self.chance.choice(self.tree.line).step)
        self.go_on_from(node, node.step)

    def return_to_abandoned(self):
        if not (abandoned := [n for n in self.tree.stored if n not in self.tree.line]):
            return False
        node = self.chance.choice(abandoned)
        self.go_on_from(node, f"id:{self.ids[node]}")

    def look_back(self):
        """A trainer evaluates an old checkpoint, and goes on from where it was."""
        if not self.trainer:
            return False
        self.trainer.load(f"id:{self.ids[self.chance.choice(self.tree.stored)]}")
        self.train()

    def forget_to_resume(self):
        if self.tree.newest.step == 0:
            return False
        self.start_trainer()
        with pytest.raises(ckptd.Conflict, match="without having restored"):
            self.save(self.chance.randrange(self.tree.newest.step))
        self.end_trainer()

    def restart(self):
        self.start_trainer(restart=True)
        assert self.trainer.resume(state_of()) == 0
        self.parent = None
        self.save(0)

    def import_old_files(self):
        steps = set(range(self.tree.newest.step)) - {node.step for node in self.tree.nodes}
        if not steps:
            return False
        self.tree.add_history(self.put(self.chance.choice(sorted(steps)), age_s=3600))
        self.tree.prune()

    def put_new_files(self):
        """Below the newest step this is a rollback, to the last checkpoint before that step."""
        newest = self.tree.newest
        step = self.chance.randrange(newest.step // STRIDE + 3) * STRIDE
        below = last([node for node in self.tree.line if node.step < step])
        self.tree.add(self.put(step, age_s=-1), newest if step >= newest.step else below)
        self.tree.prune()

    def remove(self):
        if len(self.tree.stored) < 2:
            return False
        node = self.chance.choice([self.tree.newest, self.chance.choice(self.tree.stored)])
        self.reader.remove(f"id:{self.ids[node]}", force=True)
        node.exists = False

    def kill_daemon(self):
        self.store.kill()

    def lose_index(self):
        self.store.kill()
        (self.store.path / "index.db").unlink()

    def check(self):
        tree = self.tree
        listed = {int(each.metrics["ticket"]): each for each in self.reader.checkpoints()}
        for reason, nodes in tree.reasons_to_keep().items():
            for node in nodes:
                assert node.ticket in listed, f"the {reason} checkpoint is lost: {node}"
                self.counts[f"kept, though abandoned: {reason}"] += node not in tree.line
        assert list(listed) == [node.ticket for node in tree.stored], "another order or selection"
        self.ids = {node: listed[node.ticket].id for node in tree.stored}

        for node in tree.stored:
            assert listed[node.ticket].abandoned == (node not in tree.line), f"abandoned? {node}"
            assert listed[node.ticket].healthy == node.sound, f"healthy? {node}"
        step = self.chance.choice(tree.stored).step
        names = {"latest": tree.newest, "healthy": tree.healthy, "best": tree.best}
        for which, node in (names | {step: tree.of_step(step)}).items():
            found = None
            with contextlib.suppress(ckptd.NotFound):
                found = self.reader.load(which)["ticket"][0]
            assert found == (node and node.ticket), f"{which} is {found}, and not {node}"

    def live(self, rounds=1):
        print(f"{self.name} has the policy {self.tree.policy}")
        self.start_trainer()
        self.save(self.trainer.resume(state_of()))
        self.check()
        moves = list(collections.Counter(MOVES).elements()) * rounds
        for move in self.chance.sample(moves, len(moves)):
            if getattr(self, move)() is not False:
                print(move, [(node.ticket, node.step) for node in self.tree.stored])
                self.counts[move] += 1
                self.check()
        return self.counts


# How often each move comes in a round.
MOVES = {
    "train": 14,
    "resume": 3,
    "roll_back": 4,
    "return_to_abandoned": 4,
    "look_back": 2,
    "forget_to_resume": 2,
    "restart": 2,
    "import_old_files": 4,
    "put_new_files": 3,
    "remove": 3,
    "kill_daemon": 1,
    "lose_index": 1,
}


def test_a_run_holds_and_names_what_its_true_ancestry_says(store, tmp_path, seed):
    chance, counts = random.Random(seed), collections.Counter()
    for number in range(HISTORIES):
        history = History(store, tmp_path, f"run{number}", chance, random_policy(chance))
        with contextlib.closing(history):
            counts += history.live()
    print(dict(counts))
    assert all(counts[name] for name in [*MOVES, "kept, though abandoned: furthest"])


def losing(reason):
    """As if retention took a checkpoint that only this promise protects."""

    class Faulty(History):
        def check(self):
            reasons = self.tree.reasons_to_keep()
            for node in set(reasons.pop(reason)).difference(*reasons.values()) & set(self.ids):
                self.reader.remove(f"id:{self.ids[node]}", force=True)
            super().check()

    return Faulty


class ImportsBecomeNewest(History):
    def put(self, step, age_s):
        return super().put(step, -1)


class RollbacksAbandonNothing(History):
    """The store is told that each trainer continues the newest checkpoint."""

    def train(self):
        if self.trainer:
            self.trainer.resume(state_of(), f"id:{self.ids[self.tree.newest]}")
        super().train()


@pytest.mark.parametrize(
    "faulty, words",
    [
        (losing("furthest"), "the furthest checkpoint is lost"),
        (losing("best"), "the best checkpoint is lost"),
        (losing("last sound"), "the last sound checkpoint is lost"),
        (ImportsBecomeNewest, "another order|is lost"),
        (RollbacksAbandonNothing, r"abandoned\?|another order|is lost"),
    ],
)
def test_a_planted_fault_is_found(store, tmp_path, faulty, words):
    policy = {"keep_last": 1, "keep_best": "loss"}
    history = faulty(store, tmp_path, "run", random.Random(1), policy)
    with contextlib.closing(history), pytest.raises(AssertionError, match=words):
        history.live(rounds=10)
