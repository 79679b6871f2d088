"""Finding the final answer in a text: a plain number, which compares quickly, or else a LaTeX expression."""

import re
from fractions import Fraction

from atoll.core.errors import UserError

FinalAnswer = Fraction | str

_MAX_ANSWER_CHARS = 1000
_NUMBER = re.compile(
    r"(?P<minus>(?<![\w)])[-\N{MINUS SIGN}]\$?)?"
    r"(?P<digits>(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]+)?|(?<![\w.])\.[0-9]+)"
    r"(?P<exponent>[eE][-+]?[0-9]{1,3}\b)?(?:/(?P<below>[1-9][0-9]*))?"
)
_FRACTION = re.compile(r"\\[dt]?frac *(?:\{([0-9]+)\}|([0-9])) *(?:\{([0-9]+)\}|([0-9]))")
_DECORATION = re.compile(r"\\[!,]|\\?[$€£%°]|\^\{?\\circ\}?|\\[()\[\]]")
_UNIT = re.compile(
    r"(?<=[0-9}]) *\\(?:text|mbox|mathrm)\{[^{}0-9]*\}(?:\^[23])?$"
    r"|(?<=[0-9]) (?:[ghlsLM]|(?:[ckm]?m|ft|in)(?:\^[23])?)$"
)
_MARK = re.compile(r"####|\\(?:boxed|fbox) ?\{")

_LETTER = r"[^\W\d_π]"
_COMMAND = r"\\(?:text[a-z]*|mbox|mathrm|begin|end)\{[^{}]{0,200}\}|\\[a-zA-Z]+|\\\\"
_NAMED = rf"{_COMMAND}|(?<!{_LETTER})(?:sqrt|pi|sin|cos|tan|log|ln)(?!{_LETTER})"
_FORMULA = re.compile(
    rf"(?:{_NAMED}|\\[^()\[\]]|(?<!{_LETTER}){_LETTER}(?!{_LETTER})|[0-9_π]|\.(?=[0-9])|[^\w\\$\n:.#])++"
)
"""A stretch of text with no word, end of a sentence or delimiter of LaTeX's math mode in it."""
_HAS_VALUE = re.compile(r"[0-9π]|\\(?:pi|infty)\b")
_IS_SYMBOLIC = re.compile(
    r"\\[a-zA-Z]|[0-9a-z)}]\^|[√π]|sqrt|(?<![a-z])pi\b|[ixyz] ?[-+] ?[0-9]|[0-9] ?[-+] ?[0-9]*[ixyz]"
)
_SEVERAL_NUMBERS = re.compile(
    r"[\[(][^,]+,(?![0-9]{3}\.).+[\])]|.+,[ -].+|-?[0-9]+(?:,[0-9]+)+,(?![0-9]{3}$)[0-9]+|.*[\^_√].*"
)
"""Without letters: a tuple, an interval, a list or a power. A spreadsheet's 12,5 or (3) is none of them."""


def final_answer(text: str, is_expression_wanted: bool = False) -> FinalAnswer | None:
    """What the last box holds, or the first value after the last ####, or else the last value of the text.

    If `is_expression_wanted`, a text without words is one expression, though it may look like several numbers.
    """
    mark, text = _after_last_mark(text)
    is_boxed = mark.endswith("{")
    if is_boxed or (is_expression_wanted and not _has_words(text)):
        value = _as_value(text)
        if isinstance(value, Fraction) or not _has_words(text):
            return value
    number = _number_in(text, is_first=bool(mark))
    formulas = [match[0] for match in _FORMULA.finditer(text) if _HAS_VALUE.search(match[0])]
    if formulas:
        formula = formulas[0 if mark else -1]
        if _IS_SYMBOLIC.search(formula):
            return _as_value(formula)
    return _as_value(text) if number is None and is_boxed else number


def final_text(text: str) -> str:
    """What follows GSM8K's mark, if there is one."""
    return " ".join(text.rpartition("####")[2].split())


def gold_answer(text: str, flag: str = "--reward") -> FinalAnswer:
    """A row's own answer. It raises `UserError` for one that could be misread."""
    mark, marked = _after_last_mark(text)
    answer = final_answer(text, is_expression_wanted=True)
    is_bare = isinstance(answer, str) and not mark.endswith("{")
    if answer is None or (is_bare and not re.search(r"[0-9π\\]| [-+] |^-?i$", marked)):
        raise UserError(f"{flag} numeric finds no number or expression in the answer {text[-80:]!r}.")
    is_numbers_only = is_bare and not re.search(r"[^\W\d_]", str(answer))
    is_ambiguous = is_numbers_only and not _SEVERAL_NUMBERS.fullmatch(str(answer))
    if is_ambiguous or marked.lstrip().startswith("#"):
        raise UserError(
            f"{flag} numeric cannot be sure of the answer {text[-80:]!r}. "
            "Write a number as in -1250.5, a list as in 12, 5, and anything else in \\boxed{}."
        )
    return answer


def as_latex(answer: FinalAnswer) -> str:
    if isinstance(answer, Fraction):
        return str(answer) if answer.denominator == 1 else rf"\frac{{{answer.numerator}}}{{{answer.denominator}}}"
    latex = re.sub(r"(?:√|(?<!\\)sqrt) ?(?:\(([^()]*)\)|([0-9]+))", r"\\sqrt{\1\2}", answer)
    return re.sub(r"π|(?<![\\a-zA-Z])pi\b", r"\\pi ", latex).replace("\N{MINUS SIGN}", "-")


def _after_last_mark(text: str) -> tuple[str, str]:
    """The mark, or "", and the text that it marks. A box that was cut off reaches to the end."""
    marks = list(_MARK.finditer(text))
    if not marks:
        return "", text
    mark = marks[-1][0]
    rest = text[marks[-1].end() :]
    if mark.endswith("{"):
        depth = 1
        for brace in re.finditer(r"\\.|[{}]", rest):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if not depth:
                return mark, rest[: brace.start()]
    return mark, rest


def _has_words(text: str) -> bool:
    """Two letters beside an operator, as in 3ab + 1, are variables. So are those of 2ab, unlike the unit of 2kg."""
    rest = re.sub(_NAMED, " ", text)
    rest = re.sub(r"(?<=[0-9])(?:abc?|ac|bc|xyz?|xz|yz|pq)\b", " ", rest)
    rest = re.sub(rf"(?<!{_LETTER}){_LETTER}{{2}}(?= ?[+^]| - )|[-+] [0-9]*{_LETTER}{{2}}\b", " ", rest)
    return bool(re.search(rf"{_LETTER}{{2}}", rest))


def _as_value(formula: str) -> FinalAnswer | None:
    if len(formula) > _MAX_ANSWER_CHARS:
        return None
    formula = " ".join(formula.split()).strip("*`\"' ,;").rstrip(".?")
    formula = re.sub(r"^(?:\$+|\\[(\[])(.*?)(?:\$+|\\[)\]])$", r"\1", formula)
    left, equals, right = formula.rpartition("=")
    # In 3 + 4 = 7 and x = 7 the answer is 7, but 2x + y = 7 is an answer as a whole.
    variables = re.sub(_COMMAND, "", left.partition("=")[0]).strip()
    is_result = equals and "," not in re.sub(r"[0-9],[0-9]{3}", "", left) and not left.endswith(("<", ">", "!"))
    if is_result and (len(variables) == 1 or "=" in left or not re.search(_LETTER, variables)):
        formula = right.strip()
    plain = re.sub(r"^\\(?:text|textbf|mathbf)\{(.*)\}$", r"\1", formula).replace("{,}", ",")
    plain = _UNIT.sub("", _DECORATION.sub("", plain).strip()).strip()
    if re.fullmatch(rf"-? *{_FRACTION.pattern}", plain):
        plain = _FRACTION.sub(r"\1\2/\3\4", plain).replace(" ", "")
    number = _NUMBER.fullmatch(plain.removeprefix("+"))
    return _as_fraction(number) if number else formula or None


def _number_in(text: str, is_first: bool) -> Fraction | None:
    found = list(_NUMBER.finditer(text))
    return _as_fraction(found[0 if is_first else -1]) if found else None


def _as_fraction(number: re.Match[str]) -> Fraction | None:
    if len(number[0]) > _MAX_ANSWER_CHARS:
        return None
    size = Fraction(number["digits"].replace(",", "") + (number["exponent"] or "")) / int(number["below"] or 1)
    return -size if number["minus"] else size
