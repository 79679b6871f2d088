"""`--metric` during a run: the islands split the prompts, generate greedily, and share the scoring."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from msgspec import Struct

from atoll.core.errors import ProtocolError
from atoll.core.seeds import derive
from atoll.data.order import split_by_cost
from atoll.net.collectives.link import Link, SoloLink
from atoll.net.collectives.objects import all_gather_objects
from atoll.scoring.metrics import Metric, MetricFailed, open_metrics
from atoll.scoring.prompts import EvalPrompt
from atoll.scoring.responses import Response
from atoll.scoring.scores import Statistics, scored_completions
from atoll.scoring.stored import Completion
from atoll.training.executors.base import Executor, ParamStore
from atoll.training.job import Job
from atoll.training.learner import Learner
from atoll.training.roles import Roles
from atoll.training.telemetry.logger import LogLine, RunLogger


class CompletionGenerator(Protocol):
    def generate(
        self, executor: Executor, params: ParamStore, prompts: Sequence[EvalPrompt], on_pass: Callable[[int], None]
    ) -> list[Response]:
        """`on_pass` is told after each forward pass how many completions have ended. It may raise."""


MakeGenerator = Callable[[Job, torch.device], CompletionGenerator]


@dataclass(frozen=True)
class MetricResult:
    """Of one set of weights. All islands get the same, but at a federated site the completions are this island's."""

    values: dict[str, float | None]
    prompt_set: str
    num_prompts: int
    cut_share: float
    completions: list[Completion]

    @property
    def log_fields(self) -> LogLine:
        return {
            "eval_metrics": self.values,
            "metric_set": self.prompt_set,
            "metric_prompts": self.num_prompts,
            "metric_cut": self.cut_share,
        }


class _Generated(Struct):
    """An island's share of the completions."""

    responses: list[Response]
    can_score: list[bool]
    """For each metric. Only the machine that was given a user's function has it."""


class MetricEvaluator:
    def __init__(self, job: Job, device: torch.device, make_generator: MakeGenerator, logger: RunLogger) -> None:
        config = job.config
        self._logger = logger
        self._is_federated = job.is_federated
        self._metrics = open_metrics(config.metric or ())
        self._prompts = job.eval_prompts.prompts
        if job.is_federated:
            self._prompts = self._prompts[job.index :: config.islands]
        self._generator = make_generator(job, device)
        samples = [] if job.is_federated else [(prompt.ids, prompt.references) for prompt in self._prompts]
        self._prompt_set = f"{derive(str(samples), config.metric_tokens or 0) % 16**8:08x}"
        """Results compare only with those of the same prompts, references and limit."""

    def evaluate(self, learner: Learner, roles: Roles, step: int, heartbeat: Callable[[], None]) -> list[MetricResult]:
        """All islands call it together. There is a result for each run of a sweep."""
        executor = learner.executor
        executor.gather_weights(roles.generating_ranks, heartbeat)
        all_params = [executor.whole_params(params) for params in learner.optimizer.evaluated_params()]
        if step == 0:  # The runs begin with the same weights.
            return [self._evaluate(executor, all_params[0], roles, step, heartbeat)] * len(all_params)
        return [self._evaluate(executor, params, roles, step, heartbeat) for params in all_params]

    def _evaluate(
        self, executor: Executor, params: ParamStore, roles: Roles, step: int, heartbeat: Callable[[], None]
    ) -> MetricResult:
        link = roles.link
        # A federated site's texts stay there. It shares only the sums of its statistics.
        text_link: Link = SoloLink() if self._is_federated else link
        ranks = [0] if self._is_federated else roles.generating_ranks
        costs = [len(prompt.ids) + prompt.response_tokens for prompt in self._prompts]
        by_rank = dict(zip(ranks, split_by_cost(list(range(len(self._prompts))), costs, len(ranks)), strict=True))
        shares = [by_rank.get(rank, []) for rank in range(text_link.size)]
        own_responses = self._generate(executor, params, shares[text_link.rank], heartbeat)
        own = _Generated(own_responses, [metric.can_score for metric in self._metrics])
        parts = all_gather_objects(text_link, own, _Generated)
        by_index: dict[int, Response] = {}
        for share, part in zip(shares, parts, strict=True):
            _require(len(part.responses) == len(share) and len(part.can_score) == len(self._metrics))
            by_index.update(zip(share, part.responses, strict=True))
        responses = [by_index[index] for index in range(len(self._prompts))]

        statistics = {}
        for position, metric in enumerate(self._metrics):
            scorers = [rank for rank, part in enumerate(parts) if part.can_score[position]]
            found = self._score(metric, responses, text_link, scorers, step, heartbeat)
            if found is not None:
                statistics[metric.name] = found
        sum_link: Link = link if self._is_federated else SoloLink()
        num_cut, count = _summed(sum_link, [sum(response.is_cut for response in responses), len(responses)])
        values = {metric.name: _value(metric, statistics, sum_link) for metric in self._metrics}
        completions = scored_completions(self._prompts, responses, self._metrics, statistics)
        return MetricResult(values, self._prompt_set, int(count), float(num_cut / max(count, 1)), completions)

    def _generate(
        self, executor: Executor, params: ParamStore, indices: Sequence[int], heartbeat: Callable[[], None]
    ) -> list[Response]:
        if not indices:
            return []
        display = self._logger.display

        def on_pass(num_done: int) -> None:
            heartbeat()
            display.show("completion", num_done, len(indices), "")

        heartbeat()
        display.close()
        try:
            return self._generator.generate(executor, params, [self._prompts[index] for index in indices], on_pass)
        finally:
            display.close()

    def _score(
        self,
        metric: Metric,
        responses: Sequence[Response],
        link: Link,
        scorers: Sequence[int],
        step: int,
        heartbeat: Callable[[], None],
    ) -> np.ndarray | None:
        """The statistics of all prompts, which the `scorers` take in turn. None if there is none, or one fails."""
        if not scorers:
            self._logger.event("warning", f"No island in the run has the function of --metric {metric.name}.")
            return None
        own: list[list[float]] | None = None
        if link.rank in scorers:
            indices = range(scorers.index(link.rank), len(responses), len(scorers))
            own = self._own_statistics(metric, responses, indices, step, heartbeat)
        parts = all_gather_objects(link, own, list[list[float]] | None)
        statistics = np.zeros((len(responses), metric.num_statistics))
        for position, rank in enumerate(scorers):
            rows = parts[rank]
            if rows is None:
                return None
            share = statistics[position :: len(scorers)]
            _require(len(rows) == len(share) and all(len(row) == metric.num_statistics for row in rows))
            share[:] = np.reshape(rows, share.shape)
        return statistics

    def _own_statistics(
        self, metric: Metric, responses: Sequence[Response], indices: range, step: int, heartbeat: Callable[[], None]
    ) -> list[list[float]] | None:
        rows = []
        for index in indices:
            heartbeat()
            try:
                rows.append(metric.statistics(responses[index].text, self._prompts[index]))
            except MetricFailed as error:
                if step == 0:
                    raise
                # Ending the run would lose the steps since its last checkpoint.
                self._logger.event("warning", f"{error} The metric has no value at step {step}.")
                return None
        return rows


def _value(metric: Metric, statistics: Statistics, link: Link) -> float | None:
    """Over the prompts of all that `link` connects."""
    own = statistics.get(metric.name, np.zeros((0, metric.num_statistics)))
    totals = _summed(link, [len(own), *own.sum(0)])
    return metric.value(totals[1:]) if totals[0] else None


def _summed(link: Link, values: Sequence[float]) -> np.ndarray:
    return torch.stack(link.all_gather(torch.tensor(values, dtype=torch.float64)).wait()).sum(0).numpy()


def _require(is_as_agreed: bool) -> None:
    if not is_as_agreed:
        raise ProtocolError("An island has evaluated other prompts or metrics than this one.")
