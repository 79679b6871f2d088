"""A replica's first process: it starts local workers, seats those that call, and makes an engine when all are there."""

import secrets
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from weakref import WeakSet

from atoll.config.serve import EngineConfig
from atoll.core.errors import AtollError, PeerLost
from atoll.core.oom import require_memory_for
from atoll.net import address as addresses
from atoll.net.files.server import FileServer
from atoll.net.messages import FileOffer, IslandMessage, JoinQuery
from atoll.net.transport.channel import Channel, WireProtocol
from atoll.net.transport.listener import Listener
from atoll.serving.engine import Engine
from atoll.serving.model_info import ModelInfo
from atoll.serving.replica import ReplicaPosition, Say, ServingReplica
from atoll.serving.runner.parallel_plan import degrees_of
from atoll.serving.workers.channel import OpenReplica, Ready, WorkerChannel
from atoll.serving.workers.children import LocalWorkers
from atoll.serving.workers.context import ContextRunner
from atoll.serving.workers.join_config import SERVING, engine_options, model_files, terms_for
from atoll.serving.workers.multi_rank import MultiRankRunner
from atoll.serving.workers.rank_slots import RankSlots

_POLL_S = 0.2


class ReplicaLeader:
    def __init__(
        self,
        config: EngineConfig,
        model_info: ModelInfo,
        place: ReplicaPosition,
        say: Say,
        num_remote: int = 0,
        attend: Callable[[WorkerChannel, Ready, bool], None] = lambda *_: None,
    ) -> None:
        """`attend` is given each further replica, on a thread of its own, and whether this process started it."""
        self._degrees = degrees_of(config)
        self._model_info = model_info
        self._place = place
        self._say = say
        self._attend = attend
        self._num_remote = num_remote
        self.replica = ServingReplica(config, model_info, place, bool(num_remote), say)
        self._config = replace(config, dtype=self.replica.dtype_name)
        self._seats = RankSlots(self._degrees.size // self._degrees.dp, num_remote)
        self._children = LocalWorkers(self._fail)
        self._library = FileServer(model_files(model_info.folder))
        self._stopped = threading.Event()
        self._listeners = list[Listener]()
        self._channels = WeakSet[WorkerChannel]()
        self._crew: dict[int, tuple[WorkerChannel, int]] = {}
        self._engine: Engine | None = None
        self._failure: AtollError | None = None

    def load(self) -> None:
        self.start_children()
        self.replica.load()

    def check(self) -> None:
        """It raises what a local worker has failed with."""
        if self._failure:
            raise self._failure

    def accept_joiners(self, token: str, protocol: WireProtocol, port: socket.socket | None = None) -> Listener:
        listener = Listener(port, token, protocol, partial(self._receive, False), self._report)
        self._listeners.append(listener)
        return listener

    def next_engine(self) -> Engine | None:
        """It waits for the ranks. It gives None after `stop`."""
        crew = None
        while crew is None and not self._stopped.is_set():
            while self._crew:
                rank, (channel, _) = self._crew.popitem()
                self._seats.vacate(rank, channel)
            crew = self._seats.gather(_POLL_S)
        self.check()
        if self._stopped.is_set() or crew is None:
            return None
        self._crew, replica, channels = crew, self.replica, [channel for channel, _ in crew.values()]
        num_pages = replica.count_pages([fit for _, fit in crew.values()])
        for channel in channels:
            channel.send(OpenReplica(num_pages))
        kind = ContextRunner if self._degrees.cp > 1 else MultiRankRunner
        runner = (
            kind(replica.stage, replica.division, channels) if crew and replica.stage and replica.division else None
        )
        self._engine = replica.engine(num_pages, runner)
        if self._stopped.is_set():
            self._engine.stop()
        return self._engine

    def stop(self) -> None:
        """From any thread."""
        self._stopped.set()
        if self._engine:
            self._engine.stop()

    def close(self) -> None:
        self.stop()
        self._children.close()
        for listener in self._listeners:
            listener.close()
        for channel in list(self._channels):
            channel.dismiss()

    def _fail(self, error: AtollError) -> None:
        self._failure = error
        self.stop()

    def start_children(self) -> None:
        """A child's number is its rank, or above all ranks for a replica."""
        degrees = self._degrees
        config = self._config
        place = self._place
        if not self._seats.local and degrees.dp == 1:
            return
        num_children = degrees.size - self._num_remote - 1
        require_memory_for(num_children, f"A layout of {num_children + 1} local processes")
        listener = socket.create_server(("127.0.0.1", 0))
        secret = secrets.token_hex(16)
        self._listeners.append(Listener(listener, secret, SERVING, partial(self._receive, True), self._report))
        size = degrees.size // degrees.dp
        address = addresses.join(*listener.getsockname())
        for number in [*self._seats.local, *range(size, degrees.size, size)]:
            prefills = number >= degrees.size - (config.prefill_workers or 0)
            own = {"layout": str(replace(degrees, dp=1)), "prefill_workers": 1 if prefills else None}
            index = place.index + number - self._num_remote * (number >= size)
            orders = {"config": engine_options(config) | own, "place": [index, place.count], "number": number}
            self._children.start(
                number, orders | {"address": address, "secret": secret, "folder": str(self._model_info.folder)}
            )

    def _report(self, _kind: str, message: str, **_: object) -> None:
        self._say(message)

    def _receive(self, is_local: bool, connection: Channel, purpose: IslandMessage) -> None:
        if not isinstance(purpose, JoinQuery):
            return self._library.serve(connection, purpose)
        wish = int(purpose.name) if purpose.name.isdecimal() and len(purpose.name) < 9 else 0
        try:
            files = {} if is_local else self._library.catalogue()
            host = connection.socket.getpeername()[0]
        except OSError:
            return connection.close()
        rank = wish * (wish in self._seats.local) if is_local else self._seats.claim(wish)
        connection.post(FileOffer("worker", terms_for(self._config, rank, self.replica.division), files, []))
        name = f"worker {wish}" if is_local else f"the joiner at {host}"
        on_silent = partial(self._children.kill, wish) if is_local else None
        self._channels.add(channel := WorkerChannel(connection, name, self._config.failure_timeout, on_silent))
        with suppress(PeerLost):
            ready = channel.expect(Ready)
            if not is_local:
                self._say(f"The joiner at {host} is ready, as {f'rank {rank}' if rank else 'a replica'}.")
            return self._seats.fill(rank, channel, ready.size) if rank else self._attend(channel, ready, is_local)
        self._seats.vacate(rank, channel)
