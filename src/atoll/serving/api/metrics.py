"""The Prometheus metrics at `/metrics`."""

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
_GAUGES = {
    "running": "Sequences that are in prefill or decode.",
    "waiting": "Sequences that wait in a replica to be scheduled.",
    "pages": "Blocks of 16 tokens in the KV caches.",
    "pages_used": "Blocks of the KV caches that running sequences hold.",
}
_COUNTERS = {
    "passes": "Forward passes.",
    "computed_tokens": "Tokens that went through the model, without draft tokens.",
    "guessed_tokens": "Draft tokens that speculative decoding proposed.",
    "kept_guesses": "Draft tokens that the model accepted.",
    "lookahead_passes": "Forward passes of a pool that began on draft tokens, before earlier ones were verified.",
    "preemptions": "Times that a running sequence was preempted and lost its KV cache.",
    "handed_over_bytes": "Bytes of KV cache that went from prefill to decode.",
    "lost_replicas": "Times that a replica, or one of its ranks, was lost.",
}
_PASS_PHASES = ("schedule", "guess", "forward", "sample", "deliver")


@dataclass
class RequestTimes:
    """When each of the `PHASES` began, on the server's clock. A replica reports only durations."""

    arrived: float = field(default_factory=time.monotonic)
    prepared: float = 0.0
    scheduled: float = 0.0
    first_token: float = 0.0
    last_token: float = 0.0

    def record(self, update: RequestUpdate) -> None:
        self.last_token = time.monotonic()
        if not self.first_token:
            self.first_token = self.last_token
            self.scheduled = max(self.last_token - update.prefill_s, self.prepared)


class ServerMetrics:
    def __init__(self, router: Router, totals: "ServerMetrics | None" = None) -> None:
        """With `totals`, these are one client's metrics: they count there too, and show nothing of the engines."""
        self._router = router
        self._totals = totals
        self._registry = CollectorRegistry()
        common: dict[str, Any] = {"namespace": "atoll", "registry": self._registry}
        histogram: dict[str, Any] = common | {"buckets": _BUCKETS}
        self._requests = Counter("requests", "Requests, by how they ended.", ["outcome"], **common)
        self._tokens = Counter(
            "tokens", "Prompt tokens, the cached ones among them, and generated tokens.", ["kind"], **common
        )
        self._phases = Histogram("request_phase_seconds", "A request's latency, by phase.", ["phase"], **histogram)
        self._total = Histogram("request_seconds", "Latency from arrival to the last byte.", **histogram)
        self._ttft = Histogram("time_to_first_token_seconds", "Time from arrival to the first token.", **histogram)
        self._tpot = Histogram(
            "time_per_token_seconds", "Each request's mean time per output token after the first.", **histogram
        )
        if not totals:
            self._registry.register(self)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def record_refusal(self) -> None:
        if self._totals:
            self._totals.record_refusal()
        self._requests.labels("refused").inc()

    def record_end(self, outcome: str, times: RequestTimes, usage: dict[str, Any], max_completion_tokens: int) -> None:
        if self._totals:
            self._totals.record_end(outcome, times, usage, max_completion_tokens)
        self._requests.labels(outcome).inc()
        self._tokens.labels("prompt").inc(usage["prompt_tokens"])
        self._tokens.labels("cached").inc(usage["prompt_tokens_details"]["cached_tokens"])
        self._tokens.labels("generated").inc(usage["completion_tokens"])
        if outcome != "answered":
            return
        now = time.monotonic()
        boundaries = [times.arrived, times.prepared, times.scheduled, times.first_token, times.last_token, now]
        for phase, (start, end) in zip(PHASES, pairwise(boundaries), strict=True):
            self._phases.labels(phase).observe(end - start)
        self._total.observe(now - times.arrived)
        self._ttft.observe(times.first_token - times.arrived)
        if max_completion_tokens > 1:
            self._tpot.observe((times.last_token - times.first_token) / (max_completion_tokens - 1))

    def collect(self) -> Iterator[Metric]:
        with self._router.changed:
            gauges = [replica.gauges for replica in self._router.replicas]
            counts = self._router.counts.copy()
        yield GaugeMetricFamily("atoll_replicas", "Replicas that are ready.", len(gauges))
        for name, description in _GAUGES.items():
            yield GaugeMetricFamily(f"atoll_{name}", description, sum(each.get(name, 0) for each in gauges))
        for name, description in _COUNTERS.items():
            yield CounterMetricFamily(f"atoll_{name}", description, counts[name])
        phases = CounterMetricFamily("atoll_pass_phase_seconds", "Where the replicas' time goes.", labels=["phase"])
        for phase in _PASS_PHASES:
            phases.add_metric([phase], counts[f"{phase}_seconds"])
        yield phases
