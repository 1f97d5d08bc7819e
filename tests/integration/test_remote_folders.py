"""What is special about a folder as a remote."""

import shutil

from command_line import put, steps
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


def test_listing_and_pruning_need_no_daemon_and_a_copied_folder_works(store, other, tmp_path):
    push_steps(store, Folder(tmp_path / "remote"), 1, 2)
    shutil.copytree(tmp_path / "remote", tmp_path / "copy")
    other.ckpt("prune", "--remote", "copy/", "--keep-last=1", cwd=tmp_path)
    assert steps(other, "run", "--remote", tmp_path / "copy") == [2]
    assert not other.path.exists()
