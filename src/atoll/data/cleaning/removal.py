"""Decides which rows are duplicates, and which overlap with the evaluation data."""

from collections.abc import Callable
from itertools import chain

import numpy as np

from atoll.data.cleaning.content import RowContent
from atoll.data.cleaning.matching import NO_MATCH, find_similar, first_equal
from atoll.data.cleaning.rows import SpooledRows
from atoll.data.cleaning.similarity import ComparedText


def exact_duplicates(rows: SpooledRows, is_kept: np.ndarray) -> np.ndarray:
    """For each kept row, the first that equals it, or `NO_MATCH`."""
    firsts = first_equal(rows.digests)
    return np.where(is_kept & (firsts != np.arange(len(rows))), firsts, NO_MATCH)


def near_duplicates(rows: SpooledRows, is_kept: np.ndarray, threshold: float) -> np.ndarray:
    """For each kept row, an earlier one that is similar and stays, or `NO_MATCH`."""
    indices = np.flatnonzero(is_kept)
    found = find_similar((_whole_row(rows.contents[index]) for index in indices), threshold)
    matches = np.full(len(rows), NO_MATCH)
    matches[indices] = np.where(found == NO_MATCH, NO_MATCH, indices[found])
    return matches


def overlap(rows: SpooledRows, eval_rows: SpooledRows, threshold: float) -> np.ndarray:
    """For each row, an evaluation row that is similar as a whole or has a similar prompt, or `NO_MATCH`.

    System prompts and labels are left out, since they make an evaluation row no less familiar.
    """

    def matches_by(view: Callable[[RowContent], ComparedText]) -> np.ndarray:
        texts = map(view, chain(eval_rows.contents, rows.contents))
        return find_similar(texts, threshold, num_references=len(eval_rows))[len(eval_rows) :]

    by_row = matches_by(_prompt_and_response)
    if not any(content.prompt for content in eval_rows.contents):
        return by_row
    return np.where(by_row == NO_MATCH, matches_by(_prompt_alone), by_row)


def _whole_row(content: RowContent) -> ComparedText:
    return ComparedText.of([*content.instructions, *content.prompt], content.responses, content.marks)


def _prompt_and_response(content: RowContent) -> ComparedText:
    return ComparedText.of(_question(content), content.responses[:1], marks="")


def _prompt_alone(content: RowContent) -> ComparedText:
    prompt = _question(content)
    return ComparedText.of(prompt, [] if prompt else content.responses[:1], marks="")


def _question(content: RowContent) -> list[str]:
    return content.prompt if any(map(str.strip, content.prompt)) else content.instructions
