"""This process's place in an island that torchrun or Slurm has started."""

import os
from dataclasses import dataclass

from atoll.core.errors import UserError
from atoll.parallel.degrees import Degrees
from atoll.training.config import TrainConfig

# An sbatch script has SLURM_NTASKS too, but only srun starts that many.
_VARIABLES = (("RANK", "WORLD_SIZE", "LOCAL_RANK"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"))


@dataclass(frozen=True)
class Seat:
    rank: int
    size: int
    local_rank: int


def _names() -> tuple[str, str, str] | None:
    return next((names for names in _VARIABLES if os.environ.get(names[1], "1") != "1"), None)


def launched() -> Seat | None:
    if not (names := _names()):
        return None
    try:
        seat = Seat(int(os.environ[names[0]]), int(os.environ[names[1]]), int(os.environ.get(names[2], 0)))
    except (KeyError, ValueError):
        seat = Seat(0, 0, 0)
    if not 0 <= seat.local_rank <= seat.rank < seat.size:
        raise UserError(
            f"{', '.join(names)} do not give this process a place. Set them as torchrun does, or unset them."
        )
    return seat


def given_seat(config: TrainConfig) -> Seat | None:
    """None means that the island's processes, if it has several, start by themselves."""
    degrees, names = Degrees.parse(config.layout), _names()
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
            "Set MASTER_ADDR to the first process's host. Under Slurm: "
            "export MASTER_ADDR=$(scontrol show hostnames $SLURM_JOB_NODELIST | head -1)"
        )
    return seat
