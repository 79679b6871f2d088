"""What stock transformers and peft make of the folders that atoll writes."""

import json
import shutil
import weakref

import pytest
import torch
from families import final_weights, save_model, stock_loss, tiny_model
from peft import PeftModel
from processes import column
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from atoll.core.owned_files import publish
from atoll.data.prepare import ReadOptions, prepare
from atoll.training import run as training_run


def load_strictly(folder):
    model, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    return model


def mean_loss(model, folder, chats):
    corpus = prepare(str(chats), AutoTokenizer.from_pretrained(folder), ReadOptions(256))
    return stock_loss(model, [corpus[row] for row in range(len(corpus))]).item() / corpus.stats.scored_tokens


def test_export_over_an_older_export_in_several_files(train, command, chats, tmp_path):
    run, out, older = train(eval_data=chats), tmp_path / "out", tmp_path / "older"
    tiny_model().save_pretrained(older, max_shard_size="20KB")
    (older / "README_LADDER.md").write_text("of the older model")
    (older / "special_tokens_map.json").write_text('{"eos_token": "!"}')
    publish(older, out, print)
    (out / "notes.md").write_text("mine")
    assert json.loads(command("export", run, out=out, json=True))["step"] == 8
    model = load_strictly(out)
    assert model.config.architectures == ["LlamaForCausalLM"]
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert [path.name for path in out.glob("*.safetensors*")] == ["model.safetensors"]
    assert "lm_head.weight" not in load_file(out / "model.safetensors")
    assert mean_loss(model, out, chats) == pytest.approx(column(run, "eval_loss")[-1], rel=1e-5)
    assert (out / "notes.md").read_text() == "mine" and not (out / "README_LADDER.md").exists()
    assert AutoTokenizer.from_pretrained(out).eos_token == "<|end|>"


@pytest.mark.parametrize("lora", [None, 2])
def test_two_matrices_stay_two_though_the_config_ties_them(lora, train, chats, tmp_path):
    base = save_model(tmp_path / "base", tie_word_embeddings=False)
    tiny_model().config.save_pretrained(base)
    run = train(model=base, lora=lora, eval_data=chats)
    loss = mean_loss(load_strictly(run / "model"), base, chats)
    assert loss == pytest.approx(column(run, "eval_loss")[-1], rel=1e-5)


def test_any_checkpoint_exports_without_the_original_model(train, command, model, chats, tmp_path):
    copy = shutil.copytree(model, tmp_path / "copy")
    run = train(model=copy, checkpoint_every=5, eval_every=5, eval_data=chats)
    shutil.rmtree(copy)
    command("export", run, out=tmp_path / "by-step", step=5)
    command("export", run / "checkpoints/step-00000005", out=tmp_path / "by-path")
    for out in (tmp_path / "by-step", tmp_path / "by-path"):
        assert mean_loss(load_strictly(out), out, chats) == pytest.approx(column(run, "eval_loss")[1], rel=1e-5)
    assert "It has: [5, 8]" in command("export", run, out=tmp_path / "none", step=6, code=2)


@pytest.mark.parametrize(
    ("family", "embeddings"), [("llama", False), ("llama", True), ("qwen2", True), ("gpt2", False), ("mixtral", False)]
)
def test_the_adapter_and_the_merged_model_give_the_trained_loss(family, embeddings, train, chats, tmp_path):
    base = save_model(tmp_path / "base", family)
    run = train(model=base, lora=2, train_embeddings=embeddings, eval_data=chats)
    before, after = column(run, "eval_loss")
    assert after < before - 0.1
    adapted, merged = PeftModel.from_pretrained(load_strictly(base), run / "adapter"), load_strictly(run / "model")
    for model in (adapted, merged):
        assert mean_loss(model, run / "model", chats) == pytest.approx(after, rel=1e-4)
    # The stop token's row, the last, is zero in a new model, and LoRA trains it where it is the head's too.
    ours, theirs = (model.get_input_embeddings().weight[:-1] for model in (merged, load_strictly(base)))
    assert torch.equal(ours, theirs) != embeddings
    assert not any("lora" in name for name in final_weights(run))


def test_a_base_in_bfloat16_rounds_neither_the_adapter_nor_the_merged_model(train, tmp_path):
    tiny_model().bfloat16().save_pretrained(base := save_model(tmp_path / "base"))
    run = train(model=base, lora=2, train_embeddings=True, steps=2)
    adapted = PeftModel.from_pretrained(load_strictly(base).float(), run / "adapter")
    merged, embedding = load_strictly(run / "model"), final_weights(run)["model.embed_tokens.weight"]
    torch.testing.assert_close(merged.state_dict(), adapted.merge_and_unload().state_dict(), rtol=0, atol=0)
    assert not torch.equal(embedding, embedding.bfloat16().float())
    assert "lm_head.weight" not in final_weights(run)


def test_trained_embeddings_in_bfloat16_pass_through_frozen_layer_norms(train, tmp_path):
    options = {"model": save_model(tmp_path / "base", "gpt_neox"), "lora": 2, "train_embeddings": True, "steps": 3}
    assert column(train(dtype="bfloat16", **options)) == pytest.approx(column(train("wide", **options)), rel=1e-2)


def test_an_adapter_is_not_merged_into_other_weights(train, command, tmp_path):
    run = train(model=save_model(tmp_path / "base"), lora=2)
    save_model(tmp_path / "base", initializer_range=0.5)
    assert "no longer has the weights" in command("export", run, out=tmp_path / "out", code=2)


def test_adapters_come_and_go_beside_the_users_files(train, command, tmp_path):
    notes = tmp_path / "out/adapter/notes.txt"
    notes.parent.mkdir(parents=True)
    notes.write_text("mine")
    command("export", train(steps=1), out=tmp_path / "out")
    command("export", train("lora", steps=1, lora=2), out=tmp_path / "out")
    assert (notes.parent / "adapter_config.json").exists()
    command("export", tmp_path / "run", out=tmp_path / "out")
    assert list(notes.parent.iterdir()) == [notes]
    assert notes.read_text() == "mine"


@pytest.mark.parametrize("options", [{}, {"lora": 2}], ids=["full", "lora"])
def test_the_training_state_is_freed_before_the_export(train, monkeypatch, options):
    gradients = []
    alive_at_export = []
    make_state = training_run.TrainState
    export_final = training_run.export_final

    def noting_state(*arguments):
        state = make_state(*arguments)
        gradients.append(weakref.ref(state.learner.replica.gradients))
        return state

    def noting_export(*arguments):
        alive_at_export.append(gradients[0]() is not None)
        return export_final(*arguments)

    monkeypatch.setattr(training_run, "TrainState", noting_state)
    monkeypatch.setattr(training_run, "export_final", noting_export)
    train(steps=1, **options)
    assert alive_at_export == [False]
