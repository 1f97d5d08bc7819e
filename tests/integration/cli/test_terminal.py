"""What reaches a terminal: colour, the progress bar, users' text, and shell completion."""

import json
import re
import shlex
import subprocess
import unicodedata

import pytest
from command_line import put
from harness import PATIENCE_S, ROOT
from terminal import UNSAFE, on_terminal

ERASE = "\x1b[K"


def test_colour_is_only_for_a_terminal_that_wants_it(store):
    put(store, "gpt", 1)
    assert "\x1b[32mok\x1b[0m" in on_terminal(store, "ls", "gpt")
    assert "\x1b" not in on_terminal(store, "ls", "gpt", NO_COLOR="1")
    assert "\x1b" not in on_terminal(store, "ls", "gpt", TERM="dumb")
    assert "\x1b" not in on_terminal(store, "ls", "gpt", "--json")
    assert "\x1b" not in store.ckpt("ls", "gpt").stdout


def test_columns_line_up_by_display_width(store):
    def width(text):
        wide = sum(unicodedata.east_asian_width(letter) == "W" for letter in text)
        return len(text) + wide - sum(map(bool, map(unicodedata.combining, text)))

    for run in ["模型模型", "e\u0301", "plain"]:
        put(store, run, 1)
    owner = store.json("ls")[0]["owner"]
    lines = store.ckpt("ls", env=store.env | {"LC_ALL": "C"}).stdout.splitlines()
    assert {width(re.split(f"OWNER|{owner}", line)[0]) for line in lines} == {10}


@pytest.mark.parametrize("columns", [100, 30])
def test_transfers_draw_a_bar_that_fits_and_is_erased(store, tmp_path, columns):
    with open(tmp_path / "large", "wb") as file:
        file.truncate(48 << 20)
    for line in [("put", "gpt", tmp_path / "large"), ("get", "gpt", tmp_path / "out")]:
        *frames, last = on_terminal(store, *line, columns=columns).split("\r")[1:]
        assert frames and all(len(frame.removesuffix(ERASE)) < columns for frame in frames)
        assert re.fullmatch(r"\x1b\[K(Stored|Restored) gpt@0.*\n", last)
        if columns == 100:
            assert re.search(r"\[.*% .* of 50.3 MB .*B/s  \d+\w left", frames[0])
    assert store.ckpt("put", "gpt", tmp_path / "large").stderr == ""


def test_users_text_never_drives_the_terminal(store, tmp_path):
    run, label, codes = "a\u202eb", "x\u2066y", "\x1b]0;title\x07\x9b2J\r\x7f"
    options = ["--tag", label, "--metric", f"{label}=1", "--meta", f"note={codes}"]
    put(store, run, 1, *options, files={codes: b"contents"})
    assert store.json("ls", run)[0]["meta"] == {"note": codes}
    notes = "SELECT run, json_extract(meta, '$.note') AS \"\x1b\" FROM checkpoints"

    for status, *line in [
        (0, "ls"),
        (0, "ls", run),
        (0, "ls", run, "--json"),
        (0, "ls", "--names"),
        (0, "status"),
        (0, "status", "--prometheus"),
        (0, "sql", notes),
        (0, "sql", notes, "--csv"),
        (0, "tag", run, label),
        (0, "policy", run, "--keep-best", f"{label}:max"),
        (0, "prune", "--dry-run"),
        (0, "get", run, tmp_path / codes),
        (2, "get", run, tmp_path / codes),
        (2, "sql", f'SELECT * FROM "{codes}"'),
        (2, "put", run, tmp_path / "not\udcffUTF-8\x1b"),
        (2, codes),
        (3, "rm", f"{run}@9"),
        (0, "rm", f"{run}@1", "--force"),
    ]:
        text = on_terminal(store, *line, status=status, TERM="dumb")
        assert not UNSAFE.search(text), (line, text)
        assert re.search(r"\\(u202e|u2066|x1b)", text), (line, text)
    json.loads(on_terminal(store, "status", "--json"))


def complete(store, line, word=None):
    """What bash would offer for `word`, the end of `line`."""
    script = 'source "$1"; COMP_LINE=$2; COMP_POINT=${#2}; _ckpt ckpt "$3"; '
    script += 'for reply in "${COMPREPLY[@]}"; do echo "$reply"; done'
    word = line.split(" ")[-1] if word is None else word
    command = ["bash", "-c", script, "-", ROOT / "client/cli/completion/ckpt", line, word]
    options = {"capture_output": True, "text": True, "timeout": PATIENCE_S}
    done = subprocess.run(command, env=store.env, cwd=store.path.parent, **options)
    assert done.stderr == ""
    return done.stdout.splitlines()


def test_completion_knows_commands_and_options_and_starts_no_daemon(store):
    assert complete(store, "ckpt --json pr") == ["prune"]
    assert complete(store, "ckpt prune gpt --keep-l") == ["--keep-last"]
    assert complete(store, "ckpt get ") == []
    assert not store.path.exists()


def test_completion_knows_runs_steps_and_tags(store):
    put(store, "gpt", 100, "--tag", "release")
    put(store, "team:bert", 1)
    assert complete(store, "ckpt  ls  g") == complete(store, "ckpt rm --run g") == ["gpt"]
    assert complete(store, "ckpt get gpt@1") == ["gpt@100"]
    assert complete(store, "ckpt get gpt@r", "@r") == ["@release"]
    assert complete(store, "ckpt ls team:b", "b") == ["bert"]
    assert complete(store, "ckpt get gpt g") == complete(store, "ckpt put gpt --tag g") == []
    assert complete(store, f"ckpt --store {shlex.quote(str(store.path))}x ls g") == []


@pytest.mark.parametrize("quote", ["", "'", '"'])
def test_completion_quotes_names_and_runs_none_of_them(store, tmp_path, quote):
    run = "a $(touch made) `touch made`; 'b' \"c\" \\ * !! {d,e}"
    put(store, run, 1)
    put(store, "a\u202eb", 1)
    (completed,) = complete(store, f"ckpt ls {quote}a", "a")
    echo = ["bash", "-c", f"printf %s {quote}{completed}{quote}"]
    assert subprocess.check_output(echo, cwd=tmp_path, text=True) == run
    assert complete(store, f"ckpt get {quote}{completed}@l", "@l") == ["@latest"]
    assert not (tmp_path / "made").exists()
