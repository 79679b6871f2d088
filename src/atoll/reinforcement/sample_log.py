"""What a step's groups leave behind: their lines in `samples.jsonl`, and figures for the metrics."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from atoll.reinforcement.rollouts import Rollout, RolloutGroup
from atoll.training.telemetry.logger import as_line, whole_lines

_PROMPT_CHARS = 1000


def rewind(path: Path, step: int) -> None:
    """Forget what came after `step`, which will be written again, and a line that a kill has cut short."""
    size = 0
    with path.open("ab+") as file:
        file.seek(0)
        for text in file:
            if not text.endswith(b"\n") or any(line["step"] > step for line in whole_lines([text], path)):
                break
            size += len(text)
    os.truncate(path, size)


def append(path: Path, step: int, groups: Sequence[RolloutGroup]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.writelines(as_line(_line(step, group)) for group in groups)


def figures(step: int, groups: Sequence[RolloutGroup]) -> dict[str, Any]:
    scored = [group for group in groups if group.rewards]
    answers = [answer for group in scored for answer in group.answers]
    facts = {
        "reward": _mean([reward for group in scored for reward in group.rewards]),
        "samples": len(answers),
        "answer_tokens": _mean([len(answer.sampled_logprobs) for answer in answers]),
        "cut": _mean([answer.is_cut for answer in answers]),
        "staleness": max((step - 1 - answer.version for answer in answers), default=0),
        "tied_groups": sum(len(set(group.rewards)) == 1 for group in scored),
        "failed_groups": len(groups) - len(scored),
        "tokens": sum(len(group.question.ids) for group in scored) + sum(len(answer.ids) for answer in answers),
    }
    if calls := sum(len(turn.get("tool_calls", ())) for answer in answers for turn in answer.turns):
        facts |= {"tool_calls": calls, "failed_tools": sum(answer.has_tool_failed for answer in answers)}
    return facts


def _mean(values: Sequence[float]) -> float:
    return fmean(values) if values else math.nan


def _line(step: int, group: RolloutGroup) -> dict[str, Any]:
    line = {
        "step": step,
        "row": group.row,
        "island": group.worker,
        "version": min((answer.version for answer in group.answers), default=None),
        "prompt": group.question.text[-_PROMPT_CHARS:],
        "answers": list(map(_transcript, group.answers)),
        "rewards": group.rewards,
    }
    return line | {"failure": group.failure} if group.failure else line


def _transcript(answer: Rollout) -> str:
    return "\n".join(
        f"[tool] {turn['content']}" if turn["role"] == "tool" else turn["content"] for turn in answer.turns
    )
