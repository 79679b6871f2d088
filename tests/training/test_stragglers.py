"""Slow and stalled islands under exact gradients, as real processes, against one process."""

import json
import signal

import pytest
import torch
from families import assert_same_weights
from faults import hold_at, machine, signal_at
from processes import column, events, free_address, lines, until
from results import assert_matches, wait
from safetensors.torch import load_file

import atoll

SWEEP = {"sweep": "lr=0.01,0.003", "lr": None}


def assert_same_adapters(first, second):
    adapters = (load_file(run / "adapter/adapter_model.safetensors") for run in (first, second))
    torch.testing.assert_close(*adapters, rtol=0, atol=0)


def test_the_faster_machine_takes_more_rows_and_the_result_matches(start, train, tmp_path):
    """The other is four times slower, and fits smaller passes."""
    address, options = free_address(), {"batch": 9, "steps": 10}
    first = start(listen=address, min_islands=2, prepare=[machine(1e-4)], **options)
    wait([start("slow", join=address, micro_tokens=50, prepare=[machine(4e-4)]), first])
    fast, slow = (sum(tokens) for tokens in zip(*column(tmp_path / "run", "island_tokens")[4:], strict=True))
    assert fast > 2 * slow > 0
    assert_matches(tmp_path / "slow", train("alone", **options))
    assert_same_weights(tmp_path / "run", tmp_path / "slow")


@pytest.mark.parametrize(("share", "sync"), [("speed", "lowrank"), ("equal", "exact")])
def test_rows_follow_a_change_of_speed_unless_told_not_to(share, sync, fleet, tmp_path):
    wait(fleet(2, cues={1: [machine(5e-4, first_step=5)]}, sync=sync, share=share, batch=9, steps=12))
    fast, slow = column(tmp_path / "island0", "island_tokens")[-1]
    assert (fast > 2 * slow > 0) == (share == "speed")


@pytest.mark.parametrize(("count", "victim", "frozen"), [(2, 0, False), (2, 1, True), (3, 1, False)])
def test_the_others_take_over_from_a_stalled_island_until_it_is_back(count, victim, frozen, fleet, train, tmp_path):
    options, go, other = {"steps": 30, "lr": 0.003}, tmp_path / "go", tmp_path / f"island{1 - victim}"
    cues = {index: [machine(5e-5)] for index in range(count)}
    cues[victim].append(signal_at(5, signal.SIGSTOP) if frozen else hold_at(5, go))
    islands = fleet(count, cues=cues, sync="exact", failure_timeout=100, **options)
    until(lambda: len(lines(other)) >= 9 or not islands[0].process.is_alive())
    assert len(lines(tmp_path / f"island{victim}")) == 4
    go.touch()
    islands[victim].signal(signal.SIGCONT)
    wait(islands)
    assert (f"i{victim}", 5) in [(event["island"], event["step"]) for event in events(other, "takeover")]
    assert len(events(other, "epoch")) == 1 and column(other, "islands") == [count] * 30
    assert_matches(other, train("alone", **options))
    assert_same_weights(tmp_path / "island0", tmp_path / "island1")


@pytest.mark.timing
def test_the_all_reduce_returns_when_the_stalls_are_over(fleet, tmp_path):
    run, go = tmp_path / "island0", tmp_path / "go"
    islands = fleet(2, cues={0: [machine(2e-4)], 1: [machine(2e-4), hold_at(4, go)]}, sync="exact", steps=30)
    until(lambda: events(run, "takeover") or not islands[0].process.is_alive())
    go.touch()
    wait(islands)
    summed = [line["step"] for line in lines(run, "island_s")]
    assert summed[:3] == [1, 2, 3] and summed[3] > 13


def test_an_island_that_dies_during_a_takeover_costs_no_row(fleet, train, tmp_path):
    cues = {1: [hold_at(4, go := tmp_path / "go")], 2: [signal_at(7, signal.SIGKILL)]}
    islands = fleet(3, cues=cues, sync="exact", steps=12, batch=9, failure_timeout=100)
    until(lambda: events(tmp_path / "island0", "lost") or not islands[0].process.is_alive())
    go.touch()
    wait(islands[:2])
    assert_matches(tmp_path / "island1", train("alone", steps=12, batch=9))
    # It commits the results that had arrived. If the other is further ahead than that, it then fetches the state.
    assert events(tmp_path / "island1", "interrupted")[0]["step"] >= 4


@pytest.mark.parametrize("count", [3, 4])
def test_a_gradient_code_goes_on_without_a_stalled_island(count, fleet, train, tmp_path):
    """Three islands take a cyclic code, and four a repetition code."""
    run, go = tmp_path / "island1", tmp_path / "go"
    islands = fleet(count, cues={0: [hold_at(2, go), hold_at(3, go)]}, sync="coded", failure_timeout=100, batch=8)
    until(lambda: len(lines(run)) >= 7 or not islands[0].process.is_alive())
    go.touch()
    wait(islands)
    assert_matches(run, train("alone", batch=8))
    assert_same_weights(run, tmp_path / "island0")


@pytest.mark.parametrize("sync", ["sr-sgc", "m-sgc"])
def test_each_run_of_a_coded_sweep_equals_that_run_alone_through_a_death_and_a_return(sync, fleet, command, tmp_path):
    options, go = {"batch": 8, "steps": 12, "holdout": 1}, tmp_path / "go"
    cues = {0: [machine(2e-5), hold_at(6, go)], 1: [machine(2e-4), hold_at(6, go)], 2: [signal_at(3, signal.SIGKILL)]}
    *islands, victim = fleet(3, cues=cues, sync=sync, **options, **SWEEP)
    victim.wait(-signal.SIGKILL)
    victim = victim.again().wait_for("Fetching")
    go.touch()
    wait([*islands, victim])
    assert set(column(tmp_path / "island0", "islands")) == {2, 3}
    for lr in (0.01, 0.003):
        command("train", tmp_path / f"island0/sweep/lr={lr}/config.toml", out=(alone := tmp_path / f"alone{lr}"))
        assert max(column(alone, "lr")) == pytest.approx(lr)
        assert_matches(tmp_path / f"island2/sweep/lr={lr}", alone)
        assert_same_weights(tmp_path / f"island2/sweep/lr={lr}", tmp_path / f"island0/sweep/lr={lr}")


def test_a_sweep_outlives_runs_that_diverge_until_all_have(train):
    options = {"lr": None, "optimizer": "sgd", "clip": 0, "steps": 10}
    run = train(sweep="lr=0.01,1e20,1e21,1e22,1e23,1e24", **options)
    assert len(events(run, "skipped")) == 5 * 5
    assert_same_weights(run, run / "sweep/lr=0.01")
    with pytest.raises(atoll.AtollError, match="NaN or infinite"):
        train("hopeless", sweep="lr=1e20,1e21", **options)


def test_a_stopped_sweep_resumes_and_the_best_run_is_its_model(start, train, command, tmp_path):
    options, run = (
        {"sweep": "lr=0,0.01 schedule=constant,linear", "lr": None, "lora": 2, "holdout": 2},
        tmp_path / "run",
    )
    first = start(prepare=[signal_at(3, signal.SIGTERM)], json=True, **options).wait(143)
    result = json.loads(first.again().wait().output)
    best = min(result["runs"], key=result["runs"].get)
    assert best.startswith("lr=0.01") and result["eval_loss"] == result["runs"][best] and len(result["runs"]) == 4
    assert_same_adapters(run, run / "sweep" / best)
    assert not list(run.glob("sweep/*/model"))
    alone = train("alone", lora=2, holdout=2, schedule="linear")
    assert_same_adapters(run / "sweep/lr=0.01,schedule=linear", alone)
    assert "=linear to" in command("export", run, out=tmp_path / "linear/model", variant="lr=0.01,schedule=linear")
    assert_same_weights(tmp_path / "linear", alone)
    assert "It has: lr=0," in command("export", run, out=tmp_path / "none", variant="lr=1", code=2)
    assert "--sweep is None" in start(**options | {"sweep": None}).wait(2).errors


def test_a_code_is_chosen_from_an_earlier_runs_delays(fleet, start, tmp_path):
    wait(fleet(3, "recorded", sync="exact", share="equal", batch=9, steps=12))
    log = tmp_path / "recorded0/metrics.jsonl"
    assert "is of 3 islands" in start(sync="coded", islands=2, delay_profile=log).wait(2).errors
    # Two islands stall together for most of the time.
    steps = [line | {"time": 0, "island_s": [1, *[400 if line["step"] == 5 else 1] * 2]} for line in lines(log.parent)]
    log.write_text("".join(json.dumps(line) + "\n" for line in steps))
    wait(fleet(3, sync="coded", delay_profile=log.parent, batch=9, steps=2))
    assert [event["choice"]["stragglers"] for event in events(tmp_path / "island2", "sync")] == [2]
