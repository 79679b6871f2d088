"""A peft adapter as --model: every verb gives peft's result, and training continues the adapter."""

import json
import shutil

import pytest
import tiers
import torch
from alike import STEPS
from families import assert_same_weights, save_model, stock_loss
from peft_adapters import KINDS, PROMPT_KINDS, adapted, assert_same_logits, save_adapter, save_prompted, stock_peft
from processes import column
from results import assert_matches, wait
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from atoll.config.train import EvalConfig
from atoll.training.job import open_inputs

pytestmark = pytest.mark.filterwarnings("ignore:::peft")


def rows_of(model, data):
    corpus = open_inputs(EvalConfig(model=model)).read(str(data))
    return [corpus[index] for index in range(len(corpus))]


def mean_loss(model, rows):
    return stock_loss(model, rows) / sum(int(row.loss_mask.sum()) for row in rows)


def settings_of(folder):
    return json.loads((folder / "adapter_config.json").read_text())


@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_gives_pefts_loss_and_continues_with_pefts_gradient(kind, model, chats, train, command, tmp_path):
    folder = tmp_path / "adapter"
    save_adapter(folder, model, kind)
    expected = stock_peft(folder, is_trainable=True)
    loss = mean_loss(expected, rows_of(folder, chats))
    printed = command("eval", "--json", model=folder, data=chats, dtype="float32")
    assert json.loads(printed)["loss"] == pytest.approx(loss.item(), rel=1e-5)

    one_step = {"steps": 1, "batch": 9, "optimizer": "sgd", "lr": 0.5, "warmup": 1, "clip": 0, "dropout": False}
    run = train(model=folder, train_tokens="none", **one_step)
    loss.backward()
    torch.optim.SGD([p for p in expected.parameters() if p.requires_grad], lr=0.5).step()
    assert column(run) == pytest.approx([loss.item()], rel=1e-5)
    assert_same_logits(stock_peft(run / "adapter"), expected)
    assert_same_logits(AutoModelForCausalLM.from_pretrained(run / "model"), expected)
    kept = ("peft_type", "base_model_name_or_path", "r", "init_lora_weights", "lora_dropout", "use_dora")
    assert [settings_of(run / "adapter").get(key) for key in kept] == [settings_of(folder).get(key) for key in kept]


@pytest.mark.parametrize("layout", ["checkpoint", "named", "named, by its parent", "bin", "beside a config"])
def test_the_tokenizer_and_the_weights_are_found_where_trainers_put_them(layout, model, command, tmp_path):
    expected, tokenizer = adapted(model, new_tokens=["<new>"], name="style" if "named" in layout else "default")
    tokenizer.chat_template = "{% for m in messages %}<new>{{ m.content }}{% endfor %}"
    top = tmp_path / "trainer"
    folder = {"checkpoint": top / "checkpoint-7", "named": top / "style"}.get(layout, top)
    expected.save_pretrained(folder if layout == "checkpoint" else top, safe_serialization=layout != "bin")
    tokenizer.save_pretrained(top)
    if layout == "checkpoint":
        (top / "trainer_state.json").write_text("{}")
    if layout == "beside a config":
        expected.config.save_pretrained(top)
    command("export", folder, out=tmp_path / "merged")
    assert_same_logits(AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), expected)
    exported = AutoTokenizer.from_pretrained(tmp_path / "merged")
    assert exported.encode("<new>", add_special_tokens=False) == [258]
    assert exported.chat_template == tokenizer.chat_template


@pytest.mark.parametrize("kind", ["lora", "saved ends", "tokens"])
def test_an_adapter_with_resized_embeddings_continues(kind, chats, train, tmp_path):
    base = save_model(tmp_path / "base", "mistral")
    expected, tokenizer = adapted(base, kind, new_tokens=["<new>", "ab"])
    expected.save_pretrained(tmp_path / "adapter")
    tokenizer.save_pretrained(tmp_path / "adapter")
    run = train(model=tmp_path / "adapter", steps=2, batch=9)
    assert column(run)[0] == pytest.approx(mean_loss(expected, rows_of(run / "model", chats)).item(), rel=1e-5)
    assert settings_of(run / "adapter")["base_model_name_or_path"] == str(base)
    assert_same_logits(stock_peft(run / "adapter"), AutoModelForCausalLM.from_pretrained(run / "model"))


def test_base_names_the_model_that_has_moved(model, chats, train, command, tmp_path):
    folder = tmp_path / "adapter"
    expected = save_adapter(folder, shutil.copytree(model, tmp_path / "old"))
    moved = (tmp_path / "old").rename(tmp_path / "new")
    assert "--base" in command("eval", code=2, model=folder, data=chats)
    assert "--base" in command("eval", code=2, model=model, base=moved, data=chats)
    printed = command("eval", "--json", model=folder, base=moved, data=chats, dtype="float32")
    assert json.loads(printed)["loss"] == pytest.approx(mean_loss(expected, rows_of(model, chats)).item(), rel=1e-5)
    run = train(model=folder, base=moved, steps=1)
    assert settings_of(run / "adapter")["base_model_name_or_path"] == str(moved)

    again = moved.rename(tmp_path / "newer")
    command("export", run, out=tmp_path / "out", base=again)
    assert (tmp_path / "out/model.safetensors").read_bytes() == (run / "model/model.safetensors").read_bytes()
    assert settings_of(tmp_path / "out/adapter")["base_model_name_or_path"] == str(again)


def test_data_and_plan_count_the_adapter_as_what_is_trained(model, chats, command, tmp_path):
    trainable, _ = save_adapter(tmp_path / "adapter", model).get_nb_trainable_parameters()
    found = json.loads(command("data", "--json", model=tmp_path / "adapter", data=chats))
    assert found["trainable_parameters"] == trainable
    options = {"data": chats, "hardware": "h100", "devices": 1}
    planned = command("plan", "--json", model=tmp_path / "adapter", **options)
    like_lora = command("plan", "--json", model=model, lora=4, **options)
    assert json.loads(planned)["plans"][0]["memory_bytes"] == json.loads(like_lora)["plans"][0]["memory_bytes"]


def test_a_continued_run_resumes_and_exports_after_the_cache_is_cleared(model, train, command, tmp_path, monkeypatch):
    folder = tmp_path / "adapter"
    save_adapter(folder, model, "pissa")
    options = {"model": folder, "schedule": "constant", "warmup": 0}
    whole = train("whole", steps=4, **options)
    train(steps=2, **options)
    monkeypatch.setenv("ATOLL_CACHE", str(tmp_path / "another cache"))
    run = train(steps=4, **options)
    assert column(run, "step") == [1, 2, 3, 4]
    assert_same_weights(run, whole)
    command("export", run, out=tmp_path / "out")
    assert_same_logits(stock_peft(tmp_path / "out/adapter"), AutoModelForCausalLM.from_pretrained(whole / "model"))


def test_an_adapters_dropout_is_applied_unless_it_is_turned_off(model, train, tmp_path):
    save_adapter(tmp_path / "adapter", model, "dropout")
    losses = [column(train(str(on), model=tmp_path / "adapter", steps=1, dropout=on)) for on in (True, False)]
    assert losses[0] != pytest.approx(losses[1], rel=1e-4)


@pytest.mark.parametrize("kind", ["patterns", "dora", "dropout", "tokens", "saved head", "ia3"])
def test_an_adapter_continues_with_layer_wise_offloading(kind, model, train, tmp_path, monkeypatch):
    save_adapter(tmp_path / "adapter", model, kind)
    whole = train("whole", model=tmp_path / "adapter", **STEPS)
    tiers.force(monkeypatch.setattr)
    run = train(model=tmp_path / "adapter", memory="8GB", **STEPS)
    assert_matches(run, whole)
    assert_same_weights(run, whole, 2e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "layout"), [("patterns", "tp=2"), ("saved ends", "fsdp=2"), ("tokens", "pp=2")])
def test_an_adapter_continues_in_a_layout(kind, layout, model, train, start, tmp_path):
    save_adapter(tmp_path / "adapter", model, kind)
    sharded = start(model=tmp_path / "adapter", layout=layout, **STEPS)
    whole = train("whole", model=tmp_path / "adapter", **STEPS)
    sharded.wait()
    assert_matches(tmp_path / "run", whole)
    assert_same_weights(tmp_path / "run", whole, 2e-5)


@pytest.mark.slow
def test_a_joiner_continues_the_adapter_with_added_tokens(model, train, fleet, tmp_path):
    save_adapter(tmp_path / "adapter", model, "pissa")
    options = {"model": tmp_path / "adapter", "add_tokens": ["ab"], "sync": "exact", **STEPS}
    islands = fleet(2, **options | {"add_tokens": "ab"})
    alone = train(**options)
    wait(islands)
    assert_matches(tmp_path / "island0", alone)
    assert_same_logits(stock_peft(tmp_path / "island1/adapter"), AutoModelForCausalLM.from_pretrained(alone / "model"))


def test_what_cannot_continue_is_refused_with_the_reason(model, chats, command, tmp_path, monkeypatch):
    def refusal(kind, **options):
        folder = tmp_path / kind
        if not folder.exists():
            save_adapter(folder, model, kind)
        return command("train", code=2, model=folder, data=chats, out=tmp_path / "run", steps=1, **options)

    assert "has rank 4" in refusal("lora", lora=8)
    assert "not plain LoRA" in refusal("ia3", layout="tp=2")
    assert "--add-tokens needs" in refusal("saved ends", add_tokens="<new>")
    tiers.force(monkeypatch.setattr)
    assert "on the embedding or the head" in refusal("lora on ends", memory="8GB")


def test_folders_that_are_no_usable_adapter_are_refused(model, chats, command, tmp_path):
    def refusal(folder):
        return command("eval", code=2, model=folder, data=chats)

    for step in (1, 2):
        save_adapter(tmp_path / f"trainer/checkpoint-{step}", model, safe_serialization=False)
    assert "checkpoint-1, checkpoint-2" in refusal(tmp_path / "trainer")

    class Runs:
        def __reduce__(self):
            return (tmp_path / "ran").mkdir, ()

    torch.save({"weight": Runs()}, tmp_path / "trainer/checkpoint-1/adapter_model.bin")
    assert "no pickled code" in refusal(tmp_path / "trainer/checkpoint-1")
    assert not (tmp_path / "ran").exists()

    wider = save_model(tmp_path / "wider", hidden_size=64)
    assert "--base" in command("eval", code=2, model=tmp_path / "trainer/checkpoint-2", base=wider, data=chats)


@pytest.mark.parametrize("kind", PROMPT_KINDS)
def test_virtual_tokens_are_evaluated_and_not_trained(kind, model, chats, command, tmp_path):
    expected = save_prompted(tmp_path / "adapter", model, kind)
    options = {"model": tmp_path / "adapter", "data": chats, "dtype": "float32"}
    printed = command("eval", "--json", **options)
    assert json.loads(printed)["loss"] == pytest.approx(mean_loss(expected, rows_of(model, chats)).item(), rel=1e-5)
    assert "virtual tokens" in command("eval", code=2, memory="8GB", **options)
    assert "virtual tokens" in command("train", code=2, out=tmp_path / "run", **options)


def test_merging_replaces_neither_the_adapter_nor_what_its_run_needs(train, command, tmp_path):
    run = train(lora=2, steps=1)
    out = tmp_path / "out"
    command("export", run, out=out)
    assert "holds the adapter" in command("export", out / "adapter", out=out, code=2)
    assert "belongs to the run" in command("export", out / "adapter", out=run / "base", code=2)
    assert (out / "adapter/adapter_model.safetensors").exists()
    assert not (run / "base/model.safetensors").exists()


def test_a_merged_adapter_stops_where_its_template_ends_a_turn(command, tmp_path):
    save_adapter(tmp_path / "adapter", save_model(tmp_path / "base", eos_token_id=256))
    assert GenerationConfig.from_pretrained(tmp_path / "base").eos_token_id == 256
    command("export", tmp_path / "adapter", out=tmp_path / "merged")
    assert GenerationConfig.from_pretrained(tmp_path / "merged").eos_token_id == [256, 257]

    (tmp_path / "adapter/chat_template.jinja").write_text("{{ raise_exception('Give an image.') }}")
    command("export", tmp_path / "adapter", out=tmp_path / "merged")
    assert GenerationConfig.from_pretrained(tmp_path / "merged").eos_token_id == 256
