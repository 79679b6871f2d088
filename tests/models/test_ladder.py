"""Ladder residuals against their formula, and a Ladder model's way through the command."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from families import final_weights, save_model, stock_loss, tiny_model
from peft import AutoPeftModelForCausalLM
from processes import Process, as_flags, column, free_address
from transformers import AutoModelForCausalLM, AutoTokenizer

from atoll.cli import run
from atoll.core.errors import UserError
from atoll.data.prepare import ReadOptions, prepare
from atoll.kernels.select import select_backend
from atoll.models.flat_params import FlatParams
from atoll.models.fused import Fuse
from atoll.models.ladder import first_ladder_block
from atoll.models.ladder_conversion import convert
from atoll.models.loading import source
from atoll.models.loss_model import LossModel
from atoll.models.modeling_ladder import ladder_classes
from atoll.models.transforms import Recompute

IDS = torch.arange(24).view(2, 12) * 37 % 256
CHANGES = {"granite": {"residual_multiplier": 0.5}}


def by_formula(stock, count):
    """Make a stock model compute x[i] = x[i-1] + f(x[i-2]) in its last blocks, from a list of every x."""
    blocks, xs = stock.model.layers, []
    scale = getattr(stock.config, "residual_multiplier", 1)

    def forward(index, block, x, **kwargs):
        if index == 0:
            xs[:] = [x, x]
        read = -2 if index >= len(blocks) - count else -1
        xs.append(xs[-1] + scale * block.self_attn(block.input_layernorm(xs[read]), **kwargs)[0])
        xs.append(xs[-1] + scale * block.mlp(block.post_attention_layernorm(xs[read])))
        return xs[-1]

    for index, block in enumerate(blocks):
        block.forward = lambda x, index=index, block=block, **kwargs: forward(index, block, x, **kwargs)
    return stock


def pair(folder, count, family="llama"):
    """The converted model, from weights in several files, and its reference."""
    stock = tiny_model(family, num_hidden_layers=4, **CHANGES.get(family, {}))
    stock.save_pretrained(folder, max_shard_size="50KB")
    return source.load_model(convert(folder, source.load_config(folder), count)), by_formula(stock, count)


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize(
    ("family", "count"),
    [
        *(("llama", count) for count in (1, 3, 4)),
        *((family, 2) for family in ("mistral", "qwen2", "qwen3", "gemma", "phi3", "mixtral", "granite")),
    ],
)
def test_logits_gradients_and_cached_decoding_follow_the_formula(family, count, tmp_path):
    ladder, reference = pair(tmp_path, count, family)
    assert first_ladder_block(ladder.config) == 4 - count
    ours, theirs = (model(IDS, labels=IDS, use_cache=False) for model in (ladder, reference))
    torch.testing.assert_close(ours.logits, theirs.logits)
    (ours.loss + theirs.loss).backward()
    torch.testing.assert_close(gradients(ladder), gradients(reference))
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    decoded = ladder.generate(IDS, attention_mask=torch.ones_like(IDS), use_cache=True, **options)
    whole = reference(decoded.sequences, use_cache=False).logits
    torch.testing.assert_close(torch.stack(decoded.logits, dim=1), whole[:, -5:-1])


def test_no_ladder_blocks_is_the_stock_model(tmp_path):
    stock = AutoModelForCausalLM.from_pretrained(save_model(tmp_path))
    ladder = ladder_classes(type(stock.config))[1].from_pretrained(tmp_path, ladder_layers=0)
    assert first_ladder_block(ladder.config) is first_ladder_block(stock.config) is None
    assert torch.equal(ladder(IDS).logits, stock(IDS).logits)


@pytest.mark.parametrize("recompute", [False, True])
def test_the_tuned_step_follows_the_formula(recompute, tmp_path):
    ladder, reference = pair(tmp_path, 2)
    loss_model = LossModel(ladder, select_backend(torch.device("cpu"), torch.float32))
    for transform in [Fuse(loss_model.backend, loss_model.packed), *[Recompute()] * recompute]:
        transform(ladder)
    assert loss_model.packed and loss_model.head and "forward" in vars(ladder.model.layers[-1].self_attn)
    FlatParams(ladder)
    rows = [(np.arange(length) * 7 + length, np.ones(length, bool)) for length in (9, 14)]
    (expected := stock_loss(reference, rows) / 21).backward()
    torch.testing.assert_close(loss_model.loss(rows, 1 / 21) / 21, expected)
    torch.testing.assert_close(gradients(ladder), gradients(reference))


@pytest.mark.parametrize("family", ["gemma2", "gpt2", "gpt_neox", "phi", "mamba"])
def test_other_blocks_are_refused(family, tmp_path):
    with pytest.raises(UserError, match=f"This {family} model is built otherwise"):
        convert(tmp_path, tiny_model(family).config, 1)


def test_a_block_with_the_right_parts_in_another_order_is_refused(tmp_path, monkeypatch):
    def side_by_side(block, x, **kwargs):
        attended = block.self_attn(block.input_layernorm(x), **kwargs)[0]
        return x + attended + block.mlp(block.post_attention_layernorm(x))

    monkeypatch.setattr(type((stock := tiny_model()).model.layers[0]), "forward", side_by_side)
    with pytest.raises(UserError, match="is built otherwise"):
        convert(tmp_path, stock.config, 1)


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ladder")
    (data := folder / "text.txt").write_text("A ladder has two rails and many rungs. " * 6)
    model = save_model(folder / "stock", num_hidden_layers=4)
    options = {"steps": 3, "batch": 2, "seq_len": 32, "lr": 0.01, "dtype": "float32", "threads": 1}
    return {"model": model, "data": data, "eval_data": data, "ladder": 2, **options}


@pytest.fixture(scope="module")
def trained(recipe, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    assert run(["train", *as_flags({**recipe, "out": out, "sample": "A"})]) == 0
    return out


@pytest.fixture
def command(capsys):
    def command(*words, code=0, **options):
        assert run([*map(str, words), *as_flags(options)]) == code, capsys.readouterr().err
        printed = capsys.readouterr()
        return printed.err if code else printed.out

    return command


def mean_loss(model, recipe):
    corpus = prepare(
        str(recipe["data"]), AutoTokenizer.from_pretrained(recipe["model"]), ReadOptions(recipe["seq_len"])
    )
    loss = stock_loss(model, [corpus[row] for row in range(len(corpus))]).item() / corpus.stats.scored_tokens
    return pytest.approx(loss, rel=1e-4)


def reference_of(out, count=2):
    stock = tiny_model(num_hidden_layers=4)
    stock.load_state_dict(final_weights(out), strict=False)
    return by_formula(stock, count)


def test_a_run_converts_and_heals(trained, recipe):
    before, after = column(trained, "eval_loss")
    assert before == mean_loss(by_formula(tiny_model(num_hidden_layers=4), 2), recipe)
    assert after == mean_loss(reference_of(trained), recipe) and after < before - 0.3
    for path in ("events.jsonl", "model/README_LADDER.md"):
        assert "trust_remote_code=True" in (trained / path).read_text()


WITHOUT_ATOLL = """
import sys, torch
sys.modules["atoll"] = None
from transformers import AutoModelForCausalLM
folder, ids = sys.argv[1], torch.arange(12)[None]
try:
    AutoModelForCausalLM.from_pretrained(folder)
    sys.exit("It loaded without its code.")
except ValueError as error:
    assert "trust_remote_code=True" in str(error)
model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
out = model.generate(ids, max_new_tokens=4, min_new_tokens=4, output_logits=True, return_dict_in_generate=True)
assert out.past_key_values.get_seq_length() == 15
torch.save((out.sequences, torch.stack(out.logits, dim=1)), sys.argv[2])
"""


def test_stock_transformers_needs_the_exports_code_and_is_right_with_it(trained, command, tmp_path):
    command("export", trained, out=tmp_path / "out")
    words = [sys.executable, "-c", WITHOUT_ATOLL, tmp_path / "out", tmp_path / "decoded"]
    environment = {**os.environ, "HF_MODULES_CACHE": str(tmp_path / "modules"), "OMP_NUM_THREADS": "1"}
    done = subprocess.run(words, env=environment, input="", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    ids, logits = torch.load(tmp_path / "decoded")
    torch.testing.assert_close(logits, reference_of(trained)(ids, use_cache=False).logits[:, -5:-1])


@pytest.mark.parametrize("trusted", [None, True])
def test_atoll_never_runs_the_folders_code(trusted, trained, recipe, tmp_path):
    model = shutil.copytree(trained / "model", tmp_path / "model")
    (model / "modeling_ladder.py").write_text("raise SystemExit(7)")
    options = {name: recipe[name] for name in ("data", "seq_len", "dtype", "threads")}
    flags = as_flags({**options, "model": model, "trust_remote_code": trusted, "json": True})
    # A new process, in which nothing is registered yet.
    result = json.loads(Process(["eval", *flags], tmp_path / "log").wait().output)
    assert result["loss"] == mean_loss(reference_of(trained), recipe)


@pytest.mark.parametrize(("asked", "count"), [(None, 2), (3, 3)])
def test_a_ladder_model_keeps_its_blocks_unless_asked(asked, count, trained, recipe, command, tmp_path):
    command("train", **recipe | {"model": trained, "ladder": asked, "steps": 1, "out": tmp_path})
    assert column(tmp_path, "eval_loss")[0] == mean_loss(reference_of(trained, count), recipe)
    assert source.load_config(tmp_path / "model").ladder_layers == count


def test_a_run_resumes_only_with_its_own_blocks(trained, recipe, command, tmp_path):
    options = recipe | {"out": shutil.copytree(trained, tmp_path / "run"), "steps": 4}
    for other in (None, 3):
        assert f"--ladder is {other}, not 2" in command("train", code=2, **options | {"ladder": other})
    command("train", **options)
    assert column(options["out"], "eval_loss")[-1] == mean_loss(reference_of(options["out"]), recipe)


def test_too_many_blocks_are_refused(trained, recipe, command, tmp_path):
    assert "has only 4 blocks" in command("data", code=2, model=recipe["model"], data="builtin:train", ladder=5)
    model = shutil.copytree(trained / "model", tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"ladder_layers": 5}))
    assert "must be 0 to 4" in command("eval", code=2, model=model, data=recipe["data"])


@pytest.mark.slow
@pytest.mark.parametrize("random", [False, True])
def test_adapters_of_a_fleet_name_a_ladder_model_as_their_base(random, recipe, tmp_path):
    address, outs = free_address(), [tmp_path / "first", tmp_path / "joiner"]
    first = recipe | {"lora": 2, "listen": address, "min_islands": 2} | ({"model": "tiny"} if random else {})
    options = [first, {"join": address, "threads": 1, "model": first["model"]}]
    started = [
        Process(["train", *as_flags({**own, "out": out, "name": out.name})], tmp_path / f"{out.name}-log")
        for own, out in zip(options, outs, strict=True)
    ]
    try:
        for one in started:
            one.wait()
    finally:
        for one in started:
            one.process.kill()
    before, after = column(outs[0], "eval_loss")
    assert after < before - 0.01
    for out in outs:
        assert after == mean_loss(source.load_model(out / "model"), recipe)
        adapted = AutoPeftModelForCausalLM.from_pretrained(out / "adapter")
        assert adapted.config.ladder_layers == 2 and after == mean_loss(adapted, recipe)
        assert (out / "base/modeling_ladder.py").exists()
