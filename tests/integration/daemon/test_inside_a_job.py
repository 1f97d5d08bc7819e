"""A daemon that starts inside a scheduler's job: its signals, bindings and memory limit."""

import os
import resource
import signal
import subprocess

import pytest
from command_line import put, steps
from harness import BUILD, PATIENCE_S

MIB = 1 << 20


def test_a_warning_to_the_whole_job_leaves_the_daemon_for_the_last_save(store):
    daemon = store.start()
    for step, name in enumerate(["HUP", "USR1", "USR2", "ALRM", "XCPU", "RTMIN"]):
        daemon.send_signal(getattr(signal, f"SIG{name}"))
        put(store, "run", step, "--no-start")
    assert steps(store, "run") == list(range(6))
    daemon.send_signal(signal.SIGQUIT)
    assert daemon.wait(PATIENCE_S) == 0


def test_a_daemon_does_not_keep_the_bindings_of_the_rank_that_started_it(store, other):
    cores = os.sched_getaffinity(0)
    hard = resource.getrlimit(resource.RLIMIT_FSIZE)[1]

    def bind():
        os.sched_setaffinity(0, [min(cores)])
        resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, hard))

    assert store.json("status", preexec_fn=bind)["workers"] == other.json("status")["workers"]
    assert os.sched_getaffinity(store.pid) >= cores
    assert resource.prlimit(store.pid, resource.RLIMIT_FSIZE) == (hard, hard)

    # Whoever starts a daemon by hand means the binding for it.
    store.stop()
    assert len(os.sched_getaffinity(store.start(preexec_fn=bind).pid)) == 1


V1, V2 = "5:cpu:/other\n4:memory:/job/step\n0::/\n", "0::/job/step\n"


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        (V2, {"job/step/memory.max": 512 * MIB, "job/memory.max": 768 * MIB}),
        (V2, {"job/step/memory.max": "max", "job/memory.max": 512 * MIB}),
        (V1, {"memory/job/memory.limit_in_bytes": 512 * MIB}),
        (V1, {"memory/memory.limit_in_bytes": 512 * MIB}),
    ],
    ids=["v2", "v2 parent", "v1 parent", "v1 container"],
)
def test_staging_is_a_quarter_of_the_tightest_cgroup_limit(store, tmp_path, membership, limits):
    (tmp_path / "membership").write_text(membership)
    for name, limit in limits.items():
        (file := tmp_path / "cgroup" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"{limit}\n")
    enter = ["unshare", "--mount", *([] if os.geteuid() == 0 else ["--map-root-user"])]
    script = "mount --bind cgroup /sys/fs/cgroup && mount --bind membership /proc/$$/cgroup"
    daemon = [BUILD / "ckptd", "--store", store.path, "--ready-fd", "1"]
    command = [*enter, "sh", "-c", f'{script} && exec "$@"', "sh", *daemon]
    store.children.append(child := subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE))
    with child.stdout:
        assert child.stdout.readline() == b"ready\n"
    assert store.json("status")["staging_bytes"] == 128 * MIB
