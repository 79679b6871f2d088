"""A pool whose islands die, freeze, leave, join and return, on cue. Every run must give one process's results."""

import shutil
import signal

import pytest
from families import assert_same_weights
from faults import signal_at
from namespaces import slow_link
from pools import (
    EXACT,
    has_no_copy_of,
    holds_at_most,
    killed_while_moving,
    lingers,
    links_too_slow_for_copies,
    misses_vote,
    signal_in_backward,
    slow_until,
    waits_for_returns,
)
from processes import column, events, free_address, lines, on_host, until
from quantized_runs import assert_same_adapters
from results import assert_matches, wait

KILLED = -signal.SIGKILL
RECIPE = {"steps": 8, "batch": 4, "lr": 0.01, "optimizer": "adamw", "clip": 1.0, "holdout": 2, "eval_every": 4}
LONG = RECIPE | {"steps": 60, "lr": 1e-3, "eval_every": 30}


@pytest.fixture
def run(fleet, reference, tmp_path):
    """Starts a pool. `run.check` compares an island's log and model with one process's."""

    def run(count, recipe=RECIPE, **options):
        model, alone = reference("llama", 4, {}, **recipe)

        def check(name):
            assert_matches(tmp_path / name, alone)
            assert_same_weights(tmp_path / name, alone, 1e-3)

        run.check = check
        run.recipe = recipe | {"model": model, "weight_decay": 0.1}
        return fleet(count, **run.recipe, **EXACT, failure_timeout=1.5, **options)

    return run


def holders(folder):
    return [[name for stage in event["stages"] for name in stage["holders"]] for event in events(folder, "stages")]


@pytest.mark.parametrize("victim", [0, 1, 2])
def test_a_lora_run_repeats_no_step_when_any_island_is_killed(run, tmp_path, victim):
    islands = run(3, RECIPE | {"lora": 4}, cues={victim: [signal_in_backward(5, signal.SIGKILL)]})
    islands.pop(victim).wait(KILLED)
    wait(islands)
    for name in {"island0", "island1", "island2"} - {f"island{victim}"}:
        run.check(name)
        assert column(tmp_path / name, "islands") == [3] * 4 + [2] * 4
        assert not events(tmp_path / name, "rewound")


@pytest.mark.parametrize("victim", [0, 2])
def test_full_fine_tuning_goes_back_to_the_copy_that_the_others_have(run, tmp_path, victim):
    islands = run(
        3, RECIPE | {"eval_every": 8}, checkpoint_every=3, cues={victim: [signal_in_backward(6, signal.SIGKILL)]}
    )
    islands.pop(victim).wait(KILLED)
    wait(islands)
    run.check("island1")
    assert [(event["step"], event["steps"]) for event in events(tmp_path / "island1", "rewound")] == [(3, 2)]
    assert "goes back to the last checkpoint" in events(tmp_path / "island1", "risk")[0]["message"]


def test_a_stage_with_two_holders_loses_no_step(run, tmp_path):
    islands = run(2, pool_stages=1, cues={0: [signal_at(3, signal.SIGKILL)]})
    islands[0].wait(KILLED)
    islands[1].wait()
    run.check("island1")
    assert not events(tmp_path / "island1", "rewound")


def test_a_frozen_island_is_left_out_and_takes_a_stage_again_when_it_wakes(run, tmp_path):
    cues = {0: [slow_until(3)], 1: [signal_in_backward(3, signal.SIGSTOP)]}
    islands = run(3, LONG | {"lora": 4}, cues=cues)
    until(lambda: 2 in column(tmp_path / "island0", "islands"))
    islands[1].signal(signal.SIGCONT)
    wait(islands)
    for index in range(3):
        run.check(f"island{index}")
    assert len(holders(tmp_path / "island0")[-1]) == 3


def test_a_joiner_takes_over_layers_and_a_leaver_hands_them_back(run, start, tmp_path):
    first, second = run(2, LONG, cues={0: [slow_until(3)]})
    until(lambda: len(lines(tmp_path / "island0")) >= 2)
    third = start("island2", join=first.address, name="i2")
    until(lambda: 3 in column(tmp_path / "island0", "islands"))
    second.signal(signal.SIGTERM)
    second.wait(143)
    fourth = start("island3", join=first.address, name="i3")
    wait([first, third, fourth])
    for name in ("island0", "island2", "island3"):
        run.check(name)
    assert not events(tmp_path / "island0", "rewound")
    assert sorted(holders(tmp_path / "island0")[-1]) == ["i0", "i2", "i3"]


def test_a_fault_while_layers_move_loses_no_step(run, start, tmp_path):
    first, second = run(2, LONG, cues={0: [slow_until(3, from_step=2)]})
    until(lambda: len(lines(tmp_path / "island0")) >= 2)
    start("doomed", [killed_while_moving()], join=first.address, name="i2").wait(KILLED)
    wait([first, second, start("island2", join=first.address, name="i3")])
    run.check("island0")
    assert not events(tmp_path / "island0", "rewound")


def test_survivors_that_cannot_hold_the_model_wait_and_the_lost_island_returns(run, tmp_path):
    small = holds_at_most(0.7)
    first, second = run(2, RECIPE | {"lora": 4}, cues={0: [small], 1: [small, signal_at(4, signal.SIGKILL)]})
    second.wait(KILLED)
    first.wait_for("Waiting for more islands")
    wait([first, second.again()])
    run.check("island0")
    assert column(tmp_path / "island0", "islands") == [2] * 8


def test_a_stage_with_no_copy_comes_back_with_its_machine(run, tmp_path):
    """The links are too slow for any copy, and both islands stop in order, so each has only its own stage."""
    cues = {index: [waits_for_returns(), links_too_slow_for_copies, signal_at(4, signal.SIGTERM)] for index in range(2)}
    first, second = run(2, RECIPE | {"eval_every": 8}, cues=cues)
    wait([first, second], 143)
    assert not list(tmp_path.glob("island?/checkpoints/*"))
    wait([first.again(), second.again()])
    run.check("island1")
    assert not events(tmp_path / "island1", "rewound")


def test_checkpoints_resume_on_one_machine_and_the_reverse(run, train, start, fleet, tmp_path):
    islands = run(2, checkpoint_every=2, cues={index: [signal_at(4, signal.SIGKILL)] for index in range(2)})
    wait(islands, KILLED)
    start("island0", [signal_at(6, signal.SIGTERM)], **run.recipe).wait(143)
    shutil.rmtree(tmp_path / "island1")
    wait(fleet(3, **run.recipe, **EXACT))
    run.check("island2")
    assert column(tmp_path / "island2", "islands") == [2] * 2 + [1] * 4 + [3] * 2


def test_a_new_pool_resumes_from_the_store(run, fleet, tmp_path):
    store = tmp_path / "store"
    islands = run(
        2, store=store, checkpoint_every=3, cues={0: [signal_at(4, signal.SIGTERM)], 1: [signal_at(4, signal.SIGTERM)]}
    )
    wait(islands, 143)
    wait(fleet(2, "new", **run.recipe, **EXACT, store=store))
    run.check("new1")
    assert events(tmp_path / "new0", "resumed")[0]["step"] >= 3


def test_an_island_that_wakes_after_the_end_gets_the_model(run, tmp_path):
    first, second, third = run(3, RECIPE | {"lora": 4}, cues={2: [signal_at(3, signal.SIGSTOP)], 0: [lingers]})
    first.wait_for("Finished step 8")
    third.signal(signal.SIGCONT)
    wait([second, third])
    run.check("island2")


def test_joiners_fetch_only_their_layers_and_outlive_the_machine_that_had_the_model(reference, start, tmp_path):
    recipe = RECIPE | {"lora": 4}
    model, alone = reference("llama", 4, {}, **recipe)
    own_copy = shutil.copytree(model, tmp_path / "model")
    address = free_address()
    options = recipe | EXACT | {"model": own_copy, "weight_decay": 0.1, "listen": address, "min_islands": 3}
    token = {"ATOLL_TOKEN": "a secret for tests"}
    first = start("first", [signal_at(5, signal.SIGKILL)], token, **options)
    joiners = [
        start(
            name,
            [has_no_copy_of(own_copy)],
            token | {"ATOLL_CACHE": str(tmp_path / f"{name}-cache")},
            join=address,
            kernels="torch",
        )
        for name in ("second", "third")
    ]
    first.wait(KILLED)
    wait(joiners)
    (killed,) = events(tmp_path / "second", "interrupted")[:1]
    fetched = [event for event in events(tmp_path / "second", "fetched")[1:] if event["time"] < killed["time"]]
    assert 0 < sum(event["bytes_received"] for event in fetched) < 0.9 * (model / "model.safetensors").stat().st_size
    assert_matches(tmp_path / "second", alone)
    assert_same_adapters(tmp_path / "third", alone, 1e-3)


@pytest.mark.netns
def test_the_compression_follows_the_link_down_and_up(reference, start, tmp_path):
    model, _ = reference("llama", 4, {})
    with slow_link(None) as network:
        address = f"{network.addresses[0]}:7700"
        environment = {"ATOLL_TOKEN": "a secret for tests"}
        options = {"model": model, "pool": True, "steps": 10**5, "batch": 8, "listen": address, "min_islands": 2}
        islands = [
            start("first", [on_host(network, 0)], environment, **options),
            start("second", [on_host(network, 1)], environment, join=address),
        ]

        def uses(*codecs):
            assert all(island.process.is_alive() for island in islands), [island.errors for island in islands]
            return any(codec in codecs for codec in column(tmp_path / "first", "pool_codec")[-1:])

        until(lambda: uses("fp32"))
        network.set_rate(0.5)
        until(lambda: uses("int4"))
        network.set_rate(None)
        until(lambda: uses("fp32"))
        for island in islands:
            island.process.kill()


def test_a_step_that_only_some_islands_have_committed_is_not_lost(run, tmp_path):
    wait(run(2, cues={1: [misses_vote(3)]}))
    run.check("island1")
    assert events(tmp_path / "island1", "interrupted")
    assert not events(tmp_path / "island1", "rewound")


def test_the_wait_for_a_killed_island_ends_when_it_returns(run, tmp_path):
    cues = {0: [waits_for_returns()], 1: [signal_at(6, signal.SIGKILL)]}
    first, second = run(2, RECIPE | {"eval_every": 8}, checkpoint_every=3, cues=cues)
    second.wait(KILLED)
    first.wait_for("for the lost island to return")
    wait([first, second.again()])
    run.check("island1")
    assert column(tmp_path / "island0", "islands") == [2] * 8


def test_a_kill_during_the_last_gather_loses_no_step(run, start, tmp_path):
    slow = [links_too_slow_for_copies, waits_for_returns()]
    first, second = run(2, RECIPE | {"eval_every": 8}, cues={0: slow, 1: [*slow, killed_while_moving()]})
    second.wait(KILLED)
    wait([first, start("island1", slow, join=first.address, name="i1")])
    run.check("island1")
    assert not events(tmp_path / "island0", "rewound")
