"""The options of `train`, `data` and `eval`."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, ClassVar

import tomli_w
from pydantic import model_validator
from pydantic.dataclasses import dataclass

from atoll.config import combinations, sections
from atoll.config.mix import check_weights
from atoll.config.options import FORMAT, STRICT, flag, listed
from atoll.config.parts import OBJECTIVES, OPTIMIZERS
from atoll.config.pool import TrainingPoolOptions
from atoll.config.rendezvous import fill_in_relay_role
from atoll.config.scopes import Scope, option_names, options_marked
from atoll.config.sections import NO_TOKENS
from atoll.config.stored_order import TRAIN_ORDER, in_order
from atoll.config.teacher import TeacherOptions
from atoll.core.errors import UserError
from atoll.core.urls import refuse_mistyped, refuse_secret


# A dataclass takes the fields of its last base first, so `--help` lists the sections from the bottom up.
@dataclass(frozen=True, kw_only=True, config=STRICT)
class EvalConfig(
    sections.OutputOptions,
    sections.MetricOptions,
    sections.ObjectiveOptions,
    TeacherOptions,
    sections.MemoryOptions,
    sections.KernelOptions,
    sections.MicroBatchOptions,
    sections.CorpusOptions,
    sections.QuantizationOptions,
):
    """The options of `atoll eval`."""

    @model_validator(mode="after")
    def _check_objective(self) -> "EvalConfig":
        OBJECTIVES.check(self.objective, "auto")
        return self


@dataclass(frozen=True, kw_only=True, config=STRICT)
class TrainConfig(
    sections.SyncOptions,
    TrainingPoolOptions,
    sections.FaultToleranceOptions,
    sections.ParallelismOptions,
    sections.HubOptions,
    sections.CheckpointOptions,
    sections.SampleOptions,
    sections.TokenOptions,
    sections.TrainingLossOptions,
    sections.ZerothOrderOptions,
    sections.ScheduleOptions,
    sections.SweepOptions,
    sections.TrackerOptions,
    sections.CompileOptions,
    sections.RecomputeOptions,
    sections.MixOptions,
    EvalConfig,
):
    """The options of `atoll train` and `atoll data`."""

    stored_order: ClassVar[str] = TRAIN_ORDER

    @model_validator(mode="after")
    def _check_training(self) -> "TrainConfig":
        fill_in_relay_role(self)
        OPTIMIZERS.check(self.optimizer, "zo")
        check_weights(self.data_weights, listed(self.data))
        combinations.check_alternatives(self)
        combinations.check(combinations.TRAINING, self)
        if self.teacher:
            object.__setattr__(self, "objective", "distill")
        if self.optimizer == "zo" and self.dtype == "auto":  # bf16 would round much of a perturbation away.
            object.__setattr__(self, "dtype", "float32")
        # Each run of a sweep is checked with its own values.
        if self.lr is not None and (self.min_lr or 0) > self.lr and not self.sweep:
            raise UserError(f"--min-lr {self.min_lr:g} is above the peak, --lr {self.lr:g}. Lower it, or raise --lr.")
        if (self.min_islands or 1) > self.islands and not (self.listen or self.join):
            raise UserError(f"--min-islands {self.min_islands} would wait for ever. Add --listen HOST:PORT.")
        if not re.fullmatch(rf"{NO_TOKENS}|\d{{1,9}}(,\d{{1,9}})*", self.train_tokens or NO_TOKENS, re.ASCII):
            raise UserError(f"--train-tokens {self.train_tokens} must be token ids, such as 2,7, or {NO_TOKENS}.")
        self._check_urls()
        return self

    def _check_urls(self) -> None:
        for option, value in vars(self).items():
            if isinstance(value, str | tuple) and option not in ("sample", "chat_template"):
                for text in listed(value):
                    refuse_secret(flag(option), text)
        refuse_mistyped("--store", self.store or "")
        if "://" in (self.out or ""):
            raise UserError(
                f"--out is a folder on this machine. To keep checkpoints at {self.out}, give it to --store."
            )
        refuse_mistyped("--out", self.out or "")


RECIPE_OPTIONS = tuple(in_order(options_marked(TrainConfig, Scope.RECIPE), TRAIN_ORDER))
"""The options that are part of every run's identity."""
FLEET_OPTIONS = options_marked(TrainConfig, Scope.RECIPE, Scope.FLEET, Scope.SITE)
"""The options that all islands share. The others are local to each machine."""
SITE_OPTIONS = options_marked(TrainConfig, Scope.SITE)
"""Those of them that each site of a federated run sets for itself."""


def check_new_run(config: TrainConfig) -> None:
    """What the island that starts a run checks, besides what every config does."""
    combinations.check(combinations.NEW_RUN, config)
    if config.zo_directions > config.batch:
        raise UserError(f"Each of the {config.zo_directions} --zo-directions needs a sample. Raise --batch to that.")
    if config.sync == "byte" and config.zo_directions < config.first_islands:
        raise UserError(
            "With --sync byte each island tries whole directions. "
            f"For {config.first_islands} islands, give at least --zo-directions {config.first_islands}."
        )


def override(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A change also removes the option that it is an alternative to, as --steps does a file's epochs."""
    merged = dict(values)
    for first, second in combinations.ALTERNATIVES:
        if changes.get(first) is not None:
            merged.pop(second, None)
        if changes.get(second) is not None:
            merged.pop(first, None)
    return merged | dict(changes)


def as_toml(config: Any) -> str:
    """The `config.toml` of a run. It names no GPU, so that the run also resumes on a machine without one."""
    values = dataclasses.asdict(config)
    if values["device"] != "cpu":
        del values["device"]
    if values["kernels"] == "auto" and "kernels" not in config.stored_order.split():
        del values["kernels"]  # Training has it only for QLoRA, and other runs keep the file that they had.
    # Whoever repeats the run from this file must not upload over its model.
    for option in option_names(sections.HubOptions):
        del values[option]
    for switch in ("rslora", "dora"):
        if not values[switch]:
            del values[switch]  # So that earlier releases still read the file.
    if not values.get("pool"):
        for option in option_names(TrainingPoolOptions):
            values.pop(option, None)
    given = {option: values[option] for option in in_order(values, config.stored_order) if values[option] is not None}
    return tomli_w.dumps({"format": FORMAT, **given})
