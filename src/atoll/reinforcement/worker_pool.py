"""The workers of a run as they come and go, and the weights that each is sent."""

import asyncio
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from atoll.config.rl import RlConfig
from atoll.config.serve import FollowerConfig
from atoll.core.errors import PeerLost
from atoll.core.progress import ProgressDisplay
from atoll.core.text import printable
from atoll.net.transport.roster import Roster
from atoll.reinforcement.assignment import GroupAssigner, PendingGroup
from atoll.reinforcement.job import RlJob
from atoll.reinforcement.workers import InProcessWorker, RemoteWorker, RolloutWorker
from atoll.serving.messages import FollowTrainer
from atoll.serving.model_info import ModelInfo
from atoll.serving.replica import ReplicaPosition, pages_that_fit
from atoll.serving.workers.channel import Ready, WorkerChannel
from atoll.serving.workers.join_config import ROLLOUTS
from atoll.serving.workers.leader import ReplicaLeader
from atoll.training.adapter_options import adapters
from atoll.training.state import TrainState
from atoll.training.telemetry.recorder import TimingRecorder

_RUNNING_ON_CPU = 32
_RUNNING_OTHERWISE = 256
_LEAST_TRANSFER_S, _OPEN_SHARE, _HIDDEN_SHARE = 0.25, 0.1, 0.5
"""How long weights may travel: a share of a step, by whether the trainer waits for them."""


def engine_config(rl: RlConfig, device: torch.device) -> FollowerConfig:
    """What a machine decides for itself."""
    return FollowerConfig(
        dtype=rl.dtype,
        kernels=rl.kernels,
        threads=rl.threads,
        max_running=rl.max_running or (_RUNNING_ON_CPU if device.type == "cpu" else _RUNNING_OTHERWISE),
        failure_timeout=rl.failure_timeout,
        trust_remote_code=rl.trust_remote_code,
    )


class WorkerPool:
    """With no worker there, the trainer loads an engine of its own. Only its thread touches the weights."""

    def __init__(self, job: RlJob, device: torch.device, loop: asyncio.AbstractEventLoop) -> None:
        self._rl = job.rl
        self._loop = loop
        self._model_info = job.model_info
        longest = max(int(corpus.lengths.max()) for corpus in (job.corpus, job.eval_corpus) if corpus)
        layout = f"dp={job.rl.islands}"
        self._lora = adapters(job.config, job.inputs.folder)
        self._config = replace(engine_config(job.rl, device), seed=job.config.seed, context=longest, layout=layout)
        model_info = ModelInfo(self._config, job.inputs.folder)
        self._leader = ReplicaLeader(
            self._config, model_info, ReplicaPosition(0, job.rl.islands), ProgressDisplay().say, attend=self._attend
        )
        self._roster: Roster[RemoteWorker] = Roster()
        self.own: InProcessWorker | None = None
        self.news = threading.Event()
        """Set whenever the trainer's thread may have something to do."""
        self.bytes_sent = 0
        self._seats: GroupAssigner[asyncio.Future[RolloutWorker]] = GroupAssigner()
        self._answers_under_way = job.order.batch * job.rl.group_size * (1 + job.rl.lag)
        self._is_open = threading.Event()
        self._is_closed = False
        self._version = -1
        self._changed_at = time.monotonic()
        self._step_s = 0.0
        self._leader.start_children()

    @property
    def remotes(self) -> list[RemoteWorker]:
        return self._roster.members

    def open(self, state: TrainState, recorder: TimingRecorder, pulse: Callable[[bool], None]) -> None:
        """`pulse(True)` tells the fleet that slow work begins."""
        self._logger = state.logger
        self._recorder = recorder
        self._pulse = pulse
        replica = state.learner.replica
        self._trained = self._leader.replica.trained(FollowTrainer(replica.layout.shapes, self._lora))
        self._is_open.set()

    def accept_joiners(self, port: socket.socket, token: str) -> None:
        self._leader.accept_joiners(token, ROLLOUTS, port)

    def close(self) -> None:
        self._is_closed = True
        self._is_open.set()
        self._leader.close()

    def check(self) -> None:
        self._leader.check()

    def bring(self, weights: Tensor, version: int, needed: int, is_measured: bool) -> None:
        """Call it again and again: it does what is due for each worker, and waits for none.

        A worker with the `needed` version gets no later one. Weights that `is_measured` must arrive nearly whole.
        """
        self.check()
        if version != self._version:
            now = time.monotonic()
            self._version, self._changed_at, self._step_s = version, now, now - self._changed_at
        allowed_s = max(_LEAST_TRANSFER_S, self._step_s * (_HIDDEN_SHARE if self._rl.lag else _OPEN_SHARE))
        wanted = None if self._rl.weight_coding == "auto" else self._rl.weight_coding
        for worker in (remotes := self.remotes):
            if worker.version < needed:
                self.bytes_sent += worker.bring(self._trained, weights, version, wanted, allowed_s, is_measured)
        if not remotes or (self.own and self.own in self._able()):
            self._own().bring(self._trained, weights, version)

    async def seat(self, step: int, place: int, version: int, size: int) -> RolloutWorker:
        """A worker with at least that version, which keeps room for so many answers until each is `done`."""
        self._seats.add(PendingGroup(step, place, version, size, seated := self._loop.create_future()))
        self._assign()
        return await seated

    def done(self, worker: RolloutWorker) -> None:
        worker.load -= 1
        self._assign()

    def _able(self) -> list[RolloutWorker]:
        """The trainer's own engine goes on until a newcomer's first weights have arrived."""
        remotes = self.remotes
        return [self.own] if self.own and all(worker.version < 0 for worker in remotes) else [*remotes]

    def _assign(self) -> None:
        for seated, worker in self._seats.assign(self._able(), self._answers_under_way):
            if not seated.cancelled():
                seated.set_result(worker)

    def _own(self) -> InProcessWorker:
        if not self.own:
            replica = self._leader.replica
            name = self._recorder.name
            self._pulse(True)
            replica.load()
            # The other half is for the trainer's passes.
            engine = replica.engine(replica.count_pages([pages_that_fit(replica.stage) // 2] if replica.stage else []))
            self.own = InProcessWorker(
                name, self._config.max_running, self._model_info.vocabulary, engine, self._on_news
            )
        return self.own

    def _on_news(self) -> None:
        self.news.set()
        with suppress(RuntimeError):  # The run is over.
            self._loop.call_soon_threadsafe(self._assign)

    def _attend(self, channel: WorkerChannel, ready: Ready, is_local: bool) -> None:
        self._is_open.wait()
        if self._is_closed:
            return
        logger = self._logger
        vocabulary = self._model_info.vocabulary

        def make_worker(name: str) -> RemoteWorker:
            channel.name = f"worker {name}"
            return RemoteWorker(name, max(ready.max_running, 1), vocabulary, channel, is_local, self._on_news)

        wish = printable(ready.name) or "worker"
        worker = self._roster.admit(wish, make_worker, reserved=[self._recorder.name])
        name = worker.name
        logger.event("joined", f"Worker {name} has joined.", island=name)
        self._on_news()
        try:
            worker.listen()
        except PeerLost as error:
            channel.close()
            self._roster.remove(name)
            worker.lose(error)
            self._on_news()
            if not self._is_closed:
                logger.event("lost", f"{error} Its groups are written again.", island=name)
                self._recorder.note_lost(name, str(error).partition(": ")[2].rstrip("."))
