"""The script behind ./setup demo, on its own series and on a user's checkpoints."""

import subprocess
import sys

import pytest
from harness import BUILD, ROOT, SAMPLES, Store


@pytest.fixture
def demo(tmp_path):
    (tmp_path / "release").symlink_to(BUILD)

    def run(*path):
        command = [sys.executable, ROOT / "tests/scripts/demo.py", tmp_path, *path]
        return subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)

    yield run
    Store(tmp_path / "demo" / "store").close()


def test_demo_restores_its_series_and_its_suggestions_work(demo, tmp_path):
    done = demo()
    assert done.returncode == 0, done.stderr
    assert "byte for byte" in done.stdout and "% saved" in done.stdout
    # diff exits with 1 when it finds a change.
    script = done.stdout.partition("Try next:")[2].replace("ckpt diff", "! ckpt diff")
    tried = subprocess.run(["sh", "-ec", script], capture_output=True, text=True, cwd=BUILD)
    assert (tried.returncode, tried.stderr) == (0, "")


def test_demo_takes_a_file_and_then_a_folder(demo, tmp_path):
    (tmp_path / "my model.bin").write_bytes(b"weights")
    for path in ["my model.bin", SAMPLES]:
        done = demo(path)
        assert done.returncode == 0, done.stderr
        assert len(Store(tmp_path / "demo" / "store").json("ls", "demo")) == 1


def test_demo_names_a_missing_path(demo):
    done = demo("absent")
    assert done.returncode != 0
    assert "absent: no such file" in done.stderr
