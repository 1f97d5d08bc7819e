"""Input past each limit of docs/limits.md is refused by name, with memory capped on both sides.

Those that only a tree can pass are in tests/unit/lib/test_limits.c and test_state.c.
"""

import contextlib
import json
import os
import resource
import signal
import subprocess
import uuid
from pathlib import Path

import pytest
from harness import BUILD, PATIENCE_S, Store, capped, wait_until
from series import MIB, get, put
from wire import Refused, Wire, file_layout, frame, sized, varint

pytestmark = pytest.mark.unsanitized("caps memory below what ASan maps")

TIB = 1 << 40
DAEMON_BYTES, CLIENT_BYTES = 512 * MIB, 256 * MIB

# One call of one function, which would take many minutes.
SLOW_QUERY = "SELECT ltrim(hex(zeroblob(1000000)), printf('%.*c', 100000, 'x') || '0')"


class CappedStore(Store):
    def start(self, *args, open_files=None):
        return super().start("--workers", 2, *args, **capped(DAEMON_BYTES, open_files))

    def ckpt(self, *args, **options):
        return super().ckpt(*args, **capped(CLIENT_BYTES), **options)

    def refusal(self, *args):
        return self.ckpt(*args, status=2).stderr


@pytest.fixture
def daemon(tmp_path):
    """The same daemon serves what it had after each refusal, and holds nothing for it."""
    store = CappedStore(tmp_path / "store")
    child = store.start()
    try:
        put(store, "kept", b"kept")
        yield store
        assert get(store, "kept") == b"kept"
        assert child.poll() is None
        wait_until(lambda: not store.json("status")["saves"], "no save is open")
    finally:
        store.close()


def query_processes(pid):
    children = []
    for task in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(OSError):
            children += map(int, (task / "children").read_text().split())
    return children


def begin_slow_query(store):
    """Gives the connection, and the query's process once that is inside the function."""

    def ticks(pid):
        return int(Path(f"/proc/{pid}/stat").read_text().split()[13])

    wire = Wire(store)
    wire.socket.sendall(frame(json.dumps({"op": "sql", "query": SLOW_QUERY}).encode()))
    [pid] = wait_until(lambda: query_processes(store.pid), "the query has begun")
    wait_until(lambda: ticks(pid) >= 20, "the query is at work")
    return wire, pid


@pytest.fixture(scope="module", autouse=True)
def stuck_query(tmp_path_factory):
    """Begun before all other tests, and stopped, so that its 30 seconds cost the least."""
    store = CappedStore(tmp_path_factory.mktemp("stuck") / "store")
    store.start()
    try:
        wire, pid = begin_slow_query(store)
        os.kill(pid, signal.SIGSTOP)
        with wire:
            yield store, wire
    finally:
        store.close()


def offer(wire, layout=None, **fields):
    checkpoint = {"run": "run", "uuid": str(uuid.uuid4())} | fields
    return wire.call("save", layout or file_layout("data", 4), checkpoint=checkpoint)


def names(count, value=None, prefix="n"):
    listed = [f"{prefix}{i}" for i in range(count)]
    return listed if value is None else dict.fromkeys(listed, value)


def rules(kind, count, name="loss"):
    best = kind == "keep_best"
    rule = {"metric": name, "mode": "min", "count": 1} if best else {"glob": name, "keep": 1}
    return {"policy": {kind: [rule] * count}}


def flags(flag, pattern, count):
    return [f"--{flag}={pattern.format(i)}" for i in range(count)]


# The limit, then a save's fields and a command line that have so much of it.
PUT, POLICY = ["put", "run", __file__], ["policy", "run"]
COUNTED = {
    "run's name": (1024, lambda n: {"run": "r" * n}, lambda n: ["put", "r" * n, __file__]),
    "tag": (256, lambda n: {"tags": ["t" * n]}, lambda n: [*PUT, "--tag", "t" * n]),
    "metric's name": (
        256,
        lambda n: {"metrics": {"m" * n: 1}},
        lambda n: [*PUT, "--metric", "m" * n + "=1"],
    ),
    "metadata key": (
        256,
        lambda n: {"meta": {"k" * n: "v"}},
        lambda n: [*PUT, "--meta", "k" * n + "=v"],
    ),
    "thin pattern": (
        256,
        lambda n: rules("thin", 1, "g" * n),
        lambda n: [*POLICY, "--thin", "g" * n + ":1"],
    ),
    "tags": (256, lambda n: {"tags": names(n)}, lambda n: PUT + flags("tag", "t{}", n)),
    "metrics": (
        4096,
        lambda n: {"metrics": names(n, 1)},
        lambda n: PUT + flags("metric", "m{}=1", n),
    ),
    "metadata keys": (
        4096,
        lambda n: {"meta": names(n, "v")},
        lambda n: PUT + flags("meta", "k{}=v", n),
    ),
    "keep-best rules": (
        32,
        lambda n: rules("keep_best", n),
        lambda n: POLICY + flags("keep-best", "loss{}", n),
    ),
    "thin rules": (32, lambda n: rules("thin", n), lambda n: POLICY + flags("thin", "g{}:1", n)),
    "ranks": (65536, lambda n: {"ranks": n}, None),
}


@pytest.mark.parametrize("what", COUNTED)
def test_the_limit_is_accepted_and_one_more_is_refused(daemon, what):
    limit, fields, command = COUNTED[what]
    with Wire(daemon) as wire:
        with pytest.raises(Refused, match=rf"\b{limit}\b"):
            offer(wire, **fields(limit + 1))
        wire.save(**{"run": "wire", "data": b"data"} | fields(limit))
    if command:
        assert str(limit) in daemon.refusal(*command(limit + 1))
        daemon.ckpt(*command(limit))


@pytest.mark.parametrize(
    ("name", "cause"), [("a@b", "@"), ("a\tb", "control"), ("a\x85", "control")]
)
def test_a_runs_name_has_no_at_sign_or_control_character(daemon, name, cause):
    assert cause in daemon.refusal("put", name, __file__)
    with Wire(daemon) as wire, pytest.raises(Refused, match=cause):
        offer(wire, run=name)


def test_a_runs_name_is_utf_8(daemon):
    assert "UTF-8" in daemon.refusal("put", os.fsdecode(b"a\xff"), __file__)


def test_metadata_past_its_size_is_refused(daemon):
    assert "1 MiB" in daemon.refusal(*PUT, *flags("meta", "k{}=" + "v" * 100_000, 11))
    daemon.ckpt(*PUT, *flags("meta", "k{}=" + "v" * 100_000, 10))


@pytest.mark.parametrize(
    ("field", "count", "value", "limit"),
    [
        ("tags", 200, None, "256"),
        ("metrics", 3000, 1, "4096"),
        ("meta", 6, "v" * 100_000, "1 MiB"),
    ],
    ids=["tags", "metrics", "meta"],
)
def test_ranks_cannot_pass_a_limit_together(daemon, field, count, value, limit):
    attempt = {"uuid": str(uuid.uuid4()), "step": 1, "ranks": 2}
    with Wire(daemon) as wire:
        wire.save("run", b"part", rank=0, **attempt, **{field: names(count, value, "a")})
        with pytest.raises(Refused, match=limit):
            wire.save("run", b"part", rank=1, **attempt, **{field: names(count, value, "b")})


def test_tags_cannot_pass_their_limit_one_by_one(daemon):
    daemon.ckpt(*PUT, *flags("tag", "t{}", 256))
    assert "256" in daemon.refusal("tag", "run", "another")


def empty_blobs(count):
    return b"\1" + varint(count) + (sized("") + varint(1) + varint(0) + sized("")) * count + b"\0"


def empty_files(count):
    return b"\1\0" + varint(count) + (sized("f") + b"\0" + varint(0o644) + varint(0)) * count


@pytest.mark.parametrize(
    ("layout", "limit"),
    [
        (lambda: file_layout("data", 16 * TIB + 1), "16 TiB"),
        (lambda: empty_blobs(2_097_153), "2097152"),
        (lambda: empty_files(1_048_577), "1048576"),
        (lambda: bytes(224 * MIB + 1), "224 MiB"),
        (lambda: file_layout("n" * 4096, 4), "4095"),
    ],
    ids=["bytes", "tensors", "files", "keys", "name"],
)
def test_the_daemon_refuses_a_part_past_a_limit(daemon, layout, limit):
    with Wire(daemon) as wire, pytest.raises(Refused, match=limit):
        offer(wire, layout())


def test_put_refuses_too_many_bytes_without_reading_them(daemon, tmp_path):
    (folder := tmp_path / "holes").mkdir()
    for number in range(17):
        with open(folder / str(number), "wb") as file:
            file.truncate(TIB)
    try:
        assert "16 TiB" in daemon.refusal("put", "run", folder)
    finally:
        for file in folder.iterdir():
            file.unlink()


def test_put_refuses_too_many_files(daemon, tmp_path):
    """Links make a billion of them."""
    (below := tmp_path / "file").touch()
    for level in range(3):
        (folder := tmp_path / str(level)).mkdir()
        for number in range(1000):
            (folder / str(number)).symlink_to(below)
        below = folder
    assert "1048576" in daemon.refusal("put", "run", folder)


def test_put_refuses_a_name_past_its_limit(daemon, tmp_path):
    (tmp_path / "deep").mkdir()
    folder = os.open(tmp_path / "deep", os.O_PATH)
    for _ in range(17):
        os.mkdir("d" * 255, dir_fd=folder)
        below = os.open("d" * 255, os.O_PATH, dir_fd=folder)
        os.close(folder)
        folder = below
    os.close(folder)
    assert "4095" in daemon.refusal("put", "run", tmp_path / "deep")


@pytest.mark.parametrize("open_files", [256, None])
def test_one_user_gets_half_of_the_connections(tmp_path, open_files):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    share = min(4096, (open_files or limits[1]) // 4) // 2
    store = CappedStore(tmp_path / "store")
    with contextlib.ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 2 * share), limits[1]))
        store.start(open_files=open_files)
        stack.callback(store.close)
        wires = [stack.enter_context(Wire(store)) for _ in range(share)]
        assert f"the limit is {share}" in store.refusal("ls")
        wires.pop().close()
        wait_until(lambda: wires[0].call("status")["connections"] < share, "one has left")
        store.ckpt("ls")


NUMBERS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) "
WIDE = ", ".join(f"zeroblob(1000000 + i) || {column}" for column in range(100))


@pytest.mark.parametrize(
    ("query", "limit"),
    [
        (NUMBERS + "SELECT hex(zeroblob(5000)) FROM n ORDER BY -i", "96 MiB"),
        (NUMBERS + f"SELECT length(max({WIDE})) FROM n LIMIT 1", "96 MiB"),
        (NUMBERS + "SELECT hex(zeroblob(5000)) FROM n", "48 MiB"),
        (NUMBERS + "SELECT printf('%.*c', 10000, char(1)) FROM n LIMIT 2000", "48 MiB"),
        ("SELECT hex(zeroblob(2000000))", "2 MiB"),
        ("SELECT " + ", ".join("1" * 65), "too many columns"),
    ],
    ids=["sorting", "one row", "rows", "escapes", "value", "columns"],
)
def test_a_query_past_a_limit_is_refused(daemon, query, limit):
    assert limit in daemon.refusal("sql", query)


@pytest.mark.parametrize("cause", ["its client leaves", "the daemon stops"])
def test_a_slow_function_ends_when_no_one_waits_for_it(tmp_path, cause):
    store = CappedStore(tmp_path / "store")
    store.start()
    wire, pid = begin_slow_query(store)
    with contextlib.closing(store), wire:
        if cause == "its client leaves":
            wire.close()
        else:
            store.stop()
            with pytest.raises(Refused, match="stopping"):
                wire.reply()
        wait_until(lambda: not Path(f"/proc/{pid}").exists(), "the query has ended")


def test_a_query_is_the_first_to_be_killed_when_memory_runs_out(store):
    store.start()
    wire, pid = begin_slow_query(store)
    with wire:
        assert int(Path(f"/proc/{pid}/oom_score_adj").read_text()) == 1000


def test_a_store_on_a_network_filesystem_is_refused_unless_the_user_insists(store, tmp_path):
    source = "#include <sys/vfs.h>\nint fstatfs(int fd, struct statfs *info)"
    source += "{ *info = (struct statfs){ .f_type = 0x6969 }; return 0; }"
    shim = tmp_path / "nfs.so"
    subprocess.run(["cc", "-shared", "-xc", "-o", shim, "-"], input=source, text=True, check=True)
    on_nfs = store.env | {"LD_PRELOAD": str(shim), "CKPT_INLINE": "1"}
    assert "network filesystem" in put(store, "run", b"data", status=2, env=on_nfs).stderr
    (store.path / "ckptd.conf").write_text("allow_network_store = yes\n")
    put(store, "run", b"data", env=on_nfs)


def test_a_machine_without_proc_is_refused(store):
    enter = ["unshare", "--mount", *([] if os.geteuid() == 0 else ["--map-root-user"])]
    script = 'mount -t tmpfs none /proc && echo hidden && exec "$@"'
    command = [*enter, "sh", "-c", script, "sh", BUILD / "ckptd", "--store", store.path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)
    if not done.stdout:
        pytest.skip("this user cannot mount")
    assert "needs /proc" in done.stderr and not store.path.exists()


def test_a_query_that_is_stuck_in_one_function_ends_at_the_limit_of_time(stuck_query):
    store, wire = stuck_query
    with pytest.raises(Refused, match="30 seconds"):
        wire.reply()
    assert query_processes(store.pid) == []
