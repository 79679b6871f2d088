"""float16 on a GPU. tests/training/test_float16.py has islands, faults and resuming, which need no GPU."""

import pytest
import strict
import torch
from alike import STEPS
from families import save_model, tiny_model
from processes import column, events
from tiers import force

from atoll.config.options import make
from atoll.config.train import EvalConfig, TrainConfig
from atoll.core.device import pick_dtype
from atoll.probe.compute import check_matmul
from atoll.training.build import build_learner
from atoll.training.evaluate import evaluate
from atoll.training.executors.base import GradientRequest
from atoll.training.job.prepare import prepare_job

T4 = {"capability": (7, 5)}
RARE_TOKENS = slice(200, 250)


@pytest.mark.strict_only
def test_auto_is_float16_on_a_card_without_bfloat16(device, train, recipe, generate):
    assert pick_dtype("auto", device) == torch.bfloat16
    on_cpu = train("cpu", device="cpu", **STEPS)
    files = {"model": recipe["model"], "data": recipe["data"]}
    with strict.configured(**T4):
        run = train(dtype="auto", **STEPS)
        loss = evaluate(make(EvalConfig, files))["loss"]
        completions = generate(dtype="auto", max_tokens=3)
        assert check_matmul(device) is None
    assert " in float16 on " in events(run, "loaded")[0]["message"]
    for key in ("loss", "grad_norm", "eval_loss"):
        assert column(run, key) == pytest.approx(column(on_cpu, key), rel=5e-3)
    expected = evaluate(make(EvalConfig, files | {"device": "cpu", "dtype": "float32"}))["loss"]
    assert loss == pytest.approx(expected, rel=1e-3)
    assert completions


@pytest.mark.parametrize("gpu", ["own", pytest.param("T4", marks=pytest.mark.strict_only)])
@pytest.mark.parametrize("memory", [None, "100GB"], ids=["local", "offloaded"])
def test_gradients_far_below_float16s_range_survive(memory, gpu, device, recipe, tmp_path, monkeypatch):
    """The factor is that of a step of a billion tokens, and some tokens have a probability of about 1e-8."""
    folder = save_model(tmp_path / "model", "phi")
    model = tiny_model("phi")
    model.lm_head.bias.data[RARE_TOKENS] = -13
    model.save_pretrained(folder)
    force(monkeypatch.setattr, weights="host", activations="kept")

    def gradients(where, dtype, is_scaled=True):
        job = prepare_job(
            make(TrainConfig, recipe | {"model": folder, "dtype": dtype, "memory": memory, "seq_len": 32})
        )
        learner, _, _ = build_learner(job, where, tmp_path)
        executor = learner.executor if is_scaled else learner.executor._inner
        executor.forward_backward(learner.source.batches(1, job.rows(1)), GradientRequest(job.objective, 1e-9))
        named = learner.replica.layout.views(learner.replica.gradients.cpu().double())
        matrices = {name: values for name, values in named.items() if values.ndim > 1}
        return matrices | {"rare": named["lm_head.weight"][RARE_TOKENS]}

    def errors(found):
        return [((found[name] - values).norm() / values.norm()).item() for name, values in expected.items()]

    expected = gradients(torch.device("cpu"), "float32")
    with strict.configured(**T4 if gpu == "T4" else {}):
        assert max(errors(gradients(device, "float16"))) < 0.02
        assert min(errors(gradients(device, "float16", is_scaled=False))) > 0.9
