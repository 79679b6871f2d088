"""Chooses a generation's sync settings: those that the user gave, or `AutoSync`'s, which it feeds with measurements."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from atoll.codecs.dense import DENSE
from atoll.net.collectives.link import Link
from atoll.sync.auto import ALONE, AutoSync, SyncMeasurements
from atoll.sync.in_flight import InFlightMessages
from atoll.sync.measure import measure_codecs, measure_link
from atoll.sync.presets import EXACT, SyncSettings
from atoll.sync.reports import StepReport


class SyncChooser:
    """Every island makes the same calls in the same order."""

    def __init__(
        self,
        link: Link,
        in_flight: InFlightMessages,
        wanted: SyncSettings | None,
        announce: Callable[[SyncSettings, str], None],
    ) -> None:
        """With nothing `wanted`, the choice follows from measurements."""
        self._link = link
        self._in_flight = in_flight
        self._wanted = wanted
        self._announce = announce
        self.has_chosen = False
        self._auto: AutoSync | None = None
        self._partial_until = 0
        self._follower_rate = math.inf

    def start(self, measured: SyncMeasurements | None, partial_until: int, is_tight: bool = False) -> None:
        link = self._link
        replica = self._in_flight.replica
        self._partial_until = partial_until
        if self._wanted:
            fitted = self._wanted.for_islands(link.size)
            self._adopt(
                fitted, "as asked" if fitted == self._wanted else f"{link.size} islands can tolerate no more stragglers"
            )
        elif is_tight:
            self._wanted = EXACT
            self._adopt(EXACT, "an island has no memory for any other way")
        elif link.size > 1:
            measured = measured or SyncMeasurements(measure_link(link), measure_codecs(link, replica))
            self._auto = AutoSync(replica.layout, link.size, measured.costs, measured.link)

    @property
    def measured(self) -> SyncMeasurements | None:
        return SyncMeasurements(self._auto.link, self._auto.costs) if self._auto else None

    def suits(self, follower_rate: float) -> bool:
        """Whether the choice has been made with such a follower in mind."""
        return self._wanted is not None or (self.has_chosen and self._follower_rate <= follower_rate)

    def needs_timing(self, step: int) -> bool:
        """Whether the first choice waits for this step's report."""
        return not self.has_chosen and step > self._partial_until

    def observe(self, report: StepReport) -> None:
        if report.step <= self._partial_until:
            return
        if not self._wanted and not self._auto and report.follower_rate < math.inf:
            # Followers replay what is exchanged, so an island that is alone exchanges for their sake.
            replica = self._in_flight.replica
            self._auto = AutoSync(replica.layout, 1, measure_codecs(self._link, replica), ALONE)
        self._follower_rate = report.follower_rate
        if self._auto:
            self._auto.observe(None if report.is_scheduled else report.timing, report.follower_rate)

    def reconsider(self) -> None:
        if self._auto and self._link.size > 1 and self._auto.wants_probe():
            self._in_flight.merge()
            self._auto.set_link(measure_link(self._link))
            self.choose()
        elif self._auto and self._auto.wants_choice():
            self.choose()

    def choose(self) -> None:
        if self._auto and (self._link.size > 1 or self._follower_rate < math.inf):
            self._adopt(*self._auto.choose())
        else:
            self._auto = None
            self._adopt(EXACT, "this island is alone")

    def for_last_merge(self, run_s: float) -> SyncSettings:
        if self._auto and self.has_chosen:
            longest_s = torch.cat(self._link.all_gather(torch.tensor([run_s])).wait()).max().item()
            return self._auto.for_last_merge(longest_s)
        codec = self._in_flight.choice.codec
        if self._in_flight.policy.pairs and codec != "fp32":
            codec = "bf16"  # It carries the whole run's change.
        return SyncSettings("delta", codec if codec in DENSE and codec != "sign" else "e3m0")

    def _adopt(self, choice: SyncSettings, reason: str) -> None:
        has_peers = self._link.size > 1
        has_changed = choice != self._in_flight.choice
        if has_changed:
            self._switch(choice)
        if (has_peers and not self.has_chosen) or (has_changed and (has_peers or not self._wanted)):
            self._announce(choice, reason)
        self.has_chosen = True

    def _switch(self, choice: SyncSettings) -> None:
        in_flight = self._in_flight
        replica = in_flight.replica
        in_flight.merge()
        if in_flight.choice.steps_alone and not choice.steps_alone:
            replica.refresh(True)
            self._average_over_islands([replica.weights, *replica.optimizer.values()])
        elif in_flight.policy.pairs and in_flight.policy.shared is not None:
            # Pairs share only the weights that they began with.
            self._average_over_islands([replica.weights])
            in_flight.policy.shared.copy_(replica.weights)
            in_flight.on_discontinuity()
        in_flight.switch(choice)
        in_flight.policy.begin_generation(self._link.rank, self._link.size, same_members=True)

    def _average_over_islands(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            average_over(self._link, tensor)


def average_over(link: Link, tensor: Tensor) -> None:
    """In place, but through a copy, which a lost peer can spoil at no cost."""
    if tensor.is_floating_point():
        tensor.copy_(link.all_reduce(tensor / link.size).wait())
    else:  # Quantized state has no mean, so all take the first island's.
        tensor.copy_(link.send(tensor.clone(), 0, range(1, link.size)).wait())
