"""Block by block, on every tier, a model trains as it does whole."""

import json
import signal
from functools import partial

import pytest
from families import FAMILIES, assert_same_weights, save_model
from processes import column, events, until
from results import assert_matches, wait
from tiers import before, disk_full_in_backward, force, forced, killed_in_backward, shards_do_not_fit

from atoll.parallel.block_runner import BlockRunner

# SGD shows a wrong factor in any gradient, which AdamW would hide. The clip acts at every step.
SGD = {"steps": 3, "batch": 7, "optimizer": "sgd", "lr": 0.5, "clip": 0.1, "weight_decay": 0.1, "holdout": 2}
ROOMY = "100GB"


@pytest.fixture
def compare(train, monkeypatch):
    def compare(tiers, tolerance=2e-5, **options):
        whole = train("whole", **options)
        force(monkeypatch.setattr, **tiers)
        run = train(memory=ROOMY, **options)
        assert_matches(run, whole)
        assert_same_weights(run, whole, tolerance)
        message = events(run, "loaded")[0]["message"]
        assert "layer-wise offloading" in message
        return message

    return compare


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(family, compare, tmp_path):
    compare({}, **SGD, model=save_model(tmp_path / "model", family))


@pytest.mark.parametrize(
    "tiers, words",
    [
        ({"slots": 1, "round_tokens": 130}, "through one slot, 130 tokens at a time"),
        ({"activations": "recomputed"}, "activations recomputed"),
        ({"weights": "device", "activations": "kept"}, "weights in memory, optimizer state on disk, activations kept"),
        ({"weights": "host", "optimizer": "host"}, "weights and optimizer state in the host's memory"),
    ],
    ids=str,
)
def test_every_tier_with_adamw_clipping_and_checkpoints(tiers, words, compare, tmp_path):
    model = save_model(tmp_path / "model", "qwen2", num_hidden_layers=5)
    options = {"weight_decay": 0.1, "clip": 0.5, "holdout": 2, "eval_every": 3, "checkpoint_every": 2, "lr": 1e-3}
    assert words in compare(tiers, 2e-4, model=model, **options)


@pytest.mark.parametrize("tiers", [{}, {"round_tokens": 130}], ids=str)
def test_without_clipping_the_update_runs_during_backward(tiers, compare):
    assert "during backward" in compare(tiers, 2e-4, clip=0, weight_decay=0.1, checkpoint_every=1, lr=1e-3)


@pytest.mark.parametrize(
    "family, tiers, options",
    [
        ("llama", {}, {}),
        ("llama", {"weights": "device", "frozen": "device"}, {"train_embeddings": True}),
        ("gpt2", {"activations": "recomputed"}, {}),
    ],
)
def test_adapters_leave_the_frozen_weights_unwritten(family, tiers, options, compare, tmp_path):
    weights = save_model(tmp_path / "model", family) / "model.safetensors"
    first = weights.read_bytes(), weights.stat().st_mtime_ns
    compare(tiers, **SGD, model=weights.parent, lora=2, **options)
    assert (weights.read_bytes(), weights.stat().st_mtime_ns) == first


def test_random_weights_and_bfloat16(train, monkeypatch):
    whole = train("whole", model="tiny", steps=3)
    force(monkeypatch.setattr)
    assert_matches(train(model="tiny", steps=3, memory=ROOMY), whole)
    narrow = train("narrow", model="tiny", steps=3, memory=ROOMY, dtype="bfloat16")
    assert column(narrow) == pytest.approx(column(whole), rel=5e-3)


@pytest.mark.parametrize("clip", [0, 1])
def test_a_gradient_that_turns_nan_in_the_first_block_changes_nothing(clip, train, monkeypatch):
    options = {"schedule": "constant", "warmup": 0, "clip": clip}
    force(monkeypatch.setattr)
    first = train("first", steps=1, memory=ROOMY, **options)
    backward_block = BlockRunner.backward_block

    def spoil(self, activations, index):
        activations.value = activations.value * (1 if index else float("nan"))
        backward_block(self, activations, index)

    train(steps=1, memory=ROOMY, **options)
    monkeypatch.setattr(BlockRunner, "backward_block", spoil)
    run = train(steps=2, memory=ROOMY, **options)
    assert events(run, "skipped")
    assert_same_weights(run, first)


@pytest.mark.parametrize(
    "fault, code, clip", [(killed_in_backward, -signal.SIGKILL, 0), (disk_full_in_backward, 1, 1)], ids=["kill", "full"]
)
def test_a_fault_in_mid_step_loses_nothing(fault, code, clip, start, tmp_path):
    options = {"memory": ROOMY, "clip": clip, "checkpoint_every": 3}
    saved = before(5, partial(until, (tmp_path / "run/checkpoints/step-00000003").exists))
    clean = start("clean", [forced()], **options)
    failed = start("run", [forced(), saved, fault(5)], **options).wait(code)
    assert code < 0 or "the same command resumes" in failed.errors
    wait([clean, start("run", [forced()], **options)])
    assert events(tmp_path / "run", "resumed")[0]["step"] == 3
    assert column(tmp_path / "run") == column(tmp_path / "clean")
    assert_same_weights(tmp_path / "run", tmp_path / "clean")


def test_a_checkpoint_moves_between_ceilings(train, monkeypatch):
    options = {"schedule": "constant", "warmup": 0}
    whole, _ = train("whole", steps=6, **options), train(steps=2, **options)
    with monkeypatch.context() as patch:
        force(patch.setattr)
        train(steps=4, memory=ROOMY, **options)
    assert_matches(train(steps=6, **options), whole)


@pytest.mark.parametrize("sync", ["auto", "delta"])
def test_beside_an_island_that_holds_the_whole_model(sync, fleet, train, tmp_path):
    options = {"sync": sync, "share": "equal"}
    wait(fleet(2, cues={0: [forced()]}, memory=ROOMY, **options))
    if sync == "auto":
        assert "no memory for any other way" in events(tmp_path / "island1", "sync")[0]["message"]
        assert_matches(tmp_path / "island0", train())
    else:
        wait(fleet(2, "whole", **options))
        assert column(tmp_path / "island0") == pytest.approx(column(tmp_path / "whole0"), rel=1e-3)


def test_a_layout_keeps_its_optimiser_on_disk(start, train, tmp_path):
    options = {"schedule": "constant", "warmup": 0}
    for steps in (3, 6):
        start("run", [shards_do_not_fit], layout="fsdp=2", memory=ROOMY, steps=steps, **options).wait()
    assert "The optimizer state is on disk" in events(tmp_path / "run", "loaded")[0]["message"]
    assert_matches(tmp_path / "run", train("whole", steps=6, **options))


def test_eval_and_data_take_a_ceiling(command, model, chats, monkeypatch):
    options = {"model": model, "data": chats, "dtype": "float32", "json": True}
    whole = json.loads(command("eval", **options))
    force(monkeypatch.setattr)
    assert json.loads(command("eval", memory=ROOMY, **options)) == whole | {"loss": pytest.approx(whole["loss"])}
    assert json.loads(command("data", memory=ROOMY, **options))["block_by_block"]
