"""Rollouts of a model whose reasoning and call markers are special tokens."""

import pytest
from replies import reciting_start, save_model_with
from rollouts import write_rows

from atoll.serving.runner.base import PagedRunner


@pytest.fixture
def roll_out(rl, trained_on, tmp_path, monkeypatch):
    """The group of each script, which the model recites after an open `<think>`."""
    monkeypatch.setattr(PagedRunner, "start", reciting_start())

    def roll_out(*scripts, **options):
        data = write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"[[{each}]]", "answer": "42"} for each in scripts])
        model = save_model_with(tmp_path / "model", "xml")
        rl(model=model, data=data, steps=1, batch=len(scripts), group_size=2, max_tokens=250, **options)
        return sorted(trained_on[0], key=lambda group: group.row)

    return roll_out


def test_a_reward_sees_special_tokens_and_a_drafted_call_is_not_run(roll_out, tmp_path):
    (tmp_path / "reward.py").write_text("def score(completion, row):\n    return completion.count('No.</think>')\n")
    (tmp_path / "tools.py").write_text("def double(x: int):\n    return 2 * x\n")
    draft, real = (f"<call>\n<fn=double>\n<arg=x>\n{x}\n</arg>\n</fn>\n</call>" for x in (1, 21))
    (group,) = roll_out(
        f"{draft} No.</think>{real}", reward=f"{tmp_path}/reward.py:score", tools=tmp_path / "tools.py", max_turns=2
    )
    assert group.rewards == [1, 1]
    assert [turn["content"] for turn in group.rollouts[0].turns if turn["role"] == "tool"] == ["42"]


def test_a_built_in_reward_compares_only_the_content(roll_out):
    right, wrong = roll_out("It is not 41.</think>\n\n42", "#### 42", reward="exact")
    assert (right.rewards, wrong.rewards) == ([1, 1], [0, 0])
