"""How a corpus was read, as plain data for printing."""

from itertools import groupby
from typing import Any

import msgspec
import numpy as np

from atoll.data.corpus import Corpus, Row


def describe(corpus: Corpus, tokenizer: Any) -> dict[str, Any]:
    median, p95 = np.percentile(corpus.lengths, [50, 95], method="nearest")
    lengths = {
        "min": int(corpus.lengths.min()),
        "median": int(median),
        "mean": round(corpus.stats.tokens / len(corpus), 1),
        "p95": int(p95),
        "max": int(corpus.lengths.max()),
    }
    return {**msgspec.to_builtins(corpus.stats), "lengths": lengths, "example": spans_of(corpus[0], tokenizer)}


def spans_of(row: Row, tokenizer: Any) -> list[dict[str, Any]]:
    """The row's text, divided wherever scoring starts or stops."""
    ids = row.ids.tolist()
    whole = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
    spans = []
    num_tokens = 0
    start = 0
    for scored, run in groupby(row.scored.tolist()):
        num_tokens += len(list(run))
        # Decoded alone, a span could lose its leading space or split a character.
        end = len(tokenizer.decode(ids[:num_tokens], clean_up_tokenization_spaces=False))
        spans.append({"text": whole[start:end], "scored": scored})
        start = end
    return spans
