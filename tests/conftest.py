"""Fixtures for every pytest suite: the built programs, and a store with a real daemon."""

import collections
import os
import random
import shutil
import signal

import pytest
from harness import BUILD, ROOT, Store
from remotes import Bucket, Folder
from s3_server import Proxy, Seaweed

os.environ["CKPT_LIBRARY"] = str(BUILD / ".libs" / "libckpt.so")

# None of the user's own AWS settings applies. harness.py has turned the instance's role off.
for name in [name for name in os.environ if name.startswith("AWS_")]:
    if name != "AWS_EC2_METADATA_DISABLED":
        del os.environ[name]
os.environ["AWS_CONFIG_FILE"] = os.environ["AWS_SHARED_CREDENTIALS_FILE"] = os.devnull

# The tests' models are tiny, so JAX would spend far longer optimising them than running them.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"

# A shell's background job ignores SIGINT, and would pass that on to the programs under test.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_itemcollected(item):
    is_of_c = item.path.relative_to(ROOT / "tests").parts[0] in ("integration", "model")
    if is_of_c and not item.get_closest_marker("unsanitized"):
        item.add_marker("sanitized")


@pytest.fixture
def store(tmp_path, monkeypatch):
    """An empty store that this process and its children use; its daemon starts on demand."""
    made = Store(tmp_path / "store")
    monkeypatch.delenv("CKPT_SOCKET", raising=False)
    monkeypatch.setenv("CKPT_STORE", str(made.path))
    monkeypatch.setenv("PATH", f"{BUILD}{os.pathsep}{os.environ['PATH']}")
    yield made
    made.close()


@pytest.fixture
def seed():
    """A seed that a failing test prints; CKPT_TEST_SEED repeats it."""
    value = int(os.environ.get("CKPT_TEST_SEED") or random.SystemRandom().randrange(2**32))
    print(f"CKPT_TEST_SEED={value}")
    return value


def pytest_terminal_summary(terminalreporter):
    """Adds up what tests have counted with record_property("counts", ...)."""
    totals = collections.Counter()
    for report in terminalreporter.getreports(""):
        if report.when == "teardown":
            totals.update(dict(report.user_properties).get("counts", {}))
    for name, count in sorted(totals.items()):
        terminalreporter.write_line(f"{count:8} {name}")


@pytest.fixture(scope="session")
def seaweed(tmp_path_factory):
    """One S3 server for every test that needs it."""
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS (weed) is not on the PATH; ./setup test installs it with conda")
    server = Seaweed(tmp_path_factory.mktemp("seaweed"))
    yield server
    server.close()


@pytest.fixture
def s3(seaweed, monkeypatch):
    """An empty s3:// remote, which this process and its children are set up to reach."""
    return seaweed.use(monkeypatch)


@pytest.fixture
def proxy(seaweed, s3, monkeypatch):
    """Puts a proxy between the clients and the `s3` remote."""
    with Proxy(seaweed) as made:
        monkeypatch.setenv("AWS_ENDPOINT_URL", made.url)
        yield made


@pytest.fixture(params=["folder", "s3"])
def remote(request, tmp_path):
    """An empty remote of each kind."""
    if request.param == "folder":
        return Folder(tmp_path / "remote")
    return request.getfixturevalue("bucket")


@pytest.fixture
def bucket(seaweed, s3):
    return Bucket(seaweed, s3)


@pytest.fixture
def other(tmp_path):
    """The store of another node."""
    made = Store(tmp_path / "other")
    yield made
    made.close()
