"""A position in a text that arrives in pieces.

Parsers are generators that yield when they need more text. No method's result depends on how the text was split, and
none looks far ahead, so a parser gives one result for every split, in linear time.
"""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

T = TypeVar("T")
Parsing = Generator[None, None, T]
Sink = Callable[[str], object]

_MAX_EXTRA_SPACE = 64
_SPACE = re.compile(r"\s*")


class MalformedCall(Exception):
    """The text is not what the syntax asks for."""


def squeeze(text: str) -> str:
    return "".join(text.split())


@lru_cache(maxsize=256)
def _compile(markers: tuple[str, ...]) -> tuple[re.Pattern[str], set[str], int]:
    """A pattern that finds the markers, their proper prefixes, and the length of the longest prefix."""
    longest_first = sorted(filter(None, markers), key=len, reverse=True)
    prefixes = {marker[:size] for marker in markers for size in range(1, len(marker))}
    pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
    return pattern, prefixes, max(map(len, prefixes), default=0)


class TextCursor:
    def __init__(self, text: str = "", is_finished: bool = False) -> None:
        self.is_finished = is_finished
        self._text = text
        self._position = 0
        self._recorded: list[str] | None = None

    def feed(self, text: str) -> None:
        self._text = self._text[self._position :] + text
        self._position = 0

    def start_recording(self) -> None:
        self._recorded = []

    def stop_recording(self) -> str:
        """All that was consumed since the last `start_recording`."""
        recorded = "".join(self._recorded or [])
        self._recorded = None
        return recorded

    def advance(self, size: int) -> str:
        consumed = self._text[self._position : self._position + size]
        self._position += len(consumed)
        if self._recorded is not None:
            self._recorded.append(consumed)
        return consumed

    def peek(self, size: int = 1, offset: int = 0) -> Parsing[str]:
        """The result is shorter than `size` only at the end of the text."""
        while len(self._text) < self._position + offset + size and not self.is_finished:
            yield
        start = self._position + offset
        return self._text[start : start + size]

    def starts_with(self, text: str) -> Parsing[bool]:
        for offset, character in enumerate(text):
            if (yield from self.peek(1, offset)) != character:
                return False
        return True

    def measure(self, markup: str) -> Parsing[int | None]:
        """The length of `markup` if it comes next, with any white space in it or before it. It consumes nothing."""
        offset = 0
        for wanted in squeeze(markup):
            character = yield from self.peek(1, offset)
            while character.isspace() and offset < len(markup) + _MAX_EXTRA_SPACE:
                offset += 1
                character = yield from self.peek(1, offset)
            if character != wanted:
                return None
            offset += 1
        return offset

    def sees(self, *markups: str) -> Parsing[bool]:
        for markup in markups:
            if (yield from self.measure(markup)) is not None:
                return True
        return False

    def accept(self, markup: str) -> Parsing[bool]:
        size = yield from self.measure(markup)
        self.advance(size or 0)
        return size is not None

    def expect(self, markup: str) -> Parsing[None]:
        if not (yield from self.accept(markup)):
            raise MalformedCall

    def until(self, markers: tuple[str, ...], sink: Sink) -> Parsing[str | None]:
        """Consume text into `sink` up to the first marker, which is returned unconsumed. None at the end."""
        pattern, prefixes, longest = _compile(markers)
        while True:
            settled = len(self._text)
            if not self.is_finished:
                starts = range(max(self._position, settled - longest), settled)
                settled = next((start for start in starts if self._text[start:] in prefixes), settled)
            found = pattern.search(self._text, self._position)
            if found and found.start() < settled:
                sink(self.advance(found.start() - self._position))
                return found[0]
            sink(self.advance(settled - self._position))
            if self.is_finished:
                return None
            yield

    def text_before(self, *markers: str) -> Parsing[str]:
        parts: list[str] = []
        if (yield from self.until(markers, parts.append)) is None:
            raise MalformedCall
        return "".join(parts)

    def take_while(self, characters: re.Pattern[str]) -> Parsing[str]:
        """`characters` is a class of characters with a star."""
        parts = []
        while True:
            found = characters.match(self._text, self._position)
            parts.append(self.advance(len(found[0]) if found else 0))
            if self._position < len(self._text) or self.is_finished:
                return "".join(parts)
            yield

    def skip_space(self) -> Parsing[None]:
        yield from self.take_while(_SPACE)
