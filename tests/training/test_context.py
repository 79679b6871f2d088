"""Under `cp`, rows lie on several processes, and the losses, gradient norms and weights are one process's."""

import json

import pytest
from families import save_model
from processes import column, lines

ALL = {"split_rows": "all"}


@pytest.mark.parametrize(
    "family, layout, options",
    [
        ("llama", "cp=2", ALL),
        ("llama", "cp=3", {"micro_tokens": 60}),  # Rows take one, two and three processes.
        ("qwen3", "cp=2", {"micro_tokens": 60, "recompute": "all"}),
        ("gemma2", "cp=3", ALL),
        ("mistral", "cp=4", {**ALL, "cp_method": "ring", "zero": 3}),
        ("qwen2", "cp=3", {**ALL, "cp_method": "token-ring"}),
        ("llama", "cp=3", {**ALL, "cp_method": "ulysses"}),  # Its one key head is copied.
        ("qwen3", "cp=4", {**ALL, "cp_method": "ulysses-ring"}),
        ("gpt_neox", "cp=2,tp=2", ALL),
        ("llama", "cp=2,tp=2", {"micro_tokens": 60}),
        ("granite", "fsdp=2,cp=2", {"micro_tokens": 60}),
        ("qwen2", "dp=2,cp=2", ALL),
        ("llama", "pp=2,cp=2", {"micro_tokens": 60, "spread_vocabulary": True}),
        ("minimax", "cp=2", ALL),
        ("minimax", "cp=3", {"micro_tokens": 60}),
        ("minimax", "cp=3", {**ALL, "cp_states": "gather", "recompute": "all"}),
        ("minimax", "cp=2,tp=2", ALL),
    ],
    ids=str,
)
def test_split_rows_change_nothing(compare, family, layout, options):
    compare(family, layout, **options)


@pytest.mark.parametrize("family, shared", [("llama", {"lora": 4}), ("qwen2", {"ladder": 1})])
def test_adapters_and_ladder_residuals(compare, family, shared):
    compare(family, "cp=2,tp=2", shared=shared, **ALL)


def test_rotary_embeddings_that_follow_the_rows_length(compare):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
    changes = {"rope_parameters": rope, "original_max_position_embeddings": 200}
    compare("phi3", "cp=2", shared={"micro_tokens": 20}, changes=changes, **ALL)


def test_a_ceiling_holds_for_rows_that_stay_whole(start, tmp_path):
    """A soft cap has no fused kernel."""
    (data := tmp_path / "text.txt").write_text("A long row of text. " * 600)
    options = {"model": save_model(tmp_path / "model", "gemma2", num_hidden_layers=4), "data": data, "seq_len": 2000}
    process = start(layout="cp=4", memory="900MB", steps=1, **options).wait()
    assert "missed something" not in process.errors


def test_bfloat16_is_as_near_as_its_rounding_allows(start, train, tmp_path):
    start(layout="cp=3", dtype="bfloat16", steps=4, **ALL).wait()
    assert column(tmp_path / "run") == pytest.approx(column(train("alone", steps=4)), rel=5e-3)


def test_rows_with_fewer_tokens_than_processes(compare, tmp_path):
    data = tmp_path / "short.jsonl"
    data.write_text("".join(json.dumps({"text": text}) + "\n" for text in ["abcdefg"] * 9))
    compare("minimax", "cp=4", shared={"data": data, "seq_len": 3}, **ALL)


@pytest.fixture
def moved(start, tmp_path):
    """The bytes of a step within the island."""

    def moved(seq_len, **options):
        (data := tmp_path / "text.txt").write_text("A long row of text. " * 200)
        run = tmp_path / f"run{len(list(tmp_path.glob('run*')))}"
        start(run.name, data=data, seq_len=seq_len, steps=2, **options).wait()
        return lines(run)[-1]["bytes_within_machines"]

    return moved


def test_only_rows_that_need_it_are_split(moved):
    weights_alone = moved(100, layout="fsdp=2", zero=1)
    assert moved(100, layout="cp=2") == moved(500, layout="cp=2") == weights_alone
    assert moved(500, layout="cp=2", batch=1) > weights_alone
    assert moved(500, layout="cp=2", micro_tokens=400) > weights_alone


def test_linear_attention_sends_the_same_however_long_the_row(moved, tmp_path):
    model = save_model(tmp_path / "model", "minimax", layer_types=["linear_attention"] * 2)
    scan, gather = (
        {moved(length, model=model, layout="cp=3", batch=1, cp_states=way) for length in (300, 1500)}
        for way in ("scan", "gather")
    )
    assert len(scan) == len(gather) == 1 and min(scan) < min(gather)


@pytest.mark.parametrize(
    "family, words",
    [("mamba", "it mixes tokens in a way of its own"), ("gpt2", "--no-dropout avoids. The nearest that works is")],
)
def test_a_model_whose_rows_cannot_be_split_is_refused(start, command, chats, tmp_path, family, words):
    options = {"model": save_model(tmp_path / "model", family), "layout": "cp=2"}
    assert words in start(**options).wait(2).errors and words in command("data", code=2, data=chats, **options)
