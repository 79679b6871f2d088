"""The sampler gives the CPU's tokens on a GPU, and a whole pass of the engine takes one host sync."""

from itertools import pairwise

import numpy as np
import pytest
import strict
import torch
from engines import complete, leading, tokens_of
from llguidance import LLMatcher
from served import PROMPTS, TOKENIZER

from atoll.core.device import device_kind
from atoll.kernels.cuda.checks import KernelChecks
from atoll.serving.messages import Request, SamplingParams, TokenRules
from atoll.serving.runner import batch
from atoll.serving.sampling.grammar_process import MatcherState
from atoll.serving.sampling.request import SampleRequest
from atoll.serving.sampling.sampler import sample
from atoll.serving.scheduler.sequence import Sequence

VOCAB_SIZE = 701
COMMON = [
    {},
    {"temperature": 0.8, "returns_logprobs": True},
    {"temperature": 1.2, "top_k": 7, "logprobs": 3},
    {"temperature": 1.0, "top_p": 0.7},
    {"repetition_penalty": 1.8, "logprobs": 0},
    {"temperature": 2.0, "top_k": 20, "top_p": 0.6, "frequency_penalty": 0.9},
    {"temperature": 1.5, "min_p": 0.2, "presence_penalty": 1.5},
    {"temperature": 0.7, "logit_bias": {3: 6.0, 200: 5.0, 9000: 1.0}},
    {"temperature": 3.0, "top_k": 2**31, "top_p": 0.999},
]
RULES = [
    {"rules": TokenRules(sequence_bias=(((5,), 9.0), ((2, 6), 20.0)), no_repeat_ngram_size=2)},
    {"temperature": 1.0, "rules": TokenRules(bad_words=((1, 3),), banned_before=((50, tuple(range(300))),))},
    {"temperature": 1.0, "rules": TokenRules(allowed=(8, 9, 10), forced_at=((5, (9, 10)),))},
    {"temperature": 1.0, "rules": TokenRules(allowed=(8,), bad_words=((8,),)), "warpers": {"top_h": 0.5}},
]
WARPERS = [
    {"temperature": 1.0, "warpers": {name: value}}
    for name, value in {"top_h": 0.4, "typical_p": 0.3, "epsilon_cutoff": 0.01, "eta_cutoff": 0.01}.items()
]


def batch_of(settings, count):
    """Among its rows are some with draft tokens, some with a grammar, and some that score the prompt."""
    draw = np.random.default_rng(0)
    logits = torch.from_numpy(2 * draw.standard_normal((count, VOCAB_SIZE + 3), np.float32))
    requests = []
    for row in range(count):
        params = SamplingParams(9, seed=row, **settings[row % len(settings)])
        likely = logits[row, :VOCAB_SIZE].topk(3).indices.tolist()
        sequence = Sequence(Request(row, [likely[0], 1], params, output=[likely[1], likely[1], 2]), 0)
        state = MatcherState(draw.bytes(96)) if row % 5 == 4 else None
        prompt_token = row if row % 13 == 11 else None
        requests.append(SampleRequest(sequence, likely[2:] * (row % 2), state, params.logprobs, prompt_token))
    return logits, requests


def sampled_on(device, settings, count, rows=slice(None)):
    logits, requests = batch_of(settings, count)
    logits[1, 400] = torch.nan
    logits[21, 400] = torch.inf
    logits[3] = -torch.inf
    # A draft model's logits are cut to the vocabulary that both models know.
    return sample(logits.to(device)[rows, :VOCAB_SIZE], requests[rows]), requests[rows]


def assert_same_logprobs(found, wanted):
    for one, other in zip(found, wanted, strict=True):
        assert [token for token, _ in one.top_logprobs] == [token for token, _ in other.top_logprobs]
        values, wanted_values = ([each.logprob, *dict(each.top_logprobs).values()] for each in (one, other))
        assert values == pytest.approx(wanted_values, abs=1e-4)


@pytest.mark.parametrize("settings", [COMMON, COMMON[1:3], COMMON[6:7], RULES + WARPERS])
def test_a_seed_gives_the_cpus_tokens_whatever_the_batch(device, settings):
    wanted, references = sampled_on("cpu", settings, 45)
    tokens, requests = sampled_on(device, settings, 45)
    assert tokens == wanted and tokens[1] is tokens[3] is tokens[21] is None
    assert [each.bans_all_tokens for each in requests] == [each.bans_all_tokens for each in references]
    for token, request, reference in zip(tokens, requests, references, strict=True):
        if token is not None:
            assert request.logprob == pytest.approx(reference.logprob, abs=1e-4)
            if reference.token_logprobs:
                assert_same_logprobs([request.token_logprobs], [reference.token_logprobs])
    for row in range(4, 9):
        assert sampled_on(device, settings, 45, slice(row, row + 1))[0] == [wanted[row]]


@pytest.mark.strict_only
def test_mps_gives_the_cpus_tokens(device):
    with strict.configured(kind="mps"):
        assert device_kind(device) == "mps"
        assert sampled_on(device, COMMON + RULES, 26)[0] == sampled_on("cpu", COMMON + RULES, 26)[0]


def counted(device, settings, count):
    logits, requests = batch_of(settings, count)
    logits = logits[:, :VOCAB_SIZE].to(device)
    with strict.counting() as counts:
        sample(logits, requests)
    return counts


@pytest.mark.strict_only
def test_launches_do_not_grow_with_the_batch_and_there_is_one_sync(device):
    small, large = (counted(device, COMMON, count) for count in (18, 180))
    greedy = counted(device, [{}], 4)
    print(f"Launches: {large.launches} with every setting, {greedy.launches} for greedy decoding.")
    assert small.syncs == large.syncs == 1, large.sync_sites
    assert small.kernels == large.kernels and large.launches <= 70
    assert greedy.launches <= 3
    assert counted(device, RULES[:3], 18).syncs == 1


def mixed_requests():
    """They have a prefix of several pages in common."""
    grammar = LLMatcher.grammar_from_regex("[a-h]{20}")
    settings = [*COMMON, {"logprobs": 2, "scores_prompt": True}, {"temperature": 1.0, "grammar": grammar}]
    return [
        Request(index, TOKENIZER.encode(PROMPTS[index % 3]), SamplingParams(4, seed=index, **each))
        for index, each in enumerate(settings)
    ]


@pytest.fixture(scope="module")
def on_cpu(family):
    with leading(family(), device="cpu") as leader:
        return complete(leader.next_engine(), mixed_requests())


def assert_same_completions(found, wanted):
    assert tokens_of(found) == tokens_of(wanted) and all(tokens_of(found))
    for one, other in zip(found.values(), wanted.values(), strict=True):
        assert one.sampled_logprobs == pytest.approx(other.sampled_logprobs, abs=1e-4)
        assert_same_logprobs(one.prompt_logprobs + one.logprobs, other.prompt_logprobs + other.logprobs)


def test_an_engine_with_a_draft_model_gives_the_cpus_completions(family, on_cpu):
    with leading(family(), draft_model=str(family()), speculate=2) as leader:
        assert_same_completions(complete(leader.next_engine(), mixed_requests()), on_cpu)


@pytest.mark.strict_only
@pytest.mark.parametrize("options", [{"kernels": "auto"}, {"speculate": 2}], ids=str)
def test_every_pass_of_an_engine_has_one_sync(family, on_cpu, monkeypatch, options):
    prefixes = []
    find = batch._find_shared_prefixes
    monkeypatch.setattr(batch, "_find_shared_prefixes", lambda spans: prefixes.extend(find(spans)) or find(spans))
    with leading(family(), batch_tokens=40, **options) as leader:
        engine = leader.next_engine()
        complete(engine, mixed_requests())  # Kernels are checked, and graphs captured, at their first use.
        long_prompt = Request(99, TOKENIZER.encode(PROMPTS[-1][:45]), SamplingParams(1))
        prefixes.clear()
        marks = []

        def mark():
            marks.append((counts.syncs, len(KernelChecks.verdicts)))

        with strict.counting() as counts:
            mark()
            completions = complete(engine, mixed_requests(), after_pass=mark)
            complete(engine, [long_prompt], after_pass=mark)
    # A grammar's mask that comes late changes the batch sizes, so a pass may still be the first use of a graph.
    syncs = [after - before for (before, checks), (after, later_checks) in pairwise(marks) if checks == later_checks]
    assert prefixes and len(syncs) >= 5 and set(syncs) == {1}, counts.sync_sites
    assert_same_completions(completions, on_cpu)
