"""A process that works for a server: as a rank of its replica, or as another replica."""

import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import torch

from atoll.config.serve import EngineConfig
from atoll.core.device import side_thread
from atoll.core.errors import AtollError, PeerLost, UserError, describe
from atoll.net.messages import FileOffer, JoinQuery
from atoll.net.transport.channel import Channel, WireProtocol, unexpected
from atoll.net.transport.handshake import dial
from atoll.serving.engine import Engine
from atoll.serving.messages import Cancel, FollowTrainer, Request, SetAdapter, SetWeights, SwapWeights, WeightChange
from atoll.serving.model_info import ModelInfo
from atoll.serving.replica import (
    ReplicaPosition,
    Say,
    ServingReplica,
    choose_arithmetic,
    load_host,
    load_stage,
    pages_that_fit,
    under_ceiling,
)
from atoll.serving.runner.experts import ExpertHost
from atoll.serving.runner.parallel_plan import ServingPlan
from atoll.serving.runner.stage import Stage
from atoll.serving.weight_sync import apply
from atoll.serving.workers.channel import (
    Dismissed,
    ForwardStep,
    KVPages,
    OpenReplica,
    PartialSum,
    Ping,
    Ready,
    RoutedTokens,
    StepDone,
    WeightChunk,
    WorkerChannel,
)
from atoll.serving.workers.context import help_with
from atoll.serving.workers.join_config import SERVING, WorkerJoinConfig, obtain_model, read_terms
from atoll.serving.workers.leader import ReplicaLeader
from atoll.serving.workers.star import StarSpoke

PATIENCE_S = 60.0
"""For how long a server that does not answer is called."""
_ANSWER_S = 3600.0
"""A server takes calls only once it has loaded its own part."""


@dataclass(frozen=True)
class LeaderAddress:
    address: str
    token: str | None
    protocol: WireProtocol = SERVING

    def __call__(self) -> Channel:
        return dial(self.address, self.token, self.protocol, answer_s=_ANSWER_S)


class ServingWorker:
    """It calls again when it loses the server, and keeps what it has loaded if its part stays the same."""

    def __init__(
        self, config: EngineConfig, call: LeaderAddress, place: ReplicaPosition, say: Say, folder: Path | None = None
    ) -> None:
        self._config = config
        self._call = call
        self._place = place
        self._say = say
        self._folder = folder
        self.on_ready: Callable[[], None] = lambda: None
        self.name = ""
        self._part: Stage | ExpertHost | ReplicaLeader | None = None
        self._offer = FileOffer("none", {}, {}, [])
        self._holding = ExitStack()

    def work(self, wish: int = 0) -> None:
        """Until the server stops."""
        with under_ceiling(self._config, self._say), self._holding:
            while True:
                connection, offer = self._enquire(wish)
                terms, config = read_terms(offer, self._config)
                wish = wish if self._folder else terms.rank
                with closing(WorkerChannel(connection, "the server", config.failure_timeout)) as channel:
                    try:
                        self._serve(channel, offer, terms, config)
                    except Dismissed:
                        return
                    except PeerLost as error:
                        self._say(f"{error} Calling again.")

    def _enquire(self, wish: int) -> tuple[Channel, FileOffer]:
        deadline = time.monotonic() + PATIENCE_S
        while True:
            try:
                (connection := self._call()).send(JoinQuery(str(wish), True))
                if not isinstance(offer := connection.receive(_ANSWER_S), FileOffer):
                    raise unexpected(offer)
                return connection, offer
            except OSError as error:
                if time.monotonic() > deadline:
                    kind = AtollError if self._part else UserError
                    raise kind(f"No server answers at {self._call.address}: {describe(error)}.") from None
                time.sleep(0.5)

    def _serve(self, channel: WorkerChannel, offer: FileOffer, terms: WorkerJoinConfig, config: EngineConfig) -> None:
        if offer != self._offer:
            self._holding.close()
            self._part, folder = None, self._folder or obtain_model(self._config, offer, self._call, self._say)
            if terms.division:
                place = self._place if self._folder else ReplicaPosition()
                arithmetic = choose_arithmetic(config, place, self._say)
                load = load_host if terms.division.placement else load_stage
                self._part = load(config, folder, terms.division, terms.rank, arithmetic, place)
            else:
                leader = ReplicaLeader(config, ModelInfo(config, folder), self._place, self._say)
                self._part = self._holding.enter_context(closing(leader))
                leader.load()
            self._offer = offer
        self._say(f"Working for {self._call.address}, as {f'rank {terms.rank}' if terms.rank else 'a replica'}.")
        if isinstance(self._part, Stage) and terms.division:
            self.on_ready()
            _be_rank(channel, self._part, terms.division, terms.rank)
        elif isinstance(self._part, ExpertHost):
            self.on_ready()
            _be_host(channel, self._part)
        elif isinstance(self._part, ReplicaLeader) and (engine := self._part.next_engine()):
            self.on_ready()
            channel.send(Ready(engine.context, bool(config.prefill_workers), self.name, config.max_running))
            _be_replica(channel, engine, self._part.replica)


@torch.no_grad()
def _be_rank(channel: WorkerChannel, stage: Stage, division: ServingPlan, rank: int) -> None:
    sums = StarSpoke(channel, division, rank)
    channel.send(Ready(pages_that_fit(stage)))
    while True:
        match channel.receive():
            case ForwardStep() as step, torch.Tensor() as hidden if division.cp > 1:
                help_with(channel, stage, step.spans, hidden.to(stage.cache.device), rank, division.cp)
            case KVPages() as pages, _:
                stage.cache.write(pages.numbers, pages.content)
            case ForwardStep() as step, torch.Tensor() as hidden:
                hidden = stage.run(step.spans, hidden.to(stage.cache.device), sums)
                if rank % division.tp == 0:
                    channel.send(StepDone(list(hidden.shape)), hidden)
            case OpenReplica() as order, _:
                stage.open(order.num_pages)
            case SetAdapter() as order, _:
                stage.loaded.adapters.set(order.id, order.lora)
            case WeightChunk() as weight, torch.Tensor() as whole:
                stage.loaded.refill(weight.name, whole)
            case Ping() as ping, _:
                channel.send(ping)
            case other, _:
                raise channel.out_of_turn(other)


@torch.no_grad()
def _be_host(channel: WorkerChannel, host: ExpertHost) -> None:
    channel.send(Ready(sys.maxsize))  # It keeps no cache.
    while True:
        match channel.receive():
            case RoutedTokens() as routed, torch.Tensor() as parcel:
                answer = host.answer(routed.block, parcel)
                channel.send(PartialSum(list(answer.shape)), answer)
            case Ping() as ping, _:
                channel.send(ping)
            case OpenReplica() | SetAdapter(), _:
                pass
            case other, _:
                raise channel.out_of_turn(other)


def _be_replica(channel: WorkerChannel, engine: Engine, replica: ServingReplica) -> None:
    passing = side_thread("atoll-orders", torch.device("cpu")).submit(_pass_orders_on, channel, engine, replica)
    passing.add_done_callback(lambda _: engine.stop())
    engine.run(channel.send)
    if passing.done():
        passing.result()


def _pass_orders_on(channel: WorkerChannel, engine: Engine, replica: ServingReplica) -> None:
    """A trainer's changes are added up beside the engine, which takes them all at once."""
    trained = None
    flat = torch.empty(0)
    while True:
        match order := channel.receive()[0]:
            case Request() | Cancel() | SetAdapter():
                engine.send(order)
            case FollowTrainer():
                flat = (trained := replica.trained(order)).origin()
            case WeightChange() if trained:
                try:
                    apply(order, flat)
                except ValueError as error:
                    raise PeerLost(f"Lost {channel.name}: {error}.") from None
            case SwapWeights() if trained:
                channel.send(Ping())
                engine.send(SetWeights(order.version, trained.stock(flat)))
            case _:
                raise channel.out_of_turn(order)
