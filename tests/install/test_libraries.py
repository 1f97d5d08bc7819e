"""libckpt stands alone, and loads libckpt-extra only for the calls that need it."""

import re
import shutil
import subprocess

import pytest
from harness import BUILD, ROOT

LIBCKPT = BUILD / ".libs/libckpt.so.0"

# Its own error_format has the name of a private function that both libraries call.
PUTTER = r"""
#include <ckpt.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

void error_format(void) { abort(); }

int main(int argc, char **argv)
{
    ckpt_client *client;
    ckpt_checkpoint *checkpoint;
    int64_t n;
    if (chdir("/") || ckpt_client_open(NULL, &client) ||
        (argc > 1 && ckpt_put(client, "files", 1, argv[1], NULL, NULL)) ||
        ckpt_open(client, "files", NULL, NULL, &checkpoint) ||
        ckpt_read_int(checkpoint, "n", &n))
        return puts(ckpt_last_error()), 1;
    printf("%d\n", (int)n);
}
"""


def output(*command, status=0, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


def symbols(*arguments):
    return {line.split()[0].split("@")[0] for line in output("nm", "-P", *arguments).splitlines()}


@pytest.fixture
def extra():
    return (BUILD / ".libs/libckpt-extra.so").resolve()


@pytest.fixture
def program(tmp_path, store):
    """Builds a source against a copy of libckpt with nothing beside it, and gives its runner."""
    shutil.copy(LIBCKPT, tmp_path)
    store.json("status")

    def build(source):
        (tmp_path / "program.c").write_text(source)
        flags = "-rdynamic", f"-I{ROOT}/client/include", LIBCKPT.name
        output("cc", "program.c", "-o", "program", *flags, cwd=tmp_path)
        where = {"cwd": tmp_path, "env": store.env | {"LD_LIBRARY_PATH": "."}}
        return lambda *arguments, status=0: output("./program", *arguments, status=status, **where)

    return build


def test_libckpt_has_no_curl_zlib_or_parser(extra):
    foreign = re.compile(r"curl_|inflate|crc32|ZSTD_|EVP_|formats_|pickle_|zip_|safetensors_")
    assert any(map(foreign.match, symbols(extra)))
    assert not [name for name in symbols(LIBCKPT) if foreign.match(name)]
    assert not re.search(r"lib(curl|z|zstd|crypto|ckpt-extra)\b", output("ldd", LIBCKPT))


def test_the_client_library_includes_nothing_from_above_it():
    sources = [*ROOT.glob("client/lib/*/*.[ch]"), *ROOT.glob("client/tensor/*.[ch]")]
    text = "".join(source.read_text() for source in sources)
    assert set(re.findall(r'#include "client/(\w+)/', text)) == {"include", "lib", "tensor"}


def test_neither_library_exports_a_name_that_a_program_could_have(extra):
    exported = symbols("-D", "--defined-only", LIBCKPT)
    assert all(name.lower().startswith("ckpt_") for name in exported)
    assert symbols("-D", "--defined-only", extra) == {"ckpt__extra"}


def test_a_trainer_saves_and_resumes_with_libckpt_alone(program):
    train = program((ROOT / "examples/trainer.c").read_text())
    assert "resum" not in train("100")
    assert re.search(r"resum.* 100\b", train("200"))


def test_files_need_the_second_library_beside_the_first(program, extra, tmp_path):
    put, file = program(PUTTER), tmp_path / "state.json"
    file.write_text('{"n": 7}')
    assert f"need {extra.name} beside libckpt" in put(file, status=1)

    shutil.copy(extra, tmp_path)
    assert "absent.json" in put(tmp_path / "absent.json", status=1)
    assert put(file) == "7\n"
    assert put() == "7\n"

    (tmp_path / extra.name).unlink()
    assert f"need {extra.name} beside libckpt" in put(status=1)
