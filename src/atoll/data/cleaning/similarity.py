"""How similar two rows are: the Jaccard similarity of their character n-grams, with and without template text."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from atoll.core.seeds import derive

NGRAM_CHARS = 8
TEMPLATE_CHARS = 24
TEMPLATE_ROWS = 10
"""A passage of `TEMPLATE_CHARS` characters is template text if so many different rows have it."""
SHORT_CHARS = 32
"""In a shorter part, such as a label or a result, any change is a change of meaning."""
_WINNOWING = 7
"""Of so many passages in a row, only the one with the lowest hash is counted. They still cover a template whole."""
_CHARS_PER_PASSAGE = (_WINNOWING + 1) // 2
_MIN_COUNTERS = 1 << 22
_FIRST_CJK = 0x2E80
_CJK_WIDTH = 3
_PUNCTUATION = re.compile("[.,;:!?\"'\u2018\u2019\u201c\u201d\u3001\u3002](?![0-9])")


class ComparedText(NamedTuple):
    """Normalized text, in the parts that are compared one by one."""

    prompt: list[str]
    responses: list[str]
    marks: str

    @classmethod
    def of(cls, prompt: Sequence[str], responses: Sequence[str], marks: str) -> "ComparedText":
        paragraphs = [text for text in map(normalize, prompt) if text]
        return cls(paragraphs, [normalize(text) for text in responses], marks)

    @property
    def whole(self) -> str:
        return " ".join([*self.prompt, *self.responses])


def normalize(text: str) -> str:
    """Without case, sentence punctuation and differences in spacing.

    A Chinese, Japanese or Korean character says as much as several letters, so it is repeated. An n-gram then holds
    only three or four of them.
    """
    text = unicodedata.normalize("NFKC", text).casefold()
    text = " ".join(_PUNCTUATION.sub("", text).split())
    if text.isascii():
        return text
    points = _code_points(text)
    return points.repeat(np.where(points >= _FIRST_CJK, _CJK_WIDTH, 1)).tobytes().decode("utf-32-le", "surrogatepass")


class NGrams(NamedTuple):
    """The hash of the n-gram at each position of a text."""

    hashes: np.ndarray
    is_own: np.ndarray
    """Whether the n-gram has a character that is not template text."""

    def within(self, start: int, stop: int) -> "NGrams":
        """Those of the characters from `start` to `stop`."""
        span = slice(start, max(stop - NGRAM_CHARS + 1, start))
        return NGrams(self.hashes[span], self.is_own[span])

    @property
    def own(self) -> np.ndarray:
        return self.hashes[self.is_own]


class TemplateText:
    """Knows the passages that many rows share, such as a system prompt. It counts them in a hash table of bytes."""

    def __init__(self, distinct_texts: Iterable[str], total_chars: int) -> None:
        self._counts = np.zeros(total_chars // _CHARS_PER_PASSAGE + _MIN_COUNTERS, np.uint8)
        for text in distinct_texts:
            _, slots = self._passages(_code_points(text))
            # A passage that one text repeats is counted once, since all its writes store the same value.
            self._counts[slots] = np.minimum(self._counts[slots] + 1, TEMPLATE_ROWS)

    def ngrams(self, text: str) -> NGrams:
        points = _code_points(text)
        hashes = _window_hashes(points, NGRAM_CHARS)
        starts, slots = self._passages(points)
        starts = starts[self._counts[slots] >= TEMPLATE_ROWS]
        if not len(starts):
            return NGrams(hashes, np.ones(len(hashes), bool))
        edges = np.zeros(len(points) + 1, np.int8)
        edges[starts] += 1
        edges[starts + TEMPLATE_CHARS] -= 1
        is_own_char = edges.cumsum(dtype=np.int8)[:-1] == 0
        return NGrams(hashes, np.convolve(is_own_char, np.ones(NGRAM_CHARS, bool), "valid"))

    def _passages(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where the counted passages start, and their places in the table."""
        hashes = _window_hashes(points, TEMPLATE_CHARS)
        is_counted = np.zeros(len(hashes), bool)
        if len(hashes):
            lowest = sliding_window_view(hashes, min(_WINNOWING, len(hashes))).argmin(axis=1)
            is_counted[lowest + np.arange(len(lowest))] = True
            is_counted[[0, -1]] = True
        starts = np.flatnonzero(is_counted)
        return starts, (hashes[starts] % len(self._counts)).astype(np.intp)


def are_similar(first: ComparedText, second: ComparedText, template: TemplateText, threshold: float) -> bool:
    """The whole rows must reach `threshold`, and each part its square.

    The parts keep apart two questions about one long passage, and two responses to one long prompt.
    """
    if first.marks != second.marks or len(first.responses) != len(second.responses):
        return False
    first_ngrams = template.ngrams(first.whole)
    second_ngrams = template.ngrams(second.whole)
    if _similarity(first_ngrams, second_ngrams) < threshold:
        return False
    if bool(first.prompt) != bool(second.prompt):
        return True  # A document has no parts, and may be a conversation that was saved as one text.
    by_paragraph = len(first.prompt) == len(second.prompt)
    pairs = zip(_parts(first, first_ngrams, by_paragraph), _parts(second, second_ngrams, by_paragraph), strict=True)
    for (first_text, first_part), (second_text, second_part) in pairs:
        if first_text == second_text:
            continue
        if max(len(first_text), len(second_text)) < SHORT_CHARS:
            return False
        if _similarity(first_part, second_part) < threshold**2:
            return False
    return True


def _parts(text: ComparedText, ngrams: NGrams, by_paragraph: bool) -> list[tuple[str, NGrams]]:
    prompt = text.prompt if by_paragraph else [" ".join(text.prompt)]
    parts = [*prompt, *text.responses]
    starts = accumulate((len(part) + 1 for part in parts), initial=0)
    return [(part, ngrams.within(start, start + len(part))) for part, start in zip(parts, starts, strict=False)]


def _similarity(first: NGrams, second: NGrams) -> float:
    with_template = _jaccard(first.hashes, second.hashes)
    is_all_own = first.is_own.all() and second.is_own.all()
    is_edited_template = first.is_own.any() != second.is_own.any()
    if is_all_own or is_edited_template:
        return with_template
    return min(with_template, _jaccard(first.own, second.own))


def _jaccard(first: np.ndarray, second: np.ndarray) -> float:
    union = _num_distinct(np.concatenate([first, second]))
    shared = _num_distinct(first) + _num_distinct(second) - union
    return shared / union if union else 0.0


def _num_distinct(values: np.ndarray) -> int:
    ordered = np.sort(values)
    return len(ordered) - int(np.count_nonzero(ordered[1:] == ordered[:-1]))


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")


def _window_hashes(points: np.ndarray, width: int) -> np.ndarray:
    if len(points) < width:
        return np.zeros(0, np.uint64)
    return np.correlate(points.astype(np.uint64), odd_multipliers("window", width))


@cache
def odd_multipliers(purpose: str, count: int) -> np.ndarray:
    """The same on every machine, so that the same rows are removed."""
    generator = np.random.PCG64(derive("cleaning", purpose))
    multipliers: np.ndarray = generator.random_raw(count) | np.uint64(1)
    return multipliers
