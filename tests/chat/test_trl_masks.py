"""The loss mask under every chat template that the installed trl ships. Run with -s to see the counts."""

import importlib.util
import re
from collections import defaultdict
from functools import cache
from pathlib import Path

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import render_jinja_template

from atoll.chat.loss_mask import render_with_answers
from atoll.chat.messages import Chat
from atoll.chat.template import ChatTemplate
from atoll.core.records import BadRecord, ReadNotes

TRL = importlib.util.find_spec("trl")
FOLDER = Path(TRL.origin).parent / "chat_templates" if TRL else None
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not (FOLDER and FOLDER.is_dir()), reason="needs trl's templates")]

TAG = re.compile(r"<[|｜][^<>\s'\"{}]+>|<[^<>\s'\"{}]+\|>|</?[a-z_]+>|\[/?[A-Z_]{3,}\]")  # noqa: RUF001 (DeepSeek's bar)
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "GIVEN tool", "parameters": PARAMETERS}}]


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def ask(number):
    return turn("user", f"GIVEN question {number}?")


def say(number, **more):
    return turn("assistant", f"SAID answer {number}.", **more)


def call(*numbers, content=""):
    functions = {n: {"name": "weather", "arguments": {"city": f"SAID city {n}"}} for n in numbers}
    calls = [{"id": f"call0000{n}", "type": "function", "function": function} for n, function in functions.items()]
    return turn("assistant", content, tool_calls=calls)


def result(number):
    return turn("tool", f"GIVEN result {number}", name="weather", tool_call_id=f"call0000{number}")


REASONED = [ask(1), say(1, reasoning_content="Earlier thought."), ask(2), say(2, reasoning_content="Last thought.")]
CHATS = {
    "plain": Chat([ask(1), say(1)], []),
    "multi-turn": Chat([ask(1), say(1), ask(2), say(2), ask(3), say(3)], []),
    "system": Chat([turn("system", "GIVEN rule 1"), ask(1), say(1), ask(2), say(2)], []),
    "second system": Chat(
        [turn("system", "GIVEN rule 1"), ask(1), say(1), turn("system", "GIVEN rule 2"), ask(2), say(2)], []
    ),
    "reasoning": Chat(REASONED, []),
    "reasoning, thinking on": Chat(REASONED, [], {"enable_thinking": True}),
    "thinking off": Chat([ask(1), say(1), ask(2), say(2)], [], {"enable_thinking": False}),
    "inline reasoning": Chat([ask(1), turn("assistant", "<think>\nLast thought.\n</think>\n\nSAID answer 1.")], []),
    "call": Chat([ask(1), call(1)], TOOLS),
    "call and answer": Chat([ask(1), call(1), result(1), say(1)], TOOLS),
    "two rounds": Chat([ask(1), call(1), result(1), call(2), result(2), say(1)], TOOLS),
    "parallel calls": Chat([ask(1), call(1, 2), result(1), result(2), say(1)], TOOLS),
    "words beside a call": Chat([ask(1), call(1, content="SAID words 1"), result(1), say(1)], TOOLS),
    "questions after a call": Chat(
        [ask(1), call(1), result(1), say(1), ask(2), call(2), result(2), say(2), ask(3), say(3)], TOOLS
    ),
}


def names():
    return sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))


@cache
def source_of(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


@cache
def marked_name(name):
    """The template with {% generation %} markers that trl trains with in place of this one."""
    code = (FOLDER.parent / "chat_template_utils.py").read_text(encoding="utf-8")
    files = dict(re.findall(r'(\w+) = \(\s*_CHAT_TEMPLATES_DIR / "([\w.]+)\.jinja"', code))
    for condition, returned in re.findall(r"if chat_template (?:==|in) ([^:]+):\s+return (\w+_training_\w+)", code):
        if name in [files.get(variable) for variable in re.findall(r"\w+", condition)]:
            return files[returned]
    return name if "endgeneration" in source_of(name) else None


@cache
def template_of(name):
    """On a tokenizer of bytes, with a token for each tag in the template."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    tags = {*TAG.findall(source_of(name)), "<|user|>", "<|system|>", "<|assistant|>"}
    backend.add_tokens([AddedToken(tag, special="|" in tag, normalized=False) for tag in sorted(tags)])
    return ChatTemplate(
        PreTrainedTokenizerFast(
            tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=source_of(name)
        )
    )


def trl_rendering(name, chat):
    try:
        texts, spans = render_jinja_template(
            [chat.messages],
            tools=chat.tools or None,
            chat_template=source_of(name),
            return_assistant_tokens_mask=True,
            bos_token="<s>",
            eos_token="</s>",
            **chat.template_kwargs,
        )
    except Exception:
        return None, []
    return texts[0], spans[0]


def trained_text(text, spans):
    """Without white space around spans: trl also trains a line break after the stop token, which no model writes."""
    merged = []
    for start, end in spans:
        if merged and not text[merged[-1][1] : start].strip():
            merged[-1][1] = end
        elif text[start:end].strip():
            merged.append([start, end])
    return [text[start:end].strip() for start, end in merged]


def faults_of(template, chat, text, spans):
    trained = "".join(text[start:end] for start, end in spans)
    if "GIVEN" in trained:
        yield "trains on what the model is given"
    wanted = re.findall(r"(?:GIVEN|SAID) \w+(?: \d)?", str(chat))
    yield from (f"loses {words}" for words in wanted if words not in (trained if "SAID" in words else text))
    layout = template.layout(chat.template_kwargs)
    # GLM ends a turn with the next role's token. Gemma 4's turn goes on after the words beside a call.
    others = ["</s>", "<|system|>", "SAID words 1"]
    stops = tuple(filter(None, [layout.stop, layout.earlier_stop, template.call_stop, *others]))
    if not all(text[start:end].endswith(stops) for start, end in spans):
        yield "trains no stop token"
    if "<think>" in chat.messages[-1]["content"] and "Last thought." not in trained:
        yield "loses the reasoning"


def test_only_what_the_model_writes_is_trained_through_a_stop_token():
    faults = []
    refused = []
    for name in names():
        for kind, chat in CHATS.items():
            try:
                text, spans = render_with_answers(template_of(name), chat, ReadNotes())
            except BadRecord as error:
                refused.append((name, kind, str(error)))
                continue
            faults += [(name, kind, fault) for fault in faults_of(template_of(name), chat, text, spans)]
    print(f"\n{len(names())} templates, {len(names()) * len(CHATS)} conversations, {len(refused)} refused")
    print("refused:", ", ".join(f"{name} ({kind})" for name, kind, _ in refused))
    assert faults == []
    assert [refusal for refusal in refused if "drops the words beside the call" not in refusal[2]] == []


def compare_with_trl(name, chat):
    """trl's template gets the conversation as atoll adapts it. Where it also changes the text, atoll is run on it."""
    for candidate in (name, marked_name(name)):
        template = template_of(candidate)
        try:
            text, spans = render_with_answers(template, chat, ReadNotes())
        except BadRecord:
            continue
        adapted = template.adapt(chat, ReadNotes())
        as_parts = [{**turn, "content": [{"type": "text", "text": turn["content"]}]} for turn in adapted.messages]
        for messages in (adapted.messages, as_parts):
            their_text, their_spans = trl_rendering(marked_name(name), adapted._replace(messages=messages))
            if text == their_text:
                return compare_masks(trained_text(text, spans), trained_text(text, their_spans))
    if "drops" in refusal_of(name, chat):
        return "refused"
    is_restored = "Last thought." in text and "Last thought." not in trl_rendering(marked_name(name), chat)[0]
    return "trains reasoning that trl drops" if is_restored else "WRONG: another text"


def refusal_of(name, chat):
    try:
        render_with_answers(template_of(name), chat, ReadNotes())
    except BadRecord as error:
        return str(error)
    return ""


def compare_masks(ours, theirs):
    if ours == theirs:
        return "equal"
    if [text.removeprefix("</think>") for text in ours] == [text.removeprefix("</think>") for text in theirs]:
        # trl trains the same tag under GLM-5.1, whose renderings have the same form.
        return "trains the </think> that opens an earlier answer"
    if [re.sub(r"(?s)<think>\s*\w+ thought\.\s*</think>\s*", "", text) for text in ours] == theirs:
        return "trains a row's reasoning though thinking is off by default"
    return f"WRONG: {ours} for {theirs}"


def test_the_mask_is_that_of_trls_marked_template():
    outcomes = defaultdict(list)
    for name in filter(marked_name, names()):
        for kind, chat in CHATS.items():
            outcomes[compare_with_trl(name, chat)].append((name, kind))
    for outcome, cases in outcomes.items():
        print(f"\n{outcome}: {len(cases)} conversations, {len({name for name, _ in cases})} templates", end="")
    marked = set(filter(marked_name, names()))
    unequal = {name for outcome, cases in outcomes.items() if outcome != "equal" for name, _ in cases}
    print(f"\n{len(marked)} templates have a marked one, and {len(marked - unequal)} agree on every conversation")
    print("with no marked template:", ", ".join(sorted({*names()} - marked)))

    assert {outcome: cases for outcome, cases in outcomes.items() if outcome.startswith("WRONG")} == {}
    assert all(
        name.startswith("deepseekv4") for name, _ in outcomes["trains the </think> that opens an earlier answer"]
    )
    assert len(outcomes["equal"]) > 0.95 * sum(map(len, outcomes.values()))
