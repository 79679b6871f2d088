"""A model at work: this process's replica, those that it starts or that join, and the router over them."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import TypeVar

from atoll.config.serve import EngineConfig
from atoll.core.errors import PeerLost, UserError
from atoll.models.source import require_weights
from atoll.net.waiting import start
from atoll.serving.adapters import resolve
from atoll.serving.messages import EngineReport
from atoll.serving.model_info import ModelInfo
from atoll.serving.replica import ReplicaPosition, Say, under_ceiling
from atoll.serving.router import NoReplica, RoutedReplica, Router
from atoll.serving.runner.parallel_plan import degrees_of
from atoll.serving.workers.channel import Ready, WorkerChannel
from atoll.serving.workers.leader import ReplicaLeader

T = TypeVar("T")


class Service:
    def __init__(self, config: EngineConfig, say: Say, num_remote: int = 0) -> None:
        degrees = degrees_of(config)
        if (config.prefill_workers or 0) >= degrees.dp:
            raise UserError(
                f"--prefill-workers {config.prefill_workers} leaves no replica to write the answers. "
                f"Add --layout dp={(config.prefill_workers or 0) + 1}."
            )
        if num_remote >= degrees.size // degrees.dp:
            raise UserError(
                f"--remote-ranks {num_remote} needs more ranks than that, as in --layout tp={num_remote + 1}."
            )
        self._config = config
        self._say = say
        self._num_replicas = degrees.dp
        self.model_info = ModelInfo(config, require_weights(resolve(config)))
        self.router = Router(say)
        place = ReplicaPosition(0, degrees.size - num_remote)
        self.leader = ReplicaLeader(config, self.model_info, place, say, num_remote, self._attend)

    def run(self, client: Callable[[], T]) -> T:
        """The model computes on this thread for as long as `client` runs on another."""
        with under_ceiling(self._config, self._say), closing(self.leader):
            self.leader.load()
            (result := start(client)).add_done_callback(lambda _: self.leader.stop())
            try:
                self._lead()
            except BaseException as error:
                self.router.close(f"The server has failed: {error}" if isinstance(error, Exception) else "Stopped.")
                result.exception()
                raise
            self.router.close("Stopped.")
            return result.result()

    def wait_until_ready(self) -> None:
        router = self.router
        with router.changed:
            router.changed.wait_for(lambda: len(router.members) >= self._num_replicas or router.closed)
        if router.closed:
            raise NoReplica(router.closed)

    def _lead(self) -> None:
        while engine := self.leader.next_engine():
            self.router.add(member := RoutedReplica(engine.send, engine.context))
            try:
                engine.run(partial(self.router.hear, member))
            except PeerLost as error:
                self.router.lose(member, str(error))

    def _attend(self, channel: WorkerChannel, ready: Ready, _is_local: bool) -> None:
        """To a replica in another process, for as long as it lasts."""
        member = RoutedReplica(channel.send_all, ready.size, ready.prefills)
        self.router.add(member)
        try:
            while True:
                self.router.hear(member, channel.expect(EngineReport))
        except PeerLost as error:
            self.router.lose(member, str(error))
