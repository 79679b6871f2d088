"""Every field of OpenAI's and vLLM's requests is honoured, refused by name, or changes nothing."""

import json
import re
import shutil

import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as ChatParams
from openai.types.completion_create_params import CompletionCreateParamsStreaming as TextParams
from served import END, TOKENIZER, Server, ids_of, recite
from tokenizers.processors import TemplateProcessing

from atoll.models.loading.presets import byte_tokenizer
from atoll.serving.api.bodies import ChatCompletionBody, CompletionBody
from atoll.serving.api.unsupported import UNSUPPORTED

START, SUPPRESSED = 256, TOKENIZER.encode("#")[0]
HELLO = [{"role": "user", "content": "Hello"}]
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
    "{% if style or reasoning_effort or documents %}"
    "[[{{ style }};{{ reasoning_effort }};{{ enable_thinking }};{{ documents[0].text if documents }}]]{% endif %}"
)
VLLM_FIELDS = [
    *("use_beam_search", "top_k", "min_p", "repetition_penalty", "length_penalty", "stop_token_ids"),
    *("include_stop_str_in_output", "ignore_eos", "min_tokens", "skip_special_tokens"),
    *("spaces_between_special_tokens", "truncate_prompt_tokens", "allowed_token_ids", "bad_words", "prompt_logprobs"),
    *("prompt_embeds", "add_special_tokens", "structured_outputs", "priority", "request_id", "logits_processors"),
    *("echo", "return_tokens_as_token_ids", "return_token_ids", "cache_salt", "kv_transfer_params", "vllm_xargs"),
    *("chat_template", "best_of", "guided_json", "guided_regex", "guided_choice", "guided_grammar"),
    *("guided_whitespace_pattern", "guided_decoding_backend"),
]
VLLM_CHAT_FIELDS = [
    *("add_generation_prompt", "continue_final_message", "documents", "chat_template_kwargs", "mm_processor_kwargs"),
]
WITHOUT_EFFECT = {
    "user": "someone",
    "metadata": {"a": "b"},
    "store": False,
    "service_tier": "auto",
    "safety_identifier": "someone",
    "prediction": {"type": "content", "content": "Hi"},
    "prompt_cache_key": "a",
    "prompt_cache_options": {"mode": "implicit"},
    "prompt_cache_retention": "24h",
    "length_penalty": 2.0,
    "spaces_between_special_tokens": False,
    "priority": 1,
    "request_id": "a",
    "mm_processor_kwargs": {"crops": 4},
    "guided_decoding_backend": "outlines",
}


@pytest.fixture(scope="module")
def server(family, tmp_path_factory):
    root, tokenizer = tmp_path_factory.mktemp("fields"), byte_tokenizer()
    folder = shutil.copytree(family(), root / "model")
    tokenizer.chat_template = TEMPLATE
    tokenizer.bos_token = "<|start|>"
    processor = TemplateProcessing("<|start|> $A", special_tokens=[("<|start|>", START)])
    tokenizer.backend_tokenizer.post_processor = processor
    tokenizer.save_pretrained(folder)
    saved = {"eos_token_id": END, "do_sample": False, "suppress_tokens": [SUPPRESSED], "max_new_tokens": 40}
    (folder / "generation_config.json").write_text(json.dumps(saved))
    started = Server(root / "log", [recite], model=folder, context=300)
    yield started.ready()
    errors = started.errors
    started.end()
    assert "Traceback" not in errors


def post(server, **fields):
    if "prompt" in fields:
        return server.http.post("/v1/completions", json=fields)
    return server.http.post("/v1/chat/completions", json={"messages": HELLO} | fields)


@pytest.fixture
def ask(server):
    def ask(content=None, **fields):
        messages = {"messages": [{"role": "user", "content": content}]} if content else {}
        reply = post(server, **messages | fields)
        assert reply.status_code == 200, reply.text
        choice = reply.json()["choices"][0]
        text = choice["text"] if "text" in choice else choice["message"]["content"]
        return choice | reply.json()["usage"] | {"text": text, "ending": (text, choice["finish_reason"])}

    return ask


def test_every_field_has_been_decided_on():
    for body, fields in (
        (CompletionBody, [*TextParams.__annotations__, *VLLM_FIELDS]),
        (ChatCompletionBody, [*ChatParams.__annotations__, *VLLM_FIELDS, *VLLM_CHAT_FIELDS]),
    ):
        assert set(fields) <= {*body.model_fields, *UNSUPPORTED, *WITHOUT_EFFECT}


def test_fields_and_values_that_change_nothing_are_accepted(ask):
    neutral = {name: values[0] for name, values in UNSUPPORTED.items() if values and name != "tools"}
    assert ask(**WITHOUT_EFFECT, **neutral, unheard_of=1)["text"] == ask()["text"]


def test_unsupported_fields_are_refused_by_name(server):
    for route, body in (({}, ChatCompletionBody), ({"prompt": "a"}, CompletionBody)):
        for name in UNSUPPORTED.keys() - body.model_fields.keys():
            error = post(server, **route, **{name: 2}).json()["error"]
            assert error["param"] == name and name in error["message"]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"prompt_logprobs": 0}, "prompt_logprobs"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"best_of": 3}, "best_of"),
        ({"stop_token_ids": [10**30]}, "stop_token_ids"),
        ({"allowed_token_ids": []}, "allowed_token_ids"),
        ({"allowed_token_ids": [SUPPRESSED]}, "No token can come next"),
        ({"bad_words": [" "]}, "bad_words"),
        ({"bad_words": ["x" * 200] * 100}, "bad_words has more than"),
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens"),
        ({"min_tokens": 5, "guided_choice": ["a"]}, "min_tokens"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
        ({"reasoning_effort": "some"}, "reasoning_effort"),
        ({"guided_choice": []}, "guided_choice"),
        ({"guided_choice": ["<|end|>"]}, "special token"),
        ({"guided_choice": ["a"], "guided_regex": "b"}, "guided_regex and guided_choice"),
        ({"guided_json": "{nope"}, "guided_json"),
        ({"guided_regex": "(a"}, "cannot be followed"),
        ({"guided_grammar": "root ::= ("}, "cannot be followed"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structural_tag"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_values_are_refused_by_name(server, fields, words):
    reply = post(server, **fields)
    assert reply.status_code == 400 and words in reply.json()["error"]["message"]


def test_template_variables_reach_the_template(ask):
    assert ask(chat_template_kwargs={"style": "terse"}, documents=[{"text": "A"}])["text"] == "terse;;;A"
    assert ask(reasoning_effort="low")["text"] == ";low;True;"
    assert ask(reasoning_effort="none")["text"] == ";none;False;"
    assert ask(reasoning_effort="low", chat_template_kwargs={"enable_thinking": False})["text"] == ";low;False;"


def test_a_chat_may_end_inside_or_after_its_last_turn(ask):
    messages = [*HELLO, {"role": "assistant", "content": "Well"}]
    begun = "<|start|>user\nHello<|end|><|start|>assistant\nWell"
    for fields, text in (
        ({"continue_final_message": True}, begun),
        ({"continue_final_message": True, "add_generation_prompt": False}, begun),
        ({"add_generation_prompt": False}, f"{begun}<|end|>"),
        ({"continue_final_message": True, "add_special_tokens": True}, f"<|start|>{begun}"),
    ):
        chat, plain = ask(messages=messages, max_tokens=8, **fields), ask(prompt=TOKENIZER.encode(text), max_tokens=8)
        assert (chat["text"], chat["prompt_tokens"]) == (plain["text"], plain["prompt_tokens"])


def test_a_prompt_may_go_without_its_bos_or_its_beginning(ask):
    def ids(**fields):
        return ids_of(ask(prompt="abc", max_tokens=0, echo=True, logprobs=0, **fields))

    assert ids() == [START, *TOKENIZER.encode("abc")]
    assert ids(add_special_tokens=False) == TOKENIZER.encode("abc")
    assert ids(truncate_prompt_tokens=2) == TOKENIZER.encode("bc")
    assert ask(prompt="a" * 400, truncate_prompt_tokens=-1, max_tokens=3)["prompt_tokens"] == 297


def test_stops(ask):
    comma = TOKENIZER.encode(",")
    assert ask("[[red, fox]]", stop_token_ids=comma)["ending"] == ("red", "stop")
    assert ask("[[red, fox]]", stop_token_ids=comma, ignore_eos=True)["ending"] == ("red", "stop")
    assert ask("[[red, fox]]", stop_token_ids=comma, include_stop_str_in_output=True)["text"] == "red,"
    assert ask("[[red, fox]]", stop="d,", include_stop_str_in_output=True)["text"] == "red,"
    assert ask("[[a, b, c]]", stop=",", min_tokens=2)["text"] == "a, b"
    assert ask("[[a]]", min_tokens=6, max_tokens=6)["completion_tokens"] == 6


def test_special_tokens_stop_and_show(ask):
    prompt = "[[red<|start|>fox]]"
    assert ask(prompt=prompt)["text"] == "redfox"
    assert ask(prompt=prompt, stop="<|start|>")["ending"] == ("red", "stop")
    assert ask(prompt=prompt, stop="<|end|>", ignore_eos=True)["ending"] == ("redfox", "stop")
    assert ask(prompt=prompt, skip_special_tokens=False)["text"] == "red<|start|>fox"


def test_bans_and_the_models_defaults(ask):
    assert re.fullmatch("(?s)a fo[^x].*", ask("[[a fox]]", bad_words=["fox"], max_tokens=5)["text"])
    assert set(ask(allowed_token_ids=TOKENIZER.encode("ab"), temperature=5, seed=0)["text"]) == {"a", "b"}
    assert "#" not in ask("[[a#b]]")["text"]
    assert ask(ignore_eos=True)["completion_tokens"] == 40
    assert ask(prompt="a", ignore_eos=True)["completion_tokens"] == 16


def test_min_p_and_a_seed_of_minus_one(ask):
    assert ask(temperature=1, min_p=1)["text"] == ask()["text"] != ask(temperature=1, seed=0)["text"]
    assert len({ask(temperature=2, seed=-1, ignore_eos=True)["text"] for _ in range(3)}) == 3


SCHEMA = {"type": "array", "items": {"enum": [1, 2]}, "minItems": 2, "maxItems": 2}


@pytest.mark.parametrize(
    ("kind", "value", "pattern"),
    [
        ("choice", ["yes", "yes, é", 'a "b"\n.*'], r'yes|yes, é|a "b"\n\.\*'),
        ("regex", r"[0-9]{3}/[a-c]+\.", r"[0-9]{3}/[a-c]+\."),
        ("json", SCHEMA, r"\[[12], [12]\]"),
        ("json", json.dumps(SCHEMA), r"\[[12], [12]\]"),
        ("grammar", 'root ::= "x=" digit digit\ndigit ::= [0-9]', "x=[0-9]{2}"),
        ("grammar", 'start: "x=" DIGITS\nDIGITS: /[0-9]{2}/', "x=[0-9]{2}"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_structured_output_in_both_of_vllms_spellings(ask, kind, value, pattern):
    for fields in ({f"guided_{kind}": value}, {"structured_outputs": {kind: value}, "prompt": "a"}):
        choice = ask(**fields, temperature=2, seed=0, max_tokens=100)
        assert re.fullmatch(pattern, choice["text"]) and choice["finish_reason"] == "stop"


def test_each_chunk_can_carry_the_usage_so_far(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    lines = post(server, prompt="[[abc]]", stream=True, stream_options=options).text.split("\n\n")[:-2]
    counts = [json.loads(line.removeprefix("data: "))["usage"]["completion_tokens"] for line in lines]
    assert counts == sorted(counts) and counts[0] and counts[-2:] == [4, 4]


def test_litellm_and_langchain_recognise_a_prompt_that_is_too_long(server):
    for fields in ({"prompt": "a" * 300}, {"messages": [{"role": "user", "content": "a" * 10**6}]}):
        error = post(server, **fields).json()["error"]
        assert error["code"] == "context_length_exceeded" and "prompt is too long" in error["message"]
        assert "This model's maximum context length is 300 tokens" in error["message"]
