"""Runs for an operator to look at, and a parser for the page that `ckpt report` writes."""

import math
import struct
import time
from html.parser import HTMLParser

import pytest
from series import noise
from wire import Refused, Wire

AWKWARD = [
    "<script>document.title='ran'</script>",
    "</h2></section></table><h1>out",
    "\"'><img src=x onerror=alert(1)>",
    "&lt;b&gt; &amp; &#60; <!--",
    "%s%n%999d {{7*7}} \\",
    "реч 训练 🚀 שלום",
    "W" * 200,
]


def save_awkward(wire, names=AWKWARD):
    for name in names:
        for step, value in enumerate([1e308, -1e308, "nan", "inf", 0.0]):
            tags = [name] * (step == 1 and len(name) < 100)
            wire.save(name, b"data", step=step, metrics={name: value}, tags=tags)


def save_rollback(wire, run, size=64):
    """Diverges at step 600, goes back to 400, and goes on to 1200."""
    parent = None
    for step in [*range(100, 701, 100), *range(500, 1201, 100)]:
        failing = step >= 500 and parent is not None and parent["id"] < 7
        loss = 2 + 2.2 * math.exp(-step / 300) + 0.5 * failing
        diverged = failing and step >= 600
        data = struct.pack("<f", math.nan if diverged else loss) + bytes(size)
        metrics = {"val_loss": "nan" if diverged else loss, "accuracy": 0.9 - loss / 6}
        if step == 500 and not failing:
            parent = wire.call("list", run=run)["items"][3]
        continues = {"continues": {"restored": parent}} if parent else {}
        facts = {"step": step, "metrics": metrics, "tags": ["paper"] * (step == 1000)} | continues
        parent = wire.save(run, data, floats=True, **facts)


def save_trouble(store, writer):
    """One run for each kind of trouble, and a failed save. `writer` keeps one of them stalled."""
    with Wire(store) as wire:
        wire.save("damaged", noise(store.path.name, 100_000))
        (pack,) = (store.path / "packs").iterdir()
        with open(pack, "r+b") as file:
            file.seek(50_000)
            file.write(b"rotten")
        store.ckpt("verify", status=1)
        for value in 1, math.nan:
            wire.save("diverged", struct.pack("<2f", value, value), floats=True)
        wire.save("behind", b"data", time=time.time() - 7200)
        wire.call("mirror", run="behind", address=str(store.path.parent / "mirror"), move=True)
    for minutes in 60, 50, 40:
        writer.save("stalled", b"data", writer="job", time=time.time() - 60 * minutes)
    with Wire(store) as wire, pytest.raises(Refused, match="is being written"):
        wire.save("stalled", b"data", writer="another job")


class Page(HTMLParser):
    """`sections` maps each run's name to its captions, the classes of its marks, and its text."""

    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.sections, self.open, self.section = set(), [], {}, [], None
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes
        self.open = [*self.open[-1:], tag]
        if tag == "section":
            self.section = {"captions": [], "marks": [], "text": ""}
        elif self.section and tag in ("path", "g"):
            self.section["marks"].append(dict(attributes).get("class"))

    def handle_endtag(self, tag):
        self.open = []

    def handle_data(self, text):
        if self.open == ["h2", "bdi"]:
            self.sections[text] = self.section
        elif self.open == ["figure", "figcaption"]:
            self.section["captions"].append(text)
        if self.section:
            self.section["text"] += text

    def check_is_inert(self):
        assert not self.tags & {"script", "img", "link", "iframe", "object", "b"}
        names = {name for name, _ in self.attributes}
        assert not [name for name in names if name.startswith("on") or name == "src"]
        assert all(value[0] == "#" for name, value in self.attributes if name == "href")
        drawn = " ".join(value for name, value in self.attributes if name in ("d", "cx", "cy", "y"))
        assert "nan" not in drawn and "inf" not in drawn
