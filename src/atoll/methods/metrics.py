"""`--metric` in training: gives the run the inference engine, which `training/` cannot import."""

from dataclasses import replace

from atoll.config.train import TrainConfig
from atoll.training.parts import TrainingParts


def configure(config: TrainConfig, parts: TrainingParts) -> TrainingParts:
    if not config.metric:
        return parts
    from atoll.evaluation.trained_weights import TrainedWeightsGenerator  # Other runs need not import the engine.

    return replace(parts, generator=TrainedWeightsGenerator)
