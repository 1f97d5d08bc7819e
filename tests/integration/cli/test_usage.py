"""Help, options, exit statuses, and streams that fail."""

import json
import os
import re
import shlex
import signal
import subprocess

import pytest
from command_line import put, steps
from harness import BUILD, PATIENCE_S, ROOT, Store, wait_until

pytestmark = pytest.mark.unsanitized("starts hundreds of processes, each slow under ASan")


def commands(store):
    listing = store.ckpt("--help").stdout.split("Commands:\n")[1].split("\n\n")[0]
    return [line.split()[0] for line in listing.splitlines()]


def test_every_command_has_help_with_examples_that_parse(store):
    assert {"put", "get", "ls", "tag", "rm", "policy", "prune", "stop"} <= set(commands(store))
    for command in commands(store):
        text = store.ckpt(command, "--help").stdout
        assert text.startswith(f"Usage: ckpt {command} ")
        assert store.ckpt("help", command).stdout == text
        examples = re.findall(r"^  ckpt (.*)", text.split("Examples:")[1], re.M)
        assert examples
        for example in examples:
            store.ckpt("--help", *shlex.split(example))
    assert not store.path.exists()


def test_the_man_page_has_every_command_and_option(store):
    page = (ROOT / "docs/man/ckpt.1").read_text().replace("\\-", "-")
    options = []
    for command in commands(store):
        assert re.search(rf'^\.SS "?{command}\b', page, re.M), command
        options += re.findall(r"^  (--[a-z-]+)", store.ckpt(command, "-h").stdout, re.M)
    assert options and not [option for option in options if option not in page]


def test_version(store):
    assert store.ckpt("--version").stdout == f"ckpt {store.json('--version')['version']}\n"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "name a command"),
        ("statsu", 'did you mean "status"'),
        ("list", 'did you mean "ls"'),
        ("help prnue", 'did you mean "prune"'),
        ("frobnicate", "ckpt --help"),
        ("prune --dryrun", "did you mean --dry-run"),
        ("--stor x ls", "did you mean --store"),
        ("policy gpt --keep-last 1 --dry-run", "no --dry-run; it is an option of rm, prune"),
        ("push gpt --remote runs", "leave out --remote, as in: ckpt push REF REMOTE"),
        ("rm --owner 0", "--all --owner USER"),
        ("put . gpt", "the order is: ckpt put RUN PATH"),
        ("ls gpt@5", "ckpt show"),
        ("get gpt -", "not to standard output"),
        ("export gpt -", "not standard output"),
        ("ls -x", "goes after --"),
        ("ls --json=yes", "takes no value"),
        ("put gpt", "put needs RUN PATH"),
        ("gc gpt", "too many"),
        ("put gpt . --step", "--step needs a value"),
        ("put gpt . --tag --json", "--tag needs a value"),
        ("put gpt . --step 1 --step 2", "twice"),
        ("put gpt . --step -1", "--step"),
        ("put gpt . --step 99999999999999999999", "--step"),
        ("put gpt . --metric loss", "NAME=VALUE"),
        ("put gpt . --metric loss=low", "no number"),
        ("put gpt . --metric loss=", "no number"),
        ("put gpt@5 .", "--step"),
        ("put gpt . --owner 54321", "belongs to whoever saves it"),
        ("get gpt@ out", "after the @"),
        ("get @5 out", "run"),
        ("ls ''", "run"),
        ("tag gpt latest", "latest"),
        ("tag gpt 500", "500"),
        ("rm", "--run RUN"),
        ("rm gpt", "ckpt rm gpt@WHICH for one checkpoint, or ckpt rm --run gpt"),
        ("rm gpt@1 --run gpt", "either"),
        ("policy gpt --keep-best accuracy", "METRIC:min or METRIC:max"),
        ("policy gpt --keep-all --keep-last 1", "no other rule"),
        ("prune --keep-last 0", "1 or more"),
        ("ls --store a --socket b", "exclude each other"),
        ("prune --store ''", "--store is empty"),
        ("ls --timeout soon", "--timeout"),
        ("status --json --prometheus", "exclude each other"),
    ],
)
def test_wrong_usage_is_explained_and_touches_no_store(store, tmp_path, line, message):
    assert message in store.ckpt(*shlex.split(line), status=2, cwd=tmp_path).stderr
    assert not store.path.exists()


def test_options_stand_anywhere(store, tmp_path):
    (tmp_path / "file").write_text("weights")
    first = store.ckpt("--json", "--step", 7, "put", "gpt", "--tag=a=b", tmp_path / "file")
    assert json.loads(first.stdout)["tags"] == ["a=b"]
    assert steps(store, "gpt") == [7]

    store.ckpt("put", "--", "--json", tmp_path / "file")
    assert [run["run"] for run in store.json("ls")] == ["--json", "gpt"]
    store.ckpt("rm", "--run", "--", "--json")
    assert [run["run"] for run in store.json("ls")] == ["gpt"]


def test_what_is_missing_exits_with_3(store, tmp_path):
    put(store, "gpt", 1)
    for line in ["ls x", "get x out", "get gpt@2 out", "tag gpt@2 t", "rm gpt@t", "rm --run x"]:
        assert store.ckpt(*line.split(), status=3, cwd=tmp_path).stderr.startswith("ckpt: ")
    for line in ["policy x", "prune x", "verify x", "verify gpt@id:99"]:
        store.ckpt(*line.split(), status=3)
    assert "absent" in store.ckpt("put", "gpt", tmp_path / "absent", status=2).stderr
    assert not (tmp_path / "out").exists()


def test_store_and_socket_options_override_the_environment(store, tmp_path):
    put(store, "gpt", 1)
    other = Store(tmp_path / "other")
    assert steps(other, "gpt", "--store", store.path) == [1]
    assert steps(other, "gpt", "--socket", store.socket) == [1]
    other.ckpt("ls", "--socket", other.socket, status=2)
    other.ckpt("ls", "--no-start", status=2)
    assert not other.path.exists()


def test_a_typo_in_the_store_option_makes_no_store(store, tmp_path):
    (notes := tmp_path / "notes").write_text("no store")
    for line in ["ls", "status", "show gpt", "get gpt out", "policy gpt", "prune", "rm gpt@1"]:
        for typo in (store.path, tmp_path):
            refusal = store.ckpt(*line.split(), "--store", typo, status=2)
            assert f"no store in {typo}" in refusal.stderr
    store.ckpt("stop", "--store", store.path)
    assert list(tmp_path.iterdir()) == [notes]
    store.ckpt("put", "gpt", notes, "--store", store.path)
    assert steps(store, "gpt", "--store", store.path) == [0]


def test_a_missing_tag_is_answered_with_the_tags_that_there_are(store):
    put(store, "gpt", 1)
    assert "it has no tags" in store.ckpt("get", "gpt@papr", "out", status=3).stderr
    put(store, "gpt", 2, "--tag", "paper", "--tag", "demo")
    put(store, "gpt", 3, "--tag", "paper")
    refusal = store.ckpt("get", "gpt@papr", "out", status=3).stderr
    assert 'has no tag "papr"; it has "demo" and "paper"' in refusal


def test_a_daemon_that_does_not_answer_times_out(store):
    store.ckpt("status")
    os.kill(store.pid, signal.SIGSTOP)
    assert "time" in store.ckpt("ls", "--timeout", "0.2", status=2).stderr


def test_stop_ends_the_daemon_and_never_starts_one(store):
    assert store.json("stop") == {"stopped": False}
    assert not store.path.exists()
    put(store, "gpt", 1)
    assert store.json("stop") == {"stopped": True}
    assert store.pid is None
    assert "No daemon" in store.ckpt("stop").stdout
    wait_until(lambda: not store.socket.exists(), "the socket is gone")


@pytest.mark.parametrize("redirection", [">/dev/full", ">&-"])
@pytest.mark.parametrize("line", ["--help", "ls --json", "status"])
def test_output_that_cannot_be_written_is_a_failure(store, line, redirection):
    done = subprocess.run(f"ckpt {line} {redirection}", shell=True, capture_output=True, text=True)
    assert done.returncode == 2
    assert "standard output" in done.stderr


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    options = {"stderr": subprocess.PIPE, "restore_signals": False, "timeout": PATIENCE_S}
    done = subprocess.run([BUILD / "ckpt", "--help"], stdout=writer, **options)
    os.close(writer)
    assert (done.returncode, done.stderr) == (-signal.SIGPIPE, b"")


def test_a_typo_in_a_name_or_in_the_order_is_pointed_out(store, tmp_path):
    put(store, "llama", 5)
    (tmp_path / "model.pt").write_text("weights")
    for line, message in [
        ("ls lama", 'did you mean "llama"?'),
        ("diff lalma@5 llama", 'did you mean "llama"?'),
        ("get llama:5 out", 'did you mean "llama@5"?'),
        ("show llama/5", 'did you mean "llama@5"?'),
        ("get llama@lastest out", "did you mean @latest?"),
        ("get out llama@5", "the order is: ckpt get REF DIR"),
        ("tag release llama", "the order is: ckpt tag REF TAG"),
        ("cat head.weight model.pt", "the order is: ckpt cat SRC [KEY]"),
        ("verify model.pt", "that is a path"),
        ("ls s3://bucket/runs", "ckpt ls --remote s3://"),
        ("ls .", "a remote goes after --remote"),
        ("diff other llama", "`ckpt ls` lists the runs"),
    ]:
        assert message in store.ckpt(*line.split(), status=3, cwd=tmp_path).stderr
    assert "ckpt sql --help" in store.ckpt("sql", "SELECT * FROM run", status=2).stderr


def test_a_clean_store_points_to_the_mirror(store, tmp_path):
    env = store.env | {"CKPT_MIRROR": str(tmp_path / "mirror")}
    assert '--remote "$CKPT_MIRROR"' in store.ckpt("ls", "gpt", env=env, status=3).stderr


def test_a_store_that_cannot_be_made_names_the_line_to_set(store):
    env = store.env | {"CKPT_STORE": "/proc/ckptd"}
    assert "export CKPT_STORE=" in store.ckpt("put", "r", __file__, env=env, status=2).stderr


def test_a_typo_in_the_store_variable_does_not_verify_as_sound(store):
    assert f"no store in {store.path}" in store.ckpt("verify", status=2).stderr
    assert not store.path.exists()
