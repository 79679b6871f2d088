"""The exchange of a pool: the holders of each stage synchronize it, and then all islands vote on the step."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from atoll.codecs.activations import ActivationFormat, choose_training_format
from atoll.core.units import bit_rate
from atoll.net.collectives.link import Link
from atoll.sync import reports
from atoll.sync.exchange import Exchange, Sharing
from atoll.sync.in_flight import InFlightMessages
from atoll.sync.presets import EXACT, SyncSettings
from atoll.sync.reports import FleetRequest, StepReport, StepTiming
from atoll.training.executors.pooled.ring import StageRing
from atoll.training.optim.flat import norm
from atoll.training.pool.generation import PoolGeneration, incoming_rates
from atoll.training.pool.recovery import Version
from atoll.training.pool.state import PoolState, PreparedStep
from atoll.training.telemetry.telemetry import Telemetry
from atoll.training.work import IslandWork


def activation_format(state: PoolState, ring: StageRing, bytes_per_s: float, tokens_per_s: float) -> ActivationFormat:
    """An island sends each of its tokens twice: forward, and backward."""
    asked = state.job.config.pool_codec
    if asked != "auto":
        return asked
    if len(ring.stages) == 1:
        return "fp32"
    values_per_s = 2 * tokens_per_s * max(state.executor.meta_model.traits.widths)
    return choose_training_format(bytes_per_s, values_per_s, ring.format)


class PoolExchange(Exchange):
    """Its `link` joins the holders of this island's stage. The first stage's holders share out the step's samples."""

    def __init__(
        self,
        state: PoolState,
        generation: PoolGeneration,
        ring: StageRing,
        telemetry: Telemetry,
        names: Sequence[str],
        link: Link,
        in_flight: InFlightMessages,
        work: IslandWork,
        wanted: SyncSettings | None,
        sharing: Sharing,
        announce: Callable[[SyncSettings, str], None],
        on_stall: Callable[[int, list[int]], None],
    ) -> None:
        """`names` are those of the pool's islands, by rank. From `link` on, the arguments are `Exchange`'s."""
        wanted = wanted if link.size > 1 else EXACT
        # The later stages serve every holder of the first, so none can take over another's samples.
        sharing = "speed" if sharing == "takeover" else sharing
        super().__init__(link, in_flight, work, wanted, sharing, announce, on_stall)
        self._island_work = work
        self._state = state
        self._pool = generation
        self._ring = ring
        self._telemetry = telemetry
        self._names = names
        self._voted: StepReport | None = None
        self._pool_reports: list[StepReport] = []
        self._has_drifted = False
        self._last_rate = generation.mirror.bytes_per_s

    def gather(self, step: int, commit_s: float, check: bool) -> None:
        ring = self._ring
        started = time.perf_counter() - commit_s
        busy_before_s = ring.busy_s
        tokens_before = ring.trained_tokens
        self._state.learner.source.begin_step(self._pool.check)
        super().gather(step, commit_s, check)
        if not self.in_flight.choice.steps_alone:
            self.receive_reports()
        self._take_stage_reports()
        self.in_flight.decode_gradient()
        self._vote(step, ring.trained_tokens - tokens_before, ring.busy_s - busy_before_s + commit_s, started)

    def after_commit(self, step: int) -> None:
        assert self._voted
        self._state.version = Version(step, self._state.history)
        self._state.prepared = None
        self._pool_reports.append(self._voted)
        super().after_commit(step)

    def take_reports(self) -> list[StepReport]:
        taken = self._pool_reports
        self._pool_reports = []
        return taken

    def pause(self, run_s: float) -> None:
        """The stage may be split or moved, so its holders must first agree on its weights."""
        self.finish(run_s)

    def _own_samples(self, step: int) -> list[int]:
        return super()._own_samples(step) if self._ring.has_samples else []

    def _sum_step_totals(self, step: int, samples: Sequence[int], check: Callable[[], None]) -> float:
        if self._ring.has_samples:
            return super()._sum_step_totals(step, samples, check)
        self._island_work.set_step_totals(step, None)
        return 0.0

    def _take_stage_reports(self) -> None:
        self._has_drifted |= any(FleetRequest.REPAIR in report.requests for report in super().take_reports())

    def _vote(self, step: int, tokens: int, busy_s: float, started: float) -> None:
        """As in `Exchange.agree`, an island that commits the step knows that all hold their gradient of it."""
        state = self._state
        requests = self._work.requests() | (FleetRequest.REPAIR if self._has_drifted else FleetRequest.NONE)
        # Each holder adds its share of the stage's squared norm.
        norm_squared = (self.gradient_scale * norm(self.replica.gradients)) ** 2 / self.link.size
        sums = [*self._work.metric_sums, norm_squared]
        rate = min(incoming_rates(self._telemetry.traffic).values(), default=math.inf)
        own = reports.encode(
            self._island_work.share.loss, tokens, requests, StepTiming(busy_s, 0.0, 0.0), rate, [], sums
        )
        state.prepared = PreparedStep(Version(step, state.history), self.gradient_scale)
        report = reports.decode(step, self._pool.link.all_gather(own).wait(), True, len(sums))
        *metric_sums, pool_norm_squared = report.metric_sums
        state.executor.params.pool_norm = math.sqrt(pool_norm_squared)
        self._voted = replace(report, metric_sums=metric_sums, follower_rate=math.inf)
        step_s = max(time.perf_counter() - started, *report.compute_s)
        shares = {name: round(seconds / step_s, 4) for name, seconds in zip(self._names, report.compute_s, strict=True)}
        state.learner.metrics |= {"pool_codec": self._ring.format, "stage_busy": shares}
        self._adapt(report)

    def _adapt(self, report: StepReport) -> None:
        """Routes follow the holders' speeds, and the compression follows the slowest link."""
        ring = self._ring
        mirror = self._pool.mirror
        for rank, (tokens, busy_s) in enumerate(zip(report.tokens, report.compute_s, strict=True)):
            if tokens and busy_s > 0:
                ring.speeds[rank] = tokens / busy_s
        if math.isfinite(report.follower_rate):
            # One slow measurement may come from a busy core.
            mirror.bytes_per_s = max(report.follower_rate, self._last_rate)
            self._last_rate = report.follower_rate
        tokens_per_s = max(report.tokens) / max(*report.compute_s, 1e-9)
        format = activation_format(self._state, ring, mirror.bytes_per_s, tokens_per_s)
        if format != ring.format:
            ring.format = format
            message = f"Activations now travel as {format}: the slowest link carries {bit_rate(mirror.bytes_per_s)}."
            self._state.logger.event("pool_codec", message, step=report.step, codec=format)
