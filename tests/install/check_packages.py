"""Installs what `./setup wheel` and `./setup deb` made, as users would. Too slow for every run, so
pytest takes this file only by name: `./setup packages` prepares for it and runs it."""

import json
import os
import re
import shutil
import ssl
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from harness import ROOT, Store
from s3_server import Proxy

TOOLCHAINS = Path(os.environ["TOOLCHAINS"])
(WHEEL,) = ROOT.glob("dist/*manylinux*.whl")
(SDIST,) = ROOT.glob("dist/*.tar.gz")
VERSION = WHEEL.name.split("-")[1]
USER = 4321


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    path = tmp_path_factory.mktemp("tls") / "server.pem"
    key = "-newkey", "ec", "-pkeyopt", "group:P-256", "-noenc", "-keyout", path.with_suffix(".key")
    name = "-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"
    run("openssl", "req", "-x509", *key, *name, "-out", path)
    return path


@pytest.fixture
def over_tls(seaweed, certificate):
    """The environment that reaches S3 through TLS. It names no authority."""
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, certificate.with_suffix(".key"))
    with Proxy(seaweed, tls) as proxy:
        yield seaweed.environment(proxy.url) | {"AWS_EC2_METADATA_DISABLED": "true"}


def debian(root):
    """Gives the path of Python, and of the system's authorities."""
    run("cp", "-a", TOOLCHAINS / "debian", root)
    packages = run("dpkg-query", f"--admindir={root}/var/lib/dpkg", "-W", "-f", "${Package} ")
    assert not re.search(r"-dev |(^| )(gcc|make|libcurl4|libjansson4|libevent\S*) ", packages)
    return "/usr/bin/python3", "etc/ssl/certs/ca-certificates.crt"


def red_hat_8(root):
    """Its glibc 2.28 as conda-forge repacks it, zlib, and the oldest Python that we support."""
    (glibc,) = TOOLCHAINS.glob("wheel/*/sysroot/lib64")
    shutil.copytree(glibc, root / "lib64", symlinks=True)
    (root / "lib").symlink_to("lib64")
    shutil.copy(TOOLCHAINS / "python310/lib/libz.so.1", root / "lib64")
    shutil.copytree(TOOLCHAINS / "python310", root / "opt/python", symlinks=True)
    (root / "etc/pki/tls/certs").mkdir(parents=True)
    (root / "tmp").mkdir()
    (root / "tmp").chmod(0o1777)
    return "/opt/python/bin/python3", "etc/pki/tls/certs/ca-bundle.crt"


# The system is a folder, and all its processes end with its first.
ENTER = """
cd "$0"
mount --bind . . && cd "$0"
mount -t proc -o X-mount.mkdir proc proc
mount -t tmpfs -o X-mount.mkdir,mode=755 tmpfs dev
cp -a /dev/null /dev/urandom dev
exec /usr/sbin/chroot "$@"
"""


@pytest.mark.parametrize("system, glibc", [(debian, "2.36"), (red_hat_8, "2.28")])
def test_a_user_of_a_bare_system_installs_saves_is_killed_resumes_and_pushes(
    system, glibc, tmp_path, certificate, over_tls, bucket
):
    root = tmp_path / "root"
    python, authorities = system(root)
    with open(root / authorities, "a") as file:
        file.write(certificate.read_text())
    with open(root / "etc/passwd", "a") as file:
        file.write(f"user:x:{USER}:{USER}::/home/user:/bin/false\n")
    home = root / "home/user"
    home.mkdir(parents=True)
    os.chown(home, USER, USER)
    shutil.copy(WHEEL, home)
    shutil.copy(Path(__file__).with_name("first_day.py"), home)

    enter = "unshare", "--mount", "--pid", "--fork", "--kill-child", "sh", "-ec", ENTER, root
    program = python, "/home/user/first_day.py", WHEEL.name, bucket.address
    env = over_tls | {"HOME": "/home/user", "PATH": os.defpath}
    env |= {"AWS_CONFIG_FILE": "/none", "AWS_SHARED_CREDENTIALS_FILE": "/none"}
    said = run(*enter, f"--userspec={USER}:{USER}", root, *program, env=env)
    assert said.splitlines()[-1] == f"done as {USER} on glibc {glibc}"
    assert bucket.keys()


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    run(sys.executable, "-m", "pip", "install", "--no-index", "--target", folder, WHEEL)
    return folder


CROWDED = """
import ctypes, hashlib, os, sqlite3, ssl, sys
for name in "crypto.so.3", "ssl.so.3", "curl.so.4", "zstd.so.1", "jansson.so.4", "xxhash.so.0":
    ctypes.CDLL("lib" + name, os.RTLD_GLOBAL)
import torch
import ckptd

run = ckptd.Run("first", mirror=sys.argv[1])
run.save(1, {"w": torch.arange(1e6)})
run.close()

# This reads from S3 in this process, and the frameworks that follow come after our libraries.
far = ckptd.Run("first", store="second", mirror=sys.argv[1])
assert torch.equal(far.load()["w"], torch.arange(1e6))
import jax, tensorstore
assert jax.numpy.ones(3).sum() == 3
"""


def test_no_symbol_is_shared_with_the_libraries_of_python_torch_or_jax(
    target, store, tmp_path, certificate, over_tls, bucket
):
    """The loader reports each binding that it makes, and LD_BIND_NOW has it make them all."""
    env = store.env | over_tls | {"PYTHONPATH": str(target), "AWS_CA_BUNDLE": str(certificate)}
    env |= {"LD_BIND_NOW": "1", "LD_DEBUG": "bindings", "LD_DEBUG_OUTPUT": str(tmp_path / "loader")}
    try:
        run(sys.executable, "-c", CROWDED, bucket.address, env=env, cwd=tmp_path)
    finally:
        Store(tmp_path / "second").close()

    # Python's program may stand in for libc's own symbols, and its allocator should. keyutils is
    # under the LGPL and so keeps its names; only Kerberos calls it, which ckptd never uses.
    shared = re.compile(r"/(lib(c|m|z|dl|pthread|resolv|keyutils)\.so|ld-linux)|\[GLIBC_")
    crossings, ours = set(), set()
    for log in tmp_path.glob("loader.*"):
        for user, owner in re.findall(r"binding file (\S+) \[0\] to (.*)", log.read_text()):
            # The loader names a program by its first argument.
            inside = [path.startswith((str(target), "ckpt")) for path in (user, owner)]
            if all(inside):
                ours.add(tuple(re.match(r"(?:\S*/)?(\w+)", path)[1] for path in (user, owner)))
            elif any(inside) and not shared.search(owner):
                crossings.add((user, owner))
    assert ours >= {("libckpt", "libcurl"), ("libcurl", "libssl"), ("ckptd", "libsqlite3")}
    assert not crossings


def test_the_wheel_has_each_librarys_notice_and_no_path_of_its_builder():
    with zipfile.ZipFile(WHEEL) as wheel:
        names = wheel.namelist()
        assert not [name for name in names if bytes(TOOLCHAINS) in wheel.read(name)]
    notices = {match[1] for name in names if (match := re.search(r"/licenses/(\w+)/", name))}
    assert notices >= {"openssl", "libcurl", "zstd", "jansson", "libevent", "xxhash", "krb5"}


def test_a_c_program_builds_against_the_wheel(target, store, tmp_path):
    native = target / "ckptd/_native"
    flags = run("pkg-config", "--cflags", "--libs", "ckpt", env={"PKG_CONFIG_PATH": str(native)})
    run("cc", ROOT / "examples/trainer.c", "-o", tmp_path / "trainer", *flags.split())
    run(tmp_path / "trainer", "100", env={"CKPT_STORE": str(store.path)})
    assert os.readlink(f"/proc/{store.pid}/exe") == str(native / "ckptd")


def test_the_wheel_mounts_a_store_with_its_own_libfuse(target, store, tmp_path):
    script = "ckpt mount m | { read ready; trap 'umount m' EXIT; cmp m/notes/1/hosts /etc/hosts; }"
    env = store.env | {"PATH": f"{target}/bin:{os.defpath}", "PYTHONPATH": str(target)}
    run("ckpt", "put", "notes", "/etc/hosts", "--step", 1, env=env)
    run("unshare", "--mount", "sh", "-ec", script, env=env, cwd=tmp_path)
    assert "/ckptd.libs/libfuse3" in run("ldd", target / "ckptd/_native/ckpt")


@pytest.mark.parametrize("source", [SDIST, f"git+file://{ROOT}"], ids=["sdist", "git"])
def test_pip_builds_it_outside_the_checkout(source, store, tmp_path):
    programs = tmp_path / "venv/bin"
    run(TOOLCHAINS / "python310/bin/python", "-m", "venv", programs.parent)
    run(programs / "pip", "install", source, env=os.environ | {"CFLAGS": "-O0"}, cwd=tmp_path)
    elsewhere = {"cwd": tmp_path, "env": {"PATH": "/nowhere", "CKPT_STORE": str(store.path)}}
    save = f"import ckptd; ckptd.Run('r', mirror='{tmp_path}').save(4, [1]).wait()"
    run(programs / "python", "-c", save, **elsewhere)
    (copy,) = json.loads(
        run(programs / "ckpt", "ls", "r", "--json", "--remote", tmp_path, **elsewhere)
    )
    assert copy["step"] == 4


# The booted system has ckptd in /usr/local, which would hide the package's.
DEBIAN_PACKAGE = f"""
set -eux
find /usr/local /etc/ckptd.conf -name '*ckpt*' -prune -exec rm -r {{}} +
! id ckptd || userdel ckptd
systemctl daemon-reload
pid() {{ systemctl show --value --property MainPID ckptd; }}
socket() {{ systemctl show --value --property InvocationID ckptd.socket; }}

dpkg --install /src/dist/ckptd_{VERSION}_*.deb
for unit in ckptd.service ckptd.socket ckptd-prune.timer ckptd-scrub.timer; do
    systemctl is-enabled $unit
    systemctl is-active $unit
done
test "$(ps -o user= -p "$(pid)")" = ckptd
sudo -u bob ckpt put notes /etc/hosts --step 1

old_pid=$(pid) old_socket=$(socket)
dpkg --install /src/dist/ckptd_{VERSION}_*.deb
test "$(pid)" != "$old_pid"
test "$(socket)" = "$old_socket"
sudo -u bob ckpt get notes /tmp/back
cmp /etc/hosts /tmp/back/hosts

dpkg --purge ckptd
test -z "$(pgrep --exact ckptd)"
test ! -e /run/ckptd/socket
test -e /var/lib/ckptd/index.db
"""


def test_the_debian_package_runs_the_service_and_its_removal_leaves_the_store():
    run(ROOT / "tests/live/run", "--exec", "bash", "-c", DEBIAN_PACKAGE)
