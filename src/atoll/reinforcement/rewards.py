"""A completion's reward: from a user's function, or from comparing it with the row's gold answer."""

from fractions import Fraction

from atoll.core.errors import UserError
from atoll.core.user_functions import names_function, parse_function
from atoll.core.values import as_text, is_blank
from atoll.reinforcement.functions import FunctionPool
from atoll.reinforcement.prompts import DataRow
from atoll.scoring.final_answers import FinalAnswer, as_latex, final_answer, final_text, gold_answer

_ANSWER_COLUMNS = ("answer", "solution", "target", "output", "response", "completion")
_BUILT_IN = ("exact", "numeric")
_MATH_TIMEOUT_S = 60.0
"""math-verify gives up by itself long before. This allows for importing it on a busy machine."""


class Reward:
    def __init__(self, spec: str, functions: FunctionPool) -> None:
        """`spec` is the value of `--reward`."""
        self._spec = spec
        self._functions = functions
        if self.is_built_in:
            return
        if not names_function(spec):
            raise UserError(f"--reward {spec} must be FILE.py:FUNCTION, {' or '.join(_BUILT_IN)}.")
        self._path, self._name = parse_function(spec, "--reward")
        functions.load("check_reward", self._path, self._name)

    @property
    def is_built_in(self) -> bool:
        return self._spec in _BUILT_IN

    def gold_answer(self, row: DataRow) -> FinalAnswer | None:
        """What a built-in reward compares with. It raises `UserError` if the row has no answer of that kind."""
        if not self.is_built_in:
            return None
        column = next((name for name in _ANSWER_COLUMNS if name in row), None)
        if not column or is_blank(row[column]):
            raise UserError(f"--reward {self._spec} needs text in `answer`. Name yours with --columns answer=YOURS.")
        text = as_text(row[column], repr(column))
        return gold_answer(text) if self._spec == "numeric" else final_text(text)

    async def score(self, completion: str, row: DataRow) -> float:
        """It raises `CallFailed`."""
        gold = self.gold_answer(row)
        if gold is None:
            return await self._functions.call("reward", self._path, self._name, completion, row)
        if self._spec == "exact":
            return float(final_text(completion) == gold)
        return float(await self._is_numerically_right(completion, gold))

    async def _is_numerically_right(self, completion: str, gold: FinalAnswer) -> bool:
        found = final_answer(completion, is_expression_wanted=isinstance(gold, str))
        if found is None or found == gold or (isinstance(found, Fraction) and isinstance(gold, Fraction)):
            return found == gold
        # math-verify times out by a signal, so it needs a main thread, and sympy can take without bound.
        return await self._functions.call("same_math", as_latex(gold), as_latex(found), timeout_s=_MATH_TIMEOUT_S)
