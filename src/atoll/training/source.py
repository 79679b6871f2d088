"""Where a step's samples come from. By default, a tokenized corpus."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from atoll.core.seeds import derive
from atoll.data.corpus import Corpus
from atoll.models.dropout import sample_dropout_seed
from atoll.models.packing import MaskedSample
from atoll.models.token_loss import even_chunks
from atoll.training.adapter_options import adapters
from atoll.training.batch import Batch
from atoll.training.executors.base import PassStats
from atoll.training.job import Job
from atoll.training.roles import Roles

_EVALUATED_AT_ONCE = 256
"""Samples. Planning the micro-batches of many more would take long."""
_EVALUATED_AS_ONE_STEP = 32
"""Rows, for an objective whose loss depends on the other rows of its step."""


def corpus_batch(corpus: Corpus, indices: Sequence[int], unrelated_rows: Sequence[int] = ()) -> Batch:
    """A labeled row's unrelated sample is drawn from `unrelated_rows`, or else from `indices`."""
    indices = list(indices)
    if corpus.kind == "pairs":
        return Batch(
            lambda index: corpus.samples(indices[index // 2])[index % 2],
            corpus.sample_lengths[indices].ravel().tolist(),
            corpus.sample_loss_token_counts[indices].ravel().tolist(),
            samples_per_row=2,
        )
    batch = Batch(
        lambda index: corpus[indices[index]],
        corpus.lengths[indices].tolist(),
        corpus.loss_token_counts[indices].tolist(),
    )
    if corpus.labels is None:
        return batch
    batch = replace(batch, read_unrelated=lambda index: corpus[_other_row(indices[index], unrelated_rows or indices)])
    return batch.with_sample_extras(is_desirable=corpus.labels[indices].tolist())


def sample_loss_token_counts(corpus: Corpus, indices: Sequence[int]) -> np.ndarray:
    """For each sample of these rows."""
    counts = corpus.sample_loss_token_counts if corpus.kind == "pairs" else corpus.loss_token_counts
    return counts[list(indices)].ravel()


def evaluation_batches(corpus: Corpus, indices: Sequence[int]) -> Iterator[Batch]:
    for start in range(0, len(indices), _EVALUATED_AT_ONCE):
        yield corpus_batch(corpus, indices[start : start + _EVALUATED_AT_ONCE])


def evaluation_steps(indices: Sequence[int]) -> list[Sequence[int]]:
    """The held-out rows that stand for a step together. They depend on neither the islands nor the batch size."""
    return [indices[chunk] for chunk in even_chunks(len(indices), _EVALUATED_AS_ONE_STEP)]


def _other_row(row: int, candidates: Sequence[int]) -> int:
    place = derive("unrelated row", row) % len(candidates)
    return candidates[place - 1] if candidates[place] == row else candidates[place]


class BatchSource:
    """Gives a step's batches from the job's corpus. Rollouts and zeroth-order trials extend it.

    A step is a list of numbered items, which islands share out and take over from each other. Here an item is a row.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        lora = adapters(job.config, job.inputs.folder)
        self._has_lora_dropout = bool(lora and lora.dropout)
        self.num_islands = 1
        self.reading_s = 0.0
        """The running total of the seconds spent reading training samples."""

    def begin_generation(self, roles: Roles) -> None:
        self.num_islands = len(roles.sample_ranks)

    def begin_step(self, check: Callable[[], None]) -> None:
        """Before an evaluation, and in a pool before each step. All islands call it together."""

    def items(self, step: int, num_islands: int) -> list[int]:
        """All of the step's items. It is a pure function, which any thread may call."""
        return self._job.rows(step)

    def costs(self, step: int, items: Sequence[int]) -> list[int]:
        """In tokens."""
        return self._job.corpus.lengths[list(items)].tolist()

    def batches(self, step: int, items: Sequence[int]) -> Iterator[Batch]:
        """The samples of these items. It may wait for them, and yields no empty batch."""
        if items:
            yield self._batch(step, items)

    def loss_token_counts(self, step: int) -> np.ndarray:
        """For each sample of the step, on all islands. In an online job, it is known only after `end_step`."""
        return sample_loss_token_counts(self._job.corpus, self._job.rows(step))

    def warm_up_batch(self) -> Batch | None:
        """Samples that are at hand, and like those of a step."""
        return self._batch(1, self._job.rows(1))

    def after_micro_batch(self) -> None:
        """A chance for a source that has work of its own to get on with it."""

    def end_step(self, stats: PassStats) -> None:
        """Called after backward. The islands of an online job tell each other here what their samples were."""

    def step_metrics(self, step: int, stats: PassStats) -> dict[str, Any]:
        """Called once the step's gradient is computed. The result goes to `metrics.jsonl`."""
        return {}

    def commit(self, step: int) -> None:
        """The step is about to take effect."""

    def evaluate(self, corpus: Corpus, indices: Sequence[int], summed_loss: Callable[[Batch], float]) -> float:
        """The job's measure, summed over these held-out samples."""
        return sum(map(summed_loss, evaluation_batches(corpus, indices)))

    def evaluation_weight(self, corpus: Corpus, indices: Sequence[int]) -> float:
        """What the sum that `evaluate` gives for these rows is divided by."""
        return self._job.objective.weight(sample_loss_token_counts(corpus, indices))

    @cached_property
    def _training_rows(self) -> Sequence[int]:
        return self._job.training_rows

    def _batch(self, step: int, indices: Sequence[int]) -> Batch:
        corpus = self._job.corpus
        batch = corpus_batch(corpus, indices, self._training_rows if corpus.kind == "labeled" else ())
        _, run_step = self._job.place(step)

        def timed_read(index: int) -> MaskedSample:
            start = time.perf_counter()
            sample = batch.read(index)
            self.reading_s += time.perf_counter() - start
            return sample

        def dropout_key(index: int) -> int:
            return sample_dropout_seed(self._job.config.seed, run_step, indices[index // batch.samples_per_row])

        lora_seed = derive(self._job.config.seed, "lora dropout", run_step) if self._has_lora_dropout else None
        return replace(batch, read=timed_read, dropout_key=dropout_key, lora_dropout_seed=lora_seed)
