"""How a corpus was read, as plain data for printing."""

from itertools import groupby
from typing import Any

import msgspec
import numpy as np

from atoll.data.corpus import Corpus, Sample


def describe(corpus: Corpus, tokenizer: Any) -> dict[str, Any]:
    """The lengths are those of single samples. `example` is the first row's sample, or its chosen one."""
    sample_lengths = corpus.sample_lengths
    median, p95 = np.percentile(sample_lengths, [50, 95], method="nearest")
    lengths = {
        "min": int(sample_lengths.min()),
        "median": int(median),
        "mean": round(corpus.stats.tokens / sample_lengths.size, 1),
        "p95": int(p95),
        "max": int(sample_lengths.max()),
    }
    examples = [loss_spans(sample, tokenizer) for sample in corpus.samples(0)]
    found = {**msgspec.to_builtins(corpus.stats), "kind": corpus.kind, "lengths": lengths, "example": examples[0]}
    if corpus.kind == "pairs":
        found["rejected_example"] = examples[1]
    if corpus.labels is not None:
        found["example_label"] = bool(corpus.labels[0])
        found["desirable_rows"] = int(corpus.labels.sum())
    return found


def loss_spans(sample: Sample, tokenizer: Any) -> list[dict[str, Any]]:
    """The sample's text, divided wherever its loss mask changes."""
    ids = sample.ids.tolist()
    whole = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
    spans = []
    num_tokens = 0
    start = 0
    for has_loss, run in groupby(sample.loss_mask.tolist()):
        num_tokens += len(list(run))
        # Decoded alone, a span could lose its leading space or split a character.
        end = len(tokenizer.decode(ids[:num_tokens], clean_up_tokenization_spaces=False))
        spans.append({"text": whole[start:end], "scored": has_loss})
        start = end
    return spans
