"""What a store may do, checked against the journal of all that its clients did and saw.

Time is the number of a line in the journal. An operation takes effect at some moment between its
two lines, so the model asks only whether *some* such order explains each thing that was seen:

- a checkpoint that was acknowledged is missing or thinned only if something was entitled to take
  it, at a moment when it was not protected;
- what is gone stays gone, ids rise, and a tag stays until it is deleted;
- a read gives the saved bits, and nothing fails without a cause.
"""

import errno
import json
from collections import Counter, defaultdict
from math import inf

NOT_FOUND, BUSY, FULL, STALE = -errno.ESRCH, -errno.EBUSY, -errno.ENOSPC, -errno.ESTALE
LOST_DAEMON = (-errno.ECONNRESET, -errno.EIO)

# The refusals that are an answer, and no failure.
ANSWERS = {
    "save": [FULL],
    "open": [NOT_FOUND, STALE],
    "read": [STALE],
    "remove": [NOT_FOUND, BUSY],
    **{kind: [NOT_FOUND] for kind in ("list", "tag", "untag")},
}


class Op:
    """The fields of an operation's lines, and under each line's event its time."""

    rc = run = target = policy = tag = follows = error = None
    staged = closing = end = inf
    seen = ()

    def __repr__(self):
        return str(
            {k: v for k, v in vars(self).items() if k not in ("sightings", "misses", "aimed")}
        )


def read_journal(path):
    ops = {}
    for time, text in enumerate(path.read_text().splitlines()):
        try:
            line = json.loads(text)
        except json.JSONDecodeError:
            continue  # torn by a kill
        line[line.pop("event")] = time
        vars(ops.setdefault(line["op"], Op())).update(line)
    return ops


def has_gap(begin, end, spans):
    """Whether some moment from `begin` to `end` is in none of the spans."""
    for since, until in sorted(spans):
        if since <= begin:
            begin = max(begin, until)
    return begin < end


class Model:
    def __init__(self, path):
        self.ops = read_journal(path)
        self.by_kind, self.by_run = defaultdict(list), defaultdict(list)
        for op in self.ops.values():
            self.by_kind[op.kind].append(op)
            self.by_run[op.run].append(op)
        self.outages = self.by_kind["kill daemon"] + self.by_kind["stop daemon"]
        self.deaths = {op.victim: op for op in self.by_kind["kill client"]}
        self.counts = Counter({kind: len(ops) for kind, ops in self.by_kind.items()})
        for op in self.ops.values():
            self.bound(op)

    def bound(self, op):
        """`over` is when its client was done with it, and `reach` when the daemon surely was."""
        op.over = min(op.end, self.deaths[op.actor].end if op.actor in self.deaths else inf)
        op.reach = op.over
        if op.rc is None or op.rc in LOST_DAEMON:
            op.reach = min((o.end for o in self.outages if o.begin > op.over), default=inf)

    def outage_between(self, begin, end):
        return any(outage.begin < end and outage.end > begin for outage in self.outages)

    def check(self):
        for op in self.ops.values():
            self.check_outcome(op)
        for run in self.by_run.keys() - {None}:
            RunModel(self, run).check()
        return self.counts

    def check_outcome(self, op):
        assert getattr(op, "exact", True), f"other bits were read: {op}"
        assert not getattr(op, "damaged", None), f"damage was reported: {op}"
        assert not getattr(op, "warnings", None), f"the daemon warns: {op}"
        for name in ("deltas", "roundings"):
            self.counts[name] += getattr(op, name, 0)
        if op.rc in (None, 0):
            return
        self.counts[f"{op.kind} {errno.errorcode[-op.rc]}"] += 1
        if op.rc not in ANSWERS.get(op.kind, []):
            begin = self.ops[op.follows].begin if op.follows else op.begin
            excused = op.rc in LOST_DAEMON and self.outage_between(begin, op.end)
            assert excused, f"it failed without a cause: {op}"


class RunModel:
    """One run. It has one writer at a time, so its saves begin in the order of their ids."""

    def __init__(self, model, run):
        self.model = model
        self.ops = model.by_run[run]
        self.saves = [op for op in self.ops if op.kind == "save"]
        self.policy = self.saves[0].policy if self.saves else {}
        # Even a save that is refused applies the policy, to make room.
        self.retentions = [o for o in self.ops + model.by_run[None] if o.kind in ("prune", "save")]
        for save in self.saves:
            save.sightings, save.misses, save.aimed = [], [], []
            # Until then it may be sent again to a new daemon, and so return after it was taken.
            resent = model.outage_between(save.begin, save.over)
            save.settled = save.over if resent else save.begin
        for op in self.ops:
            self.observe(op)
        for save in self.saves:
            save.durable = min(
                [op.end for op, _ in save.sightings] + [save.end if save.rc == 0 else inf]
            )
            save.misses = [op for op in save.misses if self.is_due(save, op)]
            save.gone = min((op.end for op in save.misses if op.begin > save.settled), default=inf)

    def observe(self, op):
        for sighting in op.seen:
            save = self.model.ops[sighting["ticket"]]
            assert (save.run, save.step) == (op.run, sighting["step"]), f"{op} shows {save}"
            assert sighting["healthy"] != save.nan, f"{op} shows {save}"
            save.sightings.append((op, sighting))
        if op.target:
            self.model.ops[op.target].aimed.append(op)
        for save in self.shown_absent(op):
            save.misses.append(op)

    def shown_absent(self, op):
        if op.rc not in (0, NOT_FOUND):
            return []
        if op.kind == "list":
            seen = {sighting["ticket"] for sighting in op.seen}
            return [save for save in self.saves if save.op not in seen]
        if op.kind == "open" and not op.which.startswith("id:"):
            return self.passed_over(op)
        if op.kind == "remove" or op.kind in ("open", "tag") and op.rc == NOT_FOUND:
            return [self.model.ops[op.target]]
        return []

    def passed_over(self, op):
        """Those that would have been a better answer to "latest", "healthy" or "best"."""
        fit = [save for save in self.saves if op.which == "latest" or not save.nan]
        if not op.seen:
            return fit
        found = self.model.ops[op.seen[0]["ticket"]]
        assert found in fit, f"{op} gave {found}"
        if op.which == "best":
            return [save for save in fit if save.loss < found.loss]
        return [save for save in fit if save.begin > found.begin]

    def is_due(self, save, op):
        """Once a save has returned, a daemon that lives on finishes it, even for a dead client."""
        if op.begin > save.durable:
            return True
        waits = op.kind in ("list", "open") and op.begin > save.staged
        return waits and not self.model.outage_between(save.begin, op.end)

    def taggings(self, save):
        """Each tag, the span in which it was given, and until when it surely stayed."""
        given = [(op.tag, op.begin, op.end) for op in save.aimed if op.kind == "tag" and op.rc == 0]
        for tag, begin, end in given + [(save.tag, save.begin, save.begin)] * bool(save.tag):
            ends = [o for o in save.aimed if o.kind == "untag" and o.tag == tag and o.reach > begin]
            yield tag, begin, end, min((op.begin for op in ends), default=inf)

    def shelters(self, save, thins):
        """When it was surely tagged or being read, or about to be found intact for that."""
        spans = [(begin, end, until, not thins) for _, begin, end, until in self.taggings(save)]
        for op, sighting in save.sightings:
            if op.kind == "open":
                cuts = [o.begin for o in self.model.outages if o.end > op.begin]
                death = self.model.deaths.get(op.actor)
                until = min([op.closing, death.begin if death else inf, *cuts])
                spans.append((op.begin, op.end, until, not (thins and sighting["thinned"])))
        return [
            (begin if intact and begin > save.settled else end, until)
            for begin, end, until, intact in spans
        ]

    def policy_allows(self, op, save, until, thins):
        """Whether the checkpoints that may have been there let this retention take this one."""
        policy = self.policy if op.policy is None else op.policy
        others = [s for s in self.saves if s is not save and s.begin < until and s.gone > op.begin]
        newer = [other for other in others if other.begin > save.begin]
        if not newer or not (save.nan or any(not other.nan for other in newer)):
            return False
        if not any(s.step >= save.step and (save.nan or not s.nan) for s in others):
            return False  # it is the furthest, or the furthest that is sound
        guards_best = "keep-best" in policy | self.policy and not save.nan
        if guards_best and not any(not s.nan and s.loss <= save.loss for s in others):
            return False
        steps = len({other.step for other in newer})
        if thins:
            return "thin" in policy and steps >= int(policy["thin"].split(":")[1])
        if "keep-last" in policy:
            return steps >= int(policy["keep-last"]) or any(s.step == save.step for s in newer)
        return "max-size" in policy

    def may_be_taken(self, save, since, until, thins):
        shelters = self.shelters(save, thins)
        removals = [
            op for op in save.aimed if op.kind == "remove" and op.rc not in ANSWERS[op.kind]
        ]
        for op in self.retentions if thins else removals + self.retentions:
            begin, end = max(op.begin, since), min(op.reach, until)
            if has_gap(begin, end, [] if getattr(op, "force", False) else shelters) and (
                op.kind == "remove" or self.policy_allows(op, save, end, thins)
            ):
                return True
        return False

    def check_loss(self, save, losses, proofs, thins):
        """`losses` showed it missing or thinned, and `proofs` that it was not."""
        proofs = [op for op in proofs if op.begin > save.settled]
        first = min(
            (op for op in losses if op.begin > save.settled), key=lambda o: o.end, default=None
        )
        for op in [op for op in losses if op.begin < save.settled or op is first]:
            since = max((p.begin for p in proofs if p.begin < op.end), default=save.begin)
            since = since if op is first else save.begin
            taken = self.may_be_taken(save, since, op.end, thins)
            assert taken, f"nothing was entitled to take {brief(save)}, as {op} shows"
        if first:
            self.model.counts["thinned" if thins else "taken"] += 1
            for op in proofs:
                assert op.begin < first.end, f"{brief(save)} came back: {first}, {op}"

    def check_stale(self, op):
        """A reader loses its checkpoint only to force, or with its daemon."""
        since = self.model.ops[op.follows or op.op].begin
        named = op.kind == "read" or op.which.startswith("id:")
        forced = any(
            other.force and other.begin < op.end and other.reach > since
            for other in self.ops
            if other.kind == "remove" and (other.target == op.target or not named)
        )
        assert forced or self.model.outage_between(since, op.end), f"taken from its reader: {op}"

    def check_tags(self, save):
        if any(op.kind == "remove" and op.force for op in save.aimed):
            return
        for tag, _, since, until in self.taggings(save):
            for op, sighting in save.sightings:
                assert tag in sighting["tags"] or not since < op.begin < op.end < until, (
                    f"{brief(save)} has lost the tag {tag}: {op}"
                )

    def check(self):
        for op in self.ops:
            if op.rc == STALE:
                self.check_stale(op)
        newest_id = 0
        for save in self.saves:
            ids = {sighting["id"] for _, sighting in save.sightings}
            ids |= {save.id} if save.rc == 0 else set()
            assert len(ids) <= 1 and all(n > newest_id for n in ids), f"{brief(save)} has id {ids}"
            newest_id = max([newest_id, *ids])
            assert not ids or save.rc != FULL, f"{brief(save)} was refused, and is there"

            self.check_loss(save, save.misses, [op for op, _ in save.sightings], thins=False)
            thinned = [op for op, sighting in save.sightings if sighting["thinned"]]
            whole = [op for op, sighting in save.sightings if not sighting["thinned"]]
            self.check_loss(save, thinned, whole, thins=True)
            self.check_tags(save)
            self.model.counts["durable"] += save.durable < inf


def brief(save):
    return f"step {save.step} of {save.run} (operation {save.op}, line {save.begin + 1})"
