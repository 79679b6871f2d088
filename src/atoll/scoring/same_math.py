"""Whether two LaTeX expressions have the same value, by math-verify. As a program, it answers a `MathChecker`."""

import dataclasses
import json
import logging
import re
import sys
import threading
from contextlib import suppress
from typing import Any

from atoll.runtime.child_program import ChildProgram, connect_to_parent

MATH_TIMEOUT_S = 60.0
"""math-verify gives up by itself long before. This allows for importing it on a busy machine."""
_MATH_VERIFY_S = None if sys.platform == "win32" else 5
"""On Windows, math-verify's own timeout makes it find every answer wrong. The parent's timeout still holds there."""
_PROGRAM = [sys.executable, "-P", "-m", "atoll.scoring.same_math"]


def same_math(gold: str, answer: str) -> bool:
    """Both are LaTeX. What does not parse is compared as text, and what takes too long is unequal."""
    from math_verify import parse, verify

    logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns of each timeout.
    parsed = [
        parse(f"$${latex}$$", [_extraction_config(latex)], parsing_timeout=_MATH_VERIFY_S) for latex in (gold, answer)
    ]
    return bool(verify(*parsed, timeout_seconds=_MATH_VERIFY_S))


def _extraction_config(latex: str) -> Any:
    """math-verify would drop the last variable of 3 + 2t or 2ab as a unit. The m of "2 m" stays one."""
    from math_verify import LatexExtractionConfig

    ends_in_variable = re.search(r"(?<![a-zA-Z])(?<![0-9}] )(?:[a-z]|ab|bc)s?$", latex)
    usual = LatexExtractionConfig().normalization_config
    return LatexExtractionConfig(normalization_config=dataclasses.replace(usual, units=not ends_in_variable))


class MathChecker:
    """Runs `same_math` in another process: it times out by a signal, and sympy can take without bound."""

    def __init__(self) -> None:
        self._child: ChildProgram | None = None

    def are_equal(self, gold: str, answer: str) -> bool:
        child = self._child or ChildProgram(_PROGRAM)
        self._child = child
        timeout = threading.Timer(MATH_TIMEOUT_S, child.stop)
        timeout.daemon = True
        timeout.start()
        try:
            child.send_bytes(json.dumps([gold, answer]).encode())
            return bool(json.loads(child.recv_bytes()))
        except (EOFError, OSError, ValueError):
            self._child = None
            return False
        finally:
            timeout.cancel()


def _answer_parent() -> None:
    parent = connect_to_parent()
    with suppress(EOFError, OSError):  # The parent has gone.
        while True:
            gold, answer = json.loads(parent.recv_bytes())
            parent.send_bytes(json.dumps(same_math(gold, answer)).encode())


if __name__ == "__main__":
    _answer_parent()
