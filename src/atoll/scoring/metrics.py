"""The metrics of `--metric`. Each is a function of statistics that add up over prompts, so islands can share it."""

import asyncio
import copy
import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from functools import cache
from typing import Any

import numpy as np

from atoll.config.metrics import BUILT_IN_METRICS, is_remote, metric_name
from atoll.core.errors import UserError
from atoll.core.user_functions import describe_call_failure, load_function
from atoll.scoring.final_answers import FinalAnswer, as_latex, final_answer, final_text, gold_answer
from atoll.scoring.prompts import EvalPrompt
from atoll.scoring.same_math import MathChecker
from atoll.scoring.stored import Completion

_MAX_SCORE = 1e30
_ANSWER_TOKENS = 64
_WORKED_ANSWER_TOKENS = 512
"""A model works a problem out before it gives the number, however short the reference is."""


class MetricFailed(UserError):
    """A user's function has raised, or has returned no number."""


class Metric(ABC):
    """By default, its value is the mean of the prompts' scores. Higher is better."""

    num_statistics = 2
    min_tokens = _ANSWER_TOKENS
    """The least that the default limit on a completion's tokens may be."""
    can_score = True

    def __init__(self, name: str) -> None:
        self.name = name

    def check(self, prompt: EvalPrompt) -> None:  # noqa: B027
        """It raises `UserError` if no completion of this prompt could be scored."""

    @abstractmethod
    def statistics(self, completion: str, prompt: EvalPrompt) -> list[float]: ...

    def stored_statistics(self, stored: Completion) -> list[float] | None:
        """The same, for a completion that has been scored before. It runs no code of the user's."""
        score = stored.scores.get(self.name)
        return None if score is None else [score, 1.0]

    def value(self, summed: np.ndarray) -> float:
        """From the sum of some prompts' statistics."""
        total, count = summed
        return float(total / count)

    def is_pass_or_fail(self, statistics: np.ndarray) -> bool:
        """Whether the value is a mean of scores that are all 0 or 1. `statistics` has a row for each prompt."""
        return bool(np.isin(statistics[:, 0], (0, 1)).all())


class _Exact(Metric):
    def statistics(self, completion: str, prompt: EvalPrompt) -> list[float]:
        return [float(final_text(completion) in map(final_text, prompt.references)), 1.0]


class _Numeric(Metric):
    min_tokens = _WORKED_ANSWER_TOKENS

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._math = MathChecker()

    def check(self, prompt: EvalPrompt) -> None:
        self._gold_answers(prompt)

    def statistics(self, completion: str, prompt: EvalPrompt) -> list[float]:
        return [float(any(self._is_right(completion, gold) for gold in self._gold_answers(prompt))), 1.0]

    def _gold_answers(self, prompt: EvalPrompt) -> list[FinalAnswer]:
        return [gold_answer(reference, "--metric") for reference in prompt.references]

    def _is_right(self, completion: str, gold: FinalAnswer) -> bool:
        found = final_answer(completion, is_expression_wanted=isinstance(gold, str))
        if found is None or found == gold or (isinstance(found, Fraction) and isinstance(gold, Fraction)):
            return found == gold
        return self._math.are_equal(as_latex(gold), as_latex(found))


class _Chrf(Metric):
    """sacrebleu's corpus-level chrF2. Its public functions hide the statistics, which its own bootstrap uses too."""

    def __init__(self, name: str) -> None:
        from sacrebleu.metrics import CHRF

        super().__init__(name)
        self._chrf = CHRF()
        self.num_statistics = 3 * self._chrf.order

    def statistics(self, completion: str, prompt: EvalPrompt) -> list[float]:
        return self._count_ngrams(completion, prompt.references)

    def stored_statistics(self, stored: Completion) -> list[float] | None:
        return self._count_ngrams(stored.completion, stored.references) if stored.references else None

    def value(self, summed: np.ndarray) -> float:
        return float(self._chrf._compute_score_from_stats(summed.tolist()).score)

    def is_pass_or_fail(self, statistics: np.ndarray) -> bool:
        return False

    def _count_ngrams(self, completion: str, references: Sequence[str]) -> list[float]:
        (counts,) = self._chrf._extract_corpus_statistics([completion], [[reference] for reference in references])
        return list(map(float, counts))


class _RemoteFunction(Metric):
    """A user's function that is known here only by its name."""

    can_score = False

    def statistics(self, completion: str, prompt: EvalPrompt) -> list[float]:
        raise NotImplementedError


class _UserFunction(Metric):
    """A prompt with several rows gets its best score, as it does under the other metrics."""

    def __init__(self, spec: str) -> None:
        super().__init__(metric_name(spec))
        self._function = load_function(spec, "--metric", "completion", "row")

    def statistics(self, completion: str, prompt: EvalPrompt) -> list[float]:
        return [max(self._score(completion, row) for row in prompt.rows), 1.0]

    def _score(self, completion: str, row: dict[str, Any]) -> float:
        try:
            result = self._function(completion, copy.deepcopy(row))
            if inspect.iscoroutine(result):
                result = _await(result)
            score = float(result) if hasattr(result, "__float__") else math.nan
        except (Exception, SystemExit) as error:
            raise MetricFailed(f"--metric {self.name} {describe_call_failure(error)}.") from None
        if not abs(score) <= _MAX_SCORE:
            raise MetricFailed(f"--metric {self.name} returned {repr(result)[:80]}, where a finite number is needed.")
        return score


@cache
def _event_loop() -> tuple[ThreadPoolExecutor, asyncio.Runner]:
    """One for all calls, since a client's connections belong to the loop that opened them.

    It has a thread of its own, because a notebook's main thread already runs a loop.
    """
    return ThreadPoolExecutor(1, "metric"), asyncio.Runner()


def _await(coroutine: Coroutine[Any, Any, Any]) -> Any:
    thread, runner = _event_loop()
    return thread.submit(runner.run, coroutine).result()


_BUILT_IN: dict[str, type[Metric]] = dict(zip(BUILT_IN_METRICS, (_Exact, _Numeric, _Chrf), strict=True))


def open_metrics(specs: Sequence[str]) -> list[Metric]:
    """It runs the files that they name. So a value that is not from this machine's user needs `without_code`."""
    return list(map(_open_metric, specs))


def open_own_metrics(specs: Sequence[str]) -> list[Metric]:
    """For a command that has no other machine to score for it. A joiner's `config.toml` has only functions' names."""
    for spec in filter(is_remote, specs):
        name = metric_name(spec)
        raise UserError(f"The metric {name} is on another machine. Give --metric FILE.py:{name}.")
    return open_metrics(specs)


def _open_metric(spec: str) -> Metric:
    if spec in _BUILT_IN:
        return _BUILT_IN[spec](spec)
    return _RemoteFunction(metric_name(spec)) if is_remote(spec) else _UserFunction(spec)


def check_prompts(metrics: Sequence[Metric], prompts: Sequence[EvalPrompt]) -> None:
    for metric in metrics:
        for prompt in prompts:
            metric.check(prompt)


def default_max_tokens(metrics: Sequence[Metric], prompts: Sequence[EvalPrompt]) -> int:
    longest = max((prompt.response_tokens for prompt in prompts), default=0)
    return max(2 * longest, *(metric.min_tokens for metric in metrics))
