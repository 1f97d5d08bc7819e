"""Random histories of one mirrored run on three nodes; family_tree.py says what the policy keeps.

A kill races with the copying, so the oracle looks at what each place holds once the agents have
come to rest. It judges every loss there, every wait and every resume by the checkpoints' true
ancestry. CKPT_MODEL_MIRRORS makes the test longer.
"""

import collections
import itertools
import os
import random
from dataclasses import dataclass

import ckptd
import pytest
from cluster import RUN, Cluster, Mirror
from family_tree import FamilyTree, Node, last

pytestmark = pytest.mark.unsanitized("loads libckpt into Python")

HISTORIES = int(os.environ.get("CKPT_MODEL_MIRRORS", 2))

# A step is a multiple of this plus its ticket, so that it names one checkpoint.
STRIDE = 3000


@dataclass(eq=False, repr=False)
class Saved(Node):
    job: int = 0  # a later job's checkpoints come after all of an earlier one's
    ranks: int = 1
    is_late: bool = False  # a later job had begun, which may take its id and its place

    def __repr__(self):
        return f"#{self.ticket}"

    def ancestry(self):
        return {self} | (self.parent.ancestry() if self.parent else set())


def in_order(nodes):
    return sorted(nodes, key=lambda node: (node.job, node.ticket))


def random_policy(chance):
    rules = {"keep_best": "loss", "keep_every": 5}
    extra = {name: value for name, value in rules.items() if chance.random() < 0.5}
    return {"keep_last": chance.randint(1, 3)} | extra


class History:
    def __init__(self, cluster, chance):
        self.cluster, self.chance = cluster, chance
        self.mirror, self.machines = cluster.mirror, cluster.machines
        self.counts = collections.Counter()
        self.numbers = itertools.count(1)
        self.saved = {}  # by ticket
        self.job = self.old_job = None  # the latter was running when the former began
        self.up, self.held = set(), set()  # the nodes that run, and those whose agents are stopped

        # What each place listed when it was last looked at, by checkpoint.
        self.copied = {}
        self.stored = {machine: {} for machine in self.machines}

        self.removed = set()  # and the mirror has been told
        self.unsent = {machine: set() for machine in self.machines}  # removals

    # The oracle.

    def kept(self, nodes, tagged):
        tree = FamilyTree(self.cluster.policy)
        tree.nodes = in_order(self.saved.values())
        for node in tree.nodes:
            node.exists, node.tagged = node in nodes, node in tagged
        return set().union(*tree.reasons_to_keep().values()) if nodes else set()

    def tagged(self, machines):
        places = [self.copied, *(self.stored[machine] for machine in machines)]
        return {node for place in places for node, listed in place.items() if listed["tags"]}

    def survivors(self, machines):
        """What a job on these nodes could read, less what is removed or overtaken."""
        parts = collections.defaultdict(set)
        for machine in machines:
            for node, listed in self.stored[machine].items():
                parts[node].update(listed["parts"])
        whole = {node for node in parts if len(parts[node]) == node.ranks} | set(self.copied)
        whole -= self.removed.union(*(self.unsent[machine] for machine in machines))
        newest = last(in_order(whole))
        return {n for n in whole if n in self.copied or n.job == newest.job} | (
            whole & newest.ancestry() if newest else set()
        )

    def lasting(self, machines):
        return self.kept(self.survivors(machines), self.tagged(machines))

    def is_overtaken(self, node):
        newest = last(in_order(self.copied))
        return node not in self.copied and newest and newest.job > node.job

    def look(self):
        """Whatever has gone from a place must have been removed, or be of no use to the policy."""
        gone = self.removed.union(*self.unsent.values())
        before, tagged = set(self.copied), self.tagged([])
        self.copied = {self.saved[t]: each for t, each in self.mirror.listed().items()}
        lost = self.kept((before - gone) | set(self.copied), tagged) - set(self.copied)
        lost -= {node for node in lost if node.is_late and self.is_overtaken(node)}
        assert not lost, f"the mirror has lost {lost}"
        assert not self.removed & set(self.copied), "what was removed is on the mirror"
        for machine in self.up:
            self.stored[machine] = {self.saved[t]: each for t, each in machine.listed().items()}

    def come_to_rest(self):
        """Has the agents finish, and then do what the parts of the others have made possible."""
        working = [m for m in self.machines if m in self.up - self.held and m.path.exists()]
        for machine in working + working[:-1]:
            done = machine.ckpt("mirror", status=None)
            assert done.returncode == 0, f"{machine}: {done.stderr}"
        for machine in working:
            self.note_sent(machine)
        self.look()

    def note_sent(self, machine):
        """A removal waits while its checkpoint is the mirror's newest, and a newer one is due."""
        if not self.unsent[machine]:
            return
        copied = [self.saved[ticket] for ticket in self.mirror.listed()]
        due = [self.saved[ticket] for ticket in machine.listed()]
        waits = copied and last(in_order(due + copied)) is not copied[-1]
        sent = self.unsent[machine] - set(copied[-1:] if waits else [])
        self.removed |= sent
        self.unsent[machine] -= sent

    # What the moves are made of.

    def save(self, job, count=1):
        for _ in range(count):
            ticket, loss = len(self.saved) + 1, self.chance.random()
            step = (job.parent.step // STRIDE + 1 if job.parent else 0) * STRIDE + ticket
            node = Saved(ticket, step, loss, True, parent=job.parent, job=job.number)
            node.ranks, node.is_late = job.ranks, job is not self.job
            self.saved[ticket] = job.parent = node
            is_tagged = self.chance.random() < 0.06 and not node.is_late
            job.do("save", ticket, step, loss, ["kept"] * is_tagged)

    def release(self, machines):
        for machine in self.held & set(machines):
            machine.release()
        self.held -= set(machines)

    def end(self, job):
        if job:
            job.kill()
        self.job = None if job is self.job else self.job
        self.old_job = None if job is self.old_job else self.old_job

    def resume_on(self, machines):
        """Starts a job, which must resume the newest checkpoint that survives."""
        if self.held & set(machines) and len(set(machines)) > 1:  # parts may have to move
            self.release(machines)
            self.come_to_rest()

        # A node that returns may have the last part of a checkpoint whose other parts are on the
        # mirror. The oracle counts only commits, so the node is first given time to make that one.
        begun, whole = {uuid for _, uuid, _ in self.mirror.parts()}, self.survivors(machines)
        for machine in set(machines) - self.up:
            if any(e["uuid"] in begun and n not in whole for n, e in self.stored[machine].items()):
                self.up.add(machine)
                self.come_to_rest()
        expected = last(in_order(self.survivors(machines)))
        self.counts["resumed what only stores have"] += bool(expected) > (expected in self.copied)
        own = last(in_order(node for machine in machines for node in self.stored[machine]))
        self.counts["passed over a store's newest"] += own not in (expected, None)
        self.job = job = self.cluster.start(*machines)
        try:
            ticket = job.do("resume", "latest")
        except ckptd.PartMissing:  # only remains are left, so somebody must ask for a new start
            job.kill()
            self.job = job = self.cluster.start(*machines, restart=True)
            ticket = job.do("resume", "latest")
        job.number, job.ranks = next(self.numbers), len(machines)
        job.parent = self.saved.get(ticket)
        assert job.parent is expected, f"{machines} resumed {job.parent}, and not {expected}"
        self.up.update(machines)
        self.last_machines = machines
        return job

    def draw_machines(self, free):
        machines = self.chance.sample(free, min(len(free), self.chance.choice([1, 1, 2, 2, 3])))
        return machines + machines[:1] * (len(machines) < 3 and self.chance.random() < 0.3)

    def draw_named(self):
        """A checkpoint that rank 0 of the job can name, and one of its names."""
        seen = self.stored[self.job.machines[0]] | self.copied
        nodes = in_order(self.lasting(self.job.machines) & set(seen))
        if not nodes:
            return None, None
        node = self.chance.choice([nodes[-1], self.chance.choice(nodes)])
        shares_id = sum(each["id"] == seen[node]["id"] for each in seen.values()) > 1
        by_step = shares_id or self.chance.random() < 0.5
        return node, node.step if by_step else f"id:{seen[node]['id']}"

    # The moves follow. One that does not apply at the moment gives False.

    def start(self):
        """The job before dies. Half the time, the new one gets the same nodes."""
        self.end(self.job)
        again = self.saved and self.chance.random() < 0.5
        machines = self.last_machines if again else self.draw_machines(self.machines)
        if self.old_job and set(machines) & set(self.old_job.machines):
            self.end(self.old_job)
        self.save(self.resume_on(machines))

    def start_beside(self):
        """The job before goes on running on its nodes."""
        free = [machine for machine in self.machines if machine not in self.job.machines]
        if not free:
            return False
        self.end(self.old_job)
        self.old_job = self.job
        self.save(self.resume_on(self.draw_machines(free)))

    def train(self):
        self.save(self.job, self.chance.randint(1, 4))

    def train_old_job(self):
        if not (job := self.old_job):
            return False
        self.release(job.machines)
        self.save(job, self.chance.randint(1, 2))
        if self.is_overtaken(job.parent):
            with pytest.raises(ckptd.Conflict, match="another job has gone on"):
                job.do("wait")
            self.counts["told an old job"] += 1
            self.look()
            assert job.parent not in self.copied, "an overtaken job has pushed"

    def wait(self):
        self.release(self.job.machines)
        self.save(self.job)
        self.job.do("wait")
        self.look()
        lacking = self.lasting(self.job.machines) - set(self.copied)
        assert not lacking, f"the wait has returned without {lacking}"

    def roll_back(self):
        self.release(self.job.machines)
        self.come_to_rest()
        if not (nodes := in_order(self.lasting(self.job.machines))):
            return False
        self.job.parent = node = self.chance.choice(nodes)
        assert self.job.do("resume", node.step) == node.ticket
        self.save(self.job)

    def tag(self):
        node, name = self.draw_named()
        if not node:
            return False
        self.job.do("tag", name)
        if node in self.copied and self.job.machines[0] not in self.held:
            self.come_to_rest()
            assert node in self.tagged([]), f"the tag of {node} is lost"

    def remove(self):
        node, name = self.draw_named()
        if not node:
            return False
        self.job.do("remove", name)
        self.unsent[self.job.machines[0]].add(node)

    def hold(self):
        """One node's uploads stop, while the job goes on."""
        machine = self.chance.choice(self.job.machines)
        machine.hold()
        self.held.add(machine)
        self.train()

    def kill_trainer(self):
        """As `save` returns. Nobody else asks for the copy, and the agent then ends."""
        job = self.job
        self.release(job.machines)
        self.save(job)
        self.end(job)
        if len(job.machines) == 1:
            job.machines[0].await_agents()
            self.look()
            assert job.parent in self.copied, f"{job.parent} did not outlive its trainer"

    def kill_nodes(self, wipes=False):
        """The job's last save is durable, and its copy has got as far as it happens to."""
        job = self.job
        if self.chance.random() < 0.6:
            self.hold()
        self.train()
        job.do("settle")
        self.end(job)
        dead = self.chance.sample(job.machines, self.chance.randint(1, len(job.machines)))
        for machine in dead:
            machine.crash()
            self.stored[machine] = {self.saved[t]: each for t, each in machine.listed().items()}
        self.up -= set(dead)
        self.held -= set(dead)
        if wipes:
            dead[0].wipe()
            self.stored[dead[0]] = {}
            self.unsent[dead[0]] = set()

    def wipe_node(self):
        self.kill_nodes(wipes=True)

    def revive(self):
        """A node comes back, and `ckpt mirror` runs there."""
        if not (down := [machine for machine in self.machines if machine not in self.up]):
            return False
        self.up.add(self.chance.choice(down))

    def unmount(self):
        self.release(self.job.machines)
        with self.mirror.unmounted():
            self.train()
            with pytest.raises(ckptd.Error, match="not copied"):
                self.job.do("wait")

    def start_and_unmount(self):
        """The job has to assume its generation."""
        self.end(self.job)
        self.end(self.old_job)
        self.release(self.machines)
        self.come_to_rest()
        job = self.resume_on(self.draw_machines(self.machines))
        job.do("settle")
        self.come_to_rest()
        with self.mirror.unmounted():
            self.save(job, 2)
        self.wait()

    def finish(self):
        """All nodes come back, and a last job ends as it should."""
        self.release(self.machines)
        self.up.update(self.machines)
        self.end(self.job)
        self.end(self.old_job)
        self.come_to_rest()
        job = self.resume_on(self.machines)
        self.save(job, self.cluster.policy["keep_last"])
        job.do("wait")
        job.do("close")
        self.come_to_rest()
        kept = self.lasting(self.machines)
        assert set(self.copied) == kept, "the mirror does not hold what the policy keeps"

        # An ancestor that a store still keeps may wait for the part of a node that has been lost.
        ancestors = job.parent.ancestry() - set(self.copied)
        stores = self.stored.values()
        waiting = {store[node]["uuid"] for store in stores for node in ancestors & set(store)}
        parts = [(e["id"], e["uuid"], r) for e in self.copied.values() for r in range(e["ranks"])]
        sources = self.mirror.sources()
        self.counts["parts that are built on"] += len(sources)
        found = [part for part in self.mirror.parts() if part[1] not in waiting]
        stray = collections.Counter(found) - collections.Counter(parts + sources)
        assert not stray and set(parts) <= set(found), "the mirror has stray parts"
        assert not list(self.mirror.path.rglob("*.tmp")), "the mirror has unfinished uploads"

    def make(self, move):
        print(move, end=" ", flush=True)
        if getattr(self, move)() is not False:
            self.counts[move] += 1
            for job in filter(None, (self.job, self.old_job)):
                job.do("settle")
            self.come_to_rest()
        stores = {machine: list(self.stored[machine]) for machine in self.machines}
        job = self.job and self.job.machines
        print(f"job={job} up={self.up} held={self.held} {stores} mirror={list(self.copied)}")

    def live(self, moves):
        print(f"the policy is {self.cluster.policy}")
        for move in moves:
            if not self.job:
                self.make("start")
            self.make(move)
        self.finish()
        return self.counts


# How often each move comes in a history.
MOVES = {
    "train": 2,
    "wait": 2,
    "start": 1,
    "start_beside": 2,
    "train_old_job": 4,
    "roll_back": 2,
    "tag": 2,
    "remove": 3,
    "hold": 2,
    "kill_trainer": 2,
    "kill_nodes": 3,
    "wipe_node": 2,
    "revive": 2,
    "unmount": 1,
    "start_and_unmount": 1,
}


@pytest.mark.parametrize("number", range(HISTORIES))
def test_jobs_resume_the_newest_survivor_and_the_mirror_holds_what_the_policy_keeps(
    tmp_path, seed, number, record_property
):
    chance = random.Random(seed + number)
    moves = list(collections.Counter(MOVES).elements())
    with Cluster(tmp_path, random_policy(chance), frozen=20_000 * (number % 2)) as cluster:
        counts = History(cluster, chance).live(chance.sample(moves, len(moves)))
    record_property("counts", {f"mirror: {name}": count for name, count in counts.items()})


class PrunesTheBest(History):
    def train(self):
        super().train()
        self.come_to_rest()
        best = min(self.copied, key=lambda node: node.loss)
        next(self.mirror.path.rglob(f"{self.copied[best]['id']:010}.commit")).unlink()
        self.look()


class WaitsOnlyForTheStore(History):
    def release(self, machines):
        do = self.job.do
        self.job.do = lambda name, *args: do("settle" if name == "wait" else name, *args)


class ResumesWithoutTheMirror(History):
    def start_beside(self):
        self.cluster.mirror = Mirror(self.mirror.share.with_name("empty"))
        super().start_beside()


class RemovesOnlyFromTheStore(History):
    def remove(self):
        node, machine = self.job.parent, self.job.machines[0]
        ckptd.Run(RUN, store=machine.path, mirror="").remove(node.step, mirror=False)
        self.unsent[machine].add(node)


class LeavesAPart(History):
    def look(self):
        super().look()
        part = max(self.mirror.path.rglob("*.part"))
        part.with_name("0000000999" + part.name[10:]).touch()


@pytest.mark.parametrize(
    "faulty, moves, words",
    [
        (PrunesTheBest, ["train"], "the mirror has lost"),
        (WaitsOnlyForTheStore, ["hold", "wait"], "the wait has returned without"),
        (ResumesWithoutTheMirror, ["start_beside"], "resumed None, and not"),
        (RemovesOnlyFromTheStore, ["remove"], "what was removed is on the mirror"),
        (LeavesAPart, ["train"], "stray parts"),
    ],
)
def test_a_planted_fault_is_found(tmp_path, faulty, moves, words):
    with Cluster(tmp_path, {"keep_last": 1, "keep_best": "loss"}) as cluster:
        history = faulty(cluster, random.Random(1))
        with pytest.raises(AssertionError, match=words):
            history.live(moves)
