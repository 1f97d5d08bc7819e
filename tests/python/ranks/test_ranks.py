"""Runs with a group, on one daemon and on many. One launch of five ranks plays every scenario."""

import pytest
import ranks_agreeing
import ranks_dcp
import ranks_mirroring
import ranks_sharing
from ranks import Launch, scenarios_of

# The very last one loses touch with a rank.
SCENARIOS = scenarios_of(ranks_sharing, ranks_mirroring, ranks_dcp, ranks_agreeing)


@pytest.fixture(scope="module")
def launch(tmp_path_factory, request):
    chosen = [
        item.callspec.params["play"]
        for item in request.session.items
        if item.module is request.module
    ]
    return Launch(tmp_path_factory.mktemp("ranks"), 5, chosen)


@pytest.mark.parametrize("play", SCENARIOS, ids=lambda play: play.__name__)
def test_ranks(launch, play):
    launch.check(play)
