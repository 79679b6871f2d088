import gc
import json
import re
import shutil
import sys

import psutil
import pytest
import torch
from families import save_model

from atoll.calibration import folder as folder_module
from atoll.calibration import text
from atoll.calibration.divergence import divergences
from atoll.calibration.folder import quantized_as, quantized_folder
from atoll.calibration.quantizer import Quantizer
from atoll.calibration.target import QuantizationTarget
from atoll.config.sections import QuantizationOptions
from atoll.core.errors import UserError
from atoll.core.files import cache_dir
from atoll.kernels.quantized.block_types import Q4_0, Q8_0
from atoll.kernels.quantized.tensor import QuantizedTensor, dequantized
from atoll.models.loading import source
from atoll.models.loading.weights import resident_model, stored_tensors
from atoll.quantization import weights_file

WIDE = {"intermediate_size": 64}
WORDS = "the quick brown fox jumps over a lazy dog while seven wizards box"
PLAIN = QuantizationOptions(quantize="int4", calibrate="none")
CALIBRATED = QuantizationOptions(quantize="int4")


def sentences(count, seed):
    generator = torch.Generator().manual_seed(seed)
    words = WORDS.split()
    draws = torch.randint(len(words), (count, 24), generator=generator)
    return [torch.tensor(list(" ".join(words[index] for index in row).encode())) for row in draws]


OWN_TEXT = sentences(12, seed=0)
OTHER_TEXT = sentences(3, seed=1)


def quiet(_message):
    pass


def kl_by_transformers(reference, quantized):
    models = [resident_model(folder, torch.float32).eval() for folder in (reference, quantized)]
    with torch.no_grad():
        expected, actual = (
            torch.cat([model(input_ids=ids[None], use_cache=False).logits[0, :-1] for ids in OTHER_TEXT]).log_softmax(1)
            for model in models
        )
    return (expected.exp() * (expected - actual)).sum(1).mean().item()


def block_types(folder):
    tensors = stored_tensors(folder)
    return {name: tensor.block_type for name, tensor in tensors.items() if isinstance(tensor, QuantizedTensor)}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"), **WIDE)


@pytest.fixture(scope="module")
def calibrated(llama):
    return quantized_folder(llama, CALIBRATED, quiet, OWN_TEXT)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", WIDE),
        pytest.param("gemma2", WIDE, marks=pytest.mark.slow),
        pytest.param("gpt2", {}, marks=pytest.mark.slow),
        pytest.param("mixtral", WIDE, marks=pytest.mark.slow),
        pytest.param("bloom", {}, marks=pytest.mark.slow),
    ],
)
def test_calibration_beats_plain_rounding(tmp_path, family, changes):
    folder = save_model(tmp_path, family, **changes)
    plain, calibrated = (
        quantized_as(folder, each, QuantizationTarget("q4_0"), quiet, OWN_TEXT) for each in (PLAIN, CALIBRATED)
    )
    assert kl_by_transformers(folder, calibrated) < 0.8 * kl_by_transformers(folder, plain)
    types = {name: block_type.name.removesuffix(".T") for name, block_type in block_types(calibrated).items()}
    matrices = [name for name, tensor in stored_tensors(calibrated).items() if tensor.ndim > 1]
    assert set(types) == {name for name in matrices if not name.endswith(("gate.weight", "wpe.weight"))}
    assert {block_type for name, block_type in types.items() if re.search(r"\.\d\.", name)} == {"Q4_0"}


def test_divergence_is_that_of_the_stock_model(llama, calibrated):
    (found,) = divergences(llama, [calibrated], OTHER_TEXT)
    assert found.kl == pytest.approx(kl_by_transformers(llama, calibrated), rel=1e-3)
    assert found.num_tokens == sum(len(ids) - 1 for ids in OTHER_TEXT)
    ids = OTHER_TEXT[0]
    (same,) = divergences(llama, [llama], [ids])
    loss = source.load_model(llama)(input_ids=ids[None], labels=ids[None]).loss.item()
    assert same == pytest.approx((0, 1, loss, loss, len(ids) - 1), abs=1e-4)


def test_a_second_start_reads_no_text_and_other_text_is_another_model(llama, tmp_path, monkeypatch):
    path = tmp_path / "chats.jsonl"
    path.write_text(json.dumps({"prompt": "Hello", "completion": WORDS}) + "\n")
    options = QuantizationOptions(quantize="int4", calibrate=str(path))
    first = quantized_folder(llama, options, quiet)
    monkeypatch.setattr(source, "load_tokenizer", None)
    assert quantized_folder(llama, options, quiet, OWN_TEXT) == first
    path.write_text(json.dumps({"prompt": "Goodbye", "completion": WORDS}) + "\n")
    with pytest.raises(TypeError, match="not callable"):
        quantized_folder(llama, options, quiet)


def test_other_built_in_text_or_tokenizer_files_give_another_model(llama, calibrated, tmp_path, monkeypatch):
    monkeypatch.setattr(folder_module, "_quantize", None)
    copy = shutil.copytree(llama, tmp_path / "copy")
    assert quantized_folder(copy, CALIBRATED, quiet, OWN_TEXT) == calibrated
    (copy / "merges.txt").write_text("a b")
    with pytest.raises(TypeError, match="not callable"):
        quantized_folder(copy, CALIBRATED, quiet, OWN_TEXT)
    monkeypatch.setattr(text, "builtin_text", lambda _: "The documentation of another Python.")
    with pytest.raises(TypeError, match="not callable"):
        quantized_folder(llama, CALIBRATED, quiet, OWN_TEXT)


@pytest.mark.parametrize("options", [PLAIN, CALIBRATED])
def test_weights_that_are_not_finite_are_refused(llama, tmp_path, options):
    model = source.load_model(llama)
    model.model.layers[1].mlp.up_proj.weight.data[3, 5] = torch.nan
    model.save_pretrained(tmp_path)
    source.load_tokenizer(llama).save_pretrained(tmp_path)
    with pytest.raises(UserError, match="NaN or infinity"):
        quantized_folder(tmp_path, options, quiet, OWN_TEXT)


def test_the_result_repeats_and_an_interrupt_leaves_nothing(llama, calibrated, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setenv("ATOLL_CACHE", str(tmp_path))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Quantizer, "_beats_rounding", interrupt)
        quantized_folder(llama, CALIBRATED, quiet, OWN_TEXT)
    assert not [path for path in cache_dir("quantized").iterdir() if path.is_dir()]
    state = torch.get_rng_state()
    again = quantized_folder(llama, CALIBRATED, quiet, OWN_TEXT)
    assert again != calibrated
    assert (again / weights_file.NAME).read_bytes() == (calibrated / weights_file.NAME).read_bytes()
    assert torch.equal(torch.get_rng_state(), state)


def test_sizes_are_met_and_more_bytes_give_less_error(llama):
    errors = []
    for size in (21_000, 25_000, 31_000):
        options = QuantizationOptions(quantize="int4", calibrate="none", quantize_size=str(size))
        folder = quantized_folder(llama, options, quiet)
        assert size - 3000 < (folder / weights_file.NAME).stat().st_size <= size
        errors.append(kl_by_transformers(llama, folder))
    assert errors[0] > errors[1] > errors[2]
    with pytest.raises(UserError, match="do not fit --quantize-size"):
        quantized_folder(llama, QuantizationOptions(quantize="int4", quantize_size="10kB"), quiet)


def test_a_sensitive_matrix_gets_the_bytes(llama, tmp_path):
    model = source.load_model(llama)
    first, second = (layer.mlp.down_proj.weight.data for layer in model.model.layers)
    first *= 0.05
    second *= 4
    model.save_pretrained(tmp_path)
    source.load_tokenizer(llama).save_pretrained(tmp_path)
    types = block_types(quantized_folder(tmp_path, CALIBRATED, quiet, OWN_TEXT))
    bits = [types[f"model.layers.{index}.mlp.down_proj.weight"].bits_per_weight for index in range(2)]
    assert bits[0] < bits[1]


def test_four_bits_are_kept_and_eight_are_quantized(llama, calibrated):
    assert quantized_folder(calibrated, PLAIN, quiet) == calibrated
    wide = quantized_folder(llama, QuantizationOptions(quantize="int8"), quiet)
    assert set(block_types(wide).values()) == {Q8_0}
    assert set(block_types(quantized_folder(wide, PLAIN, quiet)).values()) - {Q8_0}


def test_a_fine_tune_keeps_what_it_left_of_its_base(llama, tmp_path):
    base = quantized_as(llama, PLAIN, QuantizationTarget("q4_0"), quiet)
    model = source.load_model(llama)
    model.load_state_dict({name: dequantized(tensor) for name, tensor in stored_tensors(base).items()}, strict=False)
    changed = "model.layers.1.mlp.up_proj.weight"
    model.get_parameter(changed).data[:4] += 0.02
    model.save_pretrained(tmp_path)
    source.load_tokenizer(llama).save_pretrained(tmp_path)
    again = quantized_as(tmp_path, CALIBRATED, QuantizationTarget(base=base), quiet, OWN_TEXT)
    assert block_types(again)[changed] == Q4_0
    before, after = stored_tensors(base), stored_tensors(again)
    assert [name for name in block_types(base) if not torch.equal(before[name].blocks, after[name].blocks)] == [changed]


def test_too_little_memory_is_refused_with_the_least_that_works(llama):
    with pytest.raises(UserError, match=r"--memory 50MB is too little to calibrate.* --memory \d+MB"):
        quantized_folder(llama, CALIBRATED, quiet, OTHER_TEXT, memory_bytes=50_000_000)


def test_a_model_that_cannot_be_staged_is_rounded(llama, monkeypatch):
    def refuse(*_):
        raise NotImplementedError("it is odd")

    monkeypatch.setattr(folder_module, "StreamedModel", refuse)
    said = []
    folder = quantized_folder(llama, CALIBRATED, said.append, OTHER_TEXT[:1])
    assert "without calibration" in said[0]
    assert block_types(folder) == block_types(quantized_folder(llama, PLAIN, quiet))


def test_too_little_text_is_made_up_and_long_samples_are_cut(llama):
    own = torch.tensor([5, 6, 7])
    sequences = text.calibration_text(llama, CALIBRATED, 4096, [own])
    assert any(torch.equal(ids, own) for ids in sequences)
    assert 0.9 * text.MIN_TOKENS < sum(map(len, sequences)) <= text.MIN_TOKENS
    pieces = text.draw([torch.arange(100)], 1000, 32)
    assert {int(piece[0]) for piece in pieces} == {0}
    assert sorted(torch.cat([piece[1:] for piece in pieces]).tolist()) == list(range(1, 100))


def test_a_missing_file_is_refused(llama, tmp_path):
    with pytest.raises(UserError, match=r"absent\.txt"):
        quantized_folder(llama, QuantizationOptions(quantize="int4", calibrate=str(tmp_path / "absent.txt")), quiet)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It reads the resident size of each mapped file.")
def test_weights_and_activations_stay_in_their_files(tmp_path, monkeypatch):
    folder = save_model(tmp_path, hidden_size=256, intermediate_size=1024, num_hidden_layers=8)
    resident = []

    def measured(*arguments):
        maps = psutil.Process().memory_maps()
        files = [each for each in maps if each.path.startswith((str(folder), str(cache_dir("scratch"))))]
        resident.append(sum(each.rss for each in files))
        return calibrate_block(*arguments)

    calibrate_block = Quantizer._calibrate_block
    monkeypatch.setattr(Quantizer, "_calibrate_block", measured)
    gc.collect()
    options = QuantizationOptions(calibrate_tokens=1024)
    quantized_as(folder, options, QuantizationTarget("q4_0", tunes=False), quiet, OWN_TEXT)
    assert len(resident) == 8
    assert max(resident) < (folder / "model.safetensors").stat().st_size / 4
