"""The shipped rules and dashboard, on a real Prometheus that scrapes two stores."""

import contextlib
import json
import re
import subprocess
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

from harness import PATIENCE_S, ROOT, wait_until
from operating import AWKWARD, save_awkward, save_trouble
from s3_server import free_ports
from wire import Wire

RULES = ROOT / "monitoring/alerts.yml"
DASHBOARD = json.loads((ROOT / "monitoring/dashboard.json").read_text())


def test_the_rules_pass_promtools_checks_and_each_has_a_test():
    tests = Path(__file__).with_name("alerts_test.yml")
    subprocess.run(["promtool", "check", "rules", "--lint-fatal", RULES], check=True)
    subprocess.run(["promtool", "test", "rules", tests], check=True)
    alerts = set(re.findall(r"- alert: (\w+)", RULES.read_text()))
    assert alerts == set(re.findall(r"- alertname: (\w+)", tests.read_text()))


@contextlib.contextmanager
def running(*command):
    child = subprocess.Popen(command)
    try:
        yield
    finally:
        child.terminate()
        child.wait(PATIENCE_S)


def test_every_query_has_data_and_trouble_raises_its_alert(store, other, tmp_path):
    port, *exporters = free_ports(3)
    nodes = [f"127.0.0.1:{each}" for each in exporters]

    def ask(query):
        url = f"http://127.0.0.1:{port}/api/v1/query?{urllib.parse.urlencode({'query': query})}"
        try:
            with urllib.request.urlopen(url) as reply:
                return [each["metric"] for each in json.load(reply)["data"]["result"]]
        except urllib.error.URLError:
            return []

    manual = (ROOT / "docs/monitoring.md").read_text()
    config = re.search(r"```yaml\n(.*?)```", manual, re.S)[1]
    config = config.replace("/usr/local/share/ckptd", str(RULES.parent))
    config = re.sub(r"targets: .*", f"targets: {nodes}", config)
    config += "global: {scrape_interval: 1s, evaluation_interval: 1s}\n"
    (tmp_path / "prometheus.yml").write_text(config)

    with contextlib.ExitStack() as stack:
        for each, node in zip((store, other), nodes, strict=True):
            each.start("--max-size", "1GB")
            writer = stack.enter_context(Wire(each))
            save_trouble(each, writer)
            save_awkward(writer)
            metrics = each.ckpt("status", "--prometheus").stdout
            subprocess.run(["promtool", "check", "metrics"], input=metrics, text=True, check=True)
            (folder := tmp_path / node).mkdir()
            (folder / "ckptd.prom").write_text(metrics)
            collect = ["--collector.disable-defaults", "--collector.textfile"]
            collect += [f"--collector.textfile.directory={folder}", f"--web.listen-address={node}"]
            stack.enter_context(running("prometheus-node-exporter", *collect))
        serve = [f"--config.file={tmp_path}/prometheus.yml", f"--storage.tsdb.path={tmp_path}/data"]
        stack.enter_context(running("prometheus", *serve, f"--web.listen-address=127.0.0.1:{port}"))
        wait_until(lambda: len(ask("count_over_time(ckptd_runs[1h]) > 2")) == 2, "both are scraped")

        queries = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
        for query in queries:
            for chosen in [".*", *nodes]:
                assert ask(query.replace("$node", chosen)), query
            assert not ask(query.replace("$node", "another")), query
        assert {each["run"] for each in ask("ckptd_run_stored_bytes")} >= set(AWKWARD)
        for name in set(re.findall(r"ckptd_\w+", RULES.read_text() + json.dumps(DASHBOARD))):
            assert {each["instance"] for each in ask(name)} == set(nodes), name

        def alerts():
            found = ask('ALERTS{alertname!="CkptdStoreFilling"}')
            return {(each["alertname"], each.get("run"), each["instance"]) for each in found}

        raised = [(f"CkptdRun{run.title()}", run) for run in ("damaged", "diverged", "stalled")]
        raised += [("CkptdMirrorBehind", "behind"), ("CkptdSavesFailing", None)]
        expected = {(*alert, node) for alert in raised for node in nodes}
        wait_until(lambda: alerts() >= expected, "every alert is raised")
        assert alerts() == expected
