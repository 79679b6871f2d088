"""From given measurements to findings and settings."""

from itertools import combinations, permutations

import pytest
from msgspec.structs import replace

from atoll.config.train import TrainConfig
from atoll.core.device import use_threads
from atoll.diagnose import probe_results
from atoll.diagnose.probe_results import ComputeSpeed, DiskSpeed, Hardware, ProbedIsland, ProbedLink
from atoll.probe.advice import advise
from atoll.probe.findings import diagnose
from atoll.probe.text import format_result
from atoll.probe.workload import ProbeWorkload

CPU = ComputeSpeed("cpu", 0, 8, 8, 1e11, None, 5e10, None)


def island(name, memory=10**11, disk=10**12, **compute):
    host = f"10.0.0.{ord(name[0])}"
    return ProbedIsland(
        name, name[0], Hardware(replace(CPU, **compute), memory, DiskSpeed("/", disk, 1e8, None)), f"{host}:7", host
    )


def probed(islands, rate=lambda source: 1e8, closed=(), failed=()):
    names = [each.name for each in islands]
    links = [
        ProbedLink(a, b, b not in closed, "timed out" if b in closed else None, rate(a), 0.001)
        for a, b in permutations(names, 2)
    ]
    tests = [
        probe_results.PairTest(pair, None if pair in failed else 1.0, "timed out") for pair in combinations(names, 2)
    ]
    return diagnose(islands, links, tests, {})


def advice(result, batch=8):
    return {(each.topic, *each.islands): each.flags for each in advise(result, batch, 2.5)}


@pytest.mark.parametrize(
    ("compute", "topic", "flags"),
    [
        ({}, "dtype", "--dtype float32"),
        ({"bfloat16_flops": 3e11}, "dtype", "--dtype bfloat16"),
        ({"bfloat16_flops": 9e10}, "dtype", "--dtype float32"),
        ({}, "threads", "--threads 8"),
        ({"half_threads_flops": 2e11}, "threads", "--threads 4"),
        ({"threads": 32}, "threads", "--islands 1 --threads 8"),
        ({"device": "cuda:0", "accelerators": 4}, "islands", "--islands 4"),
    ],
)
def test_a_machine_gets_the_settings_that_measured_best(compute, topic, flags):
    assert advice(probed([island("a", **compute)]))[topic, "a"] == flags


def test_a_slow_machine_is_kept_if_it_is_worth_a_row():
    result = probed([island("a"), island("b"), island("c", float32_flops=1e10)])
    assert result.ok and [(each.kind, each.island) for each in result.findings] == [("slow_compute", "c")]
    assert ("leave_out", "c") in advice(result, batch=8)
    assert ("keep", "c") in advice(result, batch=32)


def test_a_link_that_fails_is_named_with_both_ends():
    result = probed([island(name) for name in "abc"], failed=[("b", "c")])
    assert not result.ok and [(f.kind, f.island, f.peer) for f in result.findings] == [("bad_link", "b", "c")]
    assert ("leave_out", "b", "c") in advice(result)


def test_a_port_that_others_reach_is_not_blamed_for_a_caller_that_cannot():
    result = probed([island(name) for name in "abc"])
    links = [replace(link, reachable=(link.source, link.target) != ("c", "b")) for link in result.links]
    result = diagnose(result.islands, links, result.tests, {})
    assert result.ok and [(each.kind, each.island) for each in result.findings] == [("blocked", "c")]


def test_a_machine_is_not_slow_beside_the_loopback_of_another():
    result = probed([island(name) for name in ("a0", "a1", "b")])
    tests = [replace(test, seconds=1.0 if "b" in test.pair else 0.001) for test in result.tests]
    assert diagnose(result.islands, result.links, tests, {}).findings == []


def test_the_open_machine_that_sends_fastest_should_listen():
    fleet, rates = [island(name) for name in "abc"], {"a": 1e6, "b": 1e7, "c": 1e8}
    assert advice(probed(fleet))["listen", "a"] == "--listen 10.0.0.97:7"
    assert ("listen", "c") in advice(probed(fleet, rates.get))
    assert ("listen", "b") in advice(probed(fleet, rates.get, closed="c"))


def test_a_machine_behind_a_router_is_told_the_address_to_advertise():
    result = probed([island("a"), replace(island("b"), seen_from="203.0.113.9")], closed="b")
    assert advice(result)["advertise", "b"] == "--advertise 203.0.113.9:PORT"


@pytest.mark.parametrize(("silence_s", "flags"), [(0.2, "--failure-timeout 2.5"), (3.1, "--failure-timeout 7")])
def test_the_failure_timeout_outlasts_the_silences(silence_s, flags):
    result = probed([island("a"), replace(island("b"), longest_silence_s=silence_s)])
    assert advice(result)["failure_timeout",] == flags


def test_a_peers_text_cannot_pose_as_a_line_of_the_report():
    text = format_result(probed([island("a"), island("b", device="cpu\nFound:", error="x\nRecommended:")]))
    assert [line for line in text.splitlines() if line.startswith(("Found", "Recommended"))] == ["Found:"]


@pytest.fixture(scope="module")
def workload():
    use_threads(1)
    return ProbeWorkload(TrainConfig(model="medium", seq_len=64))


def test_adapters_are_recommended_where_only_they_fit(workload):
    roomy = workload.fit(probed([island("a")]))[0].needs[0]
    for lacking in ({"disk": roomy.disk_bytes - 1}, {"memory": 400_000_000}):
        (only,) = workload.fit(probed([island("a", **lacking)]))[1]
        assert only.flags == "--lora 16" and next(iter(lacking)) in only.reason
    (only,) = workload.fit(probed([island("a", memory=10**7)]))[1]
    assert only.flags is None and "Even with --lora 16" in only.reason


@pytest.mark.parametrize(("bytes_per_s", "sync"), [(1e11, "exact"), (1e6, "compressed")])
def test_the_slowest_link_decides_between_exact_and_compressed(workload, bytes_per_s, sync):
    result = probed([island("a"), island("b")], {"a": 1e11, "b": bytes_per_s}.get)
    assert workload.fit(result)[0].sync == sync
