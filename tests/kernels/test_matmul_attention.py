"""Attention by batched matmuls, against torch's own."""

import pytest
import torch

from atoll.kernels.base import PackedSequences
from atoll.kernels.cpu import matmul_attention
from atoll.kernels.cpu.backend import CpuBackend
from atoll.kernels.cpu.matmul_attention import MatmulAttention
from atoll.kernels.reference.packed_attention import packed_attention


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("num_key_heads", [2, 4])
def test_output_and_gradients_equal_torchs(dtype, tolerance, num_key_heads, monkeypatch):
    lengths = [1, 32, 530, 45]
    monkeypatch.setattr(matmul_attention, "_MAX_SCORES", 3 * 256 * 530)  # The longest goes a few heads at a time.
    torch.manual_seed(0)
    shapes = (4, 16), (num_key_heads, 16), (num_key_heads, 8)
    inputs = [torch.randn(sum(lengths), *shape).to(dtype).requires_grad_() for shape in shapes]
    d_output = torch.randn(sum(lengths), 4, 8).to(dtype)
    output = MatmulAttention.apply(*inputs, lengths, 0.3)
    expected = torch.cat(packed_attention(*(x.float() for x in inputs), lengths, None, 0.3, 0.0, None))
    ours = output, *torch.autograd.grad(output, inputs, d_output)
    for got, wanted in zip(ours, (expected, *torch.autograd.grad(expected, inputs, d_output.float())), strict=True):
        assert (got.float() - wanted).norm() < tolerance * wanted.float().norm()


@pytest.mark.parametrize(("num_key_heads", "uses_matmuls"), [(8, True), (1, False)])
def test_the_scores_of_long_sequences_stay_within_their_limit(num_key_heads, uses_matmuls, monkeypatch):
    sizes = []
    bmm = torch.bmm

    def recording_bmm(left, right):
        sizes.append(len(left) * left.shape[1] * right.shape[2])
        return bmm(left, right)

    monkeypatch.setattr(torch, "bmm", recording_bmm)
    monkeypatch.setattr(matmul_attention, "_MAX_SCORES", 1 << 18)
    monkeypatch.setattr(matmul_attention, "_has_bfloat16_without_amx", lambda: True)
    query = torch.randn(512, 8, 32)
    key = torch.randn(512, num_key_heads, 32)
    backend = CpuBackend(query.device, torch.bfloat16)
    backend.packed_attention(query, key, key, PackedSequences([512], query.device), None, None, 0.0, None)
    assert bool(sizes) == uses_matmuls and max(sizes, default=0) <= 1 << 18


def test_large_scores_keep_their_differences():
    """Keys with a large bias, as Qwen2 has."""
    torch.manual_seed(0)
    query, key, value = torch.randn(3, 40, 2, 16).bfloat16()
    query[..., 0] = key[..., 0] = 60
    with torch.autocast("cpu", torch.bfloat16):
        output = MatmulAttention.apply(query, key, value, [40], 0.25)
    (expected,) = packed_attention(query.float(), key.float(), value.float(), [40], None, 0.25, 0.0, None)
    assert (output - expected).norm() < 1e-2 * expected.norm()
