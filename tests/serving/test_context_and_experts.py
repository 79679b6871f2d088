"""Long prompts over several ranks, and experts on several."""

import itertools
import random
import re

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from processes import until
from served import PROMPTS, TOKENIZER, assert_greedy, ids_of, save_adapter, stock_model, write_prompts

from atoll.core.errors import UserError
from atoll.serving.runner.placement import affinity_placement, contiguous_placement, mean_remote_ranks
from atoll.serving.workers import context_parallel

LONG = ["".join(random.Random(length).choices("abcdefgh ", k=length)) for length in (700, 333)]


def test_long_prompts_are_shared_and_answers_are_not(generate, family, tmp_path, monkeypatch):
    parts, run_part = [], context_parallel.run_part
    monkeypatch.setattr(
        context_parallel, "run_part", lambda *given: parts.append(given[2].shape[1]) or run_part(*given)
    )
    options = {"model": family("qwen3"), "prompts": write_prompts(tmp_path / "long.jsonl", LONG), "threads": 1}
    for prompt, output in zip(LONG, generate(layout="cp=3", **options)["outputs"], strict=True):
        assert_greedy(stock_model(family("qwen3")), prompt, output["token_ids"])
    assert sum(parts) == pytest.approx(sum(map(len, LONG)) / 3, abs=20)


def test_a_long_turn_goes_on_from_what_the_first_rank_computed_alone(serve, family, tmp_path):
    adapted = save_adapter(tmp_path / "a", family())
    server, opening = serve(layout="cp=2", adapters=f"a={tmp_path / 'a'}").ready(), TOKENIZER.encode(PROMPTS[2])
    for name, reference in (("m", stock_model(family())), ("a", adapted)):
        answer = ids_of(server.complete(opening, model=name, max_tokens=40, logprobs=0)["choices"][0])
        prompt = opening + answer + TOKENIZER.encode(LONG[1])
        reply = server.complete(prompt, model=name, max_tokens=20, logprobs=0)
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] > len(opening)
        assert_greedy(reference, prompt, ids_of(reply["choices"][0]))


def test_experts_placed_by_affinity_give_the_stock_probabilities_and_come_back(serve, family, tmp_path):
    server = serve(model=family("qwen3_moe"), layout="ep=3", affinity=write_prompts(tmp_path / "sample.jsonl")).ready()
    after, before = re.search(r"makes ([\d.]+) trips .* not (\d\.\d+)", server.errors).groups()
    assert float(after) < float(before)
    server.assert_matches(stock_model(family("qwen3_moe")))
    psutil.Process(server.process.pid).children()[0].kill()
    until(lambda: server.metric("lost_replicas_total") == server.metric("replicas") == 1)
    server.assert_matches(stock_model(family("qwen3_moe")))


def test_a_planted_pattern_is_found_and_holds_for_other_tokens():
    draw, groups = random.Random(0), [[0, 3, 6], [1, 4, 7], [2, 5, 8]]
    chosen = torch.tensor([draw.sample(draw.choices(groups, [1, 5, 1])[0], 2) for _ in range(600)])
    placed = affinity_placement(chosen[:300], contiguous_placement(9, 3))
    assert [len({placed[number] for number in group}) for group in groups] == [1, 1, 1] and placed[1] == 0
    assert (
        mean_remote_ranks(chosen[300:], placed)
        < 0.4
        < 1.2
        < mean_remote_ranks(chosen[300:], contiguous_placement(9, 3))
    )


@given(st.integers(2, 4), st.integers(4, 8), st.integers(1, 3), st.randoms(use_true_random=False))
def test_a_placement_keeps_the_ranks_sizes_and_no_swap_improves_it(size, count, top, draw):
    chosen, start = torch.tensor([draw.sample(range(count), top) for _ in range(12)]), contiguous_placement(count, size)
    placed = affinity_placement(chosen, start)
    assert sorted(placed) == start and mean_remote_ranks(chosen, placed) <= mean_remote_ranks(chosen, start)
    for first, second in itertools.combinations(range(count), 2) if top < 3 else ():
        swapped = list(placed)
        swapped[first], swapped[second] = placed[second], placed[first]
        assert mean_remote_ranks(chosen, swapped) >= mean_remote_ranks(chosen, placed) - 1e-6


@pytest.mark.parametrize(
    "name, options, words",
    [
        ("llama", {"layout": "ep=2"}, "cannot take ep=2: it has no experts"),
        ("mixtral", {"layout": "ep=5"}, "only 4 experts"),
        ("mixtral", {"layout": "ep=2,tp=2"}, "each go with dp alone"),
        ("mixtral", {"affinity": "sample.txt"}, "--affinity has no meaning without ep"),
        ("mixtral", {"layout": "ep=2", "affinity": "absent.txt"}, "absent.txt"),
        ("minimax", {"layout": "cp=2"}, "cannot take cp=2: it has more state than keys and values"),
    ],
    ids=str,
)
def test_refusals(generate, family, name, options, words):
    with pytest.raises(UserError, match=words):
        generate(model=family(name), **options)
