"""The package installs and works far from the checkout."""

import os
import re
import subprocess
import sys

import pytest
from harness import ROOT, Store

pytestmark = pytest.mark.packaging

PROGRAM = """
import ckptd
run = ckptd.Run("r")
run.save(4, {"n": 2**100})
assert run.load() == {"n": 2**100} and "site-packages" in ckptd.__file__
ckptd.Run("files").put("model.json")
assert ckptd.Run("files").load() == {"n": 3}
"""


def run(*command, status=0, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def build(*options, **more):
    return run(sys.executable, "-m", "build", "--no-isolation", *options, ROOT, **more)


def test_a_wheel_built_from_the_sdist_works_in_a_venv_that_is_not_activated(tmp_path):
    build("--outdir", tmp_path, env=os.environ | {"CFLAGS": "-O0"})
    (wheel,) = tmp_path.glob("ckptd-*-py3-none-linux_*.whl")
    programs = tmp_path / "venv" / "bin"
    run(sys.executable, "-m", "venv", "--without-pip", programs.parent)
    run(
        sys.executable, "-m", "pip", "--python", programs / "python", "install", "--no-index", wheel
    )

    store = Store(tmp_path / "store")
    elsewhere = {"cwd": tmp_path, "env": {"PATH": "/nowhere", "CKPT_STORE": str(store.path)}}
    (tmp_path / "model.json").write_text('{"n": 3}')
    (bundled,) = programs.parent.glob("lib/*/site-packages/ckptd/_native/ckpt")
    try:
        run(programs / "python", "-c", PROGRAM, **elsewhere)
        run(bundled, "stop", **elsewhere)
        assert '"step": 4' in run(programs / "ckpt", "ls", "--json", "r", **elsewhere)
        version = wheel.name.split("-")[1]
        assert version in run(programs / "ckptd", "--version", **elsewhere)
        for_c = {"PKG_CONFIG_PATH": str(bundled.parent)}
        flags = run("pkg-config", "--cflags", "--libs", "ckpt", env=for_c).split()
        run("cc", ROOT / "examples/trainer.c", "-o", tmp_path / "trainer", *flags)
        run(tmp_path / "trainer", "100", **elsewhere)
    finally:
        store.close()


def test_every_part_has_the_same_version(store):
    version = store.ckpt("--version").stdout.split()[1]
    for file in "client/python/ckptd/__init__.py", "client/julia/Project.toml":
        assert re.search(r'version_* = "(.*)"', (ROOT / file).read_text())[1] == version, file


def test_a_missing_library_or_tool_names_its_package(tmp_path):
    options = "--wheel", "--outdir", tmp_path
    no_libraries = os.environ | {"PKG_CONFIG_LIBDIR": str(tmp_path), "PKG_CONFIG_PATH": ""}
    assert "apt install libevent-dev" in build(*options, env=no_libraries, status=1)
    no_tools = os.environ | {"PATH": str(tmp_path)}
    assert "build-essential" in build(*options, env=no_tools, status=1)
