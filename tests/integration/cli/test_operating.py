"""What an operator sees of runs in trouble and of failed saves, and the report."""

import time

from command_line import row
from harness import wait_until
from operating import AWKWARD, Page, save_awkward, save_rollback, save_trouble
from wire import Wire


def trouble(store):
    return {run["run"]: run["trouble"] for run in store.json("ls")}


def test_each_kind_of_trouble_is_marked_everywhere_until_it_ends(store):
    store.start()
    with Wire(store) as writer:
        save_trouble(store, writer)
        kinds = {"behind": "unmirrored"} | {
            name: name for name in ("damaged", "diverged", "stalled")
        }
        expected = {run: sorted({kind, "unmirrored"}) for run, kind in kinds.items()}
        assert trouble(store) == expected
        metrics = store.ckpt("status", "--prometheus").stdout
        owner = store.json("ls")[0]["owner"]
        listed, status = (
            store.ckpt("ls").stdout,
            store.ckpt("status").stdout.split("LAST DURABLE")[1],
        )
        queried = store.json("sql", "SELECT run, trouble FROM runs")
        for run, found in expected.items():
            assert all(
                row(text, run, owner).endswith(", ".join(found)) for text in (listed, status)
            )
            assert {"run": run, "trouble": ",".join(found)} in queried
            for kind in kinds.values():
                assert (
                    f'_run_{kind}{{run="{run}",owner="{owner}"}} {int(kind in found)}\n' in metrics
                )

        writer.save("stalled", b"data", writer="job")
        store.ckpt("rm", "diverged@latest")
        store.ckpt("rm", "damaged@latest")
        store.ckpt("mirror", "behind")
        assert trouble(store) == {
            "behind": [],
            "damaged": [],
            "diverged": ["unmirrored"],
            "stalled": ["unmirrored"],
        }


def test_a_run_is_stalled_by_its_own_pace_and_only_while_it_has_a_writer(store):
    store.start()
    minutes_ago = {"slow": [300, 150], "quick": [9.1, 9], "first": [110], "hung": [130]}
    with Wire(store) as writer:
        for run, times in minutes_ago.items():
            for minutes in times:
                saved = time.time() - 60 * minutes
                writer.save(run, b"data", writer="job", time=saved, policy={"keep_last": 1})
        assert [run for run, kinds in trouble(store).items() if "stalled" in kinds] == ["hung"]
    wait_until(lambda: trouble(store)["hung"] == ["unmirrored"], "its job has ended")


def test_the_report_marks_rollbacks_and_divergence_and_keeps_text_as_text(store, tmp_path):
    store.start()
    with Wire(store) as wire:
        save_rollback(wire, "gpt")
        save_awkward(wire)
        wire.save("left\u202eright", b"", metrics={f"m{i}": i for i in range(20)} | {"z_loss": 1})
    store.ckpt("policy", "empty", "--keep-last", 1)
    (path := tmp_path / "report.html").write_text("an older report")
    assert store.json("report", path)["runs"] == len(AWKWARD) + 3

    page = Page(path.read_text())
    page.check_is_inert()
    for name in AWKWARD:
        assert page.sections[name]["captions"] == [name, "Size"]
    gpt, many = page.sections["gpt"], page.sections["left\\u202eright"]
    assert gpt["captions"] == ["val_loss", "accuracy", "Size"]
    assert [gpt["marks"].count(mark) for mark in ("rollback", "nan", "abandoned")] == [3, 6, 3]
    assert "700 diverged, 500" in gpt["text"] and "1000 paper" in gpt["text"]
    assert "Rolled back to step 400." in gpt["text"]
    assert many["captions"][0] == "z_loss" and "10 more metrics" in many["text"]
    assert "no complete checkpoint" in page.sections["empty"]["text"]


def test_a_report_replaces_nothing_but_a_page(store, tmp_path):
    (model := tmp_path / "model.pt").write_text("weights")
    assert ".html" in store.ckpt("report", model, status=2).stderr
    assert str(model) in store.ckpt("report", model / "page.html", status=2).stderr
    assert model.read_text() == "weights"
    store.ckpt("report", "empty.html", cwd=tmp_path)
    assert not Page((tmp_path / "empty.html").read_text()).sections
