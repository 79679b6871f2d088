"""Finds for each row an earlier one that is equal or similar, in linear time.

MinHash with locality-sensitive hashing (LSH) proposes candidates, and `are_similar` decides on the texts themselves.
"""

from array import array
from collections import Counter
from collections.abc import Iterable
from contextlib import closing

import numpy as np
import xxhash

from atoll.data.cleaning.similarity import ComparedText, TemplateText, are_similar, odd_multipliers
from atoll.data.cleaning.spool import Spool

NO_MATCH = -1
_NUM_HASHES = 128
_MIN_RECALL = 0.98
"""The chance that two rows become candidates if their similarity is just at the threshold."""
_BUCKET_DEPTH = 4
_MAX_CANDIDATES = 8
"""These two bound the work for a row, however many others resemble it."""
_NGRAMS_AT_ONCE = 4096


def first_equal(digests: bytes | bytearray) -> np.ndarray:
    """For each of the 16-byte digests, the index of the first that equals it, which may be its own."""
    _, firsts, groups = np.unique(np.frombuffer(digests, "V16"), return_index=True, return_inverse=True)
    return firsts[groups]


def find_similar(texts: Iterable[ComparedText], threshold: float, num_references: int | None = None) -> np.ndarray:
    """For each text, the index of a similar earlier text that has no match itself, or `NO_MATCH`.

    With `num_references`, the first so many texts have no match, and the others are compared only with those.
    """
    with closing(Spool[ComparedText]()) as spool:
        digests = bytearray()
        lengths = array("q")
        for text in texts:
            spool.append(text)
            key = "\n".join([text.marks, " ".join(text.prompt), *text.responses])
            digests += xxhash.xxh3_128_digest(key.encode(errors="surrogatepass"))
            lengths.append(len(key))
        firsts = first_equal(digests)
        distinct = np.flatnonzero(firsts == np.arange(len(firsts)))
        template = TemplateText((spool[index].whole for index in distinct), int(np.asarray(lengths)[distinct].sum()))
        originals = np.arange(len(firsts))
        originals[distinct] = distinct[_originals(spool, distinct, template, threshold, num_references)]
    matches = originals[firsts]
    matches[matches == np.arange(len(matches))] = NO_MATCH
    if num_references is not None:
        matches[:num_references] = NO_MATCH
        matches[matches >= num_references] = NO_MATCH
    return matches


def _originals(
    spool: Spool[ComparedText],
    distinct: np.ndarray,
    template: TemplateText,
    threshold: float,
    num_references: int | None,
) -> np.ndarray:
    """For each position in `distinct`, that of the text which it repeats, or else its own."""
    is_target = np.ones(len(distinct), bool) if num_references is None else distinct < num_references
    band_size = _band_size(threshold)
    table = np.zeros((len(distinct), _NUM_HASHES // band_size), np.int32)
    has_own_text = np.zeros(len(distinct), bool)
    for position, index in enumerate(distinct):
        ngrams = template.ngrams(spool[index].whole).own
        if len(ngrams):
            has_own_text[position] = True
            table[position] = _band_keys(ngrams, band_size)
    needs_check = np.zeros(len(distinct), bool)
    for band in table.T:
        band[:] = _previous_in_bucket(band, is_target & has_own_text)  # The table now holds links in place of keys.
        needs_check |= band != NO_MATCH
    needs_check &= has_own_text
    if num_references is not None:
        needs_check &= ~is_target

    originals = np.arange(len(distinct))
    for position in map(int, np.flatnonzero(needs_check)):
        text = spool[distinct[position]]
        for candidate in _candidates(table, position, originals):
            if are_similar(text, spool[distinct[candidate]], template, threshold):
                originals[position] = candidate
                break
    return originals


def _band_size(threshold: float) -> int:
    """The most hashes in a band, and so the fewest false candidates, that reach `_MIN_RECALL`."""
    sizes = range(1, _NUM_HASHES + 1)
    return max(size for size in sizes if 1 - (1 - threshold**size) ** (_NUM_HASHES // size) >= _MIN_RECALL)


def _band_keys(ngrams: np.ndarray, band_size: int) -> np.ndarray:
    values = (ngrams >> 32).astype(np.uint32)
    multipliers = odd_multipliers("minhash", _NUM_HASHES).astype(np.uint32)
    signature = np.full(_NUM_HASHES, 2**32 - 1, np.uint32)
    for start in range(0, len(values), _NGRAMS_AT_ONCE):
        permuted = multipliers[:, None] * values[start : start + _NGRAMS_AT_ONCE]
        signature = np.minimum(signature, permuted.min(axis=1))
    bands = signature[: _NUM_HASHES - _NUM_HASHES % band_size].reshape(-1, band_size)
    keys: np.ndarray = bands @ odd_multipliers("band", band_size) >> 32
    return keys.astype(np.int32)


def _previous_in_bucket(keys: np.ndarray, is_target: np.ndarray) -> np.ndarray:
    """For each row, the last target before it that has the same key."""
    order = np.argsort(keys, kind="stable")
    last_target = np.maximum.accumulate(np.where(is_target[order], np.arange(len(order)), NO_MATCH))[:-1]
    rows = order[1:]
    earlier = order[last_target]
    is_linked = (last_target != NO_MATCH) & (keys[earlier] == keys[rows])
    previous = np.full(len(keys), NO_MATCH)
    previous[rows[is_linked]] = earlier[is_linked]
    return previous


def _candidates(previous: np.ndarray, position: int, originals: np.ndarray) -> list[int]:
    """The rows that share the most buckets with this one. A duplicate stands for its original."""
    votes: Counter[int] = Counter()
    bands = np.arange(previous.shape[1])
    rows = previous[position]
    for _ in range(_BUCKET_DEPTH):
        bands = bands[rows != NO_MATCH]
        rows = rows[rows != NO_MATCH]
        votes.update(originals[rows].tolist())
        rows = previous[rows, bands]
    return [row for row, _ in votes.most_common(_MAX_CANDIDATES)]
