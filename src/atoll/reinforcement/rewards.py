"""What an answer is worth: by a user's function, or by comparing it with the row's own answer."""

from fractions import Fraction

from atoll.core.errors import UserError
from atoll.core.values import as_text, is_blank
from atoll.reinforcement.final_answers import FinalAnswer, as_latex, final_answer, gold_answer
from atoll.reinforcement.functions import FunctionPool, locate
from atoll.reinforcement.prompts import Row

_ANSWERS = ("answer", "solution", "target", "output", "response", "completion")
_BUILT_IN = ("exact", "numeric")
_MATH_TIMEOUT_S = 60.0
"""math-verify gives up by itself long before. This allows for importing it on a busy machine."""


def final_text(text: str) -> str:
    """What follows GSM8K's mark, if there is one."""
    return " ".join(text.rpartition("####")[2].split())


class Reward:
    def __init__(self, given: str, functions: FunctionPool) -> None:
        self._given = given
        self._functions = functions
        if given not in _BUILT_IN:
            if ".py" not in given:
                raise UserError(f"--reward {given} must be FILE.py:FUNCTION, {' or '.join(_BUILT_IN)}.")
            path, names = locate(given, "--reward")
            if len(names) != 1:
                raise UserError(f"--reward {given} must name one function, as in {given.partition('.py')[0]}.py:score.")
            functions.open("check_reward", path, *names)
            self._function = path, *names

    @property
    def is_built_in(self) -> bool:
        return self._given in _BUILT_IN

    def wanted(self, row: Row) -> FinalAnswer | None:
        """For a built-in reward. It raises `UserError` if the row has no answer of that kind."""
        if self._given not in _BUILT_IN:
            return None
        if not (name := next((name for name in _ANSWERS if name in row), None)) or is_blank(row[name]):
            raise UserError(f"--reward {self._given} needs text in `answer`. Name yours with --columns answer=YOURS.")
        text = as_text(row[name], repr(name))
        return gold_answer(text) if self._given == "numeric" else final_text(text)

    async def score(self, completion: str, row: Row) -> float:
        """It raises `CallFailed`."""
        wanted = self.wanted(row)
        if self._given == "exact":
            return float(final_text(completion) == wanted)
        if wanted is not None:
            return float(await self._has_value(completion, wanted))
        return await self._functions.call("reward", *self._function, completion, row)

    async def _has_value(self, completion: str, wanted: FinalAnswer) -> bool:
        found = final_answer(completion, is_expression_wanted=isinstance(wanted, str))
        if found is None or found == wanted or (isinstance(found, Fraction) and isinstance(wanted, Fraction)):
            return found == wanted
        # math-verify times out by a signal, so it needs a main thread, and sympy can take without bound.
        latex = as_latex(wanted), as_latex(found)
        return await self._functions.call("same_math", *latex, timeout_s=_MATH_TIMEOUT_S)
