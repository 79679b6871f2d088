"""Triton kernels on the strict device."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import strict
import torch

if sys.platform != "linux":
    pytest.skip("Triton has wheels only for Linux.", allow_module_level=True)

import triton
import triton.language as tl

pytestmark = pytest.mark.strict_only


@triton.jit
def _square(values):
    return values * values


@triton.jit
def square_and_scale(source, target, scale, size, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(source + offsets, mask=offsets < size)
    tl.store(target + offsets, _square(values) * scale, mask=offsets < size)


@triton.jit
def matmul(left, right, target, depth, PRECISION: tl.constexpr):
    index = tl.arange(0, 16)
    total = tl.zeros((16, 16), tl.float32)
    for start in range(0, depth, 16):
        inner = start.to(tl.int64) + index
        left_block = tl.load(left + index[:, None] * depth + inner[None, :])
        right_block = tl.load(right + inner[:, None] * 16 + index[None, :])
        total = tl.dot(left_block, right_block, total, input_precision=PRECISION)
    tl.store(target + index[:, None] * 16 + index[None, :], total)


@triton.jit
def reductions(source, target, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    values = tl.load(source + index)
    tl.store(target + index, tl.sort(values))
    tl.store(target + BLOCK, values.max(0))
    tl.store(target + BLOCK + 1, tl.argmax(tl.abs(values), 0))
    tl.store(target + BLOCK + 2, tl.sum(tl.where(values > 0, 1.0, -0.5), 0))
    tl.store(target + BLOCK + 3, tl.sum(tl.load(source + index, mask=index < 2), 0))


@triton.jit
def normalize(source, target, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    values = tl.load(source + index)
    tl.store(target + index, values / tl.sum(values, 0))


def square(source, scale=3.0):
    target = torch.empty_like(source)
    square_and_scale[lambda given: (triton.cdiv(len(source), given["BLOCK"]),)](
        source, target, scale, len(source), BLOCK=64
    )
    return target


@pytest.fixture
def values(device):
    return torch.randn(1000, generator=torch.Generator().manual_seed(0)).to(device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_rounds_as_torch_does(values, dtype):
    source = values.to(dtype)
    with strict.counting() as counts:
        result = square(source)
    assert (counts.kernels, counts.syncs) == ({"square_and_scale": 1}, 0)
    assert torch.equal(result, source * source * 3)


@pytest.mark.parametrize(
    ("dtype", "precision", "least", "most"),
    [(torch.bfloat16, None, 0, 1e-5), (torch.float32, "ieee", 0, 1e-5), (torch.float32, None, 1e-3, 1e-1)],
)
def test_dot(values, dtype, precision, least, most):
    left = values[:512].view(16, 32).to(dtype)
    right = values[-512:].view(32, 16).to(dtype)
    result = values.new_empty(16, 16)
    matmul[(1,)](left, right, result, 32, precision)
    assert least <= (result - left.double() @ right.double()).abs().max() < most


def test_reductions_of_bfloat16(values):
    source = values[:16].bfloat16()
    result = values.new_empty(20)
    reductions[(1,)](source, result, 16)
    assert torch.equal(result[:16], source.sort().values.float())
    expected = source.max(), source.abs().argmax(), torch.where(source > 0, 1.0, -0.5).sum()
    assert result[16:19].tolist() == [each.item() for each in expected]
    assert result[19].isnan()


def test_threads_take_turns(values):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda scale: square(values, float(scale)), range(8)))
    assert all(torch.equal(result, values * values * scale) for scale, result in enumerate(results))


def test_refusals(values):
    with pytest.raises(ValueError, match=r"cannot be accessed from Triton \(cpu tensor\?\)"):
        square(values.cpu())
    with pytest.raises(RuntimeError, match="A Triton load of 64 elements is out of bounds"):
        square_and_scale[(16,)](values, values, 1.0, 1024, BLOCK=64)
    with pytest.raises(RuntimeError, match="invalid argument"):
        square_and_scale[(1, 65536)](values, values, 1.0, 1000, BLOCK=64)
    with strict.configured(num_devices=2), pytest.raises(RuntimeError, match="launches on the current device"):
        square(values.to("strict:1"))
    with strict.configured(capability=(7, 5)), pytest.raises(RuntimeError, match="requires compute capability 8"):
        square(values.bfloat16())


def test_stores_count_in_the_search_for_races(values):
    result = square(values)
    with torch.Stream(values.device), pytest.raises(RuntimeError, match="memory that square_and_scale writes"):
        result.sum()
    torch.accelerator.synchronize()


def test_can_be_captured(values):
    graph = torch.strict.CUDAGraph()
    with torch.strict.graph(graph):
        result = square(square(values, 1.0), 2.0)
    assert result.isnan().all()
    values.fill_(2)
    graph.replay()
    assert (result == 32).all()


def test_is_only_counted_without_memory(device):
    with strict.shapes_only(), strict.counting() as counts:
        square(torch.empty(10**9, device=device))
    assert counts.launches == 1


def test_compiles_each_binary_once_for_each_architecture(values):
    with strict.triton_launches() as launches:
        for size in (64, 128, 100):
            square(values[:size].bfloat16())
    assert launches[0].binary == launches[1].binary != launches[2].binary
    reports = strict.compile_launches(launches[:2])
    assert [report.architecture for report in reports] == [80, 90]
    assert all(report.registers > 0 and report.spill_bytes == 0 for report in reports)
    assert torch.equal(square(values), values * values * 3)


def test_reports_spills_and_shared_memory(values):
    for report in strict.compile_report(normalize, values, values, 8192, num_warps=2, maxnreg=32):
        assert report.spill_bytes > 0
        assert report.shared_bytes > 0
