"""The text of multimodal models is trained, evaluated and served, and the export is the whole model."""

import json
import shutil
import warnings

import pytest
import tiers
import torch
from families import stock_loss
from multimodal_models import MULTIMODAL, PROCESSOR, load_whole, save_multimodal
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM, ProcessorMixin

import atoll
from atoll.checkpoint.base import Snapshot
from atoll.config.train import EvalConfig
from atoll.models.loading import source
from atoll.models.loading.presets import byte_tokenizer
from atoll.training.artifacts.migrations import upgrade_snapshot
from atoll.training.job import open_inputs

IDS = torch.arange(40, 60)[None]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {family: save_multimodal(tmp_path_factory.mktemp(family), family) for family in MULTIMODAL}


def mean_stock_loss(model, folder, chats):
    corpus = open_inputs(EvalConfig(model=str(folder))).read(str(chats))
    with torch.no_grad():
        return stock_loss(model, [corpus[row] for row in range(len(corpus))]).item() / corpus.stats.scored_tokens


def changed_tensors(before, after):
    assert before.state_dict().keys() == after.state_dict().keys()
    return {name for name, tensor in after.state_dict().items() if not torch.equal(tensor, before.state_dict()[name])}


def is_text(name):
    return any(part in name for part in ("language_model", "text_model", "lm_head"))


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, 2])
@pytest.mark.parametrize("family", MULTIMODAL)
def test_the_text_is_trained_and_the_export_is_whole(family, lora, folders, recipe, chats, tmp_path):
    folder = folders[family]
    options = {"model": folder, "lora": lora, "steps": 2, "weight_decay": 0.1, "eval_data": chats}
    result = atoll.train(**recipe | options | {"out": tmp_path / "run"})
    base, tuned = load_whole(folder), load_whole(tmp_path / "run/model")
    assert result.eval_loss == pytest.approx(mean_stock_loss(tuned, folder, chats), rel=1e-4)
    changed = changed_tensors(base, tuned)
    assert changed and all(map(is_text, changed))
    assert AutoConfig.from_pretrained(tmp_path / "run/model").dtype == torch.float32
    assert json.loads((tmp_path / "run/model/preprocessor_config.json").read_text()) == PROCESSOR
    if lora:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*missing adapter keys")
            adapted = PeftModel.from_pretrained(base, tmp_path / "run/adapter")
        assert all(is_text(name) for name in adapted.state_dict() if "lora_" in name)
        torch.testing.assert_close(adapted(input_ids=IDS).logits, tuned(input_ids=IDS).logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", MULTIMODAL)
def test_eval_and_generate_give_stock_results(family, folders, command, chats, tmp_path):
    folder = folders[family]
    stock = load_whole(folder)
    loss = json.loads(command("eval", model=folder, data=chats, dtype="float32", json=True))["loss"]
    assert loss == pytest.approx(mean_stock_loss(stock, folder, chats), rel=1e-4)
    assert_generates_as(stock, folder, tmp_path)


def assert_generates_as(stock, model, tmp_path):
    tokenizer = byte_tokenizer()
    prompts = ["Once upon a time", "ab"]
    (tmp_path / "prompts.txt").write_text("\n".join(prompts))
    options = {"max_tokens": 8, "temperature": 0, "dtype": "float32", "kernels": "torch"}
    outputs = atoll.generate(model=model, prompts=tmp_path / "prompts.txt", **options)["outputs"]
    for prompt, output in zip(prompts, outputs, strict=True):
        ids = torch.tensor([tokenizer.encode(prompt)])
        expected = stock.generate(input_ids=ids, max_new_tokens=8, do_sample=False)[0, ids.shape[1] :]
        assert output["token_ids"] == expected.tolist()


def assert_close_models(run, other):
    expected = load_whole(other / "model").state_dict()
    torch.testing.assert_close(load_whole(run / "model").state_dict(), expected, rtol=0, atol=1e-5)


def test_layer_wise_offloading_trains_the_same_model(folders, train, monkeypatch):
    options = {"model": folders["mistral3"], "steps": 2, "optimizer": "sgd"}
    whole = train("whole", **options)
    tiers.force(monkeypatch.setattr)
    assert_close_models(train("offloaded", memory="20GB", **options), whole)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "layout"), [("qwen3_vl", "tp=2"), ("gemma3", "pp=2")])
def test_a_layout_trains_the_same_model(family, layout, folders, train, start, tmp_path):
    options = {"model": folders[family], "steps": 2, "optimizer": "sgd"}
    start(layout=layout, **options).wait()
    assert_close_models(tmp_path / "run", train("whole", **options))


@pytest.mark.parametrize("is_separate", [True, False])
def test_the_processor_keeps_a_template_of_its_own(is_separate, folders, train, tmp_path):
    """One that only repeats the tokenizer's follows --chat-template."""
    base = shutil.copytree(folders["mistral3"], tmp_path / "base")
    plain = byte_tokenizer().chat_template
    of_processor = "<image>" + plain if is_separate else plain
    (base / "chat_template.json").write_text(json.dumps({"chat_template": of_processor}))
    trained = "Hello." + plain
    exported = train(model=base, steps=1, chat_template=trained) / "model"
    assert source.load_tokenizer(exported).chat_template == trained
    settings, _ = ProcessorMixin.get_processor_dict(exported)
    assert settings["chat_template"] == (of_processor if is_separate else trained)


def test_without_the_base_the_language_model_is_still_exported(folders, train, command, tmp_path):
    base = shutil.copytree(folders["qwen3_vl"], tmp_path / "base")
    run = train(model=base, steps=1)
    shutil.rmtree(base)
    assert "without its vision or audio towers" in command("export", run, out=tmp_path / "out", code=2)
    torch.testing.assert_close(
        source.load_model(tmp_path / "out").state_dict(), source.load_model(run / "model").state_dict()
    )


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_checkpoints_of_the_causal_lm_class_are_upgraded(family, folders):
    """That class is Qwen3.5's language model alone, and Gemma 3 with its towers."""
    earlier = AutoModelForCausalLM.from_pretrained(folders[family], dtype=torch.float32).state_dict()
    today = source.load_model(folders[family])

    def snapshot(weights):
        return Snapshot(1, {}, {"weights": weights, "optimizer": {f"mean/{name}": weights[name] for name in weights}})

    expected = snapshot(today.state_dict())
    for stored in (snapshot(earlier), expected):
        torch.testing.assert_close(upgrade_snapshot(stored, today.config, False).tensors, expected.tensors)


@pytest.mark.parametrize("family", ["paligemma", "blip"])
def test_models_that_are_not_causal_on_text_are_refused(family, tmp_path):
    AutoConfig.for_model(family).save_pretrained(tmp_path)
    with pytest.raises(atoll.UserError, match="needs a causal language model"):
        source.load_config(tmp_path)
