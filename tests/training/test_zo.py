"""`--optimizer zo` against the formula on a stock model, and the same under every division of the work."""

import json
import math
import signal
from functools import partial

import pytest
import torch
from families import assert_same_weights, final_weights, save_model, stock_loss
from namespaces import slow_link
from processes import column, events, lines, on_host, until
from results import wait
from tiers import before, dawdle_while_alone, force, forced, killed_before
from transformers import AutoModelForCausalLM

from atoll.config.options import make
from atoll.config.train import TrainConfig
from atoll.training.executors.perturbation import Direction, direction_key
from atoll.training.job import prepare_job

ZO = {"optimizer": "zo", "lr": 3e-4, "weight_decay": 20.0, "steps": 5, "batch": 6, "holdout": 2}


def assert_same_run(run, other):
    """A slope is a difference of losses over 0.002, which magnifies their rounding."""
    assert column(run, "tokens") == column(other, "tokens")
    for key in ("loss", "eval_loss"):
        assert column(run, key) == pytest.approx(column(other, key), rel=1e-4)
    torch.testing.assert_close(*(torch.tensor(column(each, "slopes")) for each in (run, other)), rtol=0, atol=5e-3)
    assert_same_weights(run, other, 2e-5)


def plain_mezo(job):
    """In fp64, on the stock model, with whole directions."""
    config, losses, slopes = job.config, [], []
    model = AutoModelForCausalLM.from_pretrained(config.model, dtype=torch.float64, attn_implementation="eager").eval()
    weights = dict(model.requires_grad_(False).named_parameters())

    def add(z, scale):
        for name, weight in weights.items():
            weight.add_(z[name], alpha=scale)

    for step in range(1, job.steps + 1):
        tried, total, count, lr = [], 0.0, config.zo_directions, job.learning_rate(step)
        for index in range(count):
            direction = Direction(direction_key(config.seed, step, index), torch.device("cpu"))
            z = {name: direction.values(name, 0, w.numel()).view(w.shape) for name, w in weights.items()}
            rows, sides = job.rows(step)[index::count], []
            for scale in (config.zo_epsilon, -2 * config.zo_epsilon):
                add(z, scale)
                sides.append(stock_loss(model, [job.corpus[row] for row in rows]).item())
            add(z, config.zo_epsilon)
            tried.append(
                (z, (sides[0] - sides[1]) / (2 * config.zo_epsilon * job.corpus.loss_token_counts[rows].sum()))
            )
            total += sum(sides) / 2
        for weight in weights.values():
            weight.mul_(1 - lr * config.weight_decay * (weight.ndim > 1))
        for z, slope in tried:
            add(z, -lr * slope / math.sqrt(count))
        losses.append(total / job.corpus.loss_token_counts[job.rows(step)].sum())
        slopes += [slope for _, slope in tried]
    return losses, slopes, weights


@pytest.mark.parametrize(
    "family, directions", [("llama", 1), ("llama", 3), ("gemma2", 1), ("gpt2", 1), ("phi", 1), ("bloom", 2)]
)
def test_it_is_mezo(family, directions, train, recipe, tmp_path):
    """Tied and scaled embeddings, a soft cap, dropout that must be off, a head with a bias, and unpacked rows."""
    options = ZO | {"model": save_model(tmp_path / "model", family), "zo_directions": directions}
    run, (losses, slopes, weights) = train(**options), plain_mezo(prepare_job(make(TrainConfig, recipe | options)))
    assert column(run) == pytest.approx(losses, rel=1e-4)
    assert [slope for step in column(run, "slopes") for slope in step] == pytest.approx(slopes, abs=5e-3)
    trained = AutoModelForCausalLM.from_pretrained(run / "model", dtype=torch.float64).named_parameters()
    torch.testing.assert_close(dict(trained), weights, rtol=0, atol=2e-5)


def test_probing_leaves_the_weights_as_they_were_to_the_bit(train, model):
    first = AutoModelForCausalLM.from_pretrained(model).state_dict()
    assert all(torch.equal(tensor, first[name]) for name, tensor in final_weights(train(**ZO | {"lr": 0})).items())


@pytest.mark.parametrize("options", [{"lr": 1e-3}, {"lr": 1e-2, "lora": 2}], ids=str)
def test_it_learns(options, train):
    first, last = column(train(optimizer="zo", steps=80, holdout=2, seq_len=48, **options), "eval_loss")
    assert last < first - 0.3


@pytest.mark.parametrize(
    "tiers, options", [({}, {}), ({"slots": 1, "round_tokens": 130}, {}), ({}, {"lora": 2, "lr": 0.01})], ids=str
)
def test_any_ceiling_gives_the_same(tiers, options, train, monkeypatch):
    whole = train("whole", **ZO | options)
    force(monkeypatch.setattr, **tiers)
    run = train(memory="100GB", checkpoint_every=2, **ZO | options)
    assert f"{'adapters' if options else 'weights'} on disk" in events(run, "loaded")[0]["message"]
    assert_same_run(run, whole)


@pytest.mark.parametrize("layout, options", [("fsdp=2,tp=2", {}), ("dp=2,pp=2", {}), ("tp=2", {"lora": 2})])
def test_any_layout_gives_the_same(layout, options, start, train, tmp_path):
    start(layout=layout, **ZO, **options).wait()
    assert_same_run(tmp_path / "run", train("alone", **ZO, **options))


@pytest.mark.parametrize(
    "count, shared, options",
    [
        (2, {}, {"zo_parallel": "data"}),
        (2, {"batch": 1}, {"zo_parallel": "perturbation"}),
        (4, {}, {"zo_parallel": "perturbation"}),
        (3, {"zo_directions": 4}, {}),
    ],
    ids=str,
)
def test_islands_exchange_scalars_and_give_the_same(count, shared, options, fleet, train, tmp_path):
    wait(fleet(count, cues={1: [forced()]}, share="equal", **ZO | shared, **options))
    assert_same_run(tmp_path / "island0", train(**ZO | shared))
    assert_same_weights(tmp_path / "island0", tmp_path / "island1", 1e-7)
    steps = lines(tmp_path / "island0")
    assert all(min(step["island_tokens"]) > 0 for step in steps)
    assert steps[2]["bytes_sent"] - steps[1]["bytes_sent"] < 100 * count


def test_slopes_in_one_byte(fleet, train, tmp_path):
    options = ZO | {"zo_directions": 3}
    wait(fleet(2, sync="byte", **options))
    assert_same_run(tmp_path / "island1", train(sync="byte", **options))
    coded, exact = column(tmp_path / "run", "slopes")[0], column(train("exact", **options), "slopes")[0]
    assert coded == pytest.approx(exact, rel=0.065)
    assert [8 * math.log(abs(slope)) for slope in coded] == pytest.approx([round(8 * math.log(abs(s))) for s in exact])


def test_half_of_a_pair_dies(fleet, train, tmp_path):
    first, second = fleet(2, cues={1: [killed_before(3)]}, zo_parallel="perturbation", **ZO)
    first.wait(), second.wait(-signal.SIGKILL)
    assert_same_run(tmp_path / "island0", train(**ZO))


@pytest.mark.parametrize("checkpoint_every, words", [(None, "steps 1 to 4"), (3, "steps 4 to 4")])
def test_a_resume_replays_the_steps_since_the_checkpoint(checkpoint_every, words, start, train, tmp_path):
    saved = [before(4, partial(until, (tmp_path / "run/checkpoints/step-00000003").exists))] * bool(checkpoint_every)
    start("run", [*saved, killed_before(5)], checkpoint_every=checkpoint_every, **ZO).wait(
        -signal.SIGKILL
    ).again().wait()
    assert words in events(tmp_path / "run", "replayed")[0]["message"]
    clean = train("clean", **ZO)
    assert [column(tmp_path / "run", key) for key in ("step", "loss")] == [column(clean, k) for k in ("step", "loss")]
    assert_same_weights(tmp_path / "run", clean)


def test_a_damaged_line_ends_the_replay(start, train, tmp_path):
    killed, log = start("run", [killed_before(5)], **ZO).wait(-signal.SIGKILL), tmp_path / "run/metrics.jsonl"
    found = lines(tmp_path / "run", "step")
    found[3]["slopes"] = ["much"]
    log.write_text("".join(json.dumps(line) + "\n" for line in found))
    killed.again().wait()
    assert "steps 1 to 2" in events(tmp_path / "run", "replayed")[0]["message"]
    assert_same_weights(tmp_path / "run", train("clean", **ZO))


@pytest.mark.netns
def test_a_joiner_on_a_slow_link_is_sent_slopes_and_no_weights(start, tmp_path):
    run, secret = tmp_path / "run", {"ATOLL_TOKEN": "a secret for tests"}
    cues = [before(step, partial(dawdle_while_alone, run)) for step in range(3, 60)]
    with slow_link(4) as network:
        address = f"{network.addresses[0]}:7700"
        first = start("run", [on_host(network, 0), *cues], secret, listen=address, **ZO | {"steps": 60, "lr": 1e-5})
        until(lambda: len(lines(run)) >= 2 or not first.process.is_alive())
        wait([start("joiner", [on_host(network, 1)], secret, join=address), first])
    assert "steps 1 to" in events(tmp_path / "joiner", "replayed")[0]["message"]
    assert len(lines(run)[-1]["island_tokens"]) == 2
    assert_same_weights(run, tmp_path / "joiner", 1e-6)


def test_it_computes_in_fp32_unless_asked():
    assert [TrainConfig(optimizer="zo", dtype=name).dtype for name in ("auto", "bfloat16")] == ["float32", "bfloat16"]
