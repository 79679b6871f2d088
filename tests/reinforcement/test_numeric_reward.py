"""`--reward numeric` compares answers as mathematics."""

from contextlib import closing
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from atoll import UserError
from atoll.reinforcement.functions import FunctionPool
from atoll.reinforcement.rewards import Reward
from atoll.scoring.final_answers import as_latex, final_answer, gold_answer


@pytest.fixture(scope="module")
def score():
    """On the thread that `rl` scores on, which is not the main one."""
    with closing(FunctionPool(timeout_s=0.001, max_processes=1)) as functions:
        reward = Reward("numeric", functions)
        yield lambda completion, gold: functions.submit(reward.score(completion, {"answer": gold})).result()


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        (r"\frac43", [r"\boxed{\dfrac{4}{3}}", "It is 8/6.", r"So $1\frac{1}{3}$."], ["43", r"\boxed{3}"]),
        (r"3\sqrt{13}", [r"\boxed{\sqrt{117}}", r"It is $3\sqrt{13}$.", "About 3√13 units"], ["13", r"\boxed{3}"]),
        (r"2\pi", [r"The area is 2\pi.", "#### 2π", r"\[ \boxed{\pi + \pi} \]"], ["2", r"\boxed{6.28}"]),
        ("3", [r"\boxed{\sqrt{9}}", r"\boxed{x = 3}"], [r"\boxed{3\sqrt{13}}", r"It is $3\pi$.", "So 2^3."]),
        (r"1\frac{4}{5}", ["1.8", r"\boxed{\frac{9}{5}}"], ["14/5", "5"]),
        (r"\left( 3, \frac{\pi}{2} \right)", [r"\boxed{(3,\pi/2)}"], [r"\boxed{(\pi/2, 3)}", "2"]),
        ("6 - 5i", [r"\boxed{-5i+6}", "We get 6 - 5i."], ["5", "6"]),
        ("5x - 7y + 4 = 0", [r"\boxed{5x-7y+4=0}"], ["0"]),
        ("1,-2", [r"\boxed{-2, 1}"], ["-2"]),
        ("(3,4]", [r"\boxed{(3, 4]}"], [r"\boxed{[3,4]}", "4"]),
        ("2ab", [r"\boxed{2ab}", r"\boxed{a \cdot 2b}"], ["2"]),
        ("3 + 2t", [r"\boxed{2t + 3}"], ["5"]),
        (r"2\sqrt{3}", [r"\boxed{\sqrt{12} m}", r"\boxed{\sqrt{12} \text{ cm}}"], [r"\boxed{2\sqrt{3}s}"]),
        ("p - q", [r"\boxed{-q + p}"], [r"\boxed{q - p}"]),
        (r"\text{Evelyn}", [r"\boxed{\text{Evelyn}}", r"\boxed{Evelyn}"], [r"\boxed{\text{Carla}}", "7"]),
        (r"Add 2 and 3, so $\boxed{\frac{\sqrt3}{3}}$.", [r"\boxed{\frac{1}{\sqrt{3}}}"], ["3"]),
        (r"The side is $2\sqrt{5}$ long.", [r"\boxed{\sqrt{20}}"], ["5"]),
    ],
)
def test_answers_are_compared_as_mathematics(gold, right, wrong, score):
    assert {text: score(text, gold) for text in right + wrong} == dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)


@pytest.mark.parametrize(
    ("text", "number"),
    [
        (r"\frac43", Fraction(4, 3)),
        (r"-\frac 59", Fraction(-5, 9)),
        (r"10,\!080", 10080),
        (r"\$18.90", Fraction(189, 10)),
        (r"90^\circ", 90),
        (r"5.4 \text{ cents}", Fraction(27, 5)),
        ("x=5", 5),
        ("5kg", 5),
        ("12 cm^2", 12),
        (".5", Fraction(1, 2)),
        (r"\boxed{1{,}250\%}", 1250),
        (r"\boxed{18 apples}", 18),
        (r"So $3 \times 4 = 12$ apples.", 12),
        ("She has 3*4=<<3*4=12>>12\n#### 12", 12),
    ],
)
def test_plain_numbers_need_no_other_process(text, number):
    assert gold_answer(text) == number
    with pytest.raises(StopIteration) as finished:
        Reward("numeric", None).score(f"It is {number}.", {"answer": text}).send(None)
    assert finished.value.value == 1


@given(st.lists(st.sampled_from([*"10,.=$ {}^-/x()\n", "\\", "####", r"\boxed{", r"\frac", r"\pi", "is", "√"])))
def test_any_text_gives_an_answer_or_a_refusal(parts):
    text = "".join(parts)
    try:
        gold = gold_answer(text)
    except UserError as error:
        assert "--reward numeric" in str(error)
    else:
        assert gold == final_answer(text, is_expression_wanted=True)
        assert as_latex(gold)
