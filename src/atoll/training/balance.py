"""A mixture's balancing loss in a step: whose tokens it counts, and what the log says of the experts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from atoll.models.routing import Routing, balancing_factor
from atoll.training.config import TrainConfig
from atoll.training.job import Job

_LOADS_EVERY = 100


def balances(config: TrainConfig) -> bool:
    return config.balance != "none" and config.optimizer != "zo"


def describe_balance(config: TrainConfig, model: Any) -> str:
    if balances(config) and (factor := balancing_factor(model)):
        return f" The routers' balancing loss is applied, times {factor:g}."
    has_loss = getattr(model.config.get_text_config(), "router_aux_loss_coef", 0)
    return " The routers' balancing loss is not applied." if has_loss else ""


@dataclass(frozen=True)
class Census:
    rows: Sequence[int]
    weight: float
    """Of their balancing loss in the step's."""
    surveys: bool
    """Whether they take a forward pass of their own, before any is learned from."""

    def start(self, routing: Routing, survey: Callable[[Sequence[int]], None]) -> None:
        routing.start(self.weight, partial(survey, self.rows) if self.surveys else None)


def plan_census(job: Job, routing: Routing, step: int, rows: Sequence[int], factor: float, at_once: bool) -> Census:
    """For `Learner.learn`. If its `rows` go `at_once`, all their forwards come before the first backward.

    An island counts the other islands' rows itself. Its gradient then needs nothing of theirs, so that it can be taken
    over, coded or repeated as any other.
    """
    is_global = routing.factor and job.config.balance == "global" and not job.is_federated
    counted = job.order.rows(step) if is_global else rows
    surveys = bool(routing.factor) and not (at_once and sorted(counted) == sorted(rows))
    return Census(counted, factor * int(job.corpus.scored_counts[list(counted)].sum()), surveys)


def routing_facts(job: Job, routing: Routing, step: int) -> dict[str, Any]:
    """Every expert's load would outweigh the rest of the log, so few steps have it."""
    routing.settle()
    loads = routing.loads
    facts: dict[str, Any] = {"expert_skew": round((loads.amax(1) / loads.mean(1)).mean().item(), 4)}
    if routing.factor:
        facts["balance_loss"] = routing.loss
    if step.bit_count() == 1 or step % _LOADS_EVERY == 0 or step == job.steps // len(job.variants):
        facts["expert_loads"] = dict(zip(map(str, routing.blocks), loads.round().long().tolist(), strict=True))
    return facts
