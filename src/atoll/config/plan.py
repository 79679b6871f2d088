"""The options of `plan`. It takes all of `train`'s, so that one TOML file serves both."""

from dataclasses import fields
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator
from pydantic.dataclasses import dataclass

from atoll.config.layout import MAX_PROCESSES, Degrees, is_auto
from atoll.config.options import STRICT, Count, NotNegative, Positive, Text, flag, make
from atoll.config.train import TrainConfig
from atoll.core.errors import UserError
from atoll.core.urls import refuse_url

_FOR_SERVING = ("ttft", "tpot", "quantize")
_FOR_TRAINING = ("faults", "tokens", "steps", "epochs", "data", "lora", "batch", "seq_len", "spares")


@dataclass(frozen=True, kw_only=True, config=STRICT)
class PlanConfig(TrainConfig):
    devices: Annotated[int, Field(gt=0, le=MAX_PROCESSES)] | None = None
    """How many to plan for. By default what --layout needs, or else what --hardware has, or one machine's."""
    batch: Annotated[int, Field(gt=0, le=2**20)] | None = None  # type: ignore[assignment]
    """Rows per step, in the whole fleet. By default one for each device, and at least 8."""
    tokens: Annotated[float, Field(ge=1, le=1e18)] | None = None
    """The run's length, if not --steps or --epochs. By default one pass over --data, or 20 per parameter."""
    price: Annotated[NotNegative, Field(le=1e6)] | None = None
    """Of one device for an hour, in place of the hardware's."""
    top: Annotated[int, Field(gt=0, le=100)] = 8
    """How many layouts to list."""
    faults: Text | None = None
    """A trace of machines' faults, or of spot instances that come and go. By default they fail at random."""
    trace_machines: Count | None = None
    """How many machines that trace covers, if it does not name them all."""
    spares: Annotated[int, Field(ge=0, le=MAX_PROCESSES)] | None = None
    """Machines that stand by, and are paid for. By default a failed one is replaced at once, and a spot one is not."""
    timeline: Text | None = None
    """An SVG file in which to draw the best plan."""
    requests: Text | None = None
    """Plan serving instead, for this trace: a table of each request's time, and its tokens in and out."""
    ttft: Positive | None = None
    """With --requests: the target for the time to the first token, by default 2 seconds."""
    tpot: Positive | None = None
    """With --requests: the target for the mean time of each later token, by default 0.1 seconds."""
    quantize: Literal["int8"] | None = None
    """With --requests: as for serve."""

    @property
    def degrees(self) -> Degrees | None:
        """None if they are to be searched for."""
        return None if self.layout is None or is_auto(self.layout) else Degrees.parse(self.layout)

    def as_training(self, **changes: Any) -> TrainConfig:
        shared = {field.name: getattr(self, field.name) for field in fields(TrainConfig)}
        return make(TrainConfig, shared | {"batch": self.batch or TrainConfig.batch, "hardware": None} | changes)

    @model_validator(mode="after")
    def _check_plan(self) -> "PlanConfig":
        for name in _FOR_TRAINING if self.requests else _FOR_SERVING:
            if getattr(self, name) is not None:
                raise UserError(f"{flag(name)} has no meaning {'with' if self.requests else 'without'} --requests.")
        if self.tokens and (self.steps or self.epochs):
            raise UserError("Give one of --tokens, --steps and --epochs.")
        for option, needed in (("trace_machines", "faults"), ("epochs", "data")):
            if getattr(self, option) and not getattr(self, needed):
                raise UserError(f"{flag(option)} has no meaning without {flag(needed)}.")
        only_fine_tunes = self.lora or self.optimizer == "zo"
        if only_fine_tunes and not (self.data or self.tokens or self.steps or self.requests):
            raise UserError("A plan for fine-tuning needs its length. Give --data FILE, or --tokens or --steps.")
        refuse_url("--timeline", self.timeline)
        if self.join:
            raise UserError("--join has no meaning in a plan. Describe all machines in --hardware.")
        return self
