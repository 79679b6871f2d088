"""`--sync auto` between network namespaces. The tests look at what it chooses, not at how fast it is."""

import re

import pytest
from families import assert_same_weights
from faults import hold_at, slow_steps
from namespaces import slow_link
from processes import column, events, lines, on_host, until

pytestmark = [pytest.mark.netns, pytest.mark.timing]


def test_auto_follows_the_link_down_and_up(start, tmp_path):
    run, gates = tmp_path / "run", {4: tmp_path / "slower", 20: tmp_path / "faster"}
    cues = [slow_steps(0.1), *(hold_at(step, path) for step, path in gates.items())]
    secret = {"ATOLL_TOKEN": "not for the files", "ATOLL_CACHE": str(tmp_path / "cache")}
    with slow_link(None) as network:
        address = f"{network.addresses[0]}:7700"
        # This model's messages outlast the shaper's burst. Shorter ones would not show that the link has changed.
        options = {"model": "tiny", "lr": 1e-3, "steps": 60, "listen": address, "min_islands": 2}
        first = start("run", [on_host(network, 0), *cues], secret, **options)
        joiner = start("joiner", [on_host(network, 1), *cues], secret, join=address)
        for gate, logged, mbit in zip(gates.values(), (3, 17), (3, None), strict=True):
            until(lambda logged=logged: len(lines(run)) >= logged or not first.process.is_alive())
            network.set_rate(mbit)
            gate.touch()
        first.wait()
        joiner.wait()
    choices = events(run, "sync")
    assert [event["choice"] for event in events(tmp_path / "joiner", "sync")] == [event["choice"] for event in choices]
    assert all("Mbit/s" in event["message"] for event in choices)
    assert choices[0]["choice"]["kind"] == choices[-1]["choice"]["kind"] == "exact"
    assert [event["choice"]["codec"] for event in choices if event["step"] < 20][-1] == "lowrank"
    assert column(run, "step") == list(range(1, 61))
    assert_same_weights(run, tmp_path / "joiner")
    assert not any(b"not for the files" in path.read_bytes() for path in run.rglob("*") if path.is_file())


def test_auto_chooses_for_the_one_slow_link_among_fast_ones(start, tmp_path):
    secret = {"ATOLL_TOKEN": "a secret for tests"}
    with slow_link(None, hosts=3) as network:
        network.set_rate(3, hosts=[2])
        address, cues = f"{network.addresses[0]}:7700", [[on_host(network, host), slow_steps(0.1)] for host in range(3)]
        first = start("run", cues[0], secret, model="tiny", steps=3, listen=address, min_islands=3)
        for island in [*(start(f"joiner{host}", cues[host], secret, join=address) for host in (1, 2)), first]:
            island.wait()
    choice = events(tmp_path / "run", "sync")[0]
    assert choice["choice"]["codec"] == "lowrank" and float(re.search(r"carries ([\d.]+)", choice["message"])[1]) < 7
