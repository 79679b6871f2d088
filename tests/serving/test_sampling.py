"""From logits to tokens, and from tokens to text."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from served import END, TOKENIZER
from tokenizers import Tokenizer, decoders, models
from transformers import (
    PreTrainedTokenizerFast,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from atoll.serving.detokenizer import TextDelta, TextStream
from atoll.serving.messages import Request, RequestUpdate, SamplingParams
from atoll.serving.sampling.request import SampleRequest
from atoll.serving.sampling.sampler import sample
from atoll.serving.scheduler.sequence import Sequence


@pytest.mark.slow
@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (5, 1.0), (0, 0.6), (20, 0.7), (0, 0.99)])
def test_draws_follow_transformers_distribution_with_openais_penalties(top_k, top_p):
    torch.manual_seed(0)
    logits, count = 2 * torch.randn(1, 700), 6000
    first, second, third, fourth = logits[0].topk(4).indices.tolist()
    prompt, output = [first], [second, second, third]
    settings = {"temperature": 1.3, "top_k": top_k, "top_p": top_p, "logit_bias": {fourth: 1.5}}
    settings |= {"repetition_penalty": 1.2, "presence_penalty": 0.4, "frequency_penalty": 0.5}
    draws = [
        SampleRequest(Sequence(Request(0, prompt, SamplingParams(9, seed=n, **settings), 0, output), 0))
        for n in range(count)
    ]
    seen = torch.bincount(torch.tensor(sample(logits.repeat(count, 1), draws)), minlength=700)

    ids = torch.tensor([prompt + output])
    wanted = RepetitionPenaltyLogitsProcessor(1.2)(ids, logits)
    wanted[0, [second, third, fourth]] += torch.tensor([-1.4, -0.9, 1.5])
    wanted = TopPLogitsWarper(top_p)(ids, TopKLogitsWarper(top_k or 700)(ids, wanted / 1.3)).softmax(1)[0] * count
    assert not seen[wanted == 0].any()
    assert ((seen - wanted).abs() <= 4.5 * wanted.sqrt() + 2).all()


def test_a_row_without_a_finite_choice_gets_no_token():
    draws = [SampleRequest(Sequence(Request(0, [0], SamplingParams(1, temperature=1.0)), 0))] * 3
    assert sample(torch.tensor([[0, torch.nan], [-torch.inf] * 2, [-torch.inf, 0]]), draws) == [None, None, 1]


def written(tokens, stops=(), step=1, tokenizer=TOKENIZER, before=()):
    writer, deltas = TextStream(lambda ids: tokenizer.decode(ids, skip_special_tokens=True), before, stops, [END]), []
    for start in range(0, len(tokens), step):
        finish = "length" if start + step >= len(tokens) else None
        deltas.append(writer.take(RequestUpdate(0, tokens[start : start + step], finish=finish)))
        if deltas[-1].finish:
            break
    whole = TextDelta()
    for delta in deltas:
        whole.add(delta)
    return whole, deltas


@given(
    st.text("ab é🦊", min_size=1, max_size=20),
    st.lists(st.text("ab🦊", min_size=1, max_size=3), max_size=2),
    st.integers(1, 4),
)
def test_text_ends_before_the_first_stop_string_and_no_character_is_broken(text, stops, step):
    whole, deltas = written(TOKENIZER.encode(text), stops, step)
    end = next((n for n in range(len(text) + 1) if any(stop in text[:n] for stop in stops)), None)
    start = min((text[:end].find(stop) for stop in stops if stop in text[:end]), default=None)
    assert (whole.text, whole.finish) == (text[:start], "stop" if end else "length")
    assert whole.tokens == TOKENIZER.encode(text[:end]) and not any("\ufffd" in delta.text for delta in deltas)


@given(st.lists(st.integers(0, 256), min_size=1, max_size=30))
def test_any_tokens_give_the_tokenizers_own_text(tokens):
    assert written(tokens)[0].text == TOKENIZER.decode(tokens, skip_special_tokens=True)


def test_a_completion_keeps_the_space_that_a_sentencepiece_tokenizer_drops_at_the_start():
    words = Tokenizer(models.WordLevel({"▁red": 0, "▁fox": 1, "es": 2}, "es"))
    words.decoder = decoders.Metaspace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words)
    assert written([1, 2, 0], tokenizer=tokenizer, before=[0])[0].text == " foxes red"
    assert written([1, 2, 0], tokenizer=tokenizer)[0].text == "foxes red"
