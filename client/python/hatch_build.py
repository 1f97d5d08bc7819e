"""Builds both libraries, ckptd and ckpt into the wheel, with the project's autotools, in a copy of
the sources so that the checkout stays as it is."""

import os
import re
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

# Beside the folders whose local.mk Makefile.am includes.
FOLDERS = {"build-aux", "docs", "m4"}
FILES = ("*.ac", "*.am", "*.in", "*.m4", "configure")

SONAME = "libckpt.so.0"

# For C programs. A wheel cannot hold a link, so libckpt.so is a script that the linker follows.
LINKER_SCRIPT = f"INPUT({SONAME})\n"
PKG_CONFIG = """\
Name: ckpt
Description: Save and restore checkpoints through ckptd
Version: {version}
Cflags: -I${{pcfiledir}}
Libs: -L${{pcfiledir}} -Wl,-rpath,${{pcfiledir}} -lckpt
"""

# Where `man` and bash look, beside the environment's programs.
SHARED = {
    "docs/man/ckpt.1": "share/man/man1/ckpt.1",
    "docs/man/libckpt.3": "share/man/man3/libckpt.3",
    "docs/man/ckptd.8": "share/man/man8/ckptd.8",
    "client/cli/completion/ckpt": "share/bash-completion/completions/ckpt",
}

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
    included = re.findall(r"^include (\w+)/", (root / "Makefile.am").read_text(), re.MULTILINE)
    for name in FOLDERS.union(included):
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
    # libtool runs for every file, and is much quicker in a plain shell than in bash.
    shell = "env", "CONFIG_SHELL=/bin/sh", "/bin/sh"
    run(*shell, "./configure", "--quiet", "--disable-dependency-tracking", flags, folder=folder)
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
        build_data["shared_data"] |= {str(folder / file): to for file, to in SHARED.items()}
        if version != "editable":
            (folder / "libckpt.so").write_text(LINKER_SCRIPT)
            (folder / "ckpt.pc").write_text(PKG_CONFIG.format(version=self.metadata.version))
            # libckpt looks for the rest beside itself, so no environment need be activated.
            libraries = f".libs/{SONAME}", f".libs/libckpt-extra-{self.metadata.version}.so"
            for_c = "client/include/ckpt.h", "libckpt.so", "ckpt.pc"
            for file in (folder / name for name in (*libraries, "ckptd", "ckpt", *for_c)):
                build_data["force_include"][str(file.resolve())] = f"ckptd/_native/{file.name}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.scratch.cleanup()
