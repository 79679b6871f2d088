"""Gradient coding, and Sequential Gradient Coding (Krishnan et al., 2023), which also retries in later rounds.

Step t begins in round t, and must be whole by round t + `delay`. The steps in between belong to other runs of a sweep.
A round ends without its late islands if every step can still meet that, which covers the paper's patterns and more.
Otherwise it waits, so no pattern gives a wrong sum.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from atoll.data.order import share_by_size
from atoll.sync.rounds.codes import GradientCode, make_code
from atoll.sync.rounds.scheduler import RoundContext, RoundScheduler, RoundTask, TaskResult


@dataclass
class _Part:
    """Some of a step's rows, under one code."""

    step: int
    code: GradientCode
    chunks: list[list[int]]
    got: dict[int, int] = field(default_factory=dict)
    """A finished task for each kind of sum."""
    asked: dict[int, list[int]] = field(default_factory=dict)

    @property
    def whole(self) -> bool:
        return len(self.got) >= self.code.needed

    def lacks(self, island: int) -> bool:
        return not self.whole and self.code.kind(island) not in self.got


class _Coded(RoundScheduler):
    def __init__(
        self, team: RoundContext, shares: Sequence[tuple[GradientCode, float]], delay: int, grace: float
    ) -> None:
        """`shares` gives each part's code and relative size. An island is late after 1 + `grace` times the first."""
        super().__init__(team)
        self._shares = shares
        self._delay = delay
        self._grace = grace
        self._round = team.steps.start - 1
        self._began = 0.0
        self._bell = math.inf
        self._parts: dict[int, list[_Part]] = {}
        self._part_of: dict[int, _Part] = {}
        self._left: defaultdict[int, set[int]] = defaultdict(set)
        """Open tasks, by island."""

    def _begin_round(self) -> None:
        raise NotImplementedError

    def _can_end_round(self) -> bool:
        raise NotImplementedError

    def _is_kept(self, part: _Part) -> bool:
        """Whether a late island goes on with its task after the round."""
        return False

    def _ask(self, island: int, part: _Part) -> None:
        if part.lacks(island) and not any(self._part_of[task] is part for task in self._left[island]):
            rows = [(factor, part.chunks[chunk]) for chunk, factor in part.code.factors(island).items()]
            task = self._assign(island, part.step - self._delay - 1, part.step, rows)
            self._part_of[task.id] = part
            part.asked.setdefault(part.code.kind(island), []).append(task.id)
            self._left[island].add(task.id)

    def _on_result(self, task: RoundTask, result: TaskResult, now: float) -> None:
        part = self._part_of[task.id]
        if part.lacks(task.island):
            part.got[kind := part.code.kind(task.island)] = task.id
            self._drop(id for ids in (part.asked.values() if part.whole else [part.asked[kind]]) for id in ids)
        if self._left[task.island] == {task.id}:
            self._bell = min(self._bell, now + self._grace * (now - self._began))
        self._left[task.island].discard(task.id)

    def _drop(self, ids: Iterable[int]) -> None:
        dropped = self._open.intersection(ids)
        for task in dropped:
            self._left[self._tasks[task].island].discard(task)
        self._cancel(dropped)

    def _rule(self, now: float) -> None:
        while not self._over:
            if self.step in self._parts and all(part.whole for part in self._parts[self.step]):
                self._end_step(self._parts.pop(self.step))
            elif not self._open or (now >= self._bell and self._can_end_round()):
                self._drop([task for task in self._open if not self._is_kept(self._part_of[task])])
                self._round = self._round + 1
                self._began = now
                self._bell = math.inf
                assert self._round <= self.step + self._delay
                if self._round in self.team.steps:
                    self._parts[self._round] = self._cut(self._round)
                self._begin_round()
            else:
                self.wake_at = self._bell if now < self._bell else math.inf
                return

    def _cut(self, step: int) -> list[_Part]:
        sizes = [size / code.num_chunks for code, size in self._shares for _ in range(code.num_chunks)]
        chunks = iter(share_by_size(*self.team.rows(step), sizes))
        return [_Part(step, code, [next(chunks) for _ in range(code.num_chunks)]) for code, _ in self._shares]

    def _end_step(self, parts: list[_Part]) -> None:
        weights: dict[int, float] = {}
        for part in parts:
            weights |= zip(part.got.values(), part.code.weights(part.got), strict=True)
            for task in (task for ids in part.asked.values() for task in ids):
                del self._part_of[task]
        self._conclude(weights)


class SelectiveRepeat(_Coded):
    """SR-SGC: if too few sums of a step came, just enough islands compute theirs `burst` rounds later instead.

    With no `burst`, it is plain gradient coding.
    """

    def __init__(self, team: RoundContext, stragglers: int, burst: int, grace: float) -> None:
        super().__init__(team, [(make_code(team.size, stragglers), 1.0)], burst, grace)

    def _begin_round(self) -> None:
        repeating: dict[int, int] = {}
        for part in self._parts.get(self._round - self._delay, ()) if self._delay else ():
            for island in range(self.team.size):
                if part.lacks(island) and len(part.got) + len(repeating) < part.code.needed:
                    repeating.setdefault(part.code.kind(island), island)
            for island in repeating.values():
                self._ask(island, part)
        for part in self._parts.get(self._round, ()):
            for island in set(range(self.team.size)).difference(repeating.values()):
                self._ask(island, part)

    def _can_end_round(self) -> bool:
        return all(part.whole for part in self._parts.get(self._round - self._delay, ()))


class Multiplexed(_Coded):
    """M-SGC: most rows are one island's alone, spread over `window` - 1 rounds. The rest are coded, over `burst` more.

    An island that missed a chunk of its own computes that in place of a coded sum, which the others make up for.
    """

    def __init__(self, team: RoundContext, stragglers: int, burst: int, window: int, grace: float) -> None:
        self._num_private = window - 1
        shares = [(make_code(team.size, 0), float(team.size))] * self._num_private
        if stragglers < team.size:
            code = make_code(team.size, stragglers)
            shares += [(code, 1 / code.load)] * burst
        super().__init__(team, shares, window - 2 + burst, grace)

    def _begin_round(self) -> None:
        for step, parts in self._parts.items():
            slot = self._round - step
            for island in range(self.team.size):
                missed = self._missed(island, parts, slot - 1) if slot >= self._num_private else []
                for part in missed[:1] or parts[slot : slot + 1]:
                    self._ask(island, part)

    def _can_end_round(self) -> bool:
        for step, parts in self._parts.items():
            slot = self._round - step
            retries = self._delay - max(slot, self._num_private - 1)
            missed = [len(self._missed(island, parts, slot)) for island in range(self.team.size)]
            if max(missed) > retries or not all(part.whole for part in parts[self._num_private : slot + 1]):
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
        """Of its own chunks up to that slot."""
        return [part for part in parts[: min(slot + 1, self._num_private)] if part.lacks(island)]
