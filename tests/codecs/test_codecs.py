import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from atoll.codecs import bits, dense
from atoll.codecs.dense import BLOCK, DENSE, E3M0
from atoll.codecs.lowrank import LowRank
from atoll.codecs.sparse import BitmaskTopK, TopK
from atoll.core.flat_index import FlatIndex

CPU = torch.device("cpu")
WIDTHS = st.sampled_from([1, 2, 4, 8])
LAYOUTS = st.lists(st.lists(st.integers(1, 24), max_size=3).map(tuple), min_size=1, max_size=5).map(
    lambda shapes: FlatIndex({str(index): shape for index, shape in enumerate(shapes)})
)


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def round_trip(codec, values):
    original, decoded = values.clone(), torch.zeros_like(values)
    payload = codec.encode(values)
    assert (payload.dtype, len(payload)) == (torch.uint8, codec.num_bytes) and torch.equal(values, original)
    codec.decode([payload]).add_to(decoded, [1.0])
    return decoded


@given(WIDTHS, st.lists(st.integers(0, 255), min_size=1, max_size=40))
def test_bits_round_trip(width, numbers):
    codes = torch.tensor([number % 2**width for number in numbers], dtype=torch.uint8)
    packed = bits.pack(codes, width)
    assert len(packed) == -(-len(codes) * width // 8)
    assert torch.equal(bits.unpack(packed, width, len(codes)), codes)


@given(st.integers(1, 3 * BLOCK), st.integers(-20, 20), st.integers(0, 99))
def test_e3m0_rounds_to_the_nearest_level(size, power, seed):
    values = normal(size, seed=seed) ** 3 * 10.0**power
    for block, decoded in zip(values.split(BLOCK), round_trip(E3M0(size), values).split(BLOCK), strict=True):
        sizes = torch.tensor([0.0] + [2.0 ** (code - 7) for code in range(1, 8)]) * block.abs().max()
        levels = torch.cat([sizes, -sizes])
        nearest = levels[(block[:, None] - levels).abs().argmin(1)]
        torch.testing.assert_close(decoded, nearest, rtol=1e-6, atol=0)


@given(st.lists(st.floats(4e-4, 2600) | st.floats(-2600, -4e-4) | st.just(0.0), min_size=1, max_size=30))
def test_a_slope_takes_one_byte(slopes):
    codec = dense.LogByte(len(slopes))
    assert codec.num_bytes == len(slopes)
    assert round_trip(codec, torch.tensor(slopes)).tolist() == pytest.approx(slopes, rel=0.065)


def test_a_slope_that_is_not_finite_stays_so():
    codec = dense.LogByte(3)
    decoded = torch.zeros(3)
    codec.decode([codec.encode(torch.tensor([torch.nan, torch.inf, -torch.inf]))]).add_to(decoded, [1.0])
    assert decoded.isnan().all()


@pytest.mark.parametrize(
    ("name", "width", "error"), [("fp32", 32, 0), ("bf16", 16, 2**-8), ("int8", 8.125, 1 / 253), ("e3m0", 4.125, 1 / 4)]
)
def test_dense_sizes_and_errors_over_several_chunks(name, width, error, monkeypatch):
    monkeypatch.setattr(dense, "_CHUNK", 2 * BLOCK)
    assert DENSE[name](5 * BLOCK).num_bytes * 8 == width * 5 * BLOCK
    values = normal(5 * BLOCK + 3)
    values[BLOCK : 2 * BLOCK] = 0
    decoded = round_trip(DENSE[name](len(values)), values)
    assert (decoded - values).abs().max() <= error * values.abs().max()
    assert not decoded[BLOCK : 2 * BLOCK].any()


def test_low_rank_recovers_a_matrix_of_that_rank():
    layout = FlatIndex({"tall": (96, 64), "experts": (2, 64, 80), "bias": (50,)})
    values = torch.empty(layout.size)
    for seed, view in enumerate(layout.views(values).values()):
        low = view.ndim > 1
        view.copy_(normal(*view.shape[:-1], 4, seed=seed) @ normal(4, view.shape[-1]) if low else normal(50))
    codec = LowRank(layout, 4, 8, CPU)
    assert codec.num_bytes == 4 * (96 + 64 + 2 * (64 + 80)) + 128 + 2 * (3 * 4 + 1)
    assert (round_trip(codec, values) - values).norm() < 0.02 * values.norm()


def test_the_warm_start_approaches_the_best_approximation():
    matrix = normal(64, 48) * torch.logspace(0, -3, 48)
    codec = LowRank(FlatIndex({"m": (64, 48)}), 3, 8, CPU)
    errors = [(round_trip(codec, matrix.flatten()) - matrix.flatten()).norm() for _ in range(12)]
    assert errors[-1] < 1.01 * torch.linalg.svdvals(matrix)[3:].norm() < errors[0]


@given(LAYOUTS, st.integers(1, 3), WIDTHS, st.integers(0, 99))
def test_low_rank_always_shrinks_the_error_and_adds_linearly(layout, rank, width, seed):
    codec, values = LowRank(layout, rank, width, CPU), normal(layout.size, seed=seed)
    assert not round_trip(codec, torch.zeros(layout.size)).any()
    assert (round_trip(codec, values) - values).norm() < values.norm()
    payloads = [codec.encode(values), codec.encode(values.flip(0))]
    together, apart = torch.ones(layout.size), torch.ones(layout.size)
    codec.decode(payloads).add_to(together, [0.5, -2.0])
    for payload, factor in zip(payloads, (0.5, -2.0), strict=True):
        LowRank(layout, rank, width, CPU).decode([payload]).add_to(apart, [factor])
    torch.testing.assert_close(together, apart, rtol=1e-4, atol=1e-4)


def test_signs_carry_the_mean_magnitude_of_their_block():
    values = normal(3 * BLOCK)
    expected = values.view(3, -1).sign() * values.view(3, -1).abs().mean(1, keepdim=True)
    torch.testing.assert_close(round_trip(DENSE["sign"](len(values)), values), expected.flatten())


def test_top_k_keeps_the_largest_of_each_tile_in_fourteen_bits():
    layout = FlatIndex({"tiled": (128, 192)})
    values, codec = normal(layout.size), TopK(layout, 1 / 64, 2)
    assert codec.num_bytes == 6 * 64 * 14 // 8 + 4 * 2
    decoded = round_trip(codec, values).view(128, 192)
    for rows in (slice(0, 64), slice(64, 128)):
        for tile, found in zip(values.view(128, 192)[rows].split(64, 1), decoded[rows].split(64, 1), strict=True):
            assert torch.equal(found != 0, tile.abs() >= tile.abs().flatten().topk(64).values[-1])
    levels = decoded[decoded != 0].unique()
    assert len(levels) <= 4
    for level in levels:
        assert level == pytest.approx(values[decoded.flatten() == level].mean(), rel=2**-8)


@given(LAYOUTS | st.just(FlatIndex({"runs": (5000,), "stack": (2, 64, 128)})), st.floats(0.01, 1), WIDTHS | st.just(16))
def test_sparse_codecs_shrink_the_error_and_lose_only_rounding_when_dense(layout, density, width):
    values = normal(layout.size)
    for codec in (TopK(layout, density, width), BitmaskTopK(layout.size, density)):
        assert (round_trip(codec, values) - values).norm() < values.norm()
        assert not round_trip(codec, torch.zeros(layout.size)).any()
    for codec in (TopK(layout, 1.0, 16), BitmaskTopK(layout.size, 1.0)):
        assert torch.equal(round_trip(codec, values), values.bfloat16().float())


def test_the_mask_keeps_the_largest_of_the_whole_and_counts_its_places():
    values, codec = normal(800) * torch.logspace(0, -2, 800), BitmaskTopK(800, 0.25)
    assert codec.num_bytes == 2 * 200 + 100
    assert torch.equal(round_trip(codec, values) != 0, values.abs() >= values.abs().topk(200).values[-1])
