import runpy
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from families import save_model
from hypothesis import given
from hypothesis import strategies as st

from atoll import UserError
from atoll.chat.messages import Chat
from atoll.config.serve import EngineConfig
from atoll.models.packing import pack
from atoll.reinforcement.assignment import GroupAssigner, PendingGroup
from atoll.reinforcement.rewards import Reward
from atoll.reinforcement.tools import ToolFormat
from atoll.scoring.final_answers import final_answer, final_text
from atoll.serving.messages import Request, SamplingParams, WeightChange
from atoll.serving.model_info import ModelInfo
from atoll.serving.scheduler.base import Scheduler, SchedulerLimits
from atoll.serving.scheduler.sequence import Sequence
from atoll.serving.weight_sync import apply_change, encode_changes
from atoll.training.batch import Batch, concatenate
from atoll.training.objectives.grpo import Grpo

CPU = torch.device("cpu")
COMPLETIONS = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=1, max_size=5)


def group(prompt, completions):
    return [(np.array(prompt + ids), np.arange(len(prompt + ids)) >= len(prompt)) for ids in completions]


@given(st.lists(st.tuples(st.floats(-3, 3), st.floats(-2, 2)), min_size=1, max_size=20))
def test_the_loss_is_the_clipped_objective(pairs):
    log_p = torch.tensor([shift - 5 for shift, _ in pairs], requires_grad=True)
    ratio, advantages = (log_p + 5).exp(), torch.tensor([advantage for _, advantage in pairs])
    ours = Grpo().token_losses(log_p, {"sampled_logprobs": torch.full_like(log_p, -5.0), "advantages": advantages})
    expected = -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
    expected = torch.where(advantages < 0, torch.minimum(expected, 3 * advantages.abs()), expected)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), log_p)[0] for each in (ours, expected)))


@given(st.lists(COMPLETIONS, min_size=1, max_size=3))
def test_packing_computes_each_prompt_once_and_gives_every_row_back(completions):
    rows = [sample for n, own in enumerate(completions) for sample in group([n + 3] * 30, own)]
    packing = pack(rows, CPU)
    assert (packing.ids >= 3).sum() == 30 * len(completions)
    spread = torch.arange(len(packing.ids)) if packing.spread is None else packing.spread
    assert packing.ids[spread].tolist() == [token for ids, _ in rows for token in ids[:-1]]
    assert packing.positions[spread].tolist() == [place for ids, _ in rows for place in range(len(ids) - 1)]
    assert packing.targets.tolist() == [token for ids, scored in rows for token in ids[scored]]
    assert packing.ids[packing.predictors].tolist() == [token for ids, scored in rows for token in ids[:-1][scored[1:]]]


@given(st.lists(COMPLETIONS, max_size=5), st.integers(0, 100), st.integers(1, 200))
def test_micro_batches_hold_every_rollout_once_and_split_no_group_that_has_room(completions, best, most):
    groups = [Batch.of(group([n + 3] * 10, own)) for n, own in enumerate(completions)]
    batch = concatenate(replace(each, groups=[range(len(each))]) for each in groups)
    micro_batches = batch.micro_batches(best, most)
    assert [index for indices in micro_batches for index in indices] == list(range(sum(map(len, groups))))
    assert all(len(pack(batch.samples(indices), CPU).ids) <= most for indices in micro_batches if len(indices) > 1)
    firsts = {own[0] for own in batch.groups}
    assert all(indices[0] in firsts for indices in batch.micro_batches(best, 10**6))


@dataclass(eq=False)
class FakeWorker:
    capacity: int
    version: int = -1
    load: int = 0


@given(st.lists(st.integers(1, 20), min_size=1, max_size=4), st.integers(0, 3), st.integers(2, 6), st.randoms())
def test_the_assigner_serves_every_group_once_in_order_on_weights_that_are_new_enough(rooms, lag, size, draw):
    assigner, workers, max_running, served = GroupAssigner(), [FakeWorker(room) for room in rooms], [], []
    groups = [(step, place) for step in range(1, 6) for place in range(3)]
    for step, place in draw.sample(groups, len(groups)):
        assigner.add(PendingGroup(step, place, max(step - 1 - lag, 0), size, (step, place)))
    for _ in range(200):
        for (step, place), worker in assigner.assign(workers, 3 * size * (1 + lag)):
            assert worker.version >= step - 1 - lag and worker.load <= max(worker.capacity, size)
            max_running.append(worker)
            served.append((step, place))
        if max_running:
            max_running.pop(draw.randrange(len(max_running))).load -= size
        else:
            draw.choice(workers).version += 1
    assert served == groups


@pytest.mark.parametrize(
    ("coding", "share"), [("fp32", 1), ("bf16", 0.5), ("int8", 0.26), ("e3m0", 0.13), ("sign", 0.04)]
)
@given(size=st.sampled_from([2048, 70_001, 2**18 + 1]), seed=st.integers(0, 2))
def test_a_replica_stays_near_the_weights_and_equal_to_its_mirror(coding, share, size, seed):
    draw = torch.Generator().manual_seed(seed)
    weights = torch.randn(size, generator=draw)
    mirror, replica = weights.clone(), weights.clone()
    assert not list(encode_changes(weights, mirror, coding))
    for _ in range(12):
        weights += 0.01 * torch.randn(size, generator=draw)
        for change in (sent := list(encode_changes(weights, mirror, coding))):
            apply_change(change, replica)
        assert torch.equal(mirror, replica) and sum(len(change.payload) for change in sent) <= share * 4 * size
    # What a codec misses does not add up: the error stays below one step's change.
    assert (replica - weights).std() <= (0 if coding == "fp32" else 0.01)


@pytest.mark.parametrize("change", [WeightChange(0, "fp32", b"abc"), WeightChange(99, "int8", b"")])
def test_a_change_that_does_not_fit_is_refused(change):
    with pytest.raises(ValueError, match="wrong size"):
        apply_change(change, torch.zeros(10))


def test_no_page_of_older_weights_serves_a_later_prompt():
    scheduler = Scheduler(SchedulerLimits(num_blocks=64, batch_tokens=40, max_running=8))

    def add(number):
        scheduler.add(sequence := Sequence(Request(number, list(range(100)), SamplingParams(5)), 0))
        return sequence

    def run(passes):
        for _ in range(passes):
            for piece in scheduler.schedule(0):
                scheduler.commit(piece, [1] * bool(piece.num_logits), 0)

    add(0)
    run(1)
    scheduler.reset_prefix_cache()
    run(2)
    second, third = add(1), add(2)
    run(5)
    assert (second.num_cached_tokens, third.num_cached_tokens) == (0, 96)


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("She pays 3 + 4 = $1,250.50.", Fraction(2501, 2)),
        ("2+2=<<2+2=4>>4\n#### -18 apples, not 20", -18),
        ("So \\boxed{3/4} of 12.", Fraction(3, 4)),
        ("\\boxed{-\\dfrac{1}{3}}", Fraction(-1, 3)),
        ("10-3", 3),
        ("1,2,3", 3),
        ("It is -$5", -5),
        ("about .5", Fraction(1, 2)),
        ("1e-05", Fraction(1, 10**5)),
        ("none", None),
        ("9" * 10**6, None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_final_number(text, number):
    assert final_answer(text) == number


@pytest.mark.parametrize("answer", ["1250,5", "1 250.5", "(3)", "3-", "#DIV/0!", "n/a"])
def test_a_rows_answer_is_never_misread(answer):
    reward = Reward("numeric", None)
    assert [reward.gold_answer({"answer": text}) for text in ("$1,250.5", "2+2 = 4.", "So 3 - 1 is 2.")] == [
        1250.5,
        4,
        2,
    ]
    with pytest.raises(UserError, match="--reward numeric"):
        reward.gold_answer({"answer": answer})


@given(st.text(), st.decimals(allow_nan=False, allow_infinity=False, places=3, min_value=-(10**9), max_value=10**9))
def test_any_text_may_come_before_a_final_answer(text, number):
    final_answer(text)
    assert final_answer(f"{text} So it is #### {number:,}.") == Fraction(number)
    assert final_text(f"{text} #### two \n words ") == "two words"


@pytest.mark.parametrize("most", [1, 2])
def test_a_turn_has_as_many_calls_as_the_template_takes_and_results_stay_text(most, tmp_path):
    model_info = ModelInfo(EngineConfig(), save_model(tmp_path))
    model_info.tokenizer.chat_template = (
        "{{ tools | tojson }}{% for m in messages %}<|start|>{{ m.role }} {{ m.content }}"
        f"{{% if m.tool_calls | length > {most} %}}{{{{ raise_exception('too many') }}}}{{% endif %}}"
        "{% for c in m.tool_calls %}<call>{{ c.function | tojson }}</call>{% endfor %}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant {% endif %}"
    )
    tool_format = ToolFormat(
        model_info, SimpleNamespace(names={"f"}, schemas=[{"type": "function", "function": {"name": "f"}}])
    )
    ids = tool_format.result_ids(
        [{"function": {"name": "f"}}] * tool_format.max_calls, ["<|end|>"] * tool_format.max_calls
    )
    assert model_info.decode(ids, True) == "<|start|>tool <|end|><|end|>" * most + "<|start|>assistant "
    assert ids.count(model_info.tokenizer.eos_token_id) == most


def test_a_result_has_the_tokens_that_a_served_chat_would_give_it(tmp_path):
    model_info = ModelInfo(EngineConfig(), save_model(tmp_path, vocab_size=300))
    model_info.tokenizer.add_tokens(["</result>"])
    model_info.tokenizer.chat_template = (
        "{{ tools | tojson }}{% for m in messages %}<|start|>{{ m.role }} "
        "{{ m.name ~ (m.content | tojson) ~ '</result>' if m.role == 'tool' else m.content }}"
        "{% for c in m.tool_calls %}<call>{{ c.function | tojson }}</call>{% endfor %}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant {% endif %}"
    )
    schemas = [{"type": "function", "function": {"name": name}} for name in ("add", "search")]
    tool_format = ToolFormat(model_info, SimpleNamespace(names={"add", "search"}, schemas=schemas))
    calls = [{"id": "a", "type": "function", "function": {"name": "search", "arguments": {}}}]
    result = 'A "quote"\nprobe_call0 </result>'
    turns = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "content": result, "name": "search", "tool_call_id": "a"},
    ]
    served = model_info.chat_ids(Chat(turns, schemas))
    ends = [index for index, token in enumerate(served) if token == model_info.tokenizer.eos_token_id]
    assert tool_format.result_ids(calls, [result]) == served[ends[1] + 1 :]
    assert model_info.decode(tool_format.result_ids(calls, ["z" * 600])).count("z") == 512


def test_the_calculator_does_arithmetic_and_nothing_else():
    calculate = runpy.run_path(str(Path(__file__).parents[2] / "examples/rl/calculator.py"))["calculate"]
    assert [calculate(text) for text in (" 6*7", "-(1+2)/4", "2**10")] == ["42", "-0.75", "1024"]
    for text in ("abs(1)", "'a'*9", "9**9**9**9", "1/0"):
        with pytest.raises((ValueError, ArithmeticError)):
            calculate(text)
