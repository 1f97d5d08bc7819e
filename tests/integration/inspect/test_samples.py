"""Files written by the real frameworks read as those frameworks read them."""

import hashlib
import re

import pytest
from harness import SAMPLES
from inspection import EXPECTED, findings, raw

pytestmark = pytest.mark.unsanitized("starts hundreds of processes, each slow under ASan")

FAULTS = {
    "torch/nan.pt": [("nan", "model.1.weight")],
    "torch/no_step.pt": [("missing-field", f"optimizer.state.{i}.step") for i in range(5)],
    "torch/orig_mod.pt": [("wrapper-prefix", "model._orig_mod")],
    "torch/scheduler_bound_method.pt": [("callable", "anneal_func")],
    "torch/views.pt": [("large-storage", "slice_of_unsaved")],
}


def key_in_file(sample, key):
    """Pickled namedtuples and Julia structs name no fields, so these go by position."""
    if sample.endswith(".pickle"):
        fields = {"count": "0", "mu": "1", "nu": "2"}
        return re.sub(r"(?<=^0\.)(count|mu|nu)", lambda match: fields[match[0]], key)
    return key.replace(".state.", ".1.") if sample.endswith(".bson") else key


@pytest.mark.parametrize("sample", EXPECTED)
def test_sample_matches_its_framework_from_disk_and_from_the_store(store, sample):
    store.ckpt("put", "run", SAMPLES / sample)
    for src in (SAMPLES / sample, "run"):
        shown = {(t["file"], t["key"]): t for t in store.json("show", src)["tensors"]}
        for entry in EXPECTED[sample]:
            key = key_in_file(sample, entry["key"])
            tensor = shown.pop((entry["file"], key))
            assert (tensor["dtype"], tensor["shape"]) == (entry["dtype"], entry["shape"])
            elements = raw(store, src, key, *(["--file", entry["file"]] if entry["file"] else []))
            assert hashlib.sha256(elements).hexdigest() == entry["sha256"], key
        assert not shown

        assert findings(store, src) == FAULTS.get(sample, [])
        for command in ("show", "du"):
            assert "KEY" in store.ckpt(command, src).stdout

    store.ckpt("edit", "run", "--into", "tree")
    store.ckpt("diff", SAMPLES / sample, "tree")
