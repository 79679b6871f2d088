"""Which rows are near duplicates. The reference compares all pairs with Python's sets."""

import random
import string

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from atoll.data.cleaning import matching
from atoll.data.cleaning.matching import NO_MATCH, find_similar
from atoll.data.cleaning.similarity import ComparedText, TemplateText, are_similar, normalize

HAN = [chr(point) for point in range(0x4E00, 0x4E00 + 800)]
THAI = [chr(point) for point in range(0x0E01, 0x0E2F)]


def words(rng, count):
    return " ".join("".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 8))) for _ in range(count))


def edited(rng, text, count, letters=string.ascii_lowercase):
    characters = list(text)
    for position in rng.sample(range(len(text)), count):
        characters[position] = rng.choice(letters)
    return "".join(characters)


def document(text):
    return ComparedText.of([], [text], "")


def chat(*turns, marks=""):
    return ComparedText.of(turns[:-1], turns[-1:], marks)


def jaccard(first, second):
    grams = [{text[start : start + 8] for start in range(len(text) - 7)} for text in map(normalize, (first, second))]
    return len(grams[0] & grams[1]) / max(len(grams[0] | grams[1]), 1)


@pytest.mark.parametrize("threshold", [0.4, 0.7, 0.9])
def test_matches_are_those_of_comparing_all_pairs(threshold):
    rng = random.Random(0)
    originals = [words(rng, 60) for _ in range(120)]
    copies = [edited(rng, text, 1 + index // 4) for index, text in enumerate(originals)]
    found = find_similar(map(document, originals + copies), threshold)
    is_similar = np.array([jaccard(*pair) >= threshold for pair in zip(originals, copies, strict=True)])
    expected = np.where(is_similar, np.arange(120), NO_MATCH)
    assert 5 < is_similar.sum() < 115
    assert (found[:120] == NO_MATCH).all() and (found[120:][~is_similar] == NO_MATCH).all()
    assert (found[120:] != expected).sum() <= 1  # MinHash may miss a pair that is just at the threshold.


@given(st.text("ab \u4e00\U0001f600\u0301", max_size=60), st.text("ab c", max_size=6), st.floats(0.3, 1))
def test_two_documents_are_similar_only_above_the_threshold(text, ending, threshold):
    if are_similar(document(text), document(text + ending), TemplateText([], 0), threshold):
        assert jaccard(text, text + ending) >= threshold


@pytest.mark.parametrize(("letters", "length"), [(HAN, 60), (THAI, 150)], ids=["chinese", "thai"])
def test_languages_without_spaces(letters, length):
    rng = random.Random(1)
    originals = ["".join(rng.choices(letters, k=length)) for _ in range(50)]
    found = find_similar(map(document, originals + [edited(rng, text, 2, letters) for text in originals]), 0.7)
    assert found.tolist() == [NO_MATCH] * 50 + list(range(50))


@pytest.mark.parametrize("shape", ["system prompt", "in the prompt", "in a document"])
def test_a_long_template_neither_makes_nor_hides_duplicates(shape):
    rng = random.Random(2)
    opening = words(rng, 400)
    closing = words(rng, 30)
    slots = [words(rng, 25) for _ in range(40)]
    slots += [edited(rng, text, 1) for text in slots[:10]]
    row = {
        "system prompt": lambda text: chat(opening, text, "positive"),
        "in the prompt": lambda text: chat(f"{opening} {text} {closing}", "positive"),
        "in a document": lambda text: document(f"{opening} {text} {closing}"),
    }[shape]
    assert find_similar(map(row, slots), 0.7).tolist() == [NO_MATCH] * 40 + list(range(10))


def test_no_part_of_a_huge_template_outweighs_a_short_slot():
    rng = random.Random(7)
    template = words(rng, 20_000)
    found = find_similar([document(f"{template} {words(rng, 1)} {template[:99]}") for _ in range(12)], 0.7)
    assert (found == NO_MATCH).all()


def test_rows_that_differ_in_one_part_stay():
    rng = random.Random(3)
    passage = words(rng, 300)
    question = words(rng, 12)
    answer = words(rng, 30)
    rows = [
        chat(passage, question, answer),
        chat(passage, words(rng, 12), answer),
        chat(passage, question, words(rng, 30)),
        chat(passage, question, answer, marks="undesirable"),
        chat(passage, question, "The answer is 579"),
        chat(passage, question, "The answer is 578"),
        chat(edited(rng, passage, 5), question.upper(), answer),
    ]
    assert find_similar(rows, 0.7).tolist() == [NO_MATCH] * 6 + [0]


def test_a_chain_of_edits_is_not_followed_past_the_threshold():
    rng = random.Random(4)
    texts = [words(rng, 100)]
    for _ in range(8):
        texts.append(edited(rng, texts[-1], 8))
    found = find_similar(map(document, texts), 0.7)
    assert 2 < (found == NO_MATCH).sum() < 9
    for text, original in zip(texts, found, strict=True):
        assert original == NO_MATCH or (found[original] == NO_MATCH and jaccard(text, texts[original]) >= 0.7)


def test_with_references_only_they_are_matched():
    rng = random.Random(5)
    reference = words(rng, 50)
    other = words(rng, 50)
    texts = [reference, edited(rng, reference, 30), other, other, edited(rng, other, 1), edited(rng, reference, 1)]
    found = find_similar(map(document, [*texts, reference]), 0.7, num_references=2)
    assert found.tolist() == [NO_MATCH] * 5 + [0, 0]


def test_the_comparisons_for_a_row_are_bounded(monkeypatch):
    rng = random.Random(6)
    calls = []
    monkeypatch.setattr(matching, "are_similar", lambda *_: calls.append(None))
    # These few short words fill common buckets, and make no passage that is long enough for a template.
    vocabulary = words(rng, 8).split()
    find_similar([document(" ".join(rng.choices(vocabulary, k=12))) for _ in range(300)], 0.3)
    assert 300 < len(calls) <= 8 * 300
