"""Writes a Lark grammar for llguidance: free reasoning, and then the calls or the content that a request allows."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from atoll.chat.replies import values
from atoll.chat.replies.calls import TOOL_NAME
from atoll.chat.replies.syntax import (
    CallSyntax,
    ChannelSyntax,
    JsonEnvelope,
    PairSyntax,
    ReplyStart,
    ReplySyntax,
    first_marker,
)
from atoll.core.errors import UserError

MAX_GRAMMAR_CHARS = 4_000_000
_ANY = "/(?s:.*)/"
_SPACE = r"/[ \n]?\n| {1,2}/?"
"""Bounded, since a small model may otherwise write nothing but white space. A space after a line break would be parsed
as the content's indentation.
"""
_ANY_OBJECT = {"type": "object"}
_OBJECT_RULES = {"anyOf", "oneOf", "allOf", "not", "if", "enum", "const", "minProperties", "maxProperties"}
_OBJECT_RULES |= {"dependentRequired", "dependentSchemas", "propertyNames", "patternProperties", "$ref"}


def check_tools(tools: list[dict[str, Any]]) -> None:
    """Refuse tools for which no grammar could be written."""
    for function in (tool["function"] for tool in tools):
        if not (
            isinstance(function, dict)
            and isinstance(function.get("name"), str)
            and isinstance(function.get("parameters") or {}, dict)
        ):
            raise UserError("Each tool needs a function with a name, and an object as its parameters.")
        if not isinstance(function.get("strict"), bool | None):
            raise UserError("A tool's strict must be true or false.")


@dataclass(frozen=True)
class ReplyRules:
    """What a request allows after the reasoning."""

    tools: list[dict[str, Any]] = field(default_factory=list)
    requires_call: bool = False
    max_calls: int | None = None
    schema: dict[str, Any] | None = None
    """A JSON schema of the content."""
    content_grammar: str | None = None
    """Any other constraint on the content, as llguidance's JSON list of grammars."""

    @property
    def constrains_content(self) -> bool:
        return self.schema is not None or self.content_grammar is not None

    @property
    def enforced(self) -> dict[str, dict[str, Any]]:
        """The schemas of the tools whose arguments must follow them."""
        functions = [tool["function"] for tool in self.tools]
        return {
            function["name"]: function.get("parameters") or {"additionalProperties": False}
            for function in functions
            if self.requires_call or function.get("strict") is True
        }

    @property
    def needs_grammar(self) -> bool:
        return self.constrains_content or bool(self.enforced)


@dataclass(frozen=True)
class GrammarTokens:
    ids: Mapping[str, int]
    """The tokens that llguidance matches by id and never as text."""
    in_reasoning: list[int]
    """Those of them that reasoning may hold."""
    ends: list[int]
    """Those that end a turn, besides the EOS tokens that llguidance knows."""


class GrammarWriter:
    def __init__(
        self, syntax: ReplySyntax, calls: CallSyntax | None, tokens: GrammarTokens, start: ReplyStart, rules: ReplyRules
    ) -> None:
        self._syntax = syntax
        self._calls = calls
        self._tokens = tokens
        self._start = start
        self._rules = rules
        self._is_parallel = bool(calls and calls.is_parallel and rules.max_calls != 1)
        enforced = rules.enforced
        self._tools = {tool["function"]["name"]: enforced.get(tool["function"]["name"]) for tool in rules.tools}
        """None for a tool whose arguments are free."""
        longest_first = sorted(tokens.ids, key=len, reverse=True)
        self._token_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._definitions: dict[str, str] = {}
        self._num_chars = 0

    def write(self) -> str:
        channels = self._syntax.channels
        reply = self._messages(channels) if channels else self._inline()
        ending = f"{_token_set(self._tokens.ends)}?" if self._tokens.ends else ""
        lines = [f"{name}: {body}" for body, name in self._definitions.items()]
        grammars = [{"lark_grammar": "\n".join(["%llguidance {}", f"start: {reply} {ending}", *lines])}]
        if self._rules.content_grammar:
            grammars.append(json.loads(self._rules.content_grammar)["grammars"][0] | {"name": "content"})
        return json.dumps({"grammars": grammars})

    def _content(self) -> str:
        """If the rules constrain it."""
        return "@content" if self._rules.content_grammar else self._json(self._rules.schema)

    def _inline(self) -> str:
        reasoning = self._syntax.reasoning
        rest = f"{self._reasoning_through(reasoning.closing)} {_SPACE}"
        if reasoning.after.strip():
            rest += f" {self._markup(reasoning.after.strip())} {_SPACE}"
        if self._start.in_reasoning:
            return f"{rest} {self._inline_answer(may_reason=False)}"
        if self._start.in_content or not reasoning.is_known:
            return self._inline_answer(may_reason=False)
        reasoned = f"{_SPACE} {self._markup(reasoning.opening.strip())} {rest} {self._inline_answer(may_reason=False)}"
        return self._choice([reasoned, self._inline_answer(may_reason=True)])

    def _inline_answer(self, may_reason: bool) -> str:
        """With `may_reason` it competes with reasoning, so free text must not open that."""
        calls = self._calls
        schema = self._rules.schema
        if not calls:
            return self._content()
        opening = (calls.section_opening + calls.opening).lstrip()
        rest = self._section_rest(calls)
        section = f"{self._markup(opening)} {rest}"
        if self._rules.requires_call:
            return section
        if schema is not None and calls.envelope and not opening:
            # llguidance's lexer cannot follow two JSON grammars from one brace.
            either = [*self._envelopes(calls.envelope), {"$id": "urn:content", **schema}]
            return self._json({"anyOf": either})
        if self._rules.constrains_content:
            return self._choice([section, self._content()])
        avoided = [self._syntax.reasoning.opening.strip()] if may_reason else []
        if not calls.trigger:
            return self._choice([section, self._terminal(rf"/\s*[^\s{{\[](?s:.*)/ & {self._without(avoided)}")])
        after_trigger = self._markup(opening.removeprefix(calls.trigger))
        with_calls = f"{self._text_through(calls.trigger, avoided)} {after_trigger} {rest}"
        return self._choice([with_calls, self._terminal(self._without([calls.trigger, *avoided]))])

    def _messages(self, channels: ChannelSyntax) -> str:
        next_message = self._markup(channels.message_end + channels.role)
        is_free = not self._rules.constrains_content
        content = self._terminal(self._without([channels.message_end])) if is_free else self._content()
        if self._start.in_content and not self._rules.requires_call:
            return content
        answers = [] if self._rules.requires_call else [f"{self._markup(channels.content_header)} {content}"]
        if self._calls:
            call = self._choice([self._call_message(self._calls, name) for name in self._tools])
            calls = f"{call} ({next_message} {call})*" if self._is_parallel else call
            answers.append(calls)
            if is_free and not self._rules.requires_call:
                preamble = f"{self._markup(channels.content_header)} {self._text_through(channels.message_end)}"
                answers.append(f"{preamble} {self._markup(channels.role)} {calls}")
        answer = self._choice(answers)
        reasoning = f"{self._reasoning_through(channels.message_end)} {self._markup(channels.role)}"
        if self._start.in_reasoning or self._start.in_content:
            return f"{reasoning} {answer}"
        return f"({self._markup(channels.reasoning_header)} {reasoning})? {answer}"

    def _call_message(self, calls: CallSyntax, name: str) -> str:
        assert calls.header
        before_name, after_name = calls.header
        headers = [before_name + name + after_name]
        channel, space, rest = after_name.partition(" ")
        if space and before_name.startswith(" "):  # Models also name the recipient after the channel.
            headers.append(f"{channel}{before_name}{name} {rest}")
        header = self._choice([self._markup(each) for each in headers])
        return f"{header} {self._markup(calls.opening)} {self._call(calls, [name])} {self._markup(calls.closing)}"

    def _section_rest(self, calls: CallSyntax) -> str:
        """All that follows the first call's opening."""
        call = self._call(calls, list(self._tools))
        between = calls.closing + calls.separator + calls.opening
        more = f"({self._markup(between)} {call})*" if self._is_parallel else ""
        return f"{call} {more} {self._markup((calls.closing + calls.section_closing).rstrip())}"

    def _call(self, calls: CallSyntax, names: list[str]) -> str:
        if calls.envelope:
            envelopes = self._envelopes(calls.envelope, names)
            return self._json({"anyOf": envelopes}, calls.envelope.is_compact)
        options = []
        for name in names:
            if not TOOL_NAME.fullmatch(name):
                raise UserError(f"This model cannot call {name[:80]!r}. Use letters, digits, _, . and - in its name.")
            parameters = self._tools[name]
            if calls.pairs:
                arguments = self._pairs(calls.pairs, name, parameters)
            else:
                arguments = self._json(_ANY_OBJECT | (parameters or {}))
            options.append(f"{self._markup(name + calls.after_name if calls.repeats_name else '')} {arguments}")
        return self._choice(options)

    def _envelopes(self, envelope: JsonEnvelope, names: list[str] | None = None) -> list[dict[str, Any]]:
        schemas: list[dict[str, Any]] = []
        for name in names or self._tools:
            # With an id, its references stay relative to itself.
            arguments = {"$id": f"urn:tool:{len(schemas)}", **_ANY_OBJECT, **(self._tools[name] or {})}
            properties = {envelope.name_key: {"const": name}, envelope.arguments_key: arguments}
            schemas.append(
                {**_ANY_OBJECT, "properties": properties, "required": [*properties], "additionalProperties": False}
            )
        return schemas

    def _pairs(self, pairs: PairSyntax, name: str, parameters: dict[str, Any] | None) -> str:
        separator = self._markup(pairs.separator)
        if parameters is None:
            return self._free_pairs(pairs)
        schema = values.object_schema(parameters)
        properties = schema.get("properties", {})
        required = schema.get("required", [])
        if not (isinstance(properties, dict) and isinstance(required, list) and all(type(k) is str for k in required)):
            raise UserError(f"The tool {name[:80]} needs an object in `properties`, and names in `required`.")
        if unsupported := sorted(_OBJECT_RULES & schema.keys()):
            raise UserError(
                f"This model writes arguments one by one, so `{unsupported[0]}` cannot be enforced at the top of the "
                f"schema of {name[:80]}. Move it into a property."
            )
        if values.is_free(parameters):
            return self._free_pairs(pairs)
        # What may follow, if no argument has been written yet, and if one has.
        as_first = as_later = '""'
        required_keys = set(required)
        for key in reversed(dict.fromkeys([*properties, *required])):
            value = self._value(pairs, values.property_schema(parameters, key), parameters)
            member = self._rule(f"{self._markup(pairs.key_opening + key)} {value} {as_later}")
            as_first = self._choice([member] if key in required_keys else [member, as_first])
            later = f"{separator} {member}"
            as_later = self._choice([later] if key in required_keys else [later, as_later])
        return as_first

    def _free_pairs(self, pairs: PairSyntax) -> str:
        options = [self._string(pairs, (0, None))]
        if pairs.quote or pairs.before_string != pairs.before_value:
            options.append(self._json_value(pairs, {}))
        key = self._terminal(r"/[\w.-]{1,64}/")
        member = self._rule(f"{self._markup(pairs.key_opening)} {key} {self._choice(options)}")
        return f"({member} ({self._markup(pairs.separator)} {member})*)?"

    def _value(self, pairs: PairSyntax, schema: Any, parameters: dict[str, Any]) -> str:
        """From the end of the key to the end of the pair. What is not a plain string is JSON, as `calls.py` expects."""
        forms = values.string_forms(schema, parameters)
        if forms is not None:
            return self._choice([self._string(pairs, form) for form in forms])
        if isinstance(schema, dict) and schema.get("type") == "boolean" and not {"enum", "const"} & schema.keys():
            return self._words(pairs, ["true", "false", "True", "False"])
        if '"$ref"' in json.dumps(schema):
            # The value's schema becomes the root, so the tool's moves below it, and references follow.
            root = {key: value for key, value in parameters.items() if key != "$id"}
            text = json.dumps({"$defs": {"tool": root}, "allOf": [schema]})
            schema = json.loads(re.sub(r'"\$ref": "#(?=[/"])', '"$ref": "#/$defs/tool', text))
        return self._json_value(pairs, schema if isinstance(schema, dict) else {"allOf": [schema]})

    def _json_value(self, pairs: PairSyntax, schema: dict[str, Any]) -> str:
        return f"{self._markup(pairs.before_value)} {self._json(schema)} {self._markup(pairs.value_closing)}"

    def _words(self, pairs: PairSyntax, words: list[str]) -> str:
        choice = self._choice([self._markup(word + pairs.value_closing) for word in words])
        return f"{self._markup(pairs.before_value)} {choice}"

    def _string(self, pairs: PairSyntax, form: values.StringForm) -> str:
        if form is None:
            return self._words(pairs, ["null", "None"])
        before = self._markup(pairs.before_string)
        after = self._markup(pairs.value_closing)
        if len(pairs.quote) == 1:
            # The template's quote cannot be told from the text's, so strings that need escapes are JSON's.
            if isinstance(form, str):
                spelling = repr(form) if pairs.quote == "'" else json.dumps(form, ensure_ascii=False)
                return f"{before} {self._markup(spelling)} {after}"
            character = rf"[^\\{pairs.quote}]|\\[\\nt'\"]"
            quote = json.dumps(pairs.quote)
            return f"{before} {self._terminal(f'{quote} /({character}){_repeats(form)}/ {quote}')} {after}"
        before += f" {self._markup(pairs.quote)}"
        closing = pairs.quote + pairs.value_closing
        if isinstance(form, str):
            return f"{before} {self._markup(form + closing)}"
        return f"{before} {self._text_through(closing, bounds=form)}"

    def _reasoning_through(self, closing: str) -> str:
        ids = [id for id in self._tokens.in_reasoning if id != self._tokens.ids.get(closing)]
        drafts = f"({self._terminal(self._without([closing]))} {_token_set(ids)})*" if ids else ""
        return self._rule(f"{drafts} {self._text_through(closing)}")

    def _text_through(
        self, markup: str, avoided: list[str] | None = None, bounds: tuple[int, int | None] = (0, None)
    ) -> str:
        """Free text and then `markup`. They are one terminal as far as possible, since llguidance's lexer is greedy."""
        text = self._without([first_marker(markup), *(avoided or [])])
        if bounds != (0, None):
            text = f"/(?s:.{_repeats(bounds)})/ & {text}"
        leading = self._token_pattern.split(markup, maxsplit=1)[0]
        terminal = self._terminal(f"({text}) {_quoted(leading)}")
        return f"{terminal} {self._markup(markup.removeprefix(leading))}"

    @staticmethod
    def _without(markers: list[str]) -> str:
        return " & ".join([_ANY, *(f"~({_ANY} {_quoted(marker)} {_ANY})" for marker in markers)])

    def _markup(self, markup: str) -> str:
        pieces = self._token_pattern.split(markup)
        return " ".join(_token_set([self._tokens.ids[p]]) if n % 2 else _quoted(p) for n, p in enumerate(pieces) if p)

    def _json(self, schema: Any, is_compact: bool = False) -> str:
        space = "" if is_compact else " "
        spacing = {"whitespace_flexible": False, "item_separator": f",{space}", "key_separator": f":{space}"}
        return self._rule("%json " + json.dumps({**schema, "x-guidance": spacing}, ensure_ascii=False))

    def _choice(self, options: list[str]) -> str:
        return self._rule(" | ".join(options))

    def _rule(self, body: str) -> str:
        return self._define(body, "rule")

    def _terminal(self, body: str) -> str:
        return self._define(body, "TEXT")

    def _define(self, body: str, prefix: str) -> str:
        if body not in self._definitions:
            self._definitions[body] = f"{prefix}_{len(self._definitions)}"
            self._num_chars += len(body)
            if self._num_chars > MAX_GRAMMAR_CHARS:
                raise UserError(f"The schemas need a grammar of over {MAX_GRAMMAR_CHARS:,} characters. Simplify them.")
        return self._definitions[body]


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def _token_set(ids: list[int]) -> str:
    return f"<[{','.join(map(str, ids))}]>"


def _repeats(bounds: tuple[int, int | None]) -> str:
    shortest, longest = bounds
    return f"{{{shortest or 0},{'' if longest is None else longest}}}"
