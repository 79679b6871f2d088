"""The server of a pool. It accepts machines, sends them weights, and is a machine of the pool itself."""

import hashlib
import itertools
import math
import socket
import threading
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from weakref import WeakSet

from atoll.config.pool import PoolCodec
from atoll.config.serve import EngineConfig
from atoll.core.errors import PeerLost, UserError
from atoll.kernels.quantized.tensor import QuantizedTensor
from atoll.models.loading import source
from atoll.models.loading.weights import make_meta_model
from atoll.models.transforms import blocks
from atoll.net.files.server import FileServer
from atoll.net.messages import FileOffer, IslandMessage, JoinQuery
from atoll.net.transport.channel import Channel, WireProtocol
from atoll.net.transport.listener import Listener
from atoll.serving.model_info import ModelInfo
from atoll.serving.pool.coordinator import PoolCoordinator
from atoll.serving.pool.measure import measure_link, measure_machine
from atoll.serving.pool.member import PoolMember
from atoll.serving.pool.messages import DECODER, MachineReport, MeasuredLink, PoolOffer
from atoll.serving.pool.split import SERVER, ServingMachine, Splitter
from atoll.serving.pool.weights import LocalWeights, PartServer
from atoll.serving.replica import ReplicaPosition, Say, ServingReplica
from atoll.serving.router import Router
from atoll.serving.runner.loading import open_serving_weights
from atoll.serving.runner.meta_shard import MetaShard
from atoll.serving.runner.shard_memory import count_model_bytes
from atoll.serving.workers.channel import WorkerChannel
from atoll.serving.workers.join_config import model_files, pool_join_settings

_DEFAULT_DRAFT_TOKENS = 7
_MIN_CACHE_TOKENS = 1024
_WANTED_CACHE_TOKENS = 8192
"""Without --context and --cache-tokens, a split leaves room for a KV cache between these sizes."""
_NO_LINK = MeasuredLink(0.0, math.inf)


class PoolLeader:
    def __init__(self, config: EngineConfig, codec: PoolCodec, model_info: ModelInfo, router: Router, say: Say) -> None:
        if config.speculate is None and not (config.draft_model or config.top_pages):
            config = replace(config, speculate=_DEFAULT_DRAFT_TOKENS)
        self.replica = ServingReplica(config, model_info, ReplicaPosition(), False, say, is_pooled=True)
        self._config = replace(config, dtype=self.replica.dtype_name, batch_tokens=self.replica.batch_tokens)
        self._codec = codec
        self._model_info = model_info
        self._router = router
        self._say = say
        self._file_server = FileServer(model_files(model_info.folder))
        self._resources = ExitStack()
        self._machine_ids = itertools.count(SERVER + 1)
        self._channels = WeakSet[WorkerChannel]()
        self._is_loaded = threading.Event()

    def load(self) -> None:
        """Measures the model and this machine. Stages are loaded only once the machines can hold them all."""
        config = self._config
        replica = self.replica
        folder = self._model_info.folder
        assert replica.plan
        replica.load_draft()
        self._weights = self._resources.enter_context(open_serving_weights(config, folder))
        self._meta_model = make_meta_model(self._model_info.model_config, config.trust_remote_code)
        shard = MetaShard(replica.pool_stage_config, folder, self._weights, replica.plan, 0, replica.backend)
        model_bytes = count_model_bytes(shard)
        del shard
        report = measure_machine(config, replica.backend, self._offer(""))

        context = self._model_info.context
        min_tokens = config.cache_tokens or config.context or min(context, _MIN_CACHE_TOKENS)
        if config.context and config.context > min_tokens:
            raise UserError(
                f"--context {config.context} does not fit in --cache-tokens {min_tokens}. Raise the latter."
            )
        wanted_tokens = config.cache_tokens or min(context, _WANTED_CACHE_TOKENS)
        splitter = Splitter(model_bytes, report.bytes_per_weight, min_tokens, wanted_tokens)
        self._coordinator = PoolCoordinator(splitter, self._router, replica.wanted_kv_blocks(), self._say)
        self._resources.callback(self._coordinator.close)
        send = partial(self._coordinator.on_message, SERVER)
        self._member = PoolMember(replica, LocalWeights(self._weights), self._codec, send)
        self._coordinator.add_machine(ServingMachine(SERVER, report, _NO_LINK), "the server", self._member.deliver)
        self._is_loaded.set()

    def accept_joiners(self, token: str, protocol: WireProtocol, port: socket.socket | None = None) -> Listener:
        listener = Listener(port, token, protocol, self._on_connection, lambda _, message, **__: self._say(message))
        self._resources.callback(listener.close)
        return listener

    def run(self) -> None:
        """Computes this machine's stages, until `stop`."""
        self._member.run()

    def stop(self) -> None:
        """Any thread may call it."""
        self._coordinator.close()
        self._member.stop()

    def close(self) -> None:
        self._resources.close()
        for channel in list(self._channels):
            channel.dismiss()

    def _offer(self, weights_key: str) -> PoolOffer:
        names = {module: name for name, module in self._meta_model.named_modules()}
        block = blocks(self._meta_model)[-1]
        stored = [self._weights[name] for name, _ in block.named_parameters(names[block])]
        largest = max(stored, key=lambda tensor: tensor.numel())
        dtype_name = None if isinstance(largest, QuantizedTensor) else str(largest.dtype).removeprefix("torch.")
        weight_files = [path.name for path in source.weight_files(self._model_info.folder)]
        return PoolOffer(self._codec, weights_key, weight_files, dtype_name, sum(each.numel() for each in stored))

    @cached_property
    def _weights_key(self) -> str:
        """A model without files has random weights, which follow from the seed."""
        digests = sorted((name, info.sha256) for name, info in self._file_server.catalog().items())
        seed = None if source.weight_files(self._model_info.folder) else self._config.seed
        return hashlib.sha256(repr((digests, seed)).encode()).hexdigest()

    @cached_property
    def _part_server(self) -> PartServer:
        return PartServer(self._weights_key, self._weights, self._meta_model)

    def _on_connection(self, connection: Channel, first_message: IslandMessage) -> None:
        """A machine connects to join, to download the model's small files, or to download weights."""
        self._is_loaded.wait()
        try:
            files = self._file_server.catalog()
            host = connection.peer_host
        except OSError:
            connection.close()
            return
        if isinstance(first_message, JoinQuery):
            settings = pool_join_settings(self._config, self._offer(self._weights_key))
            connection.post(FileOffer("worker", settings, files, []))
            self._serve_joiner(connection, host)
        elif self._part_server.offers(first_message):
            self._part_server.serve(connection, first_message)
        else:
            self._file_server.serve(connection, first_message)

    def _serve_joiner(self, connection: Channel, host: str) -> None:
        machine_id = next(self._machine_ids)
        name = f"joiner {machine_id} at {host}"
        channel = WorkerChannel(connection, name, self._config.failure_timeout, decoder=DECODER)
        self._channels.add(channel)
        try:
            report = channel.expect(MachineReport)
            link = measure_link(channel)
        except PeerLost:
            return
        self._say(
            f"Joiner {machine_id} at {host} has {max(report.memory_bytes, 0) / 1e6:,.0f} MB for a stage, "
            f"and a link of {link.bytes_per_s * 8 / 1e6:,.1f} Mbit/s "
            f"with a round trip of {link.round_trip_s * 1e3:,.0f} ms."
        )
        self._coordinator.add_machine(ServingMachine(machine_id, report, link), name, channel.send)
        try:
            while True:
                self._coordinator.on_message(machine_id, channel.receive()[0])
        except PeerLost as error:
            self._coordinator.remove_machine(machine_id, str(error))
