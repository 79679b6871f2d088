"""Writes a file's rows as atoll reads them, so that the peers train on the same tokens and score the same ones."""

import json
from pathlib import Path

from transformers import AutoTokenizer

from atoll.config.options import column_names
from atoll.data.prepare import ReadOptions, prepare
from peers.recipe import IGNORED, Row


def write_rows(source: Path, model: str | Path, seq_len: int, out: Path, columns: str | None = None) -> Path:
    corpus = prepare(str(source), AutoTokenizer.from_pretrained(model), ReadOptions(seq_len, column_names(columns)))
    rows: list[Row] = []
    for index in range(len(corpus)):
        ids = corpus[index].ids.tolist()
        scored = corpus[index].loss_mask.tolist()
        labels = [token if counts else IGNORED for token, counts in zip(ids, scored, strict=True)]
        rows.append({"input_ids": ids, "labels": labels})
    out.write_text(json.dumps(rows))
    return out
