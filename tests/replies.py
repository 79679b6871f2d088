"""What tests of reply parsing share: small templates in each style, and a model's side of a conversation."""

import json
import re
from functools import cache, cached_property, lru_cache

import numpy as np
from families import save_model
from llguidance import LLMatcher

from atoll.chat.answer_layout import shared_header
from atoll.chat.messages import Chat
from atoll.chat.replies.format import ReplyFormat
from atoll.chat.replies.grammar import ReplyRules
from atoll.chat.replies.reply import Reply
from atoll.chat.template import ChatTemplate
from atoll.core.errors import UserError
from atoll.core.records import ReadNotes
from atoll.models.loading.presets import byte_tokenizer
from atoll.serving.runner.base import PagedRunner
from atoll.serving.sampling.grammar_process import GrammarVocabulary

QUESTION = {"role": "user", "content": "What should I wear?"}


def tool(name, /, strict=False, definitions=None, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    parameters |= {"additionalProperties": False} | ({"$defs": definitions} if definitions else {})
    function = {"name": name, "description": "A tool.", "parameters": parameters}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


def of_type(name, **rest):
    return {"type": name, "description": "A value.", **rest}


TOOLS = [
    tool(
        "weather",
        city=of_type("string"),
        days=of_type("integer"),
        hourly=of_type("boolean"),
        place=of_type("object"),
        tags=of_type("array", items={"type": "string"}),
        zip=of_type("string"),
    ),
    tool("weather_now"),
]
ARGUMENTS = {
    "city": 'São "Paulo", l\'été\n  {x} <b> \\n 🦊',
    "days": 3,
    "hourly": True,
    "place": {"lat": -1.5, "near": ["a", "b c"]},
    "tags": ["x", "y, z"],
    "zip": "75001",
}
SHORT = {"type": "string", "maxLength": 4}
BOUNDED = [
    tool(
        "book",
        definitions={"seat": {"type": "integer", "minimum": 1, "maximum": 9}},
        required=["city", "code", "seats"],
        city=of_type("string", enum=["Oslo", "it's 7"]),
        code=of_type("string", pattern="^[0-9]{2}$"),
        late=of_type("boolean"),
        name=of_type("string", minLength=1, maxLength=5),
        note={"anyOf": [SHORT, {"type": "null"}], "description": "A value."},
        seats=of_type("array", items={"$ref": "#/$defs/seat"}, maxItems=2),
    ),
    tool("book_nothing"),
]
"""Tools whose arguments even a random model brings to an end."""


def _template(answer, prompt="<|start|>assistant\n"):
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}<|start|>{{ m.role }}"
        "{% if m.role == 'assistant' %}" + answer + "{% else %}{{ '\\n' + m.content }}{% endif %}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}{{ " + json.dumps(prompt) + " }}{% endif %}"
    )


_THOUGHT = "{{ '\\n<think>\\n' + (m.reasoning_content or '') + '\\n</think>\\n\\n' + m.content }}"
_PLAIN = "{{ '\\n' + m.content }}"
_EACH = "{% for c in m.tool_calls %}"
_PAIRS = "{% for k, v in c.function.arguments.items() %}"
_RAW = "{{ v if v is string else v | tojson }}"
_NEXT = "<|stop|><|start|>assistant"
TEMPLATES = {
    "json": _template(_THOUGHT + _EACH + "{{ '\\n' }}<call>\n{{ c.function | tojson }}\n</call>{% endfor %}"),
    "bare": _template(
        _PLAIN + _EACH + "{{ {'name': c.function.name, 'parameters': c.function.arguments} | tojson }}{% endfor %}"
    ),
    "list": _template(
        _PLAIN
        + "{% if m.tool_calls %}[CALLS] {{ m.tool_calls | map(attribute='function') | list | tojson }}{% endif %}"
    ),
    "named": _template(
        _THOUGHT + _EACH + "[CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}"
    ),
    "xml": _template(
        f"{_THOUGHT}{_EACH}<call>\n<fn={{{{ c.function.name }}}}>\n{_PAIRS}<arg={{{{ k }}}}>\n{_RAW}\n</arg>\n"
        "{% endfor %}</fn>\n</call>{% endfor %}",
        prompt="<|start|>assistant\n<think>\n",
    ),
    "python": _template(
        f"{_THOUGHT}{{% if m.tool_calls %}}<call>[{_EACH}{{{{ c.function.name }}}}({_PAIRS}{{{{ k }}}}="
        "{{ ([v] | string)[1:-1] }}{{ ', ' if not loop.last }}{% endfor %}){{ ', ' if not loop.last }}{% endfor %}"
        "]</call>{% endif %}"
    ),
    "channels": _template(
        "{% if m.reasoning_content %}<|kind|>notes<|body|>{{ m.reasoning_content }}" + _NEXT + "{% endif %}"
        "{% if m.content %}<|kind|>final<|body|>{{ m.content }}{% if m.tool_calls %}" + _NEXT + "{% endif %}{% endif %}"
        f"{_EACH} to=tools.{{{{ c.function.name }}}}<|kind|>aside json<|body|>{{{{ c.function.arguments | tojson }}}}"
        "{% if not loop.last %}" + _NEXT + "{% endif %}{% endfor %}",
        prompt="<|start|>assistant",
    ),
}
MARKERS = ["<think>", "</think>", "<call>", "</call>", "[CALLS]", "[ARGS]", "<|kind|>", "<|body|>", "<|stop|>"]


def tokenizer_with(source, special_tokens=()):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(list(special_tokens), special_tokens=True)
    tokenizer.chat_template = source
    return tokenizer


def calls_of(reply):
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in reply.tool_calls]


def parts_of(reply):
    return reply.reasoning, reply.content, calls_of(reply)


def joined(deltas):
    """As a client puts a stream together."""
    whole = Reply()
    for delta in deltas:
        whole.reasoning += delta.reasoning
        whole.content += delta.content
        for call in delta.tool_calls:
            if "id" in call:
                assert call["index"] == len(whole.tool_calls)
                whole.tool_calls.append({"id": call["id"], "function": dict(call["function"])})
            else:
                whole.tool_calls[call["index"]]["function"]["arguments"] += call["function"]["arguments"]
    return whole


class Speaker:
    """Writes replies as a model with this tokenizer would, and parses them."""

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.template = ChatTemplate(tokenizer)
        self.format = ReplyFormat(tokenizer, self.template)

    @cached_property
    def _decoders(self):
        return {with_calls: cache(self.format.decoder(with_calls)) for with_calls in (False, True)}

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def prompt(self, tools=()):
        return self.template.render(
            *self.template.adapt(Chat([QUESTION], list(tools)), ReadNotes()), generation_prompt=True
        )

    def write(self, reasoning="", content="", calls=(), tools=()):
        """The prompt, and the reply without its stop token."""
        answer = {"role": "assistant", "content": content}
        if reasoning:
            answer |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), reasoning)
        if calls:
            answer["tool_calls"] = [
                {"id": f"abcdefgh{number}", "type": "function", "function": {"name": name, "arguments": arguments}}
                for number, (name, arguments) in enumerate(calls)
            ]
        text = self._render(answer, tools).rstrip()
        ending = self._render({"role": "assistant", "content": "Plain."}, tools).rpartition("Plain.")[2].rstrip()
        text = text.removesuffix(ending) if text.endswith(ending) else re.sub(r"<[^<>]*>$", "", text)
        size = shared_header(self.prompt(tools), text)
        return text[:size], text[size:]

    def _render(self, answer, tools):
        chat = self.template.adapt(Chat([QUESTION, answer], list(tools)), ReadNotes())
        if sum(turn["role"] == "assistant" for turn in chat.messages) > 1:
            raise UserError("The template takes one call in a turn.")
        return self.template.render(*chat)

    def parser(self, prompt, rules):
        return self.format.parser(self.encode(prompt), rules)

    def seen(self, text, rules):
        """What detokenization leaves of a reply."""
        return self.format.decoder(bool(rules.tools))(self.encode(text))

    def parse(self, text, tools=(), prompt=None, finish="stop", **rules):
        rules = ReplyRules(list(tools), **rules)
        return self.parser(prompt or self.prompt(tools), rules).parse(self.seen(text, rules), finish)

    def stream(self, text, tools=(), prompt=None):
        """The deltas, token by token."""
        rules = ReplyRules(list(tools))
        parser = self.parser(prompt or self.prompt(tools), rules)
        decode = self._decoders[bool(tools)]
        deltas = []
        pending = ()
        for token in self.encode(text):
            pending += (token,)
            if not decode(pending).endswith("\ufffd"):
                deltas.append(parser.feed(decode(pending)))
                pending = ()
        return [*deltas, parser.feed("", "stop")]

    def matcher(self, prompt, rules):
        ends = [self.tokenizer.eos_token_id]
        vocabulary = GrammarVocabulary(self.tokenizer.backend_tokenizer.to_str(), len(self.tokenizer), ends).build()
        matcher = LLMatcher(vocabulary, self.format.grammar(self.encode(prompt), rules, ends, ends), log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def allows(self, text, rules, prompt=None):
        matcher = self.matcher(prompt or self.prompt(rules.tools), rules)
        ids = self.encode(text)
        return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()

    def random_replies(self, rules, count, prompt=None):
        """Parsed replies of a model that draws any token that the grammar allows, and prefers those that close tags."""
        prompt = prompt or self.prompt(rules.tools)
        start = self.matcher(prompt, rules)
        random = np.random.default_rng(0)
        (slash,) = self.encode("/")
        for _ in range(count):
            matcher = start.deep_copy()
            ids = []
            while not matcher.is_stopped():
                allowed = np.flatnonzero(
                    np.unpackbits(np.frombuffer(matcher.compute_bitmask(), "u1"), bitorder="little")
                )
                assert not matcher.is_error() and len(ids) < 5000, (matcher.get_error(), self.tokenizer.decode(ids))
                weights = np.where((allowed >= 256) | (allowed == slash), 10.0, 1.0)
                ids.append(int(random.choice(allowed, p=weights / weights.sum())))
                matcher.consume_token(ids[-1])
            ids = [id for id in ids if id != self.tokenizer.eos_token_id]
            yield self.parser(prompt, rules).parse(self.format.decoder(bool(rules.tools))(ids))


def save_model_with(folder, style):
    """A random model with one of `TEMPLATES`, whose markers are special tokens."""
    tokenizer = tokenizer_with(TEMPLATES[style], MARKERS)
    save_model(folder, vocab_size=len(tokenizer), max_position_embeddings=4096)
    tokenizer.save_pretrained(folder)
    return folder


def reciting_start():
    """In place of `PagedRunner.start`: the model tries to say what stands between [[ and ]] in its prompt."""
    start = PagedRunner.start
    tokenizer = tokenizer_with("", MARKERS)

    @lru_cache(64)
    def script_in(prompt):
        _, found, rest = tokenizer.decode(list(prompt)).rpartition("[[")
        return [*tokenizer.encode(rest.partition("]]")[0]), tokenizer.eos_token_id] if found else []

    def scripted(self, pieces):
        logits = start(self, pieces)()
        for row, sequence in enumerate(piece.sequence for piece in pieces if piece.num_logits):
            for token in script_in(tuple(sequence.request.prompt))[sequence.num_output :][:1]:
                logits[row, token] += 100
        return lambda: logits

    return scripted


def recite():
    PagedRunner.start = reciting_start()
