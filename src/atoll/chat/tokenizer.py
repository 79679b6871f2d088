"""What training, export and generation need to agree on about a model's chat format."""

from collections.abc import Sequence
from typing import Any

from atoll.chat.messages import Chat, read_tools, read_turns
from atoll.chat.template import ChatTemplate, default_template


def ensure_template(tokenizer: Any) -> str | None:
    """Give a tokenizer with no chat template a plain one. Returns a note for the user if it did."""
    if tokenizer.chat_template:
        return None
    tokenizer.chat_template = default_template(tokenizer)
    return (
        "The tokenizer has no chat template, so it gets a plain one: "
        '"User:" and "Assistant:", with EOS after responses.'
    )


def end_of_turn_ids(tokenizer: Any) -> list[int]:
    """The tokens with which the template ends an answer and a turn of calls. It may have none."""
    return ChatTemplate(tokenizer).stop_ids


def prompt_ids(tokenizer: Any, messages: Sequence[Any], tools: Sequence[Any] | None = None) -> list[int]:
    """The ids after which the model answers `messages`, read and rendered as they are in training."""
    template = ChatTemplate(tokenizer)
    chat = Chat(read_turns(list(messages), "messages"), read_tools(list(tools or [])))
    return template.encode(template.prompt(chat))
