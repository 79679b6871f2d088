"""The values of a call's arguments: literals in JSON's or Python's spelling, and their types in a tool's schema."""

import re
from contextlib import suppress
from typing import Any

from atoll.chat.replies.cursor import MalformedCall, Parsing, Sink, TextCursor
from atoll.chat.replies.reply import load_json

_MAX_DEPTH = 100
_WORD = re.compile(r"[\w.+-]*")
_BARE_KEY = re.compile(r"[^:,{}\[\]<\n]*")
_JSON_FILLER = re.compile(r"[\s\w.,:+-]*")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|.)", re.DOTALL)
_ESCAPED = dict(zip("ntrbf\\/'\"", "\n\t\r\b\f\\/'\"", strict=True))
_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment"}

StringForm = str | tuple[int, int | None] | None
"""One string, any string with a length in these bounds, or null."""


def copy_json(cursor: TextCursor, sink: Sink) -> Parsing[None]:
    """Consume one JSON value into `sink`. It only finds the value's end, and does not check it."""
    yield from cursor.skip_space()
    depth = 0
    while True:
        character = yield from cursor.peek()
        if character == '"':
            sink(cursor.advance(1))
            yield from _copy_string(cursor, '"', sink)
            sink(cursor.advance(1))
        elif character in ("{", "[") or (depth and character in ("}", "]")):
            depth += 1 if character in "{[" else -1
            sink(cursor.advance(1))
        else:
            filler = yield from cursor.take_while(_JSON_FILLER if depth else _WORD)
            if not filler:
                raise MalformedCall
            sink(filler)
        if depth > _MAX_DEPTH:
            raise MalformedCall
        if not depth:
            return


def read_json(cursor: TextCursor) -> Parsing[Any]:
    parts: list[str] = []
    yield from copy_json(cursor, parts.append)
    return load_json("".join(parts))


def read_literal(cursor: TextCursor, quote: str = "", depth: int = 0) -> Parsing[Any]:
    """Templates mix JSON and Python in one value. `quote` is a marker that encloses strings with no escapes."""
    if depth > _MAX_DEPTH:
        raise MalformedCall
    yield from cursor.skip_space()
    string = yield from _read_string(cursor, quote)
    if string is not None:
        return string
    if (yield from cursor.accept("[")):
        items: list[Any] = []
        while (yield from _has_item(cursor, "]", is_first=not items)):
            items.append((yield from read_literal(cursor, quote, depth + 1)))
        return items
    if (yield from cursor.accept("{")):
        members: dict[str, Any] = {}
        while (yield from _has_item(cursor, "}", is_first=not members)):
            key = yield from _read_string(cursor, quote)
            if key is None:
                key = (yield from cursor.take_while(_BARE_KEY)).strip()
            yield from cursor.expect(":")
            members[key] = yield from read_literal(cursor, quote, depth + 1)
        return members
    word = yield from cursor.take_while(_WORD)
    return load_json(_PYTHON_WORDS.get(word, word))


def _has_item(cursor: TextCursor, closing: str, is_first: bool) -> Parsing[bool]:
    yield from cursor.skip_space()
    may_follow = is_first or (yield from cursor.accept(","))
    yield from cursor.skip_space()
    if (yield from cursor.accept(closing)):
        return False
    if not may_follow:
        raise MalformedCall
    return True


def _read_string(cursor: TextCursor, quote: str) -> Parsing[str | None]:
    if len(quote) > 1 and (yield from cursor.accept(quote)):
        text = yield from cursor.text_before(quote)
        cursor.advance(len(quote))
        return text
    if (yield from cursor.peek()) not in ("'", '"'):
        return None
    parts: list[str] = []
    yield from _copy_string(cursor, cursor.advance(1), parts.append)
    cursor.advance(1)
    text = _ESCAPE.sub(_unescape, "".join(parts))
    # JSON spells a character beyond 16 bits as two surrogates.
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


def _copy_string(cursor: TextCursor, quote: str, sink: Sink) -> Parsing[None]:
    while (found := (yield from cursor.until((quote, "\\"), sink))) != quote:
        if found is None:
            raise MalformedCall
        yield from cursor.peek(2)
        sink(cursor.advance(2))


def _unescape(found: re.Match[str]) -> str:
    return chr(int(found[1][1:], 16)) if len(found[1]) > 1 else _ESCAPED.get(found[1], found[0])


def parse_literal(text: str) -> Any:
    cursor = TextCursor(text.strip(), is_finished=True)

    def whole() -> Parsing[Any]:
        value = yield from read_literal(cursor)
        if (yield from cursor.peek()):
            raise MalformedCall
        return value

    try:
        next(whole())
    except StopIteration as stop:
        return stop.value
    raise AssertionError("A finished cursor never waits.")


def typed_value(text: str, types: set[str]) -> Any:
    """What unquoted `text` stands for, if the schema allows these types. With none, it is what it looks like."""
    with suppress(MalformedCall):
        value = parse_literal(text)
        name = _TYPE_NAMES[type(value)]
        is_allowed = name in types or (name == "integer" and "number" in types)
        if name != "string" and (is_allowed or "string" not in types):
            return value
    return text


def resolve(schema: Any, root: Any) -> Any:
    """The target of the schema's `$ref`, if that is a JSON pointer into `root`."""
    node = root
    for key in str(schema["$ref"]).partition("#")[2].split("/")[1:]:
        node = node.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node


def object_schema(parameters: dict[str, Any]) -> dict[str, Any]:
    """The part of a tool's schema that has its properties."""
    target = resolve(parameters, parameters) if "$ref" in parameters else parameters
    return target if isinstance(target, dict) else {}


def is_free(parameters: dict[str, Any]) -> bool:
    """Whether the schema allows any arguments."""
    schema = object_schema(parameters)
    names_some = schema.get("properties") or schema.get("required")
    return bool(parameters) and not names_some and schema.get("additionalProperties", True) is True


def property_schema(parameters: dict[str, Any], key: str) -> Any:
    schema = object_schema(parameters)
    properties = schema.get("properties")
    if isinstance(properties, dict) and key in properties:
        return properties[key]
    return schema.get("additionalProperties", True)


def types_of(schema: Any, root: Any) -> set[str]:
    """The JSON types that a schema names."""
    types: set[str] = set()
    for node in _alternatives(schema, root):
        declared = node.get("type")
        types.update(name for name in (declared if isinstance(declared, list) else [declared]) if isinstance(name, str))
        types.update(_TYPE_NAMES.get(type(value), "") for value in _constants(node) or [])
        if node.get("nullable") is True:
            types.add("null")
    return types


def string_forms(schema: Any, root: Any) -> list[StringForm] | None:
    """All that a schema allows, if that is strings which a grammar can enforce without JSON's quoting, or null."""
    forms: list[StringForm] = []
    for node in _alternatives(schema, root):
        keys = node.keys() - _ANNOTATIONS
        if keys in ({"$ref"}, {"anyOf"}):
            continue
        types = types_of(node, root)
        if not (types and types <= {"string", "null"}):
            return None
        constants = _constants(node)
        bounds = node.get("minLength", 0), node.get("maxLength")
        if constants is not None and keys <= {"type", "enum", "const"}:
            forms += constants
        elif keys <= {"type", "minLength", "maxLength", "nullable"} and {*map(type, bounds)} <= {int, type(None)}:
            forms += [bounds if name == "string" else None for name in sorted(types)]
        else:
            return None
    return forms or None


def _constants(node: dict[str, Any]) -> list[Any] | None:
    if "const" in node:
        return [node["const"]]
    return node["enum"] if isinstance(node.get("enum"), list) else None


def _alternatives(schema: Any, root: Any) -> list[dict[str, Any]]:
    """The schema, and all that it refers to or combines, each once."""
    found: dict[int, dict[str, Any]] = {}
    pending = [schema]
    while pending:
        node = pending.pop()
        if not isinstance(node, dict) or id(node) in found:
            continue
        found[id(node)] = node
        if "$ref" in node:
            pending.append(resolve(node, root))
        for key in ("anyOf", "oneOf", "allOf"):
            if isinstance(node.get(key), list):
                pending += node[key]
    return list(found.values())
