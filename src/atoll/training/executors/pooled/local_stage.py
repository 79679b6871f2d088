"""A pool's stage in one process."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from atoll.core import mapped
from atoll.models.meta_model import MetaModel
from atoll.models.staged import StagedModel
from atoll.sync.base import Replica
from atoll.training.executors.base import ParamStore, UpdateStats
from atoll.training.executors.pooled.base import HeldStage, StageTiers
from atoll.training.executors.pooled.runner import StageRunner
from atoll.training.executors.pooled.units import ModelUnit
from atoll.training.executors.pooled.weights import StageWeights
from atoll.training.optim.base import Optimizer
from atoll.training.optim.matrices import make_unsharded_optimizer


class _LocalParams(ParamStore):
    def __init__(self, optimizer: Optimizer, meta_model: MetaModel, weights: StageWeights) -> None:
        self.optimizer, self.state_layouts = make_unsharded_optimizer(
            optimizer,
            meta_model.model,
            weights.layout,
            weights.trained,
            weights.gradients,
            meta_model.backend,
            make_state=lambda count, dtype: weights.zeros(count, weights.tiers.optimizer, dtype),
        )
        self.replica = Replica(weights.layout, weights.trained, weights.gradients, self.optimizer.state)

    def step(self, step: int, lr: float, scale: float) -> UpdateStats:
        raise AssertionError("a stage is clipped by the norm of all stages")


class LocalStage(HeldStage):
    params: _LocalParams

    def __init__(self, optimizer: Optimizer, meta_model: MetaModel, units: list[ModelUnit], scratch: Path) -> None:
        self._optimizer = optimizer
        self._meta_model = meta_model
        self._weights = StageWeights(meta_model, units, scratch)
        self.runner = StageRunner(StagedModel(meta_model.model, meta_model.backend, meta_model.traits), self._weights)
        self.can_page = meta_model.backend.device.type == "cpu"
        self.drop()

    def drop(self) -> None:
        """Frozen weights stay, in case the next stage has the same units."""
        self._weights.drop_trained()
        self.held = range(0)
        self.params = _LocalParams(self._optimizer, self._meta_model, self._weights)

    def hold(self, held: range, tiers: StageTiers, base: Mapping[str, Tensor], keeps_starting: bool) -> None:
        self._weights.hold(held, tiers, base)
        if keeps_starting:
            self._weights.keep_starting(base)
        self.held = held
        self.tiers = tiers
        self.params = _LocalParams(self._optimizer, self._meta_model, self._weights)

    def zero_gradient(self) -> None:
        gradients = self._weights.gradients
        mapped.copy(gradients, gradients.new_zeros(()))

    def update(self, lr: float, scale: float, pool_norm: float) -> None:
        optimizer = self.params.optimizer
        if not mapped.is_mapped(optimizer.weights):
            optimizer.step(lr, scale, pool_norm / scale)
            return
        update = optimizer.plan(lr, scale, pool_norm)
        layout = self._weights.layout
        for name, span in layout.spans.items():
            optimizer.apply(update, span, decays=len(layout.shapes[name]) > 1)
        optimizer.count_update()
