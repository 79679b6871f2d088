"""What a step's groups leave behind: their lines in `samples.jsonl`, and the step's reward metrics."""

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, Self

import msgspec

from atoll.reinforcement.rollouts import Rollout, RolloutGroup
from atoll.training.telemetry.logger import encode_line, parse_lines, read_lines

_PROMPT_CHARS = 1000


class GroupRecord(msgspec.Struct):
    """All that the logs need of a group. Trainers send these to each other, and never the tokens."""

    row: int
    line: str
    """Its line of `samples.jsonl`."""
    rewards: list[float]
    reward_parts: dict[str, list[float | None]]
    failure: str
    loss_token_counts: list[int]
    num_tokens: int
    """With the prompt counted once."""
    num_truncated: int
    staleness: int
    num_tool_calls: int
    num_failed_tools: int

    @classmethod
    def of(cls, step: int, group: RolloutGroup) -> Self:
        rollouts = group.rollouts
        return cls(
            row=group.row,
            line=encode_line(_line(step, group)),
            rewards=group.rewards,
            reward_parts=group.reward_parts,
            failure=group.failure.encode(errors="backslashreplace").decode(),  # MessagePack takes no lone surrogates.
            loss_token_counts=[len(rollout.sampled_logprobs) for rollout in rollouts],
            num_tokens=len(group.prompt.ids) + sum(len(rollout.ids) for rollout in rollouts),
            num_truncated=sum(rollout.is_truncated for rollout in rollouts),
            staleness=max((step - 1 - rollout.version for rollout in rollouts), default=0),
            num_tool_calls=sum(len(turn.get("tool_calls", ())) for rollout in rollouts for turn in rollout.turns),
            num_failed_tools=sum(rollout.has_tool_failed for rollout in rollouts),
        )


def reward_metrics(records: Sequence[GroupRecord]) -> dict[str, Any]:
    scored = [record for record in records if record.rewards]
    lengths = [count for record in scored for count in record.loss_token_counts]
    metrics = {
        "reward": _mean([reward for record in scored for reward in record.rewards]),
        "samples": len(lengths),
        "answer_tokens": _mean(lengths),
        "cut": sum(record.num_truncated for record in scored) / len(lengths) if lengths else math.nan,
        "staleness": max((record.staleness for record in scored), default=0),
        "tied_groups": sum(len(set(record.rewards)) == 1 for record in scored),
        "failed_groups": len(records) - len(scored),
        "tokens": sum(record.num_tokens for record in scored),
    }
    for name in scored[0].reward_parts if scored else ():
        values = [value for record in scored for value in record.reward_parts[name] if value is not None]
        if values:
            metrics[f"rewards/{name}"] = fmean(values)
    num_tool_calls = sum(record.num_tool_calls for record in scored)
    if num_tool_calls:
        metrics["tool_calls"] = num_tool_calls
        metrics["failed_tools"] = sum(record.num_failed_tools for record in scored)
    return metrics


class SampleLog:
    """One trainer's `samples.jsonl`. Every trainer logs whole steps, so each can fill the gaps of another."""

    def __init__(self, path: Path, other_paths: Sequence[Path], step: int) -> None:
        """The trainer resumes after `step`. `other_paths` are the other trainers' logs."""
        self._path = path
        self._other_paths = other_paths
        self._last_step = self._rewind(step)

    def append(self, step: int, records: Sequence[GroupRecord]) -> None:
        if step <= self._last_step:
            self._last_step = self._rewind(step - 1)
        self.fill_to(step - 1)
        self._write([record.line for record in records])
        self._last_step = step

    def fill_to(self, step: int) -> None:
        """Copy the steps up to this one that the trainer has missed from the other trainers' logs."""
        missed = range(self._last_step + 1, step + 1)
        if not missed:
            return
        copies = [_lines_by_step(path, missed) for path in self._other_paths]
        for missed_step in missed:
            # A trainer may have been killed while it wrote a step.
            self._write(max((copy[missed_step] for copy in copies), key=len, default=[]))
        self._last_step = step

    def _write(self, lines: Sequence[str]) -> None:
        if lines:
            with self._path.open("a", encoding="utf-8", newline="\n") as file:
                file.writelines(lines)

    def _rewind(self, step: int) -> int:
        """Drop later steps, and a line that a kill has cut short. It returns the last step that is left."""
        size = 0
        last_step = 0
        with self._path.open("ab+") as file:
            file.seek(0)
            for text in file:
                line_step = next((line["step"] for line in parse_lines([text], self._path)), last_step)
                if line_step > step or not text.endswith(b"\n"):
                    break
                size += len(text)
                last_step = line_step
        os.truncate(self._path, size)
        return last_step


def _lines_by_step(path: Path, steps: range) -> defaultdict[int, list[str]]:
    found = defaultdict(list)
    for line in read_lines(path):
        if line["step"] in steps:
            found[line["step"]].append(encode_line(line))
    return found


def _mean(values: Sequence[float]) -> float:
    return fmean(values) if values else math.nan


def _line(step: int, group: RolloutGroup) -> dict[str, Any]:
    line = {
        "step": step,
        "row": group.row,
        "island": group.worker,
        "version": min((rollout.version for rollout in group.rollouts), default=None),
        "prompt": group.prompt.text[-_PROMPT_CHARS:],
        "answers": [_transcript(rollout) for rollout in group.rollouts],
        "rewards": group.rewards,
    }
    if group.reward_parts:
        line["reward_parts"] = group.reward_parts
    if group.failure:
        line["failure"] = group.failure
    return line


def _transcript(rollout: Rollout) -> str:
    return "\n".join(
        f"[tool] {turn['content']}" if turn["role"] == "tool" else turn["content"] for turn in rollout.turns
    )
