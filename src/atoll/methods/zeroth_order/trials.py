"""A step's forward passes as trials, which islands divide among themselves as they would samples (DistZO2)."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from atoll.data.order import split_by_cost
from atoll.training.batch import Batch
from atoll.training.executors.perturbation import direction_key
from atoll.training.job import Job
from atoll.training.source import BatchSource, sample_loss_token_counts

_SIGNS = ((1, -1), (1,), (-1,))
_BOTH, _PLUS, _MINUS = range(len(_SIGNS))
_MAX_PARTS = 2**21
_MAX_DIRECTIONS = 256


@dataclass(frozen=True)
class Trial:
    direction: int
    signs: tuple[int, ...]
    rows: list[int]


class Trials:
    """One step's trials. An id encodes all about its trial, so any island can take over another's."""

    def __init__(self, job: Job, step: int) -> None:
        self._config = job.config
        self._lengths = job.corpus.lengths
        rows = job.rows(step)
        count = job.config.zo_directions
        self.groups = [rows[direction::count] for direction in range(count)]
        """The samples that try each direction."""
        self._parts: dict[tuple[int, int], list[list[int]]] = {}

    def plan(self, num_islands: int) -> list[int]:
        """The ids of the trials, split by direction, by sample or by sign."""
        config = self._config
        groups = [(index, rows) for index, rows in enumerate(self.groups) if rows]
        if config.sync == "byte" or (config.zo_parallel == "auto" and len(groups) >= num_islands):
            return [_trial_id(index, _BOTH, 0, 1) for index, _ in groups]
        # A pair's two halves are equal, whatever the samples' lengths. Many samples can follow the islands' speeds.
        has_few_samples = num_islands % 2 == 0 and sum(map(len, self.groups)) < 8 * num_islands
        if config.zo_parallel == "data" or (config.zo_parallel == "auto" and not has_few_samples):
            return [_trial_id(index, _BOTH, part, len(rows)) for index, rows in groups for part in range(len(rows))]
        num_pairs = num_islands if num_islands % 2 else num_islands // 2
        trial_ids = []
        for index, rows in groups:
            num_parts = min(num_pairs, len(rows))
            for part in range(num_parts):
                trial_ids += [_trial_id(index, _PLUS, part, num_parts), _trial_id(index, _MINUS, part, num_parts)]
        return trial_ids

    def decode(self, trial_id: int) -> Trial:
        rest, direction = divmod(trial_id, _MAX_DIRECTIONS)
        rest, side = divmod(rest, len(_SIGNS))
        part, count = divmod(rest, _MAX_PARTS)
        if (direction, count) not in self._parts:
            rows = self.groups[direction]
            self._parts[direction, count] = split_by_cost(rows, self._lengths[rows].tolist(), count)
        return Trial(direction, _SIGNS[side], self._parts[direction, count][part])

    def costs(self, trial_ids: Iterable[int]) -> list[int]:
        """In tokens, of which each sign counts half."""
        return [int(self._lengths[trial.rows].sum()) * len(trial.signs) // 2 for trial in map(self.decode, trial_ids)]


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
        for trial in map(trials.decode, items):
            for sign in trial.signs:
                rows.setdefault(trial.direction, {}).setdefault(sign, []).extend(trial.rows)
        _, run_step = self._job.place(step)
        for direction, by_sign in rows.items():
            key = direction_key(self._job.config.seed, run_step, direction)
            counts = sample_loss_token_counts(self._job.corpus, trials.groups[direction])
            for sign, own in by_sign.items():
                batch = self._batch(step, sorted(own))
                yield TrialBatch(**vars(batch), trial=TrialSide(direction, key, sign, counts))


def _trial_id(direction: int, side: int, part: int, count: int) -> int:
    return ((part * _MAX_PARTS + count) * len(_SIGNS) + side) * _MAX_DIRECTIONS + direction
