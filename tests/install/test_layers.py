"""The C sources include only downwards, so each layer can be built and read without those above."""

import re

import pytest
from harness import ROOT

# Highest first. A folder may include itself and the rows below it, but not its own row.
CLIENT = [
    ["client/cli", "client/extra"],
    ["client/mirror", "client/inspect", "client/mount"],
    ["client/files", "client/remote"],
    ["client/formats"],
    ["client/lib"],
    ["client/tensor"],
    ["client/include"],
    ["proto"],
]
DAEMON = [["daemon"], ["proto"]]


def folder_of(path):
    parts = path.split("/")
    return "/".join(parts[:2]) if parts[0] == "client" else parts[0]


@pytest.mark.parametrize(
    ("top", "layers"), [("client", CLIENT), ("daemon", DAEMON), ("proto", DAEMON)]
)
def test_includes_go_one_way(top, layers):
    allowed = {
        folder: {folder}.union(*layers[row + 1 :])
        for row, folders in enumerate(layers)
        for folder in folders
    }
    includes = [
        (str(source.relative_to(ROOT)), header)
        for source in sorted((ROOT / top).rglob("*.[ch]"))
        for header in re.findall(r'^#\s*include "(.+)"', source.read_text(), re.M)
    ]
    assert includes
    assert not [
        f"{source} includes {header}"
        for source, header in includes
        if folder_of(header) not in allowed.get(folder_of(source), ())
    ]
