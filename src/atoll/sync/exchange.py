"""Carries out a `SyncPolicy` over a `Link`. All the waiting and all the clocks of syncing are here."""

import math
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from atoll.core.errors import UserError
from atoll.core.seeds import derive
from atoll.data.order import share
from atoll.net.link import Link, Pending
from atoll.sync import reports
from atoll.sync.auto import Auto, Timing
from atoll.sync.base import Replica
from atoll.sync.buckets import Buckets
from atoll.sync.measure import measure_codecs, measure_link
from atoll.sync.pace import Pace
from atoll.sync.presets import EXACT, Choice
from atoll.sync.reports import Report, Request


@dataclass
class _Message:
    step: int
    own: int
    payloads: dict[int, Tensor]
    """Those at hand: this island's alone, or all if the message comes from a checkpoint."""
    arrival: Pending[list[Tensor]] | None

    def wait(self) -> list[Tensor]:
        return self.arrival.wait() if self.arrival else list(self.payloads.values())


class Exchange:
    """One island's side of one epoch. Every island makes the same calls in the same order.

    Any call may raise `PeerLost`. The weights are then those of the last commit, and `abandon` comes next.
    """

    def __init__(
        self, link: Link, replica: Replica, wanted: Choice | None, announce: Callable[[Choice, str], None]
    ) -> None:
        """With nothing `wanted`, the choice follows from measurements."""
        self.link, self.replica, self._announce = link, replica, announce
        self._wanted = EXACT if link.size == 1 and wanted is None else wanted
        self.choice, self.policy = EXACT, EXACT.make_policy(replica, None)
        self._auto: Auto | None = None
        self._chosen = False
        self._pace = Pace(link.size)
        self._buckets = Buckets(link, replica.layout, replica.gradients)
        self._messages: deque[_Message] = deque()
        self._reports: deque[tuple[int, Tensor, Pending[list[Tensor]]]] = deque()
        self._due_reports: list[Report] = []
        self._first_ready: float | None = None
        self._transfer_s = 0.0

    def start(self) -> None:
        layouts = self.link.all_gather(torch.tensor([derive(str(self.replica.layout.shapes))])).wait()
        if layouts[self.link.rank] != layouts[0]:
            raise UserError("This island's tensors are not the first island's. Install the same transformers and peft.")
        if self._wanted is None:
            speed = measure_link(self.link)
            self._auto = Auto(self.replica.layout, self.link.size, measure_codecs(self.link, self.replica), speed)
        else:
            self._adopt(self._wanted, "as asked")

    def my_share(self, rows: Sequence[int], costs: Sequence[int]) -> list[int]:
        """Shares follow the clock only where the exchange does: a named preset gives the same run every time."""
        if self._auto and not self.policy.shares_gradients:
            return self._pace.share(rows, costs)[self.link.rank]
        return share(rows, costs, self.link.size)[self.link.rank]

    def gradient_ready(self, name: str) -> None:
        """Called during backward, when a tensor's gradient is complete."""
        self._first_ready = self._first_ready or time.perf_counter()
        if self._chosen and self.policy.shares_gradients:
            self._buckets.ready(name)

    def before_commit(self, step: int, loss: float, tokens: int, compute_s: float, requests: Request) -> None:
        """Make the gradients those to commit. `loss` and `tokens` are this island's part of the fleet's."""
        now = time.perf_counter()
        timing = Timing(compute_s, now - (self._first_ready or now), self._transfer_s)
        self._first_ready, self._transfer_s = None, 0.0
        own = reports.encode(loss, tokens, requests, timing)
        if self._auto and not self._chosen:
            # The first step is timed before anything is chosen, and counts like any other.
            self._auto.observe(reports.decode(step, self.link.all_gather(own).wait()).timing)
            self._adopt(*self._auto.choose())
        sums = self._buckets.send_rest() if self.policy.shares_gradients else []
        arrival = self.link.all_gather(own)
        if sums:
            now = time.perf_counter()
            for pending in sums:
                pending.wait()
            arrival.wait()
            self._transfer_s = time.perf_counter() - now
        self._reports.append((step, own, arrival))

    @property
    def gradient_scale(self) -> float:
        """An island that steps alone lets its share of the rows stand for all."""
        return 1.0 if self.policy.shares_gradients else self.link.size

    def after_commit(self, step: int) -> None:
        """Merge and send what is due."""
        self._merge(until=step - self.policy.delay)
        payload = self.policy.send(step, [message.payloads[message.own] for message in self._messages])
        if payload is not None:
            self._messages.append(
                _Message(step, self.link.rank, {self.link.rank: payload}, self.link.all_gather(payload))
            )
        self._merge(until=step - self.policy.delay)
        self.receive_reports(until=step - self.policy.delay)
        if self._auto and self._auto.wants_probe():
            self._merge()
            self._auto.set_link(measure_link(self.link))
            self._adopt(*self._auto.choose())
        elif self._auto and self._auto.wants_choice():
            self._adopt(*self._auto.choose())

    def take_reports(self) -> list[Report]:
        """Those that have become due, in order. They lag by the policy's delay."""
        taken, self._due_reports = self._due_reports, []
        return taken

    def flush(self) -> None:
        """Wait for all that is under way. Messages are still merged when they are due, so the run is not changed."""
        for message in self._messages:
            message.wait()
        self.receive_reports()

    def abandon(self, step: int) -> None:
        """After `PeerLost`, with `step` the last one committed. The weights still hold what was never merged."""
        self._messages.clear()
        self._due_reports += [reports.decode(at, [own] * self.link.size) for at, own, _ in self._reports if at <= step]
        self._reports.clear()

    def finish(self, run_s: float) -> None:
        """Leave every island with the same weights: their mean, as nearly as one more message can tell it."""
        self._merge()
        if (shared := self.policy.shared) is None:
            return
        if self._auto:
            run_s = torch.cat(self.link.all_gather(torch.tensor([run_s])).wait()).max().item()
            last = self._auto.for_last_merge(run_s)
        else:
            last = Choice("delta", "e3m0" if self.choice.codec == "lowrank" else self.choice.codec)
        codec = last.make_codec(self.replica.layout, shared.device)
        change = torch.sub(self.replica.weights, shared, out=self.replica.gradients)
        payloads = self.link.all_gather(codec.encode(change)).wait()
        codec.decode(payloads).add_to(shared, [1 / len(payloads)] * len(payloads))
        self.replica.weights.copy_(shared)

    def state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Facts and tensors for a checkpoint, after `flush` or `abandon`."""
        tensors = self._policy_state()
        for message in self._messages:
            tensors[f"message/{message.step}"] = torch.stack(message.wait())
        return {"choice": asdict(self.choice), "messages": [[m.step, m.own] for m in self._messages]}, tensors

    def restore(self, facts: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        """Before `start`. Islands may each restore their own state, or the same one."""
        self.choice = Choice(**facts["choice"])
        self.policy = self.choice.make_policy(self.replica, None)
        for name, tensor in self._policy_state().items():
            tensor.copy_(tensors[name])
        for step, own in facts["messages"]:
            payloads = [payload.to(self.replica.weights.device, copy=True) for payload in tensors[f"message/{step}"]]
            self._messages.append(_Message(step, own, dict(enumerate(payloads)), None))

    def _policy_state(self) -> dict[str, Tensor]:
        shared = {} if self.policy.shared is None else self.replica.layout.views(self.policy.shared)
        return self.policy.state() | {f"shared/{name}": view for name, view in shared.items()}

    def _merge(self, until: float = math.inf) -> None:
        while self._messages and (message := self._messages[0]).step <= until:
            self.policy.merge(message.step, message.wait(), message.own)
            self._messages.popleft()
            self._transfer_s = message.arrival.seconds if message.arrival else 0.0

    def receive_reports(self, until: float = math.inf) -> None:
        while self._reports and self._reports[0][0] <= until:
            step, _, arrival = self._reports[0]
            self._due_reports.append(report := reports.decode(step, arrival.wait()))
            self._reports.popleft()
            if self._auto:
                self._auto.observe(report.timing)
                self._pace.observe(report.compute_s, report.tokens, self.policy.delay)

    def _adopt(self, choice: Choice, reason: str) -> None:
        changed = choice != self.choice
        if changed:
            self._merge()
            if choice == EXACT:
                self._average([self.replica.weights, *self.replica.optimizer.values()])
            self.choice, self.policy = choice, choice.make_policy(self.replica, self.policy.shared)
            self._transfer_s = 0.0
        if self.link.size > 1 and (changed or not self._chosen):
            self._announce(choice, reason)
        self._chosen = True

    def _average(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            # Through a copy, which a lost peer can spoil at no cost.
            tensor.copy_(self.link.all_reduce(tensor / self.link.size).wait())
