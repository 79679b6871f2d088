"""Gradient coding, and Sequential Gradient Coding (Krishnan et al., 2023), which also retries in later rounds.

Step t begins in round t, and must be complete by round t + `delay`. The steps in between belong to other runs of a
sweep. A round ends without its late islands if every step can still meet that, which covers the paper's patterns and
more. Otherwise it waits, so no pattern gives a wrong sum.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from atoll.data.order import split_in_proportion
from atoll.methods.gradient_coding.codes import GradientCode, make_code
from atoll.sync.rounds.scheduler import RoundContext, RoundScheduler, RoundTask, TaskResult


@dataclass
class _Part:
    """Some of a step's samples, under one code."""

    step: int
    code: GradientCode
    chunks: list[list[int]]
    finished: dict[int, int] = field(default_factory=dict)
    """A finished task for each kind of sum."""
    requested: dict[int, list[int]] = field(default_factory=dict)
    """All tasks, by the kind of sum."""

    @property
    def is_complete(self) -> bool:
        return len(self.finished) >= self.code.needed

    def task_ids(self) -> list[int]:
        return [task_id for ids in self.requested.values() for task_id in ids]

    def needs(self, island: int) -> bool:
        return not self.is_complete and self.code.kind(island) not in self.finished


class _CodedScheduler(RoundScheduler):
    def __init__(
        self, context: RoundContext, shares: Sequence[tuple[GradientCode, float]], delay: int, grace: float
    ) -> None:
        """`shares` gives each part's code and relative size.

        An island is late when it has taken 1 + `grace` times as long as the first to finish.
        """
        super().__init__(context)
        self._shares = shares
        self._delay = delay
        self._grace = grace
        self._round = context.steps.start - 1
        self._round_began = 0.0
        self._deadline = math.inf
        self._parts: dict[int, list[_Part]] = {}
        self._part_of: dict[int, _Part] = {}
        self._open_by_island: defaultdict[int, set[int]] = defaultdict(set)

    def _begin_round(self) -> None:
        raise NotImplementedError

    def _can_end_round(self) -> bool:
        raise NotImplementedError

    def _is_kept(self, part: _Part) -> bool:
        """Whether a late island goes on with its task after the round."""
        return False

    def _request(self, island: int, part: _Part) -> None:
        if part.needs(island) and not any(self._part_of[task] is part for task in self._open_by_island[island]):
            samples = [(factor, part.chunks[chunk]) for chunk, factor in part.code.factors(island).items()]
            task = self._assign(island, part.step - self._delay - 1, part.step, samples)
            self._part_of[task.id] = part
            part.requested.setdefault(part.code.kind(island), []).append(task.id)
            self._open_by_island[island].add(task.id)

    def _on_result(self, task: RoundTask, result: TaskResult, now: float) -> None:
        part = self._part_of[task.id]
        if part.needs(task.island):
            kind = part.code.kind(task.island)
            part.finished[kind] = task.id
            self._drop(part.task_ids() if part.is_complete else part.requested[kind])
        if self._open_by_island[task.island] == {task.id}:
            self._deadline = min(self._deadline, now + self._grace * (now - self._round_began))
        self._open_by_island[task.island].discard(task.id)

    def _drop(self, ids: Iterable[int]) -> None:
        dropped = self._open_tasks.intersection(ids)
        for task in dropped:
            self._open_by_island[self._tasks[task].island].discard(task)
        self._cancel(dropped)

    def _schedule(self, now: float) -> None:
        while not self._is_finished:
            if self.step in self._parts and all(part.is_complete for part in self._parts[self.step]):
                self._end_step(self._parts.pop(self.step))
            elif not self._open_tasks or (now >= self._deadline and self._can_end_round()):
                self._next_round(now)
            else:
                self.wake_at = self._deadline if now < self._deadline else math.inf
                return

    def _next_round(self, now: float) -> None:
        self._drop([task for task in self._open_tasks if not self._is_kept(self._part_of[task])])
        self._round += 1
        self._round_began = now
        self._deadline = math.inf
        assert self._round <= self.step + self._delay
        if self._round in self.context.steps:
            self._parts[self._round] = self._split_step(self._round)
        self._begin_round()

    def _split_step(self, step: int) -> list[_Part]:
        sizes = [size / code.num_chunks for code, size in self._shares for _ in range(code.num_chunks)]
        samples, costs = self.context.samples(step)
        chunks = iter(split_in_proportion(samples, costs, sizes))
        return [_Part(step, code, [next(chunks) for _ in range(code.num_chunks)]) for code, _ in self._shares]

    def _end_step(self, parts: list[_Part]) -> None:
        weights: dict[int, float] = {}
        for part in parts:
            weights |= zip(part.finished.values(), part.code.weights(part.finished), strict=True)
            for task_id in part.task_ids():
                del self._part_of[task_id]
        self._commit_step(weights)


class SelectiveRepeat(_CodedScheduler):
    """SR-SGC: if too few sums of a step came, just enough islands compute theirs `burst` rounds later instead.

    With no `burst`, it is plain gradient coding.
    """

    def __init__(self, context: RoundContext, stragglers: int, burst: int, grace: float) -> None:
        super().__init__(context, [(make_code(context.world_size, stragglers), 1.0)], burst, grace)

    def _begin_round(self) -> None:
        repeating: dict[int, int] = {}
        due = self._parts.get(self._round - self._delay, []) if self._delay else []
        for part in due:
            for island in range(self.context.world_size):
                if part.needs(island) and len(part.finished) + len(repeating) < part.code.needed:
                    repeating.setdefault(part.code.kind(island), island)
            for island in repeating.values():
                self._request(island, part)
        for part in self._parts.get(self._round, ()):
            for island in set(range(self.context.world_size)).difference(repeating.values()):
                self._request(island, part)

    def _can_end_round(self) -> bool:
        return all(part.is_complete for part in self._parts.get(self._round - self._delay, ()))


class Multiplexed(_CodedScheduler):
    """M-SGC: most samples go to one island, spread over `window` - 1 rounds. The rest are coded, over `burst` more.

    An island that missed a chunk of its own computes that in place of a coded sum, which the others make up for.
    """

    def __init__(self, context: RoundContext, stragglers: int, burst: int, window: int, grace: float) -> None:
        self._num_private = window - 1
        shares = [(make_code(context.world_size, 0), float(context.world_size))] * self._num_private
        if stragglers < context.world_size:
            code = make_code(context.world_size, stragglers)
            shares += [(code, 1 / code.load)] * burst
        super().__init__(context, shares, window - 2 + burst, grace)

    def _begin_round(self) -> None:
        for step, parts in self._parts.items():
            slot = self._round - step
            for island in range(self.context.world_size):
                missed = self._missed(island, parts, slot - 1) if slot >= self._num_private else []
                for part in missed[:1] or parts[slot : slot + 1]:
                    self._request(island, part)

    def _can_end_round(self) -> bool:
        for step, parts in self._parts.items():
            slot = self._round - step
            retries = self._delay - max(slot, self._num_private - 1)
            missed = [len(self._missed(island, parts, slot)) for island in range(self.context.world_size)]
            if max(missed) > retries or not all(part.is_complete for part in parts[self._num_private : slot + 1]):
                return False
            if retries and len(parts) > self._num_private:
                code = parts[-1].code
                if len({code.kind(island) for island, count in enumerate(missed) if not count}) < code.needed:
                    return False
        return True

    def _is_kept(self, part: _Part) -> bool:
        """The paper drops all late work. An island's own chunk falls to nobody else, so it would only be repeated."""
        return any(part is own for own in self._parts[part.step][: self._num_private])

    def _missed(self, island: int, parts: list[_Part], slot: int) -> list[_Part]:
        """The island's own chunks, up to that slot, that it has not finished."""
        return [part for part in parts[: min(slot + 1, self._num_private)] if part.needs(island)]
