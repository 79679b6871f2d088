"""The options of `probe`. All but two are those of `train`, so that one TOML file serves both."""

import dataclasses
from typing import Annotated, ClassVar, Literal

from pydantic import Field, model_validator
from pydantic.dataclasses import dataclass

from atoll.config import sections
from atoll.config.options import STRICT, Count, Seconds, SmallCount, Sources, Text, make
from atoll.config.rendezvous import fill_in_relay_role
from atoll.config.scopes import option_names
from atoll.config.train import TrainConfig

MAX_ISLANDS = 128

_IslandCount = Annotated[int, Field(gt=0, le=MAX_ISLANDS)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProbeTestOptions:
    title: ClassVar[str] = "Tests"

    out: Text | None = None
    """Folder whose disk is tested, such as the run's. Nothing is left there. By default, the working folder."""
    timeout: Seconds = 30.0
    """Seconds that the test of a link may take, or an island stay silent. The listener's value holds for all."""
    all_pairs: bool = True
    """Measure every link. --no-all-pairs stops after the search for bad machines, which suits many machines."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProbedRunOptions:
    """The few options of `train`'s other sections that bear on memory and traffic. They keep their help from there."""

    title: ClassVar[str] = "The run to advise on"

    model: Text | None = None
    """Model for which to say whether it fits, and whether the links can carry its gradients. No weights are read."""
    data: Sources | None = None
    """With --model, the data that gives the sequence lengths. Without it, each sample has --seq-len tokens."""
    optimizer: Literal["adamw", "adamw8bit", "muon", "sgd"] = "adamw"
    """Optimizer whose state is counted."""
    trust_remote_code: bool = TrainConfig.trust_remote_code
    columns: Text | None = TrainConfig.columns
    seq_len: sections.SeqLen | None = TrainConfig.seq_len
    overlong: sections.Overlong = TrainConfig.overlong
    batch: sections.BatchSize = TrainConfig.batch
    lora: SmallCount | None = TrainConfig.lora
    train_embeddings: bool = TrainConfig.train_embeddings
    keep_checkpoints: Count = TrainConfig.keep_checkpoints


@dataclass(frozen=True, kw_only=True, config=STRICT)
class ProbeConfig(
    sections.OutputOptions,
    sections.RecomputeOptions,
    ProbedRunOptions,
    sections.FleetOptions,
    ProbeTestOptions,
):
    """The options of `atoll probe`. Those below have another meaning than in `train`."""

    islands: _IslandCount = 1
    """Islands (data-parallel replicas) to test on this machine, at the same time."""
    min_islands: _IslandCount | None = None
    """With --listen, the islands to wait for before testing. By default, one more than this machine has."""
    join: Text | None = None
    """HOST:PORT of the probe that listens. Give several addresses of it with commas. lan finds it on the local
    network."""
    failure_timeout: Seconds = TrainConfig.failure_timeout
    """The run's failure timeout in seconds, which is compared with the silences that the probe sees."""

    @model_validator(mode="after")
    def _check_as_train_does(self) -> "ProbeConfig":
        fill_in_relay_role(self)
        self.as_training()
        return self

    def as_training(self) -> TrainConfig:
        shared = option_names(TrainConfig)
        return make(TrainConfig, {key: value for key, value in dataclasses.asdict(self).items() if key in shared})
