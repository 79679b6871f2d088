"""A step's forward passes as pieces of work that islands share out as they would rows (DistZO2)."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from atoll.data.order import share
from atoll.training.batch import Batch
from atoll.training.executors.perturbation import direction_key
from atoll.training.job import Job
from atoll.training.source import BatchSource

_SIGNS = ((1, -1), (1,), (-1,))
_MAX_PARTS = 2**21
_MAX_DIRECTIONS = 256


@dataclass(frozen=True)
class Trial:
    direction: int
    signs: tuple[int, ...]
    rows: list[int]


class Trials:
    """Each is named by a number that says all about it, so any island can take over another's."""

    def __init__(self, job: Job, step: int) -> None:
        self._config = job.config
        self._lengths = job.corpus.lengths
        rows = job.rows(step)
        count = job.config.zo_directions
        self.groups = [rows[direction::count] for direction in range(count)]
        """The rows that try each direction."""
        self._parts: dict[tuple[int, int], list[list[int]]] = {}

    def plan(self, num_islands: int) -> list[int]:
        config = self._config
        groups = [(index, rows) for index, rows in enumerate(self.groups) if rows]
        if config.sync == "byte" or (config.zo_parallel == "auto" and len(groups) >= num_islands):
            return [_number(index, 0, 0, 1) for index, _ in groups]
        # A pair's two halves are equal, whatever the rows' lengths. Many rows can follow the islands' speeds.
        has_few_rows = num_islands % 2 == 0 and sum(map(len, self.groups)) < 8 * num_islands
        if config.zo_parallel == "data" or (config.zo_parallel == "auto" and not has_few_rows):
            return [_number(index, 0, part, len(rows)) for index, rows in groups for part in range(len(rows))]
        pairs = num_islands if num_islands % 2 else num_islands // 2
        counts = [(index, min(pairs, len(rows))) for index, rows in groups]
        return [
            _number(index, side, part, count) for index, count in counts for part in range(count) for side in (1, 2)
        ]

    def open(self, number: int) -> Trial:
        rest, direction = divmod(number, _MAX_DIRECTIONS)
        rest, side = divmod(rest, len(_SIGNS))
        part, count = divmod(rest, _MAX_PARTS)
        if (direction, count) not in self._parts:
            rows = self.groups[direction]
            self._parts[direction, count] = share(rows, self._lengths[rows].tolist(), count)
        return Trial(direction, _SIGNS[side], self._parts[direction, count][part])

    def costs(self, numbers: Iterable[int]) -> list[int]:
        """In tokens, of which each sign counts half."""
        return [int(self._lengths[trial.rows].sum()) * len(trial.signs) // 2 for trial in map(self.open, numbers)]


@dataclass(frozen=True)
class TrialSide:
    """One sign of one direction."""

    direction: int
    key: int
    sign: int
    loss_token_counts: np.ndarray
    """Of all the samples that try this direction, on all islands."""


@dataclass(frozen=True, kw_only=True)
class TrialBatch(Batch):
    trial: TrialSide


class TrialSource(BatchSource):
    """Its items are trials. The batches of one direction follow each other."""

    def items(self, step: int, num_islands: int) -> list[int]:
        return Trials(self._job, step).plan(num_islands)

    def costs(self, step: int, items: Sequence[int]) -> list[int]:
        return Trials(self._job, step).costs(items)

    def batches(self, step: int, items: Sequence[int]) -> Iterator[Batch]:
        trials = Trials(self._job, step)
        rows: dict[int, dict[int, list[int]]] = {}
        for trial in map(trials.open, items):
            for sign in trial.signs:
                rows.setdefault(trial.direction, {}).setdefault(sign, []).extend(trial.rows)
        _, run_step = self._job.place(step)
        for direction, by_sign in rows.items():
            key = direction_key(self._job.config.seed, run_step, direction)
            counts = self._job.corpus.scored_counts[trials.groups[direction]]
            for sign, own in by_sign.items():
                yield TrialBatch(**vars(self._batch(step, sorted(own))), trial=TrialSide(direction, key, sign, counts))


def _number(direction: int, side: int, part: int, count: int) -> int:
    return ((part * _MAX_PARTS + count) * len(_SIGNS) + side) * _MAX_DIRECTIONS + direction
