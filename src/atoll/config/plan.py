"""The options of `plan`. It takes all of `train`'s, so that one TOML file serves both."""

import dataclasses
from typing import Annotated, Any, ClassVar

from pydantic import Field, model_validator
from pydantic.dataclasses import dataclass

from atoll.config import combinations
from atoll.config.layout import MAX_PROCESSES, Degrees, is_auto
from atoll.config.options import STRICT, Count, NotNegative, Positive, Text, make
from atoll.config.scopes import option_names
from atoll.config.sections import BatchSize
from atoll.config.serve import CacheDtype
from atoll.config.train import TrainConfig
from atoll.core.errors import UserError
from atoll.core.urls import refuse_url


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlannerOptions:
    title: ClassVar[str] = "Planner"

    devices: Annotated[int, Field(gt=0, le=MAX_PROCESSES)] | None = None
    """Number of devices to plan for. By default what --layout needs, or else what --hardware has, or one machine's."""
    tokens: Annotated[float, Field(ge=1, le=1e18)] | None = None
    """Length of the run in tokens, in place of --steps or --epochs. By default one epoch of --data, or 20 tokens for
    each parameter in pre-training."""
    price: Annotated[NotNegative, Field(le=1e6)] | None = None
    """Price of one device for an hour. By default, the hardware's."""
    top: Annotated[int, Field(gt=0, le=100)] = 8
    """Number of plans to list."""
    faults: Text | None = None
    """Trace of machines' faults, or of spot instances that come and go. By default, machines fail at random."""
    trace_machines: Count | None = None
    """Number of machines that the --faults trace covers, if it does not name them all."""
    spares: Annotated[int, Field(ge=0, le=MAX_PROCESSES)] | None = None
    """Spare machines that stand by, and are paid for. By default a failed machine is replaced at once, and a spot
    instance is not."""
    timeline: Text | None = None
    """SVG file in which to draw the best plan."""
    requests: Text | None = None
    """Plan serving for this request trace: a table of each request's time, input tokens and output tokens."""
    ttft: Positive | None = None
    """With --requests, the target for the time to first token. By default 2 seconds."""
    tpot: Positive | None = None
    """With --requests, the target for the mean time per output token. By default 0.1 seconds."""
    cache_dtype: CacheDtype = "auto"
    """With --requests, the precision of the KV cache: auto, float32, bfloat16, int8 or int4."""


@dataclass(frozen=True, kw_only=True, config=STRICT)
class PlanConfig(TrainConfig, PlannerOptions):
    """The options of `atoll plan`."""

    batch: BatchSize | None = None  # type: ignore[assignment]
    """Global batch size in samples. By default one for each device, and at least 8."""

    @property
    def degrees(self) -> Degrees | None:
        """None if they are to be searched for."""
        return None if self.layout is None or is_auto(self.layout) else Degrees.parse(self.layout)

    def as_training(self, **changes: Any) -> TrainConfig:
        shared = {option: getattr(self, option) for option in option_names(TrainConfig)}
        return make(TrainConfig, shared | {"batch": self.batch or TrainConfig.batch, "hardware": None} | changes)

    def without_pool(self) -> "PlanConfig":
        """The same job on islands that each hold the whole model. A pool's `min_islands` counts its stages' holders."""
        min_islands = None if self.pool else self.min_islands
        return dataclasses.replace(self, pool=False, pool_codec="auto", pool_stages=None, min_islands=min_islands)

    def without_sync(self) -> "PlanConfig":
        """The same job for a single island."""
        names = [option for option in option_names(TrainConfig) if option.startswith(("sync", "outer"))]
        return dataclasses.replace(self, min_islands=None, **{name: getattr(TrainConfig, name) for name in names})

    @model_validator(mode="after")
    def _check_plan(self) -> "PlanConfig":
        combinations.check(combinations.PLANNING, self)
        only_fine_tunes = self.lora or self.optimizer == "zo"
        if only_fine_tunes and not (self.data or self.tokens or self.steps or self.requests):
            raise UserError("A plan for fine-tuning needs its length. Give --data FILE, or --tokens or --steps.")
        refuse_url("--timeline", self.timeline)
        return self
