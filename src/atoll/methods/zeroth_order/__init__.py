"""`--optimizer zo`: training by forward passes alone (MeZO)."""

from dataclasses import replace

from atoll.config.train import TrainConfig
from atoll.methods.zeroth_order.executor import ZerothOrderExecutor
from atoll.methods.zeroth_order.layerwise import PerturbedLayerwiseExecutor
from atoll.methods.zeroth_order.replay import SlopeReplay
from atoll.methods.zeroth_order.trials import TrialSource
from atoll.training.parts import TrainingParts


def configure(config: TrainConfig, parts: TrainingParts) -> TrainingParts:
    if config.optimizer != "zo":
        return parts
    return replace(
        parts,
        source=TrialSource,
        offloaded_executor=PerturbedLayerwiseExecutor,
        gradient_estimator=ZerothOrderExecutor,
        # The log of a sweep mixes the steps of its runs.
        replay=parts.replay if config.sweep else SlopeReplay,
    )
