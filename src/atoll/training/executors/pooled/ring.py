"""Sends micro-batches round the stages of a pool, and their gradients back.

The holders of the first stage have the samples. Each sends its micro-batches along routes of its own, and gets the last
block's output back for the head, so tied embeddings never cross a link. The later stages run whatever reaches them,
until every holder of the first stage has said that it is done.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from msgspec import Struct
from torch import Tensor

from atoll.codecs.activations import ActivationFormat, decode_activations, encode_activations
from atoll.core.device import synchronize
from atoll.core.errors import ProtocolError
from atoll.models.packing import MaskedSample
from atoll.models.token_loss import TokenLoss
from atoll.net.collectives.link import Link
from atoll.net.collectives.topics import Received, Topic
from atoll.parallel.pool.placement import Stage
from atoll.parallel.pool.routes import routes
from atoll.training.executors.base import ignore
from atoll.training.executors.pooled.base import PassKind, PassRunner, StagePass
from atoll.training.executors.sharded.commands import EncodedSamples, decode_samples, encode_samples

Check = Callable[[], None]

_UNEXPECTED = "An island sent a micro-batch that this stage does not wait for."


class Forward(Struct, tag=True):
    """Its body is the input of the receiver's first block."""

    number: int
    """Among the micro-batches of `route[0]`."""
    route: tuple[int, ...]
    """The rank of its holder at each stage."""
    kind: PassKind
    samples: EncodedSamples
    dropout_key: int | None
    lora_dropout_seed: int | None


class LastOutput(Struct, tag=True):
    """Its body is the last block's output."""

    number: int


class Backward(Struct, tag=True):
    """Its body is the gradient of what the receiver has sent."""

    origin: int
    number: int


class Done(Struct, tag=True):
    """All of the sender's micro-batches have come back, and no more follow for now."""


RingMessage = Forward | LastOutput | Backward | Done


@dataclass(frozen=True)
class PoolMicroBatch:
    samples: list[MaskedSample]
    token_loss: TokenLoss
    dropout_key: int | None
    lora_dropout_seed: int | None

    @property
    def num_tokens(self) -> int:
        return sum(len(ids) for ids, _ in self.samples)


@dataclass
class _InFlight:
    micro_batch: PoolMicroBatch
    route: tuple[int, ...]
    stage_pass: StagePass
    sent_width: int


@dataclass
class _Window:
    """The micro-batches that a holder of the first stage has under way, by number."""

    in_flight: dict[int, _InFlight] = field(default_factory=dict)
    outputs: deque[int] = field(default_factory=deque)
    """Those that are ready for the head."""
    gradients: deque[int] = field(default_factory=deque)
    """Those that are ready for backward."""
    losses: dict[int, Tensor] = field(default_factory=dict)

    def has_room(self, micro_batch: PoolMicroBatch, max_tokens: int) -> bool:
        num_tokens = sum(each.micro_batch.num_tokens for each in self.in_flight.values())
        return not self.in_flight or num_tokens + micro_batch.num_tokens <= max_tokens


class StageRing:
    """This island's part in the pipeline, for one generation. Any call may raise `PeerLost`."""

    def __init__(
        self,
        runner: PassRunner,
        widths: Sequence[int],
        link: Link,
        topic: Topic[RingMessage],
        stages: Sequence[Stage],
        max_tokens: int,
    ) -> None:
        """`widths` are those of the blocks' outputs, and the holders of `stages` are ranks.

        A holder of the first stage has at most `max_tokens` under way.
        """
        self._runner = runner
        self._widths = widths
        self.link = link
        self._topic = topic
        self.stages = stages
        self._max_tokens = max_tokens
        self._position = next((index for index, stage in enumerate(stages) if link.rank in stage.holders), None)
        self.format: ActivationFormat = "fp32"
        self.speeds = [1.0] * link.size
        """By rank, in tokens a second. Routes follow from them."""
        self.seconds_per_token = [[0.0] * link.size for _ in range(link.size)]
        """On the link from each rank to each other."""
        self.busy_s = 0.0
        self.trained_tokens = 0
        """Both are running totals of this island's work."""
        self.gathered_at: int | None = None
        """The `PooledParams.num_steps` at which the whole weights were last gathered in this generation."""
        self.heartbeat: Check = ignore
        """Tells the fleet that this island is at work. A busy stage may not wait for a message for a whole step."""
        self.barrier: Check = ignore
        """Waits for all members, without a deadline."""
        self._num_sent = 0

    @property
    def has_samples(self) -> bool:
        return self._position == 0

    def run(self, kind: PassKind, micro_batches: Sequence[PoolMicroBatch], factor: float | None, check: Check) -> float:
        """On a holder of the first stage. Returns the summed loss, once all the micro-batches are through."""
        own_stages = [Stage(self.stages[0].blocks, (self.link.rank,)), *self.stages[1:]]
        costs = [micro_batch.num_tokens for micro_batch in micro_batches]
        waiting = deque(zip(micro_batches, routes(own_stages, self.speeds, costs, self.seconds_per_token), strict=True))
        window = _Window()
        check = self._with_heartbeat(check)
        # Whatever gives another stage work comes first.
        while waiting or window.in_flight:
            while received := self._topic.poll():
                self._accept(window, received)
            if window.outputs:
                self._run_head(window, window.outputs.popleft(), factor)
            elif waiting and window.has_room(waiting[0][0], self._max_tokens):
                self._start(window, kind, *waiting.popleft(), check)
            elif window.gradients:
                self._backward(window.in_flight.pop(window.gradients.popleft()).stage_pass, check)
            else:
                self._accept(window, self._topic.receive(check))
        return sum(window.losses[number].item() for number in sorted(window.losses))

    def finish(self, check: Check) -> None:
        """All islands call it after a series of `run`. It is here that the later stages do their work."""
        if self.has_samples:
            self._topic.post([rank for stage in self.stages[1:] for rank in stage.holders], Done())
        elif self._position is not None:
            self._serve(self._position, self._with_heartbeat(check))

    def _with_heartbeat(self, check: Check) -> Check:
        def both() -> None:
            self.heartbeat()
            check()

        return both

    def _start(
        self, window: _Window, kind: PassKind, micro_batch: PoolMicroBatch, route: tuple[int, ...], check: Check
    ) -> None:
        number = self._num_sent
        self._num_sent += 1
        seeds = micro_batch.dropout_key, micro_batch.lora_dropout_seed
        with self._computing():
            stage_pass = self._runner.begin(kind, micro_batch.samples, *seeds)
            self._runner.forward(stage_pass, check)
        window.in_flight[number] = _InFlight(micro_batch, route, stage_pass, stage_pass.activations.value.shape[-1])
        if len(route) > 1:
            self._send(route[1], Forward(number, route, kind, encode_samples(micro_batch.samples), *seeds), stage_pass)
        else:
            window.outputs.append(number)

    def _accept(self, window: _Window, received: Received[RingMessage]) -> None:
        match received.message:
            case LastOutput(number) if number in window.in_flight:
                self._take(window.in_flight[number].stage_pass, received.body, self._widths[-1])
                window.outputs.append(number)
            case Backward(_, number) if number in window.in_flight:
                self._take(window.in_flight[number].stage_pass, received.body, window.in_flight[number].sent_width)
                window.gradients.append(number)
            case _:
                raise ProtocolError(_UNEXPECTED)

    def _run_head(self, window: _Window, number: int, factor: float | None) -> None:
        current = window.in_flight[number]
        stage_pass = current.stage_pass
        if stage_pass.kind != "count":
            with self._computing():
                window.losses[number] = self._runner.head(stage_pass, current.micro_batch.token_loss, factor)
        if stage_pass.kind != "train":
            del window.in_flight[number]
        elif len(current.route) > 1:
            self._send(current.route[-1], Backward(self.link.rank, number), stage_pass)
        else:
            window.gradients.append(number)

    def _serve(self, position: int, check: Check) -> None:
        origins = set(self.stages[0].holders)
        # By origin and number: the rank that a micro-batch came from, and its pass.
        awaiting: dict[tuple[int, int], tuple[int, StagePass]] = {}
        gradients: deque[tuple[Backward, int, StagePass]] = deque()
        while origins:
            # Forward passes come first, or a step's last micro-batch would go round the ring alone.
            received = self._topic.poll() if gradients else self._topic.receive(check)
            if received is None:
                backward, previous, stage_pass = gradients.popleft()
                self._backward(stage_pass, check)
                self._send(previous, backward, stage_pass)
                continue
            sender, message, body = received
            match message:
                case Forward(number, route) if len(route) == len(self.stages) and route[0] in origins:
                    stage_pass = self._forward(position, message, body, check)
                    if message.kind == "train":
                        awaiting[route[0], number] = sender, stage_pass
                case Backward(origin, number) if (origin, number) in awaiting:
                    previous, stage_pass = awaiting.pop((origin, number))
                    self._take(stage_pass, body, stage_pass.activations.value.shape[-1])
                    gradients.append((message, previous, stage_pass))
                case Done() if sender in origins:
                    origins.remove(sender)
                case _:
                    raise ProtocolError(_UNEXPECTED)

    def _forward(self, position: int, message: Forward, body: Tensor, check: Check) -> StagePass:
        runner = self._runner
        with self._computing():
            samples = decode_samples(message.samples)
            stage_pass = runner.begin(message.kind, samples, message.dropout_key, message.lora_dropout_seed)
            first = self.stages[position].blocks.start
            self._take(stage_pass, body, self._widths[first - 1] if first else stage_pass.activations.value.shape[-1])
            runner.forward(stage_pass, check)
        if position + 1 < len(message.route):
            self._send(message.route[position + 1], message, stage_pass)
        else:
            self._send(message.route[0], LastOutput(message.number), stage_pass)
        return stage_pass

    def _backward(self, stage_pass: StagePass, check: Check) -> None:
        with self._computing():
            self._runner.backward(stage_pass, check)
        self.trained_tokens += stage_pass.num_tokens

    def _send(self, rank: int, message: RingMessage, stage_pass: StagePass) -> None:
        self._topic.post([rank], message, encode_activations(stage_pass.activations.value[0], self.format))

    def _take(self, stage_pass: StagePass, body: Tensor, width: int) -> None:
        values = decode_activations(body, (stage_pass.num_tokens, width))
        stage_pass.activations.value = values[None].to(self._runner.device)

    @contextmanager
    def _computing(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        synchronize(self._runner.device)
        self.busy_s += time.perf_counter() - start
