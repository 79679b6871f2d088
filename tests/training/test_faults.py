"""Islands that die, freeze, hang, drift, leave and come back, on cue."""

import itertools
import json
import shutil
import signal

import psutil
import pytest
import torch
from families import assert_same_weights, final_weights
from faults import (
    crash_at,
    drift_at,
    hold_at,
    hung_disk,
    hung_store,
    killed_exchanging,
    log_rows,
    long_enough_to_compile,
    miss_report,
    no_learning_after,
    note_follower,
    signal_at,
    slow_evaluation,
    slow_saves,
    slow_steps,
    wrong_from_the_start,
)
from processes import column, events, free_address, lines, until
from results import assert_matches, wait

import atoll
from atoll.net.membership import contact

KILLED = -signal.SIGKILL


def sizes(run):
    return [size for size, _ in itertools.groupby(column(run, "islands"))]


@pytest.mark.parametrize(("victim", "cue"), [(0, signal_at(4, signal.SIGKILL)), (2, killed_exchanging(4))])
def test_survivors_repeat_the_step_and_each_holds_the_whole_run(victim, cue, fleet, train, chats, tmp_path):
    options = {"eval_data": chats, "eval_every": 3}
    islands = fleet(3, cues={victim: [cue]}, sync="exact", **options)
    islands.pop(victim).wait(KILLED)
    wait(islands)
    alone = train(**options)
    for run in (tmp_path / f"island{index}" for index in range(3) if index != victim):
        assert_matches(run, alone)
        assert_same_weights(run, alone, 1e-4)
        assert column(run, "islands") == [3] * 3 + [2] * 5
        assert [event["island"] for event in events(run, "lost")] == [f"i{victim}"]


def test_a_step_that_one_island_has_committed_is_applied_by_all(fleet, train, tmp_path):
    islands = fleet(3, cues={1: [miss_report(4)], 2: [signal_at(5, signal.SIGKILL)]}, sync="exact")
    wait(islands[:2])
    assert events(tmp_path / "island1", "interrupted")[0]["step"] == 3
    assert not events(tmp_path / "island1", "following")
    assert column(tmp_path / "island1", "islands") == [3] * 4 + [2] * 4
    assert_matches(tmp_path / "island1", train())
    assert_same_weights(tmp_path / "island0", tmp_path / "island1")


@pytest.mark.parametrize(
    ("sync", "death"), [("delta", 7), ("delta", 5), ("lowrank", 7), ("streaming", 7), ("diloco", 7)]
)
def test_every_row_is_trained_once_under_any_sync(sync, death, fleet, train, tmp_path):
    """Island 1 misses exchanges that island 0 has, so they differ in steps and in messages when island 2 dies.

    Step 5 spans two passes over the data, and gives island 2 a row that a survivor has too.
    """
    options = {"steps": 12, "batch": 6}
    cues = {index: [log_rows(tmp_path / f"rows{index}")] for index in range(3)}
    cues[1].append(miss_report(5))
    cues[2].append(signal_at(death, signal.SIGKILL))
    timing = {"sync_every": 3 if sync in ("streaming", "diloco") else 1, "sync_delay": 2}
    wait(fleet(3, cues=cues, sync=sync, **timing, **options)[:2])
    run, alone = tmp_path / "island1", train(**options)
    assert column(run, "tokens") == column(alone, "tokens")
    assert column(run) == column(tmp_path / "island0") == pytest.approx(column(alone), rel=0.35)
    assert_same_weights(run, tmp_path / "island0")
    assert not events(run, "following") and not events(tmp_path / "island0", "following")
    trained = {step: [] for step in range(1, 13)}
    for index in range(3):
        for step, rows in map(json.loads, (tmp_path / f"rows{index}").read_text().splitlines()):
            # What the dead island had not reported is done again.
            trained[step] += rows * (index < 2 or column(run, "islands")[step - 1] == 3)
    assert [len(rows) for rows in trained.values()] == [6] * 12


@pytest.mark.parametrize(("victim", "wipe"), [(0, True), (0, False), (1, True)])
def test_a_dead_island_rejoins_with_its_old_command(victim, wipe, fleet, train, tmp_path):
    options = {"steps": 30, "checkpoint_every": 2, "optimizer": "adamw", "lr": 1e-3}
    cues = {index: [hold_at(8, tmp_path / "go"), slow_steps(0.03)] for index in range(3)}
    cues[victim] = [signal_at(6, signal.SIGKILL)]
    islands = fleet(3, cues=cues, sync="exact", **options)
    islands[victim].wait(KILLED)
    if wipe:
        shutil.rmtree(tmp_path / f"island{victim}")
    islands[victim] = islands[victim].again()
    until(lambda: events(tmp_path / f"island{victim}", "following"))
    (tmp_path / "go").touch()
    wait(islands)
    run = tmp_path / f"island{victim}"
    assert sizes(run) == [3, 2, 3]
    assert_matches(run, train(**options))
    assert_same_weights(run, tmp_path / "island2")


def test_a_joiner_finds_the_run_when_the_island_that_it_names_is_dead(fleet, train, tmp_path):
    cues = {0: [signal_at(3, signal.SIGKILL)], 1: [signal_at(5, signal.SIGKILL)], 2: [hold_at(7, tmp_path / "go")]}
    cues[0].append(hold_at(1, tmp_path / "met"))
    first, second, third = fleet(3, cues=cues, sync="exact")
    # Survivors that have not met yet train apart, and the second might then never compute its step 5.
    until(lambda: all(len(events(tmp_path / name, "joined")) == 2 for name in ("island1", "island2")))
    (tmp_path / "met").touch()
    wait([first, second], KILLED)
    second = second.again()
    until(lambda: events(tmp_path / "island1", "following"))
    (tmp_path / "go").touch()
    wait([second, third])
    assert_matches(tmp_path / "island1", train())


def test_a_joiner_resumes_from_its_own_folder_when_all_are_gone(fleet, train, tmp_path, monkeypatch):
    first, second = fleet(2, cues={0: [signal_at(2, signal.SIGKILL)], 1: [signal_at(5, signal.SIGTERM)]}, sync="exact")
    first.wait(KILLED)
    second.wait(143)
    monkeypatch.setattr(contact, "RETRY_S", 0.0)
    atoll.train(join=first.address, out=tmp_path / "island1", threads=1)
    assert events(tmp_path / "island1", "resumed")[0]["step"] == 5
    assert_matches(tmp_path / "island1", train())


def test_from_three_islands_to_two_to_four(fleet, start, train, tmp_path):
    options = {"steps": 40, "lr": 1e-3}
    cues = {index: [hold_at(6, tmp_path / "go"), slow_steps(0.03)] for index in range(2)}
    islands = fleet(3, cues=cues | {2: [signal_at(3, signal.SIGKILL)]}, sync="exact", **options)
    islands.pop().wait(KILLED)
    islands += [start(f"late{index}", join=islands[0].address) for index in range(2)]
    until(lambda: all(events(tmp_path / f"late{index}", "following") for index in range(2)))
    (tmp_path / "go").touch()
    wait(islands)
    counts = column(tmp_path / "late0", "islands")
    assert (counts[:6], counts[-1]) == ([3, 3, 2, 2, 2, 2], 4)
    assert_matches(tmp_path / "late1", train(**options))
    assert_same_weights(tmp_path / "late1", tmp_path / "island0")


@pytest.mark.parametrize("sync", ["lowrank", "streaming"])
def test_a_late_joiner_replays_the_exchanges_and_needs_no_repair(sync, start, tmp_path):
    address, options = free_address(), {"sync": sync, "sync_every": 3, "sync_delay": 2, "steps": 40}
    first = start(listen=address, prepare=[hold_at(9, tmp_path / "go"), slow_steps(0.03)], **options)
    until(lambda: len(lines(tmp_path / "run")) > 5)
    late = start("late", join=address)
    until(lambda: events(tmp_path / "late", "following"))
    (tmp_path / "go").touch()
    wait([first, late])
    assert len(events(tmp_path / "late", "following")) == 1 and column(tmp_path / "late", "islands")[-1] == 2
    assert column(tmp_path / "late") == column(tmp_path / "run")
    assert_same_weights(tmp_path / "late", tmp_path / "run")


def test_a_joiner_that_freezes_while_it_fetches_holds_nobody_up(start, train, tmp_path):
    address = free_address()
    options = {"listen": address, "sync": "exact", "failure_timeout": 1000}
    cues = [hold_at(3, tmp_path / "go"), hold_at(5, tmp_path / "on"), slow_steps(0.1), note_follower(tmp_path / "seen")]
    first = start(prepare=cues, **options)
    until(lambda: lines(tmp_path / "run"))
    late = start("late", join=address, prepare=[signal_at("second piece", signal.SIGSTOP)])
    until((tmp_path / "seen").exists)
    (tmp_path / "go").touch()
    until(lambda: late.is_stopped)
    (tmp_path / "on").touch()
    until(lambda: events(tmp_path / "run", "finished"))
    late.signal(signal.SIGCONT)
    wait([first, late])
    assert set(column(tmp_path / "late", "islands")) == {1}
    assert_matches(tmp_path / "late", train("alone"))


@pytest.mark.timing
def test_a_frozen_island_is_left_behind_and_catches_up_when_it_wakes(fleet, train, tmp_path):
    options = {"steps": 30, "lr": 1e-3}
    cues = {index: [hold_at(8, tmp_path / "go"), slow_steps(0.03)] for index in (1, 2)}
    islands = fleet(3, cues=cues | {0: [signal_at(4, signal.SIGSTOP)]}, sync="exact", failure_timeout=1, **options)
    until(lambda: len(lines(tmp_path / "island1")) == 7)
    islands[0].signal(signal.SIGCONT)
    until(lambda: events(tmp_path / "island0", "following"))
    (tmp_path / "go").touch()
    wait(islands)
    assert sizes(tmp_path / "island0") == [3, 2, 3]
    assert_matches(tmp_path / "island0", train(**options))


def test_nobody_waits_for_a_late_joiner_to_compile(fleet, start, tmp_path):
    cues = {0: [long_enough_to_compile(tmp_path / "first compiles"), slow_steps(0.1)]}
    (first,) = fleet(1, cues=cues, sync="exact", steps=10**5)
    until((tmp_path / "first compiles").exists)
    start("late", [long_enough_to_compile(tmp_path / "late compiles")], join=first.address)
    until(lambda: column(tmp_path / "island0", "islands").count(2) > 3)
    assert not (tmp_path / "late compiles").exists()


@pytest.mark.parametrize("sync", ["exact", "lowrank"])
def test_sigterm_leaves_without_a_repeated_step(sync, fleet, tmp_path):
    first, second = fleet(2, cues={0: [signal_at(3, signal.SIGTERM)]}, sync=sync)
    assert "The run goes on elsewhere" in first.wait(143).errors
    second.wait()
    together = 3 + (sync != "exact")
    assert column(tmp_path / "island1", "islands") == [2] * together + [1] * (8 - together)
    assert events(tmp_path / "island1", "left") and not events(tmp_path / "island1", "interrupted")


def test_an_exception_is_named_on_the_other_islands(fleet, train, tmp_path):
    first, _ = fleet(2, cues={1: [crash_at(3)]}, sync="exact")
    assert "Island i1 failed: ZeroDivisionError: on cue" in first.wait().errors
    assert_matches(tmp_path / "island0", train())


@pytest.mark.timing
def test_an_island_that_makes_no_progress_is_named_and_left_behind(fleet, train, tmp_path):
    cues = {0: [hold_at(6, tmp_path / "go")], 1: [hold_at(3, tmp_path / "wake")]}
    first, second = fleet(2, cues=cues, sync="exact", share="speed", failure_timeout=0.5)
    until(lambda: len(lines(tmp_path / "island0")) == 5)
    (stuck,) = events(tmp_path / "island0", "stuck")
    assert "Island i1 has made no progress" in stuck["message"] and "_hold (faults.py" in stuck["message"]
    (tmp_path / "wake").touch()
    until(lambda: events(tmp_path / "island1", "following"))
    (tmp_path / "go").touch()
    wait([first, second])
    assert_matches(tmp_path / "island1", train())


@pytest.mark.timing
def test_an_island_that_evaluates_or_saves_for_long_is_not_lost(fleet, chats, tmp_path):
    cues = {1: [slow_evaluation(3.0), slow_saves(3.0)]}
    wait(fleet(2, cues=cues, sync="exact", failure_timeout=1, steps=2, checkpoint_every=1, holdout=2))
    assert column(tmp_path / "island0", "islands") == [2, 2]
    assert not events(tmp_path / "island0", "lost") + events(tmp_path / "island0", "stuck")


@pytest.mark.parametrize(("sync", "victim"), [("exact", 0), ("lowrank", 2)])
def test_a_drifted_island_is_found_and_repaired(sync, victim, fleet, tmp_path):
    cues = {index: [slow_steps(0.03)] for index in range(3)}
    cues[victim].append(drift_at(20))
    wait(fleet(3, cues=cues, sync=sync, steps=45, lr=1e-3))
    assert [event["island"] for event in events(tmp_path / "island1", "drift")] == [f"i{victim}"]
    assert events(tmp_path / f"island{victim}", "received")
    assert_same_weights(tmp_path / f"island{victim}", tmp_path / "island1")
    assert column(tmp_path / "island1", "step") == list(range(1, 46))


def test_an_island_that_differs_before_the_first_step_takes_the_others_state(fleet, train, tmp_path):
    wait(fleet(2, cues={1: [wrong_from_the_start()]}, sync="exact"))
    assert events(tmp_path / "island0", "drift")[0]["step"] == 0
    assert column(tmp_path / "island1", "islands") == [2] * 8
    assert_matches(tmp_path / "island1", train())


@pytest.mark.timing
def test_an_island_whose_disk_hangs_is_left_behind(fleet, train, tmp_path):
    cues = {1: [hung_disk(tmp_path / "go")]}
    islands = fleet(2, cues=cues, sync="exact", failure_timeout=0.5, checkpoint_every=2)
    until(lambda: events(tmp_path / "island0", "finished"))
    assert "Island i1 has made no progress" in events(tmp_path / "island0", "stuck")[0]["message"]
    (tmp_path / "go").touch()
    islands[0].wait()
    assert_matches(tmp_path / "island0", train())


def test_islands_skip_a_busy_store_together(fleet, tmp_path):
    cues = {0: [hold_at(7, tmp_path / "go")], 1: [hung_store(tmp_path / "go")]}
    islands = fleet(2, cues=cues, sync="exact", checkpoint_every=2, store=tmp_path / "bucket")
    until(lambda: len(events(tmp_path / "island0", "warning")) == 2)
    assert [path.name for path in (tmp_path / "bucket").glob("step-*")] == ["step-00000002"]
    (tmp_path / "go").touch()
    wait(islands)


@pytest.mark.timing
def test_a_follower_gives_up_a_donor_that_is_stuck(start, tmp_path):
    address = free_address()
    first = start(listen=address, prepare=[hold_at(3, tmp_path / "go")], sync="exact", failure_timeout=0.5)
    until(lambda: lines(tmp_path / "run"))
    late = start("late", join=address).wait_for("has gone, or is stuck")
    (tmp_path / "go").touch()
    wait([first, late])
    assert column(tmp_path / "late") == column(tmp_path / "run")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_parity_keeps_what_a_lost_island_had_learned(number, fleet, tmp_path):
    """Nothing is exchanged, and the rate is 0 after step 4, so the result is the mean of the three at that step."""
    options = {"sync": "delta", "sync_codec": "fp32", "sync_every": 99, "sync_delay": 0, "steps": 8, "batch": 6}
    cues = {index: [no_learning_after(4)] for index in range(3)}
    wait(fleet(3, "clean", cues, **options))
    # Reports and requests are heard two steps late. Those of step 5 show that all have sent their parity.
    cues[1].append(signal_at(8 if number == signal.SIGKILL else 5, number))
    wait(fleet(3, "without", cues, **options)[::2])
    wait(fleet(3, "parity", cues, snapshot_every=4, **options)[::2])
    assert [event["step"] for event in events(tmp_path / "parity0", "rebuilt")] == [
        4 if number == signal.SIGKILL else 7
    ]
    assert column(tmp_path / "parity2", "step") == list(range(1, 9))
    assert_same_weights(tmp_path / "parity2", tmp_path / "clean0", 1e-6)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(
            final_weights(tmp_path / "without0"), final_weights(tmp_path / "clean0"), rtol=0, atol=1e-3
        )


def test_parity_says_when_two_islands_are_lost(fleet, tmp_path):
    cues = {index: [signal_at(4, signal.SIGKILL)] for index in (1, 2)} | {0: [hold_at(4, tmp_path / "go")]}
    first, *others = fleet(3, cues=cues, sync="delta", sync_delay=0, snapshot_every=2)
    wait(others, KILLED)
    (tmp_path / "go").touch()
    assert "Parity cannot rebuild i1 and i2" in first.wait().errors


@pytest.mark.timing
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_crashed_local_islands_are_started_again_the_first_included(number, start, train, tmp_path):
    options, run = {"steps": 400, "optimizer": "sgd", "lr": 0.02}, tmp_path / "run"
    launcher = start(islands=2, sync="exact", failure_timeout=0.5, **options)
    until(lambda: lines(run) or not launcher.process.is_alive())
    first, second = sorted(psutil.Process(launcher.process.pid).children(), key=lambda child: child.pid)
    first.send_signal(number)
    assert "Local island 0 was killed by SIGKILL" in launcher.wait().errors
    assert events(run, "restart")[0]["wait_s"] == 0.5 and events(run, "received")
    assert not second.is_running()
    assert_matches(run, train("alone", **options))
