"""Starts `rl` in this process, or one process for each of `--trainers`. The parent of those imports no torch."""

from dataclasses import asdict
from typing import Any

from atoll.config.rl import RlConfig
from atoll.core.errors import UserError
from atoll.training.callbacks import Callbacks
from atoll.training.executors.sharded.rank_info import RankInfo, check_not_launched, launched_rank
from atoll.training.launch.islands import IslandProgram, launch_program
from atoll.training.launch.launcher import Launcher

RUN_MODULE = "atoll.reinforcement.run"


def launched_trainer_rank(config: RlConfig) -> RankInfo | None:
    """This process's rank in a trainer that torchrun or srun has started. They can start only one, with a layout."""
    if config.is_worker:
        return None
    rank_info = launched_rank(config.for_trainer()) if config.trainers == 1 else None
    if not rank_info:
        check_not_launched("rl")
    return rank_info


def launch(config: RlConfig, callbacks: Callbacks) -> dict[str, Any]:
    launched_trainer_rank(config)
    if not (config.is_worker or (config.data and config.reward)):
        raise UserError("rl needs prompts and a reward, as in --data prompts.jsonl --reward reward.py:score.")
    if config.trainers > 1:
        program = IslandProgram(RUN_MODULE, asdict(config), "--trainers")
        return launch_program(config.for_trainer(), program, callbacks)

    from atoll.reinforcement.run import run

    return run(config, Launcher(callbacks))
