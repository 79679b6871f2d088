"""Rollouts and their groups, as they pass from generation to training."""

import statistics
from dataclasses import dataclass, field
from typing import Any

from atoll.reinforcement.prompts import RlPrompt

_STD_EPSILON = 1e-6


@dataclass
class Rollout:
    """All that follows one prompt: the model's turns, and the results of the tools that it called."""

    ids: list[int] = field(default_factory=list)
    """The tokens as they were sampled. They are never rebuilt from text."""
    loss_mask: list[bool] = field(default_factory=list)
    """For each token, whether the model generated it. The others are tool results."""
    sampled_logprobs: list[float] = field(default_factory=list)
    """For each generated token."""
    turns: list[dict[str, Any]] = field(default_factory=list)
    content: str = ""
    """The last turn, without its reasoning and tool calls."""
    version: int = 0
    """Of the weights that began it."""
    is_truncated: bool = False
    has_tool_failed: bool = False

    def add_model_turn(self, text: str, ids: list[int], sampled_logprobs: list[float]) -> None:
        self.turns.append({"role": "assistant", "content": text})
        self.ids += ids
        self.loss_mask += [True] * len(ids)
        self.sampled_logprobs += sampled_logprobs

    def add_tool_results(self, results: list[str], ids: list[int]) -> None:
        self.turns += [{"role": "tool", "content": result} for result in results]
        self.ids += ids
        self.loss_mask += [False] * len(ids)

    @property
    def completion(self) -> str:
        """The model's last turn."""
        return self.turns[-1]["content"]


@dataclass
class RolloutGroup:
    """The rollouts of one prompt, whose rewards are compared with each other."""

    row: int
    prompt: RlPrompt
    worker: str = ""
    rollouts: list[Rollout] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    """Empty if there is a `failure`."""
    reward_parts: dict[str, list[float | None]] = field(default_factory=dict)
    """With several rewards, the unweighted values of each."""
    failure: str = ""

    def advantages(self, divides_by_std: bool) -> list[float]:
        mean = statistics.mean(self.rewards)
        scale = 1.0
        if divides_by_std and len(self.rewards) > 1:
            scale = statistics.stdev(self.rewards) + _STD_EPSILON
        return [(reward - mean) / scale for reward in self.rewards]
