"""The report in a real browser."""

import html
import json
import re
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from harness import PATIENCE_S
from operating import AWKWARD, Page, save_awkward, save_rollback
from wire import Wire

# Added to a copy of the page, to tell how the browser has laid it out.
MEASURE = """<script>onload = () => {
  const all = selector => [...document.querySelectorAll(selector)];
  const links = all("#runs a");
  const facts = {
    title: document.title,
    names: all("section h2 bdi").map(name => name.textContent),
    linked: links.map(link => document.querySelector(`${link.hash} h2 bdi`).textContent),
    listed: links.map(link => link.textContent),
    overflow: document.documentElement.scrollWidth - innerWidth,
    strays: all("svg :is(path, circle, text)").filter(shape => {
      const box = shape.getBBox();
      return !(box.x >= 0 && box.y >= 0 && box.x + box.width <= 300 && box.y + box.height <= 120);
    }).map(shape => shape.outerHTML),
  };
  document.body.textContent = JSON.stringify(facts);
}</script>"""


def browse(page, *options):
    command = [
        "chromium-headless-shell",
        "--no-sandbox",
        "--disable-gpu",
        "--disable-background-networking",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        f"--user-data-dir={page.parent}/profile",
        "--window-size=1040,1200",
        *options,
        page.as_uri(),
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=5 * PATIENCE_S)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_thousand_runs_and_awkward_names_are_shown_and_nothing_is_fetched(store, tmp_path):
    fetched = []

    class Counter(BaseHTTPRequestHandler):
        def do_GET(self):
            fetched.append(self.path)
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), Counter) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        image = f"<img src=http://127.0.0.1:{server.server_port}/image>"
        plain = [f"sweep/lr={index}" for index in range(1000)]
        store.start(stderr=subprocess.DEVNULL)
        with Wire(store) as wire:
            save_rollback(wire, "gpt")
            save_awkward(wire, [*AWKWARD, image])
            for name in plain:
                for step in 100, 200:
                    wire.save(name, b"data", step=step, metrics={"loss": 1 / step})
        store.ckpt("report", path := tmp_path / "report.html")
        assert path.stat().st_size < 3_000_000

        shown = Page(browse(path, "--dump-dom"))
        shown.check_is_inert()
        assert sorted(shown.sections) == sorted(["gpt", *AWKWARD, image, *plain])
        assert "rollback" in shown.sections["gpt"]["marks"]
        browse(path, f"--screenshot={tmp_path}/report.png")
        assert (tmp_path / "report.png").stat().st_size > 20_000

        # Without its policy, only the escaping keeps a name from running or fetching.
        bare, count = re.subn("<meta http-equiv=Content-Security-Policy.*", "", path.read_text())
        (copy := tmp_path / "copy.html").write_text(bare + MEASURE)
        body = re.search("<body>(.*)</body>", browse(copy, "--dump-dom"), re.S)[1]
        facts = json.loads(html.unescape(body))
        assert count == 1 and facts["title"].startswith("Checkpoints on ")
        assert facts["names"] == facts["linked"] == facts["listed"] == list(shown.sections)
        assert facts["overflow"] <= 0 and facts["strays"] == [] and fetched == []

        copy.write_text(image)
        browse(copy, "--dump-dom")
        assert fetched == ["/image"]
        server.shutdown()
