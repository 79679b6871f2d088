"""Adapters in generate and serve: as the model, and beside it, they give peft's result or are refused."""

import json
import shutil

import pytest
import torch
from peft_adapters import adapted, save_adapter, save_prompted
from served import PROMPTS, assert_greedy, stock_log_p, stock_model

from atoll.core.errors import UserError
from atoll.models.loading import source
from atoll.serving.adapters import open_adapter, read_lora, require_same_base

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
_TEMPLATE = "{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endfor %}"
_TEMPLATE += "{% if add_generation_prompt %}[assistant] {% endif %}"


@pytest.mark.parametrize("kind", ["pissa", "lora on ends"])
def test_generate_takes_an_adapter_and_another_base(kind, generate, family, tmp_path):
    copy = shutil.copytree(family(), tmp_path / "copy")
    expected = save_adapter(tmp_path / "adapter", copy, kind, safe_serialization=False)
    shutil.rmtree(copy)
    outputs = generate(model=tmp_path / "adapter", base=family(), max_tokens=6)["outputs"]
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        assert_greedy(expected, prompt, output["token_ids"])


@pytest.mark.parametrize(("name", "kind"), [("llama", "prefix tuning"), ("gpt2", "prompt tuning")])
def test_generate_takes_virtual_tokens(name, kind, generate, family, tmp_path):
    expected = save_prompted(tmp_path / "adapter", family(name), kind)
    outputs = generate(model=tmp_path / "adapter", max_tokens=6)["outputs"]
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        assert_greedy(expected, prompt, output["token_ids"])


@pytest.mark.parametrize("kind", ["pissa", "olora", "dora", "ia3", "saved head", "lora on ends"])
def test_an_adapter_that_is_more_than_a_sum_is_refused_beside_the_model(kind, family, tmp_path):
    save_adapter(tmp_path, family(), kind)
    with pytest.raises(UserError, match="Give it to --model"):
        read_lora(open_adapter(str(tmp_path)), source.empty_model(source.load_config(family())))


def test_an_adapter_of_another_base_is_refused_and_one_of_a_copy_is_not(family, tmp_path):
    def check(base_name):
        settings = json.loads((tmp_path / "a/adapter_config.json").read_text())
        (tmp_path / "a/adapter_config.json").write_text(json.dumps(settings | {"base_model_name_or_path": base_name}))
        require_same_base(open_adapter(str(tmp_path / "a")), str(family()), family())

    save_adapter(tmp_path / "a", family())
    narrow = source.load_model(family(), torch.bfloat16)
    narrow.save_pretrained(tmp_path / "copy")
    check(str(tmp_path / "copy"))
    check(f"someone/{family().name}")
    for other in (str(family(initializer_range=0.2)), "someone/another-model", str(tmp_path / "gone")):
        with pytest.raises(UserError, match="another model"):
            check(other)


def test_adapters_beside_the_model_bring_their_template_and_trained_rows(serve, family, tmp_path):
    models = {"m": stock_model(family())}
    for kind in ("tokens", "patterns"):
        models[kind], tokenizer = adapted(family(), kind)
        models[kind].save_pretrained(tmp_path / kind, safe_serialization=kind == "tokens")
    plain = tokenizer.chat_template
    tokenizer.chat_template = _TEMPLATE
    tokenizer.save_pretrained(tmp_path / "tokens")
    server = serve(adapters=f"tokens={tmp_path / 'tokens'}").ready()

    def load(name):
        return server.http.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": str(tmp_path / name)})

    assert load("patterns").status_code == 200
    messages = [{"role": "user", "content": "a banana"}]
    for name, model in models.items():
        template = _TEMPLATE if name == "tokens" else plain
        ids = tokenizer.apply_chat_template(messages, chat_template=template, add_generation_prompt=True)["input_ids"]
        body = {"model": name, "messages": messages, "max_tokens": 1, "logprobs": True, "top_logprobs": 20}
        reply = server.http.post("/v1/chat/completions", json=body | {"temperature": 0}).json()
        assert reply["usage"]["prompt_tokens"] == len(ids)
        top = [each["logprob"] for each in reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]]
        assert top == pytest.approx(stock_log_p(model, ids)[-1].topk(20).values.tolist(), abs=1e-4)

    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(tmp_path / "patterns")
    refused = load("patterns")
    assert refused.status_code == 400 and "other tokens" in refused.text
