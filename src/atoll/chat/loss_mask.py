"""Finds the answers in a rendered chat, with no help from the template."""

import re

from atoll.chat.messages import Chat, Message
from atoll.chat.template import MARK, Template, shared_header, shared_start
from atoll.core.records import BadRecord, Notes

Span = tuple[int, int]


def render_with_answers(template: Template, chat: Chat, notes: Notes) -> tuple[str, list[Span]]:
    """The template's own text, and the characters to score: each answer through its end-of-turn token."""
    chat = template.adapt(chat, notes)
    answers = [turn for turn in chat.messages if turn["role"] == "assistant"]
    if not answers:
        return "", []
    if any(turn["role"] == "user" and not turn["content"].strip() for turn in chat.messages):
        notes.count("Rows with an empty prompt")
    text = template.render(*chat)
    spans = _between_frames(template, chat, text, answers) or _by_prefixes(template, chat, text)
    if template.end_id is None:
        notes.count("The chat template has no end-of-turn token, so the model cannot learn to stop. Rows affected")

    scored = []
    for turn, (start, end) in zip(answers, spans, strict=True):
        if turn.get("weight") == 0:
            continue
        if not (turn["content"].strip() or turn.get("tool_calls") or turn.get("reasoning_content")):
            notes.count("Empty answers, which are not scored")
            continue
        if _reasoning(turn) not in text[start:end]:
            notes.count("Answers whose reasoning the chat template drops, so that it is not trained")
        scored.append((start, end))
    return text, scored


def _reasoning(turn: Message) -> str:
    thought, closed, _ = turn["content"].partition("</think>")
    return turn.get("reasoning_content", thought.rpartition("<think>")[2] if closed else "").strip()


def _between_frames(template: Template, chat: Chat, text: str, answers: list[Message]) -> list[Span] | None:
    """Render again with a mark for each answer. What surrounds the marks also surrounds the real answers.

    This takes one more rendering however long the chat is, and holds when the template trims or rewrites answers.
    """
    marked = [{"role": "assistant", "content": MARK} if turn["role"] == "assistant" else turn for turn in chat.messages]
    try:
        first, *later = template.render(marked, *chat[1:]).split(MARK)
    except BadRecord:
        return None
    first = _without_opening(template, first)
    if len(later) != len(answers) or not text.startswith(first):
        return None

    spans, start = [], len(first)
    for number, (turn, frame) in enumerate(zip(answers, later, strict=True), start=1):
        closing = _closing(template, frame)
        frame = frame[len(closing) :]
        if number == len(answers):
            end = len(text) - len(frame) if text.endswith(frame) else -1
        else:
            frame = _without_opening(template, frame)
            end = _find_end(text, start, turn["content"].strip(), closing, frame, template)
        if end < start:
            return None
        if not (turn["content"] and text.startswith(turn["content"], start)):
            start += shared_header(template.prefill, text[start:end])
        spans.append((start, end))
        start = end + len(frame)
    return spans


def _without_opening(template: Template, frame: str) -> str:
    return frame.removesuffix(next(filter(frame.endswith, template.openings), ""))


def _closing(template: Template, frame: str) -> str:
    """The start of `frame` that ends the answer before it."""
    if frame.startswith(template.closing):
        return template.closing
    # Some templates end earlier answers with another token than the last.
    token = re.match(r"\s*<[^<>\s]+>", frame)
    return token.group() if token and template.end_id is not None else ""


def _find_end(text: str, start: int, content: str, closing: str, frame: str, template: Template) -> int:
    # An answer may quote the turn that follows it, so the search begins after the answer's own words.
    words = text.find(content, start, start + len(template.openings[0]) + len(content) + 16)
    after = start if words < 0 else words + len(content)
    if text.startswith(closing + frame, after):
        return after + len(closing)
    return text.find(frame, after)


def _by_prefixes(template: Template, chat: Chat, text: str) -> list[Span]:
    """Render up to each answer and through it. For templates in which a tool call changes the turns around it."""
    spans: list[Span] = []
    trailer = template.render([{"role": "user", "content": "?"}, {"role": "assistant", "content": MARK}])
    trailer = trailer.partition(MARK + template.closing)[2]
    for number, turn in enumerate(chat.messages):
        if turn["role"] != "assistant":
            continue
        prompt = template.render(chat.messages[:number], *chat[1:], generation_prompt=True)
        through = template.render(chat.messages[: number + 1], *chat[1:]).removesuffix(trailer)
        start, end = shared_header(prompt, text), shared_start(through, text)
        if len(through) - end > len(template.closing) or end < start or (spans and start < spans[-1][1]):
            raise BadRecord(f"the model's chat template rewrites turn {number + 1} so that its answer cannot be found.")
        if end < len(through) and (token := re.compile(r"[^<>\s]*>").match(text, end)):
            end = token.end()  # The two renderings end the answer with different tokens that start alike.
        spans.append((start, end))
    return spans
