"""Federated training: sites take local steps on their own data, and a server optimizer applies their changes."""

from dataclasses import replace

from atoll.config.train import TrainConfig
from atoll.methods.federated.optimizer import FederatedOptimizer
from atoll.methods.federated.site import Site
from atoll.training.parts import TrainingParts


def configure(config: TrainConfig, parts: TrainingParts) -> TrainingParts:
    return replace(parts, optimizer=FederatedOptimizer, local_trainer=Site) if config.is_federated else parts
