"""Loading a model downloads no code, though transformers was imported first and its kernels are switched on."""

import pytest
import torch
from families import save_model
from transformers import RwkvConfig
from transformers.integrations import hub_kernels
from transformers.models.rwkv import modeling_rwkv

from atoll.core.mapped import MmapAllocator
from atoll.models.loading import source
from atoll.models.loading.weights import mapped_model


@pytest.fixture(autouse=True)
def kernels_on(monkeypatch):
    monkeypatch.setenv("USE_HUB_KERNELS", "YES")


def test_switching_modes_swaps_in_no_hub_kernels(tmp_path, monkeypatch):
    folder, swapped = save_model(tmp_path), []
    monkeypatch.setattr("transformers.modeling_utils.kernelize", lambda *args, **_: swapped.append(args), raising=False)
    for model in (source.load_model(folder), mapped_model(folder, MmapAllocator(folder))):
        assert not model.train().eval().use_kernels
    assert not swapped


def test_a_model_that_asks_for_a_kernel_as_it_is_built_gets_none(tmp_path, monkeypatch):
    fetched = []
    monkeypatch.setattr(hub_kernels, "get_kernel", lambda name, **_: fetched.append(name))
    for check in ("is_kernels_available", "is_ninja_available", "is_torch_cuda_available"):
        monkeypatch.setattr(modeling_rwkv, check, lambda: True)
    config = RwkvConfig(vocab_size=16, hidden_size=8, num_hidden_layers=2)
    config.save_pretrained(tmp_path)
    source.empty_model(config)
    source.random_model(tmp_path, 0).save_pretrained(tmp_path)
    mapped_model(tmp_path, MmapAllocator(tmp_path))
    source.load_model(tmp_path)(torch.tensor([[1, 2]]))
    assert not fetched
    modeling_rwkv.RwkvForCausalLM(config)
    assert fetched, "the caller's own models keep their kernels"
