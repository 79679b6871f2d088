"""`rl` from start to finish: as a trainer, which is a run of `train` on another task, or as a rollout worker."""

from dataclasses import replace
from typing import Any

from atoll.config.options import make
from atoll.config.rl import RlConfig
from atoll.config.train import TrainConfig
from atoll.core.device import pick_device, use_threads
from atoll.core.errors import UserError
from atoll.core.progress import ProgressDisplay
from atoll.net.membership.contact import default_name
from atoll.net.messages import check_island_name
from atoll.net.rendezvous import join_addresses
from atoll.net.transport.token import given_token
from atoll.reinforcement.task import RlTask
from atoll.reinforcement.worker_pool import engine_config
from atoll.serving.replica import first_position
from atoll.serving.runner.parallel_plan import degrees_of
from atoll.serving.workers.join_config import ROLLOUTS
from atoll.serving.workers.worker import LeaderAddress, ServingWorker
from atoll.training import run as training
from atoll.training.artifacts.run_directory import RunDirectory
from atoll.training.held_out import has_baseline
from atoll.training.launch.launcher import Launcher
from atoll.training.result import TrainResult
from atoll.training.telemetry.logger import read_lines


def run(config: RlConfig, launcher: Launcher) -> dict[str, Any]:
    """As a run's only trainer, or as a worker that joins one."""
    token = given_token()
    if config.join and config.is_worker:
        return _run_worker(config, config.join, token)
    return _summarize(training.run(_trainer_config(config), launcher, RlTask(config)))


def run_island(options: dict[str, Any], launcher: Launcher) -> dict[str, Any] | None:
    """The `IslandProgram` of `--trainers`."""
    config = make(RlConfig, options)
    if launcher.index:
        training.run_secondary(_trainer_config(config), launcher, RlTask(config))
        return None
    return _summarize(training.run(_trainer_config(config), launcher, RlTask(config)))


def _trainer_config(config: RlConfig) -> TrainConfig:
    if not config.num_workers:
        return config.for_trainer()
    # Training would share the cores among the trainers' processes alone.
    return config.for_trainer(threads=use_threads(config.threads, config.num_processes))


def _summarize(result: TrainResult) -> dict[str, Any]:
    metrics_path = RunDirectory(result.out).metrics
    lines = list(read_lines(metrics_path))
    rewards = [line["reward"] for line in lines if "reward" in line]
    eval_rewards = {line["step"]: line["eval_reward"] for line in lines if "eval_reward" in line}
    return {
        "out": result.out,
        "steps": result.steps,
        "tokens": result.tokens,
        "seconds": result.seconds,
        "goodput": result.goodput,
        "first_reward": rewards[0] if rewards else None,
        "reward": rewards[-1] if rewards else None,
        "first_eval_reward": eval_rewards.get(0) if has_baseline(metrics_path) else None,
        "eval_reward": eval_rewards.get(result.steps),
        "best_step": result.best_step,
        "best_eval_reward": eval_rewards.get(result.best_step),
        "best_checkpoint": result.best_checkpoint,
        "hub_url": result.hub_url,
        "samples": sum(line.get("samples", 0) for line in lines),
    }


def _run_worker(config: RlConfig, join: str, token: str | None) -> dict[str, Any]:
    address = ",".join(join_addresses(join, config.relay, token, "rl"))
    engine = replace(engine_config(config, pick_device(config.device)), model=config.model, layout=config.layout)
    degrees = degrees_of(engine)
    if degrees.dp * degrees.ep > 1:
        raise UserError("A worker takes tp and pp, or cp. Leave the other keys out of --layout.")
    say = ProgressDisplay().say
    worker = ServingWorker(engine, LeaderAddress(address, token, ROLLOUTS), first_position(engine, degrees.size), say)
    worker.name = check_island_name(config.name or default_name())
    say(f"Calling {address}.")
    worker.work()
    return {"name": worker.name}
