"""The text that an export is calibrated on, and the other text that it is checked on."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from atoll.calibration.text import CorpusText
from atoll.chat.template import leading_ids
from atoll.core.errors import UserError
from atoll.core.seeds import derive
from atoll.data.corpus import MANIFEST_FILE, Corpus, Sample
from atoll.data.order import shuffled
from atoll.data.readers.builtin import BUILTIN_EVAL, builtin_text
from atoll.exporting.sources import RunSource
from atoll.training.job import Job, open_inputs, read_job

HELD_OUT = "held-out samples"
TRAINING = "training samples"
BUILT_IN = "built-in text"
_MAX_LOSS_TOKENS = 256
"""Of one sample, so that a few long ones do not take all the check's tokens."""
_MAX_CHECKED_SHARE = 0.25
"""Of the training samples, where none are held out. The others are left to calibration."""


@dataclass(frozen=True)
class ExportText:
    kind: str
    """What the samples of the check are."""
    checked: list[Sample]
    calibration: Sequence[Tensor] | None = None


def built_in_text(tokenizer: Any, num_tokens: int, max_length: int) -> ExportText:
    """The part of it that calibration does not use."""
    start = leading_ids(tokenizer)
    ids = tokenizer.encode(builtin_text(BUILTIN_EVAL)[: 8 * num_tokens], add_special_tokens=False)[:num_tokens]
    step = min(_MAX_LOSS_TOKENS, max_length) - len(start)
    windows = [np.array(start + ids[first : first + step], np.int64) for first in range(0, len(ids), step)]
    return ExportText(BUILT_IN, [Sample(window, np.arange(len(window)) > 0) for window in windows if len(window) > 1])


def run_text(run: RunSource, num_tokens: int, say: Callable[[str], None]) -> ExportText | None:
    """None if the run's data cannot be read any more."""
    try:
        job = _read_job(run)
    except UserError as error:
        say(f"Built-in text takes the place of the run's data, which cannot be used: {error}")
        return None
    corpus, held_out = job.held_out
    training = np.asarray(job.training_rows)
    if len(held_out):
        _, checked = _take(corpus, _in_random_order(held_out), num_tokens)
        return ExportText(HELD_OUT, checked, CorpusText(job.corpus, training))
    candidates = _in_random_order(training)[: int(_MAX_CHECKED_SHARE * len(training))]
    rows, checked = _take(job.corpus, candidates, num_tokens)
    return ExportText(TRAINING, checked, CorpusText(job.corpus, np.setdiff1d(training, rows)))


def _read_job(run: RunSource) -> Job:
    # The run's own copy of the model's small files has its chat template and its conversion already.
    config = dataclasses.replace(run.config, chat_template=None, ladder=None, trust_remote_code=run.trust_remote_code)
    config = dataclasses.replace(config, eval_rows=None)  # --check-tokens sets the check's own limit.
    inputs = open_inputs(config, run.folder)
    received = run.run.path / "data"
    if (received / "train" / MANIFEST_FILE).exists():
        eval_corpus = Corpus(received / "eval") if config.eval_data else None
        return Job(config, inputs, "", Corpus(received / "train"), eval_corpus)
    job = read_job(config, inputs, "", config.data, config.eval_data)
    # Other data would be split in another way, and trained samples would pass as held-out ones.
    is_same = job.corpus.fingerprint.startswith(str(run.run.identity().get("data", "")))
    if not (is_same or config.is_federated):
        raise UserError("It no longer gives the tokens that the run was trained on.")
    return job


def _in_random_order(rows: Sequence[int] | np.ndarray) -> np.ndarray:
    return np.asarray(rows)[shuffled(len(rows), derive("export"))]


def _take(corpus: Corpus, rows: Iterable[int], num_tokens: int) -> tuple[list[int], list[Sample]]:
    """The first rows that have about so many tokens, and their samples."""
    taken = []
    samples = []
    for row in rows:
        if num_tokens <= 0:
            break
        ids, loss_mask = corpus[row]
        length = np.flatnonzero(loss_mask)[:_MAX_LOSS_TOKENS][-1] + 1
        taken.append(row)
        samples.append(Sample(ids[:length], loss_mask[:length]))
        num_tokens -= length
    return taken, samples
