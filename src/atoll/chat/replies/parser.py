"""Splits a reply into reasoning, content and tool calls, by a syntax that was derived from the chat template."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence

from atoll.chat.replies.calls import TOOL_NAME, CallParser, ToolSchemas
from atoll.chat.replies.cursor import Parsing, TextCursor, squeeze
from atoll.chat.replies.reply import Reply, ReplyBuilder
from atoll.chat.replies.syntax import CallSyntax, ChannelSyntax, ReplyStart, ReplySyntax, tags

_MAX_HEADER_CHARS = 256


class ReplyParser(ABC):
    """Parses one reply. The text excludes the stop token, and `reply` does not depend on how it is split."""

    def __init__(self, max_calls: int | None) -> None:
        self._builder = ReplyBuilder(max_calls)

    @abstractmethod
    def feed(self, text: str, finish: str | None = None) -> Reply:
        """Return what `text` adds to the reply. `finish` is the finish reason, with the last piece."""

    @property
    def reply(self) -> Reply:
        return self._builder.whole()

    def parse(self, text: str, finish: str = "stop") -> Reply:
        self.feed(text, finish)
        return self.reply


class SyntaxParser(ReplyParser):
    def __init__(
        self,
        syntax: ReplySyntax,
        start: ReplyStart,
        call_syntaxes: Sequence[CallSyntax] = (),
        tools: ToolSchemas | None = None,
        max_calls: int | None = None,
        *,
        enforced: Collection[str] | None = None,
        constrains_content: bool = False,
    ) -> None:
        super().__init__(max_calls)
        self._syntax = syntax
        self._tools = tools or {}
        self._constrains_content = constrains_content
        self._cursor = TextCursor()
        self._calls = [CallParser(calls, self._tools, self._cursor, self._builder, enforced) for calls in call_syntaxes]
        self._is_plain = False
        """No markup can follow, so white space need not wait."""
        self._parsing = self._messages(syntax.channels, start) if syntax.channels else self._inline(start)

    def feed(self, text: str, finish: str | None = None) -> Reply:
        self._cursor.feed(text)
        self._cursor.is_finished = bool(finish)
        next(self._parsing, None)
        if finish or self._is_plain:
            self._builder.content.flush()
        return self._builder.take_delta()

    def _inline(self, start: ReplyStart) -> Parsing[None]:
        cursor = self._cursor
        reasoning = self._syntax.reasoning
        opening = reasoning.opening.strip()
        if start.in_reasoning or (yield from cursor.accept(opening)):
            yield from self._inline_reasoning()
        elif reasoning.is_known and (yield from cursor.accept(reasoning.closing)):
            self._builder.content.mark()
        yield from cursor.accept(reasoning.after)

        triggers = {calls.syntax.trigger: calls for calls in reversed(self._calls)}
        for trigger, calls in triggers.items():
            if (yield from (cursor.sees(trigger) if trigger else cursor.sees("{", "[{"))):
                yield from calls.section()
                break
        markers = (*filter(None, triggers), *([opening] if reasoning.is_known else []))
        if self._constrains_content:
            markers = ()  # A string in the JSON may spell one.
        self._is_plain = not markers
        while found := (yield from cursor.until(markers, self._builder.content.add)):
            if found in triggers:
                yield from triggers[found].section()
            else:
                cursor.advance(len(found))
                yield from self._inline_reasoning()

    def _inline_reasoning(self) -> Parsing[None]:
        closing = self._syntax.reasoning.closing
        self._builder.content.mark()
        self._builder.reasoning.mark("\n")
        yield from self._cursor.until((closing,), self._builder.reasoning.add)
        self._cursor.advance(len(closing))

    def _messages(self, channels: ChannelSyntax, start: ReplyStart) -> Parsing[None]:
        cursor = self._cursor
        builder = self._builder
        is_reasoning = start.in_reasoning
        has_header = start.in_reasoning or start.in_content
        while True:
            if not has_header:
                header = yield from self._header(channels)
                is_reasoning = squeeze(header) == squeeze(channels.reasoning_header)
                if not is_reasoning and squeeze(header) != squeeze(channels.content_header):
                    yield from self._addressed_call(header)
            field = builder.reasoning if is_reasoning else builder.content
            if not (yield from cursor.until((channels.message_end,), field.add)):
                return
            if field.parts:
                field.mark("\n")
            cursor.advance(len(channels.message_end))
            yield from cursor.accept(channels.role)
            has_header = False

    def _header(self, channels: ChannelSyntax) -> Parsing[str]:
        """Empty if the model wrote none, and then its text is content."""
        call_headers = [calls.syntax.header[1] for calls in self._calls if calls.syntax.header]
        ends = {*self._syntax.header_ends, *(tags(header)[-1] for header in call_headers)}
        header = ""
        while len(header) < _MAX_HEADER_CHARS and (yield from self._cursor.peek()):
            for end in ends:
                if (yield from self._cursor.starts_with(end)):
                    return header + self._cursor.advance(len(end))
            header += self._cursor.advance(1)
        known = squeeze(channels.role), squeeze(channels.reasoning_header), squeeze(channels.content_header)
        is_cut_off = any(each.startswith(squeeze(header)) for each in known)
        if not is_cut_off:
            self._builder.content.add(header)
        return ""

    def _addressed_call(self, header: str) -> Parsing[None]:
        """Models order a header's fields freely, and add to them, so only the recipient is looked for."""
        for calls in self._calls:
            before_name = calls.syntax.header[0].strip() if calls.syntax.header else ""
            name = TOOL_NAME.match(header.partition(before_name)[2] if before_name else header.lstrip())
            if name and name[0] in self._tools:
                yield from calls.section(name[0])
                return
