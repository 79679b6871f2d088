"""The options of knowledge distillation, which `train` and `eval` share."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

from pydantic import Field

from atoll.config.options import Text
from atoll.config.scopes import FleetWide


@dataclass(frozen=True, kw_only=True)
class TeacherOptions:
    title: ClassVar[str] = "Distillation"

    teacher: FleetWide[Text | None] = None
    """Model to distill from, named like --model. The loss is the KL divergence from its next-token distribution. It
    must have the same tokenizer. It runs once, before training, and its outputs are cached on disk."""
    teacher_top_k: FleetWide[Annotated[int, Field(gt=0, le=4096)] | None] = None
    """Keep only the teacher's K likeliest tokens at each position, and the total probability of the others. That takes
    less disk, memory and time. By default its whole distribution is used."""
    distill_temperature: FleetWide[Annotated[float, Field(ge=0.01, le=100)] | None] = None
    """Temperature T of both models' softmax in the KL divergence, which is multiplied by T squared. By default 1."""
    distill_weight: FleetWide[Annotated[float, Field(gt=0, le=1)] | None] = None
    """Weight of the KL divergence in the loss. The cross-entropy of the data's tokens has the rest. By default 1."""

    @property
    def distillation_settings(self) -> dict[str, float]:
        """The options that shape the loss and differ from their defaults."""
        settings = {"teacher_top_k": self.teacher_top_k} if self.teacher_top_k else {}
        scales = {"distill_temperature": self.distill_temperature, "distill_weight": self.distill_weight}
        return settings | {option: value for option, value in scales.items() if value not in (None, 1)}
