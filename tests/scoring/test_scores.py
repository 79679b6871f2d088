"""The metrics and their confidence intervals, apart from any model."""

import asyncio
import math

import numpy as np
import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st

from atoll import UserError
from atoll.scoring.intervals import interval_of_change, interval_of_value
from atoll.scoring.metrics import open_metrics
from atoll.scoring.prompts import EvalPrompt, EvalPrompts, load_prompts, store_prompts
from atoll.scoring.responses import make_response

TEXTS = st.text("ab é.\n", max_size=12)


def prompt(*references, rows=()):
    return EvalPrompt([1], True, "", [], list(references), 1, list(rows))


def score(spec, completion, *references, rows=()):
    (metric,) = open_metrics([spec])
    return metric.value(np.array(metric.statistics(completion, prompt(*references, rows=rows))))


@given(st.lists(st.tuples(TEXTS, st.lists(TEXTS, min_size=1, max_size=3)), min_size=1, max_size=5))
def test_chrf_is_sacrebleus_with_any_number_of_references(samples):
    (chrf,) = open_metrics(["chrf"])
    summed = np.sum([chrf.statistics(text, prompt(*references)) for text, references in samples], axis=0)
    streams = [[(references + [None] * 3)[index] for _, references in samples] for index in range(3)]
    assert chrf.value(summed) == pytest.approx(sacrebleu.corpus_chrf([text for text, _ in samples], streams).score)


@pytest.mark.parametrize(
    ("spec", "completion", "references", "expected"),
    [
        ("exact", " Team:  billing\n", ["x", "Team: billing"], 1),
        ("exact", "team: billing", ["Team: billing"], 0),
        ("numeric", "That makes $1,250.", ["600 + 650\n#### 1250"], 1),
        ("numeric", "1250, or rather 7", ["1250"], 0),
        ("numeric", "No idea.", ["0"], 0),
        pytest.param("numeric", r"\boxed{x + x}", [r"\boxed{2x}"], 1, marks=pytest.mark.slow),
    ],
)
def test_exact_and_numeric(spec, completion, references, expected):
    assert score(spec, completion, *references) == expected


@pytest.mark.parametrize(
    ("body", "message"),
    [("row['gone']", r"raised KeyError: 'gone' \(own.py, line 2\)"), ("None", "returned None"), ("1e999", "inf")],
)
def test_a_failing_function_is_named_with_its_cause(body, message, tmp_path):
    (tmp_path / "own.py").write_text(f"def own(completion, row):\n    return {body}\n")
    with pytest.raises(UserError, match=message):
        score(f"{tmp_path}/own.py:own", "text", "reference", rows=[{}])


def test_an_async_function_works_inside_a_running_loop(tmp_path):
    (tmp_path / "own.py").write_text("async def own(completion, row):\n    return row['value']\n")

    async def as_in_a_notebook():
        return score(f"{tmp_path}/own.py:own", "text", "reference", rows=[{"value": 2}, {"value": 3}])

    assert asyncio.run(as_in_a_notebook()) == 3


def test_reasoning_is_not_scored_and_a_call_is_scored_as_json():
    assert make_response("<think>4 or 5</think>\n6", "", []).text == "6"
    assert make_response("<think>4 or", "", []).text == ""
    calls = [[{"function": {"name": "f", "arguments": arguments}}] for arguments in ('{"b":1,"a":2}', {"a": 2, "b": 1})]
    assert make_response("", "", calls[0]) == make_response("", "", calls[1]) != make_response("", "", [])


def test_intervals_match_the_normal_approximation_and_are_paired():
    (mean,) = open_metrics(["exact"])
    random = np.random.default_rng(1)
    before = random.normal(0, 5, 400)
    after = before + random.normal(0.3, 1, 400)
    statistics = [np.stack([scores, np.ones(400)], axis=1) for scores in (before, after)]
    for interval, values in [
        (interval_of_value(mean, statistics[0]), before),
        (interval_of_change(mean, *statistics), after - before),
    ]:
        margin = 1.96 * values.std() / 20
        assert interval == pytest.approx((values.mean() - margin, values.mean() + margin), abs=margin / 10)
    assert interval_of_value(mean, statistics[0][:9]) is None


def as_statistics(*scores):
    return np.array([[score, 1.0] for score in scores])


def test_scores_that_are_all_alike_give_no_false_certainty():
    (mean,) = open_metrics(["exact"])
    failed, passed = as_statistics(*[0] * 12), as_statistics(*[1] * 12)
    unseen = 1 - 0.025 ** (1 / 12)  # An outcome of this probability is missed by 12 prompts in 2.5% of all trials.
    assert interval_of_value(mean, passed) == pytest.approx((1 - unseen, 1), abs=0.003)
    assert interval_of_change(mean, failed, passed) == pytest.approx((1 - 2 * unseen, 1), abs=0.005)
    assert interval_of_change(mean, passed, passed) == pytest.approx((-unseen, unseen), abs=0.003)
    assert interval_of_change(mean, as_statistics(*[0.1] * 12), as_statistics(*[0.7] * 12)) is None


def test_a_pass_rate_has_the_clopper_pearson_interval():
    (mean,) = open_metrics(["exact"])
    low, high = interval_of_value(mean, as_statistics(*[1] * 7, *[0] * 13))

    def binomial(rate, counts):
        return sum(math.comb(20, count) * rate**count * (1 - rate) ** (20 - count) for count in counts)

    assert (binomial(low, range(7, 21)), binomial(high, range(8))) == pytest.approx((0.025, 0.025), abs=0.002)


def test_stored_prompts_come_back_and_damaged_or_newer_ones_are_refused():
    prompts = EvalPrompts([prompt("é", rows=[{"a": [1]}])], 8, ["note"])
    path = store_prompts(prompts)
    assert load_prompts(path) == prompts
    for text, message in (path.read_text()[:-5], "Cannot read the prompts"), ('{"format": 2}', "Upgrade"):
        path.write_text(text)
        with pytest.raises(UserError, match=message):
            load_prompts(path)
