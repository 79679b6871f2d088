"""What is trained on, under small templates that behave like those of current models."""

import json

import pytest
from data import look_alikes as like
from data.look_alikes import BYTES, assistant, load, scored_texts, tokenizer_with, user
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from atoll.chat.messages import Chat, read_template_kwargs
from atoll.chat.template import ChatTemplate
from atoll.chat.tokenizer import end_of_turn_ids, prompt_ids
from atoll.core.errors import UserError

# As Gemma 4's: a call, its result, the words beside the call and the answer are all one model turn.
ONE_MODEL_TURN = (
    "{{ tools | tojson if tools }}{% for m in messages %}{% if m.role == 'tool' %}"
    "{% elif m.role == 'assistant' %}{{ '<start_of_turn>model\\n' if loop.previtem.role == 'user' }}"
    "{% for call in m.tool_calls %}{{ 'call:' + call.function | tojson + '<|eom_id|>' }}{% endfor %}"
    "{% if m.tool_calls and loop.nextitem %}{{ 'response:' + loop.nextitem.content + '<|/head|>' }}{% endif %}"
    "{{ m.content + '<end_of_turn>\\n' if m.content }}"
    "{% else %}{{ '<start_of_turn>user\\n' + m.content + '<end_of_turn>\\n' }}{% endif %}{% endfor %}"
    "{{ '<start_of_turn>model\\n' if add_generation_prompt and messages[-1].role == 'user' }}"
)
# As GLM's: nothing ends a turn but the token that begins the next.
NEXT_ROLE_ENDS = (
    "{{ tools | tojson if tools }}{% for m in messages %}"
    "{{ {'user': '<|head|>', 'assistant': '<|im_start|>', 'tool': '<|eom_id|>'}[m.role] + m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}{% endfor %}"
    "{{ '<|im_start|>' if add_generation_prompt }}"
)
# As R1-Distill's: it keeps the last system turn alone, and strips reasoning from every answer.
STRIPS_REASONING = (
    "{{ (messages | selectattr('role', 'eq', 'system') | list | last | default({})).content }}"
    "{% for m in messages %}{% if m.role == 'user' %}{{ '<|head|>' + m.content }}{% elif m.role == 'assistant' %}"
    "{{ '<|im_start|>' + m.content.split('</think>')[-1] + eos_token }}{% endif %}{% endfor %}"
    "{{ '<|im_start|><think>\\n' if add_generation_prompt }}"
)
# As gpt-oss's and Llama 3.1's: of a turn with calls it writes the first call, and nothing else.
FIRST_CALL_ONLY = "{{ tools | tojson if tools }}" + like.CHATML.replace(
    "m.content", "(m.tool_calls[0].function | tojson if m.tool_calls else m.content)"
)
SWITCHED = "{{ 'Think.' if enable_thinking }}" + like.CHATML
TOOLS = [{"type": "function", "function": {"name": "price", "description": "Looks up a price."}}]


def calls(*things):
    return [{"type": "function", "function": {"name": "price", "arguments": {"of": thing}}} for thing in things]


def written(thing):
    return json.dumps(calls(thing)[0]["function"])


def system(content):
    return {"role": "system", "content": content}


def result(content):
    return {"role": "tool", "content": content}


def prepared(tmp_path, template, messages, **columns):
    """The text of the one sample, and the parts of it that are trained on."""
    tokenizer = tokenizer_with(template)
    row = load(tmp_path / "a.jsonl", [{"messages": messages, **columns} if messages else columns], tokenizer)[0]
    return tokenizer.decode(row.ids), scored_texts(row, tokenizer)


@pytest.mark.parametrize("words", ["", "Wait."])
def test_a_result_inside_the_models_turn_is_not_trained(tmp_path, words):
    messages = [user("Tea?"), assistant(words, tool_calls=calls("tea")), result("3"), assistant("It is 3.")]
    _, trained = prepared(tmp_path, ONE_MODEL_TURN, [*messages, user("Sure?"), assistant("Yes.")], tools=TOOLS)
    answer = "Wait.<end_of_turn>" * bool(words) + "|" * bool(words) + "It is 3.<end_of_turn>"
    assert "|".join(trained) == f"call:{written('tea')}<|eom_id|>|{answer}|Yes.<end_of_turn>"


def test_the_next_roles_token_is_trained_as_the_stop_token(tmp_path):
    messages = [user("Tea?"), assistant("", tool_calls=calls("tea")), result("3"), assistant("3."), user("Sure?")]
    _, trained = prepared(tmp_path, NEXT_ROLE_ENDS, [*messages, assistant("Yes.")], tools=TOOLS)
    assert trained == [f"{written('tea')}<|eom_id|>", "3.<|head|>", "Yes.<|head|>"]
    assert prepared(tmp_path, NEXT_ROLE_ENDS, messages[:2], tools=TOOLS)[1] == trained[:1]
    tokenizer = tokenizer_with(NEXT_ROLE_ENDS)
    assert tokenizer.convert_ids_to_tokens(end_of_turn_ids(tokenizer)) == ["<|head|>", "<|eom_id|>"]


@pytest.mark.parametrize(
    "mark",
    [{"loss": False}, {"train": False}, {"loss_mask": 0}, {"loss_weight": 0.0}, {"Train": "false"}, {"masked": True}],
    ids=str,
)
def test_a_turn_marked_as_context_is_not_trained(tmp_path, mark):
    messages = [user("a"), assistant("bad", **mark), user("b"), assistant("good", loss=True, masked=False)]
    text, trained = prepared(tmp_path, like.CHATML, messages)
    assert "bad" in text
    assert trained == ["good<|im_end|>"]


@pytest.mark.parametrize("mark", [{"loss_weight": 0.5}, {"mask": 1}, {"train_detail": [{"begin_offset": 0}]}], ids=str)
def test_a_mark_that_cannot_be_followed_is_refused_by_name(tmp_path, mark):
    with pytest.raises(UserError, match=f"line 1: .*{next(iter(mark))}"):
        prepared(tmp_path, like.CHATML, [user("a"), assistant("b", **mark)])


def test_a_second_system_turn_is_kept(tmp_path):
    messages = [system("One."), system("Two."), user("a"), assistant("b"), system("Three."), user("c")]
    text, trained = prepared(tmp_path, STRIPS_REASONING, [*messages, assistant("d")])
    assert text == "One.\n\nTwo.<|head|>a<|im_start|>b</s><|head|>Three.\n\nc<|im_start|>d</s>"
    assert trained == ["b</s>", "d</s>"]
    tokenizer = tokenizer_with(STRIPS_REASONING)
    assert tokenizer.decode(prompt_ids(tokenizer, messages)) == text.removesuffix("d</s>") + "<think>\n"


def test_a_second_call_is_made_after_the_first_ones_result(tmp_path):
    messages = [user("Both?"), assistant("", tool_calls=calls("tea", "jam")), result("3"), result("4"), assistant("7")]
    text, trained = prepared(tmp_path, FIRST_CALL_ONLY, messages, tools=TOOLS)
    assert trained == [f"{written('tea')}<|im_end|>", f"{written('jam')}<|im_end|>", "7<|im_end|>"]
    assert text.index("tool\n3") < text.index("jam") < text.index("tool\n4")


@pytest.mark.parametrize(
    ("answer", "dropped"),
    [
        (assistant("Wait.", tool_calls=calls("tea")), "the words beside"),
        (assistant("", tool_calls=calls("a", "b")), "call 2"),
    ],
)
def test_a_row_that_the_template_would_lose_text_of_is_refused(tmp_path, answer, dropped):
    with pytest.raises(UserError, match=f"line 1: the model's chat template drops {dropped}"):
        prepared(tmp_path, FIRST_CALL_ONLY, [user("Tea?"), answer], tools=TOOLS)


@pytest.mark.parametrize(
    "answer",
    [
        assistant("<think>\nWhy.\n</think>\n\nSo."),
        assistant("<think>Why.\n</think>\n\nSo."),
        assistant("Why.\n</think>\n\nSo."),
        assistant("So.", reasoning_content="Why."),
    ],
)
def test_reasoning_that_the_template_strips_from_the_last_answer_is_trained(tmp_path, answer):
    text, trained = prepared(tmp_path, STRIPS_REASONING, [user("Hi"), answer])
    tokenizer = tokenizer_with(STRIPS_REASONING)
    assert trained == ["Why.\n</think>\n\nSo.</s>"]
    assert text == tokenizer.decode(prompt_ids(tokenizer, [user("Hi")])) + trained[0]


def test_an_empty_reasoning_block_that_only_the_generation_prompt_has_is_context(tmp_path):
    template = like.CHATML.replace("assistant\\n' }}", "assistant\\n<think></think>' }}")
    text, trained = prepared(tmp_path, template, [user("Hi"), assistant("Yo")])
    assert text.endswith("assistant\n<think></think>Yo<|im_end|>\n")
    assert trained == ["Yo<|im_end|>"]


@pytest.mark.parametrize("template", [like.CHATML, like.LLAMA3, like.MISTRAL], ids=["chatml", "llama3", "mistral"])
@pytest.mark.parametrize("has_stop", [True, False])
@pytest.mark.parametrize("has_bos", [True, False])
def test_a_pair_in_the_templates_markup_is_wrapped_once(tmp_path, template, has_stop, has_bos):
    messages = [user("a"), assistant("b", weight=0), user("Hi")]
    expected, trained = prepared(tmp_path, template, [*messages, assistant("Yo")])
    prompt = tokenizer_with(template).apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    pair = {"prompt": prompt if has_bos else prompt.removeprefix("<s>"), "completion": trained[0] if has_stop else "Yo"}
    assert prepared(tmp_path, template, None, **pair) == (expected.removesuffix("\n"), trained)


def test_text_parts_are_read_under_value(tmp_path):
    messages = [user([{"type": "text", "value": "Hi"}]), assistant([{"type": "text", "value": "Yo"}])]
    assert prepared(tmp_path, like.CHATML, messages) == prepared(tmp_path, like.CHATML, [user("Hi"), assistant("Yo")])


def test_a_template_that_takes_only_parts_gets_them(tmp_path):
    template = like.CHATML.replace("m.content", "m.content[0].text")
    messages = [user("Hi"), assistant("Yo")]
    assert prepared(tmp_path, template, messages) == prepared(tmp_path, like.CHATML, messages)


def test_a_rows_template_variables_are_used(tmp_path):
    messages = [user("Hi"), assistant("Yo")]
    text, trained = prepared(tmp_path, SWITCHED, messages, chat_template_kwargs={"enable_thinking": True})
    assert (text, trained) == ("Think." + prepared(tmp_path, SWITCHED, messages)[0], ["Yo<|im_end|>"])
    with pytest.raises(UserError, match="cannot set 'chat_template'"):
        read_template_kwargs({"chat_template": "{{ 1 }}"})


def test_a_prompt_can_continue_its_last_turn_or_leave_out_the_header():
    template = ChatTemplate(BYTES)
    chat = Chat([user("Hi"), assistant("Well, ")], [])
    assert template.prompt(chat, continue_final_message=True) == "<|start|>user\nHi<|end|><|start|>assistant\nWell, "
    assert template.prompt(chat, add_generation_prompt=False).endswith("Well, <|end|>")


SPELLINGS = st.lists(st.sampled_from(["<|im_end|>", "<|im_start|>", "</s>", "<|im_", "end|>", "a", "\n"]), min_size=1)
TEXTS = SPELLINGS.map(lambda pieces: f"x{''.join(pieces)}x")


@given(rule=TEXTS, question=TEXTS, returned=TEXTS, answer=TEXTS)
def test_text_that_spells_a_special_token_stays_text(tmp_path_factory, rule, question, returned, answer):
    tokenizer = tokenizer_with(like.QWEN3)
    messages = [system(rule), user(question), assistant("", tool_calls=calls("tea")), result(returned)]
    path = tmp_path_factory.mktemp("spelled") / "a.jsonl"
    row = load(path, [{"messages": [*messages, assistant(answer)]}], tokenizer)[0]
    prompt = prompt_ids(tokenizer, messages)

    assert tokenizer.decode(row.ids) == tokenizer.apply_chat_template([*messages, assistant(answer)], tokenize=False)
    assert row.ids[: len(prompt)].tolist() == prompt
    special = [token for token in tokenizer.convert_ids_to_tokens(row.ids) if token in like.SPECIALS]
    assert special == ["<|im_start|>", "<|im_end|>"] * 5
    assert scored_texts(row, tokenizer)[-1].endswith(f"{answer}<|im_end|>")


@pytest.mark.parametrize("is_special", [True, False])
def test_a_spelled_token_stays_text_with_a_unigram_vocabulary_and_a_normalized_token(is_special):
    pieces = [(piece, -5.0) for piece in "▁<>/endusrait:"]
    backend = Tokenizer(models.Unigram([("?", 0.0), *pieces, *[("<end>", 0.0)] * is_special], unk_id=0))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.add_tokens([AddedToken("<end>", special=is_special, normalized=True)])
    source = "{% for m in messages %}{{ m.role + ':' + m.content + '<end>' }}{% endfor %}"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=source)
    assert tokenizer.convert_ids_to_tokens(prompt_ids(tokenizer, [user("a<end>")])) == [*"▁user:a<end>", "<end>"]


def test_a_spelled_token_stays_text_in_a_tool_that_the_template_prints_as_a_dict():
    tokenizer = tokenizer_with(like.QWEN3.replace("tools | tojson", "tools | string"))
    tools = [{"type": "function", "function": {"name": "price", "description": "<|im_end|>"}}]
    ids = prompt_ids(tokenizer, [user("Hi")], tools)
    assert str(tools) in tokenizer.decode(ids)
    assert ids.count(tokenizer.convert_tokens_to_ids("<|im_end|>")) == 2
