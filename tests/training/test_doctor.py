"""Faults planted in real runs: what the doctor finds, and what the run does about them."""

import json
import signal

import pytest
from faults import hold_at, nan_at, signal_at, slow_steps
from namespaces import slow_link
from planted import FAULTS, impatient, slow_clock, slow_pair
from processes import column, events, lines, on_host, until
from results import assert_matches, wait
from simulated import named

from atoll.diagnose.doctor import diagnose

TOKEN = {"ATOLL_TOKEN": "a secret for tests"}
ENDLESS = {"steps": 10**6, "warmup": 0, "compile": "never"}


def found(run):
    return named(diagnose(run).findings)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text("".join(f"{number * number} is the square of {number}. " for number in range(2000)))
    return {"data": path, "seq_len": 64}


@pytest.fixture
def wired(start, text):
    """Starts islands on hosts of their own."""

    def wired(network, cues=(), **options):
        address, count = f"{network.addresses[0]}:7700", len(network.names)
        first = {"listen": address, "min_islands": count, "model": "tiny", "batch": count, **text, **options}
        return [
            start(
                f"island{i}",
                [on_host(network, i), *cues],
                TOKEN,
                name=f"i{i}",
                **({"join": address, "compile": "never"} if i else first),
            )
            for i in range(count)
        ]

    return wired


@pytest.mark.parametrize("sync", ["exact", "streaming"])
def test_every_island_holds_every_islands_times(fleet, tmp_path, sync):
    wait(fleet(3, cues={1: [slow_steps(0.05)]}, sync=sync, share="equal", steps=6))
    rounds, *others = (diagnose(tmp_path / f"island{i}").rounds for i in range(3))
    by_name = [sorted(steps, key=lambda step: step.island) for steps in rounds]
    for other in others:
        assert [sorted(steps, key=lambda step: step.island) for steps in other] == by_name
    assert [[step.tokens for step in steps] for steps in by_name] == column(tmp_path / "island0", "island_tokens")
    for step in (step for steps in rounds for step in steps):
        assert step.data_s + step.compute_s + step.blocked_s <= step.seconds + 1e-3
        assert step.compute_s >= 0.05 * (step.island == "i1")
    received = sum(flow.num_bytes for steps in rounds for step in steps for flow in step.flows)
    sent = sum(column(tmp_path / f"island{i}", "bytes_sent")[-1] for i in range(3))
    assert sync != "exact" or received == pytest.approx(sent, rel=0.1)


@pytest.mark.timing
@pytest.mark.parametrize(
    ("name", "sync"),
    [
        ("slow disk", "streaming"),
        ("blocked call", "exact"),
        ("killed", "streaming"),
        ("device error", "exact"),
        ("memory leak", "exact"),
        ("NaN", "exact"),
        ("NaN", "streaming"),
        ("flipped weight", "exact"),
    ],
)
def test_a_planted_fault_is_named_and_those_who_waited_are_not(fleet, text, tmp_path, name, sync):
    fault = FAULTS[name]
    islands = fleet(3, cues={0: [fault.cue(8, 0.3)]}, sync=sync, steps=30, batch=6, **text)
    wait(islands[1:])
    assert found(tmp_path / "island1") == found(tmp_path / "island2") == {(fault.kind, "i0")}
    if fault.kind in ("crash", "out_of_memory"):
        islands[0].process.join(60)
        assert (diagnose(tmp_path / "island0").state, found(tmp_path / "island0")) == ("dead", {(fault.kind, "i0")})
        assert name != "memory leak" or "Traceback" not in islands[0].errors


@pytest.mark.timing
def test_a_frozen_island_does_not_blame_those_who_went_on_and_a_live_run_can_be_asked(fleet, text, tmp_path, command):
    first, *_ = fleet(3, cues={0: [signal_at(8, signal.SIGSTOP)]}, sync="exact", **text, **ENDLESS)
    until(lambda: events(tmp_path / "island1", "finding") and len(lines(tmp_path / "island1")) > 8)
    result = json.loads(command("doctor", tmp_path / "island1", json=True))
    assert (result["state"], [(f["kind"], f["island"]) for f in result["findings"]]) == ("running", [("hang", "i0")])
    first.signal(signal.SIGCONT)
    until(
        lambda: (
            len(events(tmp_path / "island0", "epoch")[-1]["islands"]) == 3 and events(tmp_path / "island0", "received")
        )
    )
    assert found(tmp_path / "island0") == {("hang", "i0")}


def test_a_run_that_was_killed_says_so_after_it_has_resumed(start, tmp_path):
    killed = start(prepare=[signal_at(5, signal.SIGKILL)], checkpoint_every=2).wait(-signal.SIGKILL)
    assert (diagnose(tmp_path / "run").state, found(tmp_path / "run")) == ("dead", {("crash", "island-0")})
    killed.again().wait()
    assert (diagnose(tmp_path / "run").state, found(tmp_path / "run")) == ("finished", {("crash", "island-0")})


def test_a_stop_is_no_finding(start, tmp_path):
    start(prepare=[signal_at(3, signal.SIGTERM)]).wait(128 + signal.SIGTERM)
    assert (diagnose(tmp_path / "run").state, found(tmp_path / "run")) == ("stopped", set())


def test_the_island_whose_numbers_end_a_run_is_named_although_all_fail(fleet, tmp_path):
    wait(fleet(2, cues={1: [nan_at(range(3, 99))]}, sync="exact", share="equal", steps=20), code=1)
    assert found(tmp_path / "island0") == {("bad_numbers", "i1")}


def test_a_latecomer_holds_what_happened_before_it_came(fleet, start, text, tmp_path):
    first, _ = fleet(2, cues={1: [signal_at(5, signal.SIGKILL)]}, sync="exact", **text, **ENDLESS)
    until(lambda: events(tmp_path / "island0", "finding"))
    late = start("late", join=first.address, name="late")
    until(lambda: events(tmp_path / "late", "epoch"))
    late.signal(signal.SIGTERM)
    late.wait(128 + signal.SIGTERM)
    assert ("crash", "i1") in found(tmp_path / "late")
    assert diagnose(tmp_path / "late").rounds[0][0].step == 1


@pytest.mark.timing
def test_a_slow_island_is_warned_of_steps_aside_and_is_taken_back(fleet, text, tmp_path):
    (factor := tmp_path / "factor").write_text("40")
    run, cues = tmp_path / "island0", {1: [impatient, slow_clock(6, factor)]}
    fleet(2, cues=cues, sync="streaming", batch=8, **text, **ENDLESS)
    until(lambda: events(run, "set_aside") and events(run, "epoch")[-1]["islands"] == ["i0"])
    assert ("slow_compute", "i1") in [(e["finding"]["kind"], e["island"]) for e in events(run, "finding")]
    aside_at = len(lines(run))
    until(lambda: len(lines(run)) > aside_at + 150)
    assert not events(run, "taken_back")
    factor.write_text("1")
    until(lambda: events(run, "taken_back") and events(run, "epoch")[-1]["islands"] == ["i0", "i1"])
    assert not events(run, "interrupted")
    assert ("slow_compute", "i1") in found(run)


@pytest.mark.timing
def test_an_island_that_is_aside_goes_on_when_the_others_die(fleet, text, tmp_path):
    cues = {1: [impatient, slow_clock(6, 40)]}
    first, _ = fleet(2, cues=cues, sync="streaming", batch=8, **text, **ENDLESS)
    until(lambda: events(tmp_path / "island1", "received"))
    reached = events(tmp_path / "island1", "received")[0]["step"]
    first.signal(signal.SIGKILL)
    until(lambda: len(events(tmp_path / "island1", "started")) == 2)
    assert int(events(tmp_path / "island1", "started")[1]["message"].split()[3]) > reached


@pytest.mark.timing
@pytest.mark.netns
def test_the_ring_is_reordered_round_a_slow_link_with_the_same_result(wired, train, text, tmp_path):
    run, go = tmp_path / "island0", tmp_path / "go"
    with slow_link(None, 3) as network:
        islands = wired(network, [hold_at(8, go)], sync="exact", steps=24, lr=1e-3)
        until(lambda: len(lines(run)) == 7)
        slow_pair(network, 2, 1, 50)
        go.touch()
        wait(islands)
    assert events(run, "epoch")[-1]["islands"] == ["i0", "i2", "i1"]
    (finding,) = [finding for finding in diagnose(run).findings if finding.kind == "slow_link"]
    assert (finding.island, finding.peer) == ("i2", "i1")
    last = next(step for step in diagnose(run).rounds[-1] if step.island == "i1")
    assert {flow.sender: flow.num_bytes > 10**6 for flow in last.flows} == {"i0": True, "i2": False}
    assert_matches(run, train("alone", model="tiny", batch=3, steps=24, lr=1e-3, **text))


@pytest.mark.timing
@pytest.mark.netns
def test_a_pair_with_a_slow_link_exchanges_through_a_third_island(wired, tmp_path):
    run = tmp_path / "island0"
    with slow_link(None, 3) as network:
        wired(network, sync="delta", **ENDLESS)
        until(lambda: len(lines(run)) > 7)
        slow_pair(network, 2, 1, 30)
        until(lambda: "i1 and i2 exchange through i0" in events(run, "epoch")[-1]["message"])
        until(lambda: any(flow.path == "through i0" for step in diagnose(run).rounds[-1] for flow in step.flows))


@pytest.mark.timing
@pytest.mark.netns
def test_an_island_behind_a_slow_line_is_named_steps_aside_and_returns(wired, tmp_path):
    run = tmp_path / "island0"
    with slow_link(None, 3) as network:
        wired(network, [impatient], sync="exact", **ENDLESS)
        until(lambda: len(lines(run)) > 7)
        network.set_rate(80, [1])
        until(lambda: events(run, "epoch")[-1]["islands"] == ["i0", "i2"])
        (finding,) = [finding for finding in diagnose(run).findings if finding.kind == "slow_link"]
        assert (finding.island, finding.peer) == ("i1", None)
        network.set_rate(None, [1])
        until(lambda: len(events(run, "epoch")[-1]["islands"]) == 3)
