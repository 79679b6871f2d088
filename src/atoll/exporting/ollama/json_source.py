"""Go template code that writes tools and arguments as a Jinja template's `tojson` does.

Ollama's own `json` writes no spaces, so the outer levels are written field by field.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from atoll.exporting.ollama.go_syntax import Code, action, literal, loop, quoted, when


@dataclass(frozen=True)
class JsonStyle:
    indent: int | None = None
    depth: int = 0
    """How many levels deep the value lies in the indented text."""
    is_compact: bool = False

    def dumps(self, value: Any) -> str:
        text = json.dumps(value, indent=self.indent, separators=(",", ":") if self.is_compact else None)
        return text.replace("\n", self._line_break)

    def arguments(self, variable: str) -> Code:
        return self._items(variable, "$argument", action("json $argument"), "{}")

    def tool(self, variable: str) -> Code:
        function = self._inner.function(f"{variable}.Function")
        return self._object([("type", action(f"json {variable}.Type")), ("function", function)])

    def function(self, variable: str) -> Code:
        return self._object(
            [
                ("name", action(f"json {variable}.Name")),
                ("description", action(f"json {variable}.Description")),
                ("parameters", self._inner._parameters(f"{variable}.Parameters")),
            ]
        )

    def _parameters(self, variable: str) -> Code:
        inner = self._inner
        properties = inner._items(f"{variable}.Properties", "$property", inner._inner._property("$property"), "{}")
        required = inner._items(f"{variable}.Required", "$name", action("json $name"), "[]")
        optional = when(f"{variable}.Required", literal(self._comma + self._key("required")) + required)
        optional += when(
            f"{variable}.Defs", literal(self._comma + self._key("$defs")) + action(f"json {variable}.Defs")
        )
        return self._object([("type", action(f"json {variable}.Type")), ("properties", properties + optional)])

    def _property(self, variable: str) -> Code:
        """One with more than a type and a description is left to Ollama, whose fields differ between releases."""
        kind = f"json {variable}.Type"
        description = f"json {variable}.Description"
        plain = " ".join([quoted('{"type":'), f"({kind})", quoted(',"description":'), f"({description})", quoted("}")])
        spaced = self._object([("type", action(kind)), ("description", action(description))])
        return when(f"eq (json {variable}) (print {plain})", spaced, action(f"json {variable}"))

    def _object(self, fields: Sequence[tuple[str, Code]]) -> Code:
        code: Code = ()
        for number, (key, value) in enumerate(fields):
            before = self._comma if number else "{" + self._inner._line_break
            code += literal(before + self._key(key)) + value
        return code + literal(self._line_break + "}")

    def _items(self, collection: str, item: str, value: Code, brackets: str) -> Code:
        """A map in {}, or a slice in []."""
        opening, closing = tuple(brackets)
        key = action(f"json {item}Key") + literal(self._colon) if opening == "{" else ()
        body = action(f"{item}Before") + action(f"{item}Before = {quoted(self._comma)}") + key + value
        code = action(f"{item}Before := {quoted(opening + self._inner._line_break)}")
        code += loop(f"{item}Key, {item} := {collection}", body) + literal(self._line_break + closing)
        return when(collection, code, literal(brackets))

    def _key(self, key: str) -> str:
        return json.dumps(key) + self._colon

    @property
    def _inner(self) -> "JsonStyle":
        return replace(self, depth=self.depth + 1)

    @property
    def _line_break(self) -> str:
        return "" if self.indent is None else "\n" + " " * self.indent * self.depth

    @property
    def _colon(self) -> str:
        return ":" if self.is_compact else ": "

    @property
    def _comma(self) -> str:
        return ", " if self.indent is None and not self.is_compact else "," + self._inner._line_break


STYLES = (
    JsonStyle(),
    JsonStyle(is_compact=True),
    *(JsonStyle(indent, depth) for indent in (2, 4) for depth in (0, 1)),
)
