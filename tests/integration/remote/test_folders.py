"""What is special about a folder as a remote."""

import os
import shutil
import struct
import subprocess

import pytest
from command_line import floats, put, steps
from harness import PATIENCE_S
from remotes import (
    Folder,
    fails,
    push_steps,
)


def test_a_share_that_is_not_mounted_is_no_empty_remote(store, tmp_path):
    put(store, "run", 1)
    (tmp_path / "file").touch()
    for path, words in {"share/runs": "mount or make", "file": "is no folder"}.items():
        for command in (["push", "run"], ["pull", "run"], ["ls", "run", "--remote"]):
            assert words in fails(store, *command, tmp_path / path)
    assert not (tmp_path / "share").exists()
    for address in "gs://bucket/runs", "host:runs":
        assert "s3://BUCKET/PREFIX" in fails(store, "push", "run", address)
    assert "empty" in fails(store, "push", "run", "")


def test_a_bare_mount_point_is_no_empty_remote(store, tmp_path, monkeypatch):
    put(store, "run", 1)
    (share := tmp_path / "my share").mkdir()
    (tmp_path / "link").symlink_to(share)
    entry = str(share).replace(" ", "\\040")
    (tmp_path / "fstab").write_text(f"server:/all {entry}/ nfs defaults 0 0\nproc /proc proc\n")
    monkeypatch.setenv("LIBMOUNT_FSTAB", str(tmp_path / "fstab"))
    for path in share, share / "runs", tmp_path / "link" / "runs":
        for command in (["push", "run"], ["pull", "run"], ["ls", "--remote"]):
            assert "nothing is mounted" in fails(store, *command, path)
    assert list(share.iterdir()) == []
    assert "no run" in fails(store, "pull", "run", "/proc", status=3)


def test_a_folder_that_does_not_exist_is_called_so(store, tmp_path):
    put(store, "run", 1)
    for command in (["pull", "run"], ["ls", "run", "--remote"], ["prune", "run", "--remote"]):
        assert "folder does not exist" in fails(store, *command, tmp_path / "new", status=3)
    for command in "ls", "prune":
        assert "does not exist" in store.ckpt(command, "--remote", tmp_path / "new").stderr
    assert "Made the folder" in store.ckpt("push", "run", tmp_path / "new").stdout
    assert not store.json("push", "run", tmp_path / "new")["made_folder"]


def test_a_slip_in_naming_a_run_or_its_remote_is_pointed_out(store, tmp_path):
    remote = tmp_path / "remote"
    push_steps(store, Folder(remote), 1)
    for command, words in [
        (["pull", "rnu@1", remote], 'did you mean "run"'),
        (["pull", "rnu", remote, "--follow", "--timeout", 0.1], "waiting for the first"),
        (["pull", remote, "run"], "the order is: ckpt pull REF REMOTE"),
        (["pull", "run", remote / "run"], "the folder above"),
        (["verify", "--remote", remote / "run"], "the folder above"),
        (["pull", "--all", tmp_path / "new"], "folder does not exist"),
    ]:
        assert words in fails(store, *command, status=3)


def test_listing_and_pruning_need_no_daemon_and_a_copied_folder_works(store, other, tmp_path):
    push_steps(store, Folder(tmp_path / "remote"), 1, 2)
    shutil.copytree(tmp_path / "remote", tmp_path / "copy")
    other.ckpt("prune", "--remote", "copy/", "--keep-last=1", cwd=tmp_path)
    assert steps(other, "run", "--remote", tmp_path / "copy") == [2]
    assert not other.path.exists()


@pytest.mark.skipif(os.geteuid() != 0 and not os.environ.get("CI"), reason="mounting needs root")
def test_mountpoint_for_s3_can_be_read_and_is_refused_for_writing(store, tmp_path):
    """bindfs stands in for it, with a mount table that gives one of two mounts its name."""
    (bucket := tmp_path / "bucket").mkdir()
    push_steps(store, Folder(bucket / "old"), 1)
    put(store, "run", 2)
    script = r"""mkdir mount mount2; bindfs bucket mount; bindfs bucket mount2
        sed "\| $PWD/mount |s/^[^ ]*/mountpoint-s3/" /proc/mounts > table
        run() { sh -ec 'mount --bind table /proc/$$/mounts; exec ckpt "$@"' sh "$@"; }
        run get run out --remote mount/old; run push run mount2/other
        for folder in old new; do run push run mount/$folder && exit 1; done; true"""
    command = ["unshare", "--mount", "--pid", "--fork", "--mount-proc", "sh", "-ec", script]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=PATIENCE_S)
    assert done.returncode == 0 and done.stderr.count("on Mountpoint for") == 2, done.stderr
    assert (tmp_path / "out/weights.bin").read_text() == "weights of step 1"
    assert sorted(os.listdir(bucket)) == ["old", "other"]
    assert Folder(bucket).unfinished() == []


def modes_below(folder):
    return {path.stat().st_mode & 0o777 for path in folder.rglob("*")}


def test_a_folder_that_a_push_makes_is_private(store, tmp_path):
    put(store, "run", 1)
    (share := tmp_path / "share").mkdir()
    share.chmod(0o2775)
    store.ckpt("push", "run", share / "mine", umask=0)
    store.ckpt("tag", "run", "kept", "--remote", share / "mine", umask=0)
    assert modes_below(share) == {0o700, 0o600}


@pytest.mark.parametrize(
    ("mode", "umask", "made"),
    [
        (0o755, 0o022, 0o700),
        (0o1777, 0o022, 0o700),
        (0o2755, 0o022, 0o750),
        (0o2775, 0o002, 0o770),
        (0o2775, 0o077, 0o700),
        (0o777, 0o022, 0o755),
    ],
    ids=oct,
)
def test_a_push_shares_only_what_the_folder_was_opened_for(store, tmp_path, mode, umask, made):
    put(store, "run", 1)
    (folder := tmp_path / "remote").mkdir()
    folder.chmod(mode)
    store.ckpt("push", "run", folder, umask=umask)
    assert modes_below(folder) == {made, made & 0o666}


def test_a_default_acl_decides_who_reads_a_push(store, tmp_path):
    put(store, "run", 1)
    (folder := tmp_path / "remote").mkdir()
    folder.chmod(0o755)
    # As `setfacl -d -m u::rwx,u:61001:rx,g::-,m::rx,o::-` writes it.
    entries = [(1, 7, -1), (2, 5, 61001), (4, 0, -1), (16, 5, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    os.setxattr(folder, "system.posix_acl_default", acl)
    store.ckpt("push", "run", folder)
    assert modes_below(folder) == {0o750, 0o640}


def test_an_export_over_a_private_file_stays_private(store, tmp_path):
    put(store, "run", 1, files=floats(1, 2))
    out = tmp_path / "out.safetensors"
    store.ckpt("export", "run", out, umask=0o022)
    assert out.stat().st_mode & 0o777 == 0o644
    out.chmod(0o600)
    store.ckpt("export", "run", out, "--force", umask=0o022)
    assert out.stat().st_mode & 0o777 == 0o600


def test_an_export_of_a_private_file_is_private(store, tmp_path):
    (source := tmp_path / "in.safetensors").write_bytes(floats(1, 2)["model.safetensors"])
    source.chmod(0o600)
    store.ckpt("put", "run", source)
    for number, name in enumerate([source, "run"]):
        store.ckpt("export", name, out := tmp_path / f"{number}.safetensors", umask=0o022)
        assert out.stat().st_mode & 0o777 == 0o600
