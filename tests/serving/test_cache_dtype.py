"""`--cache-dtype` through the commands. `test_kernels.py` compares the formats with their formulas."""

import pytest
import torch
from processes import until
from served import PROMPTS, TOKENIZER, stock_log_p, stock_model

import atoll
from atoll.cli import run
from atoll.config.options import make
from atoll.config.serve import GenerateConfig


def scores(server):
    """The log-probabilities of the prompts' tokens, from the second on."""
    choices = server.complete(PROMPTS, max_tokens=1, logprobs=0, echo=True)["choices"]
    return torch.tensor([each for choice in choices for each in choice["logprobs"]["token_logprobs"][1:-1]])


def stock_scores(folder):
    sequences = [TOKENIZER.encode(prompt) for prompt in PROMPTS]
    return torch.cat([stock_log_p(stock_model(folder), ids)[range(len(ids) - 1), ids[1:]] for ids in sequences])


@pytest.mark.parametrize(
    ("spelled", "name"), [("bf16", "bfloat16"), ("FP32", "float32"), ("q8_0", "int8"), (torch.int8, "int8")]
)
def test_other_spellings(spelled, name):
    assert make(GenerateConfig, {"cache_dtype": spelled}).cache_dtype == name


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--cache-dtype", "fp8"], "int8 for 8 bits"),
        (["--kv-cache-dtype", "fp8"], "Did you mean --cache-dtype?"),
        (["--cache-type-k", "q8_0"], "Did you mean --cache-dtype?"),
    ],
)
def test_mistakes_lead_to_the_option(capsys, flags, words):
    assert run(["generate", *flags]) != 0
    assert words in capsys.readouterr().err


def test_a_model_without_the_paged_cache_refuses_it(generate, family):
    with pytest.raises(atoll.UserError, match="This model cannot take --cache-dtype"):
        generate(model=family("mamba"), cache_dtype="int8")


def test_a_file_of_completions_resumes_only_in_the_same_precision(generate, tmp_path):
    default = generate(out=tmp_path / "default.jsonl", max_tokens=2)
    assert generate(out=tmp_path / "default.jsonl", max_tokens=2, cache_dtype="fp32")["generated_tokens"] == 0
    with pytest.raises(atoll.UserError, match="another prompt, model or settings"):
        generate(out=tmp_path / "default.jsonl", max_tokens=2, cache_dtype="int8")
    narrow = generate(out=tmp_path / "narrow.jsonl", max_tokens=2, cache_dtype="int8")
    assert generate(out=tmp_path / "narrow.jsonl", max_tokens=2, cache_dtype="q8_0")["generated_tokens"] == 0
    assert narrow["cost"]["flops"] == default["cost"]["flops"]
    assert narrow["cost"]["cache_bytes"] < default["cost"]["cache_bytes"] / 2


@pytest.mark.parametrize("name", ["qwen2", "gemma2"])
def test_chunks_preemption_and_drafts_change_no_completion(generate, family, name):
    usual = {"model": family(name), "cache_dtype": "int4", "shared_attention": False}
    wanted = generate(**usual)["outputs"]
    for options in (
        {"batch_tokens": 7, "cache_tokens": 192},
        {"draft_model": family(name, num_hidden_layers=4), "prefix_cache": False},
    ):
        assert generate(**usual, **options)["outputs"] == wanted


@pytest.mark.parametrize(("layout", "kernels"), [("tp=2", "auto"), ("pp=2", "torch"), ("cp=2", "auto")])
def test_joiners_take_it_from_the_server_in_every_layout(serve, family, layout, kernels):
    alone = scores(serve(cache_dtype="int4").ready())
    server = serve(layout=layout, remote_ranks=1, cache_dtype="int4", kernels=kernels).wait_for("Waiting for")
    serve(join=server.address, kernels=kernels)
    quantization_error = (alone - stock_scores(family())).abs().mean()
    assert 1e-4 < quantization_error < 0.1
    # Sums in another order may round a few levels the other way.
    assert (scores(server.ready()) - alone).abs().mean() < quantization_error / 20


def test_a_prefill_worker_hands_over_the_narrow_bytes(serve, family):
    server = serve(cache_dtype="int8", joiners=True, no_prefix_cache=True).ready()
    wanted = server.complete(PROMPTS[-1], max_tokens=8)["choices"]
    serve(join=server.address, prefill_workers=1)
    until(lambda: server.metric("replicas") == 2)
    assert server.complete(PROMPTS[-1], max_tokens=8)["choices"] == wanted
    config = stock_model(family()).config
    fp32_bytes = len(PROMPTS[-1]) * config.num_hidden_layers * config.num_key_value_heads * 2 * config.head_dim * 4
    assert 0 < server.metric("handed_over_bytes_total") < 0.7 * fp32_bytes
