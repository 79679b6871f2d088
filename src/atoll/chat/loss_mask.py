"""The loss mask of a conversation: what the model would write after each prompt, through its stop token.

The conversation is rendered a second time, with a numbered marker at the end of each text. That shows where every turn
lies, whatever the turns quote and however the template reorders them, and which texts the template drops.
"""

import re
from bisect import bisect_left
from typing import NamedTuple

from atoll.chat.answer_layout import ANSWER, MARK, QUESTION, shared_header, shared_start
from atoll.chat.messages import Chat, Message
from atoll.chat.template import ChatTemplate
from atoll.core.records import BadRecord, ReadNotes

Span = tuple[int, int]

# Noncharacters, which a template that prints a dict or JSON in ASCII spells out.
_MARKER = re.compile(r"(?:\ufdd1|\\ufdd1)(\d{1,9})\.(\d{1,9})(?:\ufdd2|\\ufdd2)")
# Templates look for a closing tag or a command such as /no_think at the end of a text, so the marker goes before it.
_LAST_TAG = re.compile(r"\s*(?:</\w+>|/\w+)\Z")
_THINK_TAGS = ("<think>\n", "\n</think>\n\n")
_CONTENT = 0


class _Marker(NamedTuple):
    position: int
    turn: int
    part: int
    """`_CONTENT`, or the number of a call, from 1."""


def render_with_answers(
    template: ChatTemplate, chat: Chat, notes: ReadNotes, allow_dropped_text: bool = False
) -> tuple[str, list[Span]]:
    """The text to tokenize, and the spans of it that are trained on.

    By default, a conversation is refused if the template drops a turn, a call or the words beside one.
    """
    if chat.messages and chat.messages[0].get("preformatted"):
        notes.count("Samples that are already in the chat template's markup, and are not wrapped in it again")
        return _render_preformatted(template, chat)
    chat = template.adapt(chat, notes)
    answers = [number for number, turn in enumerate(chat.messages) if turn["role"] == "assistant"]
    if not answers:
        return "", []
    if any(turn["role"] == "user" and not turn["content"].strip() for turn in chat.messages):
        notes.count("Samples with an empty prompt")
    if template.end_id is None:
        notes.count("The chat template has no end-of-turn token, so the model cannot learn to stop. Samples affected")
    rendered = _RenderedChat(template, chat)
    dropped = rendered.dropped_text()
    if dropped:
        if not allow_dropped_text:
            raise BadRecord(
                f"the model's chat template drops {dropped}. Give another --chat-template, "
                "or --allow-dropped-text to train without it."
            )
        notes.count("Samples of which the chat template drops some text")

    trained: list[Span] = []
    for number in answers:
        turn = chat.messages[number]
        if turn.get("weight") == 0:
            continue
        if not (turn["content"].strip() or turn.get("tool_calls") or turn.get("reasoning_content")):
            notes.count("Empty responses, which are not trained on")
            continue
        spans = rendered.answer_spans(number, notes)
        if trained and spans[0][0] < trained[-1][1]:
            raise _answer_not_found(number)
        trained += spans
    return rendered.text, trained


def _render_preformatted(template: ChatTemplate, chat: Chat) -> tuple[str, list[Span]]:
    prompt = template.prompt(chat)
    answers = [turn["content"] for turn in chat.messages[1:] if turn.get("weight") != 0 and turn["content"].strip()]
    if not answers:
        return "", []
    stop = template.layout().stop
    is_closed = stop and stop in answers[0]
    text = prompt + answers[0] + ("" if is_closed else template.closing)
    return text, [(len(prompt), text.rindex(stop) + len(stop) if stop else len(text))]


def _answer_not_found(number: int) -> BadRecord:
    return BadRecord(f"the model's chat template rewrites turn {number + 1} so that its response cannot be found.")


def _marker(turn: int, part: int) -> str:
    return f"\ufdd1{turn}.{part}\ufdd2"


class _RenderedChat:
    """A conversation's text, and where each of its turns lies in it.

    `answer_spans` may add to `text` what the template leaves out of the last answer.
    """

    def __init__(self, template: ChatTemplate, chat: Chat) -> None:
        self._template = template
        self._chat = chat
        self._layout = template.layout(chat.template_kwargs)
        self.text = template.render(chat.messages, chat.tools, chat.template_kwargs)
        # Templates read switches from the system turn, and a marker can upset that.
        if not (self._locate_turns(unmarked_role=None) or self._locate_turns(unmarked_role="system")):
            raise BadRecord("the model's chat template rewrites the turns so that the responses cannot be found.")

    def dropped_text(self) -> str | None:
        """Names the first text that is not in the rendering."""
        found = {(marker.turn, marker.part) for marker in self._markers}
        for number, part in self._tails:
            turn = self._chat.messages[number]
            if (number, part) in found:
                continue
            if part == _CONTENT and "tool_calls" in turn:
                return f"the words beside the call in turn {number + 1}"
            if part == _CONTENT:
                return f"turn {number + 1}, the {turn['role']}'s"
            if part > 1 or turn["content"].strip():  # A lone call may be written without its name.
                return f"call {part} in turn {number + 1}"
        return None

    def answer_spans(self, number: int, notes: ReadNotes) -> list[Span]:
        """One span, or two if the template writes an answer's words after the results of its calls."""
        turn = self._chat.messages[number]
        layout = self._layout
        first = self._first_marker[number]
        anchor = next((self._markers[i] for i in range(first - 1, -1, -1) if self._markers[i].turn < number), None)
        start = self._answer_start(number, anchor)
        following = first
        while following < len(self._markers) and self._markers[following].turn == number:
            following += 1
        limit = self._markers[following].position if following < len(self._markers) else len(self.text)
        written = self._markers[following - 1].position if following > first else start
        end = self._answer_end(number, start, written, limit, anchor)

        if number == len(self._chat.messages) - 1:
            start, end = self._complete_last_answer(number, start, end)
        reasoning, words = self._split_reasoning(turn)
        if reasoning not in self.text[start:end]:
            notes.count("Responses whose reasoning the chat template drops, so that it is not trained")
        if self.text.startswith(layout.prefill, start, end):
            start += len(layout.prefill)
            if layout.prefill_opens_reasoning and layout.prefill[-1].isspace():
                start = end - len(self.text[start:end].lstrip())  # One token holds both line breaks.
        elif layout.prefill_opens_reasoning and number == len(self._chat.messages) - 1 and not reasoning:
            notes.count("Responses with no reasoning, though the chat template's generation prompt begins some")

        words_end = self._content_ends.get(number, 0)
        if words_end <= limit:
            return [(start, end)]
        words_start = self.text.rfind(words, limit, words_end)
        if words_start < 0:
            raise _answer_not_found(number)
        after = bisect_left(self._markers, words_end + 1, key=lambda marker: marker.position)
        limit = self._markers[after].position if after < len(self._markers) else len(self.text)
        return [(start, end), (words_start, self._first_token_end([layout.stop], words_end, limit) or words_end)]

    def _locate_turns(self, unmarked_role: str | None) -> bool:
        """Render with markers. The result is false if they change anything else."""
        self._tails: dict[tuple[int, int], str] = {}
        self._marked = [
            turn if turn["role"] == unmarked_role else self._mark(number, turn)
            for number, turn in enumerate(self._chat.messages)
        ]
        try:
            pieces = _MARKER.split(self._template.render(self._marked, self._chat.tools, self._chat.template_kwargs))
        except BadRecord:
            return False
        if "".join(pieces[::3]) != self.text:
            return False
        markers: dict[tuple[int, int], _Marker] = {}
        position = 0
        for before, turn, part in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=False):
            position += len(before)
            key = (int(turn), int(part))
            tail = self._tails[key]
            end = position + len(tail) if self.text.startswith(tail, position) else position
            # A call's name may come again in its result.
            markers.setdefault(key, _Marker(end, int(turn), int(part)))
        self._markers = list(markers.values())
        self._content_ends = {marker.turn: marker.position for marker in self._markers if marker.part == _CONTENT}
        # For each turn, the first marker of it or of a later one. A template may move system turns to the start.
        self._first_marker: list[int] = []
        for index, marker in enumerate(self._markers):
            is_moved = self._chat.messages[marker.turn]["role"] == "system"
            if not is_moved:
                self._first_marker += [index] * (marker.turn + 1 - len(self._first_marker))
        self._first_marker += [len(self._markers)] * (len(self._marked) - len(self._first_marker))
        return True

    def _mark(self, number: int, turn: Message) -> Message:
        marked = dict(turn)
        content = turn["content"]
        is_answer = turn["role"] == "assistant"
        words = self._split_reasoning(turn)[1] if is_answer else content.strip()
        if words:
            end = len(content.rstrip())
            tag = None if is_answer else _LAST_TAG.search(content, max(0, end - 64), end)
            cut = tag.start() if tag else end
            self._tails[number, _CONTENT] = content[cut:end]
            marked["content"] = content[:cut] + _marker(number, _CONTENT) + content[cut:]
        if "tool_calls" in turn:
            marked["tool_calls"] = []
            for part, call in enumerate(turn["tool_calls"], start=1):
                self._tails[number, part] = ""
                function = {**call["function"], "name": call["function"]["name"] + _marker(number, part)}
                marked["tool_calls"].append({**call, "function": function})
        return marked

    def _split_reasoning(self, turn: Message) -> tuple[str, str]:
        """An answer's reasoning, from its own field or from the start of the content, and its words."""
        opening, closing = _THINK_TAGS
        content = turn["content"]
        delimiters = self._layout.reasoning_delimiters
        if delimiters and delimiters[1].strip() and delimiters[1].strip() in content:
            opening, closing = delimiters
        thought, _, words = content.rpartition(closing.strip())
        inline = thought.partition(closing.strip())[0].rpartition(opening.strip() or "<think>")[2]
        return turn.get("reasoning_content", inline).strip(), words.strip()

    def _answer_start(self, number: int, anchor: _Marker | None) -> int:
        """The end of the answer's role header. `anchor` is the last marker before it."""
        position = anchor.position if anchor else 0
        role = self._chat.messages[number - 1]["role"]
        is_adjacent = anchor is not None and anchor.turn == number - 1 and role in ("user", "tool")
        known = self._layout.headers_after.get(role) if is_adjacent else None
        if known is not None and self.text.startswith(known, position):
            return position + len(known)
        # Some templates head the last answer differently, and some a call.
        for ending in ([ANSWER], [ANSWER, QUESTION, ANSWER], [{**self._marked[number], "content": MARK}]):
            header, found, _ = self._rendered_after(anchor, [*self._marked[:number], *ending]).partition(MARK)
            header = self._layout.without_opening(header)
            if found and self.text.startswith(header, position):
                if is_adjacent:
                    self._layout.headers_after[role] = header
                return position + len(header)
        # What is left is to render the prompt, of which the text may lack the end.
        prompt = self._rendered_after(anchor, self._marked[:number], generation_prompt=True).removesuffix(
            self._layout.prefill
        )
        if not (prompt and self.text.startswith(prompt, position)):
            raise _answer_not_found(number)
        return position + len(prompt)

    def _answer_end(self, number: int, start: int, written: int, limit: int, anchor: _Marker | None) -> int:
        """The end of the answer's stop token. `written` is its last marker, and `limit` the next turn's first."""
        layout = self._layout
        turn = self._chat.messages[number]
        has_calls = "tool_calls" in turn
        stop = self._template.call_stop if has_calls else layout.stop
        if layout.ends_with_next_role and number == len(self._chat.messages) - 1 and stop:
            self.text += stop
            return len(self.text)
        if layout.ends_with_next_role and not has_calls and written > start:
            token = layout.added_tokens.search(self.text, written, limit)
            if token:
                return token.end()
        # Reasoning may end with the same token as an earlier answer does.
        stops = [stop, layout.stop, layout.earlier_stop]
        end = self._first_token_end(stops, written, limit) or self._first_token_end(stops, start, limit)
        if end:
            return end
        if stop is None and not has_calls and written > start:
            written += shared_start(turn["content"][len(turn["content"].rstrip()) :], self.text[written:limit])
            return written + shared_start(layout.closing, self.text[written:limit])
        position = anchor.position if anchor else 0
        end = position + shared_header(
            self._rendered_after(anchor, self._marked[: number + 1]), self.text[position:limit]
        )
        if end <= start:
            raise _answer_not_found(number)
        return end

    def _first_token_end(self, tokens: list[str | None], start: int, limit: int) -> int | None:
        """Where the first of these tokens ends."""
        found = [(self.text.find(token, start, limit), len(token)) for token in set(tokens) if token]
        return min((position + length for position, length in found if position >= 0), default=None)

    def _rendered_after(self, anchor: _Marker | None, messages: list[Message], generation_prompt: bool = False) -> str:
        """What follows `anchor` when these messages are rendered."""
        try:
            text = self._template.render(
                messages, self._chat.tools, self._chat.template_kwargs, generation_prompt=generation_prompt
            )
        except BadRecord:
            return ""
        if anchor:
            key = (anchor.turn, anchor.part)
            found = next((m for m in _MARKER.finditer(text) if (int(m[1]), int(m[2])) == key), None)
            text = text[found.end() :].removeprefix(self._tails[key]) if found else ""
        return _MARKER.sub("", text)

    def _complete_last_answer(self, number: int, start: int, end: int) -> Span:
        """Make it what the model would write after the generation prompt, where the template leaves parts out."""
        layout = self._layout
        turn = self._chat.messages[number]
        eos = self._template.eos
        if eos and self.text[end:].strip() == eos:
            end = len(self.text.rstrip())
        reasoning, words = self._split_reasoning(turn)
        answer = self.text[start:end]
        words_start = self.text.rfind(words, start, self._content_ends.get(number, start))
        if reasoning not in answer:
            block = self._reasoning_block(turn, reasoning, words)
            if block is None or "tool_calls" in turn:
                return start, end
            if not words:
                words_start = max(start, self.text.rfind(layout.closing, start, end))
            if words_start < 0:
                return start, end
            replaced_end = words_start
        elif reasoning or layout.prefill_opens_reasoning or self._chat.messages[number - 1]["role"] != "user":
            return start, end
        elif layout.prefill.strip() and words_start == start and not answer.startswith(layout.prefill):
            block = layout.prefill  # An empty reasoning block, which only the generation prompt has.
            replaced_end = start
        else:
            return start, end
        self.text = self.text[:start] + block + self.text[replaced_end:]
        self._content_ends.pop(number, None)
        return start, end + len(block) - (replaced_end - start)

    def _reasoning_block(self, turn: Message, reasoning: str, words: str) -> str | None:
        """None if the model has no way to write reasoning."""
        layout = self._layout
        is_inline = "reasoning_content" not in turn
        if not (layout.reasoning_delimiters or is_inline or self._template.knows_think_tags):
            return None
        opening, closing = layout.reasoning_delimiters or _THINK_TAGS
        if is_inline and not layout.reasoning_delimiters:
            content = turn["content"].rstrip()
            closing = content[content.index(reasoning) + len(reasoning) : len(content) - len(words)]
        return (layout.prefill if layout.prefill_opens_reasoning else opening) + reasoning + closing
