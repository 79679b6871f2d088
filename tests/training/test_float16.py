"""Dynamic loss scaling: an overflow loses no step and reaches no other island, and a forward pass never hides one."""

import signal

import pytest
from alike import CHANGES, STEPS
from families import assert_same_weights, save_model, tiny_model
from faults import forward_overflows_from, loss_scale_too_high, signal_at
from processes import column, events, free_address
from results import wait
from served import write_prompts
from tiers import force

import atoll
from atoll.config.options import make
from atoll.config.train import EvalConfig
from atoll.core.errors import AtollError, Float16Overflow
from atoll.models.token_loss import TokenLoss
from atoll.training.evaluate import evaluate
from atoll.training.executors import loss_scaling

HALF = {"dtype": "float16"}
SHORT = STEPS | {"seq_len": 48}
"""Most CPUs emulate float16, slowly."""


def assert_near(run, exact):
    assert column(run, "step") == column(exact, "step") and not events(run, "skipped")
    for key in ("loss", "grad_norm"):
        assert column(run, key) == pytest.approx(column(exact, key), rel=1e-2)
    assert_same_weights(run, exact, 5e-4)


@pytest.mark.parametrize(
    ("tiers", "options"),
    [(None, {}), (None, {"lora": 2}), ({"round_tokens": 130}, {}), ({}, {"clip": 0, "lr": 0.05})],
    ids=["local", "lora", "offloaded", "update during backward"],
)
def test_a_step_that_overflows_is_repeated(tiers, options, train, monkeypatch):
    exact = train("exact", **SHORT | options)
    loss_scale_too_high(monkeypatch.setattr)
    if tiers is not None:
        force(monkeypatch.setattr, **tiers)
    run = train(memory=None if tiers is None else "100GB", **SHORT | options | HALF)
    assert column(run, "overflows")[0] > 0
    assert_near(run, exact)


@pytest.mark.parametrize("layout", ["fsdp=2", "tp=2", "pp=2"])
def test_all_ranks_of_a_layout_repeat_it(layout, start, train, tmp_path):
    start(prepare=[loss_scale_too_high], layout=layout, **SHORT | HALF).wait()
    assert column(tmp_path / "run", "overflows")[0] > 0
    assert_near(tmp_path / "run", train("exact", **SHORT))


def test_islands_of_mixed_types_sum_unscaled_gradients_through_a_fault(start, train, tmp_path):
    """The load-balancing loss has a factor of its own, which must be scaled too."""
    options = SHORT | {"model": save_model(tmp_path / "model", "mixtral", **CHANGES["mixtral"], num_experts_per_tok=4)}
    address = free_address()
    first = start(prepare=[loss_scale_too_high], listen=address, min_islands=2, sync="exact", **options | HALF)
    start("lost", [signal_at(3, signal.SIGKILL)], join=address, dtype="float32")
    first.wait()
    assert column(tmp_path / "run", "islands") == [2, 2, 1] and column(tmp_path / "run", "overflows")[0] > 0
    assert_near(tmp_path / "run", train("exact", **options))


def test_error_feedback_sees_no_overflow(fleet, tmp_path):
    options = SHORT | {"sync": "ef", "sync_codec": "int8", "share": "equal"}
    wait(fleet(2, "exact", **options) + fleet(2, "half", {1: [loss_scale_too_high]}, **options | HALF))
    assert column(tmp_path / "half1", "overflows")[0] > 0
    assert_near(tmp_path / "half0", tmp_path / "exact0")


def test_the_scale_grows_again_and_resumes_to_the_bit(train, monkeypatch):
    loss_scale_too_high(monkeypatch.setattr)
    monkeypatch.setattr(loss_scaling, "_GROWTH_PER_STEP", 0.75)
    options = HALF | {"schedule": "constant", "warmup": 0, "seq_len": 32}
    whole = train("whole", steps=12, **options)
    train(steps=7, **options)
    run = train(steps=12, **options)
    overflows = column(whole, "overflows")
    assert any(overflows[overflows.index(0) :])
    assert column(run, "overflows") == overflows and column(run, "loss_scale") == column(whole, "loss_scale")
    assert_same_weights(run, whole)


def test_a_gradient_that_no_scale_helps_is_skipped_as_in_float32(train, tmp_path, monkeypatch):
    call = TokenLoss.__call__

    def with_nan_gradient(*arguments):
        losses, gradient = call(*arguments)
        return losses, None if gradient is None else gradient * float("nan")

    monkeypatch.setattr(TokenLoss, "__call__", with_nan_gradient)
    train(steps=1, seq_len=32, **HALF)
    assert [event["step"] for event in events(tmp_path / "run", "skipped")] == [1]


@pytest.fixture(scope="module")
def huge_activations(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("gemma"), "gemma3_text")
    model = tiny_model("gemma3_text")
    for name in ("gate_proj", "up_proj"):
        getattr(model.model.layers[1].mlp, name).weight.data *= 1000
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("memory", [None, "100GB"], ids=["in memory", "offloaded"])
def test_a_model_that_overflows_is_refused(memory, huge_activations, train, chats, monkeypatch):
    force(monkeypatch.setattr)
    options = {"model": huge_activations, "memory": memory}
    with pytest.raises(Float16Overflow, match="--dtype float32"):
        train(**options | HALF)
    with pytest.raises(Float16Overflow):
        evaluate(make(EvalConfig, options | HALF | {"data": chats}))
    assert not events(train(steps=1, **options), "skipped")


def test_generating_from_it_names_the_cure(huge_activations, model, tmp_path):
    options = {"prompts": write_prompts(tmp_path / "prompts.jsonl"), "max_tokens": 3, "kernels": "torch", "threads": 1}
    atoll.generate(model=model, **options | HALF)
    with pytest.raises(AtollError, match="--dtype float32"):
        atoll.generate(model=huge_activations, **options | HALF)


def test_a_later_overflow_saves_the_run_which_resumes_in_float32(start, train, tmp_path):
    errors = start(prepare=[forward_overflows_from(3)], **SHORT | HALF).wait(2).errors
    assert "--dtype float32" in errors
    run = train(**SHORT)
    assert events(run, "resumed")[0]["step"] == 2
    assert_near(run, train("exact", **SHORT))


def test_other_islands_take_over_from_one_whose_forward_pass_overflows(start, train, tmp_path):
    address = free_address()
    first = start(listen=address, min_islands=2, sync="exact", **SHORT)
    start("half", [forward_overflows_from(2)], join=address, **HALF).wait(2)
    first.wait()
    assert_near(tmp_path / "run", train("exact", **SHORT))
