"""On a quantized base, the engine keeps the weights packed and still samples from the trainer's latest policy."""

import pytest
from families import save_model
from peft_adapters import save_adapter
from processes import column
from quantized import quantized_twins
from quantized_runs import assert_same_adapters
from rollouts import completions_of

from atoll.core.errors import UserError
from atoll.serving.runner.base import PagedRunner

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
# The rate is so high that an engine which missed an update would sample other completions.
SHORT = {"steps": 3, "batch": 2, "max_tokens": 6, "lora": 2, "lr": 1.0, "kl": 0.1, "kernels": "torch"}


def assert_same_run(run, alone):
    assert completions_of(run) == completions_of(alone) and max(column(run, "log_ratio")) < 1e-4
    assert column(run, "kl") == pytest.approx(column(alone, "kl"), rel=1e-2, abs=1e-6) and column(run, "kl")[-1] > 1e-4
    assert_same_adapters(run, alone, 1e-4)


def test_the_engine_gets_the_adapter_and_no_merged_weight(rl, twins, monkeypatch):
    packed, expanded = twins("llama")
    alone = rl("alone", model=expanded, **SHORT)
    set_weights = PagedRunner.set_weights
    sizes = []

    def recording(self, weights):
        weights = list(weights)
        sizes.extend(len(weight) for _, weight in weights)
        set_weights(self, weights)

    monkeypatch.setattr(PagedRunner, "set_weights", recording)
    assert_same_run(rl(model=packed, **SHORT), alone)
    assert set(sizes) == {SHORT["lora"]}


def test_a_joiner_cuts_the_adapters_of_quantized_experts(rl, twins, start_with_workers, tmp_path):
    packed, expanded = twins("mixtral")
    own = {"layout": "tp=2", "kernels": "torch"}
    processes = start_with_workers((), own=own, model=packed, staleness=0, weight_coding="fp32", **SHORT)
    alone = rl("alone", model=expanded, **SHORT)
    for process in processes:
        process.wait()
    assert_same_run(tmp_path / "run", alone)


def test_trained_token_rows_reach_a_packed_embedding_and_head(rl, twins, tmp_path):
    packed, expanded = twins("llama")
    save_adapter(tmp_path / "adapter", expanded, "tokens")
    options = SHORT | {"model": tmp_path / "adapter", "lora": None}
    assert_same_run(rl(base=packed, **options), rl("alone", **options))


def test_rl_quantizes_a_base_itself(rl, twins):
    _, expanded = twins("llama")
    run = rl(model=expanded, quantize="int4", calibrate="none", **SHORT | {"steps": 2})
    assert max(column(run, "log_ratio")) < 1e-4
    assert 'quantize = "int4"' in (run / "config.toml").read_text()


def test_what_the_engine_cannot_apply_beside_packed_weights_is_refused(rl, twins, tmp_path):
    packed, expanded = twins("llama")
    with pytest.raises(UserError, match="Leave out --train-embeddings"):
        rl(model=packed, train_embeddings=True, **SHORT)
    save_adapter(tmp_path / "adapter", expanded, "ia3")
    with pytest.raises(UserError, match="not plain LoRA"):
        rl(model=tmp_path / "adapter", base=packed)
    recurrent, _ = quantized_twins(save_model(tmp_path / "start", "lfm2"), tmp_path)
    with pytest.raises(UserError, match="served by its own code"):
        rl(model=recurrent, **SHORT)
