"""`rl` from start to finish: as the trainer, which is a run of `train` on another course, or as a worker."""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from atoll.config.rl import RlConfig
from atoll.config.train import TrainConfig
from atoll.core.device import num_accelerators, pick_device, use_threads
from atoll.core.errors import UserError
from atoll.core.progress import ProgressDisplay
from atoll.models import source
from atoll.net import address as addresses
from atoll.net.membership.contact import default_name
from atoll.net.membership.fleet import Fleet
from atoll.net.messages import check_island_name
from atoll.net.transport.token import given_token, listener_token
from atoll.reinforcement.controller import RolloutController
from atoll.reinforcement.functions import FunctionPool
from atoll.reinforcement.job import RlJob, prepare
from atoll.reinforcement.rewards import Reward
from atoll.reinforcement.source import RolloutSource
from atoll.reinforcement.tools import Tools
from atoll.reinforcement.worker_pool import WorkerPool, engine_config
from atoll.serving.generation_config import keys_in_effect, read_generation_config
from atoll.serving.replica import ReplicaPosition
from atoll.serving.runner.parallel_plan import degrees_of
from atoll.serving.workers.join_config import ROLLOUTS
from atoll.serving.workers.worker import LeaderAddress, ServingWorker
from atoll.training import run as training
from atoll.training.artifacts.run_directory import RunDirectory
from atoll.training.build import build_learner
from atoll.training.elastic.create_run import run_scope
from atoll.training.executors.sharded.world import World
from atoll.training.held_out import has_baseline
from atoll.training.job import Job
from atoll.training.learner import Learner
from atoll.training.memory.sizing import Sizing
from atoll.training.parts import training_parts
from atoll.training.state import TrainState
from atoll.training.stop import StopSignal
from atoll.training.task import TrainingTask
from atoll.training.telemetry.logger import read_lines
from atoll.training.telemetry.telemetry import Telemetry

_POLL_S = 0.1
_ENGINE_BYTES = 8
"""For each parameter: an engine's weights, and as much again for its copy of what is trained or its cache."""


def run(config: RlConfig) -> dict[str, Any]:
    token = given_token()
    if config.join:
        return _work(config, config.join, token)
    if not (config.data and config.reward):
        raise UserError("rl needs prompts and a reward, as in --data prompts.jsonl --reward reward.py:score.")
    with ExitStack() as stack:
        port = None
        if config.listen:
            port = stack.enter_context(_open_port(config.listen, run_scope(config.for_trainer())))
        functions = stack.enter_context(closing(FunctionPool(config.call_timeout, config.call_processes)))
        course = _Rollouts(config, functions, port, stack.enter_context(ExitStack()))
        result = training.run(config.for_trainer(threads=use_threads(config.threads, config.islands)), task=course)
    summary = {name: getattr(result, name) for name in ("out", "steps", "tokens", "seconds", "goodput")}
    lines = list(read_lines(RunDirectory(result.out).metrics))
    for key in ("reward", "eval_reward"):
        values = [line[key] for line in lines if key in line] or [None]
        summary |= {f"first_{key}": values[0], key: values[-1]}
    if not has_baseline(RunDirectory(result.out).metrics):
        summary["first_eval_reward"] = None
    rewards = {line["step"]: line["eval_reward"] for line in lines if "eval_reward" in line}
    summary["eval_reward"] = rewards.get(result.steps)
    summary["best_step"] = result.best_step
    summary["best_eval_reward"] = rewards.get(result.best_step)
    summary["best_checkpoint"] = result.best_checkpoint
    return summary | {"samples": sum(line.get("samples", 0) for line in lines)}


class _WorkerPort(NamedTuple):
    listener: socket.socket
    address: str
    token: str


@contextmanager
def _open_port(listen: str, scope: str) -> Iterator[_WorkerPort]:
    """It prints the join command now. Once Weights & Biases has started, it stores and uploads all that is printed."""
    with addresses.listen_on(*addresses.split(listen, "--listen"), "--listen") as listener:
        address = addresses.join(*listener.getsockname()[:2])
        token, how_to_join = listener_token("rl", scope, address)
        ProgressDisplay().say(how_to_join)
        yield _WorkerPort(listener, address, token)


def _work(config: RlConfig, address: str, token: str | None) -> dict[str, Any]:
    addresses.split(address, "--join")
    own = replace(engine_config(config, pick_device()), model=config.model, layout=config.layout)
    say = ProgressDisplay().say
    if (degrees := degrees_of(own)).dp * degrees.ep > 1:
        raise UserError("A worker takes tp and pp, or cp. Leave the other keys out of --layout.")
    worker = ServingWorker(own, LeaderAddress(address, token, ROLLOUTS), ReplicaPosition(0, degrees.size), say)
    worker.name = check_island_name(config.name or default_name())
    say(f"Calling {address}.")
    worker.work()
    return {"name": worker.name}


class _Rollouts(TrainingTask):
    memory_advice = "Try --lora, or a lower --micro-tokens or --max-running."

    def __init__(self, rl: RlConfig, functions: FunctionPool, port: _WorkerPort | None, stack: ExitStack) -> None:
        """`stack` holds the workers."""
        self._rl = rl
        self._functions = functions
        self._port = port
        self._stack = stack
        self._reward = Reward(rl.reward or "", functions)
        self._tools = Tools(rl.tools, functions) if rl.tools else None

    def prepare(self, config: TrainConfig) -> RlJob:
        job = prepare(self._rl, config, self._tools.schemas if self._tools else [], self._reward.wanted)
        if keys := keys_in_effect(read_generation_config(job.model_info.folder)):
            # The policy gradient is that of the model's own distribution, so rollouts must be drawn from that.
            unused = ", ".join(keys)
            ProgressDisplay().say(
                f"Rollouts are sampled from the policy itself, without generation_config.json's {unused}."
            )
        return job

    def build(self, job: Job, device: torch.device, scratch: Path, world: World | None) -> tuple[Learner, Sizing, str]:
        assert isinstance(job, RlJob)
        self._pool = self._stack.enter_context(closing(WorkerPool(job, device, self._functions.loop)))
        self._controller = RolloutController(job, self._pool, self._functions, self._reward, self._tools)
        rollouts = RolloutSource(job, self._controller, self._pool)
        parts = replace(training_parts(job.config), source=lambda _: rollouts)
        model = source.empty_model(job.inputs.model_config, job.config.trust_remote_code)
        num_engines = max((self._rl.islands - 1) // max(num_accelerators(), 1), 1)
        return build_learner(job, device, scratch, world, parts, num_engines * _ENGINE_BYTES * model.num_parameters())

    @contextmanager
    def running(self, state: TrainState, fleet: Fleet, telemetry: Telemetry, stop: StopSignal) -> Iterator[None]:
        pool = self._pool
        learner = state.learner
        needed = max(self._rl.islands, self._rl.min_islands or 1) - 1

        def heartbeat() -> None:
            stop.check()
            fleet.pulse(learner.warming_up)

        assert isinstance(learner.source, RolloutSource)
        learner.source.open(state, telemetry.step_timer)
        self._controller.open(learner.replica.weights, telemetry.recorder, heartbeat)
        del self._pool, self._controller  # The export takes the place of the training state.
        with self._stack:
            pool.open(state, telemetry.recorder, fleet.pulse)
            if self._port:
                pool.accept_joiners(self._port.listener, self._port.token)
                state.logger.event("listening", f"Listening on {self._port.address}.", address=self._port.address)
            if needed >= self._rl.islands and not state.finished:
                state.logger.event("waiting", f"Waiting for {needed} workers.")
            while len(pool.remotes) < needed and not state.finished:
                for check in (pool.news.clear, pool.check, stop.check, fleet.pulse):
                    check()
                pool.news.wait(_POLL_S)
            yield
