"""Writing Go templates, with one action to a line.

Every action trims the white space around it, and all text is a quoted string. So indentation never reaches a prompt,
and no text can open an action or end the Modelfile's triple quotes.
"""

from collections.abc import Sequence

Code = tuple[str, ...]
"""Lines of a template."""

_ESCAPES = {'"': '\\"', "\\": "\\\\", "\n": "\\n", "\t": "\\t", "\r": "\\r"}


def quoted(text: str) -> str:
    """A Go string literal. Ollama's Modelfile parser drops characters that are not printable."""
    return '"' + "".join(map(_escaped, text)) + '"'


def _escaped(character: str) -> str:
    if character in _ESCAPES:
        return _ESCAPES[character]
    return character if character.isprintable() else f"\\U{ord(character):08x}"


def action(source: str) -> Code:
    return (f"{{{{- {source} -}}}}",)


def literal(text: str) -> Code:
    return action(quoted(text)) if text else ()


def indented(code: Code) -> Code:
    return tuple(f"  {line}" for line in code)


def branches(cases: Sequence[tuple[str, Code]], otherwise: Code = ()) -> Code:
    """The code of the first case whose condition holds."""
    if not cases:
        return otherwise
    code: Code = ()
    for number, (condition, body) in enumerate(cases):
        code += action(f"else if {condition}" if number else f"if {condition}") + indented(body)
    if otherwise:
        code += action("else") + indented(otherwise)
    return code + action("end")


def when(condition: str, body: Code, otherwise: Code = ()) -> Code:
    if body or not otherwise:
        return branches([(condition, body)], otherwise)
    return branches([(f"not ({condition})", otherwise)])


def block(header: str, body: Code) -> Code:
    return action(header) + indented(body) + action("end")


def loop(header: str, body: Code) -> Code:
    return block(f"range {header}", body)
