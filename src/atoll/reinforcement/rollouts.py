"""A prompt's answers, as they pass from generation to training."""

import statistics
from dataclasses import dataclass, field
from typing import Any

from atoll.reinforcement.prompts import RlPrompt


@dataclass
class Rollout:
    """The ids are those that were drawn. They are never rebuilt from text."""

    ids: list[int] = field(default_factory=list)
    is_own: list[bool] = field(default_factory=list)
    """For each id, whether the model wrote it. The others are what tools returned."""
    sampled_logprobs: list[float] = field(default_factory=list)
    """For each that it wrote."""
    turns: list[dict[str, Any]] = field(default_factory=list)
    content: str = ""
    """The last turn, without its reasoning and calls."""
    version: int = 0
    """Of the weights that began it."""
    is_cut: bool = False
    has_tool_failed: bool = False

    def add(self, turn: dict[str, Any], ids: list[int], sampled_logprobs: list[float]) -> None:
        self.turns.append(turn)
        self.ids += ids
        self.is_own += [True] * len(ids)
        self.sampled_logprobs += sampled_logprobs

    def observe(self, results: list[str], ids: list[int]) -> None:
        self.turns += [{"role": "tool", "content": result} for result in results]
        self.ids += ids
        self.is_own += [False] * len(ids)

    @property
    def completion(self) -> str:
        """The model's last turn."""
        return self.turns[-1]["content"]


@dataclass
class RolloutGroup:
    row: int
    question: RlPrompt
    worker: str = ""
    answers: list[Rollout] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    """Empty if there is a `failure`."""
    failure: str = ""

    @property
    def advantages(self) -> list[float]:
        mean = statistics.mean(self.rewards)
        spread = statistics.stdev(self.rewards)
        return [(reward - mean) / (spread + 1e-6) for reward in self.rewards]
