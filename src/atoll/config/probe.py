"""The options of `probe`. All but two are those of `train`, so that one TOML file serves both."""

import dataclasses
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, model_validator
from pydantic.dataclasses import dataclass

from atoll.config.options import Count, Sources, Text, make
from atoll.config.train import TrainConfig

MAX_ISLANDS = 128

_Islands = Annotated[int, Field(gt=0, le=MAX_ISLANDS)]


@dataclass(frozen=True, kw_only=True, config=ConfigDict(extra="forbid", allow_inf_nan=False))
class ProbeConfig:
    out: Text | None = None
    """The run's folder, whose disk is tested. By default the working folder. Nothing is left there."""
    threads: Annotated[int, Field(gt=0, le=4096)] | None = None
    """For each process. By default the cores are shared out."""
    islands: _Islands = 1
    """How many islands to test on this machine, at the same time."""
    listen: Text | None = None
    """HOST:PORT on which to accept other islands. Without ATOLL_TOKEN, a token is generated and printed."""
    min_islands: _Islands | None = None
    """With --listen: begin once there are this many islands. By default, one more than this machine has."""
    join: Text | None = None
    """HOST:PORT of the probe that listens, or several addresses of it with commas."""
    name: Text | None = None
    """This island's name in the result."""
    advertise: Text | None = None
    """With --join: the HOST or HOST:PORT at which other islands can reach this one."""
    timeout: Annotated[float, Field(ge=0.2, le=86400)] = 30.0
    """Seconds that a pair's test may take, or an island stay silent. The listener's value holds for all."""
    all_pairs: bool = True
    """Measure every link. --no-all-pairs stops after the search for bad machines, which suits a large fleet."""
    failure_timeout: Annotated[float, Field(ge=0.2, le=86400)] = 2.5
    """The run's, which is compared with the silences that were seen."""
    batch: Annotated[int, Field(gt=0, le=2**20)] = 8
    """The run's rows per step, in the whole fleet."""

    model: Text | None = None
    """Also say whether this model fits, and whether the links bear its gradients. Its weights are not read."""
    data: Sources | None = None
    """With --model: take the rows' lengths from this data. Without it, each has --seq-len tokens."""
    columns: Text | None = None
    """This and the next options describe the run, as they do for train."""
    seq_len: Annotated[int, Field(ge=2, le=2**24)] | None = None
    overlong: Literal["cut", "drop"] = "cut"
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    micro_tokens: Count | None = None
    optimizer: Literal["adamw", "sgd"] = "adamw"
    lora: Annotated[int, Field(gt=0, le=4096)] | None = None
    train_embeddings: bool = False
    recompute: Literal["auto", "all", "none"] = "auto"
    keep_checkpoints: Count = 2
    trust_remote_code: bool = False
    """Run Python code that comes with the model."""
    json: bool = False
    """Print one JSON object on standard output, and nothing else there."""

    @model_validator(mode="after")
    def _check_as_train_does(self) -> "ProbeConfig":
        self.as_training()
        return self

    def as_training(self) -> TrainConfig:
        shared = {field.name for field in dataclasses.fields(TrainConfig)}
        return make(TrainConfig, {key: value for key, value in dataclasses.asdict(self).items() if key in shared})
