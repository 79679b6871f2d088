"""Reads tool calls in a `CallSyntax`, and writes their arguments as JSON while they arrive."""

import re
from collections.abc import Collection
from typing import Any

from atoll.chat.replies import values
from atoll.chat.replies.cursor import MalformedCall, Parsing, Sink, TextCursor
from atoll.chat.replies.reply import ReplyBuilder, dump_json, load_json
from atoll.chat.replies.syntax import CallSyntax, JsonEnvelope, PairSyntax, atoms

TOOL_NAME = re.compile(r"[\w.-]*")
_MAX_KEY_CHARS = 256

ToolSchemas = dict[str, dict[str, Any]]
"""The schema of each tool's arguments, by the tool's name."""


def schemas_of(tools: list[dict[str, Any]]) -> ToolSchemas:
    functions = [tool["function"] for tool in tools if isinstance(tool["function"], dict)]
    return {
        str(function.get("name")): function["parameters"] if isinstance(function.get("parameters"), dict) else {}
        for function in functions
    }


class CallParser:
    def __init__(
        self,
        syntax: CallSyntax,
        tools: ToolSchemas,
        cursor: TextCursor,
        builder: ReplyBuilder,
        enforced: Collection[str] | None,
    ) -> None:
        """Under a grammar, `enforced` names the tools whose schemas it follows. That decides how values are written."""
        self.syntax = syntax
        self._tools = tools
        self._cursor = cursor
        self._builder = builder
        self._enforced = enforced

    def section(self, recipient: str = "") -> Parsing[None]:
        """One or more calls. What is not a whole call of a listed tool becomes content. It always consumes text."""
        cursor = self._cursor
        cursor.start_recording()
        try:
            yield from cursor.expect(self.syntax.section_opening + self.syntax.opening)
            while True:
                if self.syntax.envelope:
                    yield from self._envelopes(self.syntax.envelope)
                else:
                    yield from self._named_call(recipient)
                yield from self._skip(self.syntax.closing)
                cursor.start_recording()
                if not (yield from self._has_next_call()):
                    break
            yield from self._skip(self.syntax.section_closing)
            cursor.stop_recording()
        except MalformedCall:
            self._builder.content.add(cursor.stop_recording() or cursor.advance(1))

    def _skip(self, markup: str) -> Parsing[None]:
        """As much of the markup as is there. A stop string may have cut it off."""
        for atom in atoms(markup):
            if not (yield from self._cursor.accept(atom)):
                return

    def _has_next_call(self) -> Parsing[bool]:
        syntax = self.syntax
        if (syntax.separator + syntax.opening).strip():
            return syntax.is_parallel and (yield from self._cursor.accept(syntax.separator + syntax.opening))
        if not syntax.section_closing.strip() or (yield from self._cursor.sees(syntax.section_closing)):
            return False
        yield from self._cursor.skip_space()
        return bool((yield from self._cursor.peek()))

    def _envelopes(self, envelope: JsonEnvelope) -> Parsing[None]:
        """Whatever their template shows, models also put several objects in a list or in a row."""
        cursor = self._cursor
        is_list = yield from cursor.accept("[")
        yield from self._envelope(envelope)
        while (yield from cursor.sees("{", ",{", ";{")):
            cursor.start_recording()
            yield from cursor.text_before("{")
            yield from self._envelope(envelope)
        if is_list:
            yield from cursor.accept("]")

    def _envelope(self, envelope: JsonEnvelope) -> Parsing[None]:
        cursor = self._cursor
        name = None
        arguments: Any = {}
        is_begun = False
        yield from cursor.expect("{")
        while True:
            key = yield from values.read_json(cursor)
            yield from cursor.expect(":")
            is_arguments = key in (envelope.arguments_key, "arguments", "parameters")
            if not (is_arguments or name or self.syntax.trigger or key in (envelope.name_key, "type", "id")):
                raise MalformedCall  # Content that is JSON should not have to wait for its end.
            if key == envelope.name_key and name is None:
                name = self._listed((yield from values.read_json(cursor)))
            elif is_arguments and name and not is_begun and (yield from cursor.sees("{")):
                is_begun = True
                self._builder.begin_call(name)
                yield from values.copy_json(cursor, self._builder.add_arguments)
            elif is_arguments:
                arguments = yield from values.read_json(cursor)
            else:
                yield from values.read_json(cursor)
            if not (yield from cursor.accept(",")):
                break
        yield from cursor.expect("}")
        if not is_begun:
            arguments = load_json(arguments) if isinstance(arguments, str) else arguments
            if not isinstance(arguments, dict):
                raise MalformedCall
            self._builder.begin_call(self._listed(name))
            self._builder.add_arguments(dump_json(arguments))
        self._builder.end_call()

    def _listed(self, name: Any) -> str:
        if not (isinstance(name, str) and name in self._tools):
            raise MalformedCall
        return name

    def _named_call(self, name: str) -> Parsing[None]:
        cursor = self._cursor
        if self.syntax.repeats_name:
            yield from cursor.skip_space()
            name = self._listed((yield from cursor.take_while(TOOL_NAME)))
            yield from cursor.expect(self.syntax.after_name)
        if self.syntax.pairs:
            self._builder.begin_call(name)
            yield from self._pairs(self.syntax.pairs, name)
        elif (yield from cursor.sees("{")):
            self._builder.begin_call(name)
            yield from values.copy_json(cursor, self._builder.add_arguments)
        else:
            raise MalformedCall
        self._builder.end_call()

    @property
    def _pairs_end(self) -> str:
        return "".join(atoms((self.syntax.closing + self.syntax.section_closing).strip())[:1])

    def _pairs(self, pairs: PairSyntax, name: str) -> Parsing[None]:
        cursor = self._cursor
        write = self._builder.add_arguments
        write("{")
        is_first = True
        while not (yield from cursor.sees(self._pairs_end)):
            yield from cursor.expect(pairs.key_opening if is_first else pairs.separator + pairs.key_opening)
            key = (yield from cursor.text_before(atoms(pairs.before_value.strip() or "\n")[0])).strip()
            if not key or "\n" in key:
                raise MalformedCall
            write(f"{'' if is_first else ', '}{dump_json(key)}: ")
            is_first = False
            if pairs.quote:
                yield from cursor.expect(pairs.before_value)
                yield from self._literal_value(pairs)
            else:
                yield from self._unquoted_value(pairs, name, key)
            yield from cursor.expect(pairs.value_closing)
        write("}")

    def _literal_value(self, pairs: PairSyntax) -> Parsing[None]:
        cursor = self._cursor
        is_verbatim = len(pairs.quote) > 1 or not (pairs.has_escapes or self._enforced is not None)
        if is_verbatim and (yield from cursor.accept(pairs.quote)):
            self._builder.add_arguments('"')
            while (yield from cursor.until((pairs.quote,), self._write_string)):
                if len(pairs.quote) > 1 or (yield from self._quote_ends_value(pairs)):
                    break
                self._write_string(cursor.advance(1))
            yield from cursor.expect(pairs.quote)
            self._builder.add_arguments('"')
        else:
            self._builder.add_arguments(dump_json((yield from values.read_literal(cursor, pairs.quote))))

    def _quote_ends_value(self, pairs: PairSyntax) -> Parsing[bool]:
        """With no escapes, only what follows tells a closing quote from an apostrophe."""
        syntax = self.syntax
        end = pairs.quote + pairs.value_closing
        if (
            yield from self._cursor.sees(
                *(end + syntax.closing + s for s in (syntax.separator, syntax.section_closing))
            )
        ):
            return True
        size = yield from self._cursor.measure(end + pairs.separator + pairs.key_opening)
        if size is None:
            return False
        ahead = yield from self._cursor.peek(_MAX_KEY_CHARS, size)
        return bool(re.match(rf"\s*[\w.-]+\s*{re.escape(pairs.before_value.strip())}", ahead))

    def _unquoted_value(self, pairs: PairSyntax, name: str, key: str) -> Parsing[None]:
        cursor = self._cursor
        parameters = self._tools[name]
        schema = values.property_schema(parameters, key)
        is_enforced = name in (self._enforced or ()) and not values.is_free(parameters)
        types = values.types_of(schema, parameters)
        is_json = is_enforced and values.string_forms(schema, parameters) is None
        if pairs.before_string == pairs.before_value:
            yield from cursor.expect(pairs.before_value)
        elif (yield from cursor.accept(pairs.before_string)):
            types = {"string"}
            is_json = False
        else:
            yield from cursor.expect(pairs.before_value)
            is_json = True
        padding = pairs.before_value[len(pairs.before_value.rstrip()) :]
        if (yield from cursor.starts_with(padding)):
            cursor.advance(len(padding))

        if is_json:
            self._builder.add_arguments(dump_json((yield from values.read_literal(cursor))))
        elif types == {"string"}:
            self._builder.add_arguments('"')
            yield from self._copy_unquoted(pairs, self._write_string)
            self._builder.add_arguments('"')
        else:
            parts: list[str] = []
            yield from self._copy_unquoted(pairs, parts.append)
            self._builder.add_arguments(dump_json(values.typed_value("".join(parts), types)))

    def _copy_unquoted(self, pairs: PairSyntax, sink: Sink) -> Parsing[None]:
        """A value may itself spell the closing tag, so that counts only before the next key or the call's end."""
        cursor = self._cursor
        if pairs.wrapper and (yield from cursor.starts_with(pairs.wrapper[0])):
            cursor.advance(len(pairs.wrapper[0]))
            yield from cursor.until(pairs.wrapper[1:], sink)
            yield from cursor.expect(pairs.wrapper[1])
            return
        closing = pairs.value_closing
        ends = closing + pairs.separator + pairs.key_opening, closing + self._pairs_end
        while found := (yield from cursor.until((closing.rstrip(), closing.strip()), sink)):
            if (yield from cursor.sees(*ends)):
                return
            sink(cursor.advance(len(found)))
        raise MalformedCall

    def _write_string(self, text: str) -> None:
        self._builder.add_arguments(dump_json(text)[1:-1])
