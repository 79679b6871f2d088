"""A process that works for a server: as a rank of its replica, or as another replica."""

import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import torch

from atoll.core.device import side_thread
from atoll.core.errors import AtollError, PeerLost, UserError, describe
from atoll.net.messages import Enquiry, Offer
from atoll.net.transport.channel import Channel, WireProtocol, unexpected
from atoll.net.transport.handshake import dial
from atoll.serving.changes import apply
from atoll.serving.cluster.channel import (
    Dismissed,
    Done,
    Open,
    Pages,
    Ping,
    Ready,
    Routed,
    Step,
    Term,
    Weight,
    WorkerChannel,
)
from atoll.serving.cluster.context import help_with
from atoll.serving.cluster.leader import Leader
from atoll.serving.cluster.star import Spoke
from atoll.serving.cluster.terms import SERVING, Terms, obtain_model, read_terms
from atoll.serving.config import EngineConfig
from atoll.serving.language import Language
from atoll.serving.loop import Engine
from atoll.serving.messages import Cancel, Change, Follow, Request, SetAdapter, SetWeights, Swap
from atoll.serving.model.division import Division
from atoll.serving.model.experts import Host
from atoll.serving.model.stage import Stage
from atoll.serving.replica import (
    Place,
    Replica,
    Say,
    choose_arithmetic,
    load_host,
    load_stage,
    pages_that_fit,
    under_ceiling,
)

PATIENCE_S = 60.0
"""For how long a server that does not answer is called."""
_ANSWER_S = 3600.0
"""A server takes calls only once it has loaded its own part."""


@dataclass(frozen=True)
class Call:
    address: str
    token: str | None
    protocol: WireProtocol = SERVING

    def __call__(self) -> Channel:
        return dial(self.address, self.token, self.protocol, answer_s=_ANSWER_S)


class Worker:
    """It calls again when it loses the server, and keeps what it has loaded if its part stays the same."""

    def __init__(self, config: EngineConfig, call: Call, place: Place, say: Say, folder: Path | None = None) -> None:
        self._config, self._call, self._place, self._say, self._folder = config, call, place, say, folder
        self.on_ready: Callable[[], None] = lambda: None
        self.name = ""
        self._part: Stage | Host | Leader | None = None
        self._offer, self._holding = Offer("none", {}, {}, []), ExitStack()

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

    def _enquire(self, wish: int) -> tuple[Channel, Offer]:
        deadline = time.monotonic() + PATIENCE_S
        while True:
            try:
                (connection := self._call()).send(Enquiry(str(wish), True))
                if not isinstance(offer := connection.receive(_ANSWER_S), Offer):
                    raise unexpected(offer)
                return connection, offer
            except OSError as error:
                if time.monotonic() > deadline:
                    kind = AtollError if self._part else UserError
                    raise kind(f"No server answers at {self._call.address}: {describe(error)}.") from None
                time.sleep(0.5)

    def _serve(self, channel: WorkerChannel, offer: Offer, terms: Terms, config: EngineConfig) -> None:
        if offer != self._offer:
            self._holding.close()
            self._part, folder = None, self._folder or obtain_model(self._config, offer, self._call, self._say)
            if terms.division:
                place = self._place if self._folder else Place()
                arithmetic = choose_arithmetic(config, place, self._say)
                load = load_host if terms.division.placement else load_stage
                self._part = load(config, folder, terms.division, terms.rank, arithmetic, place)
            else:
                leader = Leader(config, Language(config, folder), self._place, self._say)
                self._part = self._holding.enter_context(closing(leader))
                leader.load()
            self._offer = offer
        self._say(f"Working for {self._call.address}, as {f'rank {terms.rank}' if terms.rank else 'a replica'}.")
        if isinstance(self._part, Stage) and terms.division:
            self.on_ready()
            _be_rank(channel, self._part, terms.division, terms.rank)
        elif isinstance(self._part, Host):
            self.on_ready()
            _be_host(channel, self._part)
        elif isinstance(self._part, Leader) and (engine := self._part.next_engine()):
            self.on_ready()
            channel.send(Ready(engine.context, bool(config.prefill_workers), self.name, config.max_running))
            _be_replica(channel, engine, self._part.replica)


@torch.no_grad()
def _be_rank(channel: WorkerChannel, stage: Stage, division: Division, rank: int) -> None:
    sums = Spoke(channel, division, rank)
    channel.send(Ready(pages_that_fit(stage)))
    while True:
        match channel.receive():
            case Step() as step, torch.Tensor() as hidden if division.cp > 1:
                help_with(channel, stage, step.spans, hidden.to(stage.cache.device), rank, division.cp)
            case Pages() as pages, _:
                stage.cache.write(pages.numbers, pages.content)
            case Step() as step, torch.Tensor() as hidden:
                hidden = stage.run(step.spans, hidden.to(stage.cache.device), sums)
                if rank % division.tp == 0:
                    channel.send(Done(list(hidden.shape)), hidden)
            case Open() as order, _:
                stage.open(order.num_pages)
            case SetAdapter() as order, _:
                stage.loaded.adapters.set(order.id, order.lora)
            case Weight() as weight, torch.Tensor() as whole:
                stage.loaded.refill(weight.name, whole)
            case Ping() as ping, _:
                channel.send(ping)
            case other, _:
                raise channel.out_of_turn(other)


@torch.no_grad()
def _be_host(channel: WorkerChannel, host: Host) -> None:
    channel.send(Ready(sys.maxsize))  # It keeps no cache.
    while True:
        match channel.receive():
            case Routed() as routed, torch.Tensor() as parcel:
                answer = host.answer(routed.block, parcel)
                channel.send(Term(list(answer.shape)), answer)
            case Ping() as ping, _:
                channel.send(ping)
            case Open() | SetAdapter(), _:
                pass
            case other, _:
                raise channel.out_of_turn(other)


def _be_replica(channel: WorkerChannel, engine: Engine, replica: Replica) -> None:
    passing = side_thread("atoll-orders", torch.device("cpu")).submit(_pass_orders_on, channel, engine, replica)
    passing.add_done_callback(lambda _: engine.stop())
    engine.run(channel.send)
    if passing.done():
        passing.result()


def _pass_orders_on(channel: WorkerChannel, engine: Engine, replica: Replica) -> None:
    """A trainer's changes are added up beside the engine, which takes them all at once."""
    trained, flat = None, torch.empty(0)
    while True:
        match order := channel.receive()[0]:
            case Request() | Cancel() | SetAdapter():
                engine.send(order)
            case Follow():
                flat = (trained := replica.trained(order)).origin()
            case Change() if trained:
                try:
                    apply(order, flat)
                except ValueError as error:
                    raise PeerLost(f"Lost {channel.name}: {error}.") from None
            case Swap() if trained:
                channel.send(Ping())
                engine.send(SetWeights(order.version, trained.stock(flat)))
            case _:
                raise channel.out_of_turn(order)
