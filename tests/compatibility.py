"""What the first release froze: the store and remote in tests/data/format-1, and libckpt's ABI.

As a program, this prints the ABI of the build, in the form of tests/data/abi.txt."""

import ctypes
import hashlib
import json
import re
import struct
import subprocess
import tempfile
from pathlib import Path

from harness import BUILD, ROOT

FORMAT_1 = ROOT / "tests" / "data" / "format-1"
HEADER = ROOT / "client" / "include" / "ckpt.h"
CODECS = ["raw", "zstd", "planes", "delta", "rounded"]


def expected():
    return json.loads((FORMAT_1 / "expected.json").read_text())


def unpack(name, folder):
    """Gives the copy of "store" or "remote", whose files belong to the caller."""
    command = ["tar", "--no-same-owner", "-xf", FORMAT_1 / f"{name}.tar.xz", "-C", folder]
    subprocess.run(command, check=True)
    return folder / name


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def describe_files(folder):
    """By name: the SHA-256, or None for a folder; and whether its owner may execute it."""
    return {
        str(path.relative_to(folder)): [
            sha256(path.read_bytes()) if path.is_file() else None,
            bool(path.stat().st_mode & 0o100),
        ]
        for path in sorted(Path(folder).rglob("*"))
    }


def pack_codecs(store):
    """Read as docs/format.md has it, and not through the daemon."""
    found = set()
    for pack in (store / "packs").iterdir():
        data = pack.read_bytes()
        at, end = 48, len(data) - 48 - struct.unpack_from("<Q", data, len(data) - 16)[0]
        while at < end:
            magic, codec, _, body_bytes = struct.unpack_from("<3sBII", data, at)
            assert magic == b"REC"
            found.add(CODECS[codec])
            at += 56 + 32 * (CODECS[codec] in ("delta", "rounded")) + body_bytes
    return found


def part_codecs(remote):
    """Read as docs/remotes.md has it."""
    found = set()
    for part in remote.rglob("*.part"):
        data = part.read_bytes()
        contents_bytes, count = struct.unpack_from("<IQ", data, 88)
        at = (entries := 204 + contents_bytes) + 40 * count
        for (record_bytes,) in struct.iter_unpack("<36xI", data[entries:at]):
            found.add(CODECS[data[at]])
            at += record_bytes
    return found


def restamp_file(path, version, features):
    """Gives a file of a store a sound stamp of another format."""
    xxhash = ctypes.CDLL("libxxhash.so.0")
    xxhash.XXH3_64bits.restype = ctypes.c_uint64
    content = path.read_bytes()
    stamp = content[:8] + struct.pack("<II", version, features)
    stamp += struct.pack("<Q", xxhash.XXH3_64bits(stamp, ctypes.c_size_t(len(stamp))))
    path.write_bytes(content.replace(content[:24], stamp))


def restamp_object(path, version, features):
    """Likewise for an object of a remote."""
    content = path.read_bytes()
    end = 172 if path.suffix == ".part" else len(content) - 32
    head = content[:8] + struct.pack("<II", version, features) + content[16:end]
    path.write_bytes(head + hashlib.sha256(head).digest() + content[end + 32 :])


def abi():
    """Lines for each symbol, prototype, struct, field and constant."""
    header = re.sub(r"/\*.*?\*/", "", HEADER.read_text(), flags=re.DOTALL)
    return [*_symbols(), *_prototypes(header), *_layouts(header)]


def _output(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def _symbols():
    library = BUILD / ".libs" / "libckpt.so"
    yield "soname " + re.search(r"SONAME\s+(\S+)", _output("objdump", "-p", library))[1]
    for line in sorted(_output("nm", "-DP", "--defined-only", library).splitlines()):
        name, kind = line.split()[:2]
        # "A" is a version's own name, and ckpt__ is the prefix of what only libckpt-extra calls.
        if kind != "A" and not name.startswith("ckpt__"):
            yield f"symbol {name}"


def _prototypes(header):
    for text in re.findall(r"^\w[\w *]*\bckpt_\w+\([^;]*\);", header, re.MULTILINE):
        yield "function " + " ".join(text.split())


def _layouts(header):
    prints = []
    for name, body in re.findall(r"^struct (\w+) \{(.*?)\};", header, re.MULTILINE | re.DOTALL):
        prints.append(f'"struct {name} size %zu", sizeof(struct {name})')
        body = re.sub(r"\(\*(\w+)\)\(.*\)", r"\1", body)  # a pointer to a function
        for field in re.findall(r"(\w+)(?:\[\d+\])?\s*[,;]", body):
            place = f"offsetof(struct {name}, {field}), sizeof(((struct {name} *)0)->{field})"
            prints.append(f'"field {name}.{field} offset %zu size %zu", {place}')
    for name in re.findall(r"^\s+(CKPT_\w+) =", header, re.MULTILINE):
        prints.append(f'"constant {name} %d", {name}')
    for name, value in re.findall(r"^#define (CKPT_\w+) +(\S+)", header, re.MULTILINE):
        prints.append(f'"constant {name} %{"s" if value[0] == chr(34) else "d"}", {name}')
    body = "".join(f'printf({each}); puts("");\n' for each in prints)
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(folder, "abi.c"), Path(folder, "abi")
        source.write_text(f'#include "{HEADER}"\n#include <stdio.h>\nint main(void) {{\n{body}}}\n')
        _output("cc", "-o", program, source)
        return _output(program).splitlines()


if __name__ == "__main__":
    print(*abi(), sep="\n")
