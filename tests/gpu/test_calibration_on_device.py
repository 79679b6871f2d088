"""Calibration on the device comes as close to the unquantized model as on the CPU."""

import pytest
import torch
from families import save_model

from atoll.calibration.divergence import divergences
from atoll.calibration.folder import quantized_folder
from atoll.config.sections import QuantizationOptions
from atoll.kernels.quantized.block_types import IQ4_XS, Q4_K
from atoll.quantization.rounding import quantize


def test_calibration(device, tmp_path, monkeypatch):
    model = save_model(tmp_path / "model", "mixtral", intermediate_size=32, num_hidden_layers=1, num_local_experts=2)
    text = list(torch.randint(256, (5, 256), generator=torch.Generator().manual_seed(0)))
    folders = []
    for each in (torch.device("cpu"), device):
        monkeypatch.setenv("ATOLL_CACHE", str(tmp_path / each.type))
        folders.append(quantized_folder(model, QuantizationOptions(quantize="int4"), print, text[:4], each))
    on_cpu, on_device = divergences(model, folders, text[4:], device)
    assert 0 < on_device.kl < 1.5 * on_cpu.kl


@pytest.mark.parametrize("block_type", [IQ4_XS, Q4_K], ids=lambda each: each.name)
def test_rounding(device, block_type):
    weight = torch.randn(16, 256, generator=torch.Generator().manual_seed(0))
    on_cpu, on_device = (quantize(weight, block_type, device=each).dequantize() - weight for each in (None, device))
    assert on_device.norm().item() == pytest.approx(on_cpu.norm().item(), rel=0.01)
