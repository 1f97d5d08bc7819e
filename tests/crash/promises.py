"""What a store must hold, whatever has happened to it.

A store is seen as facts: ("checkpoint", RUN, STEP) is a Checkpoint, ("policy", RUN) a policy, and
so on. An absent one is None. Promises give, for each fact, the values that it may have.
"""

import dataclasses
import errno
import json
import struct
from typing import NamedTuple

from wire import Refused, sized, varint

DTYPES = {"float32": "float32", "uint16": "bfloat16", "int32": "int32"}
UNREADABLE = "unreadable"


class Part(NamedTuple):
    layout: bytes
    stream: bytes

    def __repr__(self):
        return f"<{len(self.stream)} bytes, {hash(self) & 0xFFFF:04x}>"


def part_of(tensors):
    """A folder with a file for each tensor."""
    blobs = files = varint(len(tensors))
    for number, (name, tensor) in enumerate(tensors.items()):
        size = varint(tensor.nbytes)
        blobs += sized(DTYPES[tensor.dtype.name]) + varint(tensor.itemsize) + size + sized(name)
        files += sized(name) + b"\0" + varint(0o644) + varint(1) + varint(number) + b"\0" + size
    return Part(b"\2" + blobs + files, b"".join(tensor.tobytes() for tensor in tensors.values()))


class Checkpoint(NamedTuple):
    parts: dict  # by rank
    complete: bool = True
    tags: tuple = ()


@dataclasses.dataclass(frozen=True)
class Promises:
    facts: dict = dataclasses.field(default_factory=dict)
    ids: dict = dataclasses.field(default_factory=dict)  # acknowledged, by (run, step)
    freed: frozenset = frozenset()  # packs that an acknowledged GC has removed
    served: bool = False  # a daemon has answered, so the store bears its format

    def allowing(self, changes):
        """While these changes are under way, or after they failed."""
        both = {fact: [*self.facts.get(fact, [None]), new] for fact, new in changes.items()}
        return dataclasses.replace(self, facts=self.facts | both)

    def holding(self, changes):
        facts = self.facts | {fact: [new] for fact, new in changes.items()}
        return dataclasses.replace(self, facts=facts)


def read_part(wire, rank):
    try:
        size = wire.call("layout", rank=rank)["layout_bytes"]
        layout = wire.body[:size]
        wire.call("chunks", rank=rank, first=0)
        total = sum(size for size, _ in struct.iter_unpack("<32xII", wire.body))
        wire.attach(wire.call("read", struct.pack("<QQ", 0, total), rank=rank))
        stream = b""
        while len(stream) < total:
            wire.call("more", consumed=len(stream))
            stream += wire.body
        return Part(layout, stream)
    except Refused as refusal:
        assert refusal.code == errno.EBADMSG, refusal
        return UNREADABLE


def observe(wire):
    """The store's facts and ids, with every part read back."""
    facts, ids = {}, {}
    for run in (item["run"] for item in wire.call("runs")["items"]):
        facts["run", run] = True
        if (policy := wire.call("policy", run=run))["source"] == "run":
            facts["policy", run] = policy["policy"]
        for item in wire.call("list", run=run)["items"]:
            key = run, item["step"]
            assert key not in ids, f"{key} is there twice"
            ids[key] = item["id"]
            wire.call("open", run=run, which=f"id:{item['id']}")
            parts = {rank: read_part(wire, rank) for rank in item["parts"]}
            facts[("checkpoint", *key)] = Checkpoint(parts, item["complete"], (*item["tags"],))
            facts[("damaged", *key)] = item["damaged"] or None
    try:
        wire.call("open", run="no such run")  # lets go of the last one
    except Refused as refusal:
        assert refusal.code == errno.ESRCH, refusal
    return facts, ids


def is_unreadable(checkpoint):
    return checkpoint and UNREADABLE in checkpoint.parts.values()


def check_allowed(facts, promises):
    for fact in facts | promises.facts:
        allowed = promises.facts.get(fact, [None])
        if fact[0] == "damaged" and is_unreadable(facts.get(("checkpoint", *fact[1:]))):
            allowed = [*allowed, True]  # any earlier read may have marked it
        assert facts.get(fact) in allowed, f"{fact} is {facts.get(fact)}, and not one of {allowed}"


def check_facts(wire, promises):
    """Gives the promises that hold now that a client has seen the store."""
    facts, ids = observe(wire)
    check_allowed(facts, promises)
    for (run, step), given in promises.ids.items():
        assert ids.get((run, step), given) == given, f"{run}@{step} has another id than {given}"
    for run in {run for run, _ in promises.ids if facts.get(("run", run))}:
        highest = max(given for (name, _), given in promises.ids.items() if name == run)
        assert wire.call("next_id", run=run)["id"] > highest, f"{run} gives out an id again"

    # Reading a checkpoint is what marks its damage, so what was listed before is no promise.
    seen = {fact: facts.get(fact) for fact in promises.facts if fact[0] != "damaged"}
    return dataclasses.replace(promises.holding(seen), ids=promises.ids | ids)


def files_on(store, section):
    return sorted((store.path / section).iterdir())


def check_files(store, promises):
    """Before a daemon has touched them."""
    if promises.served:
        stamp = store.path / "format"
        assert stamp.exists() and stamp.read_bytes().startswith(b"CKPTSTOR"), "no format"
    back = [name for name in promises.freed if (store.path / "packs" / name).exists()]
    assert not back, f"the space of {back} was reported free"


def records_in(pack):
    """Each record's digest, and its base's or None."""
    data = pack.read_bytes()
    table = data[-48 - struct.unpack("<Q", data[-16:-8])[0] : -48]
    while table:
        has_base = table[3] >= 3
        yield table[20:52], table[52:84] if has_base else None
        table = table[88 if has_base else 56 :]


def chunks_in(manifest):
    data = manifest.read_bytes()
    blocks = data[64 + struct.unpack_from("<Q", data, 24)[0] + 8 :]
    assert len(blocks) <= 16 + 128 * 40, "this reads one block"
    return {digest for (digest,) in struct.iter_unpack("<8x32s", blocks[8:-8])}


def check_no_leak(store):
    """By the files alone: there is one record of each chunk that is needed, and nothing else."""
    cited = set()
    for commit in files_on(store, "commits"):
        data = commit.read_bytes()
        parts = json.loads(data[28 : 28 + struct.unpack_from("<I", data, 24)[0]])["parts"]
        cited |= {store.path / "manifests" / f"{part['manifest']:016x}.manifest" for part in parts}
    assert set(files_on(store, "manifests")) == cited, "a manifest leaks"
    assert not files_on(store, "drafts"), "a draft leaks"
    packs = files_on(store, "packs")
    assert {file.stem for file in files_on(store, "damage")} <= {pack.stem for pack in packs}, (
        "a damage file leaks"
    )

    records = [record for pack in packs for record in records_in(pack)]
    bases, needed = dict(records), set()
    for digest in set().union(*map(chunks_in, cited)):
        while digest and digest not in needed:
            needed.add(digest)
            digest = bases[digest]
    assert len(records) == len(needed), f"{len(records) - len(needed)} records leak"


def collect(wire):
    reply = wire.call("gc")
    assert "warning" not in reply, reply


def check_collected(store, promises):
    """After a GC. A pack with damage is left as it is."""
    checkpoints = [v[0] for f, v in promises.facts.items() if f[0] == "checkpoint"]
    if not any(map(is_unreadable, checkpoints)):
        check_no_leak(store)
        assert store.wire.call("verify")["damaged"] == []


def check_store(store, promises):
    """All that is promised of a daemon on a sound disk. It leaves the store empty."""
    wire = store.wire
    promises = check_facts(wire, promises)
    collect(wire)
    check_collected(store, promises)

    # References that were counted twice show only once their checkpoints go.
    for item in wire.call("runs")["items"]:
        wire.call("remove_run", run=item["run"], force=True)
    collect(wire)
    left = [
        file for section in ("packs", "manifests", "damage") for file in files_on(store, section)
    ]
    assert not left, f"an empty store keeps {left}"
