"""Everything between a client and the model: this process's replica, the others, and the router over them."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import TypeVar

from atoll.config.pool import PoolOptions
from atoll.config.serve import EngineConfig
from atoll.core.errors import PeerLost, UserError
from atoll.net.waiting import start
from atoll.serving.messages import EngineReport
from atoll.serving.model_info import ModelInfo
from atoll.serving.pool.leader import PoolLeader
from atoll.serving.replica import Say, first_position, under_memory_limit
from atoll.serving.router import NoReplica, RoutedReplica, Router
from atoll.serving.runner.parallel_plan import degrees_of
from atoll.serving.served_folder import served_folder
from atoll.serving.workers.channel import Ready, WorkerChannel
from atoll.serving.workers.leader import ReplicaLeader

T = TypeVar("T")


class Service:
    """A served model. The HTTP server and `atoll generate` are its clients, and submit requests to `router`."""

    def __init__(self, config: EngineConfig, say: Say, num_remote_ranks: int = 0) -> None:
        degrees = degrees_of(config)
        num_prefill_replicas = config.prefill_workers or 0
        if num_prefill_replicas >= degrees.dp:
            raise UserError(
                f"--prefill-workers {num_prefill_replicas} leaves no replica to decode. "
                f"Add --layout dp={num_prefill_replicas + 1}."
            )
        if num_remote_ranks >= degrees.size // degrees.dp:
            raise UserError(
                f"--remote-ranks {num_remote_ranks} needs more ranks than that, "
                f"as in --layout tp={num_remote_ranks + 1}."
            )
        self._config = config
        self._say = say
        self._num_replicas = degrees.dp
        self.model_info = ModelInfo(config, served_folder(config, say))
        self.leader: ReplicaLeader | PoolLeader
        if isinstance(config, PoolOptions) and config.pool:
            self.router = Router(say, keeps_requests=True)
            self.leader = PoolLeader(config, config.pool_codec, self.model_info, self.router, say)
        else:
            self.router = Router(say)
            position = first_position(config, degrees.size - num_remote_ranks)
            self.leader = ReplicaLeader(config, self.model_info, position, say, num_remote_ranks, self._relay_reports)

    def run(self, client: Callable[[], T]) -> T:
        """Runs the engine on this thread for as long as `client` runs on another, and returns the client's result."""
        with under_memory_limit(self._config, self._say), closing(self.leader):
            self.leader.load()
            result = start(client)
            result.add_done_callback(lambda _: self.leader.stop())
            try:
                if isinstance(self.leader, PoolLeader):
                    self.leader.run()
                else:
                    self._run_own_replica(self.leader)
            except BaseException as error:
                self.router.close(f"The server has failed: {error}" if isinstance(error, Exception) else "Stopped.")
                result.exception()  # Waits for the client to end.
                raise
            self.router.close("Stopped.")
            return result.result()

    def wait_until_ready(self) -> None:
        router = self.router
        with router.changed:
            router.changed.wait_for(lambda: len(router.replicas) >= self._num_replicas or router.closed_reason)
        if router.closed_reason:
            raise NoReplica(router.closed_reason)

    def _run_own_replica(self, leader: ReplicaLeader) -> None:
        """After the loss of a rank, a new engine starts once all ranks are back."""
        while engine := leader.next_engine():
            replica = RoutedReplica(engine.send, engine.context)
            self.router.add_replica(replica)
            try:
                engine.run(partial(self.router.on_report, replica))
            except PeerLost as error:
                self.router.remove_replica(replica, str(error))

    def _relay_reports(self, channel: WorkerChannel, ready: Ready, _is_local: bool) -> None:
        """Connects a replica in another process to the router, until it is lost."""
        replica = RoutedReplica(channel.send_all, ready.size, ready.prefill_only)
        self.router.add_replica(replica)
        try:
            while True:
                self.router.on_report(replica, channel.expect(EngineReport))
        except PeerLost as error:
            self.router.remove_replica(replica, str(error))
