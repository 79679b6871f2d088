"""Two machines with two wires between them."""

import pytest
from faults import hold_at
from namespaces import two_paths
from processes import column, events, lines, on_host, until
from results import assert_matches, wait

pytestmark = [pytest.mark.netns, pytest.mark.timing]


def test_a_run_outlasts_a_throttle_and_then_the_loss_of_the_path_that_it_joined_by(start, train, tmp_path):
    gates, secret = {3: tmp_path / "throttled", 6: tmp_path / "cut"}, {"ATOLL_TOKEN": "a secret for tests"}
    with two_paths(40) as network:
        paths = [f"{network.address(0, path)}:7600" for path in range(2)]
        cues = [[on_host(network, host), *(hold_at(*gate) for gate in gates.items())] for host in range(2)]
        options = {"sync": "exact", "min_islands": 2, "failure_timeout": 10}
        first = start("i0", cues[0], secret, name="i0", listen="0.0.0.0:7600", **options)
        joiner = start("i1", cues[1], secret, name="i1", join=",".join(paths))
        until(lambda: len(lines(tmp_path / "i0")) == 2)
        network.set_rate(4, path=1)
        gates[3].touch()
        until(lambda: len(lines(tmp_path / "i0")) == 5)
        network.black_hole(0)
        gates[6].touch()
        wait([first, joiner])
    alone = train()
    for run in tmp_path / "i0", tmp_path / "i1":
        assert [event["paths"] for event in events(run, "paths") if "paths" in event] == [paths]
        assert set(column(run, "islands")) == {2} and not events(run, "lost")
        assert_matches(run, alone)
