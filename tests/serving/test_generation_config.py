"""Every key of transformers' `GenerationConfig` is honoured or refused by name."""

import json
import shutil

import pytest
import torch
from served import END, PROMPTS, TOKENIZER, stock_model, write_prompts
from transformers import GenerationConfig

import atoll
from atoll.serving.generation_config import (
    UNSUPPORTED,
    WITHOUT_EFFECT,
    GenerationDefaults,
    keys_in_effect,
    read_generation_config,
)
from atoll.serving.messages import Request, SamplingParams
from atoll.serving.sampling.request import SampleRequest
from atoll.serving.sampling.sampler import sample
from atoll.serving.scheduler.sequence import Sequence

LENGTH = 16


def stock_completions(model, prompts=PROMPTS, **settings):
    completions = []
    for prompt in prompts:
        ids = torch.tensor([TOKENIZER.encode(prompt)])
        whole = model.generate(ids, attention_mask=torch.ones_like(ids), tokenizer=TOKENIZER, **settings)
        completions.append(whole[0, ids.shape[1] :].tolist())
    return completions


def completions(result):
    return [output["token_ids"] for output in result["outputs"]]


@pytest.fixture
def configured(family, tmp_path):
    def configured(**keys):
        folder = shutil.copytree(family(), tmp_path / "model", dirs_exist_ok=True)
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": END} | keys))
        return folder

    return configured


@pytest.fixture(scope="module")
def plain(family):
    return stock_completions(stock_model(family()), max_new_tokens=LENGTH)


CASES = {
    "bans": lambda plain: {
        "suppress_tokens": [plain[0][0], 10**6],
        "begin_suppress_tokens": [plain[4][0]],
        "bad_words_ids": [plain[1][2:4], [TOKENIZER.encode(PROMPTS[5])[-1], plain[5][0]], [plain[6][1]], [END]],
        "no_repeat_ngram_size": 2,
    },
    "biases": lambda plain: {
        "sequence_bias": [[[plain[0][0]], -0.5], [[plain[1][0], 7], 9.0], [[7], 0.25]],
        "repetition_penalty": 1.3,
        "forced_bos_token_id": 5,
        "forced_eos_token_id": END,
    },
    "min_new_tokens": lambda plain: {"eos_token_id": [each[1] for each in plain], "min_new_tokens": 5},
    "min_length": lambda plain: {"eos_token_id": [each[1] for each in plain], "min_length": 22},
}


@pytest.mark.parametrize("case", CASES)
def test_greedy_completions_are_transformers_with_speculation_and_prefix_caching(generate, configured, plain, case):
    folder = configured(**CASES[case](plain), max_new_tokens=LENGTH)
    wanted = stock_completions(stock_model.__wrapped__(folder))
    assert wanted != plain
    for options in ({"batch_tokens": 64}, {"speculate": 3}, {"draft_model": folder}):
        result = generate(model=folder, ignore_eos=False, max_tokens=None, **options)
        assert completions(result) == wanted
        assert result["cached_tokens"] and ("draft_model" not in options or result["kept_guesses"])


def test_max_length_and_stop_strings_end_a_completion(generate, configured, tmp_path):
    a, b = TOKENIZER.encode("ab")
    biases = [[[a], 30.0], [[a, a, a, b], 60.0]]
    options = {"prompts": write_prompts(tmp_path / "p.jsonl", ["xy"]), "max_tokens": None, "ignore_eos": False}
    (output,) = generate(model=configured(sequence_bias=biases, max_length=7), **options)["outputs"]
    assert (output["text"], output["finish_reason"]) == ("aaaba", "length")
    (output,) = generate(model=configured(sequence_bias=biases, stop_strings="b"), **options)["outputs"]
    assert (output["text"], output["token_ids"], output["finish_reason"]) == ("aaa", [a, a, a, b], "stop")
    with pytest.raises(atoll.UserError, match=r"line 1: .*max_length"):
        generate(model=configured(max_length=2), **options)


@pytest.mark.parametrize(
    "keys",
    [
        {"min_p": 0.1},
        {"top_k": 30, "top_p": 0.9, "min_p": 0.2},
        {"top_h": 0.6, "top_p": 0.8},
        {"top_k": 40, "typical_p": 0.5},
        {"top_p": 0.9, "epsilon_cutoff": 0.02},
        {"eta_cutoff": 0.05},
    ],
    ids=str,
)
def test_sampling_keys_give_transformers_distribution(family, keys):
    torch.manual_seed(0)
    logits, count = 2 * torch.randn(1, 200), 600
    settings = GenerationDefaults.of({"do_sample": True, **keys}).sampling
    draws = [
        SampleRequest(Sequence(Request(0, [0], SamplingParams(1, 1.3, seed=n, **settings)), 0)) for n in range(count)
    ]
    seen = torch.bincount(torch.tensor(sample(logits.repeat(count, 1), draws)), minlength=200)
    config = GenerationConfig(**{"do_sample": True, "temperature": 1.3, "top_k": 0} | keys)
    processors = stock_model(family())._get_logits_processor(config, 1, device="cpu")
    wanted = processors(torch.tensor([[0]]), logits).softmax(1)[0] * count
    assert (wanted == 0).any() and not seen[wanted == 0].any()
    assert ((seen - wanted).abs() <= 4.5 * wanted.sqrt() + 2).all()


def test_every_key_of_transformers_has_been_decided_on():
    assert vars(GenerationConfig()).keys() - {"_commit_hash"} <= {
        *GenerationDefaults.model_fields,
        *UNSUPPORTED,
        *WITHOUT_EFFECT,
        "eos_token_id",
    }
    for key in UNSUPPORTED.keys() & vars(GenerationConfig()).keys():
        with pytest.raises(atoll.UserError, match=f"sets {key}, which"):
            GenerationDefaults.of({key: 4})


def test_transformers_defaults_and_keys_that_it_does_not_know_change_nothing():
    saved = GenerationConfig._get_default_generation_params() | {"chat_format": "chatml", "temperature": "hot"}
    assert GenerationDefaults.of(saved) == GenerationDefaults(do_sample=False)


@pytest.mark.parametrize(
    ("saved", "override", "words"),
    [
        ({"bad_words_ids": [3]}, None, "bad bad_words_ids"),
        ({"repetition_penalty": 0}, None, "bad repetition_penalty"),
        ({"do_sample": True, "top_p": "most"}, None, "bad top_p"),
        ({}, "[]", "must be a JSON object"),
        ({}, '{"num_beam": 1}', "cannot set 'num_beam'"),
    ],
)
def test_a_bad_value_is_named(saved, override, words):
    with pytest.raises(atoll.UserError, match=words):
        GenerationDefaults.of(saved, override)


def test_a_refusal_gives_the_override_that_works(generate, configured, plain):
    folder = configured(num_beams=4)
    with pytest.raises(atoll.UserError, match="num_beams") as refusal:
        generate(model=folder)
    override = str(refusal.value).split("'")[-2]
    result = generate(model=folder, override_generation_config=override, max_tokens=LENGTH, ignore_eos=False)
    assert completions(result) == plain


def test_without_the_file_the_keys_come_from_config_json(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"do_sample": False, "max_length": 20, "suppress_tokens": [3]}))
    assert GenerationDefaults.of(read_generation_config(tmp_path)) == GenerationDefaults(suppress_tokens=(3,))


def test_a_file_of_completions_is_for_one_generation_config(generate, configured, tmp_path):
    generate(model=configured(), out=tmp_path / "out.jsonl", max_tokens=1)
    with pytest.raises(atoll.UserError, match="Give another --out"):
        generate(model=configured(suppress_tokens=[3]), out=tmp_path / "out.jsonl", max_tokens=1)


def test_rl_is_told_the_keys_that_it_samples_without():
    saved = {"do_sample": True, "top_k": 20, "top_p": 1.0, "suppress_tokens": [3], "num_beams": 1, "use_cache": True}
    assert keys_in_effect(saved | {"eos_token_id": END}) == ["top_k", "suppress_tokens"]
