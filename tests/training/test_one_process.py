"""Training in one process, against a plain loop over stock transformers."""

import gc
import json
import math

import pytest
import torch
from families import assert_same_weights, final_weights, save_model, stock_loss
from processes import column, events, lines
from transformers import AutoModelForCausalLM, AutoTokenizer

import atoll
from atoll.data.order import SampleOrder
from atoll.data.prepare import ReadOptions, prepare
from atoll.models.flat_params import FlatParams
from atoll.models.loading import source
from atoll.training.memory.sizing import plan_sizes


def read(model, data):
    return prepare(str(data), AutoTokenizer.from_pretrained(model), ReadOptions(256))


def plain_loop(folder, corpus, steps, make_optimizer, clip):
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").eval()
    optimizer, log = make_optimizer(list(model.parameters())), []
    for step in range(1, steps + 1):
        rate = step / 2 if step <= 2 else 0.1 + 0.45 * (1 + math.cos(math.pi * (step - 2) / (steps - 2)))
        for group in optimizer.param_groups:
            group["lr"] = 0.01 * rate
        rows = [corpus[row] for row in SampleOrder(len(corpus), 4, 0).rows(step)]
        loss = stock_loss(model, rows) / sum(int(row.loss_mask.sum()) for row in rows)
        optimizer.zero_grad()
        loss.backward()
        log.append((loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), clip).item(), 0.01 * rate))
        optimizer.step()
    return model, log


def adamw(parameters):
    groups = [{"params": [p for p in parameters if (p.ndim > 1) == big], "weight_decay": 0.1 * big} for big in (0, 1)]
    return torch.optim.AdamW(groups, betas=(0.9, 0.95))


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "gemma2", "mixtral", "gpt2", "bloom"])
def test_adamw_matches_a_plain_loop(family, train, chats, tmp_path):
    folder = save_model(tmp_path / family, family)
    run = train(model=folder, steps=5, warmup=2, weight_decay=0.1, clip=0.1, dropout=False)
    corpus = read(folder, chats)
    expected, log = plain_loop(folder, corpus, 5, adamw, 0.1)
    found = [(line["loss"], line["grad_norm"], line["lr"]) for line in lines(run)]
    torch.testing.assert_close(torch.tensor(found), torch.tensor(log), rtol=1e-3, atol=0)
    exported = AutoModelForCausalLM.from_pretrained(run / "model", attn_implementation="eager")
    assert stock_loss(exported, [corpus[1]]).item() == pytest.approx(stock_loss(expected, [corpus[1]]).item(), rel=1e-4)


@pytest.mark.parametrize(("micro_tokens", "recompute"), [(10_000, "none"), (250, "all"), (1, "none")])
def test_sgd_matches_a_plain_loop_in_any_micro_batches(micro_tokens, recompute, train, model, chats):
    run = train(optimizer="sgd", warmup=2, clip=0, micro_tokens=micro_tokens, recompute=recompute)
    expected, _ = plain_loop(model, read(model, chats), 8, lambda p: torch.optim.SGD(p, 0.01), math.inf)
    torch.testing.assert_close(final_weights(run), dict(expected.named_parameters()), rtol=0, atol=1e-6)
    assert events(run, "loaded")[0]["recompute"] == (recompute == "all")


def test_an_epoch_uses_every_row_once(train, model, chats):
    run = train(steps=None, epochs=2)
    assert column(run, "step") == [1, 2, 3, 4, 5]
    assert column(run, "tokens")[-1] == 2 * read(model, chats).stats.tokens


def test_evaluation_is_the_mean_over_scored_tokens(train, command, model, chats):
    run, corpus = train(holdout=2, holdout_split="last", eval_every=3), read(model, chats)
    assert [line["step"] for line in lines(run, "eval_loss")] == [0, 3, 6, 8]
    trained = AutoModelForCausalLM.from_pretrained(run / "model")
    held_out = stock_loss(trained, [corpus[7], corpus[8]]).item() / corpus.loss_token_counts[7:].sum()
    assert column(run, "eval_loss")[-1] == pytest.approx(held_out, rel=1e-5)

    found = json.loads(command("eval", model=run / "model", data=chats, dtype="float32", json=True))
    assert found["tokens"] == 444 + 9, "every answer, and the end of its turn, though that is the padding token too"
    assert found["loss"] == pytest.approx(stock_loss(trained, [corpus[i] for i in range(9)]).item() / 453, rel=1e-5)


def test_dropout_is_applied_and_repeatable(train, tmp_path):
    folder = save_model(tmp_path / "gpt2", "gpt2")
    first, again, without = (train(name, model=folder, dropout=name != "c", steps=2) for name in "abc")
    assert_same_weights(first, again)
    assert column(first)[0] != pytest.approx(column(without)[0], rel=1e-4)


def test_a_config_without_weights_starts_from_the_seed(train, tmp_path):
    folder = save_model(tmp_path / "blank")
    (folder / "model.safetensors").unlink()
    first, again, other = (train(name, model=folder, seed=name == "c", steps=1, batch=9) for name in "abc")
    assert column(first) == column(again) != column(other)


@pytest.mark.slow
def test_an_overfitted_model_stops_at_the_templates_end_of_turn(tmp_path):
    folder, data = save_model(tmp_path / "base", eos_token_id=0), tmp_path / "one.jsonl"
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.eos_token = "!"
    tokenizer.save_pretrained(folder)
    data.write_text('{"prompt": "Hi", "completion": "Hello"}\n')
    result = atoll.train(model=folder, data=data, steps=40, lr=0.02, out=tmp_path / "run", sample="Hi", threads=1)
    assert result.sample == "Hello"
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "run/model").generation_config.eos_token_id == [0, 257]


def test_bfloat16_follows_float32(train):
    assert column(train("half", dtype="bfloat16")) == pytest.approx(column(train("full")), rel=0.02)


def test_short_memory_shrinks_the_passes_and_then_recomputes():
    model = source.empty_model(source.load_config(source.resolve("medium")))

    def plan(megabytes):
        return plan_sizes(model, torch.device("cpu"), torch.float32, free_bytes=megabytes * 10**6, longest_sample=300)

    roomy, tight, tighter = plan(8000), plan(700), plan(550)
    assert roomy.micro_tokens > tight.micro_tokens >= 300
    assert [sizes.recompute for sizes in (roomy, tight, tighter)] == [False, False, True]


def test_trackers_get_the_losses(train, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    run = train(report_to=("tensorboard", "wandb"))
    scalars = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("loss")
    assert [scalar.value for scalar in scalars] == pytest.approx(column(run))
    (record,) = run.glob("wandb/offline-run-*/*.wandb")
    assert str(column(run)[-1]).encode() in record.read_bytes()


def test_a_finished_run_leaves_no_training_state_in_the_process(train):
    train()
    gc.collect()
    assert not [found for found in gc.get_objects() if type(found) is FlatParams]
