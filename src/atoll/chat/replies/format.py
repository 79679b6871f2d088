"""How one model writes its replies: makes a parser for each reply, and the grammar that a request's rules need."""

import json
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import astuple
from functools import cached_property
from typing import Any

from atoll.chat.replies.calls import schemas_of
from atoll.chat.replies.grammar import GrammarTokens, GrammarWriter, ReplyRules
from atoll.chat.replies.parser import ReplyParser, SyntaxParser
from atoll.chat.replies.probing import TemplateProber
from atoll.chat.replies.response_template import ResponseTemplateParser
from atoll.chat.replies.syntax import CallSyntax, ReplyStart
from atoll.chat.template import ChatTemplate
from atoll.core.errors import UserError


class ReplyFormat:
    def __init__(self, tokenizer: Any, template: ChatTemplate, model_name: str = "this model") -> None:
        self._tokenizer = tokenizer
        self._model_name = model_name
        self._added = {token.content: id for id, token in tokenizer.added_tokens_decoder.items()}
        self._special = {token.content: id for id, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._prober = TemplateProber(template, self._added)
        self._syntax = self._prober.syntax
        self._response_template = getattr(tokenizer, "response_template", None)

    @cached_property
    def _call_syntaxes(self) -> list[CallSyntax]:
        return self._prober.call_syntaxes()

    @property
    def parses_calls(self) -> bool:
        return bool(self._call_syntaxes) or "tool_calls" in (self._response_template or {}).get("fields", {})

    def check_calls(self, needs_grammar: bool = False) -> None:
        """Refuse tools if the model's calls cannot be parsed, or cannot be enforced when that is needed."""
        if not self.parses_calls:
            raise UserError(
                f"The chat template of {self._model_name} writes tool calls in a form that atoll cannot parse. "
                "Leave out the tools, or add a response_template to its tokenizer_config.json."
            )
        if needs_grammar and not self._call_syntaxes:
            raise UserError(
                f"The chat template of {self._model_name} writes tool calls in a form that atoll cannot enforce. "
                'Use tool_choice "auto", with no strict tool and no response_format.'
            )

    def hidden_ids(self, with_calls: bool) -> frozenset[int]:
        """The special tokens to leave out of the text that a parser gets. The others are its markers."""
        return self._hidden_with_calls if with_calls else self._hidden

    def decoder(self, with_calls: bool) -> Callable[[Sequence[int]], str]:
        hidden = self.hidden_ids(with_calls)
        return lambda ids: self._decode([id for id in ids if id not in hidden])

    def parsers(self, prompt: Sequence[int], rules: ReplyRules) -> Iterator[ReplyParser]:
        """Any number of parsers for replies to this prompt."""
        if rules.tools:
            self.check_calls()
        text = self._decode(prompt)
        start = ReplyStart.after(text, self._syntax)
        schemas = schemas_of(rules.tools)
        while True:
            if self._response_template and not rules.needs_grammar:
                yield ResponseTemplateParser(self._tokenizer, text, rules.tools, rules.max_calls)
            else:
                yield SyntaxParser(
                    self._syntax,
                    start,
                    self._call_syntaxes if rules.tools else (),
                    schemas,
                    rules.max_calls,
                    enforced=rules.enforced.keys() if rules.needs_grammar else None,
                    constrains_content=rules.constrains_content and not rules.requires_call,
                )

    def parser(self, prompt: Sequence[int], rules: ReplyRules) -> ReplyParser:
        return next(self.parsers(prompt, rules))

    @property
    def may_reason(self) -> bool:
        """Whether anything but content can come first in a reply with no calls."""
        return self._syntax.reasoning.is_known

    def grammar(
        self, prompt: Sequence[int], rules: ReplyRules, stop_ids: Collection[int], eos_ids: Collection[int]
    ) -> str:
        """For llguidance. `stop_ids` end the reply, and it knows `eos_ids` as EOS tokens."""
        if rules.tools:
            self.check_calls(needs_grammar=True)
        # llguidance also counts an added token in angle brackets as special.
        ids = {text: id for text, id in self._added.items() if text in self._special or text[:1] + text[-1:] == "<>"}
        excluded = {*self.hidden_ids(with_calls=bool(rules.tools)), *stop_ids, *eos_ids}
        tokens = GrammarTokens(ids, sorted({*ids.values()} - excluded), sorted({*stop_ids} - {*eos_ids}))
        start = ReplyStart.after(self._decode(prompt), self._syntax)
        calls = self._call_syntaxes[0] if rules.tools else None
        return GrammarWriter(self._syntax, calls, tokens, start, rules).write()

    @cached_property
    def _hidden(self) -> frozenset[int]:
        return self._special_ids_outside([])

    @cached_property
    def _hidden_with_calls(self) -> frozenset[int]:
        return self._special_ids_outside(self._call_syntaxes)

    def _special_ids_outside(self, calls: list[CallSyntax]) -> frozenset[int]:
        parts: list[Any] = [self._syntax.reasoning, *filter(None, [self._syntax.channels]), *calls]
        markup = "\n".join(_strings([astuple(part) for part in parts]))
        if self._response_template:
            markup += json.dumps(self._response_template["fields"], ensure_ascii=False).replace("\\", "")
        return frozenset(id for text, id in self._special.items() if text not in markup)

    def _decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _strings(item)
