"""A mixture's balancing loss in a step: whether it applies, its weight, and what the log says of the experts."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from atoll.config.train import TrainConfig
from atoll.models.routing import Routing, balancing_factor
from atoll.training.job import Job

_LOADS_EVERY = 100


def balances(config: TrainConfig) -> bool:
    return config.balance != "none" and config.optimizer != "zo"


def describe_balance(config: TrainConfig, model: Any) -> str:
    if balances(config) and (factor := balancing_factor(model)):
        return f" The routers' balancing loss is applied, times {factor:g}."
    has_loss = getattr(model.config.get_text_config(), "router_aux_loss_coef", 0)
    return " The routers' balancing loss is not applied." if has_loss else ""


def weight_of(job: Job, rows: Sequence[int], factor: float, totals: Tensor | None) -> float:
    """Of the balancing loss, for `Learner.learn`. Rows that are counted by themselves weigh as they do in the loss."""
    return factor * int(job.corpus.scored_counts[list(rows)].sum()) if totals is None else 1.0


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
