"""The configuration: read as people write it, and a mistake names its line."""

import re
import subprocess

import pytest
from harness import BUILD, PATIENCE_S, ROOT

SHIPPED = ROOT / "systemd" / "ckptd.conf"


@pytest.fixture
def check(tmp_path):
    def run(text, *options):
        (tmp_path / "test.conf").write_text(text)
        command = [BUILD / "ckptd", "--config", tmp_path / "test.conf", "--check", *options]
        return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)

    return run


def start_with(store, tmp_path, content, *options):
    (tmp_path / "test.conf").write_bytes(content)
    store.start("--config", tmp_path / "test.conf", *options)
    return store.json("status")


def test_shipped_file_parses_with_every_example_switched_on(check):
    assert check(SHIPPED.read_text()).returncode == 0
    done = check(re.sub(r"^#(?=\w)", "", SHIPPED.read_text(), flags=re.M))
    assert done.returncode == 0, done.stderr


def test_manuals_describe_every_shipped_key():
    keys = set(re.findall(r"^#?(\w+) = ", SHIPPED.read_text(), re.M))
    assert keys <= set(re.findall(r"^\.B (\w+)$", (ROOT / "docs/man/ckptd.8").read_text(), re.M))
    section = (ROOT / "docs/service.md").read_text().split("## Configuration")[1].split("\n## ")[0]
    assert keys == set(re.findall(r"^\| `(\w+)` \|", section, re.M))


def test_check_touches_no_store(check, store):
    assert check(f"store = {store.path}\n").returncode == 0
    assert not store.path.exists()


@pytest.mark.parametrize(
    ("line", "word"),
    [
        ("max_sise = 2TB", "max_sise"),
        ("max_size 2TB", "="),
        ("max_size =", "max_size"),
        ("max_size = 2 parsecs", "parsecs"),
        ("max_size = -1", "-1"),
        ("max_size = 99999999999TB", "99999999999TB"),
        ("workers = many", "many"),
        ("idle_exit = 30", "30"),
        ("background_priority = low", "low"),
        ("allow_network_store = perhaps", "perhaps"),
        ("operators = no-such-group", "no-such-group"),
        ("default_policy = --keep-lats 3", "keep-lats"),
        ("default_policy = --keep-last", "keep-last"),
    ],
)
def test_mistake_names_its_file_and_line(check, store, line, word):
    done = check(f"# A comment.\n\nstore = {store.path}\n{line}\n")
    assert done.returncode == 2
    assert re.search(r"test\.conf(:|, line )4\b", done.stderr), done.stderr
    assert word in done.stderr


@pytest.mark.parametrize(
    ("content", "max_size"),
    [
        (b"workers = 3\nmax_size = 2TB\n", 2 * 10**12),
        (b"workers = 3\nmax_size = 2 GiB", 2 * 2**30),
        (b"workers = 3\r\n\r\nmax_size = 1.5g\r\n", 3 * 2**29),
        (b"\xef\xbb\xbfworkers=3\nmax_size=500 MB\n", 500 * 10**6),
        (b" \tworkers\t=  3 \n  # note\nmax_size = 2TB  # the disk has 4\n", 2 * 10**12),
    ],
)
def test_file_is_read_as_people_write_it(store, tmp_path, content, max_size):
    status = start_with(store, tmp_path, content)
    assert (status["workers"], status["max_size"]) == (3, max_size)


def test_option_overrides_the_file(store, tmp_path):
    status = start_with(store, tmp_path, b"workers = 3\nmax_size = 1TB\n", "--max-size", "2TB")
    assert (status["workers"], status["max_size"]) == (3, 2 * 10**12)


def test_daemon_started_on_demand_reads_the_file_in_its_store(store):
    store.path.mkdir()
    (store.path / "ckptd.conf").write_text("workers = 3\n")
    assert store.json("status")["workers"] == 3


def test_client_hears_the_mistake_that_kept_its_daemon_from_starting(store):
    store.path.mkdir()
    (store.path / "ckptd.conf").write_text("\nworkers = many\n")
    assert re.search(r"ckptd\.conf(:|, line )2\b", store.ckpt("ls", status=2).stderr)


def test_missing_file_is_an_error(store, tmp_path):
    command = [BUILD / "ckptd", "--store", store.path, "--config", tmp_path / "absent", "--check"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)
    assert done.returncode == 2
    assert str(tmp_path / "absent") in done.stderr
