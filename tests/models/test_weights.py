"""Weights that stay in files, against what transformers loads and saves in memory."""

import json

import pytest
import torch
from families import FAMILIES, tiny_model
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from atoll.core import mapped
from atoll.core.errors import UserError
from atoll.models.loading import source
from atoll.models.loading.save import save_model
from atoll.models.loading.weights import is_tied, make_meta_model, mapped_model, open_weights


def ties(state):
    return {name: {other for other in state if state[other] is state[name]} for name in state}


def assert_opens_as_it_loads(folder, seed=0):
    model = source.load_model(folder, seed=seed)
    expected = model.state_dict(keep_vars=True)
    with open_weights(folder, folder, seed) as weights:
        torch.testing.assert_close(dict(weights), expected, rtol=0, atol=0, check_dtype=False)
        assert ties(weights) == ties(expected)
        assert all(mapped.is_mapped(weights[name]) for name, _ in model.named_parameters())
    assert is_tied(folder) == (model.get_output_embeddings().weight is model.get_input_embeddings().weight)
    return model


def rewrite(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(change(tensors), folder / "model.safetensors", {"format": "pt"})


def content(path):
    if path.suffix != ".safetensors":
        return path.read_text()
    with safe_open(path, "pt") as file:
        return file.metadata(), {name: (each.dtype, each.tolist()) for name, each in load_file(path).items()}


def files(folder):
    return {path.name: content(path) for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("family", "drawn"),
    [*((name, False) for name in FAMILIES), *((name, True) for name in ("llama", "mixtral", "gpt2", "mamba"))],
)
def test_every_family_opens_and_saves_as_transformers_does(tmp_path, family, drawn):
    model, folder, shelf = tiny_model(family), tmp_path / "model", mapped.MmapAllocator(tmp_path)
    (model.config if drawn else model).save_pretrained(folder)
    assert_opens_as_it_loads(folder, seed=3).save_pretrained(tmp_path / "theirs")
    save_model(mapped_model(folder, shelf, seed=3), tmp_path / "ours", shelf)
    assert files(tmp_path / "ours") == files(tmp_path / "theirs")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_skeleton_has_the_buffers_and_ties_and_no_weights(family):
    model = tiny_model(family)
    bare = make_meta_model(model.config)
    assert all(parameter.is_meta for parameter in bare.parameters())
    torch.testing.assert_close(dict(bare.named_buffers()), dict(model.named_buffers()), rtol=0, atol=0)
    assert ties(bare.state_dict(keep_vars=True)) == ties(model.state_dict(keep_vars=True))


def test_names_without_the_base_models_prefix(tmp_path):
    tiny_model("gpt2").save_pretrained(tmp_path)
    rewrite(tmp_path, lambda tensors: {name.removeprefix("transformer."): each for name, each in tensors.items()})
    assert_opens_as_it_loads(tmp_path)


def test_shards_of_mixed_types_keep_their_types(tmp_path):
    model = tiny_model("mixtral").bfloat16()
    model.model.norm.weight.data = torch.randn(32)
    save_model(model, tmp_path, mapped.MmapAllocator(tmp_path), max_shard_size=20_000)
    assert len(set(json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"].values())) > 3
    assert_opens_as_it_loads(tmp_path)
    with open_weights(tmp_path, tmp_path) as weights:
        torch.testing.assert_close(dict(weights), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_weights(tmp_path, zipped):
    (model := tiny_model()).config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    assert_opens_as_it_loads(tmp_path)


@pytest.mark.parametrize("difference", [0, 1])
def test_a_stored_head_is_tied_only_if_it_equals_the_embedding(tmp_path, difference):
    tiny_model().save_pretrained(tmp_path)
    rewrite(tmp_path, lambda tensors: tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"] + difference})
    assert_opens_as_it_loads(tmp_path)
    assert (
        is_tied(tmp_path)
        == mapped_model(tmp_path, mapped.MmapAllocator(tmp_path)).config.tie_word_embeddings
        != difference
    )


@pytest.mark.parametrize(
    "spoil",
    [
        lambda folder: rewrite(folder, lambda tensors: {n: t for n, t in tensors.items() if "1.mlp" not in n}),
        lambda folder: rewrite(folder, lambda tensors: tensors | {"model.norm.weight": torch.ones(5)}),
        lambda folder: (folder / "model.safetensors").write_bytes(b"cut"),
        lambda folder: (folder / "model.safetensors").rename(folder / "other.safetensors"),
    ],
)
def test_bad_weights_get_the_message_that_loading_gives(tmp_path, spoil):
    tiny_model().save_pretrained(tmp_path)
    spoil(tmp_path)
    with pytest.raises(UserError) as expected:
        source.load_model(tmp_path)
    with pytest.raises(UserError) as found, open_weights(tmp_path, tmp_path):
        pass
    assert str(found.value) == str(expected.value)
