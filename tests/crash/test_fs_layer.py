"""The daemon changes files only through fs_*, and carries nothing for tests."""

import re
import subprocess

import pytest
from harness import BUILD, ROOT

CHANGES_FILES = re.compile(
    r"(__)?(?P<name>(f?open|creat|p?writev?|f?truncate|(posix_)?fallocate|f?(data)?sync|syncfs|rename|remove"
    r"|(un|sym)?link|mkdir|rmdir|mko?stemp|f?chmod|f?chown|sendfile|splice|msync|futimens|utimens|copy_file_range)"
    r"(at)?)2?(64)?(_2|_chk)?"
)

# None of these touches a file that a checkpoint depends on.
EXEMPT = {
    "config.c": {"fopen"},  # reads
    "config_file.c": {"fopen"},  # reads
    "core/kept.c": {"fopen"},  # reads
    "log.c": {"write"},
    "main.c": {"open", "openat", "renameat"},  # /dev/null and the log
    "proto/address.c": {"open"},  # the folder of the socket
    "server/listener.c": {"chmod", "unlink"},  # the socket
}


def object_of(name):
    folder = BUILD / name.parent
    patterns = [f".libs/{name.stem}.o", f".libs/*-{name.stem}.o", f"{name.stem}.o"]
    return str(next(file for pattern in patterns for file in folder.glob(pattern)))


def test_nothing_but_the_fs_layer_can_change_a_file():
    linked = [*(ROOT / "daemon").rglob("*.c"), *(ROOT / "proto").rglob("*.c")]
    names = [source.relative_to(ROOT) for source in linked]
    sources = {object_of(name): str(name).removeprefix("daemon/") for name in names}
    imports = subprocess.check_output(["nm", "-u", "-A", "-P", *sources], text=True)
    found = {}
    for file, symbol in re.findall(r"^(.*): (\S+) U", imports, re.M):
        call = CHANGES_FILES.fullmatch(symbol)
        if call and call["name"] not in EXEMPT.get(sources[file], ()):
            found.setdefault(sources[file], []).append(call["name"])
    assert "fsync" in found.pop("store/fs.c")
    assert not found


@pytest.mark.parametrize("product", ["ckptd", "ckpt", ".libs/libckpt.so", ".libs/libckpt-extra.so"])
def test_no_product_has_a_fault_hook(shim, product):
    hooks = set(re.findall(rb"CRASH_[A-Z_]+", shim.read_bytes()))
    assert len(hooks) == 4
    program = (BUILD / product).read_bytes()
    assert not [hook for hook in (*hooks, b"CKPT_TEST", b"__wrap_") if hook in program]
