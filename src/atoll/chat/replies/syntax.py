"""The markup with which a model writes reasoning and tool calls. `probing.py` derives it from a chat template."""

import re
from dataclasses import dataclass

_TAG = r"<[^<>\n]+>|\[/?[A-Z_]+\]"
_ATOM = re.compile(rf"{_TAG}|\w+|.", re.DOTALL)


def atoms(markup: str) -> list[str]:
    """Tags, words and single characters. Markup is compared and cut only between these."""
    return _ATOM.findall(markup)


def tags(markup: str) -> list[str]:
    return re.findall(_TAG, markup)


def first_marker(markup: str) -> str:
    """The tag that `markup` starts with, or else its text up to the first white space."""
    found = re.match(rf"\s*({_TAG}|\S*)", markup)
    return found[1] if found else ""


@dataclass(frozen=True)
class ReasoningSyntax:
    opening: str = "<think>"
    closing: str = "</think>"
    after: str = ""
    """What stands between `closing` and the content."""
    is_known: bool = False
    """Whether the template or the vocabulary has these markers. If not, they count only at the start of a reply."""


@dataclass(frozen=True)
class ChannelSyntax:
    """A reply that is a series of messages, each with a header that says what it holds, as gpt-oss writes them."""

    message_end: str
    role: str
    """What starts each later message. The prompt has it for the first."""
    reasoning_header: str
    content_header: str


@dataclass(frozen=True)
class JsonEnvelope:
    """A call that is one JSON object with the name and the arguments."""

    name_key: str
    arguments_key: str
    is_compact: bool


@dataclass(frozen=True)
class PairSyntax:
    """Arguments that are written one by one, as `<parameter=city>Oslo</parameter>` or `city='Oslo'`."""

    key_opening: str
    before_value: str
    before_string: str
    """It differs from `before_value` if the markup says which values are strings."""
    value_closing: str
    separator: str
    quote: str
    """Around a string. Without one, only the tool's schema tells the text 7 from the number."""
    has_escapes: bool
    wrapper: tuple[str, str] | None
    """Around an unquoted string that holds markup, such as XML's CDATA."""


@dataclass(frozen=True)
class CallSyntax:
    """Calls are `section_opening`, then `opening CALL closing` with `separator` between them, then `section_closing`.

    CALL is an `envelope`, or else the name, `after_name` and the arguments: `pairs`, or else a JSON object.
    """

    section_opening: str = ""
    opening: str = ""
    after_name: str = ""
    closing: str = ""
    separator: str = ""
    section_closing: str = ""
    envelope: JsonEnvelope | None = None
    pairs: PairSyntax | None = None
    header: tuple[str, str] | None = None
    """With channels, what the header of a call's message has before and after the name."""
    repeats_name: bool = True
    """False if only the header has the name."""
    is_parallel: bool = False

    @property
    def trigger(self) -> str:
        """The marker at which content ends and calls begin. Empty if a call is bare JSON."""
        marker = first_marker(self.section_opening + self.opening)
        return "" if self.envelope and marker == "[" else marker


@dataclass(frozen=True)
class ReplySyntax:
    role: str
    """The end of the header of the assistant's turn."""
    reasoning: ReasoningSyntax
    channels: ChannelSyntax | None = None

    @property
    def header_ends(self) -> tuple[str, ...]:
        """With channels, the tags that end the headers of reasoning and content."""
        assert self.channels
        return tags(self.channels.reasoning_header)[-1], tags(self.channels.content_header)[-1]


@dataclass(frozen=True)
class ReplyStart:
    """What the prompt has already written of the reply."""

    in_reasoning: bool = False
    in_content: bool = False

    @classmethod
    def after(cls, prompt: str, syntax: ReplySyntax) -> "ReplyStart":
        turn = prompt.rpartition(syntax.role)[2].strip() if syntax.role and syntax.role in prompt else ""
        if syntax.channels:
            in_reasoning = turn.startswith(syntax.channels.reasoning_header.strip())
            return cls(in_reasoning, not in_reasoning and any(end in turn for end in syntax.header_ends))
        opening = syntax.reasoning.opening.strip()
        is_closed = syntax.reasoning.closing in turn
        if prompt.rstrip().endswith(opening) or (turn.startswith(opening) and not is_closed):
            return cls(in_reasoning=True)
        return cls(in_content=is_closed)
