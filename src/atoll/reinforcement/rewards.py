"""What an answer is worth: by a user's function, or by comparing it with the row's own answer."""

import re
from collections.abc import Callable
from fractions import Fraction

from atoll.core.errors import UserError
from atoll.core.values import as_text, is_blank
from atoll.reinforcement.functions import Functions, locate
from atoll.reinforcement.questions import Row

_ANSWERS = ("answer", "solution", "target", "output", "response", "completion")
_NUMBER = re.compile(
    r"(?P<minus>(?<![\w)])[-\N{MINUS SIGN}]\$?)?"
    r"(?P<digits>(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]+)?|(?<![\w.])\.[0-9]+)"
    r"(?P<exponent>[eE][-+]?[0-9]{1,3}\b)?(?:/(?P<below>[1-9][0-9]*))?"
)
_FRACTION = re.compile(r"\\[dt]?frac\{(-?[0-9]+)\}\{([0-9]+)\}")
_LONGEST_NUMBER = 1000


def final_text(text: str) -> str:
    """What follows GSM8K's mark, if there is one."""
    return " ".join(text.rpartition("####")[2].split())


def final_number(text: str) -> Fraction | None:
    """The first number after the last #### or \\boxed{, or else the last of the text."""
    text = _FRACTION.sub(r"\1/\2", text)
    mark = max(text.rfind("####"), text.rfind("\\boxed{"))
    found = list(_NUMBER.finditer(text, max(mark, 0)))
    if not found or len((number := found[0 if mark >= 0 else -1])[0]) > _LONGEST_NUMBER:
        return None
    size = Fraction(number["digits"].replace(",", "") + (number["exponent"] or "")) / int(number["below"] or 1)
    return -size if number["minus"] else size


def _is_ambiguous(answer: str) -> bool:
    """Without words it must be one number. A spreadsheet's 12,5 or (3) or #DIV/0! would be read as another."""
    text = final_text(answer).rpartition("=")[2]
    return text.startswith("#") or not (
        any(map(str.isalpha, text)) or _NUMBER.fullmatch(text.strip(" $€£%").rstrip("."))
    )


_BUILT_IN: dict[str, Callable[[str], object]] = {"exact": final_text, "numeric": final_number}


class Reward:
    def __init__(self, given: str, functions: Functions) -> None:
        self._given, self._functions, self._read = given, functions, _BUILT_IN.get(given)
        if not self._read:
            if ".py" not in given:
                raise UserError(f"--reward {given} must be FILE.py:FUNCTION, {' or '.join(_BUILT_IN)}.")
            path, names = locate(given, "--reward")
            if len(names) != 1:
                raise UserError(f"--reward {given} must name one function, as in {given.partition('.py')[0]}.py:score.")
            functions.open("check_reward", path, *names)
            self._function = path, *names

    def wanted(self, row: Row) -> object:
        """For a built-in reward. It raises `UserError` if the row has no answer of that kind."""
        if not self._read:
            return None
        if not (name := next((name for name in _ANSWERS if name in row), None)) or is_blank(row[name]):
            raise UserError(f"--reward {self._given} needs text in `answer`. Name yours with --columns answer=YOURS.")
        if (wanted := self._read(text := as_text(row[name], repr(name)))) is None:
            raise UserError(f"--reward numeric finds no number in the answer {text[-80:]!r}.")
        if self._given == "numeric" and _is_ambiguous(text):
            raise UserError(f"--reward numeric cannot be sure of the answer {text[-80:]!r}. Write it as in -1250.5.")
        return wanted

    async def score(self, completion: str, row: Row) -> float:
        """It raises `CallFailed`."""
        if self._read:
            return float(self._read(completion) == self.wanted(row))
        return await self._functions.call("reward", *self._function, completion, row)
