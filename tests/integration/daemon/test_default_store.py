"""Where a client that names no store keeps it, on a machine whose mounts the test arranges."""

import json
import os
import subprocess
import sys

import pytest
from harness import BUILD, PATIENCE_S, ROOT

pytestmark = pytest.mark.skipif(
    os.geteuid() != 0 and not os.environ.get("CI"), reason="mounting needs root"
)

HOME_STORE, LOCAL_STORE = "/run/home/.local/share/ckptd", "/var/tmp/ckptd-0"
SLURM_CONF = {"SLURM_CONF": "/run/slurm.conf"}

# The host's own folders are closed or hidden. The home is on FUSE, which counts as the network.
ARRANGE = """
mount -t tmpfs tmpfs /run
for path in /local /raid /scratch /localscratch /tmp; do
    if [ -d $path ]; then mount --rbind -o ro $path $path; fi
done
for path in /etc/slurm /etc/tmpfiles.d /usr/lib/tmpfiles.d; do
    if [ -d $path ]; then mount -t tmpfs tmpfs $path; fi
done
cd /run
mkdir -p home server systemd/system tmpfiles.d
bindfs server home
echo weights >file
echo ready
read line
"""
NEW_DISK = """image=$(mktemp -p /run); mkfs.ext4 -q $image 256M
mount -o loop $image /var/tmp; chmod 1777 /var/tmp"""


class Machine:
    """Its mounts and its daemons end with the process that holds its namespaces."""

    def __init__(self):
        enter = ["unshare", "--mount", "--pid", "--fork", "--mount-proc"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.holder = subprocess.Popen([*enter, "sh", "-ec", ARRANGE], **pipes)
        assert self.holder.stdout.readline() == b"ready\n"
        self.env = {
            "HOME": "/run/home",
            "PATH": f"{BUILD}:{os.environ['PATH']}",
            "PYTHONPATH": str(ROOT / "client/python"),
            "CKPT_LIBRARY": os.environ["CKPT_LIBRARY"],
        }

    def run(self, script, fails=False):
        spaces = f"/proc/{self.holder.pid}/ns"
        enter = ["nsenter", f"--mount={spaces}/mnt", f"--pid={spaces}/pid_for_children"]
        options = {"capture_output": True, "text": True, "timeout": PATIENCE_S, "env": self.env}
        done = subprocess.run([*enter, "sh", "-ec", f"cd /run; {script}"], **options)
        assert bool(done.returncode) == fails, done.stdout + done.stderr
        return done.stderr if fails else done.stdout

    def put(self):
        """Gives the store that it went to."""
        return json.loads(self.run("ckpt put run file >&2; ckpt status --json"))["store"]

    def refusal(self):
        return self.run("ckpt put run file", fails=True)


@pytest.fixture
def machine():
    made = Machine()
    made.run(NEW_DISK)
    yield made
    made.holder.communicate(timeout=PATIENCE_S)


@pytest.mark.parametrize("home", ["/run/home", "/run/memory"])
def test_a_home_that_cannot_hold_it_gives_way_to_a_private_folder_on_a_disk(machine, home):
    machine.env["HOME"] = home
    assert machine.put() == LOCAL_STORE
    assert machine.run(f"stat -c %a {LOCAL_STORE}") == "700\n"


def test_a_home_on_a_disk_holds_it_unless_that_is_cleaned(machine):
    machine.env["HOME"] = "/var/tmp/home"
    assert machine.put() == "/var/tmp/home/.local/share/ckptd"
    machine.env["XDG_DATA_HOME"] = "/var/tmp/data"
    machine.run("echo 'D /var/tmp/data' >tmpfiles.d/data.conf")
    assert machine.put() == LOCAL_STORE


def test_a_store_that_is_in_the_home_already_is_found(machine):
    machine.run(f"mkdir -p {HOME_STORE}; echo 'allow_network_store = yes' >{HOME_STORE}/ckptd.conf")
    assert machine.put() == HOME_STORE
    machine.run(f"rm {HOME_STORE}/ckptd.conf")
    assert machine.put() == HOME_STORE

    machine.env["HOME"] = "/run/memory"
    machine.run("ckpt put old file --store ~/.local/share/ckptd")
    assert "old" in machine.run("ckpt ls") and "is in memory" in machine.refusal()


@pytest.mark.parametrize(
    ("arrange", "env", "reason"),
    [
        ("echo 'q /var/tmp 1777 root root 30d' >tmpfiles.d/tmp.conf", {}, "systemd-tmpfiles"),
        ("echo 'R! /var/tmp/*' >tmpfiles.d/boot.conf", {}, "systemd-tmpfiles"),
        ("true", {"SLURM_TMPDIR": "/var/tmp/"}, "ends with the job"),
        ("private 7/.7/_var_tmp", {"SLURM_JOB_ID": "7"}, "ends with the job"),
        ("private unit/tmp", {}, "private to a job or a container"),
        ("echo include site >slurm.conf; echo ' epilog = /clean' >site", SLURM_CONF, "epilog"),
        ("echo Include /run/absent >slurm.conf", SLURM_CONF, "epilog"),
        ("true", {"SLURM_JOB_ID": "7"}, "epilog"),  # as in a container, which has no slurm.conf
    ],
)
def test_a_disk_that_may_be_wiped_needs_a_mirror_or_the_users_word(machine, arrange, env, reason):
    private = "private() { install -d -m 1777 /var/tmp/$1; mount --bind /var/tmp/$1 /var/tmp; }"
    machine.run(f"{private}; {arrange}")
    machine.env |= env
    refusal = machine.refusal()
    assert LOCAL_STORE in refusal and reason in refusal
    machine.run("CKPT_MIRROR=/run/home/mirror ckpt put mirrored file")

    # The store can be read now, and lasts no better for that.
    assert "mirrored" in machine.run("ckpt ls") and machine.refusal() == refusal
    machine.run(refusal[refusal.index("export CKPT_STORE=") :] + "ckpt put run file")


def test_rules_that_delete_nothing_of_it_do_not_count(machine):
    machine.run("""cd /etc/tmpfiles.d; echo 'q /var/tmp 1777 root root -' >tmp.conf
        echo '#q /var/tmp - - - 1d' >>tmp.conf; echo 'R! /var/tmp/systemd-private-*' >>tmp.conf
        cd /run; echo 'q /var/tmp 1777 root root 30d' >tmpfiles.d/tmp.conf
        printf '#Epilog=/a\nEpilogMsgTime=2\n' >site; echo Include site >slurm.conf""")
    machine.env |= SLURM_CONF | {"SLURM_JOB_ID": "7"}
    assert machine.put() == LOCAL_STORE


@pytest.mark.parametrize("arrange", ["mount -t tmpfs tmpfs /var/tmp", "chmod -t /var/tmp"])
def test_with_no_disk_to_trust_the_error_has_the_line_to_set(machine, arrange):
    machine.run(arrange)
    machine.env["CKPT_MIRROR"] = "/run/home/mirror"
    assert "export CKPT_STORE=" in machine.refusal()
    machine.env["HOME"] = "/run/memory"
    assert machine.put() == "/run/memory/.local/share/ckptd"

    # Listing a remote needs no store.
    machine.env["HOME"] = "/run/home"
    assert "run" in machine.run("ckpt ls --remote $CKPT_MIRROR")


def test_names_that_are_not_the_users_alone_are_passed_over_for_good(machine):
    machine.run("""cd /var/tmp; install -d -o nobody ckptd-0; touch ckptd-0/format
        mkdir own; ln -s own ckptd-0.1; mkdir -m 777 ckptd-0.2""")
    assert machine.put() == f"{LOCAL_STORE}.3"
    assert "another user's" in machine.run(f"CKPT_STORE={LOCAL_STORE} ckpt ls", fails=True)
    machine.run("cd /var/tmp; rm -r ckptd-0 ckptd-0.1 ckptd-0.2")
    assert machine.put() == f"{LOCAL_STORE}.3"


@pytest.mark.unsanitized("loads libckpt into Python")
def test_a_run_of_another_node_or_of_a_wiped_store_does_not_start_again_in_silence(machine):
    def train(options="", **expected):
        program = f"""import ckptd
run = ckptd.Run("r", {options}); print(step := run.resume({{}})); run.save(step, {{}}).wait()"""
        return machine.run(f"{sys.executable} -c '{program}'", **expected)

    assert train() + train() == "0\n1\n"
    machine.run("ckpt rm --run r")
    assert train() == "0\n"
    machine.run(NEW_DISK)
    assert f'run "r" was saved to {LOCAL_STORE} on {os.uname().nodename}' in train(fails=True)
    assert train("restart=True") + train() == "0\n1\n"
