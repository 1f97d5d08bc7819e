"""A store on a FUSE mount, whose locks another mount of the same folder does not see."""

import os
import subprocess

import pytest
from harness import BUILD, PATIENCE_S

pytestmark = pytest.mark.skipif(
    os.geteuid() != 0 and not os.environ.get("CI"), reason="mounting needs root"
)


def with_mount(tmp_path, folder, script):
    """Runs `script` with `folder` mounted at ./mount. The mount and its server end with it."""
    (tmp_path / "mount").mkdir(exist_ok=True)
    enter = ["unshare", "--mount", "--pid", "--fork", "--mount-proc"]
    command = [*enter, "sh", "-ec", f'bindfs "$1" mount; {script}', "sh", folder]
    env = os.environ | {"PATH": f"{BUILD}:{os.environ['PATH']}"}
    options = {"capture_output": True, "text": True, "timeout": PATIENCE_S}
    return subprocess.run(command, cwd=tmp_path, env=env, **options)


def test_it_is_refused_with_a_way_on(tmp_path):
    (backing := tmp_path / "backing").mkdir()
    (tmp_path / "file").write_text("weights")
    script = "ckpt put run file --store mount/store"
    refusal = with_mount(tmp_path, backing, script).stderr
    assert f'"allow_network_store = yes" to {tmp_path}/mount/store/ckptd.conf' in refusal
    (backing / "store/ckptd.conf").write_text("allow_network_store = yes\n")
    assert "Stored run@0" in with_mount(tmp_path, backing, script).stdout


def test_a_containers_own_root_is_accepted(tmp_path):
    # Each folder but the store's is bound from the host, so that the programs run.
    (tmp_path / "backing/store").mkdir(parents=True)
    script = """for path in /*; do mkdir -p "mount$path"
            if [ -d "$path" ]; then mount --rbind "$path" "mount$path"; fi; done
        CKPT_SOCKET= CKPT_STORE=/store chroot mount ckpt status"""
    done = with_mount(tmp_path, tmp_path / "backing", script)
    assert done.returncode == 0, done.stderr
