"""This process's place in an island that torchrun or Slurm has started."""

import os
from dataclasses import dataclass, replace

from atoll.config.layout import Degrees
from atoll.config.train import TrainConfig
from atoll.core.errors import UserError

# An sbatch script has SLURM_NTASKS too, but only srun starts that many.
_VARIABLES = (("RANK", "WORLD_SIZE", "LOCAL_RANK"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"))
_ON_ITS_OWN = "If this process is meant to work on its own, set WORLD_SIZE=1."


@dataclass(frozen=True)
class RankInfo:
    rank: int
    size: int
    local_rank: int


def _names() -> tuple[str, str, str] | None:
    return next((names for names in _VARIABLES if os.environ.get(names[1], "1") != "1"), None)


def launched() -> RankInfo | None:
    if not (names := _names()):
        return None
    try:
        seat = RankInfo(int(os.environ[names[0]]), int(os.environ[names[1]]), int(os.environ.get(names[2], 0)))
    except (KeyError, ValueError):
        seat = RankInfo(0, 0, 0)
    if not 0 <= seat.local_rank <= seat.rank < seat.size:
        raise UserError(
            f"{', '.join(names)} do not give this process a place. Set them as torchrun does, or unset them."
        )
    return seat


def _launched_size() -> tuple[str, str] | None:
    """The variable that says that this process is one of several, and its value. `WORLD_SIZE=1` overrules Slurm's."""
    names = _names()
    if not names or os.environ.get("WORLD_SIZE") == "1":
        return None
    return names[1], os.environ[names[1]]


def check_not_launched(verb: str) -> None:
    """For a verb that torchrun and srun cannot divide: each of their processes would do all of the work."""
    if found := _launched_size():
        raise UserError(
            f"{'='.join(found)} says that several processes were started, and each would run all of atoll {verb}. "
            f"Start it once, without torchrun or with srun --ntasks 1. {_ON_ITS_OWN}"
        )


def with_launched_layout(config: TrainConfig) -> TrainConfig:
    """Without a layout, the processes of torchrun or srun train one data-parallel run. Joiners are an island each."""
    if config.join or not (_launched_size() and (seat := launched())):
        return config
    if not config.layout and not config.listen:
        return replace(config, layout=f"dp={seat.size}")
    if Degrees.parse(config.layout).size == 1:
        raise UserError(
            f"{seat.size} processes were started, and each would train a run of its own. "
            f"For one island of them all, give --layout dp={seat.size}. {_ON_ITS_OWN}"
        )
    return config


def launched_rank(config: TrainConfig) -> RankInfo | None:
    """None means that the island's processes, if it has several, start by themselves."""
    degrees = Degrees.parse(config.layout)
    names = _names()
    if degrees.size == 1 or not (names and (seat := launched())):
        return None
    if seat.size != degrees.size:
        raise UserError(
            f"--layout {degrees} has {degrees.size} processes, but {names[1]} says that {seat.size} were started. "
            f"The nearest layout is --layout {degrees.others(seat.size)[0]}."
        )
    if config.islands > 1:
        raise UserError("torchrun and srun start one island. For more, start each with --listen or --join.")
    if not os.environ.get("MASTER_ADDR"):
        raise UserError(
            f"{names[1]} says that {seat.size} processes train this run together. "
            "Set MASTER_ADDR to the first process's host. Under Slurm: "
            "export MASTER_ADDR=$(scontrol show hostnames $SLURM_JOB_NODELIST | head -1)"
        )
    return seat
