"""`atoll export` to each format, on tiny models. Its figures are compared with stock transformers' own."""

import json
import shutil
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch
from families import save_model, stock_loss
from gguf_models import save_gguf, writable_model
from peft import LoraConfig, get_peft_model
from processes import as_flags
from quantized import quantized_twins, random_blocks
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import atoll
from atoll.cli import run as run_command
from atoll.config.export import QUANTIZATIONS
from atoll.data.corpus import Sample
from atoll.data.prepare import ReadOptions, prepare
from atoll.exporting import comparison, gguf_export
from atoll.kernels.quantized.block_types import NF4
from atoll.models.loading import source
from atoll.models.loading.presets import byte_tokenizer
from atoll.models.loading.weights import resident_model
from atoll.quantization import weights_file
from atoll.quantization.mixes import MIXES

pytestmark = pytest.mark.slow

GGUF_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def save(folder, family="llama", **changes):
    writable_model(family, **changes).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def write_chats(path, numbers):
    rows = [{"prompt": f"Say {n}", "completion": f"It is {n}, I say."} for n in numbers]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def train(folder, model, **options):
    recipe = {"steps": 12, "batch": 4, "lr": 0.01, "dtype": "float32", "threads": 1, "lora": 2, "train_tokens": "none"}
    data = write_chats(folder / "train.jsonl", range(40))
    atoll.train(model=model, data=data, out=folder / "run", **recipe | options)
    return folder / "run"


def gguf_tensors(path):
    return {tensor.name: (tensor.tensor_type.name, tensor.data.tobytes()) for tensor in gguf.GGUFReader(path).tensors}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def held_out(tmp_path_factory):
    return write_chats(tmp_path_factory.mktemp("data") / "eval.jsonl", range(50, 56))


@pytest.fixture(scope="module")
def run(model, held_out, tmp_path_factory):
    return train(tmp_path_factory.mktemp("lora"), model, eval_data=held_out)


@pytest.fixture(scope="module")
def packed(model, tmp_path_factory):
    """A Q4_0 file that another tool has written."""
    folder = tmp_path_factory.mktemp("packed")
    tensors = weights_file.open_quantized(quantized_twins(model, folder)[0] / weights_file.NAME)
    return save_gguf(folder / "base.gguf", tensors=tensors)


@pytest.fixture
def export(capsys):
    """Returns the JSON, or the words, or the error if the command is to fail."""

    def export(origin, *words, code=0, **options):
        capsys.readouterr()
        arguments = ["export", str(origin), *words, *as_flags({"threads": 1, **options})]
        assert run_command(arguments) == code, capsys.readouterr().err
        printed = capsys.readouterr()
        if code:
            return printed.err
        return json.loads(printed.out) if "--json" in words else printed.out

    return export


def test_the_options_name_every_mix():
    assert set(QUANTIZATIONS) == set(MIXES)


@pytest.mark.parametrize(
    ("family", "changes"), [("granitemoe", {"logits_scaling": 0.5}), ("gemma2", {"final_logit_softcapping": 2.0})]
)
def test_the_comparison_is_that_of_whole_logits(family, changes, monkeypatch):
    monkeypatch.setattr(comparison, "_TILE_ROWS", 100)
    monkeypatch.setattr(comparison, "_BATCH_TOKENS", 40)
    first = writable_model(family, **changes)
    second = type(first)(first.config)
    second.load_state_dict({name: value + 0.02 * torch.randn_like(value) for name, value in first.state_dict().items()})
    draw = np.random.default_rng(0)
    samples = [Sample(draw.integers(260, size=size), np.arange(size) > 2) for size in (5, 19, 12, 30)]
    with torch.no_grad():
        p, q = (
            torch.cat([each.eval()(torch.from_numpy(ids[None])).logits[0, 2:-1] for ids, _ in samples]).log_softmax(1)
            for each in (first, second)
        )
        losses = [stock_loss(each, samples).item() / len(p) for each in (first, second)]
    found = comparison.compare([first, second], samples)
    assert found.num_tokens == len(p)
    assert found.kl == pytest.approx((p.exp() * (p - q)).sum(1).mean().item(), rel=1e-3)
    assert 0 < found.top1_agreement == pytest.approx((p.argmax(1) == q.argmax(1)).float().mean().item())
    assert found.losses == pytest.approx(losses, rel=1e-5)


def test_a_four_bit_export_reports_true_losses_and_is_not_calibrated_on_them(
    run, model, held_out, export, tmp_path, monkeypatch
):
    texts = []
    quantized_as = gguf_export.quantized_as
    monkeypatch.setattr(gguf_export, "quantized_as", lambda *given: texts.append(given[4]) or quantized_as(*given))
    out = tmp_path / "model.gguf"
    check = export(run, "--json", format="gguf", quantize="Q4_0", out=out)["check"]
    assert gguf_tensors(out)["blk.0.ffn_up.weight"][0] == "Q4_0"
    assert [int(byte_tokenizer().decode(ids).split()[-3][:-1]) for ids in texts[0]] == list(range(40))

    corpus = prepare(str(held_out), byte_tokenizer(), ReadOptions(256))
    samples = [corpus[row] for row in range(len(corpus))]
    models = [AutoModelForCausalLM.from_pretrained(folder) for folder in (model, run / "model")]
    models.append(resident_model(source.resolve(str(out)), torch.float32))
    with torch.no_grad():
        base, trained, exported = (stock_loss(each, samples).item() / corpus.stats.scored_tokens for each in models)
    assert (check["text"], check["tokens"]) == ("held-out samples", corpus.stats.scored_tokens)
    assert [check[f"{name}_loss"] for name in ("base", "trained", "exported")] == pytest.approx(
        [base, trained, exported], rel=1e-4
    )
    assert check["gain_kept"] == pytest.approx((base - exported) / (base - trained), rel=1e-3)
    assert check["gain_kept"] > 0.9 and check["kl"] > 0


def test_a_qlora_adapter_goes_beside_the_very_bits_of_its_base(packed, export, tmp_path):
    run = train(tmp_path, packed)
    out = tmp_path / "my model"
    result = export(run, "--json", "--adapter", format="ollama", out=out)
    assert gguf_tensors(out / "model.gguf") == gguf_tensors(packed)
    assert result["check"]["text"] == "training samples" and result["check"]["kl"] < 1e-6
    assert result["command"] == f"ollama create my-model -f '{out / 'Modelfile'}' && ollama run my-model"
    assert (out / "Modelfile").read_text().startswith("FROM ./model.gguf\nADAPTER ./adapter.gguf\n")
    written = {tensor.name: tensor.data for tensor in gguf.GGUFReader(out / "adapter.gguf").tensors}
    change = torch.tensor(written["blk.1.ffn_up.weight.lora_b"] @ written["blk.1.ffn_up.weight.lora_a"])
    export(run, out=tmp_path / "merged")
    export(packed, out=tmp_path / "base")
    merged, base = (
        AutoModelForCausalLM.from_pretrained(tmp_path / name).model.layers[1] for name in ("merged", "base")
    )
    torch.testing.assert_close(merged.mlp.up_proj.weight - base.mlp.up_proj.weight, change)

    (tmp_path / "train.jsonl").unlink()
    words = export(run, format="ollama", quantize="int4", calibrate_tokens=1024, out=out)
    assert "Built-in text takes the place of the run's data" in words and "The adapter is merged" in words
    assert sorted(path.name for path in out.iterdir()) == [".atoll-files", "Modelfile", "model.gguf"]
    assert "which it is made from" in export(run, format="gguf", out=packed, code=2)


def test_a_gguf_file_keeps_its_bytes_unless_it_is_asked_to_change(packed, export, tmp_path):
    out = tmp_path / "copy.gguf"
    for options in ({}, {"quantize": "int4", "calibrate": "none"}):
        export(packed, format="gguf", out=out, check_tokens=64, **options)
        assert out.read_bytes() == packed.read_bytes()
    export(packed, format="gguf", dtype="float16", out=tmp_path / "wide.gguf", check_tokens=64)
    assert {kind for kind, _ in gguf_tensors(tmp_path / "wide.gguf").values()} == {"F16", "F32"}


def test_the_whole_file_fits_the_size(model, export, tmp_path):
    options = {"format": "gguf", "quantize": "int4", "calibrate": "none", "check_tokens": 0, "out": tmp_path / "m"}
    assert 30_000 < export(model, "--json", quantize_size="42KB", **options)["bytes"] <= 42_000
    assert "too little" in export(model, quantize_size="1KB", code=2, **options)


def test_transformers_in_sixteen_bits_from_python(run, tmp_path):
    result = atoll.export(run, dtype="bfloat16", out=tmp_path, threads=1)
    found, trained = (AutoModelForCausalLM.from_pretrained(folder) for folder in (tmp_path, run / "model"))
    torch.testing.assert_close(found.state_dict(), trained.bfloat16().state_dict(), rtol=0, atol=0)
    assert 0 < result["check"]["kl"] < 1e-3 and (tmp_path / "adapter/adapter_config.json").exists()


def stored_types(out):
    """Of the matrices in each file of weights."""
    types = [{str(t.dtype) for t in load_file(path).values() if t.ndim > 1} for path in out.glob("*.safetensors")]
    for path in out.glob("*.gguf"):
        names = {tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors if len(tensor.shape) > 1}
        types.append({f"torch.{GGUF_DTYPES.get(name)}" for name in names})
    return types


@pytest.mark.parametrize(
    ("origin", "kind", "dtype"),
    [
        ("run", "transformers", "float16"),
        ("run", "gguf", "bfloat16"),
        ("run", "ollama", "float16"),
        ("adapter", "transformers", "bfloat16"),
        ("adapter", "gguf", "float16"),
        ("model", "transformers", "float16"),
        ("packed", "transformers", "bfloat16"),
        ("packed", "ollama", "float32"),
    ],
)
def test_every_format_takes_the_dtype(origin, kind, dtype, run, model, packed, export, tmp_path):
    path = {"run": run, "adapter": run / "adapter", "model": model, "packed": packed}[origin]
    is_apart = (origin, kind) in [("adapter", "gguf"), ("run", "ollama")]
    out = tmp_path / "model.gguf" if kind == "gguf" else tmp_path
    result = export(path, "--json", adapter=is_apart or None, format=kind, dtype=dtype, out=out, check_tokens=32)
    assert stored_types(tmp_path) == [{f"torch.{dtype}"}] * (2 if is_apart else 1) and result["check"]["kl"] < 1e-3
    if kind == "transformers":
        settings = json.loads((out / "config.json").read_text())
        assert settings["dtype"] == settings["torch_dtype"] == dtype


@pytest.mark.parametrize("kind", ["transformers", "gguf"])
def test_a_weight_that_float16_cannot_hold_is_refused(kind, export, tmp_path):
    large = writable_model(tie_word_embeddings=False)
    large.get_input_embeddings().weight.data[255, 0] = 1e5
    large.save_pretrained(tmp_path / "large")
    byte_tokenizer().save_pretrained(tmp_path / "large")
    assert "too large for float16" in export(
        tmp_path / "large", format=kind, dtype="float16", out=tmp_path / "out", code=2
    )
    assert not (tmp_path / "out").exists()


def test_the_default_export_reads_no_data_and_is_kept_if_its_check_fails(run, export, tmp_path, monkeypatch):
    monkeypatch.setattr("atoll.exporting.run.run_text", None)
    assert export(run, "--json", out=tmp_path / "sound")["check"]["text"] == "built-in text"
    monkeypatch.setattr("atoll.exporting.check.compare", lambda *_: comparison.Comparison(1, 0, 1, [torch.nan] * 2))
    assert "failed its check. The trained model itself gives NaN" in export(run, out=tmp_path / "damaged")
    assert (tmp_path / "damaged/model.safetensors").read_bytes() == (run / "model/model.safetensors").read_bytes()


def test_only_an_unchanged_export_is_replaced(model, export, tmp_path):
    out = tmp_path / "model.gguf"
    options = {"format": "gguf", "check_tokens": 0}
    for dtype in ("float32", "float16"):
        export(model, dtype=dtype, out=out, **options)
    assert gguf_tensors(out)["blk.0.ffn_up.weight"][0] == "F16"
    assert "which it is made from" in export(out, dtype="float32", out=out, code=2, **options)
    edited = tmp_path / "edited.gguf"
    edited.write_bytes(out.read_bytes().replace(b"assistant", b"Assistant"))
    (tmp_path / "Modelfile").write_text("FROM mine")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert "edited since" in export(model, out=edited, code=2, **options)
    assert "give --out a file name" in export(model, out=tmp_path, code=2, **options)
    assert "which atoll did not write" in export(model, format="ollama", out=tmp_path, code=2)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("damage", ["weights", "template"])
def test_a_broken_export_is_an_error_and_is_not_kept(damage, run, export, tmp_path, monkeypatch):
    write_gguf = gguf_export.write_gguf

    def write_wrongly(path, config, tokenizer, tensors, **options):
        if damage == "weights":
            tensors = tensors | {"lm_head.weight": tensors["lm_head.weight"].flip(0)}
        else:
            options["chat_template"] = tokenizer.chat_template.replace("\n", " ")
        write_gguf(path, config, tokenizer, tensors, **options)

    monkeypatch.setattr(gguf_export, "write_gguf", write_wrongly)
    message = export(run, format="ollama", out=tmp_path / "out", code=1)
    assert ("KL divergence" if damage == "weights" else "other prompt tokens") in message
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"use_rslora": True, "alpha_pattern": {"up_proj": 3}, "rank_pattern": {"q_proj": 4}}, None),
        ({"use_dora": True}, "is DoRA"),
        ({"modules_to_save": ["lm_head"]}, "trains lm_head"),
    ],
)
def test_which_peft_adapters_can_stay_separate(settings, problem, model, export, tmp_path):
    config = LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False, **settings)
    get_peft_model(AutoModelForCausalLM.from_pretrained(model), config).save_pretrained(tmp_path / "adapter")
    options = {"format": "gguf", "out": tmp_path / "base.gguf", "check_tokens": 64}
    result = export(tmp_path / "adapter", "--json", "--adapter", code=2 if problem else 0, **options)
    if problem:
        assert problem in result
    else:
        assert result["check"]["kl"] < 1e-6 and result["files"][1] == str(tmp_path / "base-adapter.gguf")


def test_weights_of_a_type_that_gguf_lacks_are_expanded(model, export, tmp_path):
    folder = shutil.copytree(model, tmp_path / "nf4", ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = writable_model().state_dict() | {"model.layers.0.mlp.down_proj.weight": random_blocks(NF4, 32, 64)}
    weights_file.write_quantized(folder / weights_file.NAME, tensors)
    assert "GGUF has no NF4" in export(folder, format="gguf", out=tmp_path / "model.gguf", check_tokens=64)
    assert gguf_tensors(tmp_path / "model.gguf")["blk.0.ffn_down.weight"][0] == "BF16"


def test_mistakes_are_refused_before_any_work(model, run, export, tmp_path, monkeypatch):
    out = tmp_path / "out"
    assert "Add --format gguf" in export(model, quantize="int4", out=out, code=2)
    assert "give --dtype" in export(model, format="gguf", quantize="f16", out=out, code=2)
    assert "needs a LoRA run" in export(model, "--adapter", format="gguf", out=out, code=2)
    assert "does not exist" in export(tmp_path / "typo", out=out, code=2)
    assert "in transformers' format" in export(run, format="ollama", out=run / "model", code=2)
    adapter = shutil.copytree(run / "adapter", tmp_path / "adapter")
    assert "in transformers' format" in export(run, format="ollama", out=adapter, code=2)
    assert "gpt2" in export(save_model(tmp_path / "gpt2", "gpt2"), format="gguf", out=out, code=2)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100_000))
    assert "only 100 kB are free" in export(run, format="ollama", out=out, code=2)
    assert not out.exists()
