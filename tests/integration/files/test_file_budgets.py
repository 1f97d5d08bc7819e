"""A small file cannot make ckpt take much memory, and a dense but honest one still opens.

The fixed limits of docs/file-formats.md are in tests/unit/formats/test_limits.c.
"""

import json
import pickle
import zipfile

import numpy as np
import pytest
from harness import capped
from inspection import value, write_pickle
from series import MIB

pytestmark = pytest.mark.unsanitized("caps memory below what ASan maps")

LITTLE, BUDGET = capped(24 * MIB), capped(192 * MIB)
OF_MEMORY, OF_WORK = "more memory than 128 times", "more than 32 steps"
OBJECT_HEADER = b"\x93NUMPY\1\0\x19\0{'descr':'|O','shape':()}"
DOUBLED = b"2\x86"  # x = (x, x)


def write_npz(path, opcodes, members=1):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for number in range(members):
            archive.writestr(f"{number}.npy", OBJECT_HEADER + b"\x80\4" + opcodes)
    return path


def nones(count):
    return pickle.dumps([None] * count, protocol=4)


def refusal(store, path, cap):
    return store.ckpt("show", path, status=2, **cap).stderr


@pytest.mark.parametrize(
    ("repeated", "times", "cause"),
    [
        (b"N0", 4 * MIB, OF_MEMORY),
        (b"N", 4 * MIB, OF_MEMORY),
        (b"N\x94a", 4 * MIB, OF_MEMORY),
        (b"\x8c\xff" + b"x" * 255 + b"0", MIB // 2, OF_MEMORY),
        (b"\x98", 40 * MIB, OF_WORK),
        (b"\x98" * 30 + b"\xff", MIB, "no opcode"),
    ],
    ids=["dropped", "stacked", "listed", "text", "idle", "damaged"],
)
def test_a_deflated_flood_is_refused_before_it_is_held(store, tmp_path, repeated, times, cause):
    path = write_npz(tmp_path / "a.npz", b"]" + repeated * times + b".")
    assert cause in refusal(store, path, LITTLE)


def test_what_follows_a_deflated_pickle_is_not_held(store, tmp_path):
    path = write_npz(tmp_path / "a.npz", b"K\7." + bytes(32 * MIB))
    assert store.json("cat", path, "0", **LITTLE)["value"] == 7


@pytest.mark.parametrize(
    "opcodes", [nones(200_000), b"N" + DOUBLED * 16 + b"."], ids=["lists", "references"]
)
def test_the_members_of_an_archive_have_one_budget(store, tmp_path, opcodes):
    assert OF_MEMORY in refusal(store, write_npz(tmp_path / "a.npz", opcodes, 100), BUDGET)


def test_calls_that_build_nothing_are_counted(store, tmp_path):
    wrapped = b"ctorch._utils\n_rebuild_parameter\nq\1" + b"h\1" * 160 + b"N" + b"\x85R" * 160
    (path := tmp_path / "a.pkl").write_bytes(b"\x80\2" + wrapped + DOUBLED * 30 + b".")
    assert OF_WORK in refusal(store, path, LITTLE)


def test_keys_past_their_limit_are_refused_before_they_are_kept(store, tmp_path):
    path = write_pickle(tmp_path / "a.pkl", {"k" * 100_000: dict.fromkeys(range(5000))})
    assert "256 MiB" in refusal(store, path, LITTLE)


def test_a_bad_file_gains_nothing_from_its_neighbours_and_takes_nothing(store, tmp_path):
    (folder := tmp_path / "folder").mkdir()
    np.save(folder / "a.npy", np.zeros(16 * MIB, np.uint8))
    write_npz(folder / "b.npz", nones(200_000), 100)
    write_pickle(folder / "c.pkl", {"log": [None] * 100_000, "w": np.ones(3)})
    done = store.ckpt("show", "--json", folder, status=2, **capped(224 * MIB))
    assert "b.npz" in done.stderr and OF_MEMORY in done.stderr
    assert [each["file"] for each in json.loads(done.stdout)["documents"]] == ["a.npy", "c.pkl"]


def test_the_densest_pickle_opens(store, tmp_path):
    """Just past a power of two, a growing list has wasted the most."""
    path = write_pickle(tmp_path / "a.pkl", {"log": [None] * (2 * MIB + 1), "step": 7})
    assert value(store, path, "step") == 7


def test_a_million_equal_numbers_open_though_compressed(store, tmp_path):
    np.savez_compressed(tmp_path / "a.npz", state={"log": [0.0] * 1_000_000, "step": 7})
    assert value(store, tmp_path / "a.npz", "state.step") == 7


def test_arrays_of_zeros_open_however_well_they_compress(store, tmp_path):
    zeros = {name: np.zeros(50 * MIB, np.uint8) for name in "abc"}
    np.savez_compressed(tmp_path / "a.npz", pickled=zeros | {"step": 7}, plain=zeros["a"])
    assert value(store, tmp_path / "a.npz", "pickled.c", "--slice", "-2:") == [0, 0]


def test_integers_of_any_size_keep_their_digits(store, tmp_path):
    numbers = [sign * (10**power + 1) for sign in (1, -1) for power in (19, 31, 32, 48, 2400)]
    path = write_pickle(tmp_path / "a.pkl", dict.fromkeys(numbers))
    assert [each["key"] for each in store.json("show", path)["values"]] == list(map(str, numbers))


def test_a_flood_of_tiny_containers_is_one_value(store, tmp_path):
    def write(name, last):
        log = [{} for _ in range(300_000)] + [{last: 1}]
        return write_pickle(tmp_path / name, {"log": log, "step": 7})

    a, b = write("a.pkl", "loss"), write("b.pkl", "lose")
    assert [row["key"] for row in store.json("du", a, **BUDGET)["subtrees"]] == ["log", "step"]
    (change,) = store.json("diff", a, b, status=1, **BUDGET)["changed"]
    assert change["key"] == "log" and change["after"].startswith("[{}, {}")
    assert value(store, a, "log.300000.loss") == 1


def test_du_sums_countless_small_subtrees(store, tmp_path):
    path = write_pickle(tmp_path / "a.pkl", [np.ones(3), *([] for _ in range(300_000))])
    rows = store.json("du", path, **BUDGET)["subtrees"]
    assert [(row["name"], row["disk_bytes"]) for row in rows] == [
        ("(300000 small)", 300_000),
        ("0", 24),
    ]


def test_keys_past_their_number_are_refused(store, tmp_path):
    path = write_pickle(tmp_path / "a.pkl", [np.ones(3), *[None] * 2**22])
    assert "limit of 4194304" in refusal(store, path, capped(640 * MIB))
