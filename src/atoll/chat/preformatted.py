"""Prompts in a file that someone has already put through the chat template."""

from atoll.chat.messages import Chat
from atoll.chat.template import ChatTemplate


def mark_preformatted(template: ChatTemplate, chat: Chat) -> Chat:
    """Mark a lone prompt, with or without its completion, that is in the template's markup, so that it is not wrapped.

    This is for the user's own files. In a request, the same text is a client's words.
    """
    roles = [turn["role"] for turn in chat.messages]
    if roles not in (["user"], ["user", "assistant"]) or chat.tools:
        return chat
    layout = template.layout()
    header = layout.header.strip()
    prompt = chat.messages[0]["content"]
    completion = "".join(turn["content"] for turn in chat.messages[1:])
    whole = prompt + completion
    position = whole.rfind(header, 0, len(prompt) + len(header)) if header else -1
    if position < 0 or not _starts_a_conversation(template, prompt):
        return chat
    if layout.stop and layout.stop in prompt[position + len(header) :]:
        return chat
    # The role header may be at the start of the completion.
    split = max(len(prompt), position + len(header))
    if split > len(prompt) and whole.startswith(layout.header.lstrip(), position):
        split = position + len(layout.header.lstrip())
    messages = [{"role": "user", "content": whole[:split], "preformatted": True}]
    messages += [{**turn, "content": whole[split:]} for turn in chat.messages[1:]]
    return chat._replace(messages=messages)


def _starts_a_conversation(template: ChatTemplate, text: str) -> bool:
    layout = template.layout()
    opening_tokens = template.turn_tokens - {layout.stop, layout.earlier_stop, template.call_stop, template.eos}
    starts = (*opening_tokens, layout.question_header.removeprefix(template.bos).strip())
    return text.lstrip().startswith(tuple(filter(None, starts)))
