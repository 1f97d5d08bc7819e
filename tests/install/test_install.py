"""What `make install` gives is complete, and works away from the build folder."""

import configparser
import os
import shlex
import subprocess

import pytest
from harness import BUILD, ROOT

UNITS = [
    "ckptd.service",
    "ckptd.socket",
    "ckptd-prune.service",
    "ckptd-prune.timer",
    "ckptd-scrub.service",
    "ckptd-scrub.timer",
]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout


def make(target, prefix):
    run("make", "-C", BUILD, target, f"prefix={prefix}", f"sysconfdir={prefix}/etc")


def files_in(prefix):
    return {str(path.relative_to(prefix)) for path in prefix.rglob("*") if not path.is_dir()}


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prefix")
    make("install", folder)
    return folder


def test_install_gives_programs_library_manuals_and_service(prefix):
    assert files_in(prefix) >= {
        "bin/ckpt",
        "bin/ckptd",
        "etc/ckptd.conf",
        "include/ckpt.h",
        "lib/libckpt.so",
        "lib/libckpt.so.0",
        "lib/libckpt-extra.so",
        "lib/pkgconfig/ckpt.pc",
        "lib/sysusers.d/ckptd.conf",
        "share/bash-completion/completions/ckpt",
        "share/ckptd/alerts.yml",
        "share/ckptd/dashboard.json",
        "share/doc/ckptd/ckptd.cron",
        "share/man/man1/ckpt.1",
        "share/man/man8/ckptd.8",
        *(f"lib/systemd/system/{unit}" for unit in UNITS),
    }


def test_example_builds_through_pkg_config_and_saves_a_checkpoint(prefix, store, tmp_path):
    env = store.env | {
        "PATH": os.defpath,
        "PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig"),
        "LD_LIBRARY_PATH": str(prefix / "lib"),
    }
    flags = run("pkg-config", "--cflags", "--libs", "ckpt", env=env)
    source, program = tmp_path / "example.c", tmp_path / "example"
    source.write_bytes((ROOT / "examples/trainer.c").read_bytes())
    run("cc", "-Wall", "-Wextra", "-Werror", source, "-o", program, *shlex.split(flags))
    run(program, env=env)

    assert os.readlink(f"/proc/{store.pid}/exe") == str(prefix / "bin/ckptd")
    (saved,) = store.json("ls")
    assert saved["run"] in run(prefix / "bin/ckpt", "ls", env=env)


def test_header_compiles_as_cplusplus(prefix):
    run("c++", "-Wall", "-Wextra", "-Werror", "-fsyntax-only", "-xc++", prefix / "include/ckpt.h")


def test_systemd_accepts_the_units(prefix):
    units = [prefix / "lib/systemd/system" / unit for unit in UNITS]
    run("systemd-analyze", "verify", "--recursive-errors=no", "--man=no", *units)


def test_service_is_hardened(prefix):
    unit = prefix / "lib/systemd/system/ckptd.service"
    run("systemd-analyze", "security", "--offline=true", "--threshold=15", unit)


def test_service_command_accepts_the_installed_configuration(prefix):
    unit = configparser.ConfigParser()
    unit.read(prefix / "lib/systemd/system/ckptd.service")
    command = unit["Service"]["ExecStart"].split()
    assert command == [f"{prefix}/bin/ckptd", "--config", f"{prefix}/etc/ckptd.conf"]
    run(*command, "--check")


def test_sysusers_would_create_the_service_user(prefix, tmp_path):
    (tmp_path / "etc").mkdir()
    command = ["systemd-sysusers", "--dry-run", "--root", tmp_path]
    done = subprocess.run([*command, prefix / "lib/sysusers.d/ckptd.conf"], capture_output=True)
    assert done.returncode == 0
    assert b"user 'ckptd'" in done.stderr


def test_edited_configuration_outlives_reinstall_and_uninstall(tmp_path):
    make("install", tmp_path)
    (tmp_path / "etc/ckptd.conf").write_text("store = /nvme\n")
    make("install", tmp_path)
    make("uninstall", tmp_path)
    assert files_in(tmp_path) == {"etc/ckptd.conf"}
    assert (tmp_path / "etc/ckptd.conf").read_text() == "store = /nvme\n"
