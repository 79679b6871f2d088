"""Runs the teacher on the samples whose targets are not in the cache yet, and frees it again."""

import shutil
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from atoll.core.device import pick_device, release_memory
from atoll.core.errors import UserError
from atoll.core.progress import ProgressDisplay
from atoll.data.corpus import Corpus
from atoll.kernels.base import Backend
from atoll.kernels.select import select_training_backend
from atoll.training.frozen_model import FrozenModel, load_frozen
from atoll.training.job.teacher import TeacherModel, naming_the_teacher
from atoll.training.source import corpus_batch
from atoll.training.teacher.head import top_k_logprobs, write_head
from atoll.training.teacher.targets import HEAD_FILE, HIDDEN, TOP_IDS, TOP_LOGPROBS, TeacherTargets, sample_key

_PART_TOKENS = 2**14
_PART_HIDDEN_VALUES = 2**22
"""A part is in memory whole, and an interruption loses the one that is under way."""

WantedRows = Sequence[tuple[Corpus, Sequence[int]]]


@dataclass(frozen=True)
class _Part:
    """Samples that are scored and stored together."""

    corpus: Corpus
    rows: np.ndarray
    keys: np.ndarray

    @property
    def lengths(self) -> np.ndarray:
        return self.corpus.lengths[self.rows]

    @property
    def loss_token_counts(self) -> np.ndarray:
        return self.corpus.loss_token_counts[self.rows].astype(np.int64)


def score_missing(teacher: TeacherModel, targets: TeacherTargets, wanted: WantedRows, display: ProgressDisplay) -> int:
    """Complete `targets` for these rows. Returns how many samples the teacher had to score."""
    # Two runs that start together must not both do the work.
    with FileLock(targets.folder.with_suffix(".lock")):
        parts = list(_missing_parts(teacher, targets, wanted))
        lacks_head = not (targets.spec.top_k or (targets.folder / HEAD_FILE).exists())
        targets.write_spec()
        if parts or lacks_head:
            _check_disk(targets, parts, lacks_head)
            _score(teacher, targets, parts, lacks_head, display)
            release_memory()
    return sum(len(part.rows) for part in parts)


def _missing_parts(teacher: TeacherModel, targets: TeacherTargets, wanted: WantedRows) -> Iterator[_Part]:
    known_keys = targets.stored_keys()
    max_loss_tokens = _PART_HIDDEN_VALUES // targets.spec.hidden_size
    for corpus, rows in wanted:
        all_keys = np.fromiter(_checked_keys(teacher, corpus, rows), np.int64, len(rows))
        _, firsts = np.unique(all_keys, return_index=True)
        missing = np.sort(firsts[~np.isin(all_keys[firsts], known_keys)])
        whole = _Part(corpus, np.asarray(rows, np.int64)[missing], all_keys[missing])
        known_keys = np.concatenate([known_keys, whole.keys])
        shares = np.maximum(whole.lengths / _PART_TOKENS, whole.loss_token_counts / max_loss_tokens)
        part_numbers = (shares.cumsum() - shares).astype(np.int64)
        for places in np.split(np.arange(len(missing)), np.flatnonzero(np.diff(part_numbers)) + 1):
            if len(places):
                yield _Part(corpus, whole.rows[places], whole.keys[places])


def _checked_keys(teacher: TeacherModel, corpus: Corpus, rows: Sequence[int]) -> Iterator[int]:
    """Refuses a sample that the teacher cannot read as the student does."""
    name = teacher.config.model
    max_length = teacher.inputs.num_positions
    is_unshared = np.zeros(corpus.stats.max_token_id + 1, bool)
    is_unshared[[token for token in teacher.unshared_tokens if token < len(is_unshared)]] = True
    for row in rows:
        sample = corpus[row]
        if len(sample.ids) > max_length:
            raise UserError(
                f"A sample has {len(sample.ids):,} tokens, but --teacher {name} has only {max_length:,} positions. "
                f"Add --seq-len {max_length}."
            )
        unshared = sample.ids[is_unshared[sample.ids]]
        if len(unshared):
            raise UserError(
                f"The data has the token {teacher.unshared_tokens[unshared[0]]!r}, which the tokenizer of --teacher "
                f"{name} lacks or has under another id. Choose a teacher with the student's tokenizer, or a "
                "--chat-template and data without that token."
            )
        yield sample_key(sample)


def _check_disk(targets: TeacherTargets, parts: Sequence[_Part], lacks_head: bool) -> None:
    spec = targets.spec
    needed_bytes = spec.disk_bytes(sum(int(part.loss_token_counts.sum()) for part in parts), lacks_head)
    free_bytes = shutil.disk_usage(targets.folder).free
    if needed_bytes > free_bytes:
        smaller = "lower --teacher-top-k" if spec.top_k else "add --teacher-top-k 32"
        raise UserError(
            f"The teacher's outputs need {needed_bytes / 1e6:,.0f} MB of disk in {targets.folder.parent}, which has "
            f"{free_bytes / 1e6:,.0f} MB free. Set ATOLL_CACHE to a folder on another disk, or {smaller}."
        )


def _score(
    teacher: TeacherModel, targets: TeacherTargets, parts: Sequence[_Part], lacks_head: bool, display: ProgressDisplay
) -> None:
    config = teacher.config
    spec = targets.spec
    backend = select_training_backend(pick_device(config.device), spec.torch_dtype, config.kernels)
    sizes = [int(part.lengths.sum()) for part in parts]
    longest_sample = max((int(part.lengths.max()) for part in parts), default=2)
    with (
        naming_the_teacher(),
        load_frozen(config, teacher.inputs, backend, longest_sample, max(sizes, default=2)) as model,
    ):
        if not sum(1 for _ in model.head_slices()):
            raise UserError("its logits do not come from one linear layer on its last hidden state.")
        if lacks_head:
            write_head(targets.folder / HEAD_FILE, model.head_slices(), spec)
        started_at = time.monotonic()
        total = sum(sizes)
        for part, done in zip(parts, np.cumsum(sizes).tolist(), strict=True):
            values = _stored_values(model, _hidden_states(model, part, backend), targets, backend)
            targets.write_part(part.corpus.fingerprint, part.keys, part.loss_token_counts, values)
            tokens_per_s = done / max(time.monotonic() - started_at, 1e-9)
            left = timedelta(seconds=round((total - done) / tokens_per_s))
            display.show("teacher: token", done, total, f"{tokens_per_s:,.0f} tokens/s  {left} left")
    display.close()


def _hidden_states(model: FrozenModel, part: _Part, backend: Backend) -> Tensor:
    batch = corpus_batch(part.corpus, part.rows.tolist())
    by_sample: dict[int, Tensor] = {}
    for indices, hidden in model.head_inputs(batch):
        counts = [batch.loss_token_counts[index] for index in indices]
        by_sample.update(zip(indices, hidden.to(backend.dtype).split(counts), strict=True))
    hidden = torch.cat([by_sample[index] for index in range(len(batch))])
    if not hidden.isfinite().all():
        fix = "Use --dtype float32 or bfloat16." if backend.dtype == torch.float16 else "Its weights may be damaged."
        raise UserError(f"it gives NaN or infinity. {fix}")
    return hidden


def _stored_values(
    model: FrozenModel, hidden: Tensor, targets: TeacherTargets, backend: Backend
) -> dict[str, np.ndarray]:
    if not targets.spec.top_k:
        return {HIDDEN: hidden.cpu().view(torch.uint8).numpy()}
    ids, logprobs = top_k_logprobs(hidden, model.head_slices(), targets.spec, backend)
    return {TOP_IDS: ids.cpu().numpy(), TOP_LOGPROBS: logprobs.cpu().numpy()}
