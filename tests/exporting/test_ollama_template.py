"""The Go template and the Modelfile, against Jinja templates and the rules of Ollama's parser."""

import importlib.util
import re
from datetime import date
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from replies import tokenizer_with

from atoll.chat.messages import Chat
from atoll.chat.template import ChatTemplate
from atoll.core.errors import UserError
from atoll.exporting.ollama.go_interpreter import GoTemplate
from atoll.exporting.ollama.go_syntax import literal
from atoll.exporting.ollama.modelfile import make_modelfile
from atoll.exporting.ollama.template import derive_template, ollama_values

TRL = importlib.util.find_spec("trl")
TURNS = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
PROPERTIES = {"city": {"type": "string", "description": "Where."}, "days": {"type": "integer", "description": "N."}}
FUNCTION = {"name": "forecast", "description": "Weather."}
FUNCTION["parameters"] = {"type": "object", "properties": PROPERTIES, "required": ["city", "days"]}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"type": "function", "function": {"name": "forecast", "arguments": {"city": "Zürich", "days": 3}}}


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def with_default_system(text):
    tokenizer = tokenizer_with("{% if messages[0].role != 'system' %}<|start|>system\n{{ default }}<|end|>{% endif %}")
    tokenizer.chat_template = tokenizer.chat_template.replace("{{ default }}", f"{{% raw %}}{text}{{% endraw %}}")
    tokenizer.chat_template += TURNS
    return tokenizer


def commands_of(modelfile):
    """A quoted value ends at the first line end before which it is closed, and control characters are dropped."""
    text = "".join(character for character in modelfile if character.isprintable() or character in "\t\n")
    found = re.findall(r'(?ms)^(PARAMETER \w+|[A-Z]+) (?:"""(.*?)"""|"(.*?)"|([^"\n]*))[ \t]*$\n', text)
    return [(name, "".join(values)) for name, *values in found]


def modelfile_of(tokenizer, generation=None, end_ids=(257,)):
    return make_modelfile(tokenizer, generation or {}, end_ids, False, date(2026, 1, 31))


@pytest.mark.skipif(not TRL, reason="needs trl's templates")
@pytest.mark.parametrize(
    ("name", "has_tools"),
    [("qwen2_5", True), ("qwen3", True), ("llama3_1", True), ("gemma3", False), ("phi3", False)],
)
def test_published_templates_give_their_own_prompts(name, has_tools):
    source = (Path(TRL.origin).parent / f"chat_templates/{name}.jinja").read_text("utf-8")
    tokenizer = tokenizer_with(source, re.findall(r"<\|\w+\|>|<\w+_of_turn>", source))
    tokenizer.bos_token = "<|start|>"
    derived = derive_template(ChatTemplate(tokenizer))
    question = turn("user", "Rain {{ today }}?\n")
    chats = [
        Chat([question], []),
        Chat(
            [
                turn("system", "Rhyme."),
                question,
                turn("assistant", "No."),
                question,
                turn("assistant", "Yes."),
                question,
            ],
            [],
        ),
        Chat([question], [], {"enable_thinking": False}),
    ]
    if has_tools:
        calling = turn("assistant", "", tool_calls=[CALL], reasoning_content="Ask.")
        chats.append(Chat([question, calling, turn("tool", 'Sun.\n"Dry."')], TOOLS))
    for chat in chats:
        expected = tokenizer.apply_chat_template(
            chat.messages, tools=chat.tools or None, add_generation_prompt=True, tokenize=False, **chat.template_kwargs
        )
        assert GoTemplate(derived.source).execute(ollama_values(chat, derived.system)) == expected
    assert ("{{- .Thinking -}}" in derived.source) == (name == "qwen3")
    assert (derived.system or "").startswith("You are Qwen") == (name == "qwen2_5")


@given(st.text(st.sampled_from('a"\\{}- \n\t\r\0é\u200b\U000e0001')))
def test_any_text_stays_text_in_a_template(text):
    source = "\n".join(literal(text))
    assert GoTemplate(source).execute({}) == text
    assert source.isprintable() and '"""' not in source


@pytest.mark.parametrize(
    ("text", "is_system_line"),
    [('Say "hi"\nFROM /x {{ .System }} "', True), ('a"""\nPARAMETER seed 1\nSYSTEM """b', False), ("a\x1bb", False)],
)
def test_a_default_system_prompt_stays_text(text, is_system_line):
    commands = commands_of(modelfile_of(with_default_system(text)).text)
    names = ["FROM", "PARAMETER repeat_penalty", "PARAMETER stop", *["SYSTEM"] * is_system_line, "TEMPLATE"]
    assert [name for name, _ in commands] == names
    values = ollama_values(Chat([turn("user", "Hi")], []), dict(commands).get("SYSTEM"))
    prompt = GoTemplate(dict(commands)["TEMPLATE"]).execute(values)
    assert prompt == f"<|start|>system\n{text}<|end|><|start|>user\nHi<|end|><|start|>assistant\n"


@pytest.mark.skipif(not TRL, reason="needs trl's templates")
def test_the_tag_of_a_tool_call_stays_text():
    source = (Path(TRL.origin).parent / "chat_templates/qwen2_5.jinja").read_text("utf-8")
    source = source.replace("<tool_call>", '<call>\\"\u200b\\"\\"\\nPARAMETER seed 1')
    made = modelfile_of(tokenizer_with(source, ["<|im_start|>", "<|im_end|>"]))
    commands = commands_of(made.text)
    assert commands[-1][0] == "TEMPLATE" and "$call.Function.Name" in commands[-1][1]
    assert "PARAMETER seed" not in dict(commands)


def test_the_bos_is_left_to_ollamas_tokenizer_only_if_that_adds_it():
    tokenizer = tokenizer_with("{{ bos_token }}" + TURNS, ["<s>"])
    tokenizer.bos_token = "<s>"
    assert "<s>" in modelfile_of(tokenizer).text
    tokenizer.add_bos_token = True
    assert "<s>" not in modelfile_of(tokenizer).text
    tokenizer.chat_template = TURNS
    assert "starts each prompt with <s>" in modelfile_of(tokenizer).notes[0]


def test_sampling_defaults_and_stop_strings():
    generation = {
        "do_sample": True,
        "temperature": 0.6,
        "top_k": 20,
        "stop_strings": ["\nUser:", '"""'],
        "num_beams": 2,
    }
    made = modelfile_of(tokenizer_with(TURNS), generation, (257, 256))
    commands = commands_of(made.text)
    assert [value for name, value in commands if name == "PARAMETER stop"] == ["<|end|>", "<|start|>", "\nUser:"]
    numbers = {name.split()[1]: float(value) for name, value in commands[1:6]}
    assert numbers == {"repeat_penalty": 1, "temperature": 0.6, "top_k": 20, "top_p": 1, "min_p": 0}
    assert "num_beams" in made.notes[0] and "stop string" in made.notes[1]


def test_what_cannot_be_expressed_is_refused_or_named():
    with pytest.raises(UserError, match="--format gguf"):
        derive_template(ChatTemplate(tokenizer_with(TURNS.replace("{{ m.role }}", "{{ m.role }} {{ loop.index }}"))))
    effort = tokenizer_with(TURNS + "{% if enable_thinking and add_generation_prompt %}Hmm.{% endif %}")
    assert modelfile_of(effort).notes == ["Ollama's prompt differs from the chat template's for: thinking turned on."]
