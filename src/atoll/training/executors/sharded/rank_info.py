"""This process's rank in an island that torchrun or Slurm has started."""

import os
from dataclasses import dataclass, replace
from typing import NamedTuple

from atoll.config.layout import Degrees
from atoll.config.train import TrainConfig
from atoll.core.errors import UserError


class _Variables(NamedTuple):
    """The names of a launcher's environment variables."""

    rank: str
    size: str
    local_rank: str


_TORCHRUN = _Variables("RANK", "WORLD_SIZE", "LOCAL_RANK")
# An sbatch script has SLURM_NTASKS too, but only srun starts that many.
_SLURM = _Variables("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")
_ON_ITS_OWN = "If this process is meant to work on its own, set WORLD_SIZE=1."


@dataclass(frozen=True)
class RankInfo:
    rank: int
    size: int
    local_rank: int


def _launcher_variables() -> _Variables | None:
    """The variables of the launcher that has started several processes, if one has."""
    for variables in (_TORCHRUN, _SLURM):
        if os.environ.get(variables.size, "1") != "1":
            return variables
    return None


def _is_told_to_run_alone() -> bool:
    """`WORLD_SIZE=1` overrules Slurm's variables."""
    return os.environ.get("WORLD_SIZE") == "1"


def rank_from_environment() -> RankInfo | None:
    """The rank that the environment gives this process, or None if it was started alone."""
    variables = _launcher_variables()
    if variables is None:
        return None
    try:
        rank = int(os.environ[variables.rank])
        size = int(os.environ[variables.size])
        local_rank = int(os.environ.get(variables.local_rank, 0))
        is_valid = 0 <= local_rank <= rank < size
    except (KeyError, ValueError):
        is_valid = False
    if not is_valid:
        raise UserError(
            f"{', '.join(variables)} do not give this process a place. Set them as torchrun does, or unset them."
        )
    return RankInfo(rank, size, local_rank)


def check_not_launched(verb: str) -> None:
    """For a verb that torchrun and srun cannot divide: each of their processes would do all of the work."""
    variables = _launcher_variables()
    if variables and not _is_told_to_run_alone():
        setting = f"{variables.size}={os.environ[variables.size]}"
        raise UserError(
            f"{setting} says that several processes were started, and each would run all of atoll {verb}. "
            f"Start it once, without torchrun or with srun --ntasks 1. {_ON_ITS_OWN}"
        )


def with_launched_layout(config: TrainConfig) -> TrainConfig:
    """Without a layout, the processes of torchrun or srun train one data-parallel run. Joiners are an island each."""
    if config.join or _is_told_to_run_alone():
        return config
    rank_info = rank_from_environment()
    if rank_info is None:
        return config
    if not config.layout and not config.listen:
        return replace(config, layout=f"dp={rank_info.size}")
    if Degrees.parse(config.layout).size == 1:
        raise UserError(
            f"{rank_info.size} processes were started, and each would train a run of its own. "
            f"For one island of them all, give --layout dp={rank_info.size}. {_ON_ITS_OWN}"
        )
    return config


def launched_rank(config: TrainConfig) -> RankInfo | None:
    """The rank from `launched`, checked against the layout. None means that atoll starts any other ranks itself."""
    degrees = Degrees.parse(config.layout)
    variables = _launcher_variables()
    if degrees.size == 1 or variables is None:
        return None
    rank_info = rank_from_environment()
    assert rank_info
    if rank_info.size != degrees.size:
        raise UserError(
            f"--layout {degrees} has {degrees.size} processes, "
            f"but {variables.size} says that {rank_info.size} were started. "
            f"The nearest layout is --layout {degrees.others(rank_info.size)[0]}."
        )
    if config.islands > 1:
        raise UserError("torchrun and srun start one island. For more, start each with --listen or --join.")
    if not os.environ.get("MASTER_ADDR"):
        raise UserError(
            f"{variables.size} says that {rank_info.size} processes train this run together. "
            "Set MASTER_ADDR to the first process's host. Under Slurm: "
            "export MASTER_ADDR=$(scontrol show hostnames $SLURM_JOB_NODELIST | head -1)"
        )
    return rank_info
