"""A machine that has joined a pool."""

from collections.abc import Callable
from contextlib import ExitStack

from atoll.config.serve import EngineConfig
from atoll.core.errors import UserError
from atoll.models.loading import source
from atoll.models.loading.weights import make_meta_model
from atoll.net.messages import FileOffer
from atoll.net.transport.channel import Channel
from atoll.net.waiting import start
from atoll.serving.model_info import ModelInfo
from atoll.serving.pool.measure import measure_machine
from atoll.serving.pool.member import PoolMember
from atoll.serving.pool.messages import Echo, LoadStage, PoolOffer
from atoll.serving.pool.weights import BlockWeightSource, DownloadedWeights, LocalWeights, describe_blocks
from atoll.serving.replica import ReplicaPosition, Say, ServingReplica
from atoll.serving.runner.loading import open_serving_weights
from atoll.serving.workers.channel import WorkerChannel
from atoll.serving.workers.join_config import obtain_model


class PoolJoiner:
    """It outlives a connection, and keeps its stage loaded in case it gets the same blocks again."""

    def __init__(
        self, config: EngineConfig, files: FileOffer, offer: PoolOffer, dial: Callable[[], Channel], say: Say
    ) -> None:
        if config.layout or config.prefill_workers:
            option = "--layout" if config.layout else "--prefill-workers"
            raise UserError(
                f"That server has a --pool, in which each joiner is one pipeline stage. Leave out {option}."
            )
        self._offer = offer
        self._say = say
        self._resources = ExitStack()
        folder = obtain_model(config, files, dial, say, leave_out=offer.weight_files)
        model_info = ModelInfo(config, folder)
        self._replica = ServingReplica(config, model_info, ReplicaPosition(), False, say, is_pooled=True)
        self._replica.load_draft()
        self._weights: BlockWeightSource
        if config.model and [path.name for path in source.weight_files(folder)] == offer.weight_files:
            self._weights = LocalWeights(self._resources.enter_context(open_serving_weights(config, folder)))
        else:
            meta_model = make_meta_model(model_info.model_config, config.trust_remote_code)
            self._weights = DownloadedWeights(offer.weights_key, meta_model, dial, say)
        self._report = measure_machine(config, self._replica.backend, offer)

    def run(self, channel: WorkerChannel) -> None:
        """Works until the connection ends, which raises `PeerLost`."""
        member = PoolMember(self._replica, self._weights, self._offer.codec, channel.send)
        channel.send(self._report)
        reading = start(lambda: self._read(channel, member))
        reading.add_done_callback(lambda _: member.stop(reading.exception()))
        member.run()

    def close(self) -> None:
        self._resources.close()

    def _read(self, channel: WorkerChannel, member: PoolMember) -> None:
        while True:
            message, _ = channel.receive()
            if isinstance(message, Echo):
                channel.send(message)
                continue
            if isinstance(message, LoadStage):
                place = message.place
                self._say(
                    f"This machine is stage {place.rank + 1} of {len(place.sizes)}: {describe_blocks(place.blocks)}."
                )
            member.deliver(message)
