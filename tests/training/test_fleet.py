"""Several islands, as real processes on real sockets, against one process."""

import json
import shutil
import signal

import psutil
import pytest
from families import assert_same_weights, save_model
from faults import hide_model_path, nan_at, signal_at, slow_steps
from processes import column, events, free_address, lines, until
from results import assert_matches, wait


@pytest.mark.parametrize(("count", "micro_tokens"), [(2, 1000), (2, 1), (4, 120)])
def test_every_scored_token_weighs_the_same(count, micro_tokens, fleet, train, tmp_path):
    options = {"batch": 8, "optimizer": "sgd", "lr": 1.0, "clip": 0.1, "steps": 3}
    wait(fleet(count, sync="exact", micro_tokens=micro_tokens, **options))
    alone = train(**options)
    for index in range(count):
        assert_matches(tmp_path / f"island{index}", alone)
        assert_same_weights(tmp_path / f"island{index}", alone, 1e-6)
        assert_same_weights(tmp_path / f"island{index}", tmp_path / "island0")
    assert set(column(tmp_path / "island0", "islands")) == {count}


def test_the_schedule_and_evaluation_do_not_depend_on_the_islands(fleet, train, chats, tmp_path):
    options = {"steps": 20, "warmup": 5, "eval_data": chats, "eval_rows": 7, "eval_every": 10}
    wait(fleet(3, sync="exact", **options))
    assert_matches(tmp_path / "island2", train(**options))


@pytest.mark.parametrize(
    ("num_rows", "family"), [(9, "llama"), (1, "llama"), (9, "bloom"), (1, "mixtral"), (9, "gpt2")]
)
def test_islands_with_no_rows_packing_or_not(num_rows, family, fleet, train, chats, tmp_path):
    """GPT-2 has dropout, which must follow the row. Some of Mixtral's experts get no tokens."""
    data = tmp_path / "rows.jsonl"
    data.write_text("".join(chats.read_text().splitlines(keepends=True)[:num_rows]))
    model = save_model(tmp_path / family, family)
    options = {"model": model, "data": data, "eval_data": data, "steps": None, "epochs": 1}
    wait(fleet(4, sync="exact", **options))
    assert_matches(tmp_path / "island3", train(**options))


def test_one_islands_nan_makes_all_skip_the_step(fleet, tmp_path):
    wait(fleet(2, cues={1: [nan_at([3])]}, sync="exact", steps=3, checkpoint_every=1))
    for run in (tmp_path / "island0", tmp_path / "island1"):
        assert [event["step"] for event in events(run, "skipped")] == [3]
        before, after = (json.loads(path.read_text()) for path in sorted(run.glob("checkpoints/*/checkpoint.json")))
        assert (after["step"], after["xxh3"]) == (3, before["xxh3"])


def test_a_run_of_skips_ends_in_an_error(fleet):
    islands = fleet(2, cues={1: [nan_at(range(2, 9))]}, sync="exact")
    wait(islands, 1)
    assert all("NaN or infinite in 5 steps running" in island.errors for island in islands)


@pytest.mark.parametrize("sync", ["lowrank", "streaming"])
def test_a_stopped_fleet_resumes_to_equal_bits(sync, fleet, tmp_path):
    options = {"sync": sync, "sync_every": 3, "sync_delay": 2, "steps": 12, "share": "equal"}
    wait(fleet(2, "clean", **options))
    wait(fleet(2, cues={index: [signal_at(4, signal.SIGINT)] for index in range(2)}, **options), 130)
    assert json.loads((tmp_path / "island1/checkpoints/step-00000006/checkpoint.json").read_text())["facts"]["sync"][
        "messages"
    ]
    wait(fleet(2, **options))
    for run in (tmp_path / "island0", tmp_path / "island1"):
        assert column(run) == column(tmp_path / "clean0")
        assert_same_weights(run, tmp_path / "clean0")
    assert column(tmp_path / "clean0")[-1] < column(tmp_path / "clean0")[0] - 1


def test_a_run_resumes_on_other_islands(fleet, train, tmp_path):
    wait(fleet(4, cues={index: [signal_at(3, signal.SIGTERM)] for index in range(4)}, sync="exact"), 143)
    shutil.copytree(tmp_path / "island3", tmp_path / "single")
    shutil.copytree(tmp_path / "island0", tmp_path / "more0")
    wait(fleet(3, "more", sync="exact"))
    alone = train("alone")
    assert_matches(tmp_path / "more2", alone)
    assert_matches(train("single"), alone)


def test_joiners_that_differ_are_refused_and_the_run_is_undisturbed(start, train, chats, model, tmp_path):
    address, other = free_address(), tmp_path / "other.jsonl"
    other.write_text(chats.read_text().replace("Say", "Tell"))
    first = start(listen=address, min_islands=2, sync="exact")
    qwen = save_model(tmp_path / "qwen", "qwen2")
    for option, ours, theirs in (("model", qwen, model), ("data", other, chats), ("lr", 0.5, 0.01)):
        errors = start(option, join=address, **{option: ours}).wait(2).errors
        assert str(ours) in errors and str(theirs) in errors
    wait([start("good", join=address, data=chats, model=model), first])
    assert_matches(tmp_path / "run", train("alone"))


def test_a_joiner_is_sent_only_what_it_lacks(start, model, tmp_path):
    """The first island's model is out of the joiner's sight, and so is its cache."""
    size, received = (model / "model.safetensors").stat().st_size, []
    for attempt in "ab":
        address = free_address()
        token = {"ATOLL_TOKEN": "a secret for tests"}
        first = start(attempt, [hide_model_path], token, listen=address, min_islands=2, steps=1)
        cache = token | {"ATOLL_CACHE": str(tmp_path / "cache")}
        wait([start(f"{attempt}-joiner", join=address, environment=cache), first])
        received.append(events(tmp_path / f"{attempt}-joiner", "fetched")[0]["bytes_received"])
        assert_same_weights(tmp_path / attempt, tmp_path / f"{attempt}-joiner")
    assert received[0] > 0.8 * size and received[1] == 0


def test_local_islands_die_with_their_launcher_and_a_restart_works(start, train, tmp_path):
    options, run = {"steps": 150, "optimizer": "sgd", "lr": 0.02, "checkpoint_every": 2}, tmp_path / "run"
    first = start(islands=2, sync="exact", listen=free_address(), **options)
    until(lambda: events(run, "checkpoint") or not first.process.is_alive())
    children = psutil.Process(first.process.pid).children()
    first.signal(signal.SIGKILL)
    until(lambda: all(not c.is_running() or c.status() == psutil.STATUS_ZOMBIE for c in children), timeout_s=10)
    first.again().wait()
    assert len(children) == 2 and events(run, "resumed") and column(run, "islands") == [2] * 150
    assert_matches(run, train("alone", **options))


def test_a_joiner_that_trusts_code_loads_only_its_own_model(start, model, chats, tmp_path):
    address = free_address()
    first = start(listen=address, min_islands=2, sync="exact", lora=2, steps=2)
    assert "Add --model" in start("refused", join=address, trust_remote_code=True).wait(2).errors
    other = tmp_path / "other.jsonl"
    other.write_text(chats.read_text().replace("Say", "Tell"))
    assert (
        "Leave out --data"
        in start("data", join=address, trust_remote_code=True, model=model, data=other).wait(2).errors
    )
    wait([start("joiner", join=address, trust_remote_code=True, model=model), first])
    assert_same_weights(tmp_path / "run", tmp_path / "joiner")


def test_random_weights_are_drawn_once_and_not_sent(fleet, tmp_path):
    options = {"model": "tiny", "lora": 2, "sync": "exact", "schedule": "constant"}
    wait(fleet(2, steps=1, **options))
    drawn = tmp_path / "island0/base/model.safetensors"
    assert events(tmp_path / "island1", "fetched")[0]["bytes_received"] < drawn.stat().st_size / 50
    written = drawn.stat().st_mtime_ns
    wait(fleet(2, steps=2, **options))
    assert drawn.stat().st_mtime_ns == written
    assert_same_weights(tmp_path / "island0", tmp_path / "island1")


def test_a_joiner_brings_its_own_local_islands_and_takes_them_away(start, tmp_path):
    address, run = free_address(), tmp_path / "run"
    first = start(listen=address, min_islands=3, sync="exact", steps=30, prepare=[slow_steps(0.1)])
    joiner = start("joiner", join=address, islands=2)
    until(lambda: len(lines(run)) > 1 or not joiner.process.is_alive())
    joiner.signal(signal.SIGINT)
    assert "The run goes on elsewhere" in joiner.wait(130).errors
    first.wait()
    assert column(run, "step") == list(range(1, 31))
    assert (column(run, "islands")[:2], column(run, "islands")[-1]) == ([3, 3], 1)
