"""Builds both libraries, ckptd and ckpt into the wheel, with the project's autotools, in a copy of
the sources so that the checkout stays as it is."""

import os
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# Each program, and the Debian package that has it.
COMPILERS = {"cc": "build-essential", "make": "build-essential", "pkg-config": "pkg-config"}
AUTOTOOLS = {"autoreconf": "autoconf", "automake": "automake", "libtoolize": "libtool"}

FOLDERS = ("build-aux", "client", "daemon", "docs", "m4", "proto", "systemd", "tests")
FILES = ("*.ac", "*.am", "*.in", "*.m4", "configure")

# What a build inside the source tree leaves there, which make would take for its own.
PRODUCTS = shutil.ignore_patterns("*.o", "*.lo", "*.la", ".libs", ".deps", ".dirstamp", "data")


def absent(programs: dict[str, str]) -> dict[str, str]:
    return {name: package for name, package in programs.items() if not shutil.which(name)}


def check_tools(has_configure: bool) -> None:
    missing = absent(COMPILERS) | ({} if has_configure else absent(AUTOTOOLS))
    if os.environ.get("CC"):
        missing.pop("cc", None)
    if missing:
        packages = " ".join(sorted(set(missing.values())))
        raise SystemExit(
            f"the build needs {', '.join(missing)}; on Debian or Ubuntu: apt install {packages}"
        )


def run(*command: str, folder: Path) -> None:
    """The command has said what is wrong; a traceback would only bury that."""
    if subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL).returncode:
        raise SystemExit(f"building ckptd failed at `{' '.join(command)}`; the cause is above")


def copy_sources(root: Path, folder: Path) -> None:
    for name in FOLDERS:
        if (root / name).is_dir():
            shutil.copytree(root / name, folder / name, ignore=PRODUCTS)
    for pattern in FILES:
        for file in root.glob(pattern):
            shutil.copy2(file, folder)


def build(root: Path, folder: Path) -> None:
    check_tools((root / "configure").exists())
    copy_sources(root, folder)
    if not absent(AUTOTOOLS):
        run("autoreconf", "--install", "--force", folder=folder)
    flags = f"CFLAGS={os.environ.get('CFLAGS', '-O2')}"
    run("./configure", "--quiet", "--disable-dependency-tracking", flags, folder=folder)
    jobs = [] if "MAKEFLAGS" in os.environ else [f"-j{len(os.sched_getaffinity(0))}"]
    run("make", "--silent", *jobs, "libckpt.la", "libckpt-extra.la", "ckptd", "ckpt", folder=folder)


class NativeParts(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.scratch = tempfile.TemporaryDirectory(prefix="ckptd-build-")
        folder = Path(self.scratch.name)
        build(Path(self.root), folder)

        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data["tag"] = f"py3-none-{platform}"
        build_data["pure_python"] = False
        build_data["shared_scripts"] |= {str(folder / name): name for name in ("ckpt", "ckptd")}
        if version != "editable":
            # libckpt looks for the rest beside itself, so no environment need be activated.
            (extra,) = folder.glob(".libs/libckpt-extra-*.so")
            for file in folder / ".libs/libckpt.so", extra, folder / "ckptd", folder / "ckpt":
                build_data["force_include"][str(file.resolve())] = f"ckptd/_native/{file.name}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.scratch.cleanup()
