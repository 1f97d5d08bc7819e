"""Trees that Python saves are compacted as files are."""

import ckptd
import ml_dtypes
import numpy as np
import pytest
from history import Chunks, digests, drift


@pytest.mark.parametrize("half", [ml_dtypes.bfloat16, np.float16])
def test_a_tree_becomes_deltas_and_roundings_and_loads_exactly(store, half):
    layers, trees = [drift(layer, pace=2e-5) for layer in range(2)], {}
    with ckptd.Run("run") as run:
        for step in range(1, 5):
            masters = [next(layer) for layer in layers]
            trees[step] = {"copies": [m.astype(half) for m in masters], "masters": masters}
            run.save(step, trees[step])
        run.wait()
        store.ckpt("compact", "--all")
        for step, tree in trees.items():
            loaded = run.load(step)
            for name, arrays in tree.items():
                assert [a.tobytes() for a in loaded[name]] == [a.tobytes() for a in arrays]

    chunks = Chunks(store)
    for step, depth in {1: 2, 2: 1, 3: 1, 4: 0}.items():
        for copy, master in zip(*trees[step].values(), strict=True):
            [digest] = digests(master)
            assert chunks.depth(digest) == depth
            assert chunks.rows[digests(copy.view("u2"))[0]]["base"] == digest
