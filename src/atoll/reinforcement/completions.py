"""The tokens of one turn of a rollout, as the text that rewards get and as a parsed reply."""

from functools import cached_property

from atoll.chat.replies.grammar import ReplyRules
from atoll.chat.replies.reply import Reply
from atoll.serving.model_info import ModelInfo


class CompletionDecoder:
    def __init__(self, model_info: ModelInfo, rules: ReplyRules) -> None:
        self._model_info = model_info
        self._rules = rules
        if rules.tools:
            self._model_info.replies.check_calls()

    def text(self, ids: list[int], is_chat: bool) -> str:
        """It keeps special tokens, since a reward may look for `</think>`, except those that only frame a turn."""
        dropped = self._chat_framing_ids if is_chat else self._framing_ids
        return self._model_info.decode([token for token in ids if token not in dropped], keeps_special=True)

    def reply(self, prompt: list[int], ids: list[int], is_truncated: bool) -> Reply:
        """A chat turn, split into its reasoning, content and tool calls."""
        text = self._model_info.replies.decoder(with_calls=bool(self._rules.tools))(ids)
        return self._model_info.replies.parser(prompt, self._rules).parse(text, "length" if is_truncated else "stop")

    @cached_property
    def _framing_ids(self) -> set[int]:
        tokenizer = self._model_info.tokenizer
        return {tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id}

    @cached_property
    def _chat_framing_ids(self) -> set[int]:
        turn_ids = self._model_info.tokenizer.convert_tokens_to_ids(list(self._model_info.template.turn_tokens))
        hidden_ids = self._model_info.replies.hidden_ids(with_calls=bool(self._rules.tools))
        return self._framing_ids | (hidden_ids & set(turn_ids))
