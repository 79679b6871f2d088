"""A pool gives one process's results, whatever its stages, objective and optimizer."""

import pytest
from alike import STEPS
from families import assert_same_weights, save_model
from preferences import write_preferences
from processes import column, events
from results import assert_matches, wait

EXACT = {"pool": True, "pool_codec": "fp32", "sync": "exact"}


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
