"""Whether a mixture of experts is trained with its load-balancing loss."""

from typing import Any

from atoll.config.train import TrainConfig
from atoll.models.routing import balancing_factor


def uses_balance_loss(config: TrainConfig) -> bool:
    return config.balance != "none" and config.optimizer != "zo"


def describe_balance(config: TrainConfig, model: Any) -> str:
    factor = balancing_factor(model) if uses_balance_loss(config) else 0
    if factor:
        return f" The routers' balancing loss is applied, times {factor:g}."
    has_loss = getattr(model.config.get_text_config(), "router_aux_loss_coef", 0)
    return " The routers' balancing loss is not applied." if has_loss else ""
