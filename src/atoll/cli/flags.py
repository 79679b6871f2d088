"""Reading a verb's flags with tyro."""

from contextlib import suppress
from functools import partial
from typing import Any

import tyro

from atoll.cli import VERBS
from atoll.core.errors import UserError
from atoll.core.text import printable


def read_flags(kind: Any, verb: str, arguments: list[str], usage: str = "") -> Any:
    """tyro's errors quote the arguments, so it may complain only of ones whose control characters are spelt out."""
    read = partial(tyro.cli, kind, prog=f"atoll {verb} {usage}".strip(), description=VERBS[verb])
    shown = [printable(argument) for argument in arguments]
    if shown == arguments:
        return read(args=arguments)
    with suppress(SystemExit):
        return read(args=arguments, console_outputs=False)
    read(args=shown)
    raise UserError(f"Cannot read these options: {' '.join(shown)}. Remove the control characters.")
