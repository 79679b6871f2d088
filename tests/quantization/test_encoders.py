"""The encoders are read back by the gguf package, and compared with its own encoders where it has them."""

import gguf
import numpy as np
import pytest
import torch
from quantized import random_blocks

from atoll.kernels.quantized.block_types import Q4_0, Q4_1, Q4_K, Q5_0, Q5_1, Q8_0
from atoll.quantization import rounding
from atoll.quantization.encoders import ENCODERS
from atoll.quantization.grid import Grid, in_groups
from atoll.quantization.rounding import quantize, round_to_nearest

every_type = pytest.mark.parametrize("block_type", ENCODERS, ids=lambda each: each.name)


def decoded(blocks, block_type):
    return torch.from_numpy(gguf.dequantize(blocks.numpy(), gguf.GGMLQuantizationType[block_type.name]))


def weights(*shape):
    return 0.05 * torch.randn(shape, generator=torch.Generator().manual_seed(0))


@every_type
def test_gguf_decodes_the_values_that_were_chosen(block_type):
    rows = weights(9, 512)
    grid, levels = round_to_nearest(rows, ENCODERS[block_type])
    values = decoded(grid.pack(levels), block_type)
    torch.testing.assert_close(values, grid.values(levels).flatten(0, 1).T, rtol=0, atol=1e-7)
    # A uniform grid over about four standard deviations has this error.
    assert (values - rows).norm() / rows.norm() < 1.5 / len(ENCODERS[block_type].levels)


@every_type
def test_any_blocks_are_packed_again_as_they_were(block_type):
    stored = random_blocks(block_type, 5, 512)
    if block_type == Q8_0:
        stored.blocks[stored.blocks == 128] = 0
    encoder = ENCODERS[block_type]
    grid = Grid.stored_in(stored)
    levels = in_groups(block_type.unpack(stored.blocks.view(-1, block_type.num_bytes)).levels.reshape(5, -1).T, encoder)
    assert torch.equal(grid.pack(levels.float().contiguous()), stored.blocks)


@pytest.mark.parametrize("block_type", [Q4_0, Q4_1, Q5_0, Q5_1, Q8_0], ids=lambda each: each.name)
def test_searched_scales_beat_those_of_the_gguf_package(block_type):
    rows = weights(32, 256)
    theirs = torch.from_numpy(gguf.quantize(rows.numpy(), gguf.GGMLQuantizationType[block_type.name]))
    their_errors, our_errors = (
        (decoded(blocks, block_type) - rows).square().sum(1) for blocks in (theirs, quantize(rows, block_type).blocks)
    )
    assert (our_errors < their_errors).all()


@every_type
def test_unusual_rows_stay_finite_and_close(block_type):
    noise = weights(256)
    outlier = noise.index_fill(0, torch.tensor(7), 40.0)
    rows = torch.stack([0 * noise, 0 * noise + 0.3, 0 * noise - 2, noise + 5, -noise.abs(), 1e3 * noise, outlier])
    values = decoded(quantize(rows, block_type).blocks, block_type)
    assert not values[0].any()
    assert ((values - rows).norm(dim=1) <= 0.2 * rows.norm(dim=1)).all()
    extreme = torch.stack([1e-30 * noise, 1e12 * noise])
    assert np.isfinite(decoded(quantize(extreme, block_type).blocks, block_type).numpy()).all()


def test_important_columns_get_less_error():
    rows = weights(64, 256)
    importance = torch.ones(256)
    importance[::32] = 100
    rounded = (round_to_nearest(rows, ENCODERS[Q4_K], each) for each in (None, importance.view(8, 32, 1)))
    plain, weighted = (Q4_K.dequantize(grid.pack(levels)) - rows for grid, levels in rounded)
    assert weighted[:, ::32].norm() < 0.5 * plain[:, ::32].norm()


def test_chunks_and_stacks_do_not_change_the_result(monkeypatch):
    stack = weights(3, 7, 256).bfloat16()
    whole = quantize(stack, Q4_K)
    monkeypatch.setattr(rounding, "_CPU_CHUNK_WEIGHTS", 1000)
    assert whole.shape == stack.shape
    torch.testing.assert_close(quantize(stack, Q4_K).dequantize(), whole.dequantize(), rtol=0, atol=1e-3)
