"""What `/metrics` shows Prometheus."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from atoll.serving.messages import RequestUpdate
from atoll.serving.router import Router

PHASES = ("prepare", "queue", "prefill", "decode", "respond")
_BUCKETS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2, 5)]
_LEVELS = {
    "running": "Answers that the replicas are writing.",
    "waiting": "Answers that wait in a replica for room.",
    "pages": "Pages of 16 tokens in the caches.",
    "pages_used": "Pages that answers hold.",
}
_COUNTS = {
    "passes": "Forward passes.",
    "computed_tokens": "Tokens that went through the model, without guesses.",
    "guessed_tokens": "Tokens that speculation proposed.",
    "kept_guesses": "Proposed tokens that the model confirmed.",
    "preemptions": "Answers that gave up their pages for a while.",
    "handed_over_bytes": "Bytes of cache that went from prefill to decode.",
    "lost_replicas": "Times that a replica, or one of its ranks, was lost.",
}
_PASS_PHASES = ("schedule", "guess", "forward", "sample", "deliver")


@dataclass
class RequestTimes:
    """On the server's clock. A replica reports lengths of time, never times."""

    arrived: float = field(default_factory=time.monotonic)
    prepared: float = 0.0
    scheduled: float = 0.0
    first_token: float = 0.0
    last_token: float = 0.0

    def hear(self, update: RequestUpdate) -> None:
        self.last_token = time.monotonic()
        if not self.first_token:
            self.first_token, self.scheduled = self.last_token, max(self.last_token - update.prefill_s, self.prepared)


class ServerMetrics:
    def __init__(self, router: Router, totals: "ServerMetrics | None" = None) -> None:
        """With `totals`, these are one client's metrics: they count there too, and show nothing of the engines."""
        self._router = router
        self._totals = totals
        self._registry = CollectorRegistry()
        own: dict[str, Any] = {"namespace": "atoll", "registry": self._registry}
        timed: dict[str, Any] = own | {"buckets": _BUCKETS}
        self._requests = Counter("requests", "By how they ended.", ["outcome"], **own)
        self._tokens = Counter("tokens", "Of prompts, of those the cached ones, and of answers.", ["kind"], **own)
        self._phases = Histogram("request_phase_seconds", "They add up to a request's time.", ["phase"], **timed)
        self._total = Histogram("request_seconds", "From arrival to the last byte.", **timed)
        self._ttft = Histogram("time_to_first_token_seconds", "From arrival.", **timed)
        self._tpot = Histogram("time_per_token_seconds", "Each request's mean, after its first token.", **timed)
        if not totals:
            self._registry.register(self)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def refused(self) -> None:
        if self._totals:
            self._totals.refused()
        self._requests.labels("refused").inc()

    def ended(self, outcome: str, stamps: RequestTimes, usage: dict[str, Any], longest: int) -> None:
        if self._totals:
            self._totals.ended(outcome, stamps, usage, longest)
        self._requests.labels(outcome).inc()
        self._tokens.labels("prompt").inc(usage["prompt_tokens"])
        self._tokens.labels("cached").inc(usage["prompt_tokens_details"]["cached_tokens"])
        self._tokens.labels("generated").inc(usage["completion_tokens"])
        if outcome != "answered":
            return
        times = [*vars(stamps).values(), time.monotonic()]
        for phase, (start, end) in zip(PHASES, pairwise(times), strict=True):
            self._phases.labels(phase).observe(end - start)
        self._total.observe(times[-1] - stamps.arrived)
        self._ttft.observe(stamps.first_token - stamps.arrived)
        if longest > 1:
            self._tpot.observe((stamps.last_token - stamps.first_token) / (longest - 1))

    def collect(self) -> Iterator[Metric]:
        with self._router.changed:
            levels = [member.levels for member in self._router.members]
            counts = self._router.counts.copy()
        yield GaugeMetricFamily("atoll_replicas", "Replicas that are ready.", len(levels))
        for name, text in _LEVELS.items():
            yield GaugeMetricFamily(f"atoll_{name}", text, sum(each.get(name, 0) for each in levels))
        for name, text in _COUNTS.items():
            yield CounterMetricFamily(f"atoll_{name}", text, counts[name])
        phases = CounterMetricFamily("atoll_pass_phase_seconds", "Where the replicas' time goes.", labels=["phase"])
        for phase in _PASS_PHASES:
            phases.add_metric([phase], counts[f"{phase}_seconds"])
        yield phases
