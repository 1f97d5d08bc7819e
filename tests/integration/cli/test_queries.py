"""ls, status and sql."""

import csv
import io
import math
import re
import shlex
import time

import pytest
from command_line import begin_save, connection, floats, put, row, save_described, steps
from harness import ROOT


@pytest.fixture
def sweep(store):
    for step, loss in [(100, 3.0), (200, "nan"), (300, 1.0), (400, 2.0)]:
        options = ["--metric", f"val_loss={loss}", "--meta", f"phase=p{step // 300}"]
        put(store, "gpt", step, *options, files=floats(*[float(loss)] * step))
    put(store, "bert", 9000, "--tag", "release")
    return store


def test_ls_shows_runs_with_their_trend(sweep):
    owner = sweep.json("ls")[0]["owner"]
    text = sweep.ckpt("ls").stdout
    assert row(text, "gpt", owner, "4", "400", "val_loss", "2").endswith("█!▁▅   unmirrored")
    assert row(text, "bert", "9000")


def test_ls_shows_each_checkpoints_health_metrics_and_tags(sweep):
    sweep.ckpt("tag", "gpt@300", "paper")
    put(sweep, "gpt", 400)
    save_described(sweep, "gpt", step=500, rank=1, ranks=3)
    text = sweep.ckpt("ls", "gpt").stdout
    assert row(text, "FREES", "val_loss", "HEALTH")
    assert row(text, "300", "1", "ok", "paper")
    assert row(text, "nan").endswith("200 NaN")
    assert row(text, "400", "superseded")
    assert row(text, "500").endswith("incomplete: missing ranks 0,2")


def test_ls_filters_and_sorts(sweep):
    for options, expected in [
        ("--sort val_loss", [300, 400, 100, 200]),
        ("--sort val_loss --reverse", [100, 400, 300, 200]),
        ("--sort age --limit 2", [400, 300]),
        ("--healthy --reverse", [400, 300, 100]),
        ("--where 'val_loss <= 2'", [300, 400]),
        ("--where step!=300 --where 'step>100'", [200, 400]),
        ("--where 'size>1kB' --where 'age<1d'", [300, 400]),
        ("--where meta.phase=*0", [100, 200]),
        ("--where 'age>1d'", []),
    ]:
        assert steps(sweep, "gpt", *shlex.split(options)) == expected, options
    assert sweep.ckpt("ls", "--names", "--sort", "step").stdout == "gpt\nbert\n"
    assert sweep.ckpt("ls", "--names", "--where", "run=b*").stdout == "bert\n"

    sweep.ckpt("rm", *sweep.ckpt("ls", "gpt", "--names", "--where", "step<300").stdout.split())
    assert steps(sweep, "gpt") == [300, 400]


def test_a_mistaken_filter_is_an_error_and_not_an_empty_list(sweep):
    for option, message in [
        ("--sort=val_los", 'did you mean "val_loss"'),
        ("--where=colour=red", "choose from id, step"),
        ("--where=step", "in quotes"),
        ("--where=step<many", "no number"),
        ("--where=host<a", "= or !="),
    ]:
        assert message in sweep.ckpt("ls", "gpt", option, status=2).stderr


def test_ls_shows_losses_first_among_many_metrics(store):
    put(store, "gpt", 1, *[f"--metric=m{i}={i}" for i in range(9)], "--metric=z_loss=1")
    text = store.ckpt("ls", "gpt").stdout
    assert row(text, "z_loss", "m0") and "4 more metrics" in text and "m8" not in text
    assert row(store.ckpt("ls", "gpt", "--metric", "m8").stdout, "m8")


def test_status_shows_space_saved_ages_and_saves_in_flight(store):
    put(store, "zeros", 5, files={"zeros": bytes(1 << 20)})
    save_described(store, "stale", step=3, time=time.time() - 5.2 * 3600)
    with connection(store) as call:
        finish = begin_save(store, call, "slow", step=77)
        text = store.ckpt("status").stdout
        assert row(text, "slow", "77", "receiving")
        assert "ckptd_saves_in_flight 1\n" in store.ckpt("status", "--prometheus").stdout
        finish()
    assert row(text, "stale", "3", "5h", "ago")
    assert re.search(r"saved \(9\d%\)", text)

    status = store.json("status")
    assert status["saves"] == []
    assert status["saved_bytes"] == status["logical_bytes"] - status["stored_bytes"]
    ages = {run["run"]: run["age"] for run in status["last_durable"]}
    assert ages["stale"] == pytest.approx(5.2 * 3600, abs=600)


def test_prometheus_output_is_well_formed_and_documented(store):
    runs = ['a"} 1 #', "back\\slash\\n", "\u202e", "\\u202e"]
    for step, run in enumerate(runs):
        put(store, run, step)
    label = r'"((?:[^"\\\n]|\\[\\"n])*)"'
    cause = r'(?:,cause="(\w+)")?'
    sample = re.compile(rf"(ckptd_[a-z_]+)(?:\{{(?:run={label},)?owner={label}{cause}\}})? (\S+)")
    families, values = [], {}
    for line in store.ckpt("status", "--prometheus").stdout.removesuffix("\n").split("\n"):
        if match := re.fullmatch(r"# TYPE (\w+) (gauge|counter)", line):
            assert match[1] not in families
            assert (match[2] == "counter") == match[1].endswith("_total")
            families.append(match[1])
        elif not line.startswith("# HELP ckptd_"):
            name, run, _, cause, value = sample.fullmatch(line).groups()
            series = (name, re.sub(r"\\(.)", r"\1", run) if run else cause)
            assert name == families[-1] and series not in values
            values[series] = float(value)

    assert [values["ckptd_run_newest_step", run] for run in runs] == [0, 1, 2, 3]
    assert values["ckptd_checkpoints", None] == values["ckptd_saves_done_total", None] == 4
    saved_at = values["ckptd_run_last_durable_timestamp_seconds", runs[0]]
    assert saved_at == store.json("ls", runs[0])[0]["time"]
    manual = (ROOT / "docs/monitoring.md").read_text()
    assert [name for name in families if f"`{name.removeprefix('ckptd_')}`" not in manual] == []


def test_sql_has_the_documented_views_and_its_examples_run(sweep):
    manual = (ROOT / "docs/queries.md").read_text().split("## sql")[1]
    views = re.findall(r"^\| `(\w+)` \| (.*) \|$", manual, re.M)
    assert [view for view, _ in views] == ["runs", "checkpoints", "metrics", "tags", "owners"]
    for view, columns in views:
        assert list(sweep.json("sql", f"SELECT * FROM {view}")[0]) == re.findall(r"\w+", columns)

    best, _, _ = [sweep.json(*shlex.split(line)) for line in re.findall("^ckpt (.*)", manual, re.M)]
    assert best == [{"run": "gpt", "step": 300, "min(value)": 1.0}]
    assert sweep.json("sql", "SELECT value FROM metrics WHERE step = 200") == [{"value": None}]


def test_sql_prints_tables_json_and_csv(store):
    query = "SELECT 'a,\"b\"' || char(10) AS t, 0.1 AS n, 2 AS n, NULL AS z, '' AS e"
    assert store.json("sql", query) == [{"t": 'a,"b"\n', "n": 0.1, "n:2": 2, "z": None, "e": ""}]
    rows = list(csv.reader(io.StringIO(store.ckpt("sql", query, "--csv").stdout)))
    assert rows == [["t", "n", "n", "z", "e"], ['a,"b"\n', "0.1", "2", "", ""]]
    assert store.ckpt("sql", query).stdout == 't          n  n     z  e\na,"b"\\n  0.1  2  NULL\n'
    assert store.ckpt("sql", "SELECT run, tag FROM tags").stdout == "run  tag\n"
    assert math.isinf(float(store.json("sql", "SELECT 1e999 AS n")[0]["n"]))


def test_sql_cannot_write(store, tmp_path):
    put(store, "gpt", 1, "--tag", "kept")
    for query in [
        "DELETE FROM tags",
        "DROP TABLE tags",
        "SELECT 1; DELETE FROM tags",
        f"ATTACH '{tmp_path}/made.db' AS other",
        f"VACUUM INTO '{tmp_path}/made.db'",
        "SELEC 1",
    ]:
        assert store.ckpt("sql", query, status=2).stderr
    assert store.json("sql", "SELECT tag FROM tags") == [{"tag": "kept"}]
    assert not (tmp_path / "made.db").exists()


def test_csv_gives_a_spreadsheet_no_formula(store):
    def cells(query):
        printed = store.ckpt("sql", query, "--csv", text=False).stdout.decode()
        return list(csv.reader(io.StringIO(printed, newline="")))

    put(store, "=1+1", 1)
    assert cells('SELECT run AS "@x" FROM runs') == [["'@x"], ["'=1+1"]]
    formulas = ["+A1", "-1+A1", "@SUM(A1)", "\t=1", "\r=1", " =1"]
    query = "SELECT " + ", ".join(f"'{text}'" for text in formulas)
    assert cells(query)[1] == [f"'{text}" for text in formulas]
    numbers = cells("SELECT -1, -2.5e-9, -1e999, '-3', 'a=b'")[1]
    assert numbers == ["-1", "-2.5e-09", "-inf", "-3", "a=b"]
    assert store.ckpt("sql", "SELECT 'a;=1' AS t", "--csv").stdout == 't\n"a;=1"\n'
