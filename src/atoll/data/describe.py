"""How a corpus was read, as plain data for printing."""

from itertools import groupby
from typing import Any

import msgspec
import numpy as np

from atoll.data.corpus import Corpus, Sample


def describe(corpus: Corpus, tokenizer: Any) -> dict[str, Any]:
    median, p95 = np.percentile(corpus.lengths, [50, 95], method="nearest")
    lengths = {
        "min": int(corpus.lengths.min()),
        "median": int(median),
        "mean": round(corpus.stats.tokens / len(corpus), 1),
        "p95": int(p95),
        "max": int(corpus.lengths.max()),
    }
    return {**msgspec.to_builtins(corpus.stats), "lengths": lengths, "example": loss_spans(corpus[0], tokenizer)}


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
