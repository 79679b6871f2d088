"""The Go template that writes what `TemplateProbe` has found."""

import re
from collections.abc import Sequence
from itertools import product, takewhile

from atoll.exporting.ollama.go_syntax import Code, action, block, branches, literal, loop, quoted, when
from atoll.exporting.ollama.probing import REASONING, SYSTEM, TOOLS, Kind, Situation, TemplateProbe

_PREDECESSORS: dict[Kind, tuple[Kind, ...]] = {
    "system": ("assistant", "user", "tool"),
    "user": ("assistant", "", "system", "tool", "call"),
    "assistant": ("user", "", "system", "tool"),
    "call": ("user", "assistant", "call", "tool"),
    "tool": ("call", "tool"),
    "": ("user", "system", "tool"),
}
"""What each kind of segment may follow. The first is the usual one, and stands for any that the template refuses."""
_CONDITIONS = ("$hasSystem", "$.Tools", "ge $i $lastUser", "$message.Thinking", "$noThinking")
"""One for each field of `Situation`."""
_WHITE_SPACE = "32 9 10 11 12 13"
_Table = dict[tuple[bool, ...], str | None]


class TemplateWriter:
    def __init__(self, probe: TemplateProbe, with_tools: bool) -> None:
        self._probe = probe
        self._tools = probe.tools if with_tools else None

    def source(self) -> str:
        code = self._tags_for_ollama() + self._tool_list() + self._variables()
        code += loop("$i, $message := $.Messages", self._turn())
        # Ollama continues a last turn of the assistant.
        code += when('not (eq $previous "assistant" "call")', self._before(""))
        return "\n".join(code)

    def _tags_for_ollama(self) -> Code:
        """Ollama finds them as plain text around `.Thinking` and after `.ToolCalls`, in a loop over `.Messages`."""
        code: Code = ()
        if self._probe.reasoning_tags:
            opening, closing = self._probe.reasoning_tags
            code += when(".Thinking", (opening, *action(".Thinking"), closing))
        if self._tools and self._probe.call_tag:
            # A tag that plain text cannot hold is cut short. Ollama takes it as the start of a call all the same.
            # Its parser would drop what is not printable, and could so join quotation marks that end the template.
            printable = takewhile(lambda character: character.isprintable() or character == "\n", self._probe.call_tag)
            tag = "".join(printable).partition('"""')[0]
            code += when(".ToolCalls", (tag,))
        if not code:
            return ()
        comment = action("/* Ollama reads from this block how the model marks reasoning and tool calls. */")
        return comment + when("false", loop(".Messages", code))

    def _variables(self) -> Code:
        code = action('$previous := ""') + action("$lastUser := 0")
        code += action("$hasSystem := false") + action('$system := ""')
        code += action("$noThinking := and $.IsThinkSet (not $.Think)")
        # Ollama passes the Modelfile's SYSTEM as a turn, and with tools a chat template may have another default.
        default = self._probe.default_system
        is_given = f"not (eq $message.Content {quoted(default)})" if default else "true"
        system = action(f"$hasSystem = {is_given}") + action("$system = $message.Content")
        system += self._trim("$system", "system")
        cases = [
            ('eq $message.Role "user"', action("$lastUser = $i")),
            ('and (eq $message.Role "system") (not $i)', system),
        ]
        return code + loop("$i, $message := $.Messages", branches(cases))

    def _turn(self) -> Code:
        cases = [('eq $message.Role "system"', when("$i", self._text("system")))]
        assistant = self._text("assistant")
        if self._tools:
            call = action("$call.Function.Name") + literal(self._tools.before_arguments)
            call += self._tools.arguments.arguments("$call.Function.Arguments")
            assistant = when("or $message.Content (not $message.ToolCalls)", assistant)
            assistant += loop("$j, $call := $message.ToolCalls", self._segment("call", call))
            cases.append(('eq $message.Role "tool"', self._text("tool")))
        cases.append(('eq $message.Role "assistant"', assistant))
        return action("$text := $message.Content") + branches(cases, self._text("user"))

    def _text(self, kind: Kind) -> Code:
        # The quotation marks of a JSON string are part of the text around the segment.
        text = "slice (json $text) 1 (len (slice (json $text) 1))" if self._probe.escapes_as_json(kind) else "$text"
        return self._segment(kind, self._trim("$text", kind) + action(text))

    def _segment(self, kind: Kind, body: Code) -> Code:
        return self._before(kind) + body + action(f"$previous = {quoted(kind)}")

    def _trim(self, variable: str, kind: Kind) -> Code:
        """Ollama's templates have no function for it, and no arithmetic."""
        trims_start, trims_end = self._probe.trimmed_sides(kind)
        code: Code = ()
        if trims_start:
            is_space = f"eq (index {variable} 0) {_WHITE_SPACE}"
            code += loop(f"len {variable}", when(is_space, action(f"{variable} = slice {variable} 1"), action("break")))
        if trims_end:
            is_space = f"eq (index {variable} $last) {_WHITE_SPACE}"
            step = when(is_space, action(f"{variable} = slice {variable} 0 $last"), action("break"))
            code += loop(f"len {variable}", action(f"$last := len (slice {variable} 1)") + step)
        return code

    def _before(self, kind: Kind) -> Code:
        """The text between the previous segment and one of this kind."""
        predecessors = [each for each in _PREDECESSORS[kind] if self._tools or each not in ("call", "tool")]
        usual, *others = [self._choice(self._table(previous, kind), _CONDITIONS) for previous in predecessors]
        cases = []
        for previous, code in zip(predecessors[1:], others, strict=True):
            if code is None and not previous and kind != "user":
                # The template wants the user to begin. An empty turn keeps the system prompt and the tools.
                code = (self._choice(self._table("", "user"), _CONDITIONS) or ()) + (usual or ())
            if code is not None and code != usual:
                cases.append((f"eq $previous {quoted(previous)}", code))
        return branches(cases, usual or ())

    def _table(self, previous: Kind, kind: Kind) -> _Table:
        """The text in each situation. Those that cannot occur here are None."""
        table: _Table = {}
        for values in product((False, True), repeat=len(_CONDITIONS)):
            situation = Situation(*values)
            is_possible = (
                (self._tools or not situation.has_tools)
                and (situation.has_tools or {previous, kind}.isdisjoint({"call", "tool"}))
                and (situation.is_current or kind)
                and (not situation.has_reasoning or (kind in ("assistant", "call") and self._probe.reasoning_tags))
            )
            table[values] = self._probe.between(previous, kind, situation) if is_possible else None
        return table

    def _choice(self, table: _Table, conditions: Sequence[str]) -> Code | None:
        """Code that tests only the conditions that matter. None if the table has no text."""
        if not conditions:
            return None if table[()] is None else self._filled(table[()] or "")
        unless, given = ({key[1:]: text for key, text in table.items() if key[0] == value} for value in (False, True))
        if all(None in (unless[key], given[key]) or unless[key] == given[key] for key in given):
            merged = {key: given[key] if text is None else text for key, text in unless.items()}
            return self._choice(merged, conditions[1:])
        return when(conditions[0], *(self._choice(half, conditions[1:]) or () for half in (given, unless)))

    def _filled(self, text: str) -> Code:
        values = {
            SYSTEM: action("$system"),
            REASONING: action("$message.Thinking"),
            TOOLS: action('template "tools" $'),
        }
        pieces = re.split(f"({'|'.join(values)})", text)
        return tuple(line for piece in pieces for line in values.get(piece, literal(piece)))

    def _tool_list(self) -> Code:
        if not self._tools:
            return ()
        style = self._tools.definitions
        definition = style.function("$tool.Function") if self._tools.lists_functions else style.tool("$tool")
        listing = loop("$k, $tool := $.Tools", when("$k", literal(self._tools.separator)) + definition)
        return block('define "tools"', listing)
