"""Runs on a quantized base, which are compared with one process's run on the same values in fp32."""

import pytest
import torch
from alike import STEPS
from families import save_model
from quantized import quantized_twins
from results import assert_matches
from safetensors.torch import load_file

import atoll
from atoll.training.artifacts import quantized_base

QLORA = STEPS | {"steps": 2, "batch": 5, "seq_len": 64, "lora": 2, "kernels": "torch"}
_WIDE = {"hidden_size": 64, "head_dim": 16, "intermediate_size": 96}
"""Half of the heads make one block of 32. An MLP has three, so two ranks get unequal parts."""
SHAPES = {
    "llama": _WIDE,
    "mixtral": _WIDE | {"router_aux_loss_coef": 0.5},
    # Half of the heads are half a block, the MLP's last matrix cannot be quantized, and the head has a bias.
    "phi": {},
    "gpt2": {},
}


@pytest.fixture(scope="session")
def twins(tmp_path_factory):
    """A family's packed folder and its expanded one."""
    known = {}

    def twins(family):
        if family not in known:
            folder = tmp_path_factory.mktemp(family)
            known[family] = quantized_twins(save_model(folder / "start", family, **SHAPES[family]), folder)
        return known[family]

    return twins


@pytest.fixture(scope="session")
def expanded_run(twins, recipe, tmp_path_factory):
    known = {}

    def expanded_run(family, **options):
        key = str((family, options))
        if key not in known:
            run = tmp_path_factory.mktemp("expanded") / "run"
            atoll.train(**recipe | QLORA | options | {"model": twins(family)[1]}, device="cpu", out=run)
            known[key] = run
        return known[key]

    return expanded_run


def never_quantize():
    """For a `Process` to `prepare`."""
    quantized_base.quantized_folder = None


def assert_same_adapters(run, other, tolerance=2e-5):
    ours, theirs = (load_file(each / "adapter/adapter_model.safetensors") for each in (run, other))
    assert any(".lora_B." in name and tensor.any() for name, tensor in ours.items())
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)


def assert_same_training(run, other):
    assert_matches(run, other)
    assert_same_adapters(run, other)
