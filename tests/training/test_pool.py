"""A pool gives one process's results, whatever its stages, objective and optimizer."""

import pytest
from alike import STEPS
from families import assert_same_weights, save_model
from pools import EXACT, stage_on_disk
from preferences import write_preferences
from processes import column, events, free_address
from quantized_runs import QLORA, assert_same_training
from results import assert_matches, wait


@pytest.fixture
def pool(fleet, reference, tmp_path):
    """Trains a pool, and compares every island's log and model with one process's."""

    def pool(count, family="llama", shared=None, tolerance=2e-5, **options):
        model, alone = reference(family, 4, {}, **shared or {})
        wait(fleet(count, **{**STEPS, "model": model, **EXACT, **(shared or {}), **options}))
        for index in range(count):
            assert_matches(tmp_path / f"island{index}", alone)
            assert_same_weights(tmp_path / f"island{index}", alone, tolerance)
        return events(tmp_path / "island0", "stages")[-1]["stages"]

    return pool


def test_three_islands_hold_three_stages(pool):
    stages = pool(3)
    assert [len(stage["holders"]) for stage in stages] == [1, 1, 1]
    assert [block for stage in stages for block in range(*stage["blocks"])] == [0, 1, 2, 3]


def test_more_islands_than_stages_hold_them_together(pool):
    stages = pool(4, pool_stages=2, micro_tokens=32)
    assert sorted(name for stage in stages for name in stage["holders"]) == ["i0", "i1", "i2", "i3"]
    assert len(stages) == 2


def test_lora(pool):
    pool(2, shared={"lora": 4, "lora_dropout": 0.1})


@pytest.mark.parametrize("optimizer", ["adamw8bit", "muon"])
def test_optimizers(pool, optimizer):
    pool(2, shared={"optimizer": optimizer, "lr": 1e-3}, tolerance=3e-4)


@pytest.mark.parametrize("family", ["gpt2", "mixtral", "gemma2"])
def test_families_with_dropout_experts_and_scaled_embeddings(pool, family):
    pool(2, family)


@pytest.mark.parametrize(("objective", "kind"), [("dpo", "pairs"), ("simpo", "pairs"), ("kto", "labeled")])
def test_preferences_with_two_holders_of_each_stage(pool, tmp_path, objective, kind):
    data = write_preferences(tmp_path / "preferences.jsonl", kind, num_rows=10)
    pool(3, shared={"data": data, "objective": objective}, pool_stages=2)


def test_distillation(pool, tmp_path):
    teacher = save_model(tmp_path / "teacher", "gemma2", hidden_size=64)
    pool(2, shared={"teacher": teacher, "distill_temperature": 2})


def test_qlora(fleet, twins, expanded_run, tmp_path):
    wait(fleet(2, **QLORA, **EXACT, model=twins("llama")[0]))
    assert_same_training(tmp_path / "island0", expanded_run("llama"))


def test_float16_scales_the_loss_alike_on_all_stages(fleet, train, tmp_path):
    wait(fleet(2, **EXACT, dtype="float16"))
    assert column(tmp_path / "island0") == pytest.approx(column(train()), rel=2e-2)
    assert column(tmp_path / "island0", "loss_scale") == column(tmp_path / "island1", "loss_scale")


@pytest.mark.parametrize("shared", [{}, {"lora": 4}], ids=["full", "lora"])
def test_stages_that_are_paged_from_disk(pool, shared):
    stages = pool(2, shared=shared, cues=dict.fromkeys(range(2), (stage_on_disk,)))
    assert [stage["offloaded"] for stage in stages] == [stage["holders"] for stage in stages]


@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_stages_that_are_islands_with_tensor_parallelism(reference, start, tmp_path, objective):
    shared = {"data": write_preferences(tmp_path / "pairs.jsonl"), "lora": 4} if objective == "dpo" else {}
    model, alone = reference("llama", 4, {}, **shared)
    address = free_address()
    first = start("first", **STEPS, **EXACT, **shared, model=model, layout="tp=2", listen=address, min_islands=2)
    wait([first, start("second", join=address, layout="tp=2")])
    assert len(events(tmp_path / "first", "stages")[-1]["stages"]) == 2
    assert_matches(tmp_path / "first", alone)
    assert_same_weights(tmp_path / "first", alone, 2e-5)


def test_local_islands_make_a_pool(reference, start, tmp_path):
    model, alone = reference("llama", 4, {})
    start(**STEPS, **EXACT, model=model, islands=2).wait()
    assert len(events(tmp_path / "run", "stages")[-1]["stages"]) == 2
    assert_matches(tmp_path / "run", alone)
    assert_same_weights(tmp_path / "run", alone, 2e-5)


def test_a_metric_and_early_stopping(pool, reference, tmp_path):
    shared = {"metric": "chrf", "metric_tokens": 6, "eval_every": 1, "patience": 1, "steps": 6, "lr": 3.0}
    pool(2, shared=shared, tolerance=2e-4)
    _, alone = reference("llama", 4, {}, **shared)
    assert column(tmp_path / "island1", "eval_metrics") == column(alone, "eval_metrics")


@pytest.mark.parametrize("codec", ["bf16", "int8", "int4"])
def test_compressed_activations_stay_near_the_exact_loss(fleet, train, tmp_path, codec):
    wait(fleet(2, pool=True, pool_codec=codec))
    losses = column(tmp_path / "island0")
    exact = column(train())
    assert losses != pytest.approx(exact, rel=1e-7)
    assert losses == pytest.approx(exact, rel=0.05)
    assert set(column(tmp_path / "island0", "pool_codec")) == {codec}


@pytest.mark.parametrize("sync", ["diloco", "powersgd"])
def test_the_holders_of_a_stage_synchronize_by_a_lossy_preset(fleet, train, tmp_path, sync):
    every = {"sync_every": 2} if sync == "diloco" else {}
    wait(fleet(4, pool=True, pool_stages=2, sync=sync, micro_tokens=32, **every))
    losses = column(tmp_path / "island0")
    assert losses[-1] < 0.8 * losses[0]
    assert losses != pytest.approx(column(train()), rel=1e-4)
    for index in range(1, 4):
        assert_same_weights(tmp_path / f"island{index}", tmp_path / "island0", 1e-6)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"pool_codec": "int4"}, "no meaning without --pool"),
        ({"pool": True, "sweep": "lr=0.1,0.2"}, "one set of weights"),
        ({"pool": True, "optimizer": "zo"}, "Use --memory"),
        ({"pool": True, "memory": "1MB"}, "The smallest that works is --memory"),
    ],
)
def test_refusals(command, recipe, tmp_path, options, cause):
    assert cause in command("train", code=2, **recipe | options, out=tmp_path / "run")
