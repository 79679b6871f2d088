"""The objective and the optimizer of CONTRIBUTING.md, each one file, train as plain PyTorch does on every executor."""

import copy
import re
from pathlib import Path

import pytest
import torch
from families import final_weights
from processes import column, events
from tiers import forced
from transformers import AutoModelForCausalLM, AutoTokenizer

from atoll.data.prepare import ReadOptions, prepare

GUIDE = Path(__file__).parents[2] / "CONTRIBUTING.md"
# A step takes all nine rows, so their order does not matter.
OPTIONS = {"steps": 3, "batch": 9, "lr": 0.2, "clip": 0.5, "warmup": 0, "schedule": "constant"}
PARTS = {"objective": "anchored", "optimizer": "momentum"}


@pytest.fixture(scope="module")
def plugins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugins")
    for path, code in re.findall(r"```python\n# ((?:objectives|optim)/\w+\.py)\n(.*?)```", GUIDE.read_text(), re.S):
        (folder / path).parent.mkdir()
        (folder / path).write_text(code)
    return {"ATOLL_PLUGINS": str(folder)}


def logprobs_of(model, corpus):
    found = []
    for index in range(len(corpus)):
        ids, loss_mask = map(torch.from_numpy, corpus[index])
        logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
        found.append(logprobs[loss_mask[1:]])
    return torch.cat(found)


@pytest.fixture(scope="module")
def expected(model, chats):
    stock = AutoModelForCausalLM.from_pretrained(model)
    corpus = prepare(str(chats), AutoTokenizer.from_pretrained(model), ReadOptions(seq_len=256))
    reference = logprobs_of(copy.deepcopy(stock), corpus).detach()
    optimizer = torch.optim.SGD(stock.parameters(), OPTIONS["lr"], momentum=0.9)
    losses = []
    drifts = []
    for _ in range(OPTIONS["steps"]):
        logprobs = logprobs_of(stock, corpus)
        loss = (0.5 * (logprobs - reference).square() - logprobs).mean()
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(stock.parameters(), OPTIONS["clip"])
        optimizer.step()
        losses.append(loss.item())
        drifts.append((logprobs - reference).abs().mean().item())
    return losses, drifts, stock.state_dict()


@pytest.mark.parametrize(
    "options",
    [
        {"micro_tokens": 256},
        {"memory": "100GB"},
        {"layout": "fsdp=2"},
        {"layout": "tp=2", "overlap": "halves"},
        {"layout": "pp=2", "spread_vocabulary": True},
        {"layout": "cp=2"},
    ],
    ids=str,
)
def test_the_examples_train_as_plain_pytorch_does(options, plugins, expected, start, tmp_path):
    start(prepare=[forced(round_tokens=300)], environment=plugins, **OPTIONS, **PARTS, **options).wait()
    run = tmp_path / "run"
    losses, drifts, weights = expected
    assert ("layer-wise offloading" in events(run, "loaded")[0]["message"]) == ("memory" in options)
    assert column(run) == pytest.approx(losses, rel=1e-4)
    assert column(run, "drift") == pytest.approx(drifts, rel=1e-3, abs=1e-5)
    for name, tensor in final_weights(run).items():
        torch.testing.assert_close(tensor, weights[name], rtol=0, atol=2e-5)


def test_an_unknown_part_is_refused_with_the_known_ones(command, recipe):
    assert "Give one of adamw, adamw8bit, muon, sgd, zo." in command("train", code=2, **recipe, optimizer="momentum")
    assert "Use atoll rl" in command("train", code=2, **recipe, objective="grpo")
