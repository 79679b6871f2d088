"""Every layout gives one process's losses, gradient norms and weights."""

import pytest
from alike import STEPS
from families import assert_same_weights
from faults import nan_at, nan_on_rank
from processes import column, events
from results import assert_matches

from atoll.parallel.pipeline import formulas


@pytest.mark.parametrize(
    "family, layout",
    [
        *(("llama", f"{key}=2") for key in ("dp", "fsdp", "tp", "pp")),
        ("mistral", "dp=2,fsdp=2"),
        ("qwen3", "dp=2,tp=2"),
        ("gemma2", "dp=2,pp=2"),
        ("gemma2", "fsdp=2,tp=2"),
        ("granite", "fsdp=2,pp=2"),
        ("granite", "tp=2,pp=2"),
        ("qwen3", "fsdp=3"),
        ("mistral", "tp=3"),
        ("llama", "fsdp=2,tp=2,pp=2"),
        ("gpt_neox", "tp=2"),
        ("mixtral", "fsdp=2,tp=2"),
        ("mamba", "fsdp=2"),
    ],
)
def test_each_dimension_and_each_pair(compare, family, layout):
    """Cases 3 and 4 too: Llama's and Granite's files hold no output matrix, and the norm counts the tied one once."""
    run = compare(family, layout)
    assert min(column(run, "grad_norm")) > STEPS["clip"]


@pytest.mark.parametrize(
    "layout, options",
    [
        ("fsdp=2", {"zero": 1}),
        ("fsdp=3", {"zero": 2, "micro_tokens": 100}),
        ("fsdp=4", {"shard_degrees": "2,4", "micro_tokens": 100, "recompute": "all"}),
        ("fsdp=8", {}),  # One process has no row.
        ("tp=2", {"overlap": "none", "no_sequence_parallel": True}),
        ("tp=2", {"overlap": "tiles", "recompute": "all"}),
        ("tp=3", {"overlap": "tiles"}),
        ("fsdp=2,tp=2", {"overlap": "halves", "recompute": "all"}),
    ],
)
def test_sharding_and_overlap_change_nothing(compare, layout, options):
    compare("llama", layout, **options)


@pytest.mark.parametrize(
    "family, options, words",
    [
        ("llama", {}, "TokenWeave's halves"),
        ("llama", {"micro_tokens": 20}, "T3's tiles"),
        ("gpt_neox", {"micro_tokens": 20}, "no overlap"),
    ],
)
def test_the_default_overlap_is_one_that_has_something_to_work_with(compare, family, options, words):
    assert words in events(compare(family, "tp=2", **options), "loaded")[0]["message"]


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved", "zero-bubble", "v-half", "v-min", "breadth-first"])
def test_a_schedule_holds_the_activations_that_its_formula_says(compare, schedule):
    run = compare("llama", "pp=3", blocks=7, pipeline=schedule, micro_batches=6)
    assert set(column(run, "peak_activations")) == {formulas.peak_activations(schedule, 3, 6)}


@pytest.mark.parametrize(
    "layout, options",
    [
        ("pp=2", {"stages": "6,1"}),
        ("pp=3", {"spread_vocabulary": True}),
        ("tp=2,pp=2", {"spread_vocabulary": True, "pipeline": "v-half", "overlap": "halves", "micro_batches": 3}),
        ("fsdp=2,pp=2", {"pipeline": "breadth-first", "recompute": "all"}),
    ],
)
def test_uneven_stages_and_a_spread_vocabulary(compare, layout, options):
    compare("llama", layout, blocks=7, **options)


@pytest.mark.parametrize(
    "family, layout, shared",
    [
        ("llama", "fsdp=2,tp=2", {"lora": 4}),
        ("llama", "tp=2,pp=2", {"lora": 4, "train_embeddings": True}),
        ("gpt2", "tp=2,pp=2", {}),  # It has dropout.
        ("gpt2", "fsdp=2", {"lora": 2, "recompute": "all"}),
        ("qwen2", "tp=2", {"ladder": 1}),
        ("qwen2", "tp=2,pp=2", {"ladder": 2}),
    ],
)
def test_adapters_dropout_and_ladder_residuals(compare, family, layout, shared):
    run = compare(family, layout, shared=shared)
    assert ("Ladder" in events(run, "loaded")[0]["message"]) == ("ladder" in shared)


@pytest.mark.parametrize("layout", ["dp=2", "fsdp=2", "tp=2", "pp=2"])
def test_a_nan_on_one_rank_makes_all_skip_the_step(layout, start, tmp_path):
    """The later steps show that the optimizer's state is untouched too."""
    options = {"steps": 5, "lr": 1e-3, "weight_decay": 0.1}
    run, alone = tmp_path / "run", tmp_path / "alone"
    sharded = start("run", [nan_on_rank(1, 3, tmp_path / "cue")], layout=layout, **options)
    start("alone", [nan_at([3])], **options).wait()
    sharded.wait()
    assert [event["step"] for event in events(run, "skipped")] == [3]
    assert [event["step"] for event in events(alone, "skipped")] == [3]
    assert column(run) == pytest.approx(column(alone), rel=1e-4)
    assert_same_weights(run, alone, 2e-4)


def test_bfloat16_is_as_near_as_its_rounding_allows(start, train, tmp_path):
    start(layout="fsdp=2,tp=2", dtype="bfloat16", steps=4).wait()
    assert column(tmp_path / "run") == pytest.approx(column(train("alone", steps=4)), rel=5e-3)


def test_the_python_interface_starts_the_processes_too_and_from_random_weights(train):
    options = {"model": "tiny", "steps": 2, "batch": 3}
    assert_matches(train("run", layout={"fsdp": 2}, **options), train("alone", **options))
