"""Block types against the gguf package, and the tensor that holds them against its own values."""

import contextlib
import copy

import gguf
import pytest
import torch
from quantized import random_blocks
from torch import nn
from torch.nn import functional as F

from atoll.core import mapped
from atoll.core.errors import UserError
from atoll.kernels.quantized import tensor as tensor_module
from atoll.kernels.quantized.block_types import BLOCK_TYPES, Q4_0, Q4_K, Q8_0, block_type_named
from atoll.kernels.quantized.tensor import QuantizedTensor, dequantized
from atoll.quantization import weights_file


@pytest.mark.parametrize("name", [*sorted(BLOCK_TYPES.keys() - {"NF4", "FP8"}), "IQ3_S"])
def test_blocks_decode_as_in_the_gguf_package(name):
    block_type = block_type_named(name)
    kind = gguf.GGMLQuantizationType[name]
    assert (block_type.size, block_type.num_bytes) == gguf.GGML_QUANT_SIZES[kind]
    weight = random_blocks(block_type, 2, 3, 512)
    assert torch.equal(weight.dequantize(), torch.from_numpy(gguf.dequantize(weight.blocks.numpy(), kind)))


STAY_PACKED = {
    "cast": lambda x: x.to(torch.float64),
    "select": lambda x: x[1],
    "rows": lambda x: x[:, 1:3],
    "whole blocks": lambda x: x.narrow(2, 32, 64),
    "gather": lambda x: x.index_select(1, torch.tensor([3, 0])),
    "index": lambda x: x[torch.tensor([1, 1, 0])],
    "split": lambda x: x.split([1, 3], 1)[1],
    "chunk": lambda x: x.chunk(2, 1)[1],
    "unbind": lambda x: x.unbind()[1],
    "flatten": lambda x: x.flatten(0, 1),
    "cat": lambda x: torch.cat([x[..., :32], x[..., 64:]], -1),
    "stack": lambda x: torch.stack([x[1], x[0]]),
    "clone": lambda x: copy.deepcopy(x).contiguous(),
}
EXPAND = {
    "part of a block": lambda x: x[..., 5:40],
    "column": lambda x: x[..., 3],
    "transpose": lambda x: x.mT,
    "flat": lambda x: x.reshape(-1),
    "arithmetic": lambda x: (x * 2).sum(-1),
    "matmul": lambda x: torch.ones(3, 128) @ x[0].T,
    "copy": lambda x: torch.zeros(2, 4, 128).copy_(x),
    "linear": lambda x: F.linear(torch.ones(2, 3, 128), x[0], torch.ones(4)),
    "embedding": lambda x: F.embedding(torch.tensor([[3, 1]]), x[0]),
}


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("name", STAY_PACKED | EXPAND)
def test_operations_give_what_they_give_on_the_values(name, mode):
    operation = (STAY_PACKED | EXPAND)[name]
    weight = random_blocks(Q4_0, 2, 4, 128)
    expected = operation(weight.dequantize())
    with mode():
        result = operation(weight)
    assert isinstance(result, QuantizedTensor) == (name in STAY_PACKED)
    torch.testing.assert_close(dequantized(result), expected)


def test_a_module_keeps_it_packed_and_passes_gradients_through_it(monkeypatch):
    monkeypatch.setattr(tensor_module, "_CHUNK_WEIGHTS", 3 * 256)
    weight = random_blocks(Q4_K, 8, 256)
    layer = nn.Linear(256, 8, bias=False)
    layer.weight = nn.Parameter(weight, requires_grad=False)
    layer.double()
    assert isinstance(layer.weight, QuantizedTensor)
    x = torch.randn(5, 256, dtype=torch.float64, requires_grad=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        y = layer(x)
    y.backward(y.detach())
    values = weight.dequantize(torch.float64)
    torch.testing.assert_close(x.grad, x.detach() @ values.T @ values, rtol=1e-5, atol=1e-4)
    assert not saved


def test_writing_to_it_is_refused():
    weight = random_blocks(Q4_0, 4, 32)
    with pytest.raises(TypeError, match="frozen"):
        weight.add_(1)
    with pytest.raises(TypeError, match="frozen"):
        weight.copy_(random_blocks(Q8_0, 4, 32))
    with pytest.raises(TypeError, match="plain tensor"):
        weight.data = torch.zeros(4, 32)


def test_the_weights_file_gives_back_mapped_blocks(tmp_path, monkeypatch):
    path = tmp_path / weights_file.NAME
    weight = random_blocks(Q4_0, 4, 64)
    weights_file.write_quantized(path, {"weight": weight, "norm": torch.ones(3)})
    opened = weights_file.open_quantized(path)
    assert mapped.is_mapped(opened["weight"])
    assert torch.equal(opened["norm"], torch.ones(3))
    assert torch.equal(mapped.MmapAllocator(tmp_path).put(opened["weight"]), weight.dequantize())

    monkeypatch.setattr(weights_file, "FORMAT", 0)
    with pytest.raises(UserError, match="Upgrade atoll"):
        weights_file.open_quantized(path)
