"""LoRA trains the rows of a stop token that the base model has not learned, and of added tokens."""

import json

import pytest
import tiers
import torch
from alike import STEPS
from families import assert_same_weights, final_weights, save_model, stock_loss, tiny_model
from peft_adapters import assert_same_logits, save_base_model, stock_peft
from processes import column
from results import assert_matches
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from atoll.config.train import EvalConfig
from atoll.models.adapters.untrained_tokens import has_not_learned_to_stop_at
from atoll.models.adapters.vocabulary_growth import add_tokens
from atoll.models.loading.presets import byte_tokenizer
from atoll.training.job import open_inputs

END = 257
pytestmark = pytest.mark.filterwarnings("ignore:::peft")


def trained_tokens(run):
    return json.loads((run / "adapter/adapter_config.json").read_text())["trainable_token_indices"]


@torch.no_grad()
def chance_to_stop(model, row):
    ids = torch.from_numpy(row.ids)
    last = int((ids == END).nonzero()[-1])
    return model(input_ids=ids[None, :last]).logits[0, -1].softmax(-1)[END].item()


@pytest.mark.parametrize("family", ["llama", "mistral"], ids=["tied", "untied"])
def test_lora_on_a_base_model_learns_to_stop(family, train, tmp_path):
    base = save_base_model(tmp_path / "base", family)
    data = tmp_path / "data.jsonl"
    data.write_text(json.dumps({"prompt": "Hi", "completion": "Yo"}))
    row = open_inputs(EvalConfig(model=base)).read(str(data))[0]
    options = {"model": base, "data": data, "lora": 4, "steps": 30, "lr": 0.03}
    frozen = train("frozen", train_tokens="none", **options)
    run = train(**options)
    assert chance_to_stop(stock_peft(frozen / "adapter"), row) < 0.1
    assert chance_to_stop(stock_peft(run / "adapter"), row) > 0.9
    assert_same_logits(AutoModelForCausalLM.from_pretrained(run / "model"), stock_peft(run / "adapter"))
    before = load_file(base / "model.safetensors")["model.embed_tokens.weight"]
    assert final_weights(run)["model.embed_tokens.weight"][:END].equal(before[:END])


@pytest.mark.parametrize("family", ["llama", "gemma2", "phi", "granite", "gpt2", "mamba"])
def test_trained_rows_get_the_gradient_of_pefts_trainable_tokens(family, chats, train, tmp_path):
    base = save_model(tmp_path / "base", family)
    options = {"model": base, "lora": 4, "train_tokens": "97,257", "batch": 9, "optimizer": "sgd", "dropout": False}
    options |= {"steps": 1, "warmup": 1, "clip": 0}
    expected = stock_peft(train("start", lr=0, **options) / "adapter", is_trainable=True)
    corpus = open_inputs(EvalConfig(model=base)).read(str(chats))
    (stock_loss(expected, [corpus[index] for index in range(9)]) / corpus.stats.scored_tokens).backward()
    torch.optim.SGD([p for p in expected.parameters() if p.requires_grad], lr=0.5).step()
    assert_same_logits(stock_peft(train(lr=0.5, **options) / "adapter"), expected)


def test_a_model_that_knows_its_stop_token_gets_a_plain_adapter(train, tmp_path):
    assert trained_tokens(train(model=save_model(tmp_path / "base", "mistral"), lora=4, steps=1)) is None


@pytest.mark.parametrize("sign", ["none", "zero", "mean", "like a reserved token's", "no stop token"])
def test_signs_of_an_untrained_stop_token(sign, tmp_path):
    model, tokenizer = tiny_model("mistral"), byte_tokenizer()
    head = model.lm_head.weight.detach()
    rows = {"zero": 0, "mean": head[:END].mean(0), "like a reserved token's": head[256] + 0.01 * head[3]}
    head[END] = rows.get(sign, head[END])
    model.save_pretrained(tmp_path)
    token = 256 if sign == "no stop token" else END
    assert has_not_learned_to_stop_at(token, tmp_path, model.config, tokenizer) == (sign != "none")


def test_a_run_that_began_without_trained_rows_resumes_without_them(train, tmp_path):
    options = {"model": save_base_model(tmp_path / "base"), "lora": 4, "schedule": "constant", "warmup": 0}
    run = train(steps=1, train_tokens="none", **options)
    assert "train_tokens" not in json.loads((run / "run.json").read_text())["identity"]
    train(steps=2, **options)
    assert column(run, "step") == [1, 2]
    assert trained_tokens(run) is None


@pytest.mark.parametrize("family", ["llama", "phi", "gemma2"])
def test_rows_are_trained_with_layer_wise_offloading(family, train, tmp_path, monkeypatch):
    options = STEPS | {"model": save_model(tmp_path / "base", family), "lora": 4, "train_tokens": "97,257"}
    whole = train("whole", **options)
    tiers.force(monkeypatch.setattr)
    run = train(memory="8GB", **options)
    assert_matches(run, whole)
    assert_same_weights(run, whole, 2e-5)


def test_zeroth_order_training_moves_the_rows(train, tmp_path):
    run = train(model=save_base_model(tmp_path / "base"), lora=4, optimizer="zo", steps=2, zo_directions=2)
    assert final_weights(run)["model.embed_tokens.weight"][END].any()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layout", "options"),
    [("llama", "tp=2,pp=2", {}), ("mistral", "fsdp=2,pp=2", {"spread_vocabulary": True}), ("phi", "cp=2", {})],
)
def test_rows_are_trained_in_a_layout(family, layout, options, compare):
    compare(family, layout, shared={"lora": 4, "train_tokens": "97,257"}, **options)


@pytest.mark.parametrize(("family", "lora"), [("llama", None), ("llama", 4), ("mistral", 4), ("phi", 4)])
def test_added_tokens_are_trained_exported_and_resumed(family, lora, train, tmp_path):
    base = save_model(tmp_path / "base", family)
    data = tmp_path / "data.jsonl"
    data.write_text(json.dumps({"prompt": "Hi <name>", "completion": "<yes>"}))
    options = {"model": base, "data": data, "lora": lora, "add_tokens": ["<name>", "<yes>"], "lr": 0.03}
    train(steps=5, **options)
    run = train(steps=25, **options)
    assert column(run, "step") == list(range(1, 26))
    tokenizer = AutoTokenizer.from_pretrained(run / "model")
    model = AutoModelForCausalLM.from_pretrained(run / "model")
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Hi <name>"}], add_generation_prompt=True, return_tensors="pt"
    )
    assert 258 in prompt["input_ids"]
    completion = model.generate(**prompt, max_new_tokens=4, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    assert completion.tolist() == [259, END]
    if lora:
        assert json.loads((run / "adapter/adapter_config.json").read_text())["base_model_name_or_path"] == str(base)
        assert_same_logits(stock_peft(run / "adapter"), model)


def test_tokens_are_added_to_a_preset(train):
    run = train(model="tiny", add_tokens=["<new>"], lora=2, steps=1)
    assert_same_logits(stock_peft(run / "adapter"), AutoModelForCausalLM.from_pretrained(run / "model"))
    assert AutoTokenizer.from_pretrained(run / "model").encode("<new>", add_special_tokens=False) == [258]


def test_a_special_token_that_is_added_again_stays_special():
    tokenizer = byte_tokenizer()
    assert add_tokens(tokenizer, [tokenizer.convert_ids_to_tokens(END), "<new>"]).keys() == {258}
    assert tokenizer.added_tokens_decoder[END].special
    assert tokenizer.decode([258, END], skip_special_tokens=True) == "<new>"
