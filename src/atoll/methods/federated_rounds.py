"""`--sync fedavg`, `fedfix`, `fedcompass` and `cellm`: the round schedulers of federated training.

They decide how many local steps each site takes, and when whose changes are applied to the global model. The training
itself is in `federated/`.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import mean, median_low

from atoll.sync.presets import SyncMethod
from atoll.sync.rounds.scheduler import RoundContext, RoundScheduler, RoundTask, TaskResult

# A round a little longer than the median site needs, so that this site does not just miss it.
_ROUND_SLACK = 1.1
_MIN_STEPS_FRACTION = 1 / 5
_DEADLINE_FACTOR = 1.5
_SPEED_MEMORY = 0.1


class FedAvg(RoundScheduler):
    """Every round waits for every site."""

    def __init__(self, context: RoundContext, local_steps: int) -> None:
        super().__init__(context)
        self._local_steps = local_steps
        self._importance = [weight / sum(context.importance) for weight in context.importance]
        self._began: dict[int, float] = {}
        self._took_s = [math.inf] * context.world_size
        """For each site's last task, from handing it out until the result was here."""
        self._arrived: list[RoundTask] = []

    def _on_result(self, task: RoundTask, result: TaskResult, now: float) -> None:
        self._took_s[task.island] = now - self._began[task.island]
        self._arrived.append(task)

    def _schedule(self, now: float) -> None:
        if not self._open_tasks:
            self._end_round({task.id: self._importance[task.island] for task in self._arrived}, now)

    def _end_round(self, weights: Mapping[int, float], now: float) -> None:
        """Without `weights`, the first round begins."""
        sites = [self._tasks[task].island for task in weights] or range(self.context.world_size)
        self._apply(weights)
        self._arrived = []
        for site in sites:
            self._start_task(site, self._local_steps, now)

    def _apply(self, weights: Mapping[int, float]) -> None:
        if weights:
            self._commit_step(weights, mean(self._results[task].loss for task in weights))

    def _start_task(self, site: int, local_steps: int, now: float) -> None:
        if not self._is_finished:
            self._began[site] = now
            self._assign(site, self.step - 1, self.context.steps[-1], [], local_steps)


class FedFix(FedAvg):
    """Fraboni et al., 2023: the clock closes rounds. A site that reports less often weighs more when it does."""

    def __init__(self, context: RoundContext, local_steps: int, round_s: float | None) -> None:
        """By default a round follows the median site's time."""
        super().__init__(context, local_steps)
        self._round_s = round_s
        self._last_end = 0.0

    def _schedule(self, now: float) -> None:
        round_s = self._round_s or _ROUND_SLACK * median_low(self._took_s)

        def rounds(seconds: float) -> int:
            return max(1, math.ceil(seconds / round_s))

        if self._open_tasks:
            if not self._arrived:
                return
            # Rounds in which nothing arrived change nothing.
            first = min(self._began[task.island] + self._took_s[task.island] for task in self._arrived)
            round_end = self._last_end + rounds(first - self._last_end) * round_s
            if now < round_end:
                self.wake_at = round_end
                return
        weights = {
            task.id: min(1.0, rounds(self._took_s[task.island]) * self._importance[task.island])
            for task in self._arrived
        }
        self._last_end = now
        self._end_round(weights, now)


@dataclass
class _ArrivalGroup:
    due: float
    deadline: float
    waits_for: set[int] = field(default_factory=set)
    arrived: list[RoundTask] = field(default_factory=list)


class FedCompass(FedAvg):
    """Li et al., 2024: faster sites take more steps, up to `local_steps`, so that groups of them arrive together."""

    def __init__(self, context: RoundContext, local_steps: int) -> None:
        super().__init__(context, local_steps)
        self._min_steps = math.ceil(_MIN_STEPS_FRACTION * local_steps)
        self._step_s: dict[int, float] = {}
        self._groups: list[_ArrivalGroup] = []
        self._late: list[RoundTask] = []

    def _on_result(self, task: RoundTask, result: TaskResult, now: float) -> None:
        site = task.island
        step_s = (now - self._began[task.island]) / task.local_steps
        if site not in self._step_s:
            # A site's first result only times it, and stands alone.
            self._groups.append(_ArrivalGroup(now, now, {site}))
        smoothed_s = _SPEED_MEMORY * self._step_s.get(site, step_s) + (1 - _SPEED_MEMORY) * step_s
        self._step_s[site] = max(smoothed_s, 1e-9)
        if group := next((group for group in self._groups if site in group.waits_for), None):
            group.waits_for.remove(site)
            group.arrived.append(task)
        else:
            self._late.append(task)
            self._join_group(site, now)

    def _schedule(self, now: float) -> None:
        if not self._began:
            for site in range(self.context.world_size):
                self._start_task(site, self._min_steps, now)
        ready = [group for group in self._groups if group.arrived and (not group.waits_for or group.deadline <= now)]
        for group in ready:
            if self._is_finished:
                return
            self._groups.remove(group)
            tasks = group.arrived + self._late
            self._late = []
            # A change counts for less the more rounds it is out of date.
            self._apply({task.id: self._importance[task.island] / math.sqrt(self.step - task.after) for task in tasks})
            for site in sorted((task.island for task in group.arrived), key=self._step_s.__getitem__):
                self._join_group(site, now)
        self.wake_at = min((group.deadline for group in self._groups if group.arrived), default=math.inf)

    def _join_group(self, site: int, now: float) -> None:
        step_s = self._step_s[site]
        max_steps = self._local_steps

        def steps_until(time: float) -> int:
            return math.floor((time - now) / step_s + 1e-9)

        if fitting := [group for group in self._groups if self._min_steps <= steps_until(group.due) <= max_steps]:
            group = max(fitting, key=lambda group: group.due)
            steps = steps_until(group.due)
        else:
            # A new group is timed so that the sites of another can join it when theirs is done.
            ends = (
                other.deadline + max_steps * min(self._step_s[member] for member in other.waits_for)
                for other in self._groups
                if other.waits_for and other.deadline > now
            )
            feasible = [steps for steps in map(steps_until, ends) if steps <= max_steps]
            steps = max(self._min_steps, max(feasible, default=max_steps))
            group = _ArrivalGroup(now + steps * step_s, now + _DEADLINE_FACTOR * steps * step_s)
            self._groups.append(group)
        group.waits_for.add(site)
        self._start_task(site, steps, now)


class FedAvgMethod(SyncMethod):
    label = "every site's changes"

    def has_scheduler(self, num_islands: int) -> bool:
        return True

    def make_scheduler(self, context: RoundContext) -> RoundScheduler:
        return FedAvg(context, self.settings.every)

    def weight_copies(self, num_islands: int) -> int:
        error = 0 if self.settings.feedback == "none" else 1
        return 2 + num_islands + error

    def _describe_schedule(self) -> str:
        return f"after {self.settings.every} local steps"


class FedFixMethod(FedAvgMethod):
    label = "sites' changes by the clock (FedFix)"

    def make_scheduler(self, context: RoundContext) -> RoundScheduler:
        return FedFix(context, self.settings.every, self.settings.round_s)


class FedCompassMethod(FedAvgMethod):
    label = "sites' changes in groups that arrive together (FedCompass)"

    def make_scheduler(self, context: RoundContext) -> RoundScheduler:
        return FedCompass(context, self.settings.every)

    def _describe_schedule(self) -> str:
        return f"after up to {self.settings.every} local steps"


SYNC_METHODS = {"fedavg": FedAvgMethod, "fedfix": FedFixMethod, "fedcompass": FedCompassMethod}
