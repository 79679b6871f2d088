"""Sites take steps on their own data. These decide how many, and when whose changes are applied to the common model."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import mean, median_low

from atoll.sync.rounds.scheduler import RoundContext, RoundScheduler, RoundTask, TaskResult

# A round a little longer than the median site needs, so that this site does not just miss it.
_ROUND_SLACK = 1.1
_FEWEST_STEPS = 1 / 5
_DEADLINE = 1.5
_SPEED_MEMORY = 0.1


class FedAvg(RoundScheduler):
    """Every round waits for every site."""

    def __init__(self, team: RoundContext, local_steps: int) -> None:
        super().__init__(team)
        self._local_steps = local_steps
        self._importance = [weight / sum(team.importance) for weight in team.importance]
        self._began: dict[int, float] = {}
        self._took_s = [math.inf] * team.size
        """For each site's last task, from handing it out until the result was here."""
        self._arrived: list[RoundTask] = []

    def _on_result(self, task: RoundTask, result: TaskResult, now: float) -> None:
        self._took_s[task.island] = now - self._began[task.island]
        self._arrived.append(task)

    def _rule(self, now: float) -> None:
        if not self._open:
            self._end_round({task.id: self._importance[task.island] for task in self._arrived}, now)

    def _end_round(self, weights: Mapping[int, float], now: float) -> None:
        """Without `weights`, the first one begins."""
        sites = [self._tasks[task].island for task in weights] or range(self.team.size)
        self._apply(weights)
        self._arrived = []
        for site in sites:
            self._send_off(site, self._local_steps, now)

    def _apply(self, weights: Mapping[int, float]) -> None:
        if weights:
            self._conclude(weights, mean(self._results[task].loss for task in weights))

    def _send_off(self, site: int, local_steps: int, now: float) -> None:
        if not self._over:
            self._began[site] = now
            self._assign(site, self.step - 1, self.team.steps[-1], [], local_steps)


class FedFix(FedAvg):
    """Fraboni et al., 2023: the clock closes rounds. A site that reports less often weighs more when it does."""

    def __init__(self, team: RoundContext, local_steps: int, round_s: float | None) -> None:
        """By default a round follows the median site's time."""
        super().__init__(team, local_steps)
        self._round_s = round_s
        self._last_end = 0.0

    def _rule(self, now: float) -> None:
        round_s = self._round_s or _ROUND_SLACK * median_low(self._took_s)

        def rounds(seconds: float) -> int:
            return max(1, math.ceil(seconds / round_s))

        if self._open:
            if not self._arrived:
                return
            # Rounds in which nothing arrived change nothing.
            first = min(self._began[task.island] + self._took_s[task.island] for task in self._arrived)
            if now < (bell := self._last_end + rounds(first - self._last_end) * round_s):
                self.wake_at = bell
                return
        weights = {t.id: min(1.0, rounds(self._took_s[t.island]) * self._importance[t.island]) for t in self._arrived}
        self._last_end = now
        self._end_round(weights, now)


@dataclass
class _Group:
    due: float
    deadline: float
    waits_for: set[int] = field(default_factory=set)
    arrived: list[RoundTask] = field(default_factory=list)


class FedCompass(FedAvg):
    """Li et al., 2024: faster sites take more steps, up to `local_steps`, so that groups of them arrive together."""

    def __init__(self, team: RoundContext, local_steps: int) -> None:
        super().__init__(team, local_steps)
        self._fewest = math.ceil(_FEWEST_STEPS * local_steps)
        self._step_s: dict[int, float] = {}
        self._groups: list[_Group] = []
        self._late: list[RoundTask] = []

    def _on_result(self, task: RoundTask, result: TaskResult, now: float) -> None:
        site = task.island
        step_s = (now - self._began[task.island]) / task.local_steps
        if site not in self._step_s:
            # A site's first result only times it, and stands alone.
            self._groups.append(_Group(now, now, {site}))
        self._step_s[site] = max(_SPEED_MEMORY * self._step_s.get(site, step_s) + (1 - _SPEED_MEMORY) * step_s, 1e-9)
        if group := next((group for group in self._groups if site in group.waits_for), None):
            group.waits_for.remove(site)
            group.arrived.append(task)
        else:
            self._late.append(task)
            self._place(site, now)

    def _rule(self, now: float) -> None:
        if not self._began:
            for site in range(self.team.size):
                self._send_off(site, self._fewest, now)
        for group in [g for g in self._groups if g.arrived and (not g.waits_for or g.deadline <= now)]:
            if self._over:
                return
            self._groups.remove(group)
            tasks = group.arrived + self._late
            self._late = []
            self._apply({task.id: self._importance[task.island] / math.sqrt(self.step - task.after) for task in tasks})
            for site in sorted((task.island for task in group.arrived), key=self._step_s.__getitem__):
                self._place(site, now)
        self.wake_at = min((group.deadline for group in self._groups if group.arrived), default=math.inf)

    def _place(self, site: int, now: float) -> None:
        step_s = self._step_s[site]
        most = self._local_steps

        def steps_until(time: float) -> int:
            return math.floor((time - now) / step_s + 1e-9)

        if fitting := [group for group in self._groups if self._fewest <= steps_until(group.due) <= most]:
            steps = steps_until((group := max(fitting, key=lambda group: group.due)).due)
        else:
            # A new group is timed so that the sites of another can join it when theirs is done.
            ends = (
                other.deadline + most * min(self._step_s[member] for member in other.waits_for)
                for other in self._groups
                if other.waits_for and other.deadline > now
            )
            steps = max(self._fewest, max((s for s in map(steps_until, ends) if s <= most), default=most))
            self._groups.append(group := _Group(now + steps * step_s, now + _DEADLINE * steps * step_s))
        group.waits_for.add(site)
        self._send_off(site, steps, now)
