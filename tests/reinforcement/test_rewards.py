"""Several rewards with weights, and reward functions in TRL's signature."""

import functools
import tomllib
from statistics import fmean

import pytest
from processes import events, lines
from rollouts import groups_of, write_rows

from atoll import UserError
from atoll.config.rl import RlConfig
from atoll.reinforcement.trl_rewards import has_trl_signature

FUNCTIONS = """
def length(completion, row):
    return len(completion)

def checked(prompts, completions, completion_ids, task, trainer_state, log_metric, **kwargs):
    log_metric("count", len(prompts))
    assert len(prompts) == len(completions) == len(completion_ids) == len(task) == len(kwargs["hint"]) == 4
    if task[0] == "chat":
        assert prompts[0] == [{"role": "user", "content": "Hi"}] and completions[0][0]["role"] == "assistant"
        assert kwargs["hint"] == [None] * 4
    else:
        assert prompts[0] == "Say" and isinstance(completions[0], str)
    return [ids[0] + 1000 * trainer_state.global_step for ids in completion_ids]

async def only_chats(completions, task):
    return [len(turns[0]["content"]) if kind == "chat" else None for turns, kind in zip(completions, task)]

def some(completions, task, **kwargs):
    return {"chat": [None, 1, float("nan"), 3], "text": [None] * 4, "short": [1], "deep": None}[task[0]] or [
        turns[0]["content"] for turns in completions
    ]

def absent(completions, label, **kwargs):
    return label
"""
ROWS = [
    {"prompt": [{"role": "user", "content": "Hi"}], "task": "chat"},
    {"prompt": "Say", "task": "text", "hint": "x"},
]


@pytest.fixture
def functions(tmp_path):
    (tmp_path / "rewards.py").write_text(FUNCTIONS)
    return tmp_path / "rewards.py"


@pytest.mark.parametrize(
    ("function", "is_trl"),
    [
        (lambda completion, row: 0, False),
        (lambda text, example, **kwargs: 0, False),
        (lambda completions, row: 0, False),
        (lambda *args, **kwargs: 0, False),
        (lambda completions, **kwargs: 0, True),
        (lambda prompts, completions: 0, True),
        (lambda completions, answer, **kwargs: 0, True),
        (lambda *, completion_ids, **kwargs: 0, True),
        (lambda **kwargs: 0, True),
        (functools.partial(lambda completions, scale, **kwargs: 0, scale=2), True),
    ],
)
def test_the_two_signatures_are_told_apart(function, is_trl):
    assert has_trl_signature(function) == is_trl


def test_rewards_are_weighted_added_and_logged(rl, functions, trained_on, tmp_path):
    names = ("length", "checked", "only_chats")
    options = {"reward": [f"{functions}:{name}" for name in names], "data": write_rows(tmp_path / "rows.jsonl", ROWS)}
    run = rl(**options, reward_weights=[1, 0.5, -2], steps=2, batch=2)
    for step, (groups, line) in enumerate(zip(trained_on, lines(run), strict=True)):
        parts = {name: [] for name in names}
        for group in groups:
            lengths = [len(rollout.completion) for rollout in group.rollouts]
            firsts = [rollout.ids[0] + 1000 * step for rollout in group.rollouts]
            factor = -1 if group.row == 0 else 1
            assert group.rewards == [factor * length + first / 2 for length, first in zip(lengths, firsts, strict=True)]
            parts["length"] += lengths
            parts["checked"] += firsts
            parts["only_chats"] += lengths if group.row == 0 else []
        assert {name: line[f"rewards/{name}"] for name in names} == {name: fmean(parts[name]) for name in names}
    assert groups_of(run)[1]["reward_parts"]["only_chats"] == [None] * 4
    assert tomllib.loads((run / "config.toml").read_text())["reward_weights"] == [1, 0.5, -2]
    with pytest.raises(UserError, match="--reward-weights is None"):
        rl(**options, steps=3, batch=2)


def test_what_gets_no_reward_is_left_out(rl, functions, tmp_path):
    rows = [*ROWS, {"prompt": "Say", "task": "short"}, {"prompt": "Say", "task": "deep"}]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    run = rl(reward=f"{functions}:some", data=data, steps=1, batch=4)
    assert [group["rewards"] for group in groups_of(run)] == [[1, 3], [], [], []]
    assert lines(run)[0]["samples"] == 2
    messages = {event["row"]: event["message"] for event in events(run, "unscored")}
    assert "Every reward returned None" in messages[1]
    assert "a list of 4 rewards" in messages[2]
    assert "completions are messages only if" in messages[3]
    with pytest.raises(UserError, match="takes a column `label`"):
        rl("other", reward=f"{functions}:absent", data=data)


def test_each_reward_needs_one_weight():
    with pytest.raises(UserError, match="--reward-weights has 1 numbers, but --reward has 2"):
        RlConfig(reward=("exact", "numeric"), reward_weights=(1.0,))
