"""Chooses the prompts of `--metric` among a job's validation samples."""

import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np
from msgspec.structs import replace

from atoll.chat.template import ChatTemplate
from atoll.config.metrics import BUILT_IN_METRICS
from atoll.core.errors import UserError
from atoll.data.corpus import Corpus
from atoll.data.prepare import BUILTIN, records_of_rows
from atoll.scoring.prompts import EvalPrompts
from atoll.scoring.references import collect_prompts
from atoll.training.job.base import Job
from atoll.training.job.inputs import JobInputs

Sources = str | Sequence[str]


def read_prompts(
    inputs: JobInputs, data: Sources, corpus: Corpus, rows: Iterable[int], metrics: Sequence[str]
) -> EvalPrompts:
    """Those of some rows of the `corpus` that `inputs` has read from `data`."""
    if not corpus.has_prompts:
        raise UserError(
            "--metric scores responses to prompts, but the data to evaluate on is plain text. "
            "Give conversations, or prompts with their responses."
        )
    records = records_of_rows(data, inputs.tokenizer, inputs.reading, inputs.purpose, corpus, rows)
    template = ChatTemplate(inputs.tokenizer, inputs.reading.today)
    has_function = any(spec not in BUILT_IN_METRICS for spec in metrics)
    prompts = collect_prompts(records, inputs.tokenizer, template, inputs.num_positions, keeps_rows=has_function)
    if not prompts.prompts:
        raise UserError(f"--metric has no prompt with a reference response. {' '.join(prompts.notes)}")
    return prompts


def with_metric_prompts(job: Job, data: Sources | None, eval_data: Sources | None) -> Job:
    """`--eval-rows` chooses the prompts, and each has all of its validation samples as references."""
    corpus, chosen = job.held_out
    if not (job.config.metric and chosen):
        return job
    wanted = {_prompt_key(corpus, row) for row in chosen}
    trained = _trained_prompts(job, wanted) if corpus.has_prompts else set()
    notes = []
    if trained and eval_data:
        notes.append(
            f"{len(trained):,} of the {len(wanted):,} prompts in --eval-data are also trained on, "
            "so --metric overstates how well the model does on new ones."
        )
    elif trained == wanted:
        raise UserError(
            "Every held-out prompt is also trained on, so --metric would tell nothing about new ones. "
            "Give --eval-data, or data with more different prompts."
        )
    elif trained:
        notes.append(f"Held-out prompts that --metric leaves out, since they are also trained on: {len(trained):,}.")
        wanted -= trained

    _, candidates = job.validation_samples
    rows = [row for row in candidates if _prompt_key(corpus, row) in wanted]
    inputs = job.inputs.for_evaluation() if eval_data else job.inputs
    prompts = read_prompts(inputs, eval_data or data or BUILTIN, corpus, rows, job.config.metric)
    return dataclasses.replace(job, eval_prompts=replace(prompts, notes=[*notes, *prompts.notes]))


def _prompt_key(corpus: Corpus, row: int) -> bytes:
    ids = corpus.prompt_ids(row)
    return b"" if ids is None else ids.tobytes()


def _trained_prompts(job: Job, prompts: set[bytes]) -> set[bytes]:
    """Those that some training sample responds to, in any of its turns."""
    found = set()
    for row in job.training_rows:
        ids, loss_mask = job.corpus[row]
        for start in np.flatnonzero(loss_mask[1:] & ~loss_mask[:-1]) + 1:
            prompt = ids[:start].tobytes()
            if prompt in prompts:
                found.add(prompt)
    return found
