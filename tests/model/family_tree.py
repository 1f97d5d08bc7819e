"""What a run should hold, worked out from every checkpoint's true parent.

The store cannot follow parents, since retention deletes them. This oracle forgets nothing, so it
needs none of the store's cuts and positions, and shares no code with it.
"""

from dataclasses import dataclass, field


@dataclass(eq=False)
class Node:
    ticket: int  # is saved in the state, and names the checkpoint
    step: int
    loss: float
    sound: bool
    tagged: bool = False
    parent: "Node | None" = field(default=None, repr=False)
    imported_before: "Node | None" = field(default=None, repr=False)  # never itself an import
    exists: bool = True


class FamilyTree:
    def __init__(self, policy):
        self.policy = policy
        self.nodes = []  # oldest first, with those that are gone

    @property
    def stored(self):
        return [node for node in self.nodes if node.exists]

    @property
    def newest(self):
        return last(self.stored)

    def ancestry(self):
        """The newest and all its ancestors, oldest first."""
        found, node = [], self.newest
        while node:
            found.insert(0, node)
            node = node.parent
        return found

    @property
    def line(self):
        return [node for node in self.ancestry() if node.exists]

    @property
    def healthy(self):
        return last([node for node in self.line if node.sound])

    def since_restart(self):
        start = self.nodes.index(self.ancestry()[0])
        return [node for node in self.nodes[start:] if node.exists]

    @property
    def best(self):
        return next(iter(ranked(self.since_restart()) or ranked(self.stored)), None)

    def of_step(self, step):
        """A step that was saved again means its last save, unless that has been abandoned."""
        saves = [node for node in self.stored if node.step == step]
        return last([node for node in self.line if node in saves] or saves)

    def add(self, node, parent):
        node.parent = parent
        self.nodes.append(node)

    def add_history(self, node):
        """An import joins the line below the next higher step, among earlier imports by step."""
        child = next(each for each in self.line if each.step > node.step)
        node.imported_before = child.imported_before or child
        while (
            (parent := child.parent)
            and parent.imported_before is node.imported_before
            and parent.step > node.step
        ):
            child = parent
        node.parent, child.parent = child.parent, node
        self.nodes.insert(self.nodes.index(child), node)

    def reasons_to_keep(self):
        """Each promise, and the checkpoints that it protects."""
        standing = [node for node in self.stored if node is self.of_step(node.step)]
        sound = [node for node in self.stored if node.sound]
        last_sound = self.healthy or last(sound)
        policy = self.policy
        reasons = {
            "newest": [self.newest],
            "last sound": [last_sound] if sound else [],
            "furthest": furthest(standing, self.newest) + furthest(sound, last_sound),
            "tagged": [node for node in self.stored if node.tagged],
        }
        if "keep_best" in policy:
            reasons["best"] = ranked(self.stored)[:1] + ranked(self.since_restart())[:1]
        if "keep_last" in policy:
            reasons["last"] = [n for n in self.line if n in standing][-policy["keep_last"] :]
        if "keep_every" in policy:
            reasons["every"] = [n for n in standing if n.step % policy["keep_every"] == 0]
        return reasons if policy else reasons | {"no rule": self.stored}

    def prune(self):
        kept = {node for nodes in self.reasons_to_keep().values() for node in nodes}
        for node in self.stored:
            node.exists = node in kept


def last(nodes):
    return nodes[-1] if nodes else None


def ranked(nodes):
    return sorted((node for node in nodes if node.sound), key=lambda node: node.loss)


def furthest(nodes, reached):
    """The newest of the highest step, if that is beyond the step of `reached`."""
    return sorted((n for n in nodes if n.step > reached.step), key=lambda n: n.step)[-1:]
