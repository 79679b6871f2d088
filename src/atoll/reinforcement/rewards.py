"""A rollout's reward: a weighted sum of users' functions, and of comparisons with the row's gold answer."""

import copy
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

from atoll.core.errors import UserError
from atoll.core.user_functions import function_name, names_function, parse_function
from atoll.core.values import as_text, is_blank
from atoll.reinforcement.functions import CallFailed, FunctionPool, gather_all
from atoll.reinforcement.prompts import DataRow, RlPrompt
from atoll.reinforcement.rollouts import Rollout, RolloutGroup
from atoll.scoring.final_answers import FinalAnswer, as_latex, final_answer, final_text, gold_answer
from atoll.scoring.same_math import MATH_TIMEOUT_S

_ANSWER_COLUMNS = ("answer", "solution", "target", "output", "response", "completion")
_BUILT_IN = ("exact", "numeric")

TrainerState = dict[str, Any]
"""The fields of the `trainer_state` that a function in TRL's signature gets."""


class Reward:
    def __init__(self, spec: str, functions: FunctionPool) -> None:
        """`spec` is one value of `--reward`."""
        self._spec = spec
        self._functions = functions
        self._required_columns: list[str] | None = None
        """It is None unless the function has TRL's signature."""
        self._columns: list[str] = []
        if self.is_built_in:
            return
        if not names_function(spec):
            raise UserError(f"--reward {spec} must be FILE.py:FUNCTION, {' or '.join(_BUILT_IN)}.")
        self._path, self._name = parse_function(spec, "--reward")
        self._required_columns = functions.load("check_reward", self._path, self._name)

    @property
    def is_built_in(self) -> bool:
        return self._spec in _BUILT_IN

    def gold_answer(self, row: DataRow) -> FinalAnswer | None:
        """What a built-in reward compares with. It raises `UserError` if the row has no answer of that kind."""
        if not self.is_built_in:
            return None
        column = next((name for name in _ANSWER_COLUMNS if name in row), None)
        if not column or is_blank(row[column]):
            raise UserError(f"--reward {self._spec} needs text in `answer`. Name yours with --columns answer=YOURS.")
        text = as_text(row[column], repr(column))
        return gold_answer(text) if self._spec == "numeric" else final_text(text)

    def use_columns(self, columns: Sequence[str]) -> None:
        """A function in TRL's signature gets each of these, as None where a row lacks it."""
        self._columns = list(columns)
        missing = [name for name in self._required_columns or () if name not in columns]
        if missing:
            raise UserError(
                f"--reward {self._spec} takes a column `{missing[0]}`, as functions in TRL's signature do, but the "
                f"columns are {', '.join(columns)[:200]}. Name yours with --columns {missing[0]}=YOURS."
            )

    async def score_group(self, group: RolloutGroup, has_tools: bool, state: TrainerState) -> Sequence[float | None]:
        """One value for each rollout, or None where the reward does not apply. It raises `CallFailed`."""
        if self._required_columns is not None:
            lists = _trl_lists(group, self._columns, has_tools)
            return await self._functions.call("group_rewards", self._path, self._name, lists, state)

        async def score(rollout: Rollout) -> float:
            row = group.prompt.row | {"turns": rollout.turns} if has_tools else group.prompt.row
            return await self.score(rollout.content if self.is_built_in else rollout.completion, row)

        # One is scored first, so that a reward which hangs on this row holds one process and not all.
        first, *rest = group.rollouts
        first_reward = await score(first)
        return [first_reward, *await gather_all(map(score, rest))]

    async def score(self, completion: str, row: DataRow) -> float:
        """It raises `CallFailed`."""
        gold = self.gold_answer(row)
        if gold is None:
            return await self._functions.call("reward", self._path, self._name, completion, row)
        if self._spec == "exact":
            return float(final_text(completion) == gold)
        return float(await self._is_numerically_right(completion, gold))

    async def _is_numerically_right(self, completion: str, gold: FinalAnswer) -> bool:
        found = final_answer(completion, is_expression_wanted=isinstance(gold, str))
        if found is None or found == gold or (isinstance(found, Fraction) and isinstance(gold, Fraction)):
            return found == gold
        # math-verify times out by a signal, so it needs a main thread, and sympy can take without bound.
        return await self._functions.call("same_math", as_latex(gold), as_latex(found), timeout_s=MATH_TIMEOUT_S)


class WeightedRewards:
    """All values of `--reward`, by the names under which they are logged."""

    def __init__(self, specs: Sequence[str], weights: Sequence[float], functions: FunctionPool) -> None:
        self._rewards = {name: Reward(spec, functions) for name, spec in zip(_names_of(specs), specs, strict=True)}
        self._weights = weights

    def check_row(self, row: DataRow) -> None:
        for reward in self._rewards.values():
            reward.gold_answer(row)

    def use_columns_of(self, prompts: Sequence[RlPrompt]) -> None:
        columns = list(dict.fromkeys(column for prompt in prompts for column in prompt.row))
        for reward in self._rewards.values():
            reward.use_columns(columns)

    async def score(self, group: RolloutGroup, has_tools: bool, state: TrainerState) -> None:
        """Give the group its rewards, or else its failure. A rollout to which no reward applies leaves the group."""
        try:
            by_reward = await gather_all(self._score_one(name, group, has_tools, state) for name in self._rewards)
        except CallFailed as error:
            group.failure = str(error)
            return
        by_rollout = list(zip(*by_reward, strict=True))
        kept = [index for index, values in enumerate(by_rollout) if any(value is not None for value in values)]
        if not kept:
            group.failure = "Every reward returned None."
            return
        group.rollouts = [group.rollouts[index] for index in kept]
        group.rewards = [self._total(by_rollout[index]) for index in kept]
        if len(self._rewards) > 1:
            for name, values in zip(self._rewards, by_reward, strict=True):
                group.reward_parts[name] = [values[index] for index in kept]

    async def _score_one(
        self, name: str, group: RolloutGroup, has_tools: bool, state: TrainerState
    ) -> Sequence[float | None]:
        try:
            return await self._rewards[name].score_group(group, has_tools, state)
        except CallFailed as error:
            subject = f"The reward {name}" if len(self._rewards) > 1 else "The reward"
            raise CallFailed(f"{subject} {error}.") from None

    def _total(self, values: Sequence[float | None]) -> float:
        return sum(weight * value for weight, value in zip(self._weights, values, strict=True) if value is not None)


def _names_of(specs: Sequence[str]) -> list[str]:
    """Functions of one name are told apart by their files, or else by their positions."""
    for names in ([function_name(spec) for spec in specs], [Path(spec).name for spec in specs]):
        if len(set(names)) == len(names):
            return names
    return [f"{function_name(spec)}_{number}" for number, spec in enumerate(specs, start=1)]


def _trl_lists(group: RolloutGroup, columns: Sequence[str], has_tools: bool) -> dict[str, list[Any]]:
    """TRL's keyword arguments, with one item for each rollout. A prompt of messages has completions of messages."""
    prompt = group.prompt
    rollouts = group.rollouts
    lists = {column: [prompt.row.get(column)] * len(rollouts) for column in columns}
    given = prompt.as_given
    if has_tools and isinstance(given, str):
        given = [{"role": "user", "content": given}]
    lists["prompts"] = [copy.copy(given) for _ in rollouts]
    lists["completions"] = [rollout.completion if isinstance(given, str) else rollout.turns for rollout in rollouts]
    lists["completion_ids"] = [rollout.ids for rollout in rollouts]
    return lists
