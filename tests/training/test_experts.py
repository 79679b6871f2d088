"""Mixtures of experts: the balancing loss is the model's own over all of a step's rows, and `ep` changes nothing."""

import signal

import pytest
import torch
from alike import STEPS
from families import FAMILIES, assert_same_weights, final_weights, save_model, stock_balance, stock_loss, tiny_model
from faults import hold_survey_at, note_surveys, signal_at
from processes import column, events, lines, until
from results import assert_matches, wait
from tiers import forced
from transformers import AutoModelForCausalLM

from atoll.config.options import make
from atoll.config.train import TrainConfig
from atoll.models.loading.presets import byte_tokenizer
from atoll.training.job import prepare_job

BALANCED = {"router_aux_loss_coef": 0.5}
# They are copied only if they are small beside their tokens.
SMALL = {"intermediate_size": 8, "moe_intermediate_size": 8}


@pytest.mark.parametrize(
    "family, options",
    [
        ("mixtral", {}),
        ("mixtral", {"balance": "none"}),
        ("qwen3_moe", {"micro_tokens": 100, "recompute": "all"}),
        ("minimax", {"recompute": "all"}),
    ],
    ids=str,
)
def test_a_step_follows_the_stock_losses_of_the_whole_batch(train, recipe, tmp_path, family, options):
    folder = save_model(tmp_path / "model", family, **BALANCED)
    options |= {"model": folder, "steps": 1, "batch": 7, "optimizer": "sgd", "lr": 0.5, "clip": 0, "warmup": 0}
    run, job = train(**options), prepare_job(make(TrainConfig, recipe | options))
    rows, model = [job.corpus[row] for row in job.rows(1)], AutoModelForCausalLM.from_pretrained(folder)
    loss, balance = stock_loss(model, rows) / sum(scored[1:].sum() for _, scored in rows), stock_balance(model, rows)
    applies = "balance" not in options
    (loss + 0.5 * balance * applies).backward()
    assert column(run) == pytest.approx([loss.item()], rel=1e-5)
    assert column(run, "balance_loss") == pytest.approx([balance.item()] * applies, rel=1e-5)
    assert ("loss is applied, times 0.5" in events(run, "loaded")[0]["message"]) == applies
    torch.optim.SGD(model.parameters(), column(run, "lr")[0]).step()
    trained = AutoModelForCausalLM.from_pretrained(run / "model")
    torch.testing.assert_close(trained.state_dict(), model.state_dict(), rtol=0, atol=1e-5)
    num_tokens = sum(scored.nonzero()[0][-1] for _, scored in rows)
    loads = lines(run)[0]["expert_loads"]
    assert {block: sum(each) for block, each in loads.items()} == dict.fromkeys(
        "01", num_tokens * model.num_experts_per_tok
    )


@pytest.mark.parametrize(
    "family, layout, options",
    [
        ("mixtral", "ep=2", {}),
        ("mixtral", "ep=3", {"micro_tokens": 100, "expert_chunks": 3}),
        ("qwen3_moe", "ep=2", {"recompute": "all", "expert_chunks": 64}),
        ("qwen3_moe", "ep=3", {"zero": 3}),
        ("mixtral", "ep=2,tp=2", {}),
        ("qwen3_moe", "fsdp=2,ep=2", {"micro_tokens": 100}),
        ("mixtral", "dp=2,ep=4", {}),  # One process has no row.
        ("minimax", "cp=2,ep=2", {"split_rows": "all"}),
        ("qwen3_moe", "tp=2", {"overlap": "halves"}),
        ("mixtral", "pp=2", {}),
    ],
    ids=str,
)
def test_divided_experts_change_nothing(compare, family, layout, options):
    run = compare(family, layout, **options)
    assert len(column(run, "balance_loss")) == STEPS["steps"]


@pytest.mark.parametrize(
    "family, layout, shared, options",
    [
        ("mixtral", "ep=2", {}, {}),
        ("qwen3_moe", "ep=3", {}, {"hot_experts": 7, "micro_tokens": 100}),
        ("mixtral", "fsdp=2,ep=2,tp=2", {}, {"micro_tokens": 100}),
        ("mixtral", "pp=2,ep=2", {}, {"zero": 2}),
        ("qwen3_moe", "ep=2", {"lora": 2}, {}),
        ("mixtral", "ep=2,tp=2", {"lora": 2}, {}),
    ],
    ids=str,
)
def test_copies_of_hot_experts_change_nothing(compare, family, layout, shared, options):
    run = compare(family, layout, shared=shared, changes=SMALL, **options)
    assert column(run, "copied_experts")[0] == 0 < min(column(run, "copied_experts")[1:])


@pytest.mark.parametrize("round_tokens", [4096, 200])
def test_block_by_block_balances_alike(reference, start, tmp_path, round_tokens):
    model, alone = reference("mixtral", 2, {})
    start(model=model, memory="5GB", prepare=[forced(round_tokens=round_tokens)], **STEPS).wait()
    assert "layer-wise offloading" in events(tmp_path / "run", "loaded")[0]["message"]
    assert_matches(tmp_path / "run", alone)


def test_each_run_of_a_coded_sweep_is_balanced_by_its_own_routers(train, fleet, tmp_path):
    options = {"model": save_model(tmp_path / "model", "mixtral", **BALANCED), "steps": 4}
    wait(fleet(3, sync="coded", sweep="lr=0.001,0.02", **options | {"lr": None}))
    assert column(tmp_path / "island1")[1::2] == pytest.approx(
        column(train("alone", **options | {"lr": 0.02})), rel=1e-4
    )


@pytest.fixture
def skewed(tmp_path):
    """Every token takes experts 0 and 1, which lie on the first process."""
    model = tiny_model("mixtral", **SMALL, **BALANCED)
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 5
        for layer in model.model.layers:
            layer.mlp.gate.weight[:2, 0] = 0.8
    model.save_pretrained(tmp_path / "skewed")
    byte_tokenizer().save_pretrained(tmp_path / "skewed")
    return {**STEPS, "model": tmp_path / "skewed"}


def test_experts_with_no_token_and_copies_that_save_bytes(train, start, skewed, tmp_path):
    """Case 28."""
    alone = train("alone", **skewed)
    assert all(loads[2:] == [0, 0] for line in column(alone, "expert_loads") for loads in line.values())
    for hot in (0, 2):
        start(f"hot{hot}", layout="ep=2", hot_experts=hot, **skewed).wait()
        assert_matches(tmp_path / f"hot{hot}", alone)
        assert_same_weights(tmp_path / f"hot{hot}", alone, 2e-5)
        assert column(tmp_path / f"hot{hot}", "expert_loads") == column(alone, "expert_loads")
    plain, copied = (column(tmp_path / f"hot{hot}", "bytes_within_machines")[-1] for hot in (0, 2))
    assert copied < 0.8 * plain


def test_a_checkpoint_moves_between_layouts(train, start, tmp_path):
    options = {"model": save_model(tmp_path / "model", "qwen3_moe", **BALANCED), "schedule": "constant", "warmup": 0}
    for steps, layout in ((2, "ep=3"), (4, "cp=2"), (6, "ep=2,tp=2")):
        start(steps=steps, layout=layout, **options).wait()
    assert column(train(**options)) == pytest.approx(column(train("alone", **options)), rel=1e-4)


def test_a_fleet_counts_all_islands_rows(train, start, fleet, tmp_path):
    options = {**STEPS, "model": save_model(tmp_path / "model", "mixtral", **BALANCED), "sync": "exact"}
    (first,) = fleet(1, layout="ep=2", **options | {"min_islands": 3})
    wait(
        [first, start("whole", join=first.address), start("split", join=first.address, layout="cp=2", split_rows="all")]
    )
    assert_matches(tmp_path / "island0", alone := train("alone", **options))
    assert_same_weights(tmp_path / "split", alone, 2e-5)


@pytest.mark.parametrize("frozen", [False, True])
def test_the_counts_of_a_stalled_island_are_taken_over_too(frozen, fleet, train, tmp_path):
    """It stalls before its counts are summed, or after."""
    options = {"model": save_model(tmp_path / "model", "mixtral", **BALANCED), "steps": 12, "lr": 0.003}
    run, go = tmp_path / "island0", tmp_path / "go"
    cue = signal_at(5, signal.SIGSTOP) if frozen else hold_survey_at(5, go)
    islands = fleet(3, cues={1: [cue]}, sync="exact", failure_timeout=100, **options)
    until(lambda: len(lines(run)) >= 8 or not islands[0].process.is_alive())
    go.touch()
    islands[1].signal(signal.SIGCONT)
    wait(islands)
    assert ("i1", 5) in [(event["island"], event["step"]) for event in events(run, "takeover")]
    assert column(run) == pytest.approx(column(train("alone", **options)), rel=1e-4)
    assert_same_weights(run, tmp_path / "island1")


def test_an_island_surveys_only_its_own_rows(fleet, tmp_path):
    options = {"model": save_model(tmp_path / "model", "mixtral", **BALANCED), "batch": 8, "steps": 2}
    wait(fleet(2, cues={0: [note_surveys(tmp_path / "surveys")]}, sync="exact", share="equal", **options))
    assert [0 < int(count) < 8 for count in (tmp_path / "surveys").read_text().split()] == [True, True]


@pytest.mark.parametrize("drawn", [False, True])
def test_a_parameter_that_the_model_freezes(monkeypatch, start, train, tmp_path, drawn):
    monkeypatch.setitem(
        FAMILIES, "ernie4_5_moe", {**FAMILIES["qwen2"], "moe_intermediate_size": 8, "moe_num_experts": 8}
    )
    options = {**STEPS, "model": save_model(tmp_path / "model", "ernie4_5_moe")}
    if drawn:
        (tmp_path / "model/model.safetensors").unlink()
    start(layout="ep=2", **options).wait()
    assert_matches(tmp_path / "run", alone := train("alone", **options))
    assert len({events(run, "loaded")[0]["message"].split()[1] for run in (alone, tmp_path / "run")}) == 1


def test_islands_that_count_their_own_rows_come_near(train, fleet, tmp_path):
    options = {**STEPS, "model": save_model(tmp_path / "model", "mixtral", **BALANCED), "sync": "exact"}
    wait(fleet(2, balance="island", share="equal", **options))
    assert column(tmp_path / "island0", "balance_loss") != column(tmp_path / "island1", "balance_loss")
    near, none = (final_weights(train(way, balance=way, **options)) for way in ("global", "none"))
    ours = final_weights(tmp_path / "island0")
    assert 3 * sum((ours[n] - near[n]).norm() for n in ours) < sum((ours[n] - none[n]).norm() for n in ours)


def test_bfloat16_is_as_near_as_its_rounding_allows(start, train, skewed, tmp_path):
    start(layout="ep=2", dtype="bfloat16", **skewed).wait()
    assert column(tmp_path / "run") == pytest.approx(column(train("alone", **skewed)), rel=5e-3)


def test_more_processes_than_experts_are_refused(start, tmp_path):
    errors = start(model=save_model(tmp_path / "model", "mixtral"), layout="ep=5").wait(2).errors
    assert "it has only 4 experts in a layer. The nearest that works is --layout fsdp=5." in errors


def test_the_report_shows_each_experts_load(train, skewed):
    run = train(**skewed)
    page, loads = (run / "report.html").read_text(), column(run, "expert_loads")[-1]["1"]
    assert column(run, "expert_skew") == [2.0] * 3 and "was given in step 3" in page
    assert f'class="busy" title="Expert 1: {loads[1]:,}"' in page and 'class="idle" title="Expert 3: 0"' in page
