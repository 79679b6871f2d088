"""Ollama's Modelfile: the template, the default system prompt, the stop strings and the sampling defaults."""

from collections.abc import Sequence
from datetime import date
from typing import Any, NamedTuple

from atoll.chat.messages import Chat
from atoll.chat.template import ChatTemplate, prints_date
from atoll.exporting.ollama.template import PLAIN_CHATS, derive_template
from atoll.serving.generation_config import GenerationDefaults, keys_in_effect

NAME = "Modelfile"
MODEL_FILE = "model.gguf"
ADAPTER_FILE = "adapter.gguf"
_GENERATION_KEYS = (
    *("do_sample", "temperature", "top_k", "top_p", "min_p"),
    *("repetition_penalty", "max_new_tokens", "stop_strings"),
)
"""Those of a generation config that a Modelfile can express."""


class Modelfile(NamedTuple):
    text: str
    notes: list[str]
    """Where Ollama will not do what atoll does."""


def make_modelfile(
    tokenizer: Any, generation: dict[str, Any], end_ids: Sequence[int], has_adapter: bool, today: date
) -> Modelfile:
    """`generation` is the content of the model's `generation_config.json`."""
    lines = [f"FROM ./{MODEL_FILE}"]
    notes: list[str] = []
    if has_adapter:
        lines.append(f"ADAPTER ./{ADAPTER_FILE}")

    defaults = GenerationDefaults.of({key: generation[key] for key in _GENERATION_KEYS if key in generation})
    lines += [f"PARAMETER {name} {value}" for name, value in _sampling(defaults).items()]
    left_out = [key for key in keys_in_effect(generation) if key not in _GENERATION_KEYS]
    if left_out:
        notes.append(f"The Modelfile leaves out these settings of the generation config: {', '.join(left_out)}.")
    stops = [tokenizer.decode([token], skip_special_tokens=False) for token in end_ids]
    for stop in filter(None, dict.fromkeys([*stops, *defaults.stop_strings])):
        if _can_be_quoted(stop):
            lines.append(f"PARAMETER stop {_quoted(stop)}")
        else:
            notes.append(f"A Modelfile cannot hold the stop string {stop!r}. Give it in each request.")

    if tokenizer.chat_template:
        lines += _chat_lines(tokenizer, today, notes)
    else:
        lines.append('TEMPLATE "{{ .Prompt }}"')
        notes.append("The model has no chat template, so Ollama continues each prompt as it is.")
    return Modelfile("\n".join(lines) + "\n", notes)


def _chat_lines(tokenizer: Any, today: date, notes: list[str]) -> list[str]:
    template = ChatTemplate(tokenizer, today)
    derived = derive_template(template)
    if derived.differences:
        notes.append(f"Ollama's prompt differs from the chat template's for: {'; '.join(derived.differences)}.")
    if not derived.has_tools:
        notes.append("Ollama's templates cannot express this model's tool calls, so it refuses requests with tools.")
    if prints_date(tokenizer):
        notes.append(f"The chat template prints the date, which in Ollama is always {today.isoformat()}.")
    if not template.prompt(Chat(PLAIN_CHATS[0].messages, [])).startswith(template.bos):
        notes.append(f"Ollama starts each prompt with {template.bos}, as the tokenizer does, and atoll does not.")
    # Where it cannot be quoted, the template still writes the default.
    system = [f"SYSTEM {_quoted(derived.system)}"] if derived.system and _can_be_quoted(derived.system) else []
    return [*system, f'TEMPLATE """{derived.source}"""']


def _sampling(defaults: GenerationDefaults) -> dict[str, float]:
    """A model that says nothing about sampling gets Ollama's, but for its repetition penalty, which is not sampling."""
    parameters: dict[str, float] = {"repeat_penalty": defaults.repetition_penalty}
    if defaults.repetition_penalty != 1:
        parameters["repeat_last_n"] = -1  # The whole context, as in transformers.
    if defaults.do_sample:
        parameters["temperature"] = 1.0 if defaults.temperature is None else defaults.temperature
        parameters |= {name: defaults.sampling[name] for name in ("top_k", "top_p", "min_p")}
    elif defaults.do_sample is False:
        parameters["temperature"] = 0
    if defaults.max_new_tokens:
        parameters["num_predict"] = defaults.max_new_tokens
    return parameters


def _can_be_quoted(text: str) -> bool:
    """A Modelfile has no escapes, and its parser drops control characters."""
    return '"""' not in text and all(character.isprintable() or character in "\t\n" for character in text)


def _quoted(text: str) -> str:
    return f'"""{text}"""' if '"' in text or "\n" in text else f'"{text}"'
