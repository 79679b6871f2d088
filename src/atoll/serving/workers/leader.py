"""Rank 0 of a replica, which the other ranks and any further replicas connect to."""

import secrets
import socket
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakSet

from atoll.config.serve import EngineConfig
from atoll.core.errors import AtollError, PeerLost
from atoll.net import address as addresses
from atoll.net.collectives.nccl import gpu_id
from atoll.net.files.server import FileServer
from atoll.net.messages import FileOffer, IslandMessage, JoinQuery
from atoll.net.transport.channel import Channel, WireProtocol
from atoll.net.transport.listener import Listener
from atoll.runtime.oom import require_memory_for
from atoll.serving.engine import Engine
from atoll.serving.model_info import ModelInfo
from atoll.serving.replica import ReplicaPosition, Say, ServingReplica
from atoll.serving.runner.parallel_plan import degrees_of
from atoll.serving.workers.channel import AllocateKVCache, ConnectGpus, Ready, WorkerChannel
from atoll.serving.workers.children import LocalWorkers
from atoll.serving.workers.context_parallel import ContextRunner
from atoll.serving.workers.gpu_group import GpuGroup
from atoll.serving.workers.join_config import SERVING, describe_role, engine_options, join_settings, model_files
from atoll.serving.workers.multi_rank import MultiRankRunner
from atoll.serving.workers.rank_slots import RankSlots, ReadyRank

_POLL_S = 0.2


class ReplicaLeader:
    """Starts the local workers, accepts those that connect, and builds an engine whenever all ranks are ready."""

    def __init__(
        self,
        config: EngineConfig,
        model_info: ModelInfo,
        position: ReplicaPosition,
        say: Say,
        num_remote_ranks: int = 0,
        on_replica: Callable[[WorkerChannel, Ready, bool], None] = lambda *_: None,
        first_worker_index: int | None = None,
    ) -> None:
        """`on_replica` is given each further replica, on a thread of its own, and whether this process started it.

        Among the machine's processes, the local workers start at `first_worker_index`, by default right after this one.
        """
        self._degrees = degrees_of(config)
        self._ranks_per_replica = self._degrees.size // self._degrees.dp
        self._model_info = model_info
        self._position = position
        self._first_worker_index = position.index + 1 if first_worker_index is None else first_worker_index
        self._say = say
        self._on_replica = on_replica
        self._num_remote_ranks = num_remote_ranks
        self.replica = ServingReplica(config, model_info, position, bool(num_remote_ranks), say)
        self._config = replace(config, dtype=self.replica.dtype_name, batch_tokens=self.replica.batch_tokens)
        self._slots = RankSlots(self._ranks_per_replica, num_remote_ranks)
        self._local_workers = LocalWorkers(self._fail)
        self._file_server = FileServer(model_files(model_info.folder))
        self._stopped = threading.Event()
        self._listeners = list[Listener]()
        self._channels = WeakSet[WorkerChannel]()
        self._ranks: dict[int, ReadyRank] = {}
        """Those of the current engine."""
        self._gpu_groups: dict[int, GpuGroup] = {}
        """Of the current engine, by the first rank of their pipeline stage."""
        self._gpu_resources = ExitStack()
        self._engine: Engine | None = None
        self._failure: AtollError | None = None

    def load(self) -> None:
        self.start_local_workers()
        self.replica.load()

    def start_local_workers(self) -> None:
        """Starts the other local ranks of this replica, and rank 0 of each further replica."""
        degrees = self._degrees
        if not self._slots.local and degrees.dp == 1:
            return
        num_workers = degrees.size - self._num_remote_ranks - 1
        require_memory_for(num_workers, f"A layout of {num_workers + 1} local processes")
        listener = socket.create_server(("127.0.0.1", 0))
        secret = secrets.token_hex(16)
        self._listeners.append(Listener(listener, secret, SERVING, partial(self._on_connection, True), self._log))
        address = addresses.join(*listener.getsockname())
        other_leaders = range(self._ranks_per_replica, degrees.size, self._ranks_per_replica)
        for number in [*self._slots.local, *other_leaders]:
            self._local_workers.start(number, self._worker_settings(number) | {"address": address, "secret": secret})

    def accept_joiners(self, token: str, protocol: WireProtocol, port: socket.socket | None = None) -> Listener:
        listener = Listener(port, token, protocol, partial(self._on_connection, False), self._log)
        self._listeners.append(listener)
        return listener

    def next_engine(self) -> Engine | None:
        """Disconnects the last engine's ranks, and waits until all ranks are ready. Returns None after `stop`."""
        ranks = None
        tries_nccl = True
        while ranks is None and not self._stopped.is_set():
            self._disconnect_ranks()
            ranks = self._slots.wait_for_all(_POLL_S)
            self._ranks = ranks or {}
            if ranks and tries_nccl:
                try:
                    self._connect_gpus()
                except PeerLost as error:
                    self._say(f"{error} The ranks will all-reduce through the host, which is slower.")
                    tries_nccl = False
                    ranks = None
        self.check()
        if self._stopped.is_set() or ranks is None:
            return None
        channels = [ready.channel for ready in ranks.values()]
        limits = [ready.max_blocks for ready in ranks.values()]
        num_blocks = self.replica.num_kv_blocks(limits, keeps_base_weights=self._config.changes)
        for channel in channels:
            channel.send(AllocateKVCache(num_blocks))
        self._engine = self.replica.engine(num_blocks, self._multi_rank_runner(channels))
        if self._stopped.is_set():
            self._engine.stop()
        return self._engine

    def check(self) -> None:
        """Raises the error with which a local worker has failed, if any."""
        if self._failure:
            raise self._failure

    def stop(self) -> None:
        """Any thread may call it."""
        self._stopped.set()
        if self._engine:
            self._engine.stop()

    def close(self) -> None:
        self.stop()
        self._local_workers.close()
        for listener in self._listeners:
            listener.close()
        for channel in list(self._channels):
            channel.dismiss()
        self._gpu_resources.close()

    def _disconnect_ranks(self) -> None:
        while self._ranks:
            rank, ready = self._ranks.popitem()
            self._slots.vacate(rank, ready.channel)
        self._gpu_resources.close()
        self._gpu_groups = {}

    def _connect_gpus(self) -> None:
        """Gives a `GpuGroup` to each stage whose ranks all have a GPU of their own on this machine."""
        tp = self._degrees.tp
        if tp == 1:
            return
        device = self.replica.device
        gpus = [gpu_id(device), *(ready.gpu for ready in self._ranks.values())]
        for first in range(0, len(gpus), tp):
            if len(set(gpus[first : first + tp]) - {None}) < tp:
                continue
            folder = self._gpu_resources.enter_context(tempfile.TemporaryDirectory(prefix="atoll-ranks-"))
            store_path = str(Path(folder, "store"))
            channels = [self._ranks[rank].channel for rank in range(first, first + tp) if rank]
            group = self._gpu_resources.enter_context(closing(GpuGroup(channels)))
            for channel in channels:
                channel.send(ConnectGpus(store_path))
            if first == 0:
                group.connect(store_path, 0, tp, device)
            group.confirm()
            self._gpu_groups[first] = group

    def _worker_settings(self, number: int) -> dict[str, Any]:
        """A worker's `number` is its rank among those of all replicas."""
        prefill_only = number >= self._degrees.size - (self._config.prefill_workers or 0)
        overrides = {"layout": str(replace(self._degrees, dp=1)), "prefill_workers": 1 if prefill_only else None}
        index = self._first_worker_index + number - 1
        if number >= self._ranks_per_replica:
            index -= self._num_remote_ranks
        return {
            "config": engine_options(self._config) | overrides,
            "place": [index, self._position.count, self._position.gpu_bytes],
            "number": number,
            "folder": str(self._model_info.folder),
        }

    def _multi_rank_runner(self, channels: list[WorkerChannel]) -> MultiRankRunner | None:
        replica = self.replica
        if not (channels and replica.stage and replica.plan):
            return None
        if self._degrees.cp > 1:
            return ContextRunner(replica.stage, replica.plan, channels)
        return MultiRankRunner(replica.stage, replica.plan, channels, self._gpu_groups)

    def _on_connection(self, is_local: bool, connection: Channel, first_message: IslandMessage) -> None:
        """A worker connects to join, or to download the model's files."""
        if not isinstance(first_message, JoinQuery):
            self._file_server.serve(connection, first_message)
            return
        given = first_message.name
        number = int(given) if given.isdecimal() and len(given) < 9 else 0
        try:
            files = {} if is_local else self._file_server.catalog()
            host = connection.peer_host
        except OSError:
            connection.close()
            return

        # Rank 0 means that the worker is a replica of its own.
        if is_local:
            rank = number if number in self._slots.local else 0
            name = f"worker {number}"
            on_silent = partial(self._local_workers.kill, number)
        else:
            rank = self._slots.claim(number)
            name = f"the joiner at {host}"
            on_silent = None
        connection.post(FileOffer("worker", join_settings(self._config, rank, self.replica.plan), files, []))
        channel = WorkerChannel(connection, name, self._config.failure_timeout, on_silent)
        self._channels.add(channel)

        try:
            ready = channel.expect(Ready)
            if not is_local:
                self._say(f"The joiner at {host} is ready, as {describe_role(rank)}.")
            if rank:
                self._slots.fill(rank, ReadyRank(channel, ready.size, ready.gpu if is_local else None))
            else:
                self._on_replica(channel, ready, is_local)
        except PeerLost:
            self._slots.vacate(rank, channel)

    def _fail(self, error: AtollError) -> None:
        self._failure = error
        self.stop()

    def _log(self, _kind: str, message: str, **_: object) -> None:
        self._say(message)
