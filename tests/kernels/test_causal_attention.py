"""Training's C kernel for attention, against torch's in float64."""

import platform
import shutil

import pytest
import torch
from causal_attention import check_causal_attention, outputs_and_gradients, random_heads

from atoll.kernels.base import PackedSequences
from atoll.kernels.cpu import library
from atoll.kernels.cpu.causal_attention import CausalAttention
from atoll.kernels.select import select_training_backend

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="It needs a C compiler.")

CPU = torch.device("cpu")


@pytest.mark.parametrize("target", ["", *(["-march=x86-64"] if platform.machine() == "x86_64" else [])])
@pytest.mark.parametrize(("num_key_heads", "head_size"), [(1, 64), (2, 96), (4, 128)])
def test_output_and_gradients_equal_torchs(target, num_key_heads, head_size, monkeypatch):
    monkeypatch.setenv("CFLAGS", target)
    check_causal_attention(library.load_causal_attention(), [1, 32, 33, 47, 161, 97], num_key_heads, head_size)


def test_neither_threads_nor_neighbors_change_a_bit():
    native = library.load_causal_attention()
    heads = random_heads(200, 2, 64)

    def attend(lengths, threads):
        before = torch.get_num_threads()
        torch.set_num_threads(threads)
        try:
            own = [each[: sum(lengths)] for each in heads]
            results = outputs_and_gradients(lambda *qkv: CausalAttention.apply(*qkv, lengths, 0.1, native), *own)
        finally:
            torch.set_num_threads(before)
        return [each[:150] for each in results]

    assert all(map(torch.equal, attend([150], 1), attend([150, 50], 3)))


def test_large_scores_do_not_overflow_and_a_nan_is_kept():
    query, key, value, _ = random_heads(40, 4, 64)
    query[..., 0] = key[..., 0] = 60
    key[20, 0, 1] = torch.nan
    output = CausalAttention.apply(query, key, value, [40], 0.25, library.load_causal_attention())
    assert output[20:, 0].isnan().all() and output[:20].isfinite().all() and output[:, 1:].isfinite().all()


@pytest.mark.parametrize(
    ("settings", "uses_kernel"),
    [
        ({}, True),
        ({"window": 40}, True),
        ({"window": 39}, False),
        ({"dropout": 0.1}, False),
        ({"softcap": 30.0}, False),
        ({"head_size": 80}, False),
        ({"kernels": "torch"}, False),
        ({"compiler": "no-such-compiler"}, False),
    ],
    ids=str,
)
def test_training_uses_it_only_for_what_it_computes(settings, uses_kernel, monkeypatch):
    monkeypatch.setenv("CC", settings.get("compiler", "cc"))
    backend = select_training_backend(CPU, torch.float32, settings.get("kernels", "auto"))
    *inputs, _ = (each.requires_grad_() for each in random_heads(40, 2, settings.get("head_size", 64)))
    options = settings.get("window"), None, settings.get("dropout", 0.0), settings.get("softcap")
    (output,) = backend.packed_attention(*inputs, PackedSequences([40], CPU), *options)
    assert output.grad_fn.name().startswith("CausalAttention") == uses_kernel
