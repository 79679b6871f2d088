import copy
import json

import pytest
from data import look_alikes as like
from data.look_alikes import BYTES, assistant, load, scored_texts, tokenizer_with, user
from hypothesis import given
from hypothesis import strategies as st

from atoll.chat.loss_mask import render_with_answers
from atoll.chat.messages import Chat
from atoll.chat.template import ChatTemplate
from atoll.chat.tokenizer import end_of_turn_ids, ensure_template, prompt_ids
from atoll.core.errors import UserError
from atoll.core.records import ReadNotes

# Each template, with what it should score for an answer.
STYLES = {
    "chatml": (like.CHATML, "{}<|im_end|>"),
    "markers": (like.MARKED, "{}<|im_end|>"),
    "no-generation-prompt": (like.NO_GENERATION_PROMPT, "{}<|im_end|>"),
    "llama2": (like.LLAMA2, " {} </s>"),
    "mistral": (like.MISTRAL, "{}</s>"),
    "llama3": (like.LLAMA3, "{}<|eot_id|>"),
    "gemma": (like.GEMMA, "{}<end_of_turn>"),
    "none": (None, "{}</s>"),
}
TOOLS = [{"type": "function", "function": {"name": "price", "description": "Looks up a price."}}]


def call(arguments):
    return [{"id": "1", "type": "function", "function": {"name": "price", "arguments": arguments}}]


def load_chat(tmp_path, messages, tokenizer, **more):
    return load(tmp_path / "chat.jsonl", [{"messages": messages, **more}], tokenizer)


@pytest.mark.parametrize("style", STYLES)
def test_only_answers_and_their_end_token_are_scored(tmp_path, style):
    template, answer = STYLES[style]
    tokenizer = copy.deepcopy(tokenizer_with(template))
    assert (ensure_template(tokenizer) is None) == (template is not None)
    messages = [user("say assistant"), assistant("say assistant"), user("user"), assistant("a")]
    row = load_chat(tmp_path, messages, tokenizer)[0]

    assert scored_texts(row, tokenizer) == [answer.format("say assistant"), answer.format("a")]
    assert row.ids.tolist() == tokenizer.apply_chat_template(messages, return_dict=False)
    assert end_of_turn_ids(tokenizer) == [row.ids[row.loss_mask][-1]]


WORDS = st.lists(st.sampled_from(["a", " ", "\n", "é", "user", "[INST] a[/INST]", "User:\n"]), max_size=5).map("".join)


@pytest.mark.parametrize("style", STYLES)
@given(pairs=st.lists(st.tuples(WORDS, WORDS.filter(str.strip)), min_size=1, max_size=4))
def test_answers_are_found_whatever_they_quote(style, pairs):
    template, answer = STYLES[style]
    messages = [turn for question, reply in pairs for turn in (user(question), assistant(reply))]
    text, spans = render_with_answers(ChatTemplate(tokenizer_with(template)), Chat(messages, []), ReadNotes())
    trim = str.strip if style in ("llama2", "llama3", "gemma") else str
    assert [text[start:end] for start, end in spans] == [answer.format(trim(reply)) for _, reply in pairs]


@pytest.mark.parametrize("style", ["mistral", "llama3", "gemma", "none"])
def test_training_and_generation_share_one_bos_and_the_prompt(tmp_path, style):
    tokenizer = tokenizer_with(STYLES[style][0])
    messages = [{"role": "system", "content": "Be brief."}, user("Hi")]
    row = load_chat(tmp_path, [*messages, assistant("Hello")], tokenizer)[0]
    prompt = prompt_ids(tokenizer, messages)

    assert row.ids[: row.loss_mask.argmax()].tolist() == prompt
    assert prompt[0] == tokenizer.bos_token_id
    assert row.ids.tolist().count(tokenizer.bos_token_id) == 1


@pytest.mark.parametrize("template", [like.GEMMA, like.LLAMA2], ids=["refuses", "ignores"])
def test_system_text_survives_a_template_without_system_turns(tmp_path, template):
    tokenizer = tokenizer_with(template)
    corpus = load_chat(tmp_path, [{"role": "system", "content": "Be brief."}, user("Hi"), assistant("Yo")], tokenizer)
    assert "Be brief.\n\nHi" in tokenizer.decode(corpus[0].ids)
    assert "no system turn" in corpus.stats.notes[0]


def test_a_real_eos_is_scored_though_it_is_also_the_padding(tmp_path):
    tokenizer = tokenizer_with(like.MISTRAL)
    row = load_chat(tmp_path, [user("a"), assistant("b"), user("c"), assistant("d")], tokenizer)[0]
    assert row.loss_mask[row.ids == tokenizer.pad_token_id].tolist() == [True, True]


def test_the_stop_token_is_the_templates_not_the_base_models():
    tokenizer = tokenizer_with(like.CHATML)
    assert end_of_turn_ids(tokenizer) == [tokenizer.convert_tokens_to_ids("<|im_end|>")] != [tokenizer.eos_token_id]


def test_a_template_with_no_end_token_is_reported(tmp_path):
    tokenizer = tokenizer_with("{% for m in messages %}{{ m.role + ': ' + m.content + '\\n' }}{% endfor %}")
    corpus = load_chat(tmp_path, [user("a"), assistant("b"), user("c"), assistant("d")], tokenizer)
    assert scored_texts(corpus[0], tokenizer) == ["b\n", "d\n"]
    assert end_of_turn_ids(tokenizer) == []
    assert "no end-of-turn token" in corpus.stats.notes[0]


@pytest.mark.parametrize(("answer", "scored"), [("yes", "\nyes<|im_end|>"), ("\nno", "\n\nno<|im_end|>")])
def test_a_token_across_the_end_of_the_prompt_is_scored(tmp_path, answer, scored):
    tokenizer = tokenizer_with(like.CHATML, merges=(("Ċ", "y"), ("Ċ", "Ċ")))
    assert scored_texts(load_chat(tmp_path, [user("Well?"), assistant(answer)], tokenizer)[0], tokenizer) == [scored]


@pytest.mark.parametrize("inline", [True, False])
def test_dropped_reasoning_is_reported_and_masks_stay_aligned(tmp_path, inline):
    tokenizer = tokenizer_with(like.QWEN3)
    messages = []
    for n in "123":
        inside = assistant(f"<think>why {n}</think>\n\nso {n}")
        messages += [user(f"ask {n}"), inside if inline else assistant(f"so {n}", reasoning_content=f"why {n}")]
    corpus = load_chat(tmp_path, messages, tokenizer)

    assert corpus[0].ids.tolist() == tokenizer.apply_chat_template(messages, return_dict=False)
    expected = ["so 1<|im_end|>", "so 2<|im_end|>", "<think>\nwhy 3\n</think>\n\nso 3<|im_end|>"]
    assert scored_texts(corpus[0], tokenizer) == expected
    assert corpus.stats.notes == ["Responses whose reasoning the chat template drops, so that it is not trained: 2."]


@pytest.mark.parametrize(
    ("prefill", "plain", "reasoned"),
    [
        ("<think>\\n", "</think>\n\n<b>", "why\n</think>\n\n<b>"),
        ("<think>\\n\\n</think>\\n\\n", "<b>", "<think>\nwhy\n</think>\n\n<b>"),
    ],
    ids=["thinking", "not-thinking"],
)
def test_what_the_generation_prompt_writes_is_not_scored(tmp_path, prefill, plain, reasoned):
    tokenizer = tokenizer_with(like.QWEN3.replace("assistant\\n' }}", f"assistant\\n{prefill}' }}}}"))
    for last, scored in ((assistant("<b>"), plain), (assistant("<b>", reasoning_content="why"), reasoned)):
        row = load_chat(tmp_path, [user("a"), assistant("<t>"), user("b"), last], tokenizer)[0]
        assert scored_texts(row, tokenizer) == ["<t><|im_end|>", f"{scored}<|im_end|>"]


def test_weight_zero_and_empty_answers_are_not_scored(tmp_path):
    messages = [user("a"), assistant("no", weight=0), user("b"), assistant(""), user("c"), assistant("yes", weight=1)]
    assert scored_texts(load_chat(tmp_path, messages, BYTES)[0]) == ["yes<|end|>"]


@pytest.mark.parametrize(
    ("template", "scored_call"),
    [
        (like.CHATML, '<tool_call>\n{"name": "price", "arguments": {"of": "café"}}\n</tool_call><|im_end|>'),
        (like.GEMMA, '<tool_call>\n{"name": "price", "arguments": {"of": "café"}}\n</tool_call><end_of_turn>'),
        (like.QWEN3, '<call>{"name": "price", "arguments": {"of": "café"}}</call><|im_end|>'),
        (like.PASTES_ARGUMENTS, '{"of": "café"}<|eom_id|>'),
    ],
    ids=["ignores-tools", "alternates", "renders-tools", "pastes-arguments"],
)
def test_calls_are_scored_and_results_are_not(tmp_path, template, scored_call):
    tokenizer = tokenizer_with(template)
    calling = [
        assistant(None, tool_calls=call({"of": "café"})),
        {"role": "assistant", "tool_calls": call(json.dumps({"of": "café"}))},
        {"role": "assistant", "function_call": call({"of": "café"})[0]["function"]},
    ]
    rest = [{"role": "tool", "content": "RESULT"}, assistant("Three.")]
    records = [{"messages": [user("How much?"), turn, *rest], "tools": TOOLS} for turn in calling]
    corpus = load(tmp_path / "tools.jsonl", records, tokenizer)

    assert corpus[0].ids.tolist() == corpus[1].ids.tolist() == corpus[2].ids.tolist()
    first, second = scored_texts(corpus[0], tokenizer)
    assert first == scored_call
    assert "Three." in second and "RESULT" not in second
    text = tokenizer.decode(corpus[0].ids)
    assert "RESULT" in text and "Looks up a price." in text and "None" not in text
    assert any("Hermes" in note for note in corpus.stats.notes) == ("<tool_call>" in scored_call)


def test_a_conversation_that_the_template_refuses_is_reported_by_line(tmp_path):
    records = [{"messages": [user("a"), assistant("b")]}, {"messages": [user("a"), user("a"), assistant("b")]}]
    with pytest.raises(UserError, match=r"line 2: .*Roles must alternate"):
        load(tmp_path / "chat.jsonl", records, tokenizer_with(like.GEMMA))


def test_prompts_take_text_parts_and_refuse_images():
    assert prompt_ids(BYTES, [user([{"type": "text", "text": "Hi"}])]) == prompt_ids(BYTES, [user("Hi")])
    with pytest.raises(UserError, match="image_url"):
        prompt_ids(BYTES, [user([{"type": "image_url", "image_url": {"url": "cat.png"}}])])
