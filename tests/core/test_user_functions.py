import sys
import threading
from contextlib import closing
from functools import partial

import pytest

from atoll.core import python_objects
from atoll.core.errors import UserError
from atoll.core.user_functions import load_function
from atoll.reinforcement.functions import FunctionPool


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_a_file_imports_its_neighbor_and_is_read_again_after_an_edit(tmp_path):
    (tmp_path / "neighbor_of_score.py").write_text("BONUS = 10\n")
    path = tmp_path / "score.py"
    path.write_text("from neighbor_of_score import BONUS\ndef score(text): return BONUS + 1\n")
    assert load_function(f"{path}:score", "--metric", "text")("") == 11
    assert sys.path[-1] == str(tmp_path)
    path.write_text("from neighbor_of_score import BONUS\ndef score(text): return BONUS + 22\n")
    assert load_function(f"{path}:score", "--metric")("") == 32


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        ("def good(a): ...", "score", "has no function 'score'. It has: good"),
        ("def score(a, b): ...", "score", r"must define it as score\(row\)"),
        ("def score(a): ...", "", "must name one function"),
        ("\n{}['key']", "score", r"raised KeyError: 'key' \(user.py, line 2\)"),
        ("def score(", "score", "raised SyntaxError"),
        ("raise SystemExit(3)", "score", "raised SystemExit"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused_with_the_cause(tmp_path, text, name, message):
    (tmp_path / "user.py").write_text(text)
    with pytest.raises(UserError, match=message):
        load_function(f"{tmp_path}/user.py:{name}", "--filter", "row")


def test_a_reference_finds_its_object_only_while_that_is_held():
    functions = [lambda row: 1, lambda row: 2, partial(max, 3)]
    with (
        python_objects.holding(functions[0]) as first,
        python_objects.holding(functions[1]) as second,
        python_objects.holding(functions[2]) as third,
    ):
        with python_objects.holding(functions[0]) as again:
            assert [first, second, third, again] == ["python:lambda", "python:lambda_2", "python:max", first]
        assert [load_function(text, "--filter", "row")(0) for text in (first, second, third)] == [1, 2, 3]
    with pytest.raises(UserError, match="Pass the object again from Python"):
        load_function(first, "--filter")


def test_a_child_gets_a_closure_and_fails_only_on_using_one_that_cannot_be_pickled():
    table = {"a" * 100_000: 7}
    lock = threading.Lock()
    with (
        python_objects.holding(lambda completion, row: table[completion], "looks_up"),
        python_objects.holding(lambda completion, row: lock.locked(), "locks"),
        closing(FunctionPool(timeout_s=60, max_processes=1)) as pool,
    ):
        assert pool.submit(pool.call("reward", "python", "looks_up", "a" * 100_000, {})).result() == 7
        with pytest.raises(UserError, match=r"locks must run in another process.*cannot pickle"):
            pool.load("check_reward", "python", "locks")
