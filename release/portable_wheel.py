"""Makes a self-contained manylinux wheel from one that was built against a conda environment.

Usage: portable_wheel.py WHEEL ENVIRONMENT OUTPUT_FOLDER. `./setup wheel` runs it.

auditwheel copies the libraries in, and gives their files names of their own. That is not enough:
the loader binds a symbol to the first library in the process that has it, so our libcurl could get
half of another OpenSSL from Python or torch. Therefore the symbols get names of their own too.
"""

import json
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

POLICY = f"manylinux_2_28_{platform.machine()}"
PREFIX = "ckptd_private_"
HASH = re.compile(r"-[0-9a-f]{8}\b")  # which auditwheel puts in the name of a library
LINKER_SYMBOLS = {"_init", "_fini", "_end", "_edata", "__bss_start"}

# A record of conda's about an installed package.
Package = dict[str, Any]


def output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def is_elf(path: Path) -> bool:
    return path.is_file() and path.read_bytes()[:4] == b"\x7fELF"


def packages_of(libraries: list[Path], environment: Path) -> dict[Path, Package]:
    records = [json.loads(file.read_text()) for file in environment.glob("conda-meta/*.json")]
    owners = {name: record for record in records for name in record["files"]}
    return {path: owners["lib/" + HASH.sub("", path.name)] for path in libraries}


def rename_symbols(libraries: list[Path], users: list[Path], table: Path) -> None:
    names = set()
    listing = output("nm", "--dynamic", "--defined-only", "--portability", *libraries)
    for line in listing.splitlines():
        # Symbols of the type A only name versions.
        if match := re.match(r"(\w+)\S* [^A] ", line):
            names.add(match[1])
    table.write_text("".join(f"{name} {PREFIX}{name}\n" for name in sorted(names - LINKER_SYMBOLS)))
    output("patchelf", "--rename-dynamic-symbols", table, *users)


def replace_text(files: list[Path], changes: dict[str, str]) -> None:
    """Each new text is as long as the old, so nothing in a binary moves."""
    for file in files:
        data = file.read_bytes()
        for old, new in changes.items():
            data = data.replace(old.encode(), new.encode())
        file.write_bytes(data)


def add_notices(packages: list[Package], folder: Path) -> None:
    lines = [
        "The libraries in ckptd.libs are conda-forge's builds of these packages. Each recipe, at",
        "https://github.com/conda-forge, names its source. Their texts are in the folders here.",
        "",
    ]
    for name, package in sorted({package["name"]: package for package in packages}.items()):
        lines.append(
            f"{name} {package['version']} (build {package['build']}): {package['license']}"
        )
        # SQLite is in the public domain, and has no notice.
        if package["license"] != "blessing":
            shutil.copytree(Path(package["extracted_package_dir"], "info/licenses"), folder / name)
    (folder / "NOTICE").write_text("\n".join(lines) + "\n")


def add_launchers(root: Path) -> None:
    """auditwheel's own launchers fail after `pip install --user`, and double the programs."""
    shutil.rmtree(root / "ckptd.scripts")
    launcher = Path(__file__).with_name("launcher.py").read_text()
    for script in root.glob("*.data/scripts/*"):
        script.write_text(launcher.replace("PROGRAM", script.name))


def main(wheel: Path, environment: Path, destination: Path, scratch: Path) -> None:
    # libckpt-extra needs libckpt, which is in the wheel and is always loaded first.
    options = "--plat", POLICY, "--only-plat", "--exclude", "libckpt.so.0", "--wheel-dir", scratch
    output("auditwheel", "repair", *options, wheel)
    output("wheel", "unpack", "--dest", scratch, *scratch.glob("*.whl"))
    (metadata,) = scratch.glob("*/*.dist-info")
    root = metadata.parent
    add_launchers(root)

    packages = packages_of(sorted(root.glob("ckptd.libs/*")), environment)
    binaries = list(filter(is_elf, root.rglob("*")))
    # The LGPL lets users put in a build of their own, so such a library keeps its symbols.
    private = [path for path, package in packages.items() if "LGPL" not in package["license"]]
    rename_symbols(private, binaries, scratch / "symbols")

    # Another wheel with the same build of a library would have the same hash in the file's name,
    # and the loader would take its copy for ours.
    names = {path.name: HASH.sub("-forckptd", path.name) for path in packages}
    # OpenSSL and Kerberos would look for settings and plugins in the builder's folder, which on
    # another machine may be anyone's. Nothing can lie below /dev/null.
    nowhere = "/dev/null".ljust(len(bytes(environment)), "/")
    replace_text(binaries, names | {str(environment): nowhere})
    for path in packages:
        path.rename(path.with_name(names[path.name]))

    add_notices(list(packages.values()), metadata / "licenses")
    print(output("wheel", "pack", "--dest-dir", destination, root), end="")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        wheel, environment, destination = map(Path, sys.argv[1:])
        main(wheel, environment, destination, Path(temporary))
