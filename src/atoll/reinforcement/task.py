"""The `TrainingTask` of `rl`: it gives a trainer its reward, its workers and its rollouts."""

import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from atoll.config.options import listed
from atoll.config.rl import RlConfig
from atoll.config.train import TrainConfig
from atoll.core.errors import UserError
from atoll.core.progress import ProgressDisplay
from atoll.net import address as addresses
from atoll.net.membership.fleet import Fleet
from atoll.net.rendezvous import Presence
from atoll.net.transport.token import listener_token
from atoll.reinforcement.controller import RolloutController
from atoll.reinforcement.functions import FunctionPool
from atoll.reinforcement.job import RlJob, check_quantized_base, prepare_rl_job, reopen_rl_job
from atoll.reinforcement.rewards import WeightedRewards
from atoll.reinforcement.sample_log import SampleLog
from atoll.reinforcement.source import RolloutSource
from atoll.reinforcement.tools import Tools
from atoll.reinforcement.worker_pool import WorkerPool
from atoll.serving.generation_config import keys_in_effect, read_generation_config
from atoll.training.artifacts.run_directory import RunDirectory
from atoll.training.build import build_learner
from atoll.training.elastic.create_run import run_scope
from atoll.training.executors.sharded.world import World
from atoll.training.job import Job
from atoll.training.learner import Learner
from atoll.training.memory.sizing import Sizing
from atoll.training.parts import training_parts
from atoll.training.state import TrainState
from atoll.training.stop import StopSignal
from atoll.training.task import TrainingTask
from atoll.training.telemetry.telemetry import Telemetry

_POLL_S = 0.1


class _WorkerPort(NamedTuple):
    listener: socket.socket
    address: str
    token: str
    presence: Presence


class RlTask(TrainingTask):
    memory_advice = "Try --lora, a ceiling such as --memory 8GB, or a lower --micro-tokens or --max-running."
    verb = "rl"
    sends_job = False

    def __init__(self, rl: RlConfig) -> None:
        self._rl = rl

    def open(self, stack: ExitStack) -> None:
        rl = self._rl
        self._port = None
        if rl.listen and rl.accepts_workers:
            self._port = _open_port(rl.listen, rl.relay, run_scope(rl.for_trainer()), stack)
        self._functions = stack.enter_context(closing(FunctionPool(rl.call_timeout, rl.call_processes)))
        self._rewards = WeightedRewards(listed(rl.reward), rl.weights_of_rewards, self._functions)
        self._tools = Tools(rl.tools, self._functions) if rl.tools else None
        self._tool_schemas = self._tools.schemas if self._tools else []
        self._worker_stack = stack.enter_context(ExitStack())

    def prepare(self, config: TrainConfig) -> RlJob:
        job = prepare_rl_job(self._rl, config, self._tool_schemas, self._rewards.check_row)
        self._rewards.use_columns_of(job.all_prompts)
        # The policy gradient is that of the model's own distribution, so rollouts must be sampled from that.
        unused = ", ".join(keys_in_effect(read_generation_config(job.model_info.folder)))
        if unused:
            ProgressDisplay().say(
                f"Rollouts are sampled from the policy itself, without generation_config.json's {unused}."
            )
        return job

    def reopen(self, config: TrainConfig, model_folder: Path, model_id: str, corpus_folders: Sequence[Path]) -> RlJob:
        job = reopen_rl_job(self._rl, config, self._tool_schemas, self._rewards.check_row, model_folder, model_id)
        self._rewards.use_columns_of(job.all_prompts)
        return job

    def build(self, job: Job, device: torch.device, scratch: Path, world: World | None) -> tuple[Learner, Sizing, str]:
        assert isinstance(job, RlJob)
        if job.config.quantize:
            check_quantized_base(job)
        self._pool = self._worker_stack.enter_context(closing(WorkerPool(job, device, self._functions.loop)))
        self._controller = RolloutController(job, self._pool, self._functions, self._rewards, self._tools)
        source = RolloutSource(job, self._controller, self._pool)
        parts = replace(training_parts(job.config), source=lambda _: source)
        try:
            return build_learner(job, device, scratch, world, parts)
        except UserError:
            if self._rl.memory:
                self._pool.check_engine_loads()  # An engine cannot offload, so its refusal names the larger size.
            raise

    @contextmanager
    def running(self, state: TrainState, fleet: Fleet, telemetry: Telemetry, stop: StopSignal) -> Iterator[None]:
        pool = self._pool
        learner = state.learner

        def heartbeat() -> None:
            stop.check()
            fleet.pulse(learner.warming_up)

        sample_log = SampleLog(state.folder.samples, _other_sample_logs(state.job), state.step)
        assert isinstance(learner.source, RolloutSource)
        learner.source.open(state, telemetry.step_timer, sample_log)
        self._controller.open(learner.whole_replica.weights, telemetry.recorder, heartbeat)
        del self._pool, self._controller  # They hold the weights, whose memory the export needs.
        with self._worker_stack:
            pool.open(state, telemetry.recorder, fleet.pulse)
            if self._port:
                listener = pool.accept_joiners(self._port.listener, self._port.token)
                self._port.presence.deliver_to(listener.take)
                state.logger.event("listening", f"Listening on {self._port.address}.", address=self._port.address)
            if not state.finished:
                self._wait_for_workers(pool, state, heartbeat)
            try:
                yield
            finally:
                sample_log.fill_to(state.step)

    def _wait_for_workers(self, pool: WorkerPool, state: TrainState, heartbeat: Callable[[], None]) -> None:
        rl = self._rl
        num_local = len(rl.workers_of(state.job.index))
        num_needed = max(num_local, rl.min_workers) if rl.accepts_workers else num_local
        if num_needed > num_local:
            state.logger.event("waiting", f"Waiting for {num_needed} workers.")
        while len(pool.remote_workers) < num_needed:
            pool.check()
            heartbeat()
            pool.wakeup.wait(_POLL_S)
            pool.wakeup.clear()


def _open_port(listen: str, relay: str | None, scope: str, stack: ExitStack) -> _WorkerPort:
    """It prints the join command now. Once Weights & Biases has started, it stores and uploads all that is printed."""
    listener = stack.enter_context(addresses.listen_on(*addresses.split(listen, "--listen"), "--listen"))
    address = addresses.join(*listener.getsockname()[:2])
    token, how_to_join = listener_token("rl", scope, address, relay)
    say = ProgressDisplay().say
    say(how_to_join)
    presence = Presence(listener.getsockname()[:2], relay, token, "rl", True, lambda _, message, **__: say(message))
    stack.callback(presence.close)
    return _WorkerPort(listener, address, token, presence)


def _other_sample_logs(job: Job) -> list[Path]:
    first = RunDirectory(job.config.out or "")
    folders = [first, *(RunDirectory(first.path / "islands" / str(index)) for index in range(1, job.config.islands))]
    return [folder.samples for index, folder in enumerate(folders) if index != job.index]
