"""A trainer's rollout workers as they come and go, and the weights that each is sent."""

import asyncio
import socket
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from atoll.config.rl import RlConfig
from atoll.config.serve import RolloutEngineConfig
from atoll.core.device import num_accelerators
from atoll.core.errors import PeerLost
from atoll.core.progress import ProgressDisplay
from atoll.core.text import printable
from atoll.net.transport.listener import Listener
from atoll.net.transport.roster import Roster
from atoll.reinforcement.assignment import GroupAssigner, PendingGroup
from atoll.reinforcement.job import RlJob, max_running
from atoll.reinforcement.workers import InProcessWorker, RemoteWorker, RolloutWorker, WeightUpdate
from atoll.serving.messages import FollowTrainer
from atoll.serving.model_info import ModelInfo
from atoll.serving.replica import ReplicaPosition, blocks_that_fit
from atoll.serving.workers.channel import Ready, WorkerChannel
from atoll.serving.workers.join_config import ROLLOUTS
from atoll.serving.workers.leader import ReplicaLeader
from atoll.training.adapter_options import adapters
from atoll.training.state import TrainState
from atoll.training.telemetry.recorder import TimingRecorder

_POLL_S = 0.1
# For how long new weights may travel: a share of a step, which is smaller if the trainer waits for them.
_MIN_TRANSFER_S = 0.25
_BLOCKING_TRANSFER_SHARE = 0.1
_OVERLAPPED_TRANSFER_SHARE = 0.5


def engine_config(rl: RlConfig, device: torch.device) -> RolloutEngineConfig:
    """The engine's options that each machine chooses for itself."""
    return RolloutEngineConfig(
        device=rl.device,
        dtype=rl.dtype,
        kernels=rl.kernels,
        threads=rl.threads,
        memory=rl.memory,
        max_running=max_running(rl, device),
        failure_timeout=rl.failure_timeout,
        trust_remote_code=rl.trust_remote_code,
    )


def _engine_shares(job: RlJob, device: torch.device, indices: Iterable[int]) -> tuple[int | None, ...]:
    """By GPU, for the processes with these `indices`. Measuring any other GPU would leave a CUDA context on it."""
    if device.type == "cpu":
        return ()
    num_gpus = num_accelerators(job.rl.device)
    used = {index % num_gpus for index in indices}
    return tuple(job.engine_share(torch.device(device.type, gpu)) if gpu in used else None for gpu in range(num_gpus))


class WorkerPool:
    """Starts a trainer's local workers and admits joiners. Only the trainer's thread touches the weights.

    While there is no worker, the trainer runs an engine of its own. It waits instead under `--memory`, and on a GPU
    while a local worker restarts, since no memory is reserved for a further engine.
    """

    def __init__(self, job: RlJob, device: torch.device, loop: asyncio.AbstractEventLoop) -> None:
        rl = job.rl
        self._rl = rl
        self._loop = loop
        self._vocab_size = job.model_info.vocab_size
        self._lora = adapters(job.config, job.inputs.folder)
        self._local_numbers = rl.workers_of(job.index)
        self._config = replace(
            engine_config(rl, device),
            seed=job.config.seed,
            threads=torch.get_num_threads(),
            context=max(int(corpus.lengths.max()) for corpus in (job.corpus, job.eval_corpus) if corpus),
            layout=f"dp={1 + len(self._local_numbers)}",
        )
        model_info = ModelInfo(self._config, job.inputs.folder)
        own_index = device.index or 0
        first_worker = rl.num_trainer_processes + self._local_numbers.start  # The trainers take the first devices.
        indices = [own_index, *range(first_worker, first_worker + len(self._local_numbers))]
        position = ReplicaPosition(own_index, rl.num_processes, _engine_shares(job, device, indices))
        self._has_engine_share = position.bytes_on(device) is not None
        self._may_generate = not rl.memory and (device.type == "cpu" or not self._local_numbers)
        self._leader = ReplicaLeader(
            self._config,
            model_info,
            position,
            ProgressDisplay().say,
            on_replica=self._attend,
            first_worker_index=first_worker,
        )
        self._replica = self._leader.replica
        self.own_worker: InProcessWorker | None = None
        self.wakeup = threading.Event()
        """Set whenever the trainer's thread may have something to do."""
        self._roster: Roster[RemoteWorker] = Roster()
        self._assigner: GroupAssigner[asyncio.Future[RolloutWorker]] = GroupAssigner()
        self._max_in_flight = job.samples_per_step * (1 + rl.lag)
        self._bytes_sent = 0
        self._has_loaded_engine = threading.Event()
        self._is_open = threading.Event()
        self._is_closed = False
        self._version = -1
        self._version_since = time.monotonic()
        self._step_s = 0.0
        self._leader.start_local_workers()

    @property
    def remote_workers(self) -> list[RemoteWorker]:
        return self._roster.members

    def open(self, state: TrainState, recorder: TimingRecorder, pulse: Callable[[bool], None]) -> None:
        """Workers are admitted from now on. `pulse(True)` tells the fleet that slow work begins."""
        self._logger = state.logger
        self._recorder = recorder
        self._pulse = pulse
        self._trained = self._replica.trained(FollowTrainer(state.learner.whole_replica.layout.shapes, self._lora))
        # A trainer also has a ceiling if it has offloaded without being asked to.
        self._trained.on_disk = state.sizing.ceiling_bytes is not None
        self._frozen_weights = state.learner.executor.frozen_weights_on_gpu()
        self._is_open.set()

    def accept_joiners(self, listener: socket.socket, token: str) -> Listener:
        return self._leader.accept_joiners(token, ROLLOUTS, listener)

    def close(self) -> None:
        self._is_closed = True
        self._is_open.set()
        self._leader.close()

    def check(self) -> None:
        """Raise what a local worker has failed with."""
        self._leader.check()

    def check_engine_loads(self) -> None:
        """Wait until a local worker, if there is one, has loaded its engine. Raise if it cannot."""
        while self._local_numbers and not self._has_loaded_engine.wait(_POLL_S):
            self.check()

    def take_bytes_sent(self) -> int:
        """Of weights, since the last call."""
        num_bytes = self._bytes_sent
        self._bytes_sent = 0
        return num_bytes

    def update_weights(
        self, weights: Tensor, version: int, last_needed: int, is_for_evaluation: bool, heartbeat: Callable[[], None]
    ) -> None:
        """Send the weights to each worker that is ready for them. Call it again and again, for those that are not.

        A worker that has version `last_needed` gets no later one.
        """
        self.check()
        if version != self._version:
            now = time.monotonic()
            self._step_s = now - self._version_since
            self._version_since = now
            self._version = version
        share = _OVERLAPPED_TRANSFER_SHARE if self._rl.lag else _BLOCKING_TRANSFER_SHARE
        allowed_s = max(_MIN_TRANSFER_S, self._step_s * share)
        coding = None if self._rl.weight_coding == "auto" else self._rl.weight_coding
        update = WeightUpdate(self._trained, weights, version, coding, allowed_s, is_for_evaluation, heartbeat)
        remote_workers = self.remote_workers
        for worker in remote_workers:
            if worker.version < last_needed:
                self._bytes_sent += worker.send_weights(update)
        if self._may_generate and not (remote_workers or self.own_worker):
            self.own_worker = self._load_own_worker()
        if self.own_worker and self.own_worker in self._available_workers():
            self.own_worker.load_weights(self._trained, weights, version)

    async def acquire(self, step: int, position: int, min_version: int, size: int) -> RolloutWorker:
        """A worker with weights of at least that version. It keeps room for `size` rollouts until each is released."""
        assigned: asyncio.Future[RolloutWorker] = self._loop.create_future()
        self._assigner.add(PendingGroup(step, position, min_version, size, assigned))
        self._assign()
        return await assigned

    def release(self, worker: RolloutWorker) -> None:
        worker.load -= 1
        self._assign()

    def _available_workers(self) -> list[RolloutWorker]:
        """The trainer's own engine goes on until another worker's first weights have arrived."""
        remote_workers = self.remote_workers
        if self.own_worker and all(worker.version < 0 for worker in remote_workers):
            return [self.own_worker]
        return [*remote_workers]

    def _assign(self) -> None:
        for assigned, worker in self._assigner.assign(self._available_workers(), self._max_in_flight):
            if not assigned.cancelled():
                assigned.set_result(worker)

    def _load_own_worker(self) -> InProcessWorker:
        replica = self._replica
        self._pulse(True)
        replica.load()
        # Without a share, the KV cache takes at most half of what is free. The rest is for the trainer's activations.
        max_pages = [blocks_that_fit(replica.stage) // 2] if replica.stage and not self._has_engine_share else []
        keeps_base_weights = bool(self._lora) and not self._frozen_weights
        engine = replica.engine(replica.num_kv_blocks(max_pages, keeps_base_weights))
        replica.merge_here(self._trained, self._frozen_weights)
        return InProcessWorker(self._recorder.name, self._config.max_running, self._vocab_size, engine, self._wake)

    def _wake(self) -> None:
        self.wakeup.set()
        with suppress(RuntimeError):  # The run is over.
            self._loop.call_soon_threadsafe(self._assign)

    def _attend(self, channel: WorkerChannel, ready: Ready, is_local: bool) -> None:
        """Serve one worker until it is lost, on a thread of its own."""
        self._has_loaded_engine.set()
        self._is_open.wait()
        if self._is_closed:
            return

        def make_worker(name: str) -> RemoteWorker:
            channel.name = f"worker {name}"
            return RemoteWorker(name, max(ready.max_running, 1), self._vocab_size, channel, is_local, self._wake)

        wanted_name = self._local_name(ready.name) if is_local else printable(ready.name) or "worker"
        worker = self._roster.admit(wanted_name, make_worker, reserved=[self._recorder.name])
        name = worker.name
        self._logger.event("joined", f"Worker {name} has joined.", island=name)
        self._wake()
        try:
            worker.listen()
        except PeerLost as error:
            channel.close()
            self._roster.remove(name)
            worker.mark_lost(error)
            self._wake()
            if not self._is_closed:
                self._logger.event("lost", f"{error} Its groups are generated again.", island=name)
                cause = str(error).partition(": ")[2].rstrip(".")
                self._recorder.note_lost(name, cause)

    def _local_name(self, leaders_name: str) -> str:
        """Each leader numbers its workers from 1. The run numbers its trainers first, and then all their workers."""
        index = int(leaders_name.rpartition("-")[2]) - 1
        return f"island-{self._rl.trainers + self._local_numbers[index]}"
