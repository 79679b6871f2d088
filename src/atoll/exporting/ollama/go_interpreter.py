"""Runs the part of Go's template language that `template_source.py` writes, so that an export can test its template."""

import ast
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

_STRING = r'"(?:[^"\\\n]|\\.)*"'
_ACTION = re.compile(rf"\s*\{{\{{- ((?:{_STRING}|[^\"])*?) -\}}\}}\s*")
_WORD = re.compile(rf"{_STRING}|[()]|[^\s(),]+")
_HTML_ESCAPES = {ord(character): f"\\u{ord(character):04x}" for character in "<>&\u2028\u2029"}


def _json(value: Any) -> str:
    """As Go's `json.Marshal`. A struct is a dict with capitalized keys, of which empty ones are left out."""
    if isinstance(value, Struct):
        value = {key[0].lower() + key[1:]: item for key, item in value.items() if item}
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).translate(_HTML_ESCAPES)


class Struct(dict[str, Any]):
    """A Go struct, as opposed to a map."""


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "eq": lambda value, *others: value in others,
    "ge": lambda first, second: first >= second,
    "not": lambda value: not value,
    "and": lambda *values: all(values),
    "or": lambda *values: any(values),
    "len": len,
    "index": lambda text, position: ord(text[position]),
    "slice": lambda text, start, stop=None: text[start:stop],
    "print": lambda *texts: "".join(texts),
    "json": _json,
}


@dataclass
class _Node:
    words: list[str]
    body: list["_Node"] = field(default_factory=list)
    otherwise: list["_Node"] = field(default_factory=list)


class _Break(Exception):
    pass


class GoTemplate:
    def __init__(self, source: str) -> None:
        # Odd pieces are actions, and even ones the text between them.
        pieces = _ACTION.split(source)
        statements = (_WORD.findall(piece) if n % 2 else [repr(piece)] for n, piece in enumerate(pieces) if piece)
        self._nodes, _ = _parse(statements)

    def execute(self, values: Mapping[str, Any]) -> str:
        output: list[str] = []
        _run(self._nodes, {"$": values}, output)
        return "".join(output)


def _parse(statements: Iterator[list[str]]) -> tuple[list[_Node], list[str]]:
    """The nodes up to an `else` or `end`, and that statement."""
    nodes: list[_Node] = []
    for words in statements:
        if words[0] in ("else", "end"):
            return nodes, words
        if words[0] in ("if", "range", "define"):
            nodes.append(_parse_block(words, statements))
        elif words[0] != "/*":
            nodes.append(_Node(words))
    return nodes, []


def _parse_block(words: list[str], statements: Iterator[list[str]]) -> _Node:
    body, closing = _parse(statements)
    if closing[:2] == ["else", "if"]:
        return _Node(words, body, [_parse_block(closing[1:], statements)])
    return _Node(words, body, _parse(statements)[0] if closing == ["else"] else [])


def _run(nodes: list[_Node], variables: dict[str, Any], output: list[str]) -> None:
    for node in nodes:
        match node.words:
            case ["if", *condition]:
                _run(node.body if _evaluate(iter(condition), variables) else node.otherwise, variables, output)
            case ["range", key, item, ":=", *items]:
                collection = _evaluate(iter(items), variables)
                pairs = sorted(collection.items()) if isinstance(collection, dict) else enumerate(collection or ())
                for pair in pairs:
                    variables.update(zip((key, item), pair, strict=True))
                    _run(node.body, variables, output)
            case ["range", *count]:
                with suppress(_Break):
                    for _ in range(_evaluate(iter(count), variables)):
                        _run(node.body, variables, output)
            case ["define", name]:
                variables[name] = node.body
            case ["template", name, "$"]:
                _run(variables[name], {"$": variables["$"]}, output)
            case ["break"]:
                raise _Break
            case [name, ":=" | "=", *value]:
                variables[name] = _evaluate(iter(value), variables)
            case words:
                output.append(_evaluate(iter(words), variables))


def _evaluate(words: Iterator[str], variables: Mapping[str, Any]) -> Any:
    """One value, or a function with its arguments, up to a closing bracket."""
    values = []
    for word in words:
        if word == ")":
            break
        values.append(_evaluate(words, variables) if word == "(" else _operand(word, variables))
    return values[0](*values[1:]) if callable(values[0]) else values[0]


def _operand(word: str, variables: Mapping[str, Any]) -> Any:
    if word in _FUNCTIONS:
        return _FUNCTIONS[word]
    if word in ("true", "false"):
        return word == "true"
    if not word.startswith("$"):
        return ast.literal_eval(word)  # Go's numbers, and the escapes that `quoted` writes, are also Python's.
    name, *fields = word.split(".")
    value = variables[name]
    for key in fields:
        value = value[key]
    return value
