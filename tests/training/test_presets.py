"""The presets for slow links in real processes: through a death, a join and a stop."""

import signal

import pytest
from families import assert_same_weights
from faults import hold_at, nan_at, signal_at, slow_steps
from processes import column, events, lines, until
from results import wait

ROUNDS = {"sync_every": 3}
PRESETS = {
    "sparseloco": ROUNDS | {"sync_density": 0.2},
    "eager": ROUNDS | {"sync_codec": "lowrank", "sync_feedback": "plain"},
    "co2": ROUNDS,
    "noloco": ROUNDS,
    "powersgd": {"sync_rank": 2},
    "econtrol": {"sync_density": 0.2},
}


@pytest.mark.parametrize("sync", PRESETS)
def test_a_preset_survives_a_death_and_the_return(sync, fleet, tmp_path):
    run, go = tmp_path / "island0", tmp_path / "go"
    cues = {0: [hold_at(12, go), slow_steps(0.02)], 2: [signal_at(5, signal.SIGKILL)]}
    options = {"share": "equal", "failure_timeout": 100, "steps": 41, "batch": 6, "lr": 0.003}
    *islands, victim = fleet(3, cues=cues, sync=sync, **options, **PRESETS[sync])
    victim.wait(-signal.SIGKILL)
    until(lambda: len(lines(run)) > 6 or not islands[0].process.is_alive())
    victim = victim.again().wait_for("Fetching")
    go.touch()
    wait([*islands, victim])
    assert column(run, "step") == list(range(1, 42)) and column(run, "islands")[-1] == 3
    assert column(run)[-1] < column(run)[0] - 0.7
    assert not events(run, "drift") and len(events(tmp_path / "island2", "received")) == 1
    assert_same_weights(run, tmp_path / "island2")


@pytest.mark.parametrize("sync", ["eager", "noloco", "econtrol"])
def test_a_stopped_fleet_resumes_to_equal_bits(sync, fleet, tmp_path):
    options = {"sync": sync, "steps": 14, "share": "equal", **PRESETS[sync]}
    wait(fleet(2, "clean", **options))
    wait(fleet(2, cues={index: [signal_at(5, signal.SIGINT)] for index in range(2)}, **options), 130)
    wait(fleet(2, **options))
    assert column(tmp_path / "island1") == column(tmp_path / "clean0")
    assert_same_weights(tmp_path / "island1", tmp_path / "clean0")


@pytest.mark.parametrize("sync", ["powersgd", "ef"])
def test_a_nan_is_skipped_by_all_and_leaves_no_trace_in_the_error(sync, fleet, tmp_path):
    wait(fleet(2, cues={1: [nan_at([3])]}, sync=sync))
    assert [event["step"] for event in events(tmp_path / "island0", "skipped")] == [3]
    assert_same_weights(tmp_path / "island0", tmp_path / "island1")
